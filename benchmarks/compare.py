"""Runs measure.py for torchtrace and torch.compile in turn, each in a new process, and prints ratios.

python compare.py capture MODELS                  Dynamo's cost over ours: higher is better
python compare.py run FUNCTIONS --threads 2       the native backend beside eager and Inductor
python compare.py run MODELS --backend inductor   Inductor through torchtrace and through torch.compile
python compare.py capture MODELS --require first_call=20 overhead=5
"""

from __future__ import annotations

import argparse
import importlib
import json
import subprocess
import sys
from pathlib import Path
from statistics import geometric_mean

HERE = Path(__file__).parent
Figures = dict[str, float]


def measure(tracer: str, name: str, options: argparse.Namespace) -> Figures:
    command = [sys.executable, str(HERE / "measure.py"), options.what, tracer, name]
    command += ["--workloads", str(options.workloads), "--threads", str(options.threads)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{done.stderr[-2000:]}\n{name} failed under {tracer} (exit {done.returncode})")
    return json.loads(done.stdout.splitlines()[-1])


def ratios(name: str, options: argparse.Namespace) -> Figures:
    if options.what == "capture":
        ours, peer = measure("torchtrace", name, options), measure("dynamo", name, options)
        if ours["ops"] < peer["ops"] / 2 or ours["graphs"] > peer["graphs"]:
            sys.exit(f"{name} was not captured as fully: ours {ours}, Dynamo's {peer}")
        return {
            "first_call": peer["first_call"] / max(ours["first_call"], 1e-4),
            "with_import": (peer["import"] + peer["first_call"]) / (ours["import"] + ours["first_call"]),
            "overhead": peer["overhead"] / ours["overhead"],
        }
    ours = measure(f"torchtrace:{options.backend}", name, options)
    peer = measure("dynamo:inductor", name, options)
    return {
        "over_eager": ours["speedup"],
        "over_inductor": ours["speedup"] / peer["speedup"],
        "first_call": peer["first_call"] / ours["first_call"],
    }


def show(label: str, row: Figures) -> str:
    return f"{label:16}" + "  ".join(f"{key} {value:.2f}x" for key, value in row.items())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["capture", "run"])
    parser.add_argument("group", choices=["FUNCTIONS", "MODELS", "WORKLOADS"])
    parser.add_argument("--workloads", type=Path, default=HERE / "models.py")
    parser.add_argument("--backend", default="native", help="torchtrace's, for run")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--require", nargs="*", default=[], metavar="FIGURE=MINIMUM")
    options = parser.parse_args()

    sys.path.insert(0, str(options.workloads.parent))
    rows = []
    for name in getattr(importlib.import_module(options.workloads.stem), options.group):
        rows.append(ratios(name, options))
        print(show(name, rows[-1]), flush=True)
    means = {key: geometric_mean(row[key] for row in rows) for key in rows[0]}
    print(show("geometric mean", means))
    required = dict(item.split("=") for item in options.require)
    return int(any(means[key] < float(minimum) for key, minimum in required.items()))


if __name__ == "__main__":
    sys.exit(main())

"""Times each public function and the command line on a model, and on one that is ten times as deep.

    python interfaces.py [--depth 20] [NAME ...]

The small time is in units of one eager call of that model. Growth is the large time over the small one, so
10 is linear. Each is the better of two runs, after one that has loaded the modules.
"""

import argparse
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchtrace
from torchtrace import passes

WIDTH = 32


class Block(nn.Module):
    def __init__(self, is_checkpointed: bool) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.gates = nn.Linear(WIDTH, 2 * WIDTH)
        self.mix = nn.Conv1d(WIDTH, WIDTH, 3, padding=1, groups=WIDTH)
        self.is_checkpointed = is_checkpointed

    def update(self, x: torch.Tensor) -> torch.Tensor:
        value, gate = self.gates(self.norm(x)).chunk(2, -1)
        return self.mix((value * gate.sigmoid()).transpose(1, 2)).transpose(1, 2).tanh()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        change = checkpoint(self.update, x, use_reentrant=False) if self.is_checkpointed else self.update(x)
        return x + 0.1 * change


def build(depth: int, is_checkpointed: bool = False) -> tuple[nn.Module, torch.Tensor]:
    return nn.Sequential(*(Block(is_checkpointed) for _ in range(depth))), torch.randn(2, 16, WIDTH)


def tasks(depth: int, folder: Path) -> dict[str, Callable[[], Callable[[], Any]]]:
    """Each does its set-up, and returns what is to be timed."""
    model, x = build(depth)

    def first_call(*args: Any, **kwargs: Any) -> Callable[[], Callable[[], Any]]:
        return lambda: lambda: torchtrace.optimize(*args, **kwargs)(model)(x)

    def after_capture(task: Callable[[Any], Any], **options: Any) -> Callable[[], Callable[[], Any]]:
        def set_up() -> Callable[[], Any]:
            optimized = torchtrace.optimize(**options)(model)
            task(optimized) if options else optimized(x)
            return lambda: task(optimized)

        return set_up

    def on_graph(make: Callable[[], Any], task: Callable[[Any], Any]) -> Callable[[], Callable[[], Any]]:
        def set_up() -> Callable[[], Any]:
            graph = make()
            return lambda: task(graph)

        return set_up

    def recorded(optimized: Any) -> None:
        with torchtrace.record():
            optimized(x)

    def step() -> Callable[[], Any]:
        optimizer = torch.optim.AdamW(model.parameters())

        def train() -> None:
            model(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

        train()
        return torchtrace.optimize()(train)

    def command(*options: str) -> Callable[[], Callable[[], Any]]:
        script = [__file__, "--only-run", "--depth", str(depth)]
        arguments = [sys.executable, "-m", "torchtrace", *options, *script]
        return lambda: lambda: subprocess.run(arguments, check=True, capture_output=True)

    def exported() -> Any:
        return torchtrace.export(model, x)[0]

    def joint() -> Any:
        return torchtrace.joint_graph(model, (x,))

    def stub_of(optimized: Any) -> torchtrace.Stub:
        return torchtrace.stubs(optimized)[0]

    free = ({0: torch.export.Dim("batch")},)
    return {
        "eager": lambda: lambda: model(x),
        "optimize, first call": first_call(),
        "optimize, later call": after_capture(lambda optimized: optimized(x)),
        "backend=eager": first_call("eager"),
        "dynamic=True": first_call(dynamic=True),
        "verify=True": first_call(verify=True),
        "checkpoints": lambda: lambda: torchtrace.optimize()(build(depth, True)[0])(x),
        "training step": step,
        "Stub.guards": after_capture(lambda optimized: stub_of(optimized).guards),
        "Stub.source": after_capture(lambda optimized: stub_of(optimized).source),
        "Stub.plan": after_capture(lambda optimized: stub_of(optimized).plan),
        "Stub.graph.code": after_capture(lambda optimized: stub_of(optimized).graph.code),
        "reset": after_capture(lambda _: torchtrace.reset()),
        "explain": lambda: lambda: str(torchtrace.explain(model)(x)),
        "to_json": after_capture(lambda optimized: torchtrace.report(optimized).to_json()),
        "to_html": after_capture(lambda optimized: torchtrace.report(optimized).to_html()),
        "tap_all": first_call(passes=[passes.tap_all()]),
        "record": after_capture(recorded, passes=[passes.tap_all()]),
        "find_nan": lambda: lambda: torchtrace.find_nan(model, x),
        "export": lambda: exported,
        "dispatch_trace": lambda: lambda: torchtrace.dispatch_trace(model, (x,)),
        "joint_graph": lambda: joint,
        "export_program": lambda: lambda: torchtrace.export_program(model, (x,), dynamic_shapes=free),
        "pickle and load": on_graph(exported, lambda gm: pickle.loads(pickle.dumps(gm))),
        "to_networkx": on_graph(joint, torchtrace.to_networkx),
        "draw": on_graph(joint, lambda gm: torchtrace.draw(gm, folder / "graph.dot")),
        "deduplicate": on_graph(exported, passes.deduplicate),
        "effect_order": on_graph(exported, lambda gm: passes.effect_order(gm.graph)),
        "find_cycle": on_graph(exported, lambda gm: passes.find_cycle(gm.graph)),
        "stable_topological_sort": on_graph(exported, lambda gm: passes.stable_topological_sort(gm.graph)),
        "command": command(),
        "command --html": command("--html", str(folder / "report.html")),
    }


def seconds(set_up: Callable[[], Callable[[], Any]]) -> float:
    torchtrace.reset()
    task = set_up()
    start = time.perf_counter()
    task()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--depth", type=int, default=20)
    parser.add_argument("--only-run", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    torch.set_num_threads(1)
    if options.only_run:
        model, x = build(options.depth)
        model(x)
        return
    with tempfile.TemporaryDirectory() as folder:
        small, large = (tasks(depth, Path(folder)) for depth in (options.depth, 10 * options.depth))
        unit = min(seconds(small["eager"]) for _ in range(5))
        for name in options.names or small:
            seconds(small[name])
            short, long = (min(seconds(each[name]) for _ in range(2)) for each in (small, large))
            print(
                f"{name:26}{short * 1e3:9.1f} ms {short / unit:8.1f} calls   growth {long / short:5.1f}",
                flush=True,
            )


if __name__ == "__main__":
    main()

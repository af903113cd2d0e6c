"""How these samples were written. They stand for users' files: a later format gets new ones beside them."""

import functools
import operator
import os
import pickle
import shutil
import tempfile
from pathlib import Path

import torch
from torch import nn

import torchtrace
from torchtrace import passes

SOURCE = """
class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.tensor([1.0, 2.0, 3.0]))

    def forward(self, batch, shift=1, *, dtype=torch.float64):
        y = torch.nn.functional.relu(batch["x"] * self.gain + shift)
        return {"y": y[..., 1:].to(dtype), "count": 2}


def mapped(x):
    with torch.no_grad():
        return torch.vmap(torch.sin)(x)


def sine(x):
    return x.sin()
"""


def main():
    def save(name, value):
        Path(__file__).with_name(f"{name}_version_1.pickle").write_bytes(pickle.dumps(value, 4))

    program = {"torch": torch}
    exec(compile(SOURCE, "model.py", "exec"), program)  # so that no sample holds a path
    x = torch.ones(2, 3)
    linear = nn.Linear(3, 1)
    nn.init.ones_(linear.weight)
    nn.init.zeros_(linear.bias)
    tapping = torchtrace.optimize("eager", nopython=True, passes=[passes.deduplicate, passes.tap_all()])
    save("module", tapping(linear))
    save("callable", tapping(functools.partial(operator.mul, 2)))
    save("disabled", torchtrace.disable(linear))
    save("export", torchtrace.export(program["Model"](), {"x": x}, 1))
    save("dispatch_trace", torchtrace.dispatch_trace(program["Model"](), ({"x": x}, 1)))
    tap_all = torchtrace.optimize(passes=[passes.tap_all()])
    mapped, _ = torchtrace.export(tap_all(program["mapped"]), x)
    for module in mapped.modules():
        for node in module.graph.nodes:
            node.meta.pop("stack_trace", None)  # it leads through PyTorch's own files
    save("subgraph", mapped)

    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        os.environ.update(TORCHTRACE_DUMP=folder, TORCHTRACE_LOG_FILE=str(log), TORCHTRACE_LOG_FORMAT="json")
        torchtrace.reset()
        torchtrace.set_logs("stubs")
        with torchtrace.record() as entries:
            tap_all(program["sine"])(x)
        save("record", list(entries))
        save("report", torchtrace.report())
        shutil.copy(log, Path(__file__).with_name("log_version_1.jsonl"))
        shutil.copy(Path(folder, "__compiled_fn_1.pickle"), Path(__file__).with_name("dump_version_1.pickle"))


if __name__ == "__main__":
    main()

"""`TORCHTRACE_DUMP=folder`: saves each graph on its way to the backend."""

import pickle
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx

from torchtrace import _C
from torchtrace._capture.options import dump_folder
from torchtrace._export.aten_graph import Input, lower
from torchtrace._inspect.networkx import FORMAT_VERSION, to_networkx

_PICKLE_PROTOCOL = 5


def save_graph(gm: fx.GraphModule, example_inputs: Sequence[Any]) -> None:
    """Looking at a program must not stop it, so a failure is a warning."""
    if not dump_folder():
        return
    name = gm.meta["stub"]
    try:
        _write(gm, name)
        if _needs_gradients(gm):
            name += ".joint"
            _write(_joint_graph(gm, example_inputs), name)
    except Exception as error:
        warnings.warn(f"TORCHTRACE_DUMP could not save {name}: {type(error).__name__}: {error}", stacklevel=1)


def save_stub(stub: _C.Stub) -> None:
    """What only exists once the backend has run."""
    try:
        for suffix, text in (("source.py", stub.source), ("plan.txt", stub.plan)):
            if text is not None and dump_folder():
                header = f"# torchtrace {suffix.partition('.')[0]}, version {FORMAT_VERSION}: {stub.name}"
                (Path(dump_folder()) / f"{stub.name}.{suffix}").write_text(
                    f"{header}\n{text}\n", encoding="utf-8"
                )
    except OSError as error:
        warnings.warn(f"TORCHTRACE_DUMP could not save {stub.name}: {error}", stacklevel=1)


def _write(gm: fx.GraphModule, name: str) -> None:
    place = Path(dump_folder())
    place.mkdir(parents=True, exist_ok=True)
    code = gm.graph.python_code("self").src.strip()  # unlike gm.code, this leaves gm as it is
    header = f"# torchtrace graph, version {FORMAT_VERSION}: {name}"
    (place / f"{name}.py").write_text(f"{header}\n{code}\n", encoding="utf-8")
    (place / f"{name}.pickle").write_bytes(pickle.dumps(to_networkx(gm), _PICKLE_PROTOCOL))


def _needs_gradients(gm: fx.GraphModule) -> bool:
    outputs = gm.graph.find_nodes(op="output")[0].all_input_nodes
    return torch.is_grad_enabled() and any(
        getattr(output.meta.get("tensor_meta"), "requires_grad", False) for output in outputs
    )


def _joint_graph(gm: fx.GraphModule, example_inputs: Sequence[Any]) -> fx.GraphModule:
    inputs = []
    for node, value in zip(gm.graph.find_nodes(op="placeholder"), example_inputs, strict=True):
        parameter = node.target if isinstance(value, torch.nn.Parameter) else None
        inputs.append(Input(value, node.name, parameter=parameter))
    lowered = lower(gm, example_inputs, inputs, joint=True)
    return fx.GraphModule(lowered.attributes, lowered.graph)

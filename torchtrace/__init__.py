"""Capture PyTorch programs as graphs, and see which stub is which graph.

@torchtrace.optimize("native")
def scale(x, gain):
    return x.cos() * gain
"""

import importlib
from typing import TYPE_CHECKING

from torchtrace import _extension  # noqa: F401  (first, since it explains an extension that can't be loaded)

# isort: split
from torchtrace import _rules, _standins  # noqa: F401  (now, before the program can patch what they refer to)
from torchtrace._backends import list_backends, lookup_backend, register_backend
from torchtrace._C import Stub
from torchtrace._config import config
from torchtrace._control import allow_in_graph, disable, graph_break, mark_dynamic, reset, set_logs
from torchtrace._errors import BackendError, GraphBreakError, TorchTraceError
from torchtrace._optimize import optimize
from torchtrace._stubs import on_stub, stub, stubs

# What capture itself does not need is loaded on first use, from these modules.
_HOMES = {
    "dispatch_trace": "_export.graphs",
    "draw": "_draw",
    "explain": "_report",
    "export": "_export.graphs",
    "find_nan": "_find_nan",
    "joint_graph": "_export.graphs",
    "passes": "passes",
    "record": "_record",
    "report": "_report",
    "tap": "_taps",
    "to_networkx": "_networkx",
}

if TYPE_CHECKING:
    from torchtrace import passes
    from torchtrace._draw import draw
    from torchtrace._export.graphs import dispatch_trace, export, joint_graph
    from torchtrace._find_nan import find_nan
    from torchtrace._networkx import to_networkx
    from torchtrace._record import record
    from torchtrace._report import explain, report
    from torchtrace._taps import tap
else:  # or a type checker would accept any name

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        home = importlib.import_module(f"{__name__}.{_HOMES[name]}")
        return globals().setdefault(name, home if name == _HOMES[name] else getattr(home, name))


def __dir__() -> list[str]:
    return sorted({*__all__, *(name for name in globals() if name.startswith("__"))})


__all__ = [
    "BackendError",
    "GraphBreakError",
    "Stub",
    "TorchTraceError",
    "allow_in_graph",
    "config",
    "disable",
    "dispatch_trace",
    "draw",
    "explain",
    "export",
    "find_nan",
    "graph_break",
    "joint_graph",
    "list_backends",
    "lookup_backend",
    "mark_dynamic",
    "on_stub",
    "optimize",
    "passes",
    "record",
    "register_backend",
    "report",
    "reset",
    "set_logs",
    "stub",
    "stubs",
    "tap",
    "to_networkx",
]

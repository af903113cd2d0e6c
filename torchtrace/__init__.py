"""Capture PyTorch programs as graphs, and see which stub is which graph.

@torchtrace.optimize("native")
def scale(x, gain):
    return x.cos() * gain
"""

import importlib
from typing import TYPE_CHECKING

# The extension first, since this explains one that can't be loaded. Then the rules and the stand-ins' list,
# before the program can patch what they refer to.
from torchtrace._base import extension as _extension  # noqa: F401
from torchtrace._tracing import callees as _callees  # noqa: F401
from torchtrace._tracing import rules as _rules  # noqa: F401
from torchtrace._tracing import standins as _standins  # noqa: F401

# isort: split
from torchtrace._backends import dynamo as _dynamo  # noqa: F401
from torchtrace._backends.registry import list_backends, lookup_backend, register_backend
from torchtrace._base.config import config
from torchtrace._base.control import allow_in_graph, graph_break, mark_dynamic, set_logs
from torchtrace._base.errors import BackendError, GraphBreakError, TorchTraceError
from torchtrace._base.version import __version__ as __version__
from torchtrace._C import Stub
from torchtrace._capture import stances as _stances  # noqa: F401
from torchtrace._capture.disable import disable
from torchtrace._capture.drop_in import compile, install
from torchtrace._capture.optimize import optimize
from torchtrace._capture.stubs import on_stub, reset, stub, stubs

# What capture itself does not need is loaded on first use, from these modules.
_HOMES = {
    "dispatch_trace": "_export.graphs",
    "draw": "_inspect.draw",
    "explain": "_report",
    "export": "_export.graphs",
    "export_program": "_export.program",
    "find_nan": "_inspect.find_nan",
    "joint_graph": "_export.graphs",
    "passes": "passes",
    "record": "_capture.record",
    "report": "_report",
    "tap": "_capture.tap",
    "to_networkx": "_inspect.networkx",
}

if TYPE_CHECKING:
    from torchtrace import passes
    from torchtrace._capture.record import record
    from torchtrace._capture.tap import tap
    from torchtrace._export.graphs import dispatch_trace, export, joint_graph
    from torchtrace._export.program import export_program
    from torchtrace._inspect.draw import draw
    from torchtrace._inspect.find_nan import find_nan
    from torchtrace._inspect.networkx import to_networkx
    from torchtrace._report import explain, report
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
    "compile",
    "config",
    "disable",
    "dispatch_trace",
    "draw",
    "explain",
    "export",
    "export_program",
    "find_nan",
    "graph_break",
    "install",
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

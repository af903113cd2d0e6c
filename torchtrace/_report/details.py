"""What the page shows of one stub: its graph's code and nodes, and its bytecode."""

import dis
import io
import types
from typing import Any

from torch import fx

from torchtrace import _C
from torchtrace._capture.plans import label_of
from torchtrace._fx.origins import is_in_torch, plain_path, stack_of

_WIDEST_INSTRUCTION = 160  # a constant can be of any size


def of_graph(gm: fx.GraphModule) -> dict[str, Any]:
    """`lines` are those that the graph captured, and a node's `stack` is positions in that list."""
    lines: dict[tuple[str, int, str], int] = {}

    def stack_at(node: fx.Node) -> list[int]:
        stack = stack_of(node)
        shown = [frame for frame in stack if not is_in_torch(frame[0])] or stack
        return [lines.setdefault(frame, len(lines)) for frame in shown]

    positions = {node: position for position, node in enumerate(gm.graph.nodes)}
    nodes = [
        {
            "name": node.name,
            "op": node.op,
            "label": label_of(node),
            "value": _value_of(node),
            "inputs": [positions[used] for used in node.all_input_nodes],
            "modules": _modules_of(node),
            "stack": stack_at(node),
        }
        for node in positions
    ]
    code = [_code_of(gm)]
    for path, module in gm.named_modules():
        if path and isinstance(module, fx.GraphModule):
            code.append(f"# self.{path}\n{_code_of(module)}")
            for node in module.graph.nodes:
                stack_at(node)
    return {"code": "\n\n".join(code), "nodes": nodes, "lines": list(lines)}


def _code_of(gm: fx.GraphModule) -> str:
    return str(gm.graph.python_code("self").src).strip()  # unlike gm.code, this leaves gm as it is


def _modules_of(node: fx.Node) -> list[str]:
    """The paths of those that were running, outermost first, without the root."""
    paths = (plain_path(path) for path, _ in node.meta.get("nn_module_stack", {}).values())
    return [path for path in paths if path]


def _value_of(node: fx.Node) -> str:
    meta = node.meta.get("tensor_meta")
    if meta is None or not hasattr(meta, "shape"):
        return ""
    return f"{str(meta.dtype).removeprefix('torch.')}{list(meta.shape)}"


class Listings:
    """Disassembled code. All the stubs of a function share its listing, so they refer to it by position."""

    def __init__(self) -> None:
        self.texts: list[str] = []
        self._positions: dict[int, int] = {}  # by id: the history keeps the code alive

    def of_site(self, site: dict[str, Any], traces: list[dict[str, Any]]) -> dict[str, Any]:
        """The code in which the site lies, and what these traces of it run instead."""
        offset = "" if site["offset"] is None else f", from offset {site['offset']}"
        return {
            "start": site["code"].co_qualname + offset,
            "before": self._position_of(site["code"]),
            "after": [self._position_of(trace["rewritten"]) for trace in traces if trace["rewritten"]],
        }

    def _position_of(self, code: types.CodeType) -> int:
        if id(code) not in self._positions:
            self._positions[id(code)] = len(self.texts)
            self.texts.append(_disassembly(code))
        return self._positions[id(code)]


def _disassembly(code: types.CodeType) -> str:
    text = io.StringIO()
    dis.dis(code.replace(co_consts=tuple(map(_harmless, code.co_consts))), file=text, depth=0)
    return "\n".join(line[:_WIDEST_INSTRUCTION] for line in text.getvalue().splitlines())


class _Named:
    def __init__(self, name: str) -> None:
        self._name = name

    def __repr__(self) -> str:
        return f"<{self._name}>"


def _harmless(constant: Any) -> object:
    """Rewritten code holds the program's objects, whose `__repr__` a report must not run."""
    kind = type(constant)
    if kind in (tuple, frozenset):
        return kind(map(_harmless, constant))
    if kind is slice:
        return slice(*map(_harmless, (constant.start, constant.stop, constant.step)))
    if kind in (
        str,
        bytes,
        bool,
        float,
        complex,
        types.NoneType,
        types.EllipsisType,
        types.CodeType,
        _C.Stub,
    ):
        return constant
    if kind is int and constant.bit_length() < _WIDEST_INSTRUCTION:
        return constant
    has_name = kind in (type, types.FunctionType, types.BuiltinFunctionType)
    return _Named(constant.__qualname__ if has_name else f"{kind.__qualname__} object")

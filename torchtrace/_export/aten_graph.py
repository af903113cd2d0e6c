"""The functional ATen graph of a torch-level one, which csrc/runtime/functionalize.h makes, as FX nodes."""

import dataclasses
import enum
import operator
from collections.abc import Sequence
from typing import Any, NoReturn, cast

import torch
from torch import fx

from torchtrace import _C
from torchtrace._base.errors import TorchTraceError
from torchtrace._capture import record
from torchtrace._export.aten_meta import AtenNotes, Layout
from torchtrace._fx import transforms
from torchtrace._fx.subgraphs import call_body, with_direct_calls

aten = torch.ops.aten


@dataclasses.dataclass
class Input:
    """A value that the ATen graph starts from."""

    value: Any
    target: str
    is_attribute: bool = False
    parameter: str | None = None
    name: str | None = None  # of an argument, as the user would write it


@dataclasses.dataclass
class Lowered:
    graph: fx.Graph
    attributes: dict[str, Any]
    updated: list[int]  # the inputs that get a final copy_
    tangents: dict[str, torch.Tensor]  # an example of each, by name


def origins_of(gm: fx.GraphModule) -> dict[int, dict[str, Any]]:
    """The meta that says where each node comes from. One that a pass added goes with the one before."""
    origins: dict[int, dict[str, Any]] = {-1: {}}
    for place, node in enumerate(gm.graph.nodes):
        has_origin = node.op.startswith("call") and "stack_trace" in node.meta
        origins[place] = node.meta if has_origin else origins[place - 1]
    return origins


def lower(gm: fx.GraphModule, operands: Sequence[Any], inputs: Sequence[Input], *, joint: bool) -> Lowered:
    """`operands` go with `gm`'s placeholders. Those that are tensors must be among the values of `inputs`."""
    gm = with_direct_calls(gm)
    origins = origins_of(gm)

    def refuse(reason: str, source: int) -> NoReturn:
        where = origins[source].get("stack_trace", "")
        raise TorchTraceError(f"this can't be an ATen graph: {reason}\n{where}".rstrip())

    values = [each.value for each in inputs]
    token = record.open_logs.set(())  # this run is not the program's
    try:
        listing = _C.functionalize(gm, operands, values, joint, _substitute, detach_new, refuse)
    finally:
        record.open_logs.reset(token)
    layouts, instructions, outputs, tangents, constants, updated = listing

    builder = Builder(layouts, constants, AtenNotes())
    starts = [(place, each, "forward") for place, each in enumerate(inputs)]
    starts += [(value, Input(None, f"tangent_{place}"), "backward") for value, _, place in tangents]
    for start in sorted(starts, key=lambda start: start[1].is_attribute):
        builder.add_input(*start)
    for name, overload, args, kwargs, results, source, is_backward in instructions:
        builder.origin, builder.phase = origins[source], "backward" if is_backward else "forward"
        builder.add_call(name, overload, args, kwargs, results)
    builder.add_outputs(outputs)
    if joint:
        _name_gradients(builder.graph, inputs)
    examples = {f"tangent_{place}": example for _, example, place in tangents}
    return Lowered(builder.graph, builder.attributes, updated, examples)


def _name_gradients(graph: fx.Graph, inputs: Sequence[Input]) -> None:
    """The last outputs are the inputs' gradients. A node that is two outputs gets an alias for the second."""
    output = graph.output_node()
    returned = list(cast(Any, output.args[0]))
    first = len(returned) - len(inputs)
    for place, each in enumerate(inputs, start=first):
        if (node := returned[place]) is None:
            continue
        if "gradient_of" in node.meta or any(node is earlier for earlier in returned[:first]):
            with graph.inserting_before(output):
                returned[place] = graph.call_function(aten.alias.default, (node,))
            node.meta.notes.describe_like(returned[place], node)
        returned[place].meta["gradient_of"] = each.parameter or each.name or each.target
    output.args = (tuple(returned),)


class Builder:
    """In what it is given, a value of the IR is a tuple of its id."""

    def __init__(
        self, layouts: list[Any], constants: list[tuple[int, torch.Tensor]], notes: AtenNotes
    ) -> None:
        self.graph = fx.Graph()
        self.attributes: dict[str, Any] = {}
        self.origin: dict[str, Any] = {}
        self.phase = "forward"
        self._layouts = [layout and Layout(*layout) for layout in layouts]
        self._constants = {
            value: (f"_tensor_constant{at}", each) for at, (value, each) in enumerate(constants)
        }
        self.nodes: dict[int, fx.Node] = {}
        self._notes = notes

    def add_input(self, value: int, each: Input, phase: str) -> None:
        node = self.graph.create_node("get_attr" if each.is_attribute else "placeholder", each.target)
        self._notes.describe(node, self._layouts[value] or each.value, self.origin, phase=phase)
        if each.is_attribute:
            self.attributes[each.target] = each.value
        else:
            node.target = node.name  # which is unique, and an identifier
        if each.parameter is not None:
            node.meta["parameter"] = each.parameter
        self.nodes[value] = node

    def add_call(
        self, name: str, overload: str, args: list[Any], kwargs: dict[str, Any], results: list[Any]
    ) -> None:
        namespace, name = name.split("::")
        target = getattr(getattr(getattr(torch.ops, namespace), name), overload or "default")
        node_kwargs = {key: self.node_of(value) for key, value in kwargs.items()}
        node_args = tuple(self.node_of(args))
        node = self.graph.create_node("call_function", target, node_args, node_kwargs, target._opname)
        # What reads a tensor from now on must come after the store.
        if target is aten.copy_.default or (name.endswith("_") and results == [None]):
            results = args[:1]
        self._define(node, results if len(results) > 1 else results[0] if results else None)

    def _define(self, node: fx.Node, result: Any) -> None:
        self._notes.describe(node, self._layout_of(result), self.origin, phase=self.phase)
        if type(result) is tuple:
            self.nodes[result[0]] = node
        elif type(result) is list:
            for index, item in enumerate(result):
                if type(item) in (tuple, list):
                    self._define(self.graph.call_function(operator.getitem, (node, index)), item)

    def _layout_of(self, result: Any) -> Any:
        if type(result) is list:
            return [self._layout_of(item) for item in result]
        return self._layouts[result[0]] if type(result) is tuple else result

    def node_of(self, argument: Any) -> Any:
        if type(argument) is list:
            return [self.node_of(item) for item in argument]
        if type(argument) is not tuple:
            return argument
        (value,) = argument
        if value not in self.nodes:
            name, tensor = self._constants[value]
            self.add_input(value, Input(tensor, name, is_attribute=True), self.phase)
        return self.nodes[value]

    def add_outputs(self, outputs: list[tuple[int, Any]]) -> None:
        returned = []
        for place, (value, constant) in enumerate(outputs):
            if isinstance(constant, enum.Enum):  # older versions of FX can't write one in source code
                self.attributes[f"_result{place}"] = constant
                returned.append(self.graph.create_node("get_attr", f"_result{place}"))
            else:
                returned.append(constant if value < 0 else self.node_of((value,)))
        self.graph.output(tuple(returned))
        for node in reversed(self.graph.nodes):
            if not node.users and (node.op == "get_attr" or node.target is operator.getitem):
                self.graph.erase_node(node)


def _substitute(target: Any) -> Any:
    """What to call for a node's target."""
    if (
        target is transforms.checkpoint
    ):  # recomputing would draw other random numbers in each run of the graph
        return lambda body, args, free, /, **options: Body(body).forward(*args, *free)
    if any(target is each for each in (*transforms.TARGETS, call_body)):
        return lambda body, /, *args, **kwargs: target(Body(body), *args, **kwargs)
    return _one_hot if target is torch._C._nn.one_hot else target


class Body(fx.Interpreter):
    """A subgraph, with the same substitutes."""

    def forward(self, *args: Any) -> Any:
        self.extra_traceback = False
        return self.run(*args)

    def call_function(self, target: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return _substitute(target)(*args, **kwargs)


def _one_hot(tensor: torch.Tensor, num_classes: int) -> torch.Tensor:
    """PyTorch's own reads the indices into Python in order to check them."""
    is_in_range = ((tensor >= 0) & (tensor < num_classes)).all()
    aten._assert_async.msg(is_in_range, "Class values must be non-negative and smaller than num_classes.")
    return (tensor.unsqueeze(-1) == torch.arange(num_classes, device=tensor.device)).long()


def detach_new(result: Any, operands: list[Any]) -> Any:
    def detached(value: Any) -> Any:
        is_new = isinstance(value, torch.Tensor) and all(value is not operand for operand in operands)
        return value.detach() if is_new else value

    return fx.node.map_aggregate(result, detached)

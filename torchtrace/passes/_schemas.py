"""What a call may do when nothing is known of its operands, going by ATen's schemas for its name.

This is for graphs without metadata, such as those of `symbolic_trace`. Every answer errs towards more
effects and more aliases, and a call that has no schema gets no answer.
"""

from __future__ import annotations

import dataclasses
import inspect
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._ops import OpOverload, OpOverloadPacket


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


def _operators(names: str) -> frozenset[object]:
    return frozenset(getattr(operator, f"__{name}__") for name in names.split())


_ARITHMETIC = _operators("add sub mul truediv floordiv mod pow matmul and or xor lshift rshift")
_ARITHMETIC |= _operators("neg abs invert lt le gt ge eq ne")
_IN_PLACE = _operators("iadd isub imul itruediv ifloordiv imod ipow imatmul iand ior ixor ilshift irshift")
_IN_PLACE |= _operators("setitem delitem")

_TORCH_MODULES = frozenset(
    {"torch", "torch.functional", "torch.nn.functional", "torch._C._nn"}
    | {"torch._C._fft", "torch._C._linalg", "torch._C._special"}
)

# Methods that have no schema, and return the tensor itself or a converted copy.
_CONVERSIONS = _words("bfloat16 bool byte char cpu cuda double float half int long short")
# These may return an operand or a view of one, though neither their schemas nor their tags say so.
_SILENT_ALIASES = _words(
    "_unsafe_view cartesian_prod conj_physical dequantize einsum meshgrid sum_to_size to_dense type_as "
    "unsafe_chunk unsafe_split unsafe_split_with_sizes"
)
# Views that are always a new object.
_NEW_VIEWS = _words("chunk expand narrow permute select slice split t transpose unbind unsqueeze view")
# Parameters that turn on a write that no schema declares, and that may be to any operand.
_WRITE_SWITCHES = _words("inplace max_norm running_mean")


class Guess(NamedTuple):
    aliased: Sequence[fx.Node] = ()
    written: Sequence[fx.Node] = ()
    may_return_operand: bool = False
    is_random: bool = False
    reads_data: bool = False  # to find its result's size, or to return a number


class _Parameter(NamedTuple):
    position: int | None  # None if it is keyword-only
    name: str

    def value_in(self, node: fx.Node) -> Any:
        is_positional = self.position is not None and self.position < len(node.args)
        return node.args[self.position or 0] if is_positional else node.kwargs.get(self.name)


@dataclasses.dataclass
class _Summary:
    """Of all the overloads of one name."""

    aliased: set[_Parameter] = dataclasses.field(default_factory=set)
    written: set[_Parameter] = dataclasses.field(default_factory=set)
    write_switches: set[_Parameter] = dataclasses.field(default_factory=set)
    aliases_any: bool = False
    may_return_operand: bool = True
    is_random: bool = False
    reads_data: bool = False
    takes_tensor: bool = True  # as its first argument
    returns_tensor: bool = True

    def add(self, overload: OpOverload) -> None:
        schema, tags = overload._schema, {tag.name for tag in overload.tags}
        for position, argument in enumerate(schema.arguments):
            name = "input" if argument.name == "self" and overload.namespace == "aten" else argument.name
            for spelling in {name, argument.name}:
                parameter = _Parameter(None if argument.kwarg_only else position, spelling)
                if argument.alias_info is not None:
                    self.aliased.add(parameter)
                if argument.alias_info is not None and argument.alias_info.is_write:
                    self.written.add(parameter)
                if spelling in _WRITE_SWITCHES:
                    self.write_switches.add(parameter)
        self.aliases_any |= "maybe_aliasing_or_mutating" in tags
        self.is_random |= "nondeterministic_seeded" in tags
        self.reads_data |= not tags.isdisjoint({"dynamic_output_shape", "data_dependent_output"})
        self.takes_tensor &= bool(schema.arguments) and str(schema.arguments[0].type) == "Tensor"
        self.returns_tensor &= [str(result.type) for result in schema.returns] == ["Tensor"]


def _overloads_of(packet: object) -> list[OpOverload]:
    """Without those that only TorchScript has, such as `add` of two lists."""
    if not isinstance(packet, OpOverloadPacket):
        return []
    overloads = [getattr(packet, name) for name in packet.overloads()]
    known = [overload for overload in overloads if torch._C._dispatch_has_kernel(overload.name())]
    return known or overloads


def _summarize(target: Any) -> _Summary | None:
    name = target if isinstance(target, str) else getattr(target, "__name__", "").partition(".")[0]
    if isinstance(target, str) and name in _CONVERSIONS:
        return _Summary(aliased={_Parameter(0, "self")})
    if isinstance(target, OpOverload):
        overloads = [target]
    elif isinstance(target, OpOverloadPacket):
        overloads = _overloads_of(target)
    elif hasattr(torch.Tensor, name) if isinstance(target, str) else _is_torch_function(target):
        overloads = _overloads_of(getattr(torch.ops.aten, name, None))
    else:
        return None
    # A call that returns nothing is made for some effect.
    if not overloads or not all(each._schema.returns or each._schema.is_mutable for each in overloads):
        return None

    summary = _Summary(aliases_any=name in _SILENT_ALIASES, may_return_operand=name not in _NEW_VIEWS)
    summary.written.add(_Parameter(None, "out"))
    summary.aliased.add(_Parameter(None, "out"))
    for overload in overloads:
        summary.add(overload)
    if inspect.isfunction(target):  # Its parameters are not those of the operator that it wraps.
        parameters = map(_Parameter._make, enumerate(inspect.signature(target).parameters))
        summary.write_switches = {each for each in parameters if each.name in _WRITE_SWITCHES}
        summary.returns_tensor &= not summary.reads_data
    return summary


def _is_torch_function(target: Any) -> bool:
    """A user's wrapper may have copied `__module__`, but it has its own globals."""
    if inspect.isfunction(target):
        return target.__globals__.get("__name__") in _TORCH_MODULES
    return inspect.isbuiltin(target) and target.__module__ in _TORCH_MODULES


def _nodes_in(value: Any) -> list[fx.Node]:
    found: list[fx.Node] = []
    fx.map_arg(value, found.append)
    return found


def _is_among(target: object, functions: frozenset[object]) -> bool:
    return inspect.isbuiltin(target) and target in functions


class Guesser:
    def __init__(self) -> None:
        self._summaries: dict[int, _Summary | None] = {}  # by the id of a target that the graph keeps alive

    def guess(self, node: fx.Node, tensors: set[fx.Node]) -> Guess | None:
        operands, first = node.all_input_nodes, _nodes_in(node.args[:1])
        if _is_among(node.target, _ARITHMETIC):
            # The sum of two lists holds the same tensors.
            return Guess() if node in tensors else Guess(operands, may_return_operand=True)
        if _is_among(node.target, _IN_PLACE):
            return Guess(first if tensors.issuperset(first) else operands, first, may_return_operand=True)
        if node.target is operator.getitem or node.target is operator.pos or node.target is getattr:
            return Guess(first, may_return_operand=True)

        summary = self._summary_of(node)
        if summary is None:
            return None
        switches = (parameter.value_in(node) for parameter in summary.write_switches)
        writes_any = any(switch is not None and switch is not False for switch in switches)
        aliased = _nodes_in([parameter.value_in(node) for parameter in summary.aliased])
        written = _nodes_in([parameter.value_in(node) for parameter in summary.written])
        return Guess(
            operands if summary.aliases_any or writes_any else aliased,
            operands if writes_any else written,
            summary.may_return_operand,
            summary.is_random,
            summary.reads_data,
        )

    def find_tensors(self, nodes: Sequence[fx.Node], declared: set[fx.Node]) -> set[fx.Node]:
        """Adds the nodes that would make the graph fail unless they were tensors, and what follows."""
        tensors = set(declared)
        for node in reversed(nodes):
            summary, operands = self._summary_of(node), node.all_input_nodes
            if summary and summary.takes_tensor and node.args and isinstance(node.args[0], fx.Node):
                tensors.add(node.args[0])
            if _is_among(node.target, _ARITHMETIC) and node in tensors and len(operands) == 1:
                tensors.update(operands)
        for node in nodes:
            summary = self._summary_of(node)
            is_arithmetic = _is_among(node.target, _ARITHMETIC)
            if (summary and summary.returns_tensor) or (
                is_arithmetic and tensors.intersection(node.all_input_nodes)
            ):
                tensors.add(node)
        return tensors

    def _summary_of(self, node: fx.Node) -> _Summary | None:
        if node.op not in ("call_function", "call_method"):
            return None
        if id(node.target) not in self._summaries:
            self._summaries[id(node.target)] = _summarize(node.target)
        return self._summaries[id(node.target)]

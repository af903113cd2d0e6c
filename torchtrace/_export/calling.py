"""How an exported graph takes its arguments, checks them against its assumptions, and returns its result."""

import contextlib
import dataclasses
import enum
import functools
import inspect
import re
import sys
import types
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import fx, nn
from torch.utils import _pytree as pytree

from torchtrace._base.errors import TorchTraceError

_PLAIN_TYPES = (
    *(type(None), bool, int, float, complex, str, bytes),
    *(torch.Size, torch.dtype, torch.device, torch.layout, torch.memory_format),
)
_POSITIONAL_REST = inspect.Parameter("args", inspect.Parameter.VAR_POSITIONAL)
_ANY_ARGUMENTS = inspect.Signature(
    [_POSITIONAL_REST, inspect.Parameter("kwargs", inspect.Parameter.VAR_KEYWORD)]
)
_RESERVED_ARGUMENTS = inspect.signature(lambda *_args, **_kwargs: None)


def is_plain_constant(value: object) -> bool:
    return type(value) in _PLAIN_TYPES or isinstance(value, enum.Enum)


def leaves_with_names(
    tree: Any, root: str, is_leaf: Callable[[Any], bool] | None = None
) -> tuple[list[tuple[str, Any]], pytree.TreeSpec]:
    """Each leaf with the way to it, as in `batch['ids'][0]`."""
    leaves, spec = pytree.tree_flatten(tree, is_leaf)
    try:
        names = [root + pytree.keystr(path) for path, _ in pytree.tree_leaves_with_path(tree, is_leaf)]
    except ValueError:  # A class may be registered without a way to name its children.
        names = [f"{root} (leaf {place})" for place in range(len(leaves))]
    return list(zip(names, leaves, strict=True)), spec


class TensorKind(NamedTuple):
    """What a graph assumes of a tensor. Strides that lead nowhere are 0.

    A free size is None. The tensor is then dense, and `strides` only says in which order its dimensions lie.
    """

    shape: tuple[int | None, ...]
    dtype: torch.dtype
    device: torch.device
    strides: tuple[int, ...] | None

    @staticmethod
    def of(tensor: torch.Tensor) -> "TensorKind":
        shape = tuple(tensor.shape)
        strides = None
        if tensor.layout is torch.strided and tensor.numel() > 0:
            strides = tuple(
                step if size > 1 else 0 for size, step in zip(shape, tensor.stride(), strict=True)
            )
        return TensorKind(shape, tensor.dtype, tensor.device, strides)

    def at_sizes_of(self, tensor: torch.Tensor) -> "TensorKind":
        if None not in self.shape or len(self.shape) != tensor.dim():
            return self
        shape = tuple(
            given if size is None else size for size, given in zip(self.shape, tensor.shape, strict=True)
        )
        strides, step = [0] * len(shape), 1
        for _, dim in sorted((stride, dim) for dim, stride in enumerate(self.strides or ())):
            strides[dim], step = step if shape[dim] > 1 else 0, step * shape[dim]
        return self._replace(shape=shape, strides=tuple(strides) if step > 0 else None)


@dataclasses.dataclass(frozen=True)
class Leaf:
    """One leaf of the arguments: a kind of tensor, or the very value that the graph was specialised on."""

    name: str
    expected: Any

    @staticmethod
    def of(name: str, example: Any) -> "Leaf":
        return Leaf(name, TensorKind.of(example) if isinstance(example, torch.Tensor) else example)

    def check(self, value: Any) -> None:
        expected = self.expected
        if not isinstance(expected, TensorKind):
            if _is_same(value, expected):
                return
            if is_plain_constant(expected):
                self._refuse(f"{expected!r:.80}", f"{value!r:.80}")
            raise TorchTraceError(
                f"this graph was traced for {self.name} being one particular {type(expected).__name__}, "
                "not another; trace it again, or register its class with torch.utils._pytree"
            )
        if not isinstance(value, torch.Tensor):
            self._refuse("a tensor", f"{value!r:.80}")
        for field, want, got in zip(
            expected._fields, expected.at_sizes_of(value), TensorKind.of(value), strict=True
        ):
            if want is not None and want != got:
                self._refuse(f"a tensor of {field} {want}", f"one of {field} {got}")

    def _refuse(self, expected: str, found: str) -> NoReturn:
        raise TorchTraceError(
            f"this graph was traced for {self.name} being {expected}, and was given {found}; trace it again"
        )


def _is_same(value: object, expected: object) -> bool:
    """By spelling, so that 1 is not True, 0.0 is not -0.0, and a NaN is itself."""
    if value is expected:
        return True
    return type(value) is type(expected) and is_plain_constant(value) and repr(value) == repr(expected)


@dataclasses.dataclass
class Inputs:
    """The flat inputs of a graph."""

    leaves: list[Leaf]
    # For each tensor whose identity the function looked at, the positions of the leaves that were it.
    identities: dict[int, list[int]] = dataclasses.field(default_factory=dict)
    # The tensors that a functional graph updates at its end, too late for others that share their memory.
    updated: list[int] = dataclasses.field(default_factory=list)
    # On the free sizes, each with its text; see free_sizes.py.
    conditions: list[tuple[Any, str]] = dataclasses.field(default_factory=list)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Inputs":
        return self  # a copy of the graph is specialised on the same objects

    def check(self, values: Sequence[Any]) -> None:
        if torch.jit.is_tracing() or any(isinstance(value, fx.Proxy) for value in values):
            return  # these tracers have no real sizes to check
        for leaf, value in zip(self.leaves, values, strict=True):
            leaf.check(value)
        for condition, text in self.conditions:
            holds = _evaluate(condition, values)
            if isinstance(holds, bool) and not holds:  # torch.export keeps track of its own symbols
                raise TorchTraceError(
                    f"this graph was traced for {text}, which these arguments don't meet; trace it again"
                )
        for place, twins in self.identities.items():
            if (found := _positions_of(values[place], values)) != twins:
                other = self.leaves[min(set(found) ^ set(twins))].name
                raise TorchTraceError(
                    f"this graph depends on whether {self.leaves[place].name} is {other}; trace it again"
                )
        for place in self.updated:
            refuse_overlap(place, values, [leaf.name for leaf in self.leaves])


def _evaluate(condition: Any, values: Sequence[Any]) -> Any:
    from torchtrace._fx.sizes import FUNCTIONS  # which imports sympy

    if type(condition) is not tuple:
        return condition
    if condition[0] == "size":
        return values[condition[1]].size(condition[2])
    operands = [_evaluate(part, values) for part in condition[1:]]
    return (
        functools.reduce(FUNCTIONS[condition[0]], operands)
        if operands[1:]
        else FUNCTIONS[condition[0]](*operands)
    )


def _positions_of(wanted: object, values: Sequence[Any]) -> list[int]:
    return [place for place, value in enumerate(values) if value is wanted]


def refuse_overlap(written: int, values: Sequence[Any], names: Sequence[str]) -> None:
    for place, value in enumerate(values):
        if place != written and isinstance(value, torch.Tensor) and _overlap(values[written], value):
            raise TorchTraceError(
                f"{names[written]} is written to and shares memory with {names[place]}, which a graph "
                "without in-place operations can't express; pass a clone"
            )


def _overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    if not all(tensor.layout is torch.strided and tensor.numel() > 0 for tensor in (first, second)):
        return False
    if first.untyped_storage() is not second.untyped_storage():
        return False
    (start, end), (other_start, other_end) = _byte_range(first), _byte_range(second)
    return start < other_end and other_start < end


def _byte_range(tensor: torch.Tensor) -> tuple[int, int]:
    first = int(tensor.storage_offset())
    last = first + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return first * tensor.itemsize, (last + 1) * tensor.itemsize


@dataclasses.dataclass
class Arguments:
    """A function's arguments by name, so that they can come by position or by keyword."""

    signature: inspect.Signature
    specs: dict[str, pytree.TreeSpec]  # in the order of the example call
    inputs: Inputs

    def __deepcopy__(self, memo: dict[int, Any]) -> "Arguments":
        return self

    @staticmethod
    def of(
        f: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], compared: Collection[int]
    ) -> "Arguments":
        signature = signature_of(f, args, kwargs)
        specs, named = {}, []
        for name, argument in by_name(signature, args, kwargs).items():
            leaves, specs[name] = leaves_with_names(argument, name)
            named += leaves
        values = [value for _, value in named]
        identities = {
            at: _positions_of(value, values) for at, value in enumerate(values) if id(value) in compared
        }
        return Arguments(signature, specs, Inputs([Leaf.of(*pair) for pair in named], identities))

    def flatten(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        given = by_name(self.signature, args, kwargs)
        leaves = []
        for name, spec in self.specs.items():
            argument = given.pop(name) if name in given else self._default(name)
            if argument is inspect.Parameter.empty:
                raise TorchTraceError(f"this graph was traced with the argument {name}, which is missing")
            found_leaves, found = pytree.tree_flatten(argument)
            if found != spec:
                raise TorchTraceError(
                    f"this graph was traced for {name} being like {pytree.treespec_pprint(spec)}, "
                    f"and was given {pytree.treespec_pprint(found)}; trace it again"
                )
            leaves += found_leaves
        for name, argument in given.items():
            if not _is_same(argument, self._default(name)):
                raise TorchTraceError(f"this graph was traced without the argument {name}; trace it again")
        self.inputs.check(leaves)
        return leaves

    def _default(self, name: str) -> Any:
        parameter = self.signature.parameters.get(name)
        return inspect.Parameter.empty if parameter is None else parameter.default


def signature_of(f: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> inspect.Signature:
    with contextlib.suppress(TypeError, ValueError):  # A builtin has none, and a decorator's may be off.
        declared = inspect.signature(f.forward if isinstance(f, nn.Module) else f)
        declared.bind(*args, **kwargs)
        bare = [each.replace(annotation=each.empty) for each in declared.parameters.values()]
        return inspect.Signature(bare)  # annotations may not pickle
    return _ANY_ARGUMENTS


def by_name(signature: inspect.Signature, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    signature.bind(*args, **kwargs)
    parameters = signature.parameters.values()
    names = [each.name for each in parameters if each.kind < each.VAR_POSITIONAL]
    rest = next((each for each in parameters if each.kind is each.VAR_POSITIONAL), _POSITIONAL_REST).name
    names += [f"{rest}[{place}]" for place in range(len(args) - len(names))]
    # A keyword may have the name of a parameter that is positional only.
    by_position = dict(zip(names, args, strict=False))
    return by_position | {f"{name}=" if name in by_position else name: kwargs[name] for name in kwargs}


def _variables(free_vars: list[str]) -> str:
    """As a list, without the annotations that `print_readable` adds."""
    return "[" + ", ".join(re.split(r"\W", each, maxsplit=1)[0] for each in free_vars) + "]"


class FlatCall(fx.graph.CodeGen):
    """Generates a `forward` that checks its flat inputs first."""

    def __init__(self, inputs: Inputs) -> None:
        super().__init__()
        self.inputs = inputs

    def additional_globals(self) -> list[tuple[str, Any]]:
        return [("_check_inputs", self.inputs.check)]

    def gen_fn_def(self, free_vars: list[str], maybe_return_annotation: str, **options: Any) -> str:
        definition = super().gen_fn_def(list(free_vars), maybe_return_annotation, **options)
        return f"{definition}\n    _check_inputs({_variables(free_vars)})"

    def process_inputs(self, *args: Any) -> Any:
        self.inputs.check(args)
        return args


def _keywords_of_torch_export(caller: types.FrameType | None) -> list[str]:
    """`torch.export` interprets a GraphModule with its keywords' values appended, and keeps their names."""
    above = caller.f_back if caller else None
    if caller is None or above is None or caller.f_code is not inspect.unwrap(fx.Interpreter.run).__code__:
        return []
    return list(above.f_locals["kwargs"]) if above.f_globals.get("__name__") == "torch.export._trace" else []


class _Code(str):
    __repr__ = str.__str__


class StructuredCall(fx.graph.CodeGen):
    """Generates a `forward` that takes and returns the function's own structures."""

    def __init__(self, arguments: Arguments, out_spec: pytree.TreeSpec) -> None:
        super().__init__()
        self.arguments = arguments
        self.out_spec = out_spec
        self.autocast = _autocast_state()

    def additional_globals(self) -> list[tuple[str, Any]]:
        parameters = self.arguments.signature.parameters.values()
        defaults = {each.name: each.default for each in parameters}
        return [
            ("_flatten_arguments", self.process_inputs),
            ("_build_result", self.process_outputs),
            ("_default", defaults.get),
        ]

    def _gen_python_code(self, *args: Any, **kwargs: Any) -> Any:
        """The function's own signature, unless a parameter would hide a name that the code needs."""
        self._signature = (
            _RESERVED_ARGUMENTS if "self" in self.arguments.signature.parameters else self.arguments.signature
        )
        code = super()._gen_python_code(*args, **kwargs)
        if self._signature.parameters.keys() & {*code.globals, "getattr", "slice", "range", "Ellipsis"}:
            self._signature = _RESERVED_ARGUMENTS
            code = super()._gen_python_code(*args, **kwargs)
        return code

    def gen_fn_def(self, free_vars: list[str], maybe_return_annotation: str, **options: Any) -> str:
        declared, passed = [inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)], []
        for name, each in self._signature.parameters.items():
            declared.append(
                each if each.default is each.empty else each.replace(default=_Code(f"_default({name!r})"))
            )
            forms: dict[Any, str] = {
                each.VAR_POSITIONAL: f"*{name}",
                each.KEYWORD_ONLY: f"{name}={name}",
                each.VAR_KEYWORD: f"**{name}",
            }
            passed.append(forms.get(each.kind, name))
        return (
            f"def forward{inspect.Signature(declared)}:\n"
            f"    {_variables(free_vars)} = _flatten_arguments({', '.join(passed)})"
        )

    def generate_output(self, output_args: Any, **options: Any) -> str:
        return f"return _build_result({(options.get('repr_fn') or repr)(output_args)})"

    def process_inputs(self, /, *args: Any, **kwargs: Any) -> Any:
        # The graph leaves its own autocast regions by setting the state that it was traced in.
        if (autocast := _autocast_state()) != self.autocast:
            raise TorchTraceError(
                f"this graph was traced with autocast {self.autocast or 'off'}, "
                f"and is called with autocast {autocast or 'off'}; trace it again"
            )
        if not kwargs and (named := _keywords_of_torch_export(sys._getframe(1).f_back)):
            args, kwargs = args[: -len(named)], dict(zip(named, args[-len(named) :], strict=True))
        return self.arguments.flatten(args, kwargs)

    def process_outputs(self, outputs: Any) -> Any:
        """Outputs that were appended after the export join the result too."""
        count = self.out_spec.num_leaves
        result = pytree.tree_unflatten(list(outputs[:count]), self.out_spec)
        return with_extras(result, outputs[count:])


def with_extras(result: Any, extras: Sequence[Any]) -> Any:
    if not extras:
        return result
    return (*result, *extras) if type(result) is tuple else (result, *extras)


def _autocast_state() -> dict[str, torch.dtype]:
    devices = ("cpu", "cuda", "xpu", "mps")
    return {kind: torch.get_autocast_dtype(kind) for kind in devices if torch.is_autocast_enabled(kind)}


def keep(gm: fx.GraphModule, /, **attributes: Any) -> None:
    """Sets attributes that copies and pickles have too."""
    vars(gm).update(attributes)
    gm.meta[fx.graph_module._USER_PRESERVED_ATTRIBUTES_KEY] = attributes

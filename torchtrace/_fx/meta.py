"""`node.meta` of a traced graph, computed entry by entry when it is read.

Most backends read none of it, and a single fake tensor costs the import of Dynamo and sympy.
"""

from __future__ import annotations

import linecache
import re
import weakref
from collections.abc import Callable, ItemsView, Iterator, KeysView, ValuesView
from copy import deepcopy
from typing import TYPE_CHECKING, Any

import torch
from torch import fx

from torchtrace._fx import TensorFacts, TensorReader

if TYPE_CHECKING:
    from torch.fx.passes.shape_prop import TensorMetadata

    from torchtrace._fx.examples import Examples
    from torchtrace._fx.symbols import Symbols

# File, line and function; for the call of a module, its path, its class's name and a weak reference to that.
Frame = tuple[str, int, str, str, str, Callable[[], type | None] | None]
FramesReader = Callable[[int], tuple[Frame, ...]]
ExitReader = Callable[[int], tuple[int, int]]

# The keys that a node has, indexed by three bits: it has an origin, it is a tensor, it has a value.
_KEY_GROUPS = (("stack_trace", "nn_module_stack"), ("tensor_meta",), ("example_value",))
KEY_SETS = tuple(
    tuple(key for bit, group in enumerate(_KEY_GROUPS) if bits >> bit & 1 for key in group)
    for bits in range(8)
)


class Notes:
    """What the tracer knew of one graph's nodes. Each key of `meta` is a method that takes a node's id."""

    def __init__(self, read_tensor: TensorReader, read_frames: FramesReader, read_exit: ExitReader) -> None:
        self.read_tensor = read_tensor
        self.read_frames = read_frames
        self.read_exit = read_exit
        self.nodes: list[fx.Node] = []
        self.examples: Examples | None = None
        self.symbols: Symbols | None = None

    def stack_trace(self, node_id: int) -> str:
        lines = []
        for filename, line, function, *_ in self.read_frames(node_id):
            lines.append(f'  File "{filename}", line {line}, in {function}\n')
            if source := linecache.getline(filename, line).strip():
                lines.append(f"    {source}\n")
        return "".join(lines)

    def nn_module_stack(self, node_id: int) -> dict[str, tuple[str, type | str]]:
        return {
            re.sub(r"\W", "_", path): (path, (weak_class and weak_class()) or class_name)
            for *_, path, class_name, weak_class in self.read_frames(node_id)
            if path
        }

    def tensor_meta(self, node_id: int) -> TensorMetadata:
        from torch.fx.passes.shape_prop import TensorMetadata

        facts = self.read_tensor(node_id)
        assert facts is not None
        sizes, strides, dtype, _, requires_grad, *_ = facts
        layout = memory_format_of(sizes, strides)
        return TensorMetadata(
            torch.Size(sizes), getattr(torch, dtype), requires_grad, strides, layout, False, {}
        )

    def annotate_symbols(self) -> None:
        if self.symbols is not None and self.symbols.sizes is None:
            self.examples = self.symbols.annotate(self.read_tensor, self.nodes)

    def example_value(self, node_id: int) -> Any:
        self.annotate_symbols()
        if self.examples is None:
            from torchtrace._fx.examples import Examples

            self.examples = Examples(self.read_tensor, self.nodes)
        return self.examples.value(node_id)


def memory_format_of(sizes: tuple[int, ...], strides: tuple[int, ...]) -> torch.memory_format | None:
    def is_dense(fastest_first: Any) -> bool:
        expected = 1
        for dim in fastest_first:
            if sizes[dim] != 1 and strides[dim] != expected:
                return False
            expected *= sizes[dim]
        return True

    if 0 in sizes or is_dense(reversed(range(len(sizes)))):
        return torch.contiguous_format
    if len(sizes) == 4 and is_dense((1, 3, 2, 0)):
        return torch.channels_last
    if len(sizes) == 5 and is_dense((1, 4, 3, 2, 0)):
        return torch.channels_last_3d
    return None


class LazyMeta(dict[str, Any]):
    """A dict that also has the keys in `lazy_keys`, whose values `notes` makes. Stored entries win.

    Overriding `__iter__` turns off CPython's shortcuts for dicts, so `dict(meta)` and `**meta` see all.
    """

    __slots__ = ("lazy_keys", "node_id", "notes")
    lazy_keys: tuple[str, ...]
    node_id: int
    notes: Notes

    def __missing__(self, key: str) -> Any:
        if key not in self.lazy_keys:
            raise KeyError(key)
        self[key] = value = getattr(self.notes, key)(self.node_id)
        return value

    def __contains__(self, key: object) -> bool:
        return key in self.lazy_keys or super().__contains__(key)

    def _all_keys(self) -> list[str]:
        return [*self.lazy_keys, *(key for key in super().__iter__() if key not in self.lazy_keys)]

    def __iter__(self) -> Iterator[str]:
        return iter(self._all_keys())

    def __reversed__(self) -> Iterator[str]:
        return reversed(self._all_keys())

    def __len__(self) -> int:
        return len(self._all_keys())

    def __delitem__(self, key: str) -> None:
        if key in self.lazy_keys:
            self.lazy_keys = tuple(other for other in self.lazy_keys if other != key)
            super().pop(key, None)
        else:
            super().__delitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def setdefault(self, key: str, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]

    def pop(self, key: str, *default: Any) -> Any:
        if key not in self:
            return super().pop(key, *default)
        value = self[key]
        del self[key]
        return value

    def popitem(self) -> tuple[str, Any]:
        for key in reversed(self):
            return key, self.pop(key)
        return super().popitem()

    def clear(self) -> None:
        self.lazy_keys = ()
        super().clear()

    def keys(self) -> KeysView[str]:  # type: ignore[override]
        return KeysView(self)

    def values(self) -> ValuesView[Any]:  # type: ignore[override]
        return ValuesView(self)

    def items(self) -> ItemsView[str, Any]:  # type: ignore[override]
        return ItemsView(self)

    def copy(self) -> LazyMeta:
        twin = type(self)(super().items())
        twin.lazy_keys, twin.node_id, twin.notes = self.lazy_keys, self.node_id, self.notes
        return twin

    __copy__ = copy

    def __deepcopy__(self, memo: dict[int, Any]) -> LazyMeta:
        twin = self.copy()
        twin.update({key: deepcopy(value, memo) for key, value in super().items()})
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        # Fake tensors can't be pickled.
        return dict, ({key: self[key] for key in self if key != "example_value"},)

    def __eq__(self, other: object) -> bool:
        return dict(self) == other

    def __ne__(self, other: object) -> bool:
        return dict(self) != other

    def __or__(self, other: Any) -> Any:
        return dict(self) | other

    def __ror__(self, other: Any) -> Any:
        return other | dict(self)

    def __repr__(self) -> str:
        return repr(dict(self))


def _notes_of(gm: fx.GraphModule) -> Notes | None:
    return next((node.meta.notes for node in gm.graph.nodes if isinstance(node.meta, LazyMeta)), None)


def attach_symbols(gm: fx.GraphModule, *known: Any) -> Symbols:
    from torchtrace._fx.symbols import Symbols

    notes = _notes_of(gm)
    assert notes is not None
    notes.symbols = Symbols(weakref.ref(gm), *known)
    return notes.symbols


def annotate_symbols(gm: fx.GraphModule) -> None:
    """For a graph that other code is about to see."""
    if (notes := _notes_of(gm)) is not None:
        notes.annotate_symbols()


def edited_facts(meta: dict[str, Any]) -> TensorFacts | tuple[()] | None:
    """What somebody else's entries in a node's meta say of its value, for `from_fx`.

    That is `()` for anything but a strided tensor of static shape, and None if they say nothing.
    """
    value = dict.get(meta, "val", None if isinstance(meta, LazyMeta) else meta.get("example_value"))
    if value is None:
        return None
    if not isinstance(value, torch.Tensor) or value.layout is not torch.strided or value.is_nested:
        return ()
    sizes, strides = tuple(value.shape), value.stride()
    if not all(isinstance(number, int) for number in sizes + strides):
        return ()
    dtype = str(value.dtype).removeprefix("torch.")
    flags = value.requires_grad, value.is_leaf, value.is_inference(), value.is_conj(), value.is_neg()
    return sizes, strides, dtype, str(value.device), *flags

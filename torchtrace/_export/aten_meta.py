"""`node.meta` of an ATen graph. Like that of a traced graph, it is computed when it is read."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import fx
from torch.utils._python_dispatch import _disable_current_modes

from torchtrace._fx.meta import LazyMeta, memory_format_of

if TYPE_CHECKING:
    from torch._subclasses.fake_tensor import FakeTensorMode


class Layout(NamedTuple):
    sizes: list[int]
    strides: list[int]
    offset: int
    dtype: torch.dtype
    device: torch.device


class AtenMeta(LazyMeta):
    __slots__ = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, ({key: self[key] for key in self if key != "val"},)  # fake tensors can't be pickled


class AtenNotes:
    """What is known of one graph's nodes. Each key of `meta` is a method that takes a node's id."""

    def __init__(self) -> None:
        self._layouts: list[Any] = []
        self._origins: list[dict[str, Any]] = []

    def describe(self, node: fx.Node, layout: Any, origin: dict[str, Any], **entries: Any) -> None:
        """`layout` is a `Layout` for a tensor, a list for several results, and anything else as it is.

        `origin` is the meta of the torch-level node that `node` comes from.
        """
        meta = AtenMeta(entries)
        meta.notes = self  # type: ignore[assignment]
        meta.node_id = len(self._layouts)
        meta.lazy_keys = ("stack_trace", "nn_module_stack", "val")
        if isinstance(layout, (Layout, list)):
            meta.lazy_keys += ("tensor_meta",)
        self._layouts.append(layout)
        self._origins.append(origin)
        node.meta = meta

    def describe_like(self, node: fx.Node, other: fx.Node) -> None:
        known: Any = other.meta
        self.describe(node, self._layouts[known.node_id], self._origins[known.node_id], phase="backward")

    def stack_trace(self, node_id: int) -> str:
        return str(self._origins[node_id].get("stack_trace", ""))

    def nn_module_stack(self, node_id: int) -> Any:
        return self._origins[node_id].get("nn_module_stack", {})

    def tensor_meta(self, node_id: int) -> Any:
        from torch.fx.passes.shape_prop import TensorMetadata

        def metadata(of: Layout) -> TensorMetadata:
            sizes, strides = torch.Size(of.sizes), tuple(of.strides)
            return TensorMetadata(
                sizes, of.dtype, False, strides, memory_format_of(sizes, strides), False, {}
            )

        return _map(metadata, self._layouts[node_id])

    def val(self, node_id: int) -> Any:
        return _map(self._fake, self._layouts[node_id])

    @functools.cached_property
    def _fake_mode(self) -> FakeTensorMode:
        from torch._subclasses.fake_tensor import FakeTensorMode

        return FakeTensorMode(allow_non_fake_inputs=True)

    def _fake(self, layout: Layout) -> torch.Tensor:
        from torch._subclasses.fake_tensor import FakeTensor

        mode = self._fake_mode
        steps = zip(layout.sizes, layout.strides, strict=True)
        extent = 0 if 0 in layout.sizes else 1 + sum((size - 1) * stride for size, stride in steps)
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            memory = torch.empty(layout.offset + extent, dtype=layout.dtype, device="meta")
            return FakeTensor(
                mode, memory.as_strided(layout.sizes, layout.strides, layout.offset), layout.device
            )


def _map(convert: Any, layout: Any) -> Any:
    if isinstance(layout, Layout):
        return convert(layout)
    return tuple(_map(convert, item) for item in layout) if type(layout) is list else layout

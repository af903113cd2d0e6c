"""Reads `dynamic_shapes`, which has the form of `torch.export`'s."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.export import Dim
from torch.utils import _pytree as pytree

from torchtrace._base.errors import TorchTraceError
from torchtrace._export.calling import by_name, signature_of

Wishes = dict[int, Any]  # a `Dim`, `Dim.AUTO` or `Dim.DYNAMIC` for each free dimension of a tensor


def wishes_for(
    shapes: Any, f: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> list[Wishes]:
    """For each leaf of the arguments."""
    arguments = by_name(signature_of(f, args, kwargs), args, kwargs)
    if isinstance(shapes, torch.export.ShapesCollection):
        return [
            _of_tensor("a tensor", leaf, shapes[leaf]) if isinstance(leaf, torch.Tensor) else {}
            for leaf in pytree.tree_leaves((args, kwargs))
        ]
    if isinstance(shapes, Mapping):
        nested = shapes.get("kwargs") if "kwargs" not in arguments else None
        shapes = {
            key: value for key, value in shapes.items() if value is not nested or nested is None
        } | dict(nested or {})
        if unknown := [key for key in shapes if key not in arguments]:
            raise TorchTraceError(
                f"dynamic_shapes names {unknown[0]!r}, but the arguments are {', '.join(arguments)}"
            )
        shapes = [shapes.get(key) for key in arguments]
    if not isinstance(shapes, (tuple, list)) or len(shapes) != len(arguments):
        raise TorchTraceError(
            f"dynamic_shapes must be a dict by name, or have an entry for each of {', '.join(arguments)}"
        )
    pairs = zip(arguments.items(), shapes, strict=True)
    return [wishes for (name, value), shape in pairs for wishes in _of_tree(name, value, shape)]


def _of_tree(name: str, value: Any, shape: Any) -> Iterator[Wishes]:
    if shape is None:
        yield from ({} for _ in pytree.tree_leaves(value))
        return
    if isinstance(value, torch.Tensor):
        yield _of_tensor(name, value, shape)
        return
    if pytree.tree_is_leaf(value):
        raise TorchTraceError(
            f"dynamic_shapes has sizes for {name}, which is a {type(value).__name__}, not a tensor"
        )
    children = pytree.tree_leaves(value, is_leaf=lambda part: part is not value)
    keys = list(value) if isinstance(value, Mapping) else range(len(children))
    if isinstance(shape, Mapping) and isinstance(value, Mapping) and set(shape) <= set(keys):
        shape = [shape.get(key) for key in keys]
    if not isinstance(shape, (tuple, list)) or len(shape) != len(children):
        raise TorchTraceError(
            f"dynamic_shapes must have an entry for each of the {len(children)} parts of {name}"
        )
    for key, child, part in zip(keys, children, shape, strict=True):
        yield from _of_tree(f"{name}[{key!r}]", child, part)


def _of_tensor(name: str, tensor: torch.Tensor, shape: Any) -> Wishes:
    if isinstance(shape, (tuple, list)) and len(shape) == tensor.dim():
        shape = dict(enumerate(shape))
    if not isinstance(shape, Mapping):
        raise TorchTraceError(
            f"dynamic_shapes must give {name} a dict or {tensor.dim()} entries, not {shape!r:.80}"
        )
    wishes = {}
    for dim, wish in shape.items():
        if type(dim) is not int or not -tensor.dim() <= dim < tensor.dim():
            raise TorchTraceError(
                f"dynamic_shapes names dimension {dim!r} of {name}, which has {tensor.dim()}"
            )
        if wish is None or type(wish) is int or kind_of(wish) == "STATIC":
            continue
        if kind_of(wish) is None:
            raise TorchTraceError(
                f"dynamic_shapes must give {name}.size({dim}) a torch.export.Dim, not {wish!r:.80}"
            )
        if tensor.size(dim) >= 2:
            wishes[dim % tensor.dim()] = wish
        elif kind_of(wish) != "AUTO":
            raise TorchTraceError(
                f"{name}.size({dim}) can't be free: its example must be at least 2, not {tensor.size(dim)}"
            )
    if wishes and not tensor.permute(tensor.dim_order()).is_contiguous():
        raise TorchTraceError(
            f"{name} can't have a free size, since its example has gaps or repeats; make it contiguous"
        )
    return wishes


def kind_of(wish: Any) -> str | None:
    """ "NAMED", "AUTO", "DYNAMIC" or "STATIC"."""
    if isinstance(wish, Dim):
        return "NAMED"
    return wish.type.name if type(wish) is type(Dim.AUTO) else None

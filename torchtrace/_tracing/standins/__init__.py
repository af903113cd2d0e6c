"""Python equivalents of functions written in C. They are never run: the tracer inlines them instead.

A stand-in covers the calls that succeed and the errors that programs catch. For anything else it calls
`unsupported`, or fails to bind its arguments, and the graph breaks so that the real function can run.

Most programs need few of them, so each file is loaded when the tracer first meets a callable listed for it.
"""

import bisect
import collections
import functools
import heapq
import importlib
import itertools
import math
import operator
import types
import typing
from collections.abc import Callable
from typing import Any

import torch
import torch.utils.checkpoint
from torch._functorch import eager_transforms, vmap

from torchtrace._tracing.standins import intrinsics


def _members(*namespaces: object, named: str | None = None) -> list[object]:
    """The callables that these classes or modules hold themselves: all, or those with the given names."""
    names = named and named.split()
    held = [vars(space).get(name) for space in namespaces for name in names or vars(space)]
    unwrapped = (each.__func__ if isinstance(each, classmethod) else each for each in held)
    return [each for each in unwrapped if callable(each)]


def higher_order(name: str) -> Any:
    """The `__call__` of one of PyTorch's higher-order operators."""
    return type(getattr(torch.ops.higher_order, name)).__call__


REGION = importlib.import_module("torch._higher_order_ops.invoke_subgraph").invoke_subgraph_placeholder
TYPED_CONSTRUCTORS = [kind for kind in torch._tensor_classes if kind.layout is torch.strided]
CAPTURE_CHECKS = _members(
    torch.optim.Optimizer, named="_accelerator_graph_capture_health_check _cuda_graph_capture_health_check"
)
_ELEMENTWISE = """abs add addcdiv addcmul clamp_max clamp_min div exp lerp log maximum minimum mul neg pow
    reciprocal rsqrt sign sqrt sub"""
FOREACH = {
    name: getattr(torch, f"_foreach_{name}")
    for name in (
        *(each + end for each in _ELEMENTWISE.split() for end in ("", "_")),
        "copy_",
        "norm",
        "zero_",
    )
}
_DICTS = (dict, collections.OrderedDict, collections.defaultdict)
_VIEWS = (intrinsics.Keys, intrinsics.Values, intrinsics.Items)
_ORDERED_VIEWS = (intrinsics.OrderedKeys, intrinsics.OrderedValues, intrinsics.OrderedItems)

# Listing too much is harmless. Of two rows with the same callable, the later one counts.
_LISTED: dict[str, list[object]] = {
    "iterators": [
        *(all, any, sum, min, max, enumerate, zip, map, filter, reversed, iter, functools.reduce, math.prod),
        *_members(itertools),
        *_members(itertools.chain, named="from_iterable"),
    ],
    "mappings": [
        *_members(*_DICTS, *_VIEWS, *_ORDERED_VIEWS, types.MappingProxyType),
        *_members(collections, named="_count_elements"),
    ],
    "sequences": [collections.deque, *_members(list, tuple, collections.deque)],
    "ordering": [sorted, list.sort, functools.cmp_to_key, *_members(bisect, heapq)],
    "objects": [
        *(functools.partial, functools.cached_property.__get__),
        *_members(operator, named="abs concat"),
        *_members(operator.itemgetter, operator.attrgetter, operator.methodcaller, named="__call__"),
        types.GenericAlias.__call__,
        *_members(types.SimpleNamespace, types.MethodType, named="__init__ __eq__ __ne__"),
        *_members(*_DICTS, types.SimpleNamespace, set, frozenset, named="__reduce__"),
        *_members(object, BaseException, named="__getstate__ __reduce_ex__ add_note with_traceback"),
        vars(typing.Generic)["__class_getitem__"],
    ],
    "text": _members(list, tuple, dict, collections.deque, types.SimpleNamespace, named="__repr__"),
    "contexts": _members(
        torch.device, torch.inference_mode, torch.profiler.record_function, named="__enter__ __exit__"
    ),
    "legacy": [
        *(torch.autograd.Variable, torch.Tensor, *TYPED_CONSTRUCTORS),
        *_members(type(torch.FloatTensor), named="__instancecheck__"),
    ],
    "control_flow": [REGION, *map(higher_order, ["cond", "while_loop", "scan", "flex_attention"])],
    "derivatives": [eager_transforms._vjp_with_argnums, eager_transforms._jvp_with_argnums],
    "foreach": [*FOREACH.values()],
    "optimizers": [
        *CAPTURE_CHECKS,
        *_members(torch.optim.Optimizer, torch.nn.Module, named="zero_grad"),
        torch._C._group_tensors_by_device_and_dtype,
    ],
    "autograd": _members(torch.autograd.Function, named="apply"),
    "transforms": [torch.utils.checkpoint.checkpoint, vmap.vmap_impl, eager_transforms.grad_and_value_impl],
}
FILES = {original: file for file, originals in _LISTED.items() for original in originals}


def stand_in_for(original: object) -> Callable[..., Any] | None:
    importlib.import_module(f"{__name__}.{FILES[original]}")
    return intrinsics.STAND_INS.get(original)

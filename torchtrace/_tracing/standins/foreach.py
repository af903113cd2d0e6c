"""`torch._foreach_*` as the loops that they are on the CPU, so that each tensor's operations can be fused."""

from collections.abc import Callable
from typing import Any

import torch

from torchtrace._tracing.standins import FOREACH
from torchtrace._tracing.standins.intrinsics import as_one_node, captures_steps, fuses, stands_in_for

_RENAMED = {
    "maximum": "clamp_min",
    "maximum_": "clamp_min_",
    "minimum": "clamp_max",
    "minimum_": "clamp_max_",
}


def _is_list(value: Any) -> bool:
    return type(value) is list or type(value) is tuple


def _is_plain(value: Any, may_be_on_gpu: bool) -> bool:
    if type(value) is torch.Tensor or type(value) is torch.nn.Parameter:
        has_loop = value.is_cpu or (may_be_on_gpu and captures_steps(value))
        return bool(has_loop) and not (value.requires_grad and torch.is_grad_enabled())
    return type(value) is float or type(value) is int


def _is_a_loop(name: str, tensors: Any, rest: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
    if not captures_steps() or not _is_list(tensors) or not tensors or torch._C._len_torch_function_stack():
        return False
    # On a GPU they are one launch each, which only fused kernels improve on. Norms are not fused.
    on_gpu = fuses() and name != "norm"
    for argument in (tensors, *rest):
        if _is_list(argument):
            if len(argument) != len(tensors) or not all(_is_plain(each, on_gpu) for each in argument):
                return False
        elif not _is_plain(argument, on_gpu) or (isinstance(argument, torch.Tensor) and argument.dim()):
            return False
    return isinstance(tensors[0], torch.Tensor) and all(key in ("alpha", "value") for key in keywords)


def _operation_of(name: str) -> Callable[..., Any]:
    if name == "norm":
        return torch.linalg.vector_norm  # type: ignore[no-any-return]
    method = getattr(torch._C.TensorBase, _RENAMED.get(name, name))
    if not name.startswith("addc"):
        return method  # type: ignore[no-any-return]
    return lambda tensor, left, right, value=1: method(tensor, left, right, value=value)


def _loop_for(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
    operation, is_in_place = _operation_of(name), name.endswith("_")

    def loop(tensors: Any, /, *rest: Any, **keywords: Any) -> Any:
        if not _is_a_loop(name, tensors, rest, keywords):
            return as_one_node(original, tensors, *rest, **keywords)
        results = []
        for index, tensor in enumerate(tensors):
            others = [each[index] if _is_list(each) else each for each in rest]
            results.append(operation(tensor, *others, **keywords))
        return tensors if is_in_place else tuple(results)

    return loop


for _name, _original in FOREACH.items():
    stands_in_for(_original)(_loop_for(_name, _original))

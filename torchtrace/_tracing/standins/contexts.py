"""PyTorch's context managers that come down to C."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._device import DeviceContext

from torchtrace import _C
from torchtrace._tracing.standins.intrinsics import (
    CallIterator,
    is_profiling,
    may_break,
    stands_in_for,
    unsupported,
)


@stands_in_for(torch.device.__enter__)
def enter_device(device: torch.device, /) -> torch.device:
    torch._C._push_on_torch_function_stack(DeviceContext(device))
    return device


@stands_in_for(torch.device.__exit__)
def exit_device(device: torch.device, /, *exception: Any) -> None:
    torch._C._pop_torch_function_stack()


def _inference_region(is_on: bool) -> Iterator[None]:
    """A generator can't outlive the trace, so a break in the block lands before the real mode is entered."""
    before = torch.is_inference_mode_enabled(), torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled()
    _C.set_inference_mode(is_on, not is_on, not is_on)
    yield
    _C.set_inference_mode(*before)


@stands_in_for(torch.inference_mode.__enter__)
def enter_inference_mode(self: Any, /) -> None:
    if type(self.mode) is not bool:
        unsupported("inference_mode() of something that is not a bool")
    self._inference_mode_context = _inference_region(self.mode)
    next(self._inference_mode_context)


@stands_in_for(torch.inference_mode.__exit__)
def exit_inference_mode(self: Any, /, *exception: Any) -> None:
    if type(self._inference_mode_context) is not CallIterator:
        unsupported("leaving an inference_mode() that was entered before a break")
    next(self._inference_mode_context, None)


def _profiler_range() -> Iterator[None]:
    """Like `_inference_region`, it takes a break in the block to before it."""
    yield


@stands_in_for(torch.profiler.record_function.__enter__)
def enter_range(self: Any, /) -> Any:
    # A profile should show the step as it runs otherwise, so torch.optim's own marks give way.
    if may_break() and not self.name.startswith("Optimizer.") and is_profiling():
        unsupported("record_function() while a profiler is on")
    self.record = _profiler_range()
    next(self.record)
    return self


@stands_in_for(torch.profiler.record_function.__exit__)
def exit_range(self: Any, /, *exception: Any) -> None:
    if type(self.record) is not CallIterator:
        unsupported("leaving a record_function() that was entered before a break")
    self.record = None

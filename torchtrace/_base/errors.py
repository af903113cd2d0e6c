"""The exceptions, and what happens after a fault of torchtrace's own."""

import functools
import inspect
import os
import signal
import sys
import traceback
import warnings

import torch


class TorchTraceError(Exception):
    """The base of torchtrace's exceptions.

    try:
        optimized(x)
    except torchtrace.TorchTraceError as error:
        print(error)
    """


class GraphBreakError(TorchTraceError):
    """The program can't be captured as one graph, and `nopython=True` asked for that.

    with pytest.raises(torchtrace.GraphBreakError, match="branch on a tensor"):
        torchtrace.optimize(nopython=True)(lambda x: x if x.sum() > 0 else -x)(x)
    """


class BackendError(TorchTraceError):
    """A backend or pass failed. What it raised is this error's `__cause__`.

    try:
        optimized(x)
    except torchtrace.BackendError as error:
        print(error.__cause__)
    """


for _class in (TorchTraceError, GraphBreakError, BackendError):
    _class.__module__ = "torchtrace"  # as tracebacks and pickles spell it


def require_known_format(version: int, newest: int, subject: str) -> None:
    if version > newest:
        raise TorchTraceError(
            f"this {subject} was pickled in format {version}; upgrade torchtrace to load it"
        )


def graph_break_error(reason: str, hint: str, stack: list[tuple[str, int, str]]) -> GraphBreakError:
    lines = traceback.format_list([(*frame, None) for frame in stack])
    return GraphBreakError(f"{reason}\n{''.join(lines)}Hint: {hint}")


def _code_of(handler: object) -> object:
    if isinstance(handler, functools.partial):
        return _code_of(handler.func)
    function = handler if inspect.isroutine(handler) else type(handler).__call__
    return getattr(function, "__code__", None)


def is_from_signal_handler(error: BaseException) -> bool:
    """Whether it is the program's own, as a timeout is, though it was raised in the midst of tracing."""
    handlers = [_code_of(signal.getsignal(number)) for number in signal.valid_signals()]
    return any(frame.f_code in handlers for frame, _ in traceback.walk_tb(error.__traceback__))


_has_warned = False


def report_internal_fault(function: str, fault: str) -> None:
    global _has_warned
    message = (
        f"torchtrace failed while capturing {function}: {fault}. Please report this, with the function's "
        f"source, Python {sys.version.split()[0]} and torch {torch.__version__}."
    )
    if os.environ.get("TORCHTRACE_STRICT") == "1":
        raise TorchTraceError(message)
    if not _has_warned:
        _has_warned = True
        warnings.warn(f"{message} It runs eagerly instead.", stacklevel=2)

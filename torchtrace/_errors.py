"""The exceptions, and what happens after a fault of torchtrace's own."""

import os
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


def graph_break_error(reason: str, hint: str, stack: list[tuple[str, int, str]]) -> GraphBreakError:
    lines = traceback.format_list([(*frame, None) for frame in stack])
    return GraphBreakError(f"{reason}\n{''.join(lines)}Hint: {hint}")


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

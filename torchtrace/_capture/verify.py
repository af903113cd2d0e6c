"""`verify=True`: compares what a backend made of a graph with the graph as it was traced."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from torchtrace import _C
from torchtrace._base.errors import BackendError
from torchtrace._fx.origins import line_of
from torchtrace._fx.outputs import outputs_of, wrong_outputs

# Fused and reordered arithmetic drifts further over a whole graph than assert_close allows one operation.
_TOLERANCE = 1e-4
_TOLERANCE_IN_ULPS = 4
_LEAST_MAGNITUDE = 0.01  # below which a tensor may be nothing but rounding errors


class _Run(NamedTuple):
    outputs: Any
    inputs: list[Any]  # as the run left them
    random_state: list[bytes]


def _run(function: Callable[..., Any], inputs: Sequence[Any]) -> _Run:
    copies = {
        id(each): _C.copy_of(each) for each in inputs if isinstance(each, (torch.Tensor, torch.Generator))
    }
    own = [copies.get(id(each), each) for each in inputs]
    return _C.call_isolated(lambda: _Run(function(*own), own, _random_state()))


def _random_state() -> list[bytes]:
    on_devices = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    return [bytes(state.tolist()) for state in (torch.get_rng_state(), *on_devices)]


class Reference:
    """What eager does with a graph's example inputs. It must be made before anything edits the graph."""

    def __init__(self, gm: fx.GraphModule, inputs: Sequence[Any]) -> None:
        self._stub = gm.meta["stub"]
        self._inputs = list(inputs)
        self._subjects = [
            f"output {place} ({_describe(out)})" for place, out in enumerate(outputs_of(gm.graph))
        ]
        self._subjects += [f"the input {node.target}" for node in gm.graph.find_nodes(op="placeholder")]
        self._initial_state = _random_state()
        try:
            self._eager: _Run | None = _run(fx.Interpreter(gm).run, inputs)
        except Exception:  # The program's own error, which the real call is about to raise.
            self._eager = None

    def check(self, compiled: Callable[..., Any], backend: str) -> None:
        if self._eager is None:
            return
        try:
            run = _run(compiled, self._inputs)
        except Exception as error:
            raise BackendError(
                f"{self._stub} raises under {backend}, and not in eager: {type(error).__name__}: {error}"
            ) from error
        count = len(self._eager.outputs)
        if not isinstance(run.outputs, (tuple, list)) or len(run.outputs) < count:
            raise wrong_outputs(self._stub, run.outputs, count)
        # A backend may draw its random numbers in another way, and then only the metadata can agree.
        compares_values = self._eager.random_state in (self._initial_state, run.random_state)
        found = [*run.outputs[:count], *run.inputs]
        expected = [*self._eager.outputs, *self._eager.inputs]
        for subject, got, want in zip(self._subjects, found, expected, strict=True):
            if problem := _difference(got, want, compares_values):
                raise BackendError(
                    f"{subject} of {self._stub} differs between {backend} and eager: {problem}"
                )


def _describe(node: fx.Node) -> str:
    filename, line = line_of(node)
    return node.name if filename is None else f"{node.name}, {filename}:{line}"


def _difference(got: Any, want: Any, compares_values: bool) -> str | None:
    if isinstance(want, torch.Tensor) != isinstance(got, torch.Tensor):
        return f"it is a {type(got).__name__}, not a {type(want).__name__}"
    if isinstance(want, torch.Generator):
        return None
    if not isinstance(want, torch.Tensor):
        return None if repr(got) == repr(want) else f"it is {got!r}, not {want!r}"
    for field in ("shape", "dtype", "device"):
        if getattr(got, field) != getattr(want, field):
            return f"its {field} is {getattr(got, field)}, not {getattr(want, field)}"
    if want.requires_grad and not got.requires_grad:
        return "it has lost its gradient"
    if not compares_values or want.is_meta or want.numel() == 0:
        return None
    relative = absolute = 0.0
    if want.is_floating_point() and want.itemsize == 1:
        # assert_close takes no tolerance for float8, and its steps are so wide that one is enough.
        relative = torch.finfo(want.dtype).eps
        got, want = got.float(), want.float()
    elif want.is_floating_point() or want.is_complex():
        relative = max(_TOLERANCE, _TOLERANCE_IN_ULPS * torch.finfo(want.dtype).eps)
        absolute = relative * _typical_magnitude(want.detach())
    try:
        torch.testing.assert_close(got, want, rtol=relative, atol=absolute, equal_nan=True)
    except AssertionError as error:
        return " ".join(str(error).split())
    return None


def _typical_magnitude(tensor: torch.Tensor) -> float:
    """The median of the values that are finite and not zero: a mask's -1e9 must not excuse everything."""
    magnitudes = (tensor if tensor.is_complex() else tensor.float()).abs()
    magnitudes = magnitudes[magnitudes.isfinite() & (magnitudes > 0)]
    return max(float(magnitudes.median()) if magnitudes.numel() else 0.0, _LEAST_MAGNITUDE)

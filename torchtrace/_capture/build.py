"""Takes a GraphModule through the passes and the backend. Optional stages are loaded when first used."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from torch import fx

from torchtrace import _C
from torchtrace._backends import aot_foreign
from torchtrace._base.errors import BackendError, is_from_signal_handler
from torchtrace._capture.options import Options, name_of
from torchtrace._fx import outputs

if TYPE_CHECKING:
    from torchtrace._capture.taps import Taps

Watcher = Callable[[fx.GraphModule, list[Any]], None]  # is shown a graph between its passes and the backend

# The one whose pass or backend is running, if a stub is going to take the taps' outputs off its graph.
current_build: contextvars.ContextVar["Build | None"] = contextvars.ContextVar("build", default=None)


class Build:
    """One trip of a graph through the passes and the backend. The outputs are checked after each."""

    def __init__(self, options: Options, gm: fx.GraphModule, *, has_stub: bool = True) -> None:
        self.options = options
        self.gm = gm
        self.taps: Taps | None = None  # made by the first call of tap
        self._has_stub = has_stub
        self.stub: str = gm.meta["stub"]
        self._output_count = len(outputs.outputs_of(gm.graph))

    def run(self, example_inputs: list[Any], watcher: Watcher | None = None) -> Callable[..., Any]:
        reference = None
        if self.options.verify:
            from torchtrace._capture.verify import Reference

            reference = Reference(self.gm, harmless_inputs(self.gm, example_inputs))
        self.apply_passes()
        if watcher is not None:
            watcher(self.gm, example_inputs)
        compiled = self.apply_backend(example_inputs)
        if reference is not None:
            reference.check(compiled, name_of(self.options.backend))
        return compiled if self.taps is None else self.taps.logging(compiled)

    def apply_passes(self) -> None:
        for step in self.options.passes:
            with self._checked(step):
                edited = step(self.gm)
                if edited is not None and edited is not self.gm:
                    self._adopt(edited)
                self.gm.recompile()

    def apply_backend(self, example_inputs: list[Any]) -> Callable[..., Any]:
        backend = self.options.backend
        with self._checked(backend):
            compiled = aot_foreign.call_backend(self.options.configured_backend, self.gm, example_inputs)
        if not callable(compiled):
            raise BackendError(
                f"{name_of(backend)} returned {compiled!r:.80} for {self.stub}, which is not callable"
            )
        return compiled

    def _adopt(self, edited: object) -> None:
        if not isinstance(edited, fx.GraphModule):
            raise TypeError(f"a pass returns a GraphModule or None, not a {type(edited).__name__}")
        edited.meta = {**self.gm.meta, **edited.meta, "stub": self.stub}
        if stub := stub_of(self.gm):
            _C.set_graph(stub, edited)
        self.gm = edited

    @contextlib.contextmanager
    def _checked(self, step: object) -> Iterator[None]:
        name = name_of(step)
        before = outputs.outputs_of(self.gm.graph)
        token = current_build.set(self if self._has_stub else None)
        try:
            yield
        except Exception as error:
            if is_from_signal_handler(error):
                raise
            raise BackendError(f"{name} failed on {self.stub}: {type(error).__name__}: {error}") from error
        finally:
            current_build.reset(token)
        after = outputs.outputs_of(self.gm.graph)
        outputs.check_kept(before, after, name, self.stub)
        appended = set(range(self._output_count, len(after)))
        if self.taps is not None:
            self.taps.locate(name)
            appended -= self.taps.positions
        if appended and not self.options.nopython:
            raise outputs.unclaimed_outputs(name, self.stub, len(appended))


def harmless_inputs(gm: fx.GraphModule, inputs: Sequence[Any]) -> list[Any]:
    """`inputs`, with copies of those that the graph writes to."""
    written = gm.meta["written_inputs"]
    return [_C.copy_of(value) if place in written else value for place, value in enumerate(inputs)]


def stub_of(gm: fx.GraphModule) -> _C.Stub | None:
    return next((stub for stub in _C.stubs() if stub.name == gm.meta["stub"] and stub.graph is gm), None)

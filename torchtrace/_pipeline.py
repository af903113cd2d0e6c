"""What happens to a graph once it is traced: the passes, then the backend."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import fx

from torchtrace import _C, _aot_foreign, _backends, _dump, _outputs, _record, _taps, _verify
from torchtrace._errors import BackendError

Pass = Callable[[fx.GraphModule], fx.GraphModule | None]


def name_of(step: object) -> str:
    return getattr(step, "__name__", type(step).__name__)


@dataclasses.dataclass(frozen=True)
class Options:
    """The arguments of one `optimize`. Calls with equal options share a cache."""

    backend: _backends.Backend
    nopython: bool
    dynamic: bool | None
    passes: tuple[Pass, ...]
    verify: bool = False

    @property
    def is_plain_native(self) -> bool:
        """Whether nobody needs a GraphModule, so that the executor can take the traced graph as it is."""
        return self.backend is _backends.native and not (self.passes or self.verify or _dump.folder())

    def to_stored(self) -> dict[str, Any]:
        """For pickles: a built-in backend goes by name, so that its function is free to move."""
        names = {id(backend): name for name, backend in _backends.BUILT_IN.items()}
        return {**vars(self), "backend": names.get(id(self.backend), self.backend)}

    @staticmethod
    def from_stored(stored: dict[str, Any]) -> "Options":
        backend = stored["backend"]
        return Options(
            **{**stored, "backend": _backends.BUILT_IN[backend] if isinstance(backend, str) else backend}
        )

    def compile(self, gm: fx.GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
        """The callable for a new stub."""
        traced_meta = dict(gm.meta)
        symbolic_metas = [node.meta for node in gm.graph.nodes] if "fake_mode" in gm.meta else []
        build = Build(self, gm, _taps.Taps(gm.meta["stub"], takes_snapshots=bool(_record.open_logs.get())))
        compiled = build.run(example_inputs, is_first=True)
        if build.taps is None or not build.taps.are_requested:
            return compiled
        switch = TapSwitch(self, build.gm, traced_meta, {build.taps.takes_snapshots: compiled})
        if symbolic_metas:  # What a backend assumes of the sizes is only guarded if it does so now.
            switch.add_version(not build.taps.takes_snapshots, example_inputs, symbolic_metas)
        return switch


class Build:
    """One trip of a graph through the passes and the backend. The outputs are checked after each."""

    def __init__(self, options: Options, gm: fx.GraphModule, taps: _taps.Taps | None) -> None:
        self.options = options
        self.gm = gm
        self.taps = taps
        self._stub: str = gm.meta["stub"]
        self._output_count = len(_outputs.outputs_of(gm.graph))

    def run(self, example_inputs: list[Any], *, is_first: bool) -> Callable[..., Any]:
        reference = _verify.Reference(self.gm, example_inputs) if self.options.verify else None
        self.apply_passes()
        if is_first:
            _dump.save(self.gm, example_inputs)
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
            compiled = _aot_foreign.call_backend(backend, self.gm, example_inputs)
        if not callable(compiled):
            raise BackendError(
                f"{name_of(backend)} returned {compiled!r:.80} for {self._stub}, which is not callable"
            )
        return compiled

    def _adopt(self, edited: object) -> None:
        if not isinstance(edited, fx.GraphModule):
            raise TypeError(f"a pass returns a GraphModule or None, not a {type(edited).__name__}")
        edited.meta = {**self.gm.meta, **edited.meta, "stub": self._stub}
        if stub := _stub_of(self.gm):
            _C.set_graph(stub, edited)
        self.gm = edited

    @contextlib.contextmanager
    def _checked(self, step: object) -> Iterator[None]:
        name = name_of(step)
        before = _outputs.outputs_of(self.gm.graph)
        try:
            with _taps.collecting(self.taps):
                yield
        except Exception as error:
            raise BackendError(f"{name} failed on {self._stub}: {type(error).__name__}: {error}") from error
        after = _outputs.outputs_of(self.gm.graph)
        _outputs.check_kept(before, after, name, self._stub)
        appended = set(range(self._output_count, len(after)))
        if self.taps is not None:
            self.taps.locate(name)
            appended -= self.taps.positions
        if appended and not self.options.nopython:
            raise _outputs.unclaimed_outputs(name, self._stub, len(appended))


@dataclasses.dataclass
class TapSwitch:
    """Runs a tapped graph: the version with snapshots while something is recording, else the one without."""

    options: Options
    gm: fx.GraphModule  # by which to find the stub, which would never be freed if this held it
    traced_meta: dict[str, Any]
    versions: dict[bool, Callable[..., Any]]

    def __call__(self, *inputs: Any) -> Any:
        is_recording = bool(_record.open_logs.get())
        if is_recording not in self.versions:
            _C.call_isolated(lambda: self.add_version(is_recording, inputs))
        return self.versions[is_recording](*inputs)

    def add_version(
        self, takes_snapshots: bool, inputs: Sequence[Any], metas: Sequence[dict[str, Any]] = ()
    ) -> None:
        stub = _stub_of(self.gm)
        if stub is None:  # reset() has dropped it, in the midst of its last call
            self.versions[takes_snapshots] = self.versions[not takes_snapshots]
            return
        gm = _C.traced_graph(stub, inputs)
        gm.meta.update(self.traced_meta)
        for node, meta in zip(gm.graph.nodes, metas, strict=False):
            node.meta = meta.copy()
        build = Build(self.options, gm, _taps.Taps(stub.name, takes_snapshots=takes_snapshots))
        self.versions[takes_snapshots] = build.run(harmless_inputs(gm, inputs), is_first=False)


def harmless_inputs(gm: fx.GraphModule, inputs: Sequence[Any]) -> list[Any]:
    """`inputs`, with copies of those that the graph writes to."""
    written = gm.meta["written_inputs"]
    return [_C.copy_of(value) if place in written else value for place, value in enumerate(inputs)]


def _stub_of(gm: fx.GraphModule) -> _C.Stub | None:
    return next((stub for stub in _C.stubs() if stub.name == gm.meta["stub"] and stub.graph is gm), None)

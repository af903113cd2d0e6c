"""What happens to a graph once it is traced: the passes, then the backend."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from torchtrace import _backends
from torchtrace._errors import BackendError

Pass = Callable[[torch.fx.GraphModule], torch.fx.GraphModule | None]


def name_of(step: object) -> str:
    return getattr(step, "__name__", type(step).__name__)


def outputs_of(gm: torch.fx.GraphModule) -> list[object]:
    returned = next(node for node in reversed(gm.graph.nodes) if node.op == "output").args[0]
    return list(returned) if isinstance(returned, (tuple, list)) else [returned]


@dataclasses.dataclass(frozen=True)
class Options:
    """The arguments of one `optimize`. Calls with equal options share a cache."""

    backend: _backends.Backend
    nopython: bool
    dynamic: bool | None
    passes: tuple[Pass, ...]

    @property
    def is_plain_native(self) -> bool:
        """Whether nobody needs a GraphModule, so that the executor can take the traced graph as it is."""
        return self.backend is _backends.native and not self.passes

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

    def compile(self, gm: torch.fx.GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
        name = gm.meta["stub"]
        output_count = len(outputs_of(gm))
        step: object = None
        try:
            for step in self.passes:
                edited = step(gm)
                gm = gm if edited is None else edited
                gm.meta["stub"] = name
                gm.recompile()
            step = self.backend
            compiled = self.backend(gm, example_inputs)
        except Exception as error:
            raise BackendError(
                f"{name_of(step)} failed on {name}: {type(error).__name__}: {error}"
            ) from error
        if not callable(compiled):
            raise BackendError(f"{name_of(step)} returned {compiled!r:.80} for {name}, which is not callable")
        if len(outputs_of(gm)) != output_count:
            raise BackendError(f"{name} had {output_count} outputs, and was left with {len(outputs_of(gm))}")
        return compiled

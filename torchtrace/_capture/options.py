"""The options that say what happens to a graph once it is traced: the passes, then the backend."""

import dataclasses
import functools
import os
from collections.abc import Callable
from typing import Any

from torch import fx

from torchtrace._backends import Backend, registry

Pass = Callable[[fx.GraphModule], fx.GraphModule | None]


def name_of(step: object) -> str:
    return getattr(step, "__name__", type(step).__name__)


def dump_folder() -> str:
    setting = os.environ.get("TORCHTRACE_DUMP", "")
    return setting and setting.replace("{rank}", os.environ.get("RANK", "0")).replace(
        "{pid}", str(os.getpid())
    )


class _StoredOptions(dict[str, Any]):
    """A plain dict in a pickle. A deep copy shares its backend and passes, as it does functions."""

    def __deepcopy__(self, memo: dict[int, Any]) -> "_StoredOptions":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


@dataclasses.dataclass(frozen=True, repr=False)
class Options:
    """The arguments of one `optimize`. Calls with equal options share a cache."""

    backend: Backend
    nopython: bool
    dynamic: bool | None
    passes: tuple[Pass, ...]
    verify: bool = False
    uses_cuda_graphs: bool = True
    freezes_weights: bool = False
    backend_settings: dict[str, Any] = dataclasses.field(default_factory=dict, hash=False)  # its keywords

    def __post_init__(self) -> None:
        if self.freezes_weights:
            from torchtrace._backends import freezing

            freezing.watch_optimizers()

    @property
    def is_plain_native(self) -> bool:
        """Whether nobody needs a GraphModule, so that the executor can take the traced graph as it is."""
        return self.backend is registry.native and not (self.passes or self.verify or dump_folder())

    @property
    def only_runs_graphs(self) -> bool:
        """Whether nothing looks at a graph's example values."""
        return self.backend in (registry.eager, registry.native) and not (self.passes or dump_folder())

    @property
    def says_where_it_stops(self) -> bool:
        """Whether a graph that fails is sure to tell at which operation."""
        return self.backend in (registry.eager, registry.native)

    @property
    def captures_steps(self) -> bool:
        """Whether a graph may hold a backward pass, whose operands are more than its node shows."""
        return self.says_where_it_stops and not (self.passes or self.verify)

    @property
    def fuses(self) -> bool:
        return self.backend is registry.native

    @property
    def reads_data(self) -> bool:
        """Whether a graph may read numbers from tensors, and check them. AOTAutograd seldom takes that."""
        if self.says_where_it_stops:
            return True
        return self.dynamic is not False and (self.nopython or not self.has_built_in_backend)

    @property
    def has_built_in_backend(self) -> bool:
        return self.backend in registry.BUILT_IN.values()

    @property
    def configured_backend(self) -> Backend:
        if self.backend_settings:
            return functools.partial(self.backend, **self.backend_settings)
        if self.uses_cuda_graphs and not self.freezes_weights:
            return self.backend
        return functools.partial(
            registry.native, cuda_graphs=self.uses_cuda_graphs, freezing=self.freezes_weights
        )

    def to_stored(self) -> dict[str, Any]:
        """For pickles: a built-in backend goes by name, so that its function is free to move."""
        names = {id(backend): name for name, backend in registry.BUILT_IN.items()}
        return _StoredOptions(vars(self), backend=names.get(id(self.backend), self.backend))

    @staticmethod
    def from_stored(stored: dict[str, Any]) -> "Options":
        backend = stored["backend"]
        return Options(
            **{**stored, "backend": registry.BUILT_IN[backend] if isinstance(backend, str) else backend}
        )

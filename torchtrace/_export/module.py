"""The class of exported graphs."""

from typing import Any

from torch.fx._lazy_graph_module import _LazyGraphModule

from torchtrace._base.errors import require_known_format

PICKLE_VERSION = 2


class ExportedModule(_LazyGraphModule):
    """Its code is generated when it is first needed, which for a graph that is only read is never.

    FX pickles a module's code and traces it again on loading, which would drop the checks of the arguments
    and turn `torch.rand(3)` into a constant. So this pickles the nodes.
    """

    _pickles_meta = True

    def __reduce__(self) -> tuple[Any, ...]:
        from torchtrace._export.stored import store_graph  # slow to import

        return restore, (PICKLE_VERSION, store_graph(self))


def restore(version: int, stored: dict[str, Any]) -> ExportedModule:
    """Pickles name this function, so it keeps its name and place."""
    from torchtrace._export.stored import load_graph

    require_known_format(version, PICKLE_VERSION, "graph")
    return load_graph(stored, ExportedModule)

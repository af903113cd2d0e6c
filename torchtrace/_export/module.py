"""The class of exported graphs."""

from typing import Any

from torch import fx
from torch.fx._lazy_graph_module import _LazyGraphModule

from torchtrace._base.errors import require_known_format

PICKLE_VERSION = 2


class ExportedModule(_LazyGraphModule):
    """Its code is generated when it is first needed, which for a graph that is only read is never.

    FX pickles a module's code and traces it again on loading, which would drop the checks of the arguments
    and turn `torch.rand(3)` into a constant. So this pickles the nodes.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        from torchtrace._export.stored import store_graph  # it imports this module

        return restore, (PICKLE_VERSION, store_graph(self))


def keep(gm: fx.GraphModule, /, **attributes: Any) -> None:
    """Sets attributes that copies and pickles have too."""
    vars(gm).update(attributes)
    gm.meta[fx.graph_module._USER_PRESERVED_ATTRIBUTES_KEY] = attributes


def restore(version: int, stored: dict[str, Any]) -> ExportedModule:
    """Pickles name this function, so it keeps its name and place."""
    from torchtrace._export.stored import load_graph

    require_known_format(version, PICKLE_VERSION, "graph")
    return load_graph(stored)

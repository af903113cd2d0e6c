"""A traced graph's symbolic sizes. PyTorch's own symbols, and so sympy, come in only if somebody asks."""

from __future__ import annotations

import dataclasses
import weakref
from typing import TYPE_CHECKING, Any

from torch import fx

from torchtrace._fx.meta import LazyMeta, Notes

if TYPE_CHECKING:
    from torchtrace._fx.sizes import Formula, Sizes


@dataclasses.dataclass
class Symbols:
    """What `csrc/trace/tensors/sizes.cpp` knows. The formulas are by node id."""

    module: weakref.ref[fx.GraphModule]
    hints: list[tuple[int, bool]]  # of each symbol, and whether it is a size
    layouts: dict[int, tuple[tuple[Formula, ...], tuple[Formula, ...]]]
    numbers: dict[int, Formula]
    sizes: Sizes | None = None

    def annotate(self, notes: Notes) -> None:
        """Makes the graph's example values symbolic."""
        if self.sizes is not None:
            return
        from torchtrace._fx.examples import Examples
        from torchtrace._fx.sizes import Sizes

        self.sizes = sizes = Sizes(self.hints)
        layouts: dict[int, Any] = {
            node: tuple(tuple(map(sizes.evaluate, part)) for part in layout)
            for node, layout in self.layouts.items()
        }
        notes.examples = Examples(notes, sizes.mode, layouts)
        for node, formula in self.numbers.items():
            notes.nodes[node].meta["example_value"] = sizes.evaluate(formula)
        if (gm := self.module()) is not None:
            gm.meta["fake_mode"] = sizes.mode

    def conditions(self) -> tuple[Formula, ...]:
        return self.sizes.conditions() if self.sizes is not None else ()


def _notes_of(gm: fx.GraphModule) -> Notes | None:
    return next((node.meta.notes for node in gm.graph.nodes if isinstance(node.meta, LazyMeta)), None)


def attach(gm: fx.GraphModule, *known: Any) -> Symbols:
    notes = _notes_of(gm)
    assert notes is not None
    notes.symbols = Symbols(weakref.ref(gm), *known)
    return notes.symbols


def annotate(gm: fx.GraphModule) -> None:
    """For a graph that other code is about to see."""
    if (notes := _notes_of(gm)) is not None and notes.symbols is not None:
        notes.symbols.annotate(notes)

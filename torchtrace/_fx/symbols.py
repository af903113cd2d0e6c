"""A traced graph's symbolic sizes. PyTorch's own symbols, and so sympy, come in only if somebody asks."""

from __future__ import annotations

import dataclasses
import weakref
from typing import TYPE_CHECKING, Any

from torch import fx

from torchtrace._fx import TensorReader

if TYPE_CHECKING:
    from torchtrace._fx.examples import Examples
    from torchtrace._fx.sizes import Formula, Sizes


@dataclasses.dataclass
class Symbols:
    """What `csrc/trace/tensors/sizes.cpp` knows. The formulas are by node id."""

    module: weakref.ref[fx.GraphModule]
    hints: list[tuple[int, bool]]  # of each symbol, and whether it is a size
    layouts: dict[int, tuple[tuple[Formula, ...], tuple[Formula, ...]]]
    numbers: dict[int, Formula]
    sizes: Sizes | None = None

    def annotate(self, read_tensor: TensorReader, nodes: list[fx.Node]) -> Examples:
        """Makes the graph's example values symbolic."""
        from torchtrace._fx.examples import Examples
        from torchtrace._fx.sizes import Sizes

        self.sizes = sizes = Sizes(self.hints)
        layouts: dict[int, Any] = {
            node: tuple(tuple(map(sizes.evaluate, part)) for part in layout)
            for node, layout in self.layouts.items()
        }
        for node, formula in self.numbers.items():
            nodes[node].meta["example_value"] = sizes.evaluate(formula)
        if (gm := self.module()) is not None:
            gm.meta["fake_mode"] = sizes.mode
        return Examples(read_tensor, nodes, sizes.mode, layouts)

    def conditions(self) -> tuple[Formula, ...]:
        return self.sizes.conditions() if self.sizes is not None else ()

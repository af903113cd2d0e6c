"""Passes over FX graphs, for `optimize(passes=[...])` or for use on their own.

@torchtrace.optimize("inductor", passes=[torchtrace.passes.deduplicate])
def step(model, tokens):
    return model(tokens)
"""

from torchtrace.passes._deduplicate import deduplicate
from torchtrace.passes._order import effect_order, find_cycle, stable_topological_sort
from torchtrace.passes._tap_all import tap_all

__all__ = ["deduplicate", "effect_order", "find_cycle", "stable_topological_sort", "tap_all"]

# The pickle of an optimized module names its passes, and must not depend on the files that they are in.
deduplicate.__module__ = tap_all.__module__ = __name__

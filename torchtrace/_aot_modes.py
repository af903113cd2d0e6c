"""Grad mode and autocast in a graph for AOTAutograd.

AOTAutograd runs a graph several times as it traces, so each run must leave the modes as it found them. What
it compiles has no setters left in it, so those that outlast the graph are called afterwards.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

Change = Callable[[], object]

# The last argument of each setter is the value; any before it name the device, as for the getter.
_GETTERS: dict[object, Callable[..., Any]] = {
    torch._C._set_grad_enabled: torch.is_grad_enabled,
    torch.set_autocast_enabled: torch.is_autocast_enabled,
    torch.set_autocast_dtype: torch.get_autocast_dtype,
    torch.set_autocast_cache_enabled: torch.is_autocast_cache_enabled,
}
_NESTING: dict[object, int] = {torch.autocast_increment_nesting: 1, torch.autocast_decrement_nesting: -1}
# AOTAutograd keeps the cache of casts off, so that no fake tensor gets into it.
_CACHE_CONTROLS = {*_NESTING, torch.set_autocast_cache_enabled, torch.clear_autocast_cache}


def sets_modes(graph: fx.Graph) -> bool:
    return any(node.target in _GETTERS or node.target in _CACHE_CONTROLS for node in graph.nodes)


def balance(graph: fx.Graph) -> list[Change]:
    """Makes the graph end in the current modes. Returns the calls that lead to those that it did end in."""
    last_values: dict[tuple[Any, ...], Any] = {}
    depth = 0
    clears_cache = False
    for node in list(graph.nodes):
        if node.target in _GETTERS:
            last_values[node.target, *node.args[:-1]] = node.args[-1]
        depth += _NESTING.get(node.target, 0)
        clears_cache |= node.target is torch.clear_autocast_cache
        if node.target in _CACHE_CONTROLS:
            graph.erase_node(node)

    changes: list[Change] = [torch.clear_autocast_cache] if clears_cache else []
    changes += [torch.autocast_increment_nesting if depth > 0 else torch.autocast_decrement_nesting] * abs(
        depth
    )
    for (setter, *device), value in last_values.items():
        initial = _GETTERS[setter](*device)
        if value == initial:
            continue
        changes.append(functools.partial(setter, *device, value))
        if setter not in _CACHE_CONTROLS:
            with graph.inserting_before(graph.output_node()):
                graph.call_function(setter, (*device, initial))
    return changes


def followed_by(changes: list[Change], compiled: Callable[..., Any]) -> Callable[..., Any]:
    if not changes:
        return compiled

    def run_and_set_modes(*inputs: Any) -> Any:
        outputs = compiled(*inputs)
        for change in changes:
            change()
        return outputs

    return run_and_set_modes

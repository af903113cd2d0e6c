"""Grad mode, autocast and the choice of attention kernels in a graph for AOTAutograd.

AOTAutograd runs a graph several times as it traces, so each run must leave the modes as it found them. What
it compiles has no setters left in it, so those that outlast the graph are called afterwards.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx

Change = Callable[[], object]
Setter = Callable[..., Any]

# The last argument of each setter is the value; any before it name the device, as for the getter.
_GETTERS: dict[Setter, Callable[..., Any]] = {
    torch._C._set_grad_enabled: torch.is_grad_enabled,
    torch.set_autocast_enabled: torch.is_autocast_enabled,
    torch.set_autocast_dtype: torch.get_autocast_dtype,
    torch.set_autocast_cache_enabled: torch.is_autocast_cache_enabled,
    **{
        getattr(torch._C, f"_set_sdp_use_{kernel}"): getattr(torch._C, f"_get_{kernel}_sdp_enabled")
        for kernel in ("cudnn", "flash", "math", "mem_efficient", "overrideable")
    },
}
_ENTER, _LEAVE = torch.autocast_increment_nesting, torch.autocast_decrement_nesting
# AOTAutograd keeps the cache of casts off, so that no fake tensor gets into it.
_CACHE_CONTROLS = (_ENTER, _LEAVE, torch.set_autocast_cache_enabled, torch.clear_autocast_cache)


def _calls(graph: fx.Graph, target: Any) -> list[fx.Node]:
    return list(graph.find_nodes(op="call_function", target=target))


def _settings(graph: fx.Graph) -> Iterator[tuple[Setter, list[Any], Any, Any]]:
    """Each mode that the graph sets: its setter, its device if any, its value now and the graph's last."""
    for setter, getter in _GETTERS.items():
        last_values = {node.args[:-1]: node.args[-1] for node in _calls(graph, setter)}
        for device, last in last_values.items():
            yield setter, list(device), getter(*device), last


def _regions_left_open(graph: fx.Graph) -> int:
    return len(_calls(graph, _ENTER)) - len(_calls(graph, _LEAVE))


def ends_in_other_modes(graph: fx.Graph) -> bool:
    return _regions_left_open(graph) != 0 or any(now != last for *_, now, last in _settings(graph))


def current(graph: fx.Graph) -> list[Change]:
    """The calls that lead back to the current modes from those that the graph sets."""
    return [functools.partial(setter, *device, now) for setter, device, now, _ in _settings(graph)]


def balance(graph: fx.Graph) -> list[Change]:
    """Makes the graph end in the current modes. Returns the calls that lead to those that it did end in."""
    depth = _regions_left_open(graph)
    changes: list[Change] = [_ENTER if depth > 0 else _LEAVE] * abs(depth)
    if _calls(graph, torch.clear_autocast_cache):
        changes.append(torch.clear_autocast_cache)
    for setter, device, now, last in _settings(graph):
        if now != last:
            changes.append(functools.partial(setter, *device, last))
            with graph.inserting_before(graph.output_node()):
                graph.call_function(setter, (*device, now))
    for control in _CACHE_CONTROLS:
        for node in _calls(graph, control):
            graph.erase_node(node)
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

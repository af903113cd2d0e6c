"""FX graphs of a single call, for the tests of inference and of the native backend."""

import torch
from torch import fx

from torchtrace import _C


class Varying:
    """Marks a number that is to be an input of the graph instead of a constant."""

    def __init__(self, value):
        self.value = value


def graph_of(target, *args, **kwargs):
    """Returns a module that makes this one call, and its inputs. A string is the name of a method."""
    graph, inputs, nodes = fx.Graph(), [], {}

    def lift(value):
        if not isinstance(value, torch.Tensor | Varying):
            return value
        if id(value) not in nodes:
            nodes[id(value)] = graph.placeholder(f"input_{len(inputs)}")
            inputs.append(value.value if isinstance(value, Varying) else value)
        return nodes[id(value)]

    args, kwargs = fx.node.map_aggregate((args, kwargs), lift)
    kind = "call_method" if isinstance(target, str) else "call_function"
    graph.output(graph.create_node(kind, target, tuple(args), dict(kwargs), name="call"))
    module = torch.nn.Module()
    module.graph = graph  # generating code would be slow, and can't spell every target
    return module, inputs


def infer(target, *args, **kwargs):
    return _C._infer(*graph_of(target, *args, **kwargs))


def call(target, *args, **kwargs):
    args = [arg.value if isinstance(arg, Varying) else arg for arg in args]
    return (
        getattr(args[0], target)(*args[1:], **kwargs) if isinstance(target, str) else target(*args, **kwargs)
    )


def describe(value):
    """The metadata of a real result, or of an inferred one, in a form that can be compared."""
    if isinstance(value, torch.Tensor):
        return _C._describe(value)
    if isinstance(value, dict):
        return value["meta"]
    return [describe(item) for item in value] if isinstance(value, tuple | list) else value

"""The class of exported graphs, and their pickles."""

import dataclasses
import operator
from typing import Any

import torch
from torch import fx
from torch.fx._lazy_graph_module import _LazyGraphModule

from torchtrace._errors import TorchTraceError

PICKLE_VERSION = 1
_STORED_META = ("stack_trace", "tensor_meta", "phase", "parameter")


class ExportedModule(_LazyGraphModule):
    """Its code is generated when it is first needed, which for a graph that is only read is never.

    FX pickles a module's code and traces it again on loading, which would drop the checks of the arguments
    and turn `torch.rand(3)` into a constant. So this pickles the nodes.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        nodes = self.graph.nodes
        paths = [node.target for node in nodes if node.op in ("get_attr", "call_module")]
        attributes = {path: operator.attrgetter(path)(self) for path in paths}
        return restore, (
            PICKLE_VERSION,
            list(map(_stored, nodes)),
            attributes,
            self.graph._codegen,
            self.meta,
        )

    def keep(self, **attributes: Any) -> None:
        """Sets attributes that copies and pickles have too."""
        vars(self).update(attributes)
        self.meta[fx.graph_module._USER_PRESERVED_ATTRIBUTES_KEY] = attributes


@dataclasses.dataclass
class Use:
    node: str


@dataclasses.dataclass
class Operator:
    """Those of `torch.ops` can't be pickled themselves."""

    path: str


def _use_of(node: fx.Node) -> Any:
    return Use(node.name)


def _stored(node: fx.Node) -> tuple[Any, ...]:
    is_operator = isinstance(node.target, (torch._ops.OpOverload, torch._ops.OpOverloadPacket))
    target = Operator(str(node.target)) if is_operator else node.target
    meta = {key: node.meta[key] for key in _STORED_META if key in node.meta}
    if modules := node.meta.get("nn_module_stack"):  # by name, since a class may be local to a function
        meta["nn_module_stack"] = {
            key: (path, getattr(kind, "__name__", kind)) for key, (path, kind) in modules.items()
        }
    arguments = fx.map_arg((node.args, node.kwargs), _use_of)
    return node.name, node.op, target, arguments, meta


def restore(
    version: int, nodes: list[tuple[Any, ...]], attributes: dict[str, Any], codegen: Any, meta: dict[str, Any]
) -> ExportedModule:
    """Pickles name this function, so it keeps its name and place."""
    if version > PICKLE_VERSION:
        raise TorchTraceError(f"this graph was pickled in format {version}; upgrade torchtrace to load it")
    graph = fx.Graph()
    made: dict[str, fx.Node] = {}
    for name, op, target, arguments, node_meta in nodes:
        if isinstance(target, Operator):
            target = operator.attrgetter(target.path)(torch.ops)
        args, kwargs = fx.node.map_aggregate(
            arguments, lambda arg: made[arg.node] if isinstance(arg, Use) else arg
        )
        made[name] = graph.create_node(op, target, args, kwargs, name)
        made[name].meta = node_meta
    graph.set_codegen(codegen)
    module = ExportedModule(attributes, graph)
    module.meta = meta
    module.keep(**meta.get(fx.graph_module._USER_PRESERVED_ATTRIBUTES_KEY, {}))
    return module

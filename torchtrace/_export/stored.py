"""An exported graph as the plain data that its pickle holds.

A value is stored as itself if it is a tensor or a plain Python constant, and otherwise as a tuple that starts
with its kind. So a pickle names no class of torchtrace's or FX's, and works in every protocol. Kinds and keys
may be added; one that goes or changes its meaning needs a new `PICKLE_VERSION`.
"""

import contextlib
import functools
import importlib
import inspect
import operator
import pickle
import sys
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch import fx
from torch.fx.passes.shape_prop import TensorMetadata
from torch.utils import _pytree as pytree

from torchtrace import _C
from torchtrace._base.errors import TorchTraceError
from torchtrace._capture import taps
from torchtrace._export.calling import Arguments, FlatCall, Inputs, Leaf, StructuredCall, TensorKind, keep
from torchtrace._fx import data, targets, transforms

M = TypeVar("M", bound=fx.GraphModule)

_STORED_META = ("stack_trace", "tensor_meta", "phase", "parameter", "gradient_of")
_KEPT = fx.graph_module._USER_PRESERVED_ATTRIBUTES_KEY
_PLAIN_TYPES = (type(None), bool, int, float, complex, str, bytes)
_TORCH_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format, torch.qscheme)
# Where a function is looked for by its name. Pickle would go by where PyTorch happens to define it.
_NAMESPACES = ("torch", "torch.nn.functional", "operator", "torch._C._nn", "torch._C", "torch._VF")
# The keys are in pickles, and so are the arguments that these functions take.
_OWN_TARGETS: dict[str, Any] = {
    "autograd_function": transforms.autograd_function,
    "checkpoint": transforms.checkpoint,
    "grad_and_value": transforms.grad_and_value,
    "jvp": transforms.jvp,
    "log_snapshot": taps.log_snapshot,
    "pull_back": transforms.pull_back,
    "read": data.read,
    "replace": data.replace,
    "set_inference_mode": _C.set_inference_mode,
    "vjp": transforms.vjp,
    "vmap": transforms.vmap,
}


class _Unpicklable(Exception):
    pass


@contextlib.contextmanager
def _blaming(subject: str) -> Iterator[None]:
    try:
        yield
    except _Unpicklable as error:
        raise TorchTraceError(f"this graph can't be pickled: {subject} needs {error}") from error.__cause__


def store_graph(gm: fx.GraphModule) -> dict[str, Any]:
    nodes, attributes = [], {}
    for node in gm.graph.nodes:
        with _blaming(f"the node {node.name}"):
            parts = node.target, node.args, node.kwargs, _meta_of(node)
            nodes.append((node.name, node.op, *map(_store, parts)))
            if node.op in ("get_attr", "call_module") and node.target not in attributes:
                attributes[node.target] = _store(operator.attrgetter(node.target)(gm))
    with _blaming("its way of being called"):
        calling = _store_calling(gm.graph._codegen)
    with _blaming("its meta"):
        # A subgraph's own meta is the tracer's, and may hold its fake tensor mode.
        meta = dict(gm.meta) if getattr(gm, "_pickles_meta", False) else {}
        kept = _store(meta.pop(_KEPT, {}))
        return {
            "nodes": nodes,
            "attributes": attributes,
            "calling": calling,
            "meta": _store(meta),
            "kept": kept,
            "training": gm.training,
        }


def load_graph(stored: dict[str, Any], module_class: type[M]) -> M:
    graph = fx.Graph()
    made: dict[str, fx.Node] = {}
    load = functools.partial(_load, nodes=made, module_class=module_class)
    for name, op, *parts in stored["nodes"]:
        target, args, kwargs, meta = map(load, parts)
        made[name] = graph.create_node(op, target, args, kwargs, name)
        made[name].meta = meta
    graph.set_codegen(_load_calling(stored["calling"]))
    gm = module_class({path: load(value) for path, value in stored["attributes"].items()}, graph)
    gm.meta = load(stored["meta"])
    keep(gm, **load(stored["kept"]))
    return gm.train(stored.get("training", True))  # version 1 lacks it


def _meta_of(node: fx.Node) -> dict[str, Any]:
    meta = {key: node.meta[key] for key in _STORED_META if key in node.meta}
    if modules := node.meta.get("nn_module_stack"):  # by name, since a class may be local to a function
        meta["nn_module_stack"] = {
            key: (path, getattr(kind, "__name__", kind)) for key, (path, kind) in modules.items()
        }
    return meta


def _store(value: Any) -> Any:
    kind = type(value)
    if kind in _PLAIN_TYPES or isinstance(value, torch.Tensor):
        return value
    if isinstance(value, fx.Node):
        return "node", value.name
    if kind is tuple:
        return "tuple", *map(_store, value)
    if kind in (list, fx.immutable_collections.immutable_list):
        return "list", *map(_store, value)
    if kind in (dict, fx.immutable_collections.immutable_dict):
        return "dict", *map(_store, value.items())
    if kind is slice:
        return "slice", *map(_store, (value.start, value.stop, value.step))
    if kind is torch.Size:
        return "size", *value
    if kind is torch.device:
        return "device", str(value)
    if kind in _TORCH_CONSTANTS:
        return "global", "torch", str(value).removeprefix("torch.")
    if kind is TensorMetadata:
        return "tensor_meta", *map(_store, value)
    if kind is TensorKind:
        return "tensor_kind", *map(_store, value)
    if isinstance(value, tuple) and hasattr(kind, "_make"):
        return "named_tuple", *map(_store, (kind, *value))
    if isinstance(value, pytree.TreeSpec):
        if value.is_leaf():
            return ("leaf",)
        return "tree", *map(_store, (value.type, value.context, *value.children()))
    if isinstance(value, fx.GraphModule):
        return "graph", store_graph(value)
    return (callable(value) and _store_callable(value)) or _store_object(value)


def _store_callable(value: Any) -> tuple[Any, ...] | None:
    if isinstance(value, (torch._ops.OpOverload, torch._ops.OpOverloadPacket)):
        return "operator", str(value)
    if isinstance(value, torch._ops.HigherOrderOperator):
        return "operator", f"higher_order.{value.name()}"
    marks = getattr(value, "__dict__", {})
    for kind in ("alias_of", "takes_keywords_for", "twin_of"):
        if f"_{kind}" in marks:
            return kind, _store(marks[f"_{kind}"])
    for name, target in _OWN_TARGETS.items():
        if value is target:
            return "torchtrace", name
    name = str(getattr(value, "__name__", ""))
    for namespace in _NAMESPACES:
        if getattr(sys.modules.get(namespace), name, None) is value:
            return "global", namespace, name
    return None


def _store_object(value: Any) -> tuple[Any, ...]:
    try:
        pickle.dumps(value)  # now, while it is known which node needs it
    except Exception as error:
        raise _Unpicklable(f"{value!r:.80} ({error})") from error
    return "object", value


def _load(
    stored: Any, nodes: dict[str, fx.Node] | None = None, module_class: type[fx.GraphModule] = fx.GraphModule
) -> Any:
    if type(stored) is not tuple:
        return stored
    kind, *parts = stored
    if kind == "object":
        return parts[0]
    items = [_load(part, nodes, module_class) for part in parts]
    match kind:
        case "node" if nodes is not None:
            return nodes[items[0]]
        case "tuple":
            return tuple(items)
        case "list":
            return items
        case "dict":
            return dict(items)
        case "slice":
            return slice(*items)
        case "size":
            return torch.Size(items)
        case "device":
            return torch.device(items[0])
        case "global":
            return getattr(importlib.import_module(items[0]), items[1])
        case "tensor_meta":
            return TensorMetadata(*items)
        case "tensor_kind":
            return TensorKind(*items)
        case "named_tuple":
            return items[0]._make(items[1:])
        case "leaf":
            return pytree.tree_structure(0)
        case "tree":
            return pytree.TreeSpec(items[0], items[1], items[2:])
        case "graph":
            return load_graph(items[0], module_class)
        case "operator":
            return operator.attrgetter(items[0])(torch.ops)
        case "alias_of":
            return targets.aliased(items[0])[0]
        case "takes_keywords_for":
            return targets.with_keywords_in_dict(items[0])[0]
        case "twin_of":
            return transforms.with_traced_forward(items[0])
        case "torchtrace" if items[0] in _OWN_TARGETS:
            return _OWN_TARGETS[items[0]]
    raise TorchTraceError(f"this graph's pickle holds {stored!r:.80}; upgrade torchtrace to load it")


def _store_calling(codegen: fx.graph.CodeGen) -> dict[str, Any]:
    stored = {"kind": "plain", "body_transformer": _store(codegen._body_transformer)}
    if isinstance(codegen, FlatCall):
        return stored | {"kind": "flat", "inputs": _store_inputs(codegen.inputs)}
    if isinstance(codegen, StructuredCall):
        arguments = codegen.arguments
        return stored | {
            "kind": "structured",
            "inputs": _store_inputs(arguments.inputs),
            "parameters": list(map(_store_parameter, arguments.signature.parameters.values())),
            "specs": _store(arguments.specs),
            "out_spec": _store(codegen.out_spec),
            "autocast": _store(codegen.autocast),
        }
    if type(codegen) is not fx.graph.CodeGen:
        return stored | {"kind": "other", "codegen": _store(codegen)}
    return stored


def _load_calling(stored: dict[str, Any]) -> fx.graph.CodeGen:
    codegen = fx.graph.CodeGen()
    if stored["kind"] == "flat":
        codegen = FlatCall(_load_inputs(stored["inputs"]))
    elif stored["kind"] == "structured":
        signature = inspect.Signature([_load_parameter(*each) for each in stored["parameters"]])
        arguments = Arguments(signature, _load(stored["specs"]), _load_inputs(stored["inputs"]))
        codegen = StructuredCall(arguments, _load(stored["out_spec"]))
        codegen.autocast = _load(stored["autocast"])
    elif stored["kind"] == "other":
        codegen = _load(stored["codegen"])
    codegen._body_transformer = _load(stored["body_transformer"])
    return codegen


def _store_inputs(inputs: Inputs) -> dict[str, Any]:
    leaves = []
    for leaf in inputs.leaves:
        with _blaming(f"the argument {leaf.name}"):
            leaves.append((leaf.name, _store(leaf.expected)))
    return {
        "leaves": leaves,
        "identities": inputs.identities,
        "updated": inputs.updated,
        "conditions": inputs.conditions,
    }


def _load_inputs(stored: dict[str, Any]) -> Inputs:
    leaves = [Leaf(name, _load(expected)) for name, expected in stored["leaves"]]
    return Inputs(leaves, stored["identities"], stored["updated"], stored.get("conditions", []))


def _store_parameter(parameter: inspect.Parameter) -> tuple[Any, ...]:
    if parameter.default is parameter.empty:
        return parameter.name, parameter.kind.name
    try:
        default = _store(parameter.default)
    except _Unpicklable:  # A default is only compared with arguments, and no argument is this one.
        default = "object", object()
    return parameter.name, parameter.kind.name, default


def _load_parameter(name: str, kind: str, *default: Any) -> inspect.Parameter:
    value = _load(default[0]) if default else inspect.Parameter.empty
    return inspect.Parameter(name, getattr(inspect.Parameter, kind), default=value)

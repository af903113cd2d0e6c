"""`export`, `dispatch_trace` and `joint_graph`."""

import keyword
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx, nn
from torch.utils import _pytree as pytree

from torchtrace._base.control import disable
from torchtrace._export.aten_graph import Input, Lowered, lower
from torchtrace._export.calling import FlatCall, Inputs, Leaf, StructuredCall, TensorKind, refuse_overlap
from torchtrace._export.capture import Program, capture
from torchtrace._export.module import ExportedModule, keep

# What every GraphModule has, and so no parameter or submodule of one can be called.
_RESERVED = {*dir(ExportedModule), *vars(nn.Module()), "meta", "in_spec", "out_spec", "_graph", "_code"}


class Exported(NamedTuple):
    """What `export` returns. Pickles name this class, so it keeps its name, place and fields."""

    graph_module: fx.GraphModule
    guards: list[str]


@disable
def export(f: Callable[..., Any], /, *args: Any, kwargs: Mapping[str, Any] | None = None) -> Exported:
    """One torch-level graph of `f(*args, **kwargs)`, and the conditions under which it stands for `f`.

    The graph takes and returns what `f` does, and shares its parameters. Nothing is run. If `f` is
    optimized, the edits of its passes and its backend are kept. A graph break raises `GraphBreakError`.

        gm, guards = torchtrace.export(model, tokens, kwargs={"mask": mask})
        logits = gm(tokens, mask=mask)
    """
    program = capture(f, args, kwargs, "export")
    graph = fx.Graph()
    nodes: dict[int, fx.Node] = {}
    for leaf, value in zip(program.arguments.inputs.leaves, program.leaves, strict=True):
        node = graph.create_node("placeholder", _identifier(leaf.name))
        node.target = node.name
        nodes.setdefault(id(value), node)

    attributes: dict[str, Any] = {}
    paths = _attribute_paths(program)
    copies: dict[fx.Node, fx.Node] = {}
    for old, value in zip(program.gm.graph.find_nodes(op="placeholder"), program.inputs, strict=True):
        if id(value) not in nodes:
            attributes[paths[id(value)]] = value
            nodes[id(value)] = graph.create_node("get_attr", paths[id(value)])
        copies[old] = nodes[id(value)]
        copies[old].meta = old.meta.copy()
        if name := _parameter_name(program, value):
            copies[old].meta["parameter"] = name
    graph.output(graph.graph_copy(program.gm.graph, copies))
    for node in program.gm.graph.nodes:
        if node.op in ("get_attr", "call_module"):
            attributes[node.target] = fx.graph_module._get_attr(program.gm, node.target)
    _restore_callers_grad_mode(graph)
    graph.set_codegen(StructuredCall(program.arguments, program.out_spec))
    return Exported(ExportedModule(attributes, graph), program.stub.guards)


@disable
def dispatch_trace(
    f: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any] | None = None
) -> fx.GraphModule:
    """`f(*args, **kwargs)` as a graph of functional ATen operations over flat inputs and outputs.

    `in_spec` is the structure of `args`, or of `(args, kwargs)` if there are keywords; `out_spec` is that
    of the result. An input that `f` mutates gets one final `copy_`. Parameters are attributes.

        gm = torchtrace.dispatch_trace(model, (batch,))
        result = pytree.tree_unflatten(gm(*pytree.tree_leaves((batch,))), gm.out_spec)
    """
    program = capture(f, args, kwargs, "dispatch_trace")
    return _aten_module(program, [], _lower(program, [], joint=False), (args, kwargs))


@disable
def joint_graph(
    f: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any] | None = None
) -> fx.GraphModule:
    """The forward and backward passes of `f(*args, **kwargs)` as one graph of ATen operations.

    It takes the parameters, the buffers, the flat arguments, and a tangent for each output that requires
    grad. It returns the flat outputs, then a gradient or None for each parameter, buffer and argument.

        joint = torchtrace.joint_graph(loss_module, (x,))
        loss, *gradients = joint(*loss_module.parameters(), *loss_module.buffers(), x, torch.ones(()))
    """
    with torch.inference_mode(False), torch.enable_grad():
        program = capture(f, args, kwargs, "joint_graph")
        state = [
            (name, tensor)
            for key, (name, tensor) in program.state.items()
            if key in program.module_state or _parameter_name(program, tensor)
        ]
        return _aten_module(program, state, _lower(program, state, joint=True), (args, kwargs))


State = list[tuple[str, torch.Tensor]]  # the tensors that come before the arguments, by name


def _lower(program: Program, state: State, *, joint: bool) -> Lowered:
    inputs = [
        Input(value, _identifier(name), False, _parameter_name(program, value)) for name, value in state
    ]
    for leaf, value in zip(program.arguments.inputs.leaves, program.leaves, strict=True):
        inputs.append(Input(value, _identifier(leaf.name)))
    taken = {id(each.value) for each in inputs}
    paths = _attribute_paths(program)
    for key, value in {id(value): value for value in program.inputs if id(value) not in taken}.items():
        inputs.append(Input(value, paths[key], True, _parameter_name(program, value)))
    return lower(program.gm, program.inputs, inputs, joint=joint)


def _aten_module(program: Program, state: State, lowered: Lowered, call: Any) -> fx.GraphModule:
    arguments = program.arguments.inputs
    leaves = [*(Leaf.of(*each) for each in state), *arguments.leaves]
    updated = [place for place in lowered.updated if place < len(leaves)]
    # The tensors that were traced are copies, so only the caller's own can show that they overlap.
    held = {id(value): value for value in program.inputs if id(value) in program.state}
    held = {key: value for key, value in held.items() if all(value is not tensor for _, tensor in state)}
    values = [
        *(tensor for _, tensor in state),
        *pytree.tree_leaves((call[0], dict(call[1] or {}))),
        *held.values(),
    ]
    names = [*(leaf.name for leaf in leaves), *(program.state[key][0] for key in held)]
    for place in lowered.updated:
        refuse_overlap(place, values, names)

    leaves += [
        Leaf(name, TensorKind.of(each)._replace(strides=None)) for name, each in lowered.tangents.items()
    ]
    shift = len(state)
    identities = {at + shift: [each + shift for each in twins] for at, twins in arguments.identities.items()}
    lowered.graph.set_codegen(FlatCall(Inputs(leaves, identities, updated)))
    gm = ExportedModule(lowered.attributes, lowered.graph)
    keep(gm, in_spec=program.in_spec, out_spec=program.out_spec)
    return gm


def _parameter_name(program: Program, value: Any) -> str | None:
    is_learned = id(value) in program.state and (isinstance(value, nn.Parameter) or value.requires_grad)
    return program.state[id(value)][0] if is_learned else None


def _identifier(text: str) -> str:
    name = re.sub(r"\W+", "_", text, flags=re.ASCII).strip("_") or "input"
    return "self_" if name == "self" else name  # FX renames what else it can't use


def _attribute_paths(program: Program) -> dict[int, str]:
    """A path for each tensor that is not an argument: its own, wherever FX can write that in its code."""
    paths: dict[int, str] = {}
    tensors: set[str] = set()
    folders: set[str] = set()
    for key, (name, _) in program.state.items():
        path = ""
        parts = re.findall(r"\w+", name, flags=re.ASCII) or ["constant"]
        for depth, part in enumerate(parts, start=1):
            path += part + ("_" if keyword.iskeyword(part) or (depth == 1 and part in _RESERVED) else "")
            while path in tensors or (depth == len(parts) and path in folders):
                path += "_"
            (tensors if depth == len(parts) else folders).add(path)
            path += "."
        paths[key] = path[:-1]
    return paths


def _restore_callers_grad_mode(graph: fx.Graph) -> None:
    """A no_grad region ends by setting the mode that the trace began in, which need not be the caller's."""
    setters = graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled)
    if setters:
        with graph.inserting_before(setters[0]):
            callers = graph.call_function(torch.is_grad_enabled)
        for setter in setters:
            if setter.args == (torch.is_grad_enabled(),):
                setter.args = (callers,)

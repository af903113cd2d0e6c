"""`export`, `dispatch_trace` and `joint_graph`."""

import dataclasses
import keyword
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx, nn
from torch.utils import _pytree as pytree

from torchtrace._capture.disable import disable
from torchtrace._export.aten_graph import Input, Lowered, lower
from torchtrace._export.calling import (
    FlatCall,
    Inputs,
    Leaf,
    StructuredCall,
    TensorKind,
    keep,
    refuse_overlap,
)
from torchtrace._export.capture import Program, capture
from torchtrace._export.module import ExportedModule

# What every GraphModule has, and so no parameter or submodule of one can be called.
_RESERVED = {*dir(ExportedModule), *vars(nn.Module()), "meta", "in_spec", "out_spec", "_graph", "_code"}


class Exported(NamedTuple):
    """What `export` returns. Pickles name this class, so it keeps its name, place and fields."""

    graph_module: fx.GraphModule
    guards: list[str]


@disable
def export(
    f: Callable[..., Any], /, *args: Any, kwargs: Mapping[str, Any] | None = None, dynamic_shapes: Any = None
) -> Exported:
    """One torch-level graph of `f(*args, **kwargs)`, and the conditions under which it stands for `f`.

    The graph takes and returns what `f` does, and shares its parameters. Nothing is run. If `f` is
    optimized, the edits of its passes and its backend are kept. A graph break raises `GraphBreakError`.
    `dynamic_shapes` says which sizes are free, in the form that `torch.export` takes.

        gm, guards = torchtrace.export(model, tokens, kwargs={"mask": mask})
        logits = gm(tokens, mask=mask)
    """
    program = capture(f, args, kwargs, "export", dynamic_shapes)
    return Exported(torch_level_module(program), program.stub.guards)


def torch_level_module(program: Program) -> fx.GraphModule:
    graph = fx.Graph()
    nodes: dict[int, fx.Node] = {}
    for leaf, value in zip(program.arguments.inputs.leaves, program.leaves, strict=True):
        node = graph.create_node("placeholder", identifier(leaf.name))
        node.target = node.name
        nodes.setdefault(id(value), node)

    attributes: dict[str, Any] = {}
    paths = attribute_paths(program)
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
    arguments = dataclasses.replace(program.arguments, inputs=_with_free_sizes(program))
    graph.set_codegen(StructuredCall(arguments, program.out_spec))
    gm = ExportedModule(attributes, graph).train(program.is_training)
    gm.real_recompile()  # until then its `forward` would not have the function's signature
    return gm


def _with_free_sizes(program: Program) -> Inputs:
    inputs, free = program.arguments.inputs, program.free
    if free is None:
        return inputs
    leaves = list(inputs.leaves)
    for place, (leaf, value) in enumerate(zip(inputs.leaves, program.leaves, strict=True)):
        if any(flags := free.is_free(value)):
            shape = tuple(None if is_free else size for size, is_free in zip(value.shape, flags, strict=True))
            leaves[place] = Leaf(leaf.name, leaf.expected._replace(shape=shape))
    return dataclasses.replace(inputs, leaves=leaves, conditions=free.conditions())


@disable
def dispatch_trace(
    f: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    decompositions: Mapping[Any, Callable[..., Any]] | None = None,
) -> fx.GraphModule:
    """`f(*args, **kwargs)` as a graph of functional ATen operations over flat inputs and outputs.

    `in_spec` is the structure of `args`, or of `(args, kwargs)` if there are keywords; `out_spec` is that
    of the result. An input that `f` mutates gets one final `copy_`. Parameters are attributes.
    `dynamic_shapes` is as for `torch.export`, and `decompositions` is a table of PyTorch's.

        gm = torchtrace.dispatch_trace(model, (batch,))
        result = pytree.tree_unflatten(gm(*pytree.tree_leaves((batch,))), gm.out_spec)
    """
    if decompositions is not None and not isinstance(decompositions, Mapping):
        raise TypeError(
            f"decompositions must be a dict from operators to functions, not {decompositions!r:.80}"
        )
    program = capture(f, args, kwargs, "dispatch_trace", dynamic_shapes)
    if program.free is None and not decompositions:
        lowered = lower(program.gm, program.inputs, _inputs_of(program, []), joint=False)
    else:
        from torchtrace._export.retrace import retrace  # which imports sympy

        lowered = retrace(
            program.gm, program.inputs, _inputs_of(program, []), program.free_sizes(), decompositions
        )
    return _aten_module(program, [], lowered, (args, kwargs))


@disable
def joint_graph(
    f: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any] | None = None
) -> fx.GraphModule:
    """The forward and backward passes of `f(*args, **kwargs)` as one graph of ATen operations.

    It takes the parameters, the buffers, the flat arguments, and a tangent for each output that requires
    grad. It returns the flat outputs, then a gradient or None for each parameter, buffer and argument.
    A gradient's node has the name of what it belongs to in `meta["gradient_of"]`.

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
        lowered = lower(program.gm, program.inputs, _inputs_of(program, state), joint=True)
        return _aten_module(program, state, lowered, (args, kwargs))


State = list[tuple[str, torch.Tensor]]  # the tensors that come before the arguments, by name


def _inputs_of(program: Program, state: State) -> list[Input]:
    inputs = [Input(value, identifier(name), False, _parameter_name(program, value)) for name, value in state]
    for leaf, value in zip(program.arguments.inputs.leaves, program.leaves, strict=True):
        inputs.append(Input(value, identifier(leaf.name), name=leaf.name))
    taken = {id(each.value) for each in inputs}
    paths = attribute_paths(program)
    for key, value in {id(value): value for value in program.inputs if id(value) not in taken}.items():
        inputs.append(Input(value, paths[key], True, _parameter_name(program, value)))
    return inputs


def _aten_module(program: Program, state: State, lowered: Lowered, call: Any) -> fx.GraphModule:
    arguments = _with_free_sizes(program)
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
    lowered.graph.set_codegen(FlatCall(Inputs(leaves, identities, updated, arguments.conditions)))
    gm = ExportedModule(lowered.attributes, lowered.graph).train(program.is_training)
    keep(gm, in_spec=program.in_spec, out_spec=program.out_spec)
    return gm


def _parameter_name(program: Program, value: Any) -> str | None:
    is_learned = id(value) in program.state and (isinstance(value, nn.Parameter) or value.requires_grad)
    return program.state[id(value)][0] if is_learned else None


def identifier(text: str) -> str:
    name = re.sub(r"\W+", "_", text, flags=re.ASCII).strip("_") or "input"
    return "self_" if name == "self" else name  # FX renames what else it can't use


def attribute_paths(program: Program) -> dict[int, str]:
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

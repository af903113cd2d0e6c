"""Traces one call as one graph, and finds out where its inputs come from and where its outputs go."""

import dataclasses
import enum
import inspect
import types
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import fx, nn
from torch.utils import _pytree as pytree

from torchtrace import _C
from torchtrace._backends import registry
from torchtrace._base.control import require_callable, require_keywords
from torchtrace._base.errors import TorchTraceError
from torchtrace._capture.build import Build, harmless_inputs
from torchtrace._capture.methods import call_anything
from torchtrace._capture.optimize import unwrap
from torchtrace._capture.pipeline import Options, name_of
from torchtrace._export.calling import Arguments, is_plain_constant, leaves_with_names, with_extras
from torchtrace._fx.origins import plain_path
from torchtrace._fx.outputs import output_node, outputs_of

Named = list[tuple[str, Any]]  # objects from outside the function, each with the path that led to it


class Trace:
    """Filled in by csrc/frame/whole.cpp. If the function raises, it has only `written`."""

    written: Named  # the tensors that the graph writes to
    inputs: Named
    modules: Named
    compared: Named  # the tensors whose identity the function looked at
    changed: Named  # the Python objects that it changes
    calls: list[Callable[..., Any]]  # those that it makes for their effect, such as print
    rebuild: Callable[[tuple[Any, ...]], Any]  # makes the result from `operands` and `outputs`
    operands: list[Any]
    outputs: list[Any]  # empty: whatever is put here is taken for the graph's outputs
    stub: _C.Stub | None = None


@dataclasses.dataclass
class Program:
    """A graph whose outputs are the leaves of the function's result, and what its inputs are."""

    gm: fx.GraphModule
    inputs: list[Any]  # an example for each placeholder
    arguments: Arguments
    leaves: list[Any]  # of the arguments; the tensors are copies, and are among `inputs` if they are used
    in_spec: pytree.TreeSpec
    out_spec: pytree.TreeSpec
    state: dict[int, tuple[str, torch.Tensor]]  # by id: the modules' parameters, their buffers, other tensors
    module_state: set[int]  # the ids of the first two
    stub: _C.Stub


def capture(
    f: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any] | None, taker: str
) -> Program:
    require_callable(f, taker)
    require_keywords(kwargs, taker)
    if not isinstance(args, (tuple, list)):
        raise TypeError(f"args must be a tuple of the arguments, as in (x,), not a {type(args).__name__}")
    f, optimized = unwrap(f)
    options = None if optimized is None else optimized._options
    call = tuple(args), dict(kwargs or {})
    originals, spec = pytree.tree_flatten(call)
    owner = _Owner()
    reads_data = taker == "export"  # An ATen graph is recorded from one run, and would keep its numbers.

    # Each tensor argument gets a copy of its own, so that a graph traced on f(x, x) also serves f(x, y).
    leaves = [_stand_in(leaf) for leaf in originals]
    trace = _trace(f, leaves, spec, owner, options, reads_data)
    compared = {id(tensor) for _, tensor in trace.compared}
    shared = {id(old): new for old, new in zip(originals, leaves, strict=True) if id(new) in compared}
    if any(shared.get(id(old), new) is not new for old, new in zip(originals, leaves, strict=True)):
        leaves = [shared.get(id(old), new) for old, new in zip(originals, leaves, strict=True)]
        trace = _trace(f, leaves, spec, owner, options, reads_data)
        compared = {id(tensor) for _, tensor in trace.compared} | set(map(id, shared.values()))

    assert trace.stub is not None and trace.stub.graph is not None
    gm, inputs = trace.stub.graph, [value for _, value in trace.inputs]
    _refuse_tensor_attributes(trace, leaves)
    trace.outputs += [torch.empty(0) for _ in outputs_of(gm.graph)]
    result = trace.rebuild(tuple(trace.operands))
    if options is not None:
        written = {id(tensor) for _, tensor in trace.written}
        gm.meta["written_inputs"] = tuple(at for at, value in enumerate(inputs) if id(value) in written)
        gm = _edited(gm, inputs, options)
    out_spec = _return_leaves(gm, inputs, result, trace)
    _warn_of_effects(f, trace)

    state = _module_state(f, trace)
    module_state = set(state)
    names = {id(value): plain_path(name) for name, value in trace.inputs}
    argument_ids = set(map(id, leaves))
    for tensor in inputs:
        if id(tensor) not in argument_ids:
            state.setdefault(id(tensor), (names.get(id(tensor), "constant"), tensor))
    traced_args, traced_kwargs = pytree.tree_unflatten(leaves, spec)
    arguments = Arguments.of(f, traced_args, traced_kwargs, compared)
    in_spec = pytree.tree_structure(call if call[1] else call[0])
    return Program(gm, inputs, arguments, leaves, in_spec, out_spec, state, module_state, trace.stub)


class _Owner:
    """While it lives, `torchtrace.stub(gm)` works in the backend of the function being exported."""


def _stand_in(leaf: Any) -> Any:
    if not isinstance(leaf, torch.Tensor):
        return leaf
    copy = _C.copy_of(leaf)
    if type(copy) is not type(leaf):
        copy = torch.Tensor._make_subclass(type(leaf), copy, leaf.requires_grad)
    vars(copy).update(vars(leaf))
    if leaf.is_leaf and leaf.grad is not None:
        copy.grad = leaf.grad
    return copy


def _trace(
    f: Callable[..., Any],
    leaves: list[Any],
    spec: pytree.TreeSpec,
    owner: _Owner,
    options: Options | None,
    reads_data: bool,
) -> Trace:
    args, kwargs = pytree.tree_unflatten(leaves, spec)
    scratch: list[object] = []  # the containers just made, which the function is free to change
    leaf_ids = set(map(id, leaves))

    def collect(part: object) -> bool:
        if id(part) not in leaf_ids:
            scratch.extend([part, getattr(part, "__dict__", part)])
        return False

    pytree.tree_leaves((args, kwargs), is_leaf=collect)
    trace = _C.trace_whole(_root_call(f, args, kwargs), scratch, owner, options, reads_data)
    if trace.stub is None:
        _raise_own_error(lambda: f(*args, **kwargs), trace)
    own = set(map(id, scratch))
    trace.changed = [(name, None if id(value) in own else value) for name, value in trace.changed]
    return trace


def _root_call(f: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """A Python function to start in, then a value for each of its parameters, in the order of its locals."""
    function, given = f, args
    if isinstance(f, types.MethodType):
        function, given = f.__func__, (f.__self__, *args)
    elif isinstance(f, nn.Module):
        function, given = type(f).__call__, (f, *args)
    is_plain = isinstance(function, types.FunctionType) and "__signature__" not in vars(function)
    if not is_plain or inspect.isgeneratorfunction(function) or inspect.iscoroutinefunction(function):
        return [call_anything, f, args, kwargs]
    bound = inspect.signature(function, follow_wrapped=False).bind(*given, **kwargs)
    bound.apply_defaults()
    names = function.__code__.co_varnames[: len(bound.arguments)]
    return [function, *(bound.arguments[name] for name in names)]


def _raise_own_error(call: Callable[[], object], trace: Trace) -> NoReturn:
    """Only running the function gives its exception a true traceback."""
    saved = [(tensor, _C.copy_of(tensor)) for _, tensor in trace.written]
    try:
        _C.call_isolated(call)
    finally:
        for tensor, copy in saved:
            tensor.data.copy_(copy.data)
    raise TorchTraceError("the function raises an exception when it is traced, but not when it is called")


def _refuse_tensor_attributes(trace: Trace, leaves: list[Any]) -> None:
    """A tensor such as `x.grad` is not an argument, and would stay that of the example."""
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    attached = [(vars(tensor), tensor.grad if tensor.is_leaf else None) for tensor in tensors]
    ids = set(map(id, pytree.tree_leaves(attached)))
    for name, value in trace.inputs:
        if id(value) in ids:
            raise TorchTraceError(
                f"{plain_path(name)} hangs on an argument; pass it as an argument of its own"
            )


def _edited(gm: fx.GraphModule, inputs: list[Any], options: Options) -> fx.GraphModule:
    build = Build(dataclasses.replace(options, nopython=True), gm, has_stub=False)
    build.apply_passes()
    if options.backend not in registry.BUILT_IN.values():  # which edit nothing, and may take long
        _C.call_isolated(lambda: build.apply_backend(harmless_inputs(gm, inputs)))
    return build.gm


def _return_leaves(gm: fx.GraphModule, inputs: list[Any], result: Any, trace: Trace) -> pytree.TreeSpec:
    """Makes the graph return the leaves of `result`, in which `trace.outputs` stand for its own."""
    graph = gm.graph
    outputs = outputs_of(graph)
    result = with_extras(result, outputs[len(trace.outputs) :])
    nodes = dict(zip(map(id, inputs), graph.find_nodes(op="placeholder"), strict=True))
    nodes |= dict(zip(map(id, trace.outputs), outputs, strict=False))
    stale = {id(value) for _, value in trace.changed if value is not None}

    returned = []
    named, spec = leaves_with_names(result, "result", is_leaf=lambda part: id(part) in stale)
    for name, leaf in named:
        if isinstance(leaf, torch.Tensor) and id(leaf) not in nodes:  # one that no operation touched
            first_operation = next(node for node in graph.nodes if node.op != "placeholder")
            with graph.inserting_before(first_operation):
                nodes[id(leaf)] = graph.placeholder(f"returned_{len(inputs)}")
            inputs.append(leaf)
        elif id(leaf) in stale:
            raise TorchTraceError(f"{name} is a {type(leaf).__name__} from outside that the function changes")
        elif not isinstance(leaf, (torch.Tensor, fx.Node)) and not is_plain_constant(leaf):
            raise TorchTraceError(
                f"{name} is a {type(leaf).__name__}; a graph returns only tensors and plain constants. "
                "Return its tensors instead, or register its class with torch.utils._pytree."
            )
        returned.append(nodes.get(id(leaf), leaf))
    for place, leaf in enumerate(returned):
        if isinstance(leaf, (enum.Enum, torch.Size, bytes, complex)):  # FX would not write these as they are
            setattr(gm, f"_result{place}", leaf)
            with graph.inserting_before(output_node(graph)):
                returned[place] = graph.create_node("get_attr", f"_result{place}")
    output_node(graph).args = (tuple(returned),)
    return spec


def _warn_of_effects(f: Callable[..., Any], trace: Trace) -> None:
    effects = [f"changes {plain_path(name).removesuffix('.__dict__')}" for name, _ in trace.changed]
    effects += [f"calls {name_of(function)}" for function in trace.calls]
    if effects:
        listed = ", ".join(dict.fromkeys(effects))
        warnings.warn(f"{name_of(f)} {listed}; the exported graph does not", stacklevel=5)


def _module_state(f: Callable[..., Any], trace: Trace) -> dict[int, tuple[str, torch.Tensor]]:
    """The parameters, and then the buffers, of the module that is called, or of those that `f` reaches."""
    root = getattr(f, "__self__", f)
    reached = [("", root)] if isinstance(root, nn.Module) else []
    reached += [(plain_path(name), module) for name, module in trace.modules]
    roots, covered = [], set[int]()
    for prefix, module in reached:
        if id(module) not in covered:
            roots.append((prefix, module))
            covered.update(map(id, module.modules()))
    named: Named = [each for prefix, module in roots for each in module.named_parameters(prefix)]
    named += [each for prefix, module in roots for each in module.named_buffers(prefix)]
    state: dict[int, tuple[str, torch.Tensor]] = {}
    for name, tensor in named:
        state.setdefault(id(tensor), (name, tensor))
    return state

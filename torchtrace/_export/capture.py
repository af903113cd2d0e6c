"""Traces one call as one graph, and finds out where its inputs come from and where its outputs go."""

import dataclasses
import enum
import functools
import gc
import inspect
import operator
import types
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import fx, nn
from torch.utils import _pytree as pytree

from torchtrace import _C
from torchtrace._backends import registry
from torchtrace._base.control import require_callable, require_keywords
from torchtrace._base.errors import TorchTraceError
from torchtrace._capture.build import Build, harmless_inputs
from torchtrace._capture.methods import call_anything, call_on_leaves
from torchtrace._capture.module import unwrap
from torchtrace._capture.options import Options, name_of
from torchtrace._export.calling import Arguments, Inputs, is_plain_constant, leaves_with_names, with_extras
from torchtrace._export.formulas import Computations, placeholder_for
from torchtrace._fx.origins import line_of, plain_path
from torchtrace._fx.outputs import output_node, outputs_of

if TYPE_CHECKING:
    from torchtrace._export.free_sizes import FreeSizes

Named = list[tuple[str, Any]]  # objects from outside the function, each with the path that led to it


class Trace:
    """Filled in by csrc/frame/whole.cpp. If the function raises, it has only `written`."""

    written: Named  # the tensors that the graph writes to
    inputs: Named
    size_guards: list[tuple[Any, Any, str]]
    modules: Named
    compared: Named  # the tensors whose identity the function looked at
    changed: Named  # the Python objects that it changes
    calls: list[Callable[..., Any]]  # those that it makes for their effect, such as print
    rebuild: Callable[[tuple[Any, ...]], Any]  # makes the result from `operands` and `outputs`
    operands: list[Any]
    formulas: list[Any]  # for each of those, if there are free sizes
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
    persistent: set[int]  # those of the buffers that are in a state_dict
    stub: _C.Stub
    is_training: bool
    computes_floats: bool  # from free sizes
    free: "FreeSizes | None"

    def free_sizes(self) -> "FreeSizes":
        """Even if there are none."""
        from torchtrace._export.free_sizes import FreeSizes  # which imports sympy

        return self.free or FreeSizes([], [], [])


def capture(
    f: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    taker: str,
    dynamic_shapes: Any = None,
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
    # A functional graph is recorded from one run, and would keep its numbers.
    reads_data = taker in ("export", "export_program")
    wishes: list[dict[int, Any]] = [{} for _ in originals]
    if dynamic_shapes is not None:
        from torchtrace._export.dynamic_shapes import wishes_for  # which imports torch.export

        wishes = wishes_for(dynamic_shapes, f, *call)

    # Each tensor argument gets a copy of its own, so that a graph traced on f(x, x) also serves f(x, y).
    leaves = [_stand_in(leaf, free) for leaf, free in zip(originals, wishes, strict=True)]
    trace_on = functools.partial(_trace, f, call, spec, owner, options, reads_data, any(wishes))
    trace = trace_on(leaves)
    compared = {id(tensor) for _, tensor in trace.compared}
    shared = {id(old): new for old, new in zip(originals, leaves, strict=True) if id(new) in compared}
    if any(shared.get(id(old), new) is not new for old, new in zip(originals, leaves, strict=True)):
        leaves = [shared.get(id(old), new) for old, new in zip(originals, leaves, strict=True)]
        trace = trace_on(leaves)
        compared = {id(tensor) for _, tensor in trace.compared} | set(map(id, shared.values()))

    assert trace.stub is not None and trace.stub.graph is not None
    gm, inputs = trace.stub.graph, [value for _, value in trace.inputs]
    _refuse_tensor_attributes(trace, leaves)
    trace.outputs += [torch.empty(0) for _ in outputs_of(gm.graph)]
    computed = {place: each for place, each in enumerate(trace.formulas) if len(each) > 1}
    markers = {place: torch.empty(0) for place in computed}
    try:
        result = trace.rebuild(tuple(markers.get(place, each) for place, each in enumerate(trace.operands)))
    except TypeError as error:
        raise TorchTraceError(
            "the result has a torch.Size with a free size; return a tuple instead"
        ) from error
    if options is not None:
        written = {id(tensor) for _, tensor in trace.written}
        gm.meta["written_inputs"] = tuple(at for at, value in enumerate(inputs) if id(value) in written)
        gm = _edited(gm, inputs, options)
    computations, count = Computations(gm.graph, inputs), len(inputs)
    computations.replace_inputs({place: each for place, each in computed.items() if place < count})
    numbers = {id(markers[place]): computations.node_for(each) for place, each in computed.items()}
    out_spec = _return_leaves(gm, inputs, result, trace, numbers)

    state, persistent = _module_state(f, trace)
    module_state = set(state)
    names = {id(value): plain_path(name) for name, value in trace.inputs}
    argument_ids = set(map(id, leaves))
    for tensor in inputs:
        if id(tensor) not in argument_ids:
            state.setdefault(id(tensor), (names.get(id(tensor), "constant"), tensor))
    traced_args, traced_kwargs = pytree.tree_unflatten(leaves, spec)
    arguments = Arguments.of(f, traced_args, traced_kwargs, compared)
    in_spec = pytree.tree_structure(call if call[1] else call[0])
    if taker == "export_program":
        _refuse_objects(arguments, leaves, gm, trace)
    _warn_of_effects(f, trace)
    free = _free_sizes(arguments.inputs, leaves, wishes, trace) if any(wishes) else None
    is_training = getattr(getattr(f, "__self__", f), "training", True) is not False
    return Program(
        gm,
        inputs,
        arguments,
        leaves,
        in_spec,
        out_spec,
        state,
        module_state,
        persistent,
        trace.stub,
        is_training,
        any(place < count for place in computed),
        free,
    )


def _free_sizes(inputs: Inputs, leaves: list[Any], wishes: list[dict[int, Any]], trace: Trace) -> "FreeSizes":
    from torchtrace._export.free_sizes import FreeSizes  # which imports sympy

    free = FreeSizes(leaves, [leaf.name for leaf in inputs.leaves], wishes)
    free.accept(trace.size_guards)
    return free


def _refuse_objects(arguments: Arguments, leaves: list[Any], gm: fx.GraphModule, trace: Trace) -> None:
    """An ExportedProgram takes only tensors and plain constants."""
    for leaf, value in zip(arguments.inputs.leaves, leaves, strict=True):
        if isinstance(value, torch.Tensor) or is_plain_constant(value):
            continue
        within = _objects_in(value)
        nodes = zip(gm.graph.find_nodes(op="placeholder"), trace.inputs, strict=False)
        users = (user for node, (_, tensor) in nodes if id(tensor) in within for user in node.users)
        filename, line = next(
            map(line_of, users), (trace.stub and trace.stub.filename, trace.stub and trace.stub.lineno)
        )
        raise TorchTraceError(
            f"{leaf.name} is a {type(value).__name__}, which {filename}:{line} uses and which can't be an "
            "input. Pass its tensors instead, or register its class with torch.utils._pytree."
        )


def _objects_in(root: object, stops: Collection[int] = ()) -> dict[int, object]:
    """By id: the containers and plain objects that it leads to, and the tensors in them."""
    found, pending = {}, [root]
    while pending:
        part = pending.pop()
        if (
            id(part) in found
            or id(part) in stops
            or is_plain_constant(part)
            or callable(part)
            or inspect.ismodule(part)
        ):
            continue
        found[id(part)] = part
        if not isinstance(part, torch.Tensor):
            pending += [getattr(part, "__dict__", None), *gc.get_referents(part)]
    return found


class _Owner:
    """While it lives, `torchtrace.stub(gm)` works in the backend of the function being exported."""


def _stand_in(leaf: Any, free: Collection[int]) -> Any:
    if not isinstance(leaf, torch.Tensor):
        return leaf
    copy = _C.copy_of(leaf)
    if type(copy) is not type(leaf):
        copy = torch.Tensor._make_subclass(type(leaf), copy, leaf.requires_grad)
    vars(copy).update(vars(leaf), _dynamo_dynamic_indices=set(free), _dynamic_ranges=None)
    if leaf.is_leaf and leaf.grad is not None:
        copy.grad = leaf.grad
    return copy


def _trace(
    f: Callable[..., Any],
    call: object,
    spec: pytree.TreeSpec,
    owner: _Owner,
    options: Options | None,
    reads_data: bool,
    has_free_sizes: bool,
    leaves: list[Any],
) -> Trace:
    args, kwargs = pytree.tree_unflatten(leaves, spec)
    # The objects that were just made, which the function is free to change.
    scratch = list(_objects_in((args, kwargs), stops={*_objects_in(call), *map(id, leaves)}).values())
    # A class may compute with the leaves that it is built from, or copy them.
    keeps_leaves = all(map(operator.is_, pytree.tree_leaves((args, kwargs)), leaves))
    root = _root_call(f, args, kwargs) if keeps_leaves else [call_on_leaves, f, leaves, spec]
    trace = _C.trace_whole(root, scratch, owner, options, reads_data, has_free_sizes)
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


def _return_leaves(
    gm: fx.GraphModule, inputs: list[Any], result: Any, trace: Trace, numbers: dict[int, fx.Node]
) -> pytree.TreeSpec:
    """Makes the graph return the leaves of `result`, in which `trace.outputs` stand for its own.

    So do the tensors whose ids are in `numbers`.
    """
    graph = gm.graph
    outputs = outputs_of(graph)
    result = with_extras(result, outputs[len(trace.outputs) :])
    nodes = dict(zip(map(id, inputs), graph.find_nodes(op="placeholder"), strict=True))
    nodes |= dict(zip(map(id, trace.outputs), outputs, strict=False)) | numbers
    stale = {id(value) for _, value in trace.changed if value is not None}

    returned = []
    named, spec = leaves_with_names(result, "result", is_leaf=lambda part: id(part) in stale)
    for name, leaf in named:
        if isinstance(leaf, torch.Tensor) and id(leaf) not in nodes:
            nodes[id(leaf)] = placeholder_for(leaf, graph, inputs)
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


def _module_state(
    f: Callable[..., Any], trace: Trace
) -> tuple[dict[int, tuple[str, torch.Tensor]], set[int]]:
    """The parameters, and then the buffers, of the module that is called, or of those that `f` reaches.

    With them, the ids of the buffers that are persistent.
    """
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
    persistent = {
        id(buffer)
        for _, root in roots
        for module in root.modules()
        for name, buffer in module._buffers.items()
        if name not in module._non_persistent_buffers_set
    }
    return state, persistent

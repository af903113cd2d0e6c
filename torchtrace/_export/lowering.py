"""From a torch-level graph to a functional ATen one, by running it under PyTorch's functionalization."""

import contextlib
import dataclasses
import enum
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx

from torchtrace import _C
from torchtrace._capture import record
from torchtrace._export.recorder import AtenRecorder
from torchtrace._fx.subgraphs import with_direct_calls

aten = torch.ops.aten


@dataclasses.dataclass
class Input:
    """A value that the ATen graph starts from."""

    value: Any
    target: str
    is_attribute: bool = False
    parameter: str | None = None


@dataclasses.dataclass
class Lowered:
    graph: fx.Graph
    attributes: dict[str, Any]
    updated: list[int]  # the inputs that get a final copy_
    tangents: dict[str, torch.Tensor]  # an example of each, by name


def lower(gm: fx.GraphModule, operands: Sequence[Any], inputs: Sequence[Input], *, joint: bool) -> Lowered:
    """`operands` go with `gm`'s placeholders. Those that are tensors must be among the values of `inputs`."""
    token = record.open_logs.set(())  # this run is not the program's
    try:
        return _C.call_isolated(lambda: _Lowering(with_direct_calls(gm), inputs, joint).run(operands))
    finally:
        record.open_logs.reset(token)


class _Lowering(fx.Interpreter):
    def __init__(self, gm: fx.GraphModule, inputs: Sequence[Input], joint: bool) -> None:
        super().__init__(gm)
        self.extra_traceback = False
        self.inputs = inputs
        self.is_joint = joint
        self.recorder = AtenRecorder()
        self.recorder.drops_detach = joint  # the graph is not to be differentiated again
        self.starts_with_grad = torch.is_grad_enabled()
        self.tangents: dict[str, torch.Tensor] = {}

    def run(self, operands: Sequence[Any]) -> Lowered:  # type: ignore[override]
        recorder = self.recorder
        starts = [self._start(each) for each in self.inputs]
        # Where one tensor is given twice, the graph reads it from the later place.
        primals = [
            _functional(alias, each.value) for (_, alias), each in zip(starts, self.inputs, strict=True)
        ]
        by_id = {id(each.value): primal for each, primal in zip(self.inputs, primals, strict=True)}
        with _functionalizing(), recorder:
            distinct = {id(each): each for each in operands if isinstance(each, torch.Tensor)}
            wrapped = {key: _with_history(by_id[key], each) for key, each in distinct.items()}
            given = [wrapped.get(id(each), each) for each in operands]
            outputs = list(super().run(*given))
            returned = [self._node_of(output) for output in outputs]
            finals = [self._node_of(value) for value in given]
            if self.is_joint:
                returned += self._backward(outputs, primals)

        recorder.phase = "forward"
        final_by_id = dict(zip(map(id, operands), finals, strict=True))
        updated = []
        for place, ((start, alias), each) in enumerate(zip(starts, self.inputs, strict=True)):
            final = final_by_id.get(id(each.value), start)
            is_read = isinstance(alias, torch.Tensor) and by_id[id(each.value)] is primals[place]
            if is_read and final is not start:
                updated.append(place)
                written = self._write_back(start, final, each.value)
                returned[: len(outputs)] = [
                    self._rebased(node, final, written) for node in returned[: len(outputs)]
                ]
        graph = recorder.graph
        attributes = {each.target: each.value for each in self.inputs if each.is_attribute}
        for place, value in enumerate(returned):
            if isinstance(value, enum.Enum):  # older versions of FX can't write one in source code
                attributes[f"_result{place}"] = value
                returned[place] = graph.create_node("get_attr", f"_result{place}")
        graph.output(tuple(returned))
        _eliminate_dead_code(graph)
        return Lowered(graph, attributes | recorder.constants, updated, self.tangents)

    def _start(self, each: Input) -> tuple[fx.Node, Any]:
        alias = each.value.detach() if isinstance(each.value, torch.Tensor) else each.value
        node = self.recorder.add(
            "get_attr" if each.is_attribute else "placeholder", each.target, (), {}, alias
        )
        if node.op == "placeholder":
            node.target = node.name  # which is unique, and an identifier
        if each.parameter is not None:
            node.meta["parameter"] = each.parameter
        return node, alias

    def run_node(self, n: fx.Node) -> Any:
        if not n.op.startswith("call"):
            return super().run_node(n)
        recorder = self.recorder
        if "stack_trace" in n.meta:  # a node that a pass added goes with the one before
            recorder.origin = n.meta
        first = torch.autograd._get_sequence_nr()
        result = super().run_node(n)
        for number in range(first, torch.autograd._get_sequence_nr()):
            recorder.origins_by_autograd_node[number] = recorder.origin
        if self.starts_with_grad and not torch.is_grad_enabled() and not self.is_joint:
            return self._without_history(result, [self.env[used] for used in n.all_input_nodes])
        return result

    def call_function(self, target: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return super().call_function(_one_hot if target is torch._C._nn.one_hot else target, args, kwargs)

    @staticmethod
    def _without_history(result: Any, operands: list[Any]) -> Any:
        """An ATen graph has no no_grad regions, so gradients are stopped where one is entered."""
        if not any(isinstance(operand, torch.Tensor) and operand.requires_grad for operand in operands):
            return result

        def detached(value: Any) -> Any:
            is_new = isinstance(value, torch.Tensor) and all(value is not operand for operand in operands)
            return value.detach() if is_new else value

        return fx.node.map_aggregate(result, detached)

    def _node_of(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        if torch._is_functional_tensor(value):
            torch._sync(value)  # applies the writes that were made through other views
            value = torch._from_functional_tensor(value)
        with _outside_recording():
            return self.recorder.node_of(value)

    def _backward(self, outputs: list[Any], primals: list[Any]) -> list[Any]:
        """A gradient, or None, for each input."""
        recorder = self.recorder
        recorder.phase = "backward"
        roots = {f"tangent_{place}": out for place, out in enumerate(outputs) if _requires_grad(out)}
        wanted = [primal for primal in primals if _requires_grad(primal)]
        if not roots or not wanted:
            return [None] * len(primals)
        tangents = [self._tangent(name, root) for name, root in roots.items()]
        # The recorder belongs to this thread, and backward is not meant to run under autocast.
        with torch.autograd.set_multithreading_enabled(False), torch._C._DisableAutocast():
            gradients = torch.autograd.grad(list(roots.values()), wanted, tangents, allow_unused=True)
        by_id = dict(zip(map(id, wanted), gradients, strict=True))
        return [self._node_of(by_id.get(id(primal))) for primal in primals]

    def _tangent(self, name: str, output: torch.Tensor) -> torch.Tensor:
        graph = self.recorder.graph
        with _outside_recording():
            example = torch.zeros(output.shape, dtype=output.dtype, device=output.device)
            self.tangents[name] = example.detach()
        with graph.inserting_after(max(graph.find_nodes(op="placeholder"))):
            origin, self.recorder.origin = self.recorder.origin, {}
            self.recorder.add("placeholder", name, (), {}, example)
            self.recorder.origin = origin
        tangent = torch._to_functional_tensor(example)
        # The formulas choose between views and copies by strides, and the caller's tangent may have any.
        return tangent.clone(memory_format=torch.contiguous_format) if example.dim() > 1 else tangent

    def _write_back(self, start: fx.Node, final: fx.Node, example: torch.Tensor) -> fx.Node:
        recorder = self.recorder
        recorder.origin = final.meta
        if example.requires_grad and example.is_leaf:  # which the function can only have done under no_grad
            start, final = (
                recorder.add("call_function", aten.detach.default, (node,), {}, example.detach(), "detach")
                for node in (start, final)
            )
        return recorder.add(
            "call_function", aten.copy_.default, (start, final), {}, example.detach(), "copy_"
        )

    def _rebased(self, output: Any, final: fx.Node, written: fx.Node) -> Any:
        """An output that is a mutated input, or a view of one, must share the caller's memory."""
        if output is final:
            return written
        target = getattr(output, "target", None)
        if target is not operator.getitem and not getattr(target, "is_view", False):
            return output
        base = self._rebased(output.args[0], final, written)
        if base is output.args[0]:
            return output
        return self.recorder.graph.node_copy(output, lambda used: base if used is output.args[0] else used)


def _one_hot(tensor: torch.Tensor, num_classes: int) -> torch.Tensor:
    """PyTorch's own reads the indices into Python in order to check them."""
    is_in_range = ((tensor >= 0) & (tensor < num_classes)).all()
    aten._assert_async.msg(is_in_range, "Class values must be non-negative and smaller than num_classes.")
    return (tensor.unsqueeze(-1) == torch.arange(num_classes, device=tensor.device)).long()


def _requires_grad(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad


def _functional(alias: Any, original: Any) -> Any:
    if not isinstance(alias, torch.Tensor):
        return alias
    return torch._to_functional_tensor(alias).requires_grad_(original.requires_grad)


class _Computed(torch.autograd.Function):
    """Gives a tensor a history without an ATen operation."""

    @staticmethod
    def forward(ctx: Any, leaf: torch.Tensor) -> torch.Tensor:
        with _outside_recording():
            return torch._to_functional_tensor(torch._from_functional_tensor(leaf))

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> torch.Tensor:
        return gradients[0]


def _with_history(primal: Any, original: Any) -> Any:
    """A tensor with a history may be written to, which a leaf may not."""
    return _Computed.apply(primal) if _requires_grad(original) and not original.is_leaf else primal


@contextlib.contextmanager
def _functionalizing() -> Iterator[None]:
    torch._enable_functionalization(reapply_views=True)
    try:
        yield
    finally:
        torch._disable_functionalization()


@contextlib.contextmanager
def _outside_recording() -> Iterator[None]:
    keys = torch._C.DispatchKeySet(torch._C.DispatchKey.Functionalize)
    with torch._C._ExcludeDispatchKeyGuard(keys), torch._C._DisableTorchDispatch():
        yield


def _eliminate_dead_code(graph: fx.Graph) -> None:
    """Checks stay, and so do random operations, which move the generator on as they do in eager."""
    for node in reversed(graph.nodes):
        if node.users or node.op in ("placeholder", "output"):
            continue
        if isinstance(operation := node.target, torch._ops.OpOverload):
            has_effect = operation is aten.copy_.default or not operation._schema.returns
            if has_effect or torch.Tag.nondeterministic_seeded in operation.tags:
                continue
        graph.erase_node(node)

"""Writes down the ATen operations that reach the kernels, below autograd and functionalization."""

import operator
from typing import Any

import torch
from torch import fx
from torch.utils._python_dispatch import TorchDispatchMode

from torchtrace._base.errors import TorchTraceError
from torchtrace._export.aten_meta import AtenNotes

aten = torch.ops.aten

# In training these update their running statistics, though their schemas don't say so.
_BATCH_NORMS = (aten.native_batch_norm.default, aten.cudnn_batch_norm.default, aten.miopen_batch_norm.default)
# In inference mode these arrive whole, and would hide one of those.
_HIDDEN_BATCH_NORMS = (
    aten.batch_norm.default,
    aten._batch_norm_impl_index.default,
    aten.instance_norm.default,
)
_NODE = "_torchtrace_node"


class AtenRecorder(TorchDispatchMode):
    """Runs each operation for real, which is far quicker than on fake tensors, and adds a node for it."""

    def __init__(self) -> None:
        super().__init__()
        self.graph = fx.Graph()
        self.constants: dict[str, torch.Tensor] = {}
        self.origin: dict[str, Any] = {}  # the meta of the torch-level node being run
        self.origins_by_autograd_node: dict[int, dict[str, Any]] = {}
        self.phase = "forward"
        self.drops_detach = False
        self._notes = AtenNotes()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operation would import it

    def add(
        self, op: str, target: Any, args: Any, kwargs: Any, value: Any, name: str | None = None
    ) -> fx.Node:
        node = self.graph.create_node(op, target, args, kwargs, name)
        self._notes.describe(node, value, self.origin, phase=self.phase)
        if isinstance(value, torch.Tensor):
            self.bind(value, node)
        elif op == "call_function" and isinstance(value, (tuple, list)):
            for index, item in enumerate(value):
                if isinstance(item, (torch.Tensor, list)):
                    self.add(op, operator.getitem, (node, index), {}, item)
        return node

    @staticmethod
    def bind(tensor: torch.Tensor, node: fx.Node) -> None:
        """The tensor holds its node, so it is freed as early as in eager."""
        vars(tensor)[_NODE] = node

    def node_of(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            node = vars(value).get(_NODE)
            return node if node is not None else self._constant(value)
        return [self.node_of(item) for item in value] if type(value) in (tuple, list) else value

    def _constant(self, tensor: torch.Tensor) -> fx.Node:
        name = f"_tensor_constant{len(self.constants)}"
        self.constants[name] = tensor
        return self.add("get_attr", name, (), {}, tensor.detach())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.phase == "backward" and (step := torch._C._current_autograd_node()) is not None:
            self.origin = self.origins_by_autograd_node.get(step._sequence_nr(), self.origin)
        if func is aten.detach.default and self.drops_detach:
            alias = func(*args)
            self.bind(alias, self.node_of(args[0]))
            return alias
        if func is aten.lift_fresh.default:  # each call needs a tensor of its own
            func = aten.lift_fresh_copy.default
        if func in _HIDDEN_BATCH_NORMS:
            with self:
                return func._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        if func in _BATCH_NORMS and args[5] and args[3] is not None:
            return self._batch_norm(func, args)
        _refuse_unless_pure(func, args, kwargs, self.origin)
        return self.call(func, *args, **kwargs)

    def call(self, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        node_args = tuple(self.node_of(arg) for arg in args)
        node_kwargs = {key: self.node_of(arg) for key, arg in kwargs.items()}
        result = func(*args, **kwargs)
        self.add("call_function", func, node_args, node_kwargs, result, func._opname)
        return result

    def _batch_norm(self, func: Any, args: Any) -> Any:
        """Later operations read the new statistics. Their values play no part, so nothing is written."""
        for statistic in args[3:5]:
            if getattr(self.node_of(statistic).target, "is_view", False):
                raise _cannot_lower("batch norm updates running statistics that are a view", self.origin)
        *results, mean, variance = self.call(aten._native_batch_norm_legit_functional.default, *args)
        self.bind(args[3], self.node_of(mean))
        self.bind(args[4], self.node_of(variance))
        if func is aten.native_batch_norm.default:
            return tuple(results)
        return self.call(func, *args[:3], None, None, *args[5:])


def _refuse_unless_pure(func: Any, args: Any, kwargs: Any, origin: dict[str, Any]) -> None:
    if func._schema.is_mutable:
        raise _cannot_lower(
            f"{func} writes to its arguments, and PyTorch has no functional form of it", origin
        )
    tags = func.tags
    if torch.Tag.data_dependent_output in tags:
        raise _cannot_lower(f"{func} reads a tensor's data into Python", origin)
    if func is aten.index.Tensor:
        depends_on_data = any(index is not None and index.itemsize == 1 for index in args[1])  # a mask
    else:
        depends_on_data = torch.Tag.dynamic_output_shape in tags and kwargs.get("output_size") is None
    if depends_on_data:
        raise _cannot_lower(f"the shape of {func} depends on a tensor's data", origin)


def _cannot_lower(reason: str, origin: dict[str, Any]) -> TorchTraceError:
    return TorchTraceError(f"this can't be an ATen graph: {reason}\n{origin.get('stack_trace', '')}".rstrip())

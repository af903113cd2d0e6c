"""The fake tensors of `meta["example_value"]`. Importing this module imports sympy."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._python_dispatch import _disable_current_modes

from torchtrace._fx import TensorFacts, TensorReader


class Examples:
    """The example values of one graph, all in one fake mode.

    A tensor is made from the metadata that the tracer saw, so it is right under whatever modes were in
    force at its node, and costs nothing for the nodes before it. It aliases no other example.
    """

    def __init__(
        self,
        read_tensor: TensorReader,
        nodes: list[fx.Node],
        mode: FakeTensorMode | None = None,
        layouts: dict[int, Any] | None = None,
    ) -> None:
        self.read_tensor = read_tensor
        self.nodes = nodes
        self.mode = mode or FakeTensorMode(
            shape_env=ShapeEnv(), allow_non_fake_inputs=True, static_shapes=True
        )
        self.layouts = layouts or {}  # symbolic sizes and strides, by node id
        self.values: dict[int, Any] = {}

    def value(self, node_id: int) -> Any:
        if node_id not in self.values:
            facts = self.read_tensor(node_id)
            if facts and node_id in self.layouts:
                facts = self.layouts[node_id] + facts[2:]
            self.values[node_id] = self._tensor(facts) if facts else self._result(self.nodes[node_id])
        return self.values[node_id]

    @contextlib.contextmanager
    def _faking(self) -> Iterator[None]:
        """The reader may be in the midst of a trace of its own, which must not see this."""
        with _disable_current_modes(), torch._C.DisableTorchFunction(), self.mode:
            yield

    def _tensor(self, facts: TensorFacts) -> torch.Tensor:
        sizes, strides, dtype, device, requires_grad, is_leaf, is_inference, is_conj, is_neg = facts
        with self._faking(), torch.inference_mode(is_inference), torch.enable_grad():
            tensor = torch.empty_strided(sizes, strides, dtype=getattr(torch, dtype), device=device)
            tensor.requires_grad_(requires_grad)
            if not is_leaf:
                tensor = with_history(tensor)
            if is_conj:
                torch._C._set_conj(tensor, True)
            if is_neg:
                torch._C._set_neg(tensor, True)
            return tensor

    def _result(self, node: fx.Node) -> Any:
        """The value of a call that doesn't return one tensor. None if there is no telling."""
        items = {
            user.args[1]: user.meta["example_value"]
            for user in node.users
            if user.target is operator.getitem
            and isinstance(user.args[1], int)
            and "tensor_meta" in user.meta
        }
        result = None
        # A call without operands has nothing fake to act on, and might change something real.
        if node.all_input_nodes:
            with contextlib.suppress(Exception):  # A user's function, say, that needs real data.
                result = self._call(node)
        if result is None and items:
            return tuple(items.get(index) for index in range(max(items) + 1))
        if not items or not isinstance(result, tuple | list):
            return result
        # What the tracer saw is the better answer: the modes may have been different there.
        merged = [items.get(index, item) for index, item in enumerate(result)]
        return getattr(type(result), "_make", type(result))(merged)

    def _call(self, node: fx.Node) -> Any:
        args, kwargs = fx.map_arg((node.args, node.kwargs), _example_of)
        if isinstance(node.target, str) and node.target.endswith("_") and not node.target.endswith("__"):
            return args[0]  # an in-place method
        with self._faking():
            if isinstance(node.target, str):
                return getattr(args[0], node.target)(*args[1:], **kwargs)
            return node.target(*args, **kwargs)


def _example_of(node: fx.Node) -> Any:
    if node.op == "get_attr":
        return operator.attrgetter(str(node.target))(node.graph.owning_module)
    return node.meta["example_value"]


class _Computed(torch.autograd.Function):
    """Gives a tensor a history and keeps its strides, which `clone` would not for an expanded one."""

    @staticmethod
    def forward(ctx: Any, leaf: torch.Tensor) -> torch.Tensor:
        return leaf.new_empty_strided(leaf.shape, leaf.stride())

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> torch.Tensor:
        return gradients[0]


with_history: Callable[[torch.Tensor], torch.Tensor] = _Computed.apply

"""The inputs that AOTAutograd is shown, and how those of a call are turned into them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from torchtrace._fx.examples import with_history

_NUMBER_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}


def _is_subclass(value: Any) -> bool:
    cls = type(value)
    return (
        issubclass(cls, torch.Tensor)
        and cls not in (torch.Tensor, torch.nn.Parameter)
        and cls.__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    )


@torch.enable_grad()
def _as_plain(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_subclass(torch.Tensor)


class Inputs:
    """Edits a graph's placeholders, and holds a fake example of each.

    - Each tensor has a storage of its own, which it starts.
    - A Python number becomes a tensor that the graph reads, so that its value can't be compiled in.
    - A tensor subclass becomes a plain tensor: the tracer has already inlined its `__torch_function__`.
    - Each symbolic size becomes an input too: Inductor's cache checks its guards against those alone.
    """

    def __init__(self, graph: fx.Graph, reals: Sequence[Any], traced_in: FakeTensorMode | None) -> None:
        shape_env = traced_in.shape_env if traced_in else ShapeEnv()
        self.fake_mode = FakeTensorMode(shape_env=shape_env, allow_non_fake_inputs=True, static_shapes=True)
        self.fake_mode.allow_scalar_outputs = True
        self.examples: list[Any] = []
        self._graph = graph
        self._placeholders = list(graph.find_nodes(op="placeholder"))
        self._conversions: list[tuple[int, Callable[[Any], torch.Tensor]]] = []
        self._sizes: list[tuple[Callable[..., int], int, int]] = []
        for position, (node, real) in enumerate(zip(self._placeholders, reals, strict=True)):
            example = node.meta.get("example_value", real)
            if type(example) in _NUMBER_DTYPES:
                example = self._box_number(position, example)
            elif _is_subclass(real):
                self._conversions.append((position, _as_plain))
            self._describe(node, self._fake(example) if isinstance(example, torch.Tensor) else example)
        self._lift_sizes()

    def adapt(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        """Makes what was compiled for the edited graph take the original's inputs."""
        conversions, sizes = self._conversions, self._sizes
        if not conversions and not sizes:
            return compiled

        def run_on_adapted(*inputs: Any) -> Any:
            adapted = list(inputs)
            for position, convert in conversions:
                adapted[position] = convert(inputs[position])
            for read, position, dim in sizes:
                adapted.append(read(inputs[position], dim))
            return compiled(*adapted)

        return run_on_adapted

    def _describe(self, placeholder: fx.Node, example: Any) -> None:
        placeholder.meta["example_value"] = example
        self.examples.append(example)

    def _fake(self, like: torch.Tensor) -> torch.Tensor:
        is_plain = (
            type(like) in (FakeTensor, torch.Tensor, torch.nn.Parameter) and like.layout is torch.strided
        )
        if not is_plain:
            return self.fake_mode.from_tensor(like)
        sizes, strides = like.shape, like.stride()
        with self.fake_mode, torch.inference_mode(like.is_inference()), torch.enable_grad():
            fake = torch.empty_strided(sizes, strides, dtype=like.dtype, device=like.device)
            fake.requires_grad_(like.requires_grad)
            if not like.is_leaf:
                fake = with_history(fake)
        torch._C._set_conj(fake, like.is_conj())
        torch._C._set_neg(fake, like.is_neg())
        return fake

    def _box_number(self, position: int, number: float) -> torch.Tensor:
        placeholder = self._placeholders[position]
        with self._graph.inserting_after(self._placeholders[-1]):
            value = self._graph.call_method("item", (placeholder,))
        value.meta["example_value"] = number
        placeholder.replace_all_uses_with(value, lambda user: user is not value)
        box = functools.partial(torch.tensor, dtype=_NUMBER_DTYPES[type(number)], device="cpu")
        self._conversions.append((position, box))
        return box(number if type(number) is not int or abs(number) < 2**63 else 2)

    def _lift_sizes(self) -> None:
        known = {example.node.expr for example in self.examples if isinstance(example, torch.SymInt)}
        tensors = [(at, each) for at, each in enumerate(self.examples) if isinstance(each, torch.Tensor)]
        for read in (torch.Tensor.size, torch.Tensor.stride):
            for position, tensor in tensors:
                for dim, size in enumerate(read(tensor) if tensor.layout is torch.strided else ()):
                    if (
                        isinstance(size, torch.SymInt)
                        and size.node.expr.is_Symbol
                        and size.node.expr not in known
                    ):
                        known.add(size.node.expr)
                        self._add_placeholder(size)
                        self._sizes.append((read, position, dim))

    def _add_placeholder(self, size: torch.SymInt) -> None:
        with self._graph.inserting_after(self._placeholders[-1]):
            placeholder = self._graph.placeholder(f"lifted_size_{len(self._sizes)}")
        self._placeholders.append(placeholder)
        self._describe(placeholder, size)

"""`export_program`. As in `torch.export`, its operators are those that the program called.

They come from csrc/runtime/as_called.h.
"""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx, nn
from torch._export.verifier import TrainingIRVerifier
from torch._subclasses.fake_tensor import FakeTensor
from torch.export import ExportedProgram, ModuleCallEntry, ModuleCallSignature
from torch.export import graph_signature as specs
from torch.utils import _pytree as pytree

from torchtrace import _C
from torchtrace._capture.disable import disable
from torchtrace._export.aten_graph import Builder, origins_of
from torchtrace._export.aten_meta import AtenNotes, Layout
from torchtrace._export.capture import Program, capture
from torchtrace._export.free_sizes import Condition, FreeSizes
from torchtrace._export.graphs import attribute_paths, identifier, torch_level_module
from torchtrace._fx.origins import plain_path
from torchtrace._fx.sizes import FUNCTIONS

aten = torch.ops.aten

_ARITHMETIC: dict[str, Any] = {
    **{name: getattr(operator, name) for name in ("add", "mul", "floordiv", "mod")},
    "min": torch.sym_min,
    "max": torch.sym_max,
}


@disable
def export_program(
    f: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
) -> ExportedProgram:
    """`f(*args, **kwargs)` as an ExportedProgram, for `torch.export.save`, ONNX and ExecuTorch.

    rows = torch.export.Dim("rows")
    program = torchtrace.export_program(model, (x,), dynamic_shapes=({0: rows},))
    torch.onnx.export(program, f="model.onnx")
    """
    program = capture(f, args, kwargs, "export_program", dynamic_shapes)
    free = program.free_sizes()
    flags = [free.is_free(each) for each in program.inputs]
    listing = None if program.computes_floats else _C.list_as_called(program.gm, program.inputs, flags)
    if listing is None:  # PyTorch has ways to write down autocast, subgraphs and reads of data
        return torch.export.export(
            torch_level_module(program), tuple(args), dict(kwargs or {}), dynamic_shapes=dynamic_shapes
        )
    return _Assembly(program, free, *listing).finish(tuple(args), dict(kwargs or {}))


class _Notes(AtenNotes):
    """Equal layouts share a fake tensor, since one with symbols is slow to make."""

    def __init__(self, free: FreeSizes, evaluate: Callable[[Any], Any]) -> None:
        super().__init__()
        self._free, self._evaluate = free, evaluate
        self._fakes: dict[Any, FakeTensor] = {}

    def describe(self, node: fx.Node, layout: Any, origin: dict[str, Any], **entries: Any) -> None:
        super().describe(node, layout, origin)
        node.meta.lazy_keys = ("stack_trace", "nn_module_stack", "val") if origin else ("val",)  # type: ignore[attr-defined]

    def nn_module_stack(self, node_id: int) -> Any:
        modules = super().nn_module_stack(node_id).values()
        named = {path: (plain_path(path), getattr(kind, "__name__", str(kind))) for path, kind in modules}
        return named or {"": ("", "")}

    def _fake(self, layout: Layout) -> torch.Tensor:
        key = tuple(layout.sizes), tuple(layout.strides), layout.dtype, layout.device
        if key not in self._fakes:
            sizes, strides = ([self._evaluate(each) for each in part] for part in key[:2])
            meta = torch.empty_strided(sizes, strides, dtype=layout.dtype, device="meta")
            self._fakes[key] = FakeTensor(self._free.mode, meta, layout.device)
        return self._fakes[key]


class _Assembly(Builder):
    def __init__(
        self,
        program: Program,
        free: FreeSizes,
        layouts: list[Any],
        instructions: list[Any],
        outputs: list[Any],
        equations: list[Any],
        input_sizes: list[list[Any]],
    ) -> None:
        self._program, self._free = program, free
        self._numbers = {value: each[0] for value, each in enumerate(layouts) if each and len(each) == 1}
        self._symbols: dict[Any, tuple[torch.Tensor, int]] = {}  # where each is read
        for tensor, sizes in zip(program.inputs, input_sizes, strict=True):
            self._symbols |= {size: (tensor, dim) for dim, size in enumerate(sizes) if type(size) is tuple}
        self._evaluate = functools.cache(self._value_of)
        for size in equations:
            with free.judging("", is_of_operator=True):
                bool(self._evaluate(size) == 0)

        super().__init__(
            [each if each and len(each) > 1 else None for each in layouts], [], _Notes(free, self._evaluate)
        )
        self._inputs: list[specs.InputSpec] = []
        self._state: dict[str, Any] = {}
        self._held: dict[str, Any] = {}  # what is not in the state_dict
        self._by_tensor: dict[int, fx.Node] = {}
        self._sizes: dict[Any, Any] = {}
        self._add_inputs(instructions)
        for condition, text in free.conditions(beyond_ranges=True):
            self._compute(aten._assert_scalar.default, self._checked(condition), f"the program needs {text}")
        origins = origins_of(program.gm)
        for (name, overload, args, kwargs, results, source, _), stops_gradient in instructions:
            self.origin = origins[source]
            self.add_call(
                "aten::lift_fresh_copy" if name == "aten::lift_fresh" else name,
                overload,
                args,
                kwargs,
                results,
            )
            for value in pytree.tree_leaves(results) if stops_gradient else ():
                self.add_call("aten::detach", "", [(value,)], {}, [(value,)])
        self._outputs = [self.node_of(each) for each in outputs]

    def _value_of(self, size: Any) -> Any:
        if type(size) is not tuple:
            return size
        if size in self._symbols:
            return self._free.size_of(*self._symbols[size])
        return _ARITHMETIC[size[0]](*map(self._evaluate, size[1:]))

    def _add_inputs(self, instructions: list[Any]) -> None:
        program, paths = self._program, attribute_paths(self._program)
        held = {
            key: (name if key in program.module_state else paths[key], tensor)
            for key, (name, tensor) in program.state.items()
        }

        def lift(tensor: torch.Tensor) -> torch.Tensor:
            """A constant for each use, as torch.export has."""
            own = tensor.clone()
            held[id(own)] = f"lifted_tensor_{len(held) - len(program.state)}", own
            return own

        for (_, _, args, kwargs, *_), _ in instructions:
            args[:] = _with_tensors(lift, args)
            kwargs.update({key: _with_tensors(lift, value) for key, value in kwargs.items()})
        kinds = {key: self._kind_of(key, tensor) for key, (_, tensor) in held.items()}
        for key in sorted(held, key=lambda key: kinds[key].value):
            path, tensor = held[key]
            is_saved = kinds[key] is specs.InputKind.PARAMETER or key in program.persistent
            (self._state if is_saved else self._held)[path] = tensor
            node = self._add_placeholder(f"{kinds[key].name[0].lower()}_{identifier(path)}", tensor)
            persistent = is_saved if kinds[key] is specs.InputKind.BUFFER else None
            self._inputs.append(
                specs.InputSpec(kinds[key], specs.TensorArgument(node.name), path, persistent)
            )
        for leaf, value in zip(program.arguments.inputs.leaves, program.leaves, strict=True):
            node = self._add_placeholder(identifier(leaf.name), value)
            self._inputs.append(
                specs.InputSpec(
                    specs.InputKind.USER_INPUT,
                    _argument_for(node if isinstance(value, torch.Tensor) else value, node.name),
                    None,
                )
            )
        self.nodes |= {value: self._by_tensor[id(tensor)] for value, tensor in enumerate(program.inputs)}

    def _kind_of(self, key: int, tensor: torch.Tensor) -> specs.InputKind:
        if isinstance(tensor, nn.Parameter):
            return specs.InputKind.PARAMETER
        return (
            specs.InputKind.BUFFER if key in self._program.module_state else specs.InputKind.CONSTANT_TENSOR
        )

    def _add_placeholder(self, name: str, value: Any) -> fx.Node:
        node = self.graph.create_node("placeholder", name)
        node.target = node.name
        node.meta["val"] = self._free.fake(value) if isinstance(value, torch.Tensor) else value
        self._by_tensor.setdefault(id(value), node)
        return node

    def _compute(self, function: Any, *operands: Any) -> fx.Node:
        node = self.graph.call_function(function, operands)
        values = [each.meta["val"] if isinstance(each, fx.Node) else each for each in operands]
        node.meta["val"] = None if function is aten._assert_scalar.default else function(*values)
        return node

    def _size_node(self, tensor: torch.Tensor, dim: int) -> Any:
        if (id(tensor), dim) not in self._sizes:
            self._sizes[id(tensor), dim] = self._compute(aten.sym_size.int, self._by_tensor[id(tensor)], dim)
        return self._sizes[id(tensor), dim]

    def _checked(self, condition: Condition) -> Any:
        if type(condition) is not tuple:
            return condition
        if condition[0] == "size":
            return self._size_node(self._program.leaves[condition[1]], condition[2])
        function = _ARITHMETIC.get(condition[0].lower(), FUNCTIONS[condition[0]])
        operands = [self._checked(part) for part in condition[1:]]
        return (
            functools.reduce(functools.partial(self._compute, function), operands)
            if operands[1:]
            else self._compute(function, *operands)
        )

    def node_of(self, argument: Any) -> Any:
        if isinstance(argument, torch.Tensor):
            return self._by_tensor[id(argument)]
        if type(argument) is not tuple or (len(argument) == 1 and argument[0] not in self._numbers):
            return super().node_of(argument)
        if len(argument) == 1:
            return self.node_of(self._numbers[argument[0]])
        if argument in self._symbols:
            return self._size_node(*self._symbols[argument])
        if argument not in self._sizes:
            self._sizes[argument] = self._compute(_ARITHMETIC[argument[0]], *map(self.node_of, argument[1:]))
        return self._sizes[argument]

    def finish(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ExportedProgram:
        self.graph.output(tuple(self._outputs))
        outputs = [
            specs.OutputSpec(specs.OutputKind.USER_OUTPUT, _argument_for(each, ""), None)
            for each in self._outputs
        ]
        names = list(self._program.arguments.specs)
        call = ModuleCallSignature(
            [],
            [],
            pytree.tree_structure((args, kwargs)),
            self._program.out_spec,
            [identifier(each) for each in names],
        )
        return ExportedProgram(
            root={},
            graph=self.graph,
            graph_signature=specs.ExportGraphSignature(self._inputs, outputs),
            state_dict=self._state,
            range_constraints=self._free.ranges(),
            module_call_graph=[ModuleCallEntry("", call)],
            example_inputs=(args, kwargs),
            constants=self._held,
            verifiers=[TrainingIRVerifier],
        )


def _with_tensors(convert: Callable[[torch.Tensor], torch.Tensor], argument: Any) -> Any:
    if type(argument) is list:
        return [_with_tensors(convert, item) for item in argument]
    return convert(argument) if isinstance(argument, torch.Tensor) else argument


def _argument_for(value: Any, name: str) -> Any:
    if not isinstance(value, fx.Node):
        return specs.ConstantArgument(name, value)
    return (specs.SymIntArgument if isinstance(value.meta["val"], torch.SymInt) else specs.TensorArgument)(
        value.name
    )

"""The Python half of `csrc/fx/to_fx.cpp`: the graph under construction, and its `GraphModule`."""

from __future__ import annotations

import builtins
import copy
import keyword
import linecache
import os
import threading
import types
import weakref
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import fx
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.graph import CodeGen, PythonCode, _custom_builtins
from torch.fx.immutable_collections import immutable_dict

from torchtrace import _C
from torchtrace._fx import TensorReader, failure, meta, targets

Replay = Callable[[torch.nn.Module, tuple[Any, ...]], Any]

_CONSTANT_PREFIX = "_torchtrace_constant"

# FX renames a graph's nodes while it generates code, so two threads must not do that at once.
_first_use = threading.RLock()
os.register_at_fork(after_in_child=_first_use._at_fork_reinit)  # type: ignore[attr-defined]


class TracedGraphModule(_LazyGraphModule):
    """A `GraphModule` that generates its code only when somebody needs it.

    Until then `forward` replays the graph's calls from C++. Dynamo's graphs have the same base class, so
    the parts of PyTorch that need real code know to ask for it. After `recompile()` all is as in any
    other `GraphModule`.
    """

    # FX gives each module a class of its own, so these are per module, and out of reach of copy and pickle.
    _make_replay: ClassVar[Callable[[fx.GraphModule], Replay] | None] = None
    _replay: ClassVar[tuple[Replay, int] | None] = None
    _instance: ClassVar[weakref.ref[TracedGraphModule]]
    _is_under_construction: ClassVar[bool] = False
    _wrapped_call: ClassVar[Any]

    # TorchScript compiles every property that is not listed here, and the lazy `code` is beyond it.
    __jit_unused_properties__ = [*fx.GraphModule.__jit_unused_properties__, "code"]  # noqa: RUF012

    @classmethod
    def _create(
        cls, attributes: dict[str, Any], graph: fx.Graph, make_replay: Callable[[fx.GraphModule], Replay]
    ) -> TracedGraphModule:
        module = cls.__new__(cls)
        own_class = type(module)
        # FX's own would print an error and cut off its traceback, which says where the graph stopped.
        own_class._wrapped_call = staticmethod(torch.nn.Module.__call__)
        own_class._is_under_construction = True
        own_class.__init__(module, attributes, graph)
        own_class._is_under_construction = False
        own_class._make_replay = make_replay
        own_class._instance = weakref.ref(module)
        return module

    def _lazy_forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # Dynamo can only trace real code.
            _generate_code(type(self))
            return type(self).forward(self, *args, **kwargs)
        replay = self._replay
        if replay is None:
            replay = _C.call_holding(_first_use, self._prepare_replay)
        if replay is not None and len(args) == replay[1] and not kwargs:
            return replay[0](self, args)
        self.real_recompile()
        return type(self).forward(self, *args, **kwargs)

    forward = _lazy_forward

    def _prepare_replay(self) -> tuple[Replay, int] | None:
        """The replay of the graph as it is at the first call, and how many inputs it takes."""
        if self._replay is not None:  # another thread has just made it
            return self._replay
        own_class = type(self)
        make_replay, own_class._make_replay = own_class._make_replay, None
        codegen = self.graph._codegen
        if make_replay is None or type(codegen) is not CodeGen or codegen._body_transformer is not None:
            return None
        parameters = self.graph.find_nodes(op="placeholder", sort=False)
        if all(node.target.isidentifier() for node in parameters):
            own_class._replay = make_replay(self), len(parameters)
        return own_class._replay

    def recompile(self) -> PythonCode | None:  # type: ignore[override]
        return None if self._is_under_construction else self._real_recompile()

    def _generate_forward(self) -> PythonCode:
        edit = failure.keeping_needed_values(self.graph)
        with self.graph.on_generate_code(lambda users_edit: users_edit or edit or list):
            python_code: PythonCode = super()._real_recompile()
        return python_code

    def _real_recompile(self) -> PythonCode:
        python_code: PythonCode = _C.call_holding(_first_use, self._generate_forward)
        own_class = type(self)
        own_class._make_replay = own_class._replay = None
        code = own_class.forward.__code__
        if code.co_filename.startswith("<eval_with_key>"):
            weakref.finalize(code, _forget_source, code.co_filename)
        return python_code


def recompile_later(module: fx.GraphModule) -> None:
    """Like `recompile`, but a traced graph generates its code only when that is next needed."""
    if isinstance(module, TracedGraphModule):
        own_class = type(module)
        own_class._replay = None
        own_class.forward = own_class._lazy_forward
    else:
        module.recompile()


def _generate_code(own_class: type[TracedGraphModule]) -> None:
    """Takes the module's class, since older Dynamos can pass only constants to such a function."""
    if module := own_class._instance():
        module.real_recompile()


# As `torch.compiler.assume_constant_result` would, without importing Dynamo: it then makes this call itself.
vars(_generate_code)["_dynamo_marked_constant"] = True


def _forget_source(filename: str) -> None:
    """FX keeps the source of everything that it ever generated."""
    fx.graph_module._loader.eval_cache.pop(filename, None)
    linecache.cache.pop(filename, None)


def is_held_constant(path: str) -> bool:
    """Whether a `get_attr` node reads a constant that has no spelling in source code."""
    return path.startswith(_CONSTANT_PREFIX)


def copy_graph(graph: fx.Graph) -> fx.Graph:
    """A copy whose nodes can be edited. Unlike `deepcopy`, it leaves the values in their `meta` shared."""
    twin = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    for node in graph.nodes:
        copies[node] = twin.node_copy(node, copies.__getitem__)
    twin.set_codegen(copy.copy(graph._codegen))
    return twin


class Builder:
    """One conversion. C++ makes the nodes and links them with `insert`; `finish` does the bookkeeping.

    `Graph.create_node` would do the same in five times as long.
    """

    node_type = fx.Node
    meta_type = meta.LazyMeta
    size_type = torch.Size
    key_sets = meta.KEY_SETS
    targets = targets
    no_keywords: ClassVar[dict[str, Any]] = immutable_dict()
    literal_types = frozenset({torch.dtype, torch.device, torch.layout, torch.memory_format, torch.qscheme})
    python_keywords = frozenset(keyword.kwlist)
    reserved_names = frozenset({"self", *keyword.kwlist, *vars(builtins), *_custom_builtins})

    def __init__(
        self, read_tensor: TensorReader, read_frames: meta.FramesReader, read_exit: meta.ExitReader
    ) -> None:
        self.graph = fx.Graph()
        self.insert = self.graph._root._prepend
        self.notes = meta.Notes(read_tensor, read_frames, read_exit)
        self.constants: dict[str, Any] = {}

    def hold(self, constant: object) -> str:
        """Makes a constant an attribute of the module, and returns its name."""
        name = f"{_CONSTANT_PREFIX}{len(self.constants)}"
        self.constants[name] = constant
        return name

    @staticmethod
    def protect(mode_setter: object) -> None:
        """Keeps `eliminate_dead_code` from dropping calls of such as `torch.set_autocast_enabled`."""
        if isinstance(mode_setter, types.BuiltinFunctionType):
            fx.node.has_side_effect(mode_setter)

    def finish(
        self, nodes_by_id: list[fx.Node], make_replay: Callable[[fx.GraphModule], Replay]
    ) -> fx.GraphModule:
        graph = self.graph
        self.notes.nodes = nodes_by_id
        names = {node: node.name for node in graph.nodes}
        graph._len = len(names)
        graph._graph_namespace._obj_to_name.update(names)
        graph._graph_namespace._used_names.update(names.values())
        index = graph._find_nodes_lookup_table.insert
        for node in names:
            index(node)
        return TracedGraphModule._create(self.constants, graph, make_replay)

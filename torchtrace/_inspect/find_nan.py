"""Follows NaNs and infinities from the operation that makes them to the result."""

import cmath
import contextvars
import functools
import inspect
import itertools
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _pytree as pytree

from torchtrace._base.control import require_callable, require_keywords
from torchtrace._capture.module import with_options
from torchtrace._capture.options import Options, name_of
from torchtrace._capture.record import Entry, Label

NAN, INFINITY = "nan", "infinity"
_ALLOCATORS = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"}


class Cause(NamedTuple):
    time: int
    entry: Entry


Causes = dict[str, Cause]  # of a tensor's NaNs, and of its infinities


def _faults_in(value: object) -> list[str]:
    if isinstance(value, (float, complex)):
        return [NAN] if cmath.isnan(value) else [INFINITY] if cmath.isinf(value) else []
    if not isinstance(value, torch.Tensor) or value.layout is not torch.strided or value.is_meta:
        return []
    if not (value.is_floating_point() or value.is_complex()):
        return []
    tensor = value.detach().float() if value.itemsize == 1 else value.detach()  # float8 has few kernels
    if tensor.isfinite().all():
        return []
    return [fault for fault, found in ((NAN, tensor.isnan()), (INFINITY, tensor.isinf())) if found.any()]


def _is_uninitialised(node: fx.Node) -> bool:
    """Such memory may hold anything."""
    if node.op == "call_function":
        return name_of(node.target).partition(".")[0] in _ALLOCATORS  # an overload's name has a suffix
    return node.op == "call_method" and node.target in _ALLOCATORS


def _earliest(many: Iterable[Causes]) -> Causes:
    merged: Causes = {}
    for causes in many:
        for fault, cause in causes.items():
            merged[fault] = min(cause, merged.get(fault, cause), key=lambda each: each.time)
    return merged


def _explain(faults: list[str], inherited: Causes, own: Callable[[], Cause]) -> Causes:
    """A NaN is passed on, or comes of an infinity as in inf - inf, or is made here."""
    return {fault: inherited.get(fault) or inherited.get(INFINITY) or own() for fault in faults}


class Search:
    """The causes of the faults seen so far. They are kept by storage, which views and writes share."""

    def __init__(self, arguments: object) -> None:
        self.argument_ids = {id(leaf) for leaf in _leaves(arguments, set())}
        self.latest_outputs: Causes = {}  # of the graphs: what code that was not captured may have passed on
        self._causes: dict[StorageWeakRef, Causes] = {}
        self._clock = itertools.count()

    def known_causes(self, value: object, faults: list[str]) -> Causes:
        if not faults or not isinstance(value, torch.Tensor):
            return {}
        known = self._causes.get(StorageWeakRef(value.untyped_storage()), {})
        return {fault: known[fault] for fault in faults if fault in known}

    def causes_in(self, values: object) -> Causes:
        return _earliest(self.known_causes(leaf, _faults_in(leaf)) for leaf in pytree.tree_leaves(values))

    def blame(self, tensor: torch.Tensor, faults: list[str], inherited: Causes, label: Label) -> None:
        own = functools.cache(lambda: Cause(next(self._clock), label.entry(tensor.detach().clone())))
        self.keep(tensor, _explain(faults, inherited, own))

    def keep(self, tensor: torch.Tensor, causes: Causes) -> None:
        self._causes.setdefault(StorageWeakRef(tensor.untyped_storage()), {}).update(causes)


class Watcher(fx.Interpreter):
    """Runs one graph, and looks at what goes into and comes out of each operation."""

    def __init__(self, gm: fx.GraphModule, search: Search) -> None:
        super().__init__(gm)
        self.extra_traceback = False
        self.search = search
        self.stub = gm.meta["stub"]
        self._of_numbers: dict[fx.Node, Causes] = {}  # which have no storage

    def run_node(self, n: fx.Node) -> Any:
        search = self.search
        operands = [self.env[used] for used in n.all_input_nodes]
        of_numbers = (self._of_numbers.get(used, {}) for used in n.all_input_nodes)
        inherited = _earliest([search.causes_in(operands), *of_numbers])
        # A write to a view must not take the blame from an earlier fault elsewhere in its base.
        base = getattr(operands[0], "_base", None) if operands else None
        in_base = search.causes_in(base)
        result = super().run_node(n)
        if n.op == "output":
            search.latest_outputs = inherited or search.latest_outputs
        elif not _is_uninitialised(n):
            for value in pytree.tree_leaves(operands[0] if n.target is operator.setitem else result):
                self._inspect(n, value, inherited)
            if base is not None and in_base:
                search.keep(base, in_base)
        return result

    def _inspect(self, node: fx.Node, value: object, inherited: Causes) -> None:
        search = self.search
        if not (faults := _faults_in(value)):
            return
        if not isinstance(value, torch.Tensor):
            self._of_numbers[node] = inherited
            return
        if node.op == "placeholder":
            is_given = id(value) in search.argument_ids or isinstance(value, torch.nn.Parameter)
            inherited = ({} if is_given else search.latest_outputs) | search.known_causes(value, faults)
        search.blame(value, faults, inherited, Label.of(node, None, self.stub))


_search: contextvars.ContextVar[Search] = contextvars.ContextVar("search")


def watch(gm: fx.GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
    return lambda *inputs: Watcher(gm, _search.get()).run(*inputs)


def _leaves(value: object, seen: set[int]) -> Iterator[object]:
    """Like `tree_leaves`, but it also looks into plain objects, such as a dataclass or a cache."""
    for leaf in pytree.tree_leaves(value):
        is_plain_object = hasattr(leaf, "__dict__") and not (callable(leaf) or inspect.ismodule(leaf))
        if isinstance(leaf, torch.Tensor) or not is_plain_object:
            yield leaf
        elif id(leaf) not in seen:
            seen.add(id(leaf))
            yield from _leaves(vars(leaf), seen)


def find_nan(fn: Callable[..., Any], /, *args: Any, kwargs: Mapping[str, Any] | None = None) -> Entry | None:
    """Call `fn`, and return the entry of the first operation whose NaN or infinity reaches the result.

    One that disappears on the way, as a mask's -inf does in a softmax, is passed over. If the result is
    finite, this returns None.

        if culprit := torchtrace.find_nan(model, batch):
            print(f"{culprit.name} in {culprit.module}, {culprit.filename}:{culprit.lineno}")
    """
    require_callable(fn, "find_nan")
    require_keywords(kwargs, "find_nan")
    search = Search((args, kwargs))
    token = _search.set(search)
    try:
        result = with_options(fn, Options(watch, False, None, ()))(*args, **(kwargs or {}))
    finally:
        _search.reset(token)
    causes: list[Cause] = []
    for leaf in _leaves(result, set()):
        faults = _faults_in(leaf)
        uncaptured = Entry("result", leaf, None, None, None, None)
        inherited = search.latest_outputs | search.known_causes(leaf, faults)
        causes += _explain(faults, inherited, functools.partial(Cause, sys.maxsize, uncaptured)).values()
    return min(causes, key=lambda cause: cause.time).entry if causes else None

"""What stand-ins are built from: functions that the tracer implements, and types that have no public name."""

import collections
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

import torch

F = TypeVar("F", bound=Callable[..., Any])

STAND_INS: dict[object, Callable[..., Any]] = {}
MISSING: Any = object()

Dict: Any = dict
OrderedDict: Any = collections.OrderedDict
DefaultDict: Any = collections.defaultdict
Keys, Values, Items = type(Dict().keys()), type(Dict().values()), type(Dict().items())
OrderedKeys, OrderedValues = type(OrderedDict().keys()), type(OrderedDict().values())
OrderedItems = type(OrderedDict().items())
ListIterator, TupleIterator, RangeIterator = type(iter([0])), type(iter((0,))), type(iter(range(0)))
CallIterator = type(iter(int, 0))  # also the type that a stand-in's generator has in a trace
InstanceMethod = type(vars(torch._C.Graph)["inputs"])


def stands_in_for(*originals: object) -> Callable[[F], F]:
    def register(stand_in: F) -> F:
        STAND_INS.update(dict.fromkeys(originals, stand_in))
        return stand_in

    return register


def methods(name: str, *types: type) -> list[object]:
    """The descriptors of that name that the types hold themselves."""
    return [vars(cls)[name] for cls in types if name in vars(cls)]


def unsupported(what: str) -> NoReturn:
    """Break the graph."""
    raise NotImplementedError(what)


def evaluate(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call the real function while tracing. The arguments must be plain data."""
    raise NotImplementedError


def read(function: Callable[..., Any], outside: Any, /) -> Any:
    """Call the real function on an outside object, now and in the guards."""
    raise NotImplementedError


def is_constant(value: Any) -> bool:
    raise NotImplementedError


def is_late(value: Any) -> bool:
    """Whether it is a number that is only known once the graph runs."""
    raise NotImplementedError


def may_break() -> bool:
    """False under `nopython`."""
    raise NotImplementedError


def is_profiling() -> bool:
    """Whether anything listens to `record_function`. It is guarded."""
    raise NotImplementedError


def captures_steps(*tensors: torch.Tensor) -> bool:
    """Whether a graph may hold backward passes and optimizers, on the devices of these tensors."""
    raise NotImplementedError


def fuses() -> bool:
    """Whether the backend joins operations into kernels of its own."""
    raise NotImplementedError


def keep_out() -> NoReturn:
    """Break the graph, as PyTorch has asked."""
    raise NotImplementedError


def vary(value: Any, /) -> None:
    """Takes an outside float for one that changes from call to call, before it is seen to."""
    raise NotImplementedError


def as_one_node(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls one of PyTorch's operations as if it had no stand-in."""
    raise NotImplementedError


def order(ranks: list[Any], /) -> list[int]:
    """The positions of the ranks, as the real sort arranges them."""
    raise NotImplementedError


def made_from(value: Any, /) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """The arguments of the call that made an object in the trace. None for an outside one."""
    raise NotImplementedError


def underlying(view: Any) -> Any:
    """The mapping behind a dict view or a mappingproxy."""
    raise NotImplementedError


def empty_deque(maxlen: int | None) -> Any:
    raise NotImplementedError


def subgraph(
    function: Callable[[], tuple[Any, Any]], given: Sequence[torch.Tensor], grad: bool, is_torch_func: bool, /
) -> tuple[torch.fx.GraphModule, tuple[Any, ...], Any]:
    """Trace a function without side effects into a graph of its own, with grad mode on or off.

    The function returns that graph's output, and something else that holds no tensor made inside. The result
    is the graph; what to pass to it after `given` and its parameters; and that something else.
    """
    raise NotImplementedError


def rehearse(function: Callable[[], object], /) -> None:
    """Like `subgraph` with grad mode off, but only the guards are kept."""
    raise NotImplementedError


def parameter(example: torch.Tensor, requires_grad: bool, /) -> torch.Tensor:
    """A new input of the subgraph, a leaf like the example. All come before its first operation."""
    raise NotImplementedError


def given(value: torch.Tensor | int, /) -> None:
    """Makes a value from outside the subgraph its next input."""
    raise NotImplementedError


def operation(target: Any, /, *args: Any) -> Any:
    """A node that calls a higher-order operator."""
    raise NotImplementedError


def write_count(values: Sequence[Any], /) -> int:
    """It grows with each operation that may have written to one of the tensors."""
    raise NotImplementedError


def draw_count() -> int:
    """How many operations so far have drawn random numbers."""
    raise NotImplementedError


def is_made_inside(value: Any, /) -> bool:
    """Whether the object is newer than the subgraph that is being traced."""
    raise NotImplementedError

"""Builtins and the standard library, as ordinary programs use them, without a break."""

import abc
import bisect
import collections
import collections.abc
import contextlib
import copy
import dataclasses
import enum
import functools
import heapq
import inspect
import itertools
import math
import operator
import threading
import types
import typing
import weakref

import torch
from harness import case

T = typing.TypeVar("T")
Point = collections.namedtuple("Point", "x y")


def whole(body):
    """A case of `body()`, which is given no tensor: it must be traced whole, and return what eager does."""

    def run(opt):
        g = opt(lambda x: (x + 1, body()))
        return [g(torch.ones(2)) for _ in range(3)]

    run.__module__, run.__name__ = body.__module__, body.__name__
    return case("whole", max_graphs=1)(run)


@dataclasses.dataclass(frozen=True, order=True)
class Shape:
    rows: int
    columns: int = 1


@dataclasses.dataclass
class Config:
    name: str
    shape: Shape
    tags: list = dataclasses.field(default_factory=list)


@dataclasses.dataclass(slots=True)
class Slotted:
    a: int
    b: list


class Color(enum.Enum):
    RED = 1
    BLUE = 2

    @property
    def loud(self):
        return self.name + "!"


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


class Mode(enum.StrEnum):
    SUM = "sum"


class Access(enum.Flag):
    READ = 1
    WRITE = 2
    BOTH = 3


class Box(typing.Generic[T]):
    def __init__(self, item):
        self.item = item

    def get(self):
        return self.item


@typing.runtime_checkable
class Gettable(typing.Protocol):
    def get(self): ...


class Base(abc.ABC):
    @abc.abstractmethod
    def size(self): ...


class Table(collections.abc.MutableMapping, Base):
    def __init__(self):
        self.data = {}

    def __getitem__(self, key):
        return self.data[key]

    def __setitem__(self, key, value):
        self.data[key] = value

    def __delitem__(self, key):
        del self.data[key]

    def __iter__(self):
        return iter(self.data)

    def __len__(self):
        return len(self.data)

    def size(self):
        return len(self)


@functools.total_ordering
class Version:
    def __init__(self, number):
        self.number = number

    def __eq__(self, other):
        return self.number == other.number

    def __lt__(self, other):
        return self.number < other.number


class Countdown:
    def __init__(self, start):
        self.left = start

    def __iter__(self):
        return self

    def __next__(self):
        if not self.left:
            raise StopIteration("done")
        self.left -= 1
        return self.left


@functools.singledispatch
def describe(value):
    return "other"


describe.register(int, lambda value: "int")
describe(1), describe("a")
LOCAL = threading.local()
LOCAL.depth = 0
BOX = Box(3)


@whole
def frozen_dataclasses_as_keys():
    table = {Shape(1, 2): "a", Shape(3): "b"}
    table[Shape(1, 2)] = "c"
    seen = {Shape(n % 2) for n in range(5)}
    return (
        table,
        Shape(3, 1) in table,
        sorted(seen),
        hash(Shape(1, 2)),
        hash((Shape(1), 2)),
        seen - {Shape(0)},
    )


@whole
def dataclass_helpers():
    config = Config("a", Shape(2), ["x"])
    other = dataclasses.replace(config, name="b")
    names = [field.name for field in dataclasses.fields(config)]
    return dataclasses.asdict(other), dataclasses.astuple(config), names, config == other, Shape(1) < Shape(2)


@whole
def text_of_objects():
    config = Config("a", Shape(2), [Shape(1), (Color.RED,), {"k": Shape(0)}])
    return (
        repr(config),
        f"{config.shape} {Point(1, Shape(2))!r:>40}",
        "{} {shape.rows:03d} {!r}".format(Shape(1), "x", shape=Shape(7)),
        str(collections.deque([1], 2)),
        repr(types.SimpleNamespace(a=1)),
    )


@whole
def copies():
    config = Config("a", Shape(2), [[1], {2}, Point(1, [2])])
    deep = copy.deepcopy(config)
    deep.tags[0].append(2)
    slotted = copy.copy(Slotted(1, [2]))
    ordered = copy.deepcopy(collections.OrderedDict(a=[1]))
    return config, deep, (slotted.a, slotted.b), ordered, copy.deepcopy(types.SimpleNamespace(a=[1]))


@whole
def enum_members():
    return (
        (Color(1), Color["BLUE"], Color.RED.loud, [color.value for color in Color], len(Color)),
        (Level.HIGH + 1, Level.LOW < Level.HIGH, [5, 6, 7][Level.HIGH], int(Level.LOW), range(Level.HIGH)),
        (Mode.SUM == "sum", Mode("sum").upper(), f"{Mode.SUM} {Color.RED}", {"sum": 1}[Mode.SUM]),
        (Access.READ | Access.WRITE, Access.READ in Access.BOTH, bool(Access.READ & Access.WRITE)),
    )


@whole
def annotations_of_inner_functions():
    def apply(
        f: typing.Callable[[int], typing.Optional[int]],
        g: collections.abc.Callable[..., list[int]],
        sizes: tuple[int, typing.Optional[torch.Tensor]] | None = None,
        more: typing.Dict[str, typing.List[T]] = None,  # noqa: RUF013
        kind: type[Box] = Box,
    ) -> collections.abc.Iterator[typing.Union[int, "Box"]]:
        return f(typing.cast(typing.List[int], 1))

    return apply(abs, abs), list(apply.__annotations__)


@whole
def generics_and_protocols():
    return (
        Box[int](2).get(),
        isinstance(BOX, Gettable),
        isinstance(3, Gettable),
        isinstance([], typing.Sequence),
    )


@whole
def abstract_mixins():
    table = Table()
    table.update(a=1, b=2)
    table.setdefault("c", 3)
    return (
        table.pop("a"),
        list(table.items()),
        "b" in table,
        table == {"b": 2, "c": 3},
        table.size(),
        {**table},
    )


@whole
def collection_classes():
    counts = collections.Counter("abracadabra")
    chain = collections.ChainMap({"a": 1}, {"b": 2})
    queue = collections.deque([1, 2, 3], maxlen=5)
    queue.insert(1, 9)
    queue.reverse()
    queue += [4, 5]
    del queue[0]
    return (
        (counts.most_common(2), counts - collections.Counter("ab"), sorted(counts.elements()), dict(chain)),
        (queue, queue.copy() == queue, queue.index(4), collections.UserList([1]) + [2]),
        (collections.OrderedDict(a=1) | {"b": 2}, collections.defaultdict(int, a=1) | {"b": 2}),
        (Point(1, 2)._replace(y=3), Point._make([1, 2])._asdict(), {1: 2}.items() == {1: 2}.items()),
    )


@whole
def heaps_and_bisection():
    heap = [(n * 7 % 5, n) for n in range(8)]
    heapq.heapify(heap)
    heapq.heappush(heap, (2, 0))
    taken = [heapq.heappop(heap), heapq.heapreplace(heap, (9, 9)), heapq.heappushpop(heap, (3, 3))]
    shapes = [Shape(1), Shape(5)]
    bisect.insort(shapes, Shape(3))
    found = bisect.bisect(shapes, 3, key=lambda shape: shape.rows)
    return (
        heap,
        taken,
        shapes,
        found,
        heapq.nlargest(2, heap),
        heapq.nsmallest(2, heap),
        [*heapq.merge([1, 3], [2])],
    )


@whole
def functional_tools():
    ordered = sorted([1, 3, 2], key=functools.cmp_to_key(lambda a, b: b - a))
    first, second = itertools.tee(n * n for n in range(3))
    return (
        (ordered, max(Version(1), Version(2)).number, Version(1) >= Version(2), describe(2), describe("b")),
        ([*first], [*second], [*itertools.combinations_with_replacement("ab", 2)]),
        (operator.isub(5, 2), operator.concat([1], [2]), pow(2, 5), pow(2, 5, 7), math.prod([2, 3])),
        (BOX.get == BOX.get, BOX.get != Box(3).get, BOX.get in [BOX.get]),
    )


@whole
def delegating_to_an_iterator_class():
    def outer():
        yield (yield from Countdown(2))

    return [*outer()], [*zip(Countdown(3), "ab")]


@whole
def context_tools():
    events = []
    with contextlib.ExitStack() as stack, contextlib.suppress(KeyError):
        stack.callback(events.append, "closed")
        stack.enter_context(contextlib.nullcontext())
        stack.enter_context(contextlib.closing(types.SimpleNamespace(close=lambda: events.append("close"))))
        {}["missing"]
    return events


@whole
def introspection():
    def f(a, b=2, *rest, c=3):
        """Text."""

    bound = inspect.signature(f).bind(1, c=4)
    bound.apply_defaults()
    kinds = inspect.isfunction(f), inspect.ismethod(BOX.get), inspect.isclass(Box), inspect.isgenerator(zip())
    return bound.arguments, kinds, f.__doc__, f.__name__, inspect.unwrap(functools.wraps(f)(lambda: 0)) is f


@whole
def thread_local_state():
    LOCAL.depth += 1
    inside = LOCAL.depth, getattr(LOCAL, "missing", None)
    LOCAL.depth -= 1
    return inside


@whole
def a_weak_reference_to_a_living_object():
    return weakref.ref(BOX)().item


def failure(action):
    try:
        action()
    except Exception as error:
        return type(error), str(error), error.args
    return None


def takes_two(a, b, *, c=1):
    pass


@whole
def messages_of_errors():
    def unpack(items):
        a, b = items

    actions = (
        lambda: unpack(5),
        lambda: unpack([1, 2, 3]),
        lambda: unpack(iter("abc")),
        lambda: takes_two(1),
        lambda: takes_two(1, 2, 3),
        lambda: takes_two(1, 2, d=1),
        lambda: BOX.get(1),
        lambda: BOX + 1,
        lambda: None < BOX,
        lambda: operator.ipow(BOX, BOX),
        lambda: BOX.get.missing,
        lambda: [*zip("ab", "a", strict=True)],
        lambda: [*zip("a", "a", "ab", strict=True)],
        lambda: collections.deque([1]).remove(2),
        lambda: collections.deque([1])[2],
        lambda: (BOX,).index(1),
        lambda: [1].remove(BOX),
        lambda: setattr(Shape(1), "rows", 2),
        lambda: Color(7),
    )
    return [failure(action) for action in actions]


@whole
def chains_and_notes_of_exceptions():
    first = ValueError("first")
    try:
        try:
            raise first
        except ValueError:
            try:
                raise KeyError("second")
            except KeyError:
                first.add_note("again")
                raise first.with_traceback(None)  # noqa: B904
    except ValueError as error:
        return error.__notes__, repr(error.__context__), error.__context__.__context__

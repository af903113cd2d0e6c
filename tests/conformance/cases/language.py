"""Python language features and standard-library idioms that must trace without a break."""

import collections
import collections.abc
import contextlib
import copy
import dataclasses
import enum
import functools
import inspect
import itertools
import operator
import typing

import torch
from harness import case


def twice(g):
    """The results of the call that compiles and of one that reuses, on different data."""
    return [g(torch.randn(3)), g(torch.randn(3))]


@case("whole", max_graphs=1)
def comprehensions(opt):
    """Nested list, dict and set comprehensions work and do not leak their variables."""

    def f(x):
        i = "outer"
        grid = [[x * i + j for j in range(i) if j != 1] for i in range(4)]
        table = {f"r{n}": sum(row) for n, row in enumerate(grid) if row}
        return table, {len(row) for row in grid}, [t for row in grid for t in row], i

    return twice(opt(f))


@case("whole", max_graphs=1)
def generators_are_lazy(opt):
    """A generator runs only as far as it is consumed, and any() stops early."""

    def f(x):
        log = []

        def powers():
            y = x
            while True:
                log.append("step")
                y = y * x
                yield y

        stream = powers()
        log.append("made")
        pairs = list(zip(range(2), stream))
        found = any(log.append(n) or n > 1 for n in range(9))
        return pairs, next(stream), found, log

    return twice(opt(f))


@case("whole", max_graphs=1)
def generator_send_and_close(opt):
    """send() delivers values and close() runs the finally block."""

    def running(total, log):
        try:
            while True:
                total = total + (yield total)
        finally:
            log.append(total)

    def f(x):
        log = []
        gen = running(x, log)
        seen = [next(gen), gen.send(x * 2), gen.send(1)]
        gen.close()
        return seen, log, next(gen, "done")

    return twice(opt(f))


@case("whole", max_graphs=1)
def yield_from_and_throw(opt):
    """yield from forwards throw() and evaluates to the inner return value."""

    def inner(x):
        try:
            yield x + 1
        except KeyError:
            yield x + 2
        return x + 3

    def outer(x):
        result = yield from inner(x)
        yield from (result, result * 2)

    def f(x):
        gen = outer(x)
        return next(gen), gen.throw(KeyError("k")), list(gen)

    return twice(opt(f))


@case("whole", max_graphs=1)
def closures_share_cells(opt):
    """nonlocal writes are shared, and loop closures bind late unless given a default."""

    def f(x):
        total = x

        def add(k):
            nonlocal total
            total = total + k

        late = [lambda: x * i for i in range(3)]
        early = [lambda i=i: x * i for i in range(3)]
        for fn in late + early:
            add(fn())
        return total

    return twice(opt(f))


@case("whole", max_graphs=3)
def try_except_else_finally(opt):
    """The right clauses run, in order, for an exception raised in a callee."""

    def check(mode):
        if mode == "key":
            raise KeyError(mode)
        if mode == "value":
            raise ValueError(mode, 2)

    def f(x, mode):
        try:
            x = x + 1
            check(mode)
        except (TypeError, LookupError):
            x = x * 2
        except Exception as error:
            x = x * error.args[1] * 5
        else:
            x = x * 3
        finally:
            x = x - 7
        return x

    g = opt(f)
    return [g(torch.randn(3), mode) for mode in ("ok", "key", "value", "ok")]


@case("whole", max_graphs=1)
def finally_overrides_control_flow(opt):
    """finally runs on continue, break and return, after the returned value is computed."""

    def f(x):
        log = []
        for i in range(4):
            try:
                if i == 0:
                    continue
                if i == 2:
                    break
                x = x * 2
            finally:
                log.append(i)
        try:
            return x, log
        finally:
            x = x + 100
            log.append(x)

    return twice(opt(f))


@case("whole", max_graphs=1)
def builtin_errors_are_catchable(opt):
    """Errors from builtin operations reach the program's own handlers."""

    def f(x):
        caught = []
        for attempt in (
            lambda: {}["k"],
            lambda: [x][1],
            lambda: 1 // 0,
            lambda: int("z"),
            lambda: next(iter(())),
            lambda: x.missing,
        ):
            try:
                attempt()
            except Exception as error:
                caught.append(type(error).__name__)
        return x * len(caught), caught

    return twice(opt(f))


@case("whole", max_graphs=1)
def raise_from_and_reraise(opt):
    """A custom exception keeps its fields, cause and context through a bare raise."""

    class Rejected(Exception):
        def __init__(self, value):
            super().__init__("rejected")
            self.value = value

    def f(x):
        try:
            try:
                try:
                    raise KeyError("k")
                except KeyError as error:
                    raise Rejected(x * 2) from error
            except Rejected:
                raise
        except Rejected as error:
            return error.value + 1, error.args, error.__cause__.args, error.__context__ is error.__cause__

    return twice(opt(f))


@case("whole", max_graphs=1)
def user_context_managers(opt):
    """Managers exit in reverse order, see the exception and may swallow it."""

    class Scope:
        def __init__(self, log, swallow):
            self.log, self.swallow = log, swallow

        def __enter__(self):
            self.log.append("enter")
            return len(self.log)

        def __exit__(self, kind, error, traceback):
            self.log.append((self.swallow, kind and kind.__name__))
            return self.swallow

    def f(x):
        log = []
        with Scope(log, False) as a, Scope(log, True) as b, Scope(log, False):
            x = x * a + b
            raise ValueError
        return x, log

    return twice(opt(f))


@case("whole", max_graphs=1)
def contextlib_managers(opt):
    """contextmanager, suppress, nullcontext and ExitStack."""

    @contextlib.contextmanager
    def scaled(state, k):
        state["k"] *= k
        try:
            yield state["k"]
        finally:
            state["k"] //= k

    def f(x):
        state = {"k": 1}
        with contextlib.suppress(KeyError), contextlib.nullcontext(2) as two, scaled(state, two) as k:
            x = x * k + state["missing"]
        with contextlib.ExitStack() as stack:
            x = x + sum([stack.enter_context(scaled(state, n)) for n in (2, 3)])
        return x, state

    return twice(opt(f))


@case("whole")
def match_statement(opt):
    """Literal, sequence, mapping and class patterns, with captures and guards."""

    @dataclasses.dataclass
    class Shift:
        by: int

    def f(x, op):
        match op:
            case "neg" | None:
                return -x
            case [first, *rest] if rest:
                return x * first + len(rest)
            case {"scale": k, **others}:
                return x * k - len(others)
            case Shift(by):
                return x + by
            case torch.Tensor(ndim=1):
                return x * op
            case _:
                return x * 0

    g, x = opt(f), torch.randn(3)
    return [g(x, op) for op in ("neg", (2, 3, 4), [2], {"scale": 3, "z": 0}, Shift(4), x, "ab")]


@case("whole", max_graphs=1)
def walrus_and_short_circuits(opt):
    """and/or return operands, chains stop early, and := escapes a comprehension."""

    def f(x):
        sums = [last := x + i for i in range(3)]
        if 1 < (n := len(sums)) <= 3 != 4 and not (n < 0 < 1 // 0):
            last = last * n
        return last, [] or None or "fallback", n and 0, (sums and x) * 2

    return twice(opt(f))


@case("whole", max_graphs=1)
def string_formatting(opt):
    """f-strings, %, format and str methods on constants and tensor metadata."""

    def f(x):
        name, width = "layer.0.weight", 7
        parts = name.replace("weight", "bias").split(".")
        text = f"{name!r:>20}|{1 / 3:{width}.2f}|{x.dtype}|{tuple(x.shape)}|{width=}"
        return x + int(parts[1]), text, "%s-%03d" % (parts[-1].upper(), width), "{1}{0}".format(*parts)

    return twice(opt(f))


@case("whole", max_graphs=1)
def star_unpacking(opt):
    """Stars in assignments, displays and calls."""

    def callee(a, b, *rest, k=0, **named):
        return a - b + sum(rest) * k, named

    def f(x):
        first, *middle, last = *x, 4, x
        (a, b), [*c] = middle[:2], "pq"
        a, b = b, a
        return callee(*[a], *(b, first), last, **{**{"k": 1, "z": 2}, "k": 3}, c=c)

    return twice(opt(f))


@case("whole", max_graphs=1)
def dataclasses_in_and_out(opt):
    """Dataclasses are built, replaced, inspected and returned."""

    @dataclasses.dataclass
    class Batch:
        data: torch.Tensor
        tags: list = dataclasses.field(default_factory=list)

        def __post_init__(self):
            self.total = self.data.sum()

    @dataclasses.dataclass(frozen=True)
    class Config:
        scale: int = 2

    def f(batch):
        made = Batch(batch.data * Config().scale)
        made.tags.append(Config(3) == Config(3))
        return made, dataclasses.replace(batch, data=-made.data), [k.name for k in dataclasses.fields(made)]

    g = opt(f)
    return [g(Batch(torch.randn(3), ["in"])) for _ in range(2)]


@case("whole", max_graphs=1)
def named_tuples(opt):
    """Both kinds of named tuple keep their type, methods and defaults."""
    Pair = collections.namedtuple("Pair", "a b")

    class State(typing.NamedTuple):
        h: torch.Tensor
        step: int = 0

        def advance(self):
            return self._replace(h=self.h.tanh(), step=self.step + 1)

    def f(pair):
        a, b = pair
        return State(a * pair.b).advance(), Pair(b=a, a=pair[1] + 1)._asdict(), pair._fields

    g = opt(f)
    return [g(Pair(torch.randn(2), torch.randn(2))) for _ in range(2)]


@case("whole", max_graphs=2)
def enums(opt):
    """Enum members compare, hash, iterate, have methods and are looked up by value."""

    class Mode(enum.Enum):
        SUM = 1
        MEAN = 2

        def apply(self, x):
            return x.sum() if self is Mode.SUM else x.mean()

    class Axis(enum.IntEnum):
        FIRST = 0

    def f(x, mode):
        weights = {m: m.value * 10 for m in Mode}
        return mode.apply(x) * weights[mode], x.cumsum(Axis.FIRST), mode.name, mode == Mode(2)

    g = opt(f)
    return [g(torch.randn(3), mode) for mode in (Mode.SUM, Mode.MEAN, Mode.SUM)]


@case("whole")
def properties(opt):
    """Getters and setters run on every access; a cached_property runs once."""

    class Box:
        def __init__(self, raw):
            self.raw = raw

        @property
        def value(self):
            return self.raw * 2

        @value.setter
        def value(self, new):
            self.raw = new / 4

        @functools.cached_property
        def first(self):
            return self.raw + 0

    def f(box):
        box.value += box.first
        return box.value

    g, box = opt(f), Box(torch.randn(3))
    return [g(box), g(box), g(box), vars(box)]


@case("whole", max_graphs=1)
def descriptor_precedence(opt):
    """A data descriptor beats the instance dict, which beats a non-data descriptor."""

    class NonData:
        def __get__(self, obj, owner=None):
            return 2 if obj is not None else 3

    class Data(NonData):
        def __set__(self, obj, value):
            obj.stored = value + 1

    class Thing:
        soft, hard = NonData(), Data()

    thing = Thing()
    vars(thing).update(soft=50, hard=70)

    def f(x):
        thing.hard = x
        return x * thing.soft + thing.hard + Thing.soft, thing.stored

    return twice(opt(f))


@case("whole", max_graphs=1)
def attribute_hooks(opt):
    """__getattr__, __setattr__ and __getattribute__ intercept access."""

    class Record:
        def __init__(self):
            object.__setattr__(self, "fields", {})

        def __getattr__(self, name):
            try:
                return self.fields[name]
            except KeyError:
                raise AttributeError(name) from None

        def __setattr__(self, name, value):
            self.fields[name] = value * 2

    class Aliased:
        new = 5

        def __getattribute__(self, name):
            return super().__getattribute__("new" if name == "old" else name)

    aliased = Aliased()

    def f(x):
        record = Record()
        record.a = x
        return record.a + aliased.old, hasattr(record, "b"), record.fields

    return twice(opt(f))


@case("whole", max_graphs=1)
def slots(opt):
    """Slots are read, written and found unset, on given and on new objects."""

    class Point:
        __slots__ = ("x", "y")

        def __init__(self, x):
            self.x = x

    def f(p):
        q = Point(p.x + 1)
        p.y = q.x * 2
        return q, hasattr(q, "y"), hasattr(q, "__dict__")

    g, seen = opt(f), []
    for p in (Point(torch.randn(2)), Point(torch.randn(2))):
        q, *flags = g(p)
        seen.append([q.x, hasattr(q, "y"), p.y, flags])
    return seen


@case("whole", max_graphs=2)
def super_follows_the_mro(opt):
    """super() in a diamond depends on the type of the instance."""

    class Base:
        def run(self, x):
            return x + 1

    class Left(Base):
        def run(self, x):
            return super().run(x) * 2

    class Right(Base):
        def run(self, x):
            return super(Right, self).run(x).sin()

    class Both(Left, Right):
        pass

    g, x = opt(lambda x, obj: obj.run(x)), torch.randn(3)
    return [g(x, cls()) for cls in (Left, Both, Left)]


@case("whole", max_graphs=1)
def class_and_static_methods(opt):
    """A classmethod receives the subclass; static, unbound and stored bound methods work."""

    class Base:
        k = 2

        def __init__(self, x):
            self.x = x

        @classmethod
        def build(cls, x):
            return cls(cls.clip(x) * cls.k)

        @staticmethod
        def clip(x):
            return x.clamp(-1, 1)

        def __call__(self):
            return self.x + self.k

    class Child(Base):
        k = 3

    def f(x):
        child = Child.build(x)
        bound = Base.build(x).__call__
        return child(), bound(), Base.__call__(child.build(-x)), type(child).__name__

    return twice(opt(f))


@case("whole", max_graphs=1)
def operator_overloading(opt):
    """NotImplemented falls to the reflected method, and += to __add__."""

    class Vec:
        def __init__(self, t):
            self.t = t

        def __add__(self, other):
            return Vec(self.t + other.t) if isinstance(other, Vec) else NotImplemented

        def __rmul__(self, other):
            return Vec(self.t * other)

        def __neg__(self):
            return Vec(-self.t)

    class Tail:
        def __radd__(self, other):
            return other.t.flip(0)

    def f(x):
        v = start = Vec(x)
        v += 3 * -v
        return v + Tail(), start.t, v is start, (x * v).t

    return twice(opt(f))


@case("whole", max_graphs=1)
def container_protocols(opt):
    """Iteration, truth and membership through user-defined special methods."""

    class Countdown:
        def __init__(self, n):
            self.n = n

        def __iter__(self):
            return self

        def __next__(self):
            if not self:
                raise StopIteration
            self.n -= 1
            return self.n

        def __len__(self):
            return self.n

    class Squares:
        def __getitem__(self, i):
            if i > 2:
                raise IndexError(i)
            return i * i

    def f(x):
        return [x * n for n in Countdown(3)], [x + s for s in Squares()], 4 in Squares(), 3 in Squares()

    return twice(opt(f))


@case("whole", max_graphs=1)
def partial_wraps_and_reduce(opt):
    """Decorators and partials, made outside and inside the function."""

    def doubled(fn):
        @functools.wraps(fn)
        def wrapper(*args, **kwargs):
            return fn(*args, **kwargs) * 2

        return wrapper

    outside = functools.partial(torch.clamp, min=-0.5, max=0.1)

    def f(x):
        @doubled
        def shift(a, by):
            return a + by

        inside = functools.partial(shift, by=x)
        return functools.reduce(operator.mul, [inside(x), outside(x, max=0.5)], 2), shift.__name__

    return twice(opt(f))


@case("whole", max_graphs=1)
def lru_cache_of_a_pure_function(opt):
    """A memoized function of constants does not break the graph."""

    @functools.lru_cache(maxsize=None)
    def fibonacci(n):
        return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

    fibonacci(6)
    return twice(opt(lambda x: x * fibonacci(6)))


@case("whole", max_graphs=1)
def itertools_functions(opt):
    """Finite and infinite iterators over tensors and constants."""

    def f(x):
        xs = list(itertools.accumulate(itertools.chain([x], itertools.repeat(x * 2, 2))))
        return (
            [b - a for a, b in itertools.pairwise(xs)],
            [t * k for t, k in itertools.product(xs[:2], (1, -1))],
            [t + n for t, n in zip(itertools.islice(itertools.cycle(xs), 1, 5), itertools.count(10))],
            list(itertools.zip_longest(xs, "a", fillvalue=0)),
            [(k, list(group)) for k, group in itertools.groupby([1, 3, 2, 5], key=lambda n: n % 2)],
        )

    return twice(opt(f))


@case("whole", max_graphs=1)
def collections_containers(opt):
    """defaultdict, OrderedDict, a bounded deque and Counter."""

    def f(x):
        groups, window = collections.defaultdict(list), collections.deque(maxlen=2)
        for i, name in enumerate("aba"):
            groups[name].append(x * i)
            window.appendleft(x + i)
        ordered = collections.OrderedDict(groups)
        ordered.move_to_end("a")
        return groups, ordered, list(window), x * collections.Counter("aba")["a"]

    return twice(opt(f))


@case("whole", max_graphs=1)
def sorting_with_keys(opt):
    """Sorts are stable, also in reverse, and min and max return the first tie."""

    def f(x):
        items = [("b", x), ("a", x[:1] + 1), ("c", x * 2), ("a", x[:2] - 1)]
        by_size = sorted(items, key=lambda item: item[1].numel(), reverse=True)
        items.sort(key=operator.itemgetter(0))
        return by_size, items, max(items, key=lambda item: len(item[1])), min([], default=x)

    return twice(opt(f))


@case("whole", max_graphs=1)
def list_operations(opt):
    """List methods, slice assignment and the aliasing of += and *."""

    def f(x):
        items = alias = [x, x + 1, x + 2]
        items += (x + 3,)
        items[1:3] = [x * 5]
        items.insert(-1, items.pop(0))
        del items[:1]
        items.reverse()
        rows = [[]] * 2
        rows[0].append(x)
        return alias, items[::-1] + [0], rows, list(map(torch.add, items, reversed(items)))

    return twice(opt(f))


@case("whole", max_graphs=1)
def dict_and_set_operations(opt):
    """Views are live, equal keys collide, and tensors are keys by identity."""

    def f(x):
        d = {1: x, "b": x + 1}
        keys = d.keys()
        d[True] = x * 2
        d.setdefault((0, "t"), x - 1)
        d |= dict.fromkeys(["c", "d"], 0)
        y, names = d.pop("b"), {"c", "d", "e"}
        names.discard("d")
        by_tensor = {x: "x", y: "y"}
        return d, list(keys), names & set(d), names - {"c"} <= {"e"}, by_tensor[y], x + 0 in by_tensor

    return twice(opt(f))


@case("whole")
def type_tests(opt):
    """isinstance with tuples, unions and ABCs; type, callable, hasattr and getattr."""

    def f(x, v):
        tests = [
            isinstance(v, (int, str)),
            isinstance(v, float | None),
            isinstance(v, torch.Tensor),
            isinstance(v, torch.nn.Parameter),
            isinstance(v, collections.abc.Sequence),
            type(v) is int,
            callable(v),
            hasattr(v, "shape"),
            getattr(v, "ndim", -1),
        ]
        return x * sum(tests), tests

    g, x = opt(f), torch.randn(3)
    return [g(x, v) for v in (1, True, None, [x], x, torch.nn.Parameter(x), torch.sin)]


@case("whole", max_graphs=2)
def inspect_signature(opt):
    """Keyword arguments are filtered by the callee's signature."""

    def f(x, fn):
        accepted = inspect.signature(fn).parameters
        return fn(x, **{k: v for k, v in {"scale": 2, "shift": 3}.items() if k in accepted})

    g, x = opt(f), torch.randn(3)
    return [g(x, lambda x, scale: x * scale), g(x, lambda x, *, shift=0: x + shift)]


@case("whole", max_graphs=2)
def recursion_over_a_tree(opt):
    """A recursive map rebuilds nested containers of the same types."""

    def walk(fn, node):
        if isinstance(node, dict):
            return {k: walk(fn, v) for k, v in node.items()}
        if isinstance(node, (list, tuple)):
            return type(node)(walk(fn, v) for v in node)
        return fn(node)

    g, x = opt(lambda tree: walk(torch.exp, tree)), torch.randn(2)
    return [g({"a": [x, (-x, {"b": x * 2})]}), g({"a": [x + 1, [x]]})]


@case("whole", max_graphs=1)
def copies_and_local_imports(opt):
    """Imports inside the function, and shallow against deep copies of a config."""
    config = {"sizes": [1, 2], "name": "n"}

    def f(x):
        import math

        from torch.nn import functional

        shallow, deep = copy.copy(config), copy.deepcopy(config)
        deep["sizes"].append(3)
        return functional.silu(x) * math.prod(deep["sizes"]), shallow["sizes"] is config["sizes"]

    return [twice(opt(f)), config]

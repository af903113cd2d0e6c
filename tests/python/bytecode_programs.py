"""Small programs that between them use every instruction of a plain function.

Each takes a list to record its effects in.
"""

import contextlib
import sys

PROGRAMS = []


def program(function):
    PROGRAMS.append(function)
    return function


class Manager:
    def __init__(self, log, swallow=False):
        self.log, self.swallow = log, swallow

    def __enter__(self):
        self.log.append("enter")
        return self

    def __exit__(self, kind, error, traceback):
        self.log.append(("exit", kind))
        return self.swallow


class Truth:
    """Records each time that its truth is taken."""

    def __init__(self, log, value):
        self.log, self.value = log, value

    def __bool__(self):
        self.log.append(("bool", self.value))
        return self.value

    def __lt__(self, other):
        return self


class Point:
    __match_args__ = ("x", "y")

    def __init__(self, x, y):
        self.x, self.y = x, y

    def describe(self, *args, **kwargs):
        return self.x, args, kwargs


class Child(Point):
    def plain_super(self, log):
        log.append(super().describe(1, key=2))
        return super(Child, self).describe.__name__  # noqa: UP008

    def super_with_self_in_a_cell(self, log):
        log.append((lambda: self.y)())
        return super().describe()


PROGRAMS += [Child(1, 2).plain_super, Child(3, 4).super_with_self_in_a_cell]


@program
def operators(log):
    a, b = 7, 2
    log += [a + b, a - b, a * b, a / b, a // b, a % b, a**b, a << b, a >> b, a & b, a | b, a ^ b]
    a += 1
    b **= 3
    log += [-a, +a, ~a, not a, a is b, a is not None, a in (1, 8), a not in log]
    return a < b, a <= b, a == b, a != b, a > b, a >= b, 1 < a < 9


@program
def comparisons_once_specialized(log):
    for a, b in [(1, 2), (2.0, 2.0), (float("nan"), 1.0), ("b", "a")]:
        log.append((a < b, a <= b, a == b, a != b, a > b, a >= b))


@program
def truth_is_taken_once(log):
    yes, no = Truth(log, True), Truth(log, False)
    if yes < 1 and not no:
        log.append("both")
    while no < 1:
        log.append("never")
    return (no or yes) is yes, (no and yes) is no, not yes < 1, 1 if no is None else 2


@program
def containers(log):
    a, *rest, z = items = [1, 2, 3, 4, 5]
    items[1:3] = [9]
    del items[0], items[::2]
    table = {"a": a, "z": z, **dict.fromkeys("b", rest[a:])}
    table[a] = {a, z, *rest}
    (p, q), r = (a, z), rest[::-1]
    return items, table, (*rest, a), [*rest, a], p, q, r, {a: z}, {1, 2, 3}


@program
def attributes_and_globals(log):
    global counter
    counter = 5
    point = Point(counter, 2)
    point.x += 1
    del point.y, counter
    return vars(point)


@program
def calls(log):
    point, args, kwargs = Point(1, 2), (1, 2), {"k": 3}
    log.append(point.describe(1, b=2))
    log.append(point.describe(*args))
    log.append(Point.describe(point, *args, z=0, **kwargs))
    return point.describe(k=1, **kwargs)


@program
def loops(log):
    for i in range(4):
        if i == 1:
            continue
        for j in (x for x in "ab"):
            if i == 2:
                break
            log.append((i, j))
        else:
            log.append("else")
    while i:
        i -= 1
    node = (1, (2, None))
    while node is not None:
        value, node = node
    for j in log:
        return j, value


@program
def comprehensions(log):
    x = "outer"
    log.append([x * y for x in range(3) if x for y in range(x)])
    log.append({x: {-y for y in range(x)} for x in range(2)})
    log.append([f() for f in [lambda: z for z in range(2)]])  # noqa: B023
    with contextlib.suppress(ZeroDivisionError):
        log.append([1 / x for x in (1, 0)])
    return x


@program
def closures(log):
    total = 0

    def add(step: int = 1, *, times=2) -> None:
        nonlocal total
        total += step * times
        log.append(total)

    add()
    total += 10
    add(3, times=1)
    del total
    with contextlib.suppress(NameError):
        add()
    return add.__defaults__, add.__kwdefaults__, add.__annotations__


def with_free_variables():
    shared = "free"

    def free_variables(log):
        nonlocal shared
        cell = shared = shared + ""
        log.append((lambda: (shared, cell))())
        return sorted(locals()), locals()["shared"], sys._getframe().f_locals["cell"]

    return free_variables


program(with_free_variables())


@program
def exceptions(log):
    for divisor in (1, 0, None):
        try:
            try:
                log.append(1 / divisor)
            except ZeroDivisionError as error:
                log.append(type(sys.exc_info()[1]))
                raise KeyError(divisor) from error
            else:
                log.append("else")
            finally:
                log.append("finally")
        except (KeyError, TypeError) as error:
            log.append((type(error), type(error.__cause__)))
    try:
        return sys.exc_info()
    finally:
        log.append("last")


class Failing:
    """Its methods come to run without a C call in between, and then exceptions unwind another way."""

    def __getitem__(self, key):
        raise KeyError(key)

    @property
    def attribute(self):
        raise KeyError

    def items(self):
        yield self[0]


@program
def exceptions_from_python_frames(log):
    failing = Failing()
    with Manager(log, swallow=True):
        failing[1]
    with Manager(log, swallow=True):
        log.append(failing.attribute)
    with Manager(log, swallow=True):
        Failing.__getitem__(*[failing, 2])
    with Manager(log, swallow=True):
        for item in failing.items():
            log.append(item)


@program
def reraises(log):
    try:
        assert not log, "never"
        assert log, "empty"
    except AssertionError:
        log.append("caught")
        raise


@program
def exception_groups(log):
    try:
        raise ExceptionGroup("both", [KeyError(), ValueError()])
    except* KeyError as group:
        log.append(len(group.exceptions))
    except* ValueError:
        log.append("value")


@program
def context_managers(log):
    with Manager(log) as first, Manager(log, swallow=True):
        log.append(first.swallow)
        raise KeyError
    for _ in range(2):
        with Manager(log):
            continue
    with Manager(log):
        return 1 / 0


@program
def not_a_context_manager(log):
    with log:
        pass


@program
def unbound_local(log):
    if log:
        value = 1
    return value


@program
def patterns(log):
    for subject in (0, [1, 2, 3], {"k": 1, "j": 2}, Point(1, 2), "text", None):
        match subject:
            case 0 | None:
                log.append("nothing")
            case [first, *others]:
                log.append((first, others))
            case {"k": value, **others}:
                log.append((value, others))
            case Point(x, y=2):
                log.append(x)
            case _:
                log.append("other")


@program
def strings(log):
    text, width = "é", 6
    return f"{text} {text!r} {text!s:>{width}} {text!a} {width:03d} {width=}"


@program
def imports_and_classes(log):
    import os.path
    from math import pi

    class Local:
        size = pi

    return os.path.sep, Local.size

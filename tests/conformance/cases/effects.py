"""Side effects happen once, in order and on the caller's own objects."""

import gc
import random
import types
import weakref

import torch
from harness import case, outcome

CALLS = 0
LAST = None


@case("whole")
def argument_list_is_mutated_in_place(opt):
    """Pops, stores and appends land in the caller's list."""

    def f(x, items):
        items[0] = items[0] + items.pop()
        items.append(x.sin())
        return x + len(items)

    g, items = opt(f), [torch.randn(2), torch.randn(2)]
    return [(g(torch.randn(2), items), list(items)) for _ in range(3)]


@case("partial", max_graphs=2, min_ops=12)
def appending_to_a_growing_log_does_not_recompile(opt):
    """A list that is only appended to may have any length."""
    log = []

    def f(x):
        log.append(x.sum())
        return x * 2

    g = opt(f)
    return [[g(torch.randn(2)) for _ in range(6)], log]


@case("whole")
def argument_dict_keeps_order_and_unread_entries(opt):
    """Deleting and reinserting moves a key, and entries never read are left alone."""

    def f(d):
        d["a"] = d.pop("a") + 1
        d.setdefault("new", []).append(d["a"] * 2)
        d.pop("gone", None)

    g, marker = opt(f), []
    dicts = [{"a": torch.randn(2), "gone": 1, "kept": marker} for _ in range(2)]
    return [(g(d), d, d["kept"] is marker) for d in dicts]


@case("whole")
def attributes_are_set_and_deleted(opt):
    """Attribute writes on an instance and its class are read back inside and outside."""

    class State:
        made = 0

    def f(state, x):
        state.total = state.total + x
        del state.scratch
        State.made += 1
        return state.total * State.made, hasattr(state, "scratch")

    g, state, seen = opt(f), State(), []
    state.total = torch.zeros(2)
    for _ in range(3):
        state.scratch = 1
        seen.append([g(state, torch.randn(2)), dict(vars(state)), State.made])
    return seen


@case("whole")
def globals_are_written(opt):
    """A callee's writes to globals are seen by its caller and afterwards."""
    global CALLS, LAST
    CALLS, LAST = 0, None

    def note(x):
        global CALLS, LAST
        CALLS += 1
        LAST = x * CALLS

    def f(x):
        note(x)
        note(LAST)
        return LAST + CALLS

    g = opt(f)
    return [(g(torch.ones(2)), CALLS, LAST) for _ in range(3)]


@case("whole", max_graphs=1)
def outer_cell_is_written(opt):
    """A nonlocal write reaches the enclosing scope on every call."""
    total = torch.zeros(2)

    def f(x):
        nonlocal total
        total = total + x

    g = opt(f)
    return [(g(torch.randn(2)), total) for _ in range(3)]


@case("whole")
def returned_closures_share_a_live_cell(opt):
    """Closures made in one call share state with each other and not with another call's."""

    def f(x):
        state = x * 2

        def bump():
            nonlocal state
            state = state + 1

        return bump, lambda: state

    g = opt(f)
    (bump, read), (_, other) = g(torch.ones(2)), g(torch.ones(2))
    bump()
    return [read(), other()]


@case("whole")
def returned_objects_keep_their_identity(opt):
    """Given objects come back as themselves; new ones are shared within a call only."""

    def f(x, given):
        new = [x + 1]
        given["new"] = new
        return given, given["inner"], new, (new, new), []

    g, seen, earlier = opt(f), [], None
    for _ in range(3):
        given = {"inner": [1]}
        same, inner, new, pair, empty = g(torch.ones(2), given)
        seen.append([same is given, inner is given["inner"], new is given["new"] is pair[0] is pair[1]])
        seen.append([new, empty is earlier])
        earlier = empty
    return seen


@case("whole")
def cyclic_structures_are_rebuilt(opt):
    """New objects that refer to each other are returned with their cycle."""

    class Node:
        pass

    def f(x):
        parent, child = Node(), Node()
        parent.children, child.parent, child.value = [child], parent, x * 2
        return parent

    g = opt(f)
    roots = [g(torch.randn(2)) for _ in range(2)]
    return [(root.children[0].parent is root, root.children[0].value) for root in roots]


@case("whole")
def constructor_runs_once(opt):
    """Handing back an object built inside does not run its __init__ again."""
    log = []

    class Result:
        def __init__(self, x):
            log.append("init")
            self.x = x + 1

    g = opt(lambda x: Result(x))
    return [[g(torch.ones(2)).x for _ in range(2)], log]


@case("whole")
def one_list_under_two_names(opt):
    """A write through one argument is seen through the other only when they are one list."""

    def f(x, a, b):
        a.append(1)
        return x * len(b)

    g, x, shared = opt(f), torch.ones(2), []
    return [g(x, [], []), g(x, shared, shared), g(x, [], []), shared]


@case("whole", max_graphs=1)
def swaps_read_before_they_write(opt):
    """Deferred writes use the values from before the swap."""

    def f(state):
        old = state.a
        state.a, state.b = state.b, state.a
        return old, state.a - state.b

    g, state = opt(f), types.SimpleNamespace(a=torch.randn(2), b=torch.randn(2))
    return [(g(state), state.a, state.b) for _ in range(3)]


@case("whole")
def mutable_default_persists(opt):
    """A callee's mutable default accumulates across calls."""

    def remember(x, history=[]):
        history.append(x)
        return sum(history)

    g = opt(lambda x: remember(x * 2))
    return [[g(torch.randn(2)) for _ in range(3)], remember.__defaults__]


@case("partial", max_graphs=1, min_ops=2)
def effects_before_a_raise_survive(opt):
    """What happened before a raise is kept and what follows it never happens."""

    def f(x, log, fail):
        x.add_(1)
        log.append("before")
        if fail:
            raise ValueError("stop")
        log.append("after")
        return x * 2

    g, x, seen = opt(f), torch.zeros(2), []
    for fail in (True, False, True):
        log = []
        seen.append([outcome(g, x, log, fail), log, x.clone()])
    return seen


@case("partial", max_graphs=1, min_ops=6)
def effects_around_a_failing_operator(opt):
    """When an operator fails on its data, earlier effects are kept once and later ones are not."""

    def f(x, index, log):
        log.append("before")
        x.add_(1)
        y = x.index_select(0, index)
        log.append("after")
        return y

    g, x, seen = opt(f), torch.zeros(2), []
    for i in (0, 5, 1):
        log = []
        seen.append([outcome(g, x, torch.tensor([i]), log), log, x.clone()])
    return seen


@case("partial", max_graphs=2, min_ops=6)
def effects_are_visible_at_a_break(opt):
    """Code that runs at a break sees earlier writes, and its own writes are seen after."""
    state = {"n": 0}

    class Spy:
        def __str__(self):
            state["n"] *= 10
            return f"n={state['n']}"

    def f(x, spy):
        state["n"] += 1
        x = x * state["n"]
        print(spy)
        return x + state["n"]

    g = opt(f)
    return [[g(torch.ones(2), Spy()) for _ in range(3)], state]


@case("whole")
def iterator_argument_is_advanced(opt):
    """Taking two items from the caller's iterator consumes exactly two."""
    g, items = opt(lambda it: next(it) - next(it)), iter(list(torch.randn(5, 2)))
    return [g(items), g(items), list(items)]


@case("partial", max_graphs=3, min_ops=12)
def python_random_is_drawn_on_every_call(opt):
    """Draws from `random` are not baked in and leave the generator where eager does."""

    def f(x):
        return x * random.random() + random.uniform(1, 2)

    g = opt(f)
    return [(g(torch.ones(2)), random.random()) for _ in range(6)]


@case("whole")
def inputs_and_outputs_are_freed(opt):
    """Neither compiling nor running keeps the call's tensors or objects alive."""

    class Holder:
        pass

    g, seen = opt(lambda x, holder: x * holder.t), []
    for _ in range(2):
        x, holder = torch.randn(2), Holder()
        holder.t = torch.randn(2)
        refs = [weakref.ref(o) for o in (x, holder, holder.t)] + [weakref.ref(g(x, holder))]
        del x, holder
        gc.collect()
        seen.append([ref() is None for ref in refs])
    return seen


@case("whole")
def repeated_stores_keep_the_order_of_keys_and_the_last_value(opt):
    equal_name = "".join(["fi", "rst"])

    def fill(x, table, other):
        for step in range(3):
            table["first"] = x + step
            table["second"] = step
            other["first"] = -step
        table["second"] = "before"
        del table["second"]
        table["second"] = "after"
        table["first"], table[equal_name], table["first"] = 1, 2, x * 2
        return x + 1

    optimized = opt(fill)
    shared = {"second": None}
    tables = [({}, {}), ({"second": 0}, {}), (shared, shared)]
    return [(optimized(torch.ones(2), *pair), pair) for pair in tables]


@case("whole")
def a_finalizer_sees_the_stores_that_came_before_it(opt):
    seen = []

    class Resource:
        def __del__(self):
            seen.append(table["state"])

    table = {"state": "open", "resource": Resource()}

    def close(x):
        table["state"] = "closing"
        table["resource"] = None
        table["state"] = "closed"
        return x + 1

    return opt(close)(torch.ones(2)), seen

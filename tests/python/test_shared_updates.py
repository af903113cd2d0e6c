"""CPython lets no thread in between the read and the write of `count += 1`. Nor may rewritten code."""

import os
import sys
import threading
import types

import pytest
import torch

import torchtrace

THREADS, CALLS = 4, 1000
in_module = 0


@pytest.fixture(autouse=True)
def frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(interval)


class Slots:
    __slots__ = ("count", "last")


def call_in_threads(function):
    start = threading.Barrier(THREADS)

    def work():
        start.wait()
        for _ in range(CALLS):
            function(torch.ones(2))

    threads = [threading.Thread(target=work) for _ in range(THREADS)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def without_a_graph(state, x):
    state.count += 1


def before_a_graph(state, x):
    state.count += 1
    return x * 2


def before_a_write(state, x):
    state.count += 1
    return x.mul_(state.count)


def after_a_write(state, x):
    x.mul_(2)
    state.count += 1


def after_a_write_with_a_branch(state, x):
    x.mul_(2)
    state.count += 1
    return x + 1 if state.count % 2 else x - 1


def after_a_break(state, x):
    x = x * 2
    os.sched_yield()
    state.count += 1
    return x


def after_freeing_a_tensor(state, x):
    state.last = x * 2
    state.count += 1


def after_freeing_a_slot(state, x):
    state.slots.last = x * 2
    state.count += 1


def after_freeing_a_gradient(state, x):
    state.weight.grad = x * 2
    state.count += 1


def after_a_print(state, x):
    print("called", flush=True)
    state.count += 1
    return x * 2


def beside_text_of_a_tensor(state, x):
    text = f"{x * 2}"
    state.count += 1
    return text


def beside_garbage(state, x):
    ring = [x * 2, [], [], []]
    ring.append(ring)
    state.count += 1
    return ring


@pytest.mark.parametrize("backend", ["eager", "native"])
@pytest.mark.parametrize(
    "update",
    [
        without_a_graph,
        before_a_graph,
        before_a_write,
        after_a_write,
        after_a_write_with_a_branch,
        after_a_break,
        after_freeing_a_tensor,
        after_freeing_a_slot,
        after_freeing_a_gradient,
        after_a_print,
        beside_text_of_a_tensor,
        beside_garbage,
    ],
)
def test_no_count_is_lost(update, backend):
    state = types.SimpleNamespace(count=0, slots=Slots(), weight=torch.ones(2, requires_grad=True))
    optimized = torchtrace.optimize(backend)(update)
    call_in_threads(lambda x: optimized(state, x))
    assert state.count == THREADS * CALLS
    assert update is without_a_graph or sum(stub.calls for stub in torchtrace.stubs(optimized)) > CALLS


@pytest.mark.parametrize("writes", [False, True])
def test_only_one_thread_sets_a_default(writes):
    state = types.SimpleNamespace()

    def claim(x):
        x = x.mul_(2) if writes else x * 2
        return state.owners.setdefault("owner", x)

    def work(x):
        start.wait()
        winners.append(optimized(x))

    def end_round():
        counts.add(len(set(map(id, winners))))
        winners.clear()
        state.owners = {}

    winners, counts = [], set()
    optimized, start = torchtrace.optimize()(claim), threading.Barrier(THREADS, end_round)
    call_in_threads(work)
    assert counts == {0, 1}


def test_no_update_is_lost_wherever_it_is_kept():
    global in_module
    in_module = in_cell = 0
    in_dict, in_list, in_slots = {"count": 0.0, "marks": ""}, [0], Slots()
    in_slots.count = 0

    class InClass:
        count = 0

    def update(x):
        global in_module
        nonlocal in_cell
        in_module += 1
        in_cell += 1
        in_dict["count"] += 1
        in_list[0] += 1
        in_slots.count += 1
        InClass.count += 1
        return x * 2

    def mark(x):
        x.mul_(2)
        in_dict["marks"] += "."

    call_in_threads(torchtrace.optimize()(update))
    call_in_threads(torchtrace.optimize()(mark))
    counts = [in_module, in_cell, in_dict["count"], in_list[0], in_slots.count, InClass.count]
    assert [*counts, len(in_dict["marks"])] == [THREADS * CALLS] * 7

"""Graphs that fail, are interrupted or meet another thread after they have done something for good."""

import collections
import contextlib
import enum
import io
import os
import signal
import threading
import traceback
import types
import weakref
from unittest import mock

import torch
import torch.nn.functional as F
from harness import case, opaque_call, outcome
from torch import nn

LARGE = 70_000
BAD, GOOD = torch.tensor([9]), torch.tensor([1])
operator_calls = []
in_kernel = types.SimpleNamespace(action=None)


@torch.library.custom_op("failures::counted", mutates_args=())
def counted(x: torch.Tensor) -> torch.Tensor:
    operator_calls.append(1)
    return x + 1


@torch.library.custom_op("failures::meanwhile", mutates_args=())
def meanwhile(x: torch.Tensor) -> torch.Tensor:
    """Has something happen at a known point of a graph."""
    in_kernel.action()
    return x.clone()


counted.register_fake(torch.empty_like)
meanwhile.register_fake(torch.empty_like)


def signal_later(error):
    """Makes `meanwhile` leave a signal pending, whose handler raises once the kernel has returned."""

    def handler(_, frame):
        if any(each.f_code.co_name == "meanwhile" for each, _ in traceback.walk_stack(frame)):
            signal.setitimer(signal.ITIMER_REAL, 0.002)
        else:
            raise error

    signal.signal(signal.SIGALRM, handler)
    in_kernel.action = lambda: os.kill(os.getpid(), signal.SIGALRM)


def side_by_side(count, work):
    """Runs `work` in that many threads, all of which are inside `meanwhile` at the same time."""
    in_kernel.action, results = threading.Barrier(count, timeout=20).wait, []
    threads = [threading.Thread(target=lambda: results.append(work())) for _ in range(count)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return results


# Errors


@case("any")
def error_after_a_write_reaches_its_handler(opt):
    """An error about overlapping arguments is caught by the function's own except, after an earlier write."""

    def f(steps, target, source):
        steps.add_(1)
        try:
            return target.copy_(source)
        except RuntimeError:
            return target.copy_(source.clone())

    steps, x = torch.zeros(()), torch.arange(4.0)
    return [outcome(opt(f), steps, x[1:], x[:3]), steps, x]


@case("any")
def append_before_a_large_write_and_an_error_is_kept(opt):
    """What the function appended before it wrote a large tensor and failed stays in the list."""

    def f(started, cache, x, index):
        started.append("step")
        cache.add_(1)
        return x[index]

    started = []
    return [outcome(opt(f), started, torch.zeros(LARGE), torch.ones(4), torch.tensor([9])), started]


@case("any")
def operator_before_an_error_runs_once(opt):
    """A custom operator that comes before a bad index is called once."""
    operator_calls.clear()
    result = outcome(opt(lambda x, index: counted(x)[index]), torch.ones(4), torch.tensor([9]))
    return [result, len(operator_calls)]


@case("any")
def custom_operator_effect_is_seen(opt):
    """Python state that a custom operator changes is seen by the code after it."""
    operator_calls.clear()
    return opt(lambda x: counted(x) * len(operator_calls))(torch.ones(2))


@case("any")
def failing_print_enters_and_leaves_its_block(opt):
    """A with block around a print to a closed stream is entered and left."""
    events = []

    class Block:
        def __enter__(self):
            events.append("enter")

        def __exit__(self, *error):
            events.append("exit")

    def f(x, stream):
        with Block():
            print("step", file=stream)
            return x + 1

    stream = io.StringIO()
    stream.close()
    return [outcome(opt(f), torch.ones(2), stream), events]


@case("any")
def failing_print_stops_later_writes(opt):
    """A tensor is not written after a print that its stream can't encode."""

    def f(x, stream):
        print("caf\u00e9", file=stream)
        return x.add_(1)

    x = torch.ones(2)
    return [outcome(opt(f), x, io.TextIOWrapper(io.BytesIO(), encoding="ascii")), x]


@case("any")
def formatting_error_reaches_its_handler(opt):
    """Formatting an infinite tensor with %d raises where the function can catch it."""

    def f(x):
        try:
            return "%d" % (x / 0)
        except OverflowError:
            return "overflow"

    return outcome(opt(f), torch.ones(()))


@case("any")
def failed_print_leaves_the_with_block(opt):
    stream = io.StringIO()

    def f(x):
        with torch.no_grad():
            print("seen", file=stream)
            return x + 1

    g = opt(f)
    g(torch.ones(2))
    stream.close()
    return outcome(g, torch.ones(2)), torch.is_grad_enabled()


@case("whole")
def handler_sees_a_temporary_that_the_graph_has_no_use_for(opt):
    def f(cache, index):
        before = cache * 2 + 1
        cache.add_(1)
        try:
            return (before + 1).sum() + cache[index]
        except IndexError:
            return before

    g, cache = opt(f), torch.arange(4.0)
    return [g(cache, GOOD), g(cache, BAD), g(cache, GOOD), cache]


@case("whole")
def tensor_that_was_stored_and_taken_back_stays_stored(opt):
    def f(stack, cache, index):
        stack.append(cache.sin() + 1)
        cache.mul_(2)
        picked = cache[index]
        return stack.pop() + picked

    g, stack, cache = opt(f), [], torch.arange(4.0)
    return [g(stack, cache, GOOD), outcome(g, stack, cache, BAD), stack, cache]


@case("whole")
def many_tensors_are_kept_for_a_handler(opt):
    def f(x, index):
        steps = []
        try:
            for step in range(600):
                steps.append(x * step)
                x.add_(1)
                if step == 555:
                    x = x[index]
        except IndexError:
            return torch.stack(steps)
        return x

    return opt(f)(torch.ones(2), BAD)


@case("whole")
def generator_cleans_up_after_a_write_and_an_error(opt):
    events = []

    @contextlib.contextmanager
    def noted():
        try:
            with torch.no_grad():
                yield
        finally:
            events.append("left")

    def f(x, index):
        with noted():
            x.add_(1)
            return x[index]

    x = torch.ones(2)
    return [outcome(opt(f), x, BAD), events, x]


@case("partial", max_graphs=1, min_ops=2)
def dropped_generator_is_closed_before_the_block_around_it(opt):
    def batches(x):
        with torch.no_grad():
            yield x

    def f(x, index):
        with torch.no_grad():
            for batch in batches(x):
                batch[index] = batch.sum()

    return outcome(opt(f), torch.ones(2), BAD)


@case("whole")
def bad_label_after_batch_norm_updates_statistics_once(opt):
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout())

    def f(x, labels):
        with torch.autocast("cpu"):
            return F.cross_entropy(model(x), labels)

    failed = outcome(opt(f), torch.randn(2, 3), torch.tensor([0, 9]))
    return [failed, model.state_dict(), torch.is_autocast_enabled("cpu")]


@case("whole")
def error_after_a_write_has_the_lines_and_variables_of_its_frames(opt):
    def pick(rows, index):
        return rows[index]

    def f(x, index):
        x.add_(1)
        return pick(x * 2, index)

    try:
        opt(f)(torch.ones(2), BAD)
    except IndexError as error:
        frames = [
            each for each in traceback.walk_tb(error.__traceback__) if each[0].f_code.co_filename == __file__
        ]
        return [(frame.f_code.co_name, line) for frame, line in frames], frames[-1][0].f_locals["index"]


@case("any")
def failing_print_keeps_what_was_appended(opt):
    def f(x, events, stream):
        events.append("before")
        print(x + 1, file=stream)
        events.append("after")

    events, stream = [], io.StringIO()
    stream.close()
    return [outcome(opt(f), torch.ones(2), events, stream), events]


# Signals


def long_work(x):
    for _ in range(100):
        x = (x @ x).tanh()
    return x


@case("whole")
def interrupt_reaches_its_handler(opt):
    def f(x, events):
        start = x.sum()
        try:
            x = long_work(meanwhile(x))
        except KeyboardInterrupt:
            events.append("caught")
            return start
        return x + 1

    events = []
    signal_later(KeyboardInterrupt)
    return [opt(f)(torch.randn(400, 400), events), events]


@case("partial", max_graphs=1, min_ops=204)
def timeout_leaves_no_grad_and_runs_finally(opt):
    def f(x, events):
        try:
            with torch.no_grad():
                x = long_work(meanwhile(x))
                return x + 1 if x.sum() > 0 else x
        finally:
            events.append("finally")

    events = []
    signal_later(TimeoutError)
    return [outcome(opt(f), torch.randn(400, 400), events), events]


# Threads


@case("partial", max_graphs=1, min_ops=8)
def threads_take_different_jobs(opt):
    jobs = collections.deque(torch.full((2,), float(number)) for number in range(4))
    take = opt(lambda: meanwhile(jobs.popleft())[0])
    return sorted(side_by_side(4, lambda: take().item()))


@case("partial", max_graphs=2, min_ops=2)
def threads_draw_different_tickets(opt):
    """While the number is a constant, a thread that is overtaken runs in CPython. All but one may be."""
    office = types.SimpleNamespace(tickets=0)

    def serve(x):
        office.tickets += 1
        return meanwhile(x * office.tickets)

    g = opt(serve)
    return sorted(side_by_side(4, lambda: g(torch.ones(())).item())), office.tickets


@case("whole")
def threads_lose_no_counts(opt):
    counts = {"done": 0}

    def work(x):
        x = meanwhile(x)
        counts["done"] += 1
        return x

    g = opt(work)
    side_by_side(4, lambda: [g(torch.ones(2)) for _ in range(3)])
    return counts


# Changes between calls


@case("any")
def finalizers_run_when_their_holders_are_let_go(opt):
    events = []

    class Handle:
        def __del__(self):
            events.append("freed")

    class Watched:
        pass

    owner = types.SimpleNamespace(nested=[{"a": Handle()}], members={Handle()}, watched=Watched())
    weakref.finalize(owner.watched, events.append, "called back")

    def f(x):
        owner.nested = None
        x = x * 10 + len(events)
        owner.members.clear()
        x = x * 10 + len(events)
        owner.watched = None
        return x * 10 + len(events)

    return opt(f)(torch.ones(2))


@case("any")
def local_has_a_finalizer_only_on_a_later_call(opt):
    events = []

    class Handle:
        def __del__(self):
            events.append("freed")

    def f(x, makers):
        held = next(makers)
        opaque_call()
        del held
        return x + len(events)

    g, makers = opt(f), (make() for make in (object, Handle))
    return [g(torch.ones(2), makers), g(torch.ones(2), makers)]


@case("any")
def method_added_to_an_enum_is_used(opt):
    class Mode(enum.Enum):
        TRAIN = 1

    g = opt(lambda x: (x + 1, f"{Mode.TRAIN}", repr([Mode.TRAIN])))
    first = g(torch.ones(2))
    Mode.__repr__ = Mode.__str__ = lambda self: "training"
    return [first, g(torch.ones(2))]


@case("any")
def patch_of_the_c_functions_behind_dropout_is_used(opt):
    g, x = opt(lambda t: F.dropout(t)), torch.ones(8)
    before = g(x)
    with mock.patch.object(torch._VF, "dropout", lambda t, *_: t * 3):
        patched = g(x)
    return [before, patched, g(x)]

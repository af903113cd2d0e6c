"""Threads, fork, signals and interpreter exit. Each test must leave the hook as it found it."""

import _thread
import collections
import contextlib
import ctypes
import faulthandler
import functools
import gc
import itertools
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import torchtrace

X = torch.arange(1.0, 4.0)

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


def is_hooked():
    api = ctypes.PyDLL(None)
    api.PyInterpreterState_Get.restype = api._PyInterpreterState_GetEvalFrameFunc.restype = ctypes.c_void_p
    current = api._PyInterpreterState_GetEvalFrameFunc(ctypes.c_void_p(api.PyInterpreterState_Get()))
    return current != ctypes.cast(api._PyEval_EvalFrameDefault, ctypes.c_void_p).value


@pytest.fixture(scope="module", autouse=True)
def watchdog():
    faulthandler.dump_traceback_later(600, exit=True, file=sys.__stderr__)
    time.sleep(0.1)  # AddressSanitizer can hang a child that is forked while a thread starts
    yield
    faulthandler.cancel_dump_traceback_later()


@pytest.fixture(autouse=True)
def ends_cleanly():
    yield
    assert not is_hooked()
    assert gc.isenabled()
    assert torch.is_grad_enabled()


@pytest.fixture
def busy_switching():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


def branching(x):
    x = x.sin() + 1
    with torch.no_grad():
        if x.sum() > 0:
            x = x * 2
    return x - 1


def in_threads(work, count=8):
    start = threading.Barrier(count)

    def run(index):
        start.wait()
        return work(index)

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(run, range(count)))


def exit_code_of(work):
    """Runs `work` in a forked child, which fails if it raises or hangs."""
    if (child := os.fork()) == 0:
        code = 1
        try:
            signal.alarm(60)
            torch.set_num_threads(1)
            work()
            code = 0
        finally:
            os._exit(code)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def test_the_hook_is_on_only_in_a_block():
    with torchtrace.optimize():
        assert is_hooked()


@pytest.mark.usefixtures("busy_switching")
def test_eight_threads_compile_each_graph_once():
    def slow_backend(gm, example_inputs):
        time.sleep(0.02)
        return gm.forward

    optimized = torchtrace.optimize(slow_backend)(branching)
    results = in_threads(lambda index: [optimized(X + index) for _ in range(20)])
    torch.testing.assert_close(results, [[branching(X + index)] * 20 for index in range(8)])
    assert [stub.calls for stub in torchtrace.stubs() if stub.graph] == [160, 160]


@pytest.mark.usefixtures("busy_switching")
@pytest.mark.parametrize("backend", ["native", "eager"])
def test_eight_threads_call_compile_reset_and_collect(backend):
    optimizer = torchtrace.optimize(backend, dynamic=False)
    optimized = optimizer(branching)

    def work(index):
        for step in range(13):
            x = torch.ones(1 + (index + step) % 3)
            with optimizer if index % 2 else contextlib.nullcontext():
                torch.testing.assert_close(optimized(x), branching(x))
            if index == 0:
                torchtrace.reset()
            if index == 1 and step % 12 == 0:
                gc.collect()
            assert all(stub.name for stub in torchtrace.stubs())

    in_threads(work)


@pytest.mark.slow
def test_a_backend_may_wait_for_a_thread_that_calls_the_function():
    def backend(gm, example_inputs):
        torch.testing.assert_close(in_threads(lambda index: optimized(X), 2), [X + 1] * 2)
        return gm.forward

    optimized = torchtrace.optimize(backend)(lambda x: x + 1)
    torch.testing.assert_close(optimized(X), X + 1)


@pytest.mark.parametrize("place", ["break", "backend", "graph", "callback"])
@pytest.mark.parametrize("in_block", [False, True])
def test_reset_during_a_call(place, in_block):
    def reset_in(here):
        if here == place:
            torchtrace.reset()
            gc.collect(0)

    def backend(gm, example_inputs):
        reset_in("backend")
        return lambda *inputs: reset_in("graph") or gm(*inputs)

    def program(x):
        for _ in range(3):
            x = branching(x)
            reset_in("break")
        return x

    expected, optimizer = program(X), torchtrace.optimize(backend)
    handle = torchtrace.on_stub(lambda stub: reset_in("callback"))
    try:
        with optimizer if in_block else contextlib.nullcontext():
            run = program if in_block else optimizer(program)
            results = [run(X), run(X)]
    finally:
        handle.remove()
    torch.testing.assert_close(results, [expected] * 2)
    torchtrace.reset()
    assert not [name for name in globals() if name.startswith(("__compiled_fn", "__resume_at"))]


def block_in_a_generator():
    with torchtrace.optimize("eager"):
        yield


@pytest.mark.parametrize(
    "close",
    [
        torchtrace.disable(lambda generator: generator.close()),
        torchtrace.optimize()(lambda generator: (X + 1, generator.close(), branching(X))),
    ],
)
def test_a_block_may_end_inside_another_call(close):
    generator = block_in_a_generator()
    next(generator)
    close(generator)
    count = len(torchtrace.stubs())
    branching(X)
    assert len(torchtrace.stubs()) == count


def test_blocks_may_end_out_of_order():
    graphs, generator = [], block_in_a_generator()
    next(generator)
    with torchtrace.optimize(lambda gm, inputs: graphs.append(gm) or gm.forward):
        generator.close()
        branching(X)
    assert len(graphs) == 2


def test_a_block_inside_an_optimized_function():
    def program(x):
        x = x + 1
        with torchtrace.optimize("eager"):
            x = branching(x)
        return x * 2

    optimized = torchtrace.optimize()(program)
    torch.testing.assert_close([optimized(X), optimized(X)], [program(X)] * 2)


def test_a_forked_child_uses_the_cache_and_adds_to_it():
    optimized = torchtrace.optimize()(branching)
    optimized(X)

    def child():
        torch.testing.assert_close(
            [optimized(X), optimized(X.double())], [branching(X), branching(X.double())]
        )
        assert [stub.calls for stub in torchtrace.stubs() if stub.graph] == [2, 2, 1, 1]

    assert exit_code_of(child) == 0


def test_fork_while_another_thread_traces():
    parent, has_started, may_finish = os.getpid(), threading.Event(), threading.Event()

    @torchtrace.allow_in_graph
    def stall(x):
        if os.getpid() == parent:
            has_started.set()
            may_finish.wait()
        return x + 1

    def child():
        assert gc.isenabled()
        torch.testing.assert_close(in_threads(lambda index: optimized(X), 1), [X + 1])
        assert [stub.calls for stub in torchtrace.stubs()] == [1]

    optimized = torchtrace.optimize()(lambda x: stall(x))
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(optimized, X)
        has_started.wait()
        code = exit_code_of(child)
        may_finish.set()
    assert code == 0
    torch.testing.assert_close(result.result(), X + 1)


class Samples(Dataset):
    def __init__(self):
        self.transform = torchtrace.optimize()(nn.Sequential(nn.Tanh(), nn.Softmax(0)))

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return self.transform(branching(X * index)), bool(torchtrace.stubs())


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
@pytest.mark.parametrize("in_block", [False, True])
def test_data_loader_workers(method, in_block):
    loader = DataLoader(Samples(), batch_size=None, num_workers=2, multiprocessing_context=method)
    with torchtrace.optimize() if in_block else contextlib.nullcontext():
        samples = list(loader)
    torch.testing.assert_close(
        samples, [[branching(X * index).tanh().softmax(0), True] for index in range(6)]
    )


@contextlib.contextmanager
def interrupted(error, after):
    def handler(number, frame):
        raise error

    previous = signal.signal(signal.SIGALRM, handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, after)
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


@pytest.mark.parametrize("error", [KeyboardInterrupt, TimeoutError])
def test_a_signal_ends_a_trace(error, monkeypatch):
    state = {"spins": True}

    @torchtrace.optimize()
    def spin(x):
        with torch.no_grad():
            while state["spins"]:
                pass
        return x + 1

    monkeypatch.setattr(torchtrace.config, "instruction_limit", sys.maxsize)
    with pytest.raises(error), interrupted(error, after=0.02):
        spin(X)
    state["spins"] = False
    torch.testing.assert_close(spin(X), X + 1)
    assert [stub.calls for stub in torchtrace.stubs()] == [1]


@pytest.mark.parametrize("backend", ["native", "eager"])
def test_an_interrupt_is_not_lost_at_any_moment(backend):
    net = nn.Sequential(nn.Linear(3, 3), nn.LayerNorm(3), nn.GELU())
    optimized = torchtrace.optimize(backend)(lambda x: net(x) if net(x).sum() > 0 else -net(x))
    expected = optimized(X)
    torchtrace.reset()
    start = time.perf_counter()
    optimized(X)
    duration = time.perf_counter() - start

    gc.disable()  # CPython drops an exception that is raised in a finalizer
    try:
        for step in range(1, 101):
            torchtrace.reset()
            with (
                pytest.raises(KeyboardInterrupt),
                interrupted(KeyboardInterrupt, after=duration * step / 100),
            ):
                optimized(X)
                for _ in range(5000):  # one long sleep would miss a signal that came just before it
                    time.sleep(0.001)
            assert not is_hooked()
            torch.testing.assert_close(optimized(X), expected)
    finally:
        gc.enable()


def test_an_interrupt_while_waiting_to_generate_code_blocks_no_other_thread():
    optimized = torchtrace.optimize("eager")(lambda x: x + 1)
    optimized(X)
    gm = torchtrace.stubs(optimized)[0].graph
    is_generating = threading.Event()

    def interrupt_once(body):
        if not is_generating.is_set():
            is_generating.set()
            time.sleep(0.2)
            _thread.interrupt_main(signal.SIGALRM)  # it doesn't wake that thread, so it comes after the wait
        return body

    gm.graph.on_generate_code(lambda _: interrupt_once)
    first, later = (threading.Thread(target=gm.recompile, daemon=True) for _ in range(2))
    with pytest.raises(KeyboardInterrupt), interrupted(KeyboardInterrupt, after=10):
        first.start()
        is_generating.wait()
        gm.recompile()
    first.join()
    later.start()
    later.join(10)
    assert not later.is_alive()


@pytest.mark.parametrize("kind", ["compiled", "resume"])
def test_an_exception_in_a_stub_callback_reaches_the_caller(kind):
    def callback(stub):
        if stub.kind == kind:
            raise LookupError(stub.name)

    optimized, handle = torchtrace.optimize()(branching), torchtrace.on_stub(callback)
    try:
        with pytest.raises(LookupError, match=f"__{kind}"):
            optimized(X)
    finally:
        handle.remove()
    torch.testing.assert_close(optimized(X), branching(X))
    assert all(stub.name in globals() for stub in torchtrace.stubs())


EXIT = """
import atexit, os, sys, threading, time, torch, torchtrace

def branching(x):
    return x * 2 if (x + 1).sum() > 0 else x

def nap():
    time.sleep(0.001)

def at_a_break(x):
    return x + 1, nap()

def compile_again(x):
    torchtrace.optimize(lambda gm, inputs: nap() or gm.forward)(branching)(x)

def bystander(x):
    while True:
        nap()

def forever(function):
    while True:
        function(x)

class Last:
    def __del__(self, sleep=time.sleep, write=os.write):
        sleep(0.2)  # the daemon threads wake up in the midst of finalization
        write(1, b" %.1f" % self.call(self.x).sum().item())

x = torch.ones(2)
optimized = torchtrace.optimize()(branching)
optimized(x)
stubs, graphs = torchtrace.stubs(), [stub.graph for stub in torchtrace.stubs()]
torchtrace.on_stub(lambda stub: None)
atexit.register(lambda: print(optimized(x.double()).sum().item(), flush=True))
sys.last = Last()
sys.last.call, sys.last.x = optimized, x

torchtrace.optimize().__enter__()
for work in (optimized, torchtrace.optimize()(at_a_break), compile_again, bystander):
    threading.Thread(target=forever, args=(work,), daemon=True).start()
time.sleep(0.2)
"""


def test_exit_with_live_stubs_an_open_block_and_daemon_threads():
    done = subprocess.run([sys.executable, "-c", EXIT], capture_output=True, text=True, timeout=100)
    assert (done.returncode, done.stdout.split(), done.stderr) == (0, ["4.0", "4.0"], "")


def recurse(x, depth):
    return recurse(x + 1, depth + 1)


def recurse_through_a_break(x, depth):
    return recurse_through_a_break(x + 1, depth + 1) if x.sum() > 0 else x


@torchtrace.optimize()
def recurse_through_optimize(x, depth):
    return recurse_through_optimize(x + 1, depth + 1) if x.sum() > 0 else x


def recurse_in_a_block(x, depth):
    with torchtrace.optimize():
        recurse_through_a_break(x, depth)


@pytest.mark.filterwarnings("ignore:.*a limit was reached")
@pytest.mark.parametrize("stack_size", [pytest.param(0, marks=pytest.mark.slow), 512 * 1024])
@pytest.mark.parametrize(
    "function",
    [
        torchtrace.optimize()(recurse),
        torchtrace.optimize()(recurse_through_a_break),
        recurse_through_optimize,
        recurse_in_a_block,
    ],
    ids=lambda function: function.__name__,
)
def test_endless_recursion_raises(function, stack_size):
    def child():
        sys.setrecursionlimit(30_000)
        torchtrace.config.inline_depth_limit = sys.maxsize if function.__name__ == "recurse" else 16
        threading.stack_size(stack_size)
        with pytest.raises(RecursionError):
            in_threads(lambda index: function(X, 0), 1)

    assert exit_code_of(child) == 0


def stopped_in_blocks(x, events, fails):
    try:
        with torch.no_grad():
            x = x + 1
            torchtrace.graph_break()
            if fails:
                os.stat("")
            return x * 2
    except Exception:
        events.append("except")
        return x * 3
    finally:
        events.append("finally")


@pytest.mark.parametrize("fails", [False, True], ids=["after a break", "at a handler"])
@pytest.mark.parametrize("moment", ["compiling", "running"])
@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
def test_a_failure_between_graphs_leaves_the_blocks_around_it(error, moment, fails):
    def fail(*_):
        raise error

    def backend(gm, example_inputs):
        if "mul" not in gm.code:
            return gm.forward
        return fail() if moment == "compiling" else fail

    events = []
    optimized = torchtrace.optimize(backend)(lambda x: stopped_in_blocks(x, events, fails))
    with pytest.raises(torchtrace.BackendError if (error, moment) == (ValueError, "compiling") else error):
        optimized(X)
    assert events == ["finally"]
    assert torch.is_grad_enabled()


def branch_ends_a_with(x, events):
    with contextlib.ExitStack() as stack, torch.no_grad():
        stack.callback(events.append, "left")
        if x.sum() > 100:
            x = x + 1
    return x * 2


def loop_ends_a_try(x, events):
    try:
        while x.sum() > 100:
            x = x + 1
    finally:
        events.append("left")
    return x * 2


def branch_ends_a_handler(x, events):
    try:
        os.stat("")
    except OSError:
        events.append("left")
        if x.sum() > 100:
            x = x + 1
    return x * 2


def call_precedes_a_try(x, events):
    os.sched_yield()
    try:
        return x * 2
    finally:
        events.append("left")


@torchtrace.disable
def untraced_word():
    return "left"


def assignment_precedes_a_try(x, events):
    word = untraced_word()
    try:
        return x * 2
    finally:
        events.append(word)


def everything_is_caught(x, events):
    try:
        os.sched_yield()
        return x * 2
    except BaseException:
        events.append("left")


@pytest.mark.parametrize(
    "program",
    [
        branch_ends_a_with,
        loop_ends_a_try,
        branch_ends_a_handler,
        call_precedes_a_try,
        assignment_precedes_a_try,
        everything_is_caught,
    ],
)
def test_a_failure_at_the_edge_of_a_block_leaves_it(program):
    events = []
    with pytest.raises(torchtrace.BackendError):
        torchtrace.optimize(lambda gm, _: None if "mul" in gm.code else gm.forward)(program)(X, events)
    assert events == ["left"]
    assert torch.is_grad_enabled()
    assert sys.exc_info()[1] is None


@pytest.mark.parametrize("kind", [list, collections.deque])
def test_what_another_thread_does_to_a_queue_during_a_graph_is_kept(kind):
    queue = kind("ab")

    def with_other_thread(action):
        return torchtrace.optimize(lambda gm, _: lambda *inputs: (action(), gm.forward(*inputs))[1])

    @with_other_thread(lambda: queue.__delitem__(0))
    def produce(x):
        queue.append("c")
        return x + 1

    @with_other_thread(lambda: queue.append("d"))
    def consume(x):
        item = queue[0]
        del queue[0]
        return x + 1, item

    produce(X)
    assert [*queue] == ["b", "c"]
    assert consume(X)[1] == "b"
    assert [*queue] == ["c", "d"]


@pytest.mark.parametrize("error", [KeyboardInterrupt, TimeoutError])
@pytest.mark.parametrize("breaks", [True, False])
def test_a_signal_during_a_graph_leaves_no_block_open(error, breaks):
    events = []

    def backend(gm, example_inputs):
        """Sends the signal from C as the graph ends, so that no Python runs before the graph has returned."""
        compiled = torchtrace.lookup_backend("native")(gm, example_inputs)
        outputs = compiled(*example_inputs)
        sending = map(_thread.interrupt_main, [signal.SIGUSR1])
        return functools.partial(next, itertools.chain(filter(None, sending), itertools.repeat(outputs)))

    def function(x):
        try:
            with torch.no_grad():
                y = x + 1
                events.append("computed")
                if breaks:
                    os.sched_yield()
                    events.append("went on")
                return y
        finally:
            events.append("finally")

    def handler(*_):
        raise error

    before = signal.signal(signal.SIGUSR1, handler)
    try:
        with pytest.raises(error):
            torchtrace.optimize(backend)(function)(torch.ones(2))
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert (events, torch.is_grad_enabled()) == (["computed", "finally"], True)

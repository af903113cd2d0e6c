"""The frame hook, with handlers written in Python."""

import asyncio
import os
import sys
import threading
import weakref

import pytest

from torchtrace import _C


def is_installed():
    return _C._hook_state()["installed"]


def decline(function, arguments):
    return NotImplemented


def offered(run):
    """The names and arguments of this file's frames that `run` causes."""
    seen = []

    def handler(function, arguments):
        if function.__module__ == __name__ and function is not run:
            seen.append((function.__name__, arguments))
        return NotImplemented

    _C._call_with_handler(handler, run)
    return seen


def leaf(value):
    return value


def branch(value):
    return leaf(value)


def answer_for_leaf(function, arguments):
    return "answered" if function is leaf else NotImplemented


def test_arguments_are_bound():
    def function(cell, b=2, *args, key=3, **kwargs):
        return lambda: cell

    assert offered(lambda: function(1, 5, 6, other=7)) == [("function", (1, 5, 3, (6,), {"other": 7}))]


def test_many_arguments():
    wide = eval("lambda " + ",".join(f"a{i}" for i in range(40)) + ": None")
    assert offered(lambda: wide(*range(40))) == [("<lambda>", tuple(range(40)))]


def test_only_plain_functions_are_offered():
    def generator():
        try:
            yield leaf(1)
        except KeyError:
            yield leaf(2)

    async def coroutine():
        return leaf(3)

    def run():
        running = generator()
        next(running)
        running.throw(KeyError())
        asyncio.run(coroutine())
        exec("class Body: leaf(4)", globals(), {})

    assert offered(run) == [("leaf", (value,)) for value in (1, 2, 3, 4)]


@pytest.mark.parametrize("raises", [False, True])
def test_a_replaced_frame_is_cleaned_up(raises):
    class Argument:
        pass

    def handler(function, arguments):
        if function is leaf and raises:
            raise KeyError
        return answer_for_leaf(function, arguments)

    def descend(depth):
        """Some depth puts the replaced frame at the start of a chunk of CPython's frame stack."""
        argument = Argument()
        alive = weakref.ref(argument)
        try:
            assert leaf(argument) == "answered"
        except KeyError:
            assert raises
        del argument
        assert alive() is None
        return depth and descend(depth - 1)

    before = sys.getrefcount(leaf), sys.getrefcount(leaf.__code__)
    _C._call_with_handler(handler, lambda: descend(400))
    after = sys.getrefcount(leaf), sys.getrefcount(leaf.__code__)
    assert after == before


def test_calls_specialized_earlier_are_offered():
    for _ in range(1000):
        branch(1)
    assert _C._call_with_handler(answer_for_leaf, lambda: branch(1)) == "answered"


def test_installed_only_while_there_is_a_handler():
    def nested():
        return is_installed(), _C._call_with_handler(None, is_installed), is_installed()

    assert _C._call_with_handler(decline, nested) == (True, False, True)
    assert not is_installed()


def test_call_unhooked_skips_one_frame():
    def countdown(n):
        return n and countdown(n - 1)

    def after_failed_binding():
        with pytest.raises(TypeError):
            _C._call_unhooked(leaf)
        leaf(1)

    assert offered(lambda: _C._call_unhooked(countdown, 2)) == [("countdown", (1,)), ("countdown", (0,))]
    assert offered(after_failed_binding) == [("leaf", (1,))]


def in_thread(function):
    results = []
    thread = threading.Thread(target=lambda: results.append(function()))
    thread.start()
    thread.join()
    return results[0]


def test_other_threads_keep_their_own_handlers():
    def run():
        own = in_thread(lambda: _C._call_with_handler(decline, lambda: branch(1)))
        return in_thread(lambda: branch(2)), own, branch(3)

    assert _C._call_with_handler(answer_for_leaf, run) == (2, 1, "answered")


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_forgets_other_threads():
    def fork():
        child = os.fork()
        if child == 0:
            os._exit(int(is_installed()))
        return os.waitpid(child, 0)[1]

    assert _C._call_with_handler(decline, lambda: in_thread(fork)) == 0


def test_a_trace_functions_own_calls_are_not_offered():
    def trace(frame, event, arg):
        leaf("tracing")

    def run():
        previous = sys.gettrace()
        sys.settrace(trace)
        try:
            leaf(_C._hook_state()["debugged"])
        finally:
            sys.settrace(previous)

    assert offered(run) == [("leaf", (True,))]
    assert not _C._hook_state()["debugged"]


def recurse():
    return recurse()


def delegate():
    yield from delegate()


@pytest.mark.parametrize("run", [recurse, lambda: next(delegate())], ids=["function", "generator"])
@pytest.mark.parametrize("where", [lambda run: run(), in_thread], ids=["main thread", "other thread"])
def test_deep_recursion_raises(run, where):
    def overflows():
        with pytest.raises(RecursionError):
            run()

    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(1_000_000)
    try:
        _C._call_with_handler(decline, lambda: where(overflows))
    finally:
        sys.setrecursionlimit(limit)


def test_the_stack_is_low_before_it_is_full():
    def descend():
        return _C._hook_state()["stack_low"] or descend()

    assert not _C._hook_state()["stack_low"]
    limit, size = sys.getrecursionlimit(), threading.stack_size(512 * 1024)
    sys.setrecursionlimit(1_000_000)
    try:
        assert in_thread(lambda: _C._call_with_handler(decline, descend))
    finally:
        sys.setrecursionlimit(limit)
        threading.stack_size(size)


def test_dynamo_inside_and_outside():
    torch = pytest.importorskip("torch")
    eval_frame = pytest.importorskip("torch._C._dynamo.eval_frame")
    compiled = torch.compile(lambda x: x + 1, backend="eager")
    compiled(torch.ones(1))

    def around_dynamo():
        return branch(1), compiled(torch.ones(1)).item(), branch(1)

    assert _C._call_with_handler(answer_for_leaf, around_dynamo) == ("answered", 2, "answered")
    assert not is_installed()

    # False installs Dynamo's hook without letting it compile.
    previous = eval_frame.set_eval_frame(False)
    try:
        inside = _C._call_with_handler(answer_for_leaf, lambda: branch(1))
    finally:
        eval_frame.set_eval_frame(previous)
    assert inside == "answered"
    assert not is_installed()


def test_dynamo_puts_back_a_hook_that_is_no_longer_wanted():
    eval_frame = pytest.importorskip("torch._C._dynamo.eval_frame")
    previous = _C._call_with_handler(decline, lambda: eval_frame.set_eval_frame(False))
    try:
        under_dynamo = _C._call_with_handler(answer_for_leaf, lambda: branch(1))
    finally:
        eval_frame.set_eval_frame(previous)
    assert under_dynamo == "answered"
    assert not is_installed()

"""What is dropped is freed, and what repeats takes no more memory."""

import ctypes
import gc
import sys
import textwrap
import weakref

import pytest
import torch
from torch import nn

import torchtrace

X = torch.ones(3)
BACKENDS = ["native", "eager"]


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    gc.freeze()
    yield
    gc.unfreeze()


def collect():
    """Twice, since what a weak reference's callback lets go of waits for the next collection."""
    gc.collect()
    gc.collect()


def assert_freed(make):
    """`make` returns the objects to watch, and must leave stubs behind."""
    references = [weakref.ref(watched) for watched in make()]
    collect()
    assert [reference() for reference in references] == [None] * len(references)
    assert torchtrace.stubs() == []


def run_source(source, **names):
    namespace = {"torch": torch, "torchtrace": torchtrace, "X": X, "WEIGHT": torch.ones(3), **names}
    exec(textwrap.dedent(source), namespace)
    assert torchtrace.stubs()
    return namespace["f"], namespace["WEIGHT"], *(stub.graph for stub in torchtrace.stubs() if stub.graph)


BRANCHING = """
    class Scale:
        def apply(self, x):
            try:
                return x * WEIGHT if x.sum() > 0 else x
            finally:
                print(end="")

    def f(x):
        return Scale().apply(x + 1) + (lambda: WEIGHT)()
"""


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "use",
    [
        "torchtrace.optimize(backend)(f)(X)",
        "f = torchtrace.optimize(backend)(f); f(X)",
        "with torchtrace.optimize(backend): f(X)",
        "torchtrace.optimize(lambda gm, inputs: lambda *args: gm(*args))(f)(X)",
    ],
)
def test_a_namespace_made_by_exec(use, backend):
    assert_freed(lambda: run_source(f"{BRANCHING}\n    {use}", backend=backend))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_function_that_a_graph_calls(backend):
    source = """
        whole = torchtrace.allow_in_graph(lambda x: x.sin())
        f = torchtrace.optimize(backend)(lambda x: whole(x) * WEIGHT)
        f(X)
    """
    assert_freed(lambda: run_source(source, backend=backend))


class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(3, 3), nn.Tanh())
        self.runs = 0

    def forward(self, x):
        x = super().forward(x)
        return x * 2 if x.sum() > 0 else x

    def counting_backend(self, gm, example_inputs):
        def run(*inputs):
            self.runs += 1
            return gm(*inputs)

        return run


def replace_forward(net, backend):
    net.forward = torchtrace.optimize(backend)(net.forward)
    return net


@pytest.mark.parametrize("backend", [*BACKENDS, "counting_backend"])
@pytest.mark.parametrize("wrap", [lambda net, backend: torchtrace.optimize(backend)(net), replace_forward])
def test_a_model(wrap, backend):
    def make():
        net, x = Net(), torch.ones(3)
        result = wrap(net, getattr(net, backend, backend))(x)
        return net, net[0].weight, x, result, torchtrace.stubs()[0].graph

    assert_freed(make)


def test_a_model_whose_cache_was_reset():
    def make():
        net = Net()
        replace_forward(net, net.counting_backend)(X)
        torchtrace.reset()
        return [net]

    assert_freed(make)


def test_a_model_that_is_reset_while_it_compiles():
    def make():
        net = Net()
        torchtrace.optimize(lambda gm, inputs: torchtrace.reset() or net.counting_backend(gm, inputs))(net)(X)
        return [net]

    assert_freed(make)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_model_under_with(backend):
    net = Net()
    with torchtrace.optimize(backend):
        net(X)
    references = weakref.ref(net), weakref.ref(net[0].weight)
    del net
    collect()
    assert [reference() for reference in references] == [None, None]
    assert torchtrace.stubs(Net.forward)


def test_a_callable_without_weak_references():
    class Slotted:
        __slots__ = ("weight",)

        def __call__(self, x):
            return x * self.weight

    def make():
        scale = Slotted()
        scale.weight = torch.ones(3)
        torchtrace.optimize()(scale)(X)
        return [scale.weight]

    assert_freed(make)


def test_a_function_may_die_in_a_loop_over_its_globals():
    namespace = {"torchtrace": torchtrace, "X": X}
    exec("f = torchtrace.optimize()(lambda x: x + 1); f(X)", namespace)
    assert "__compiled_fn_1" in namespace
    for name in list(namespace):
        del namespace[name]
    assert (namespace, torchtrace.stubs()) == ({}, [])


def test_what_is_alive_keeps_its_cache():
    net = Net()
    f = run_source(f"{BRANCHING}\n    torchtrace.optimize()(f)(X)")[0]
    for _ in range(3):
        torchtrace.optimize(net.counting_backend)(net)(X)
        torchtrace.optimize()(f)(X)
        collect()
    assert (torchtrace.stubs(net)[0].calls, torchtrace.stubs(f)[0].calls) == (3, 4)


def test_functions_that_die_in_an_open_block_do_not_pile_up():
    with torchtrace.optimize():
        functions = [eval("lambda x: x + 1", {}) for _ in range(3)]
        for index in range(3):
            functions[index](X)
        assert len(torchtrace.stubs()) == 3
        del functions[1:]
        collect()
        functions[0](X)
    assert [(stub.name, stub.calls) for stub in torchtrace.stubs()] == [("__compiled_fn_1", 2)]


@pytest.mark.parametrize("how", ["decorator", "with"])
def test_a_new_backend_on_each_call_does_not_pile_up(how):
    def double(x):
        return x * 2

    kept = torchtrace.optimize("eager")(double)
    kept(X)
    for _ in range(100):
        optimizer = torchtrace.optimize(lambda gm, inputs: gm.forward)
        if how == "decorator":
            optimizer(double)(X)
        else:
            with optimizer:
                double(X)
    assert len(torchtrace.stubs()) == 1 + 64
    assert torchtrace.stubs()[0].name == "__compiled_fn_1"


class MallocInfo(ctypes.Structure):
    _fields_ = [("sizes", ctypes.c_size_t * 10)]


def memory_in_use():
    """In bytes, by C++ and large Python objects; and the number of small Python objects."""
    library = ctypes.CDLL(None)
    if not hasattr(library, "mallinfo2"):
        pytest.skip("needs glibc 2.33")
    library.mallinfo2.restype = MallocInfo
    collect()
    sizes = library.mallinfo2().sizes
    return sizes[4] + sizes[7], sys.getallocatedblocks()


def growth(work, count):
    """The lesser of two rounds: a leak shows in both, and one of CPython's tables doubling in only one."""
    rounds = []
    for _ in range(2):
        before = memory_in_use()
        for _ in range(count):
            work()
        rounds.append([now - then for now, then in zip(memory_in_use(), before, strict=True)])
    assert sum(size + 100 * blocks for size, blocks in rounds) < 20_000_000
    return min(rounds, key=lambda grown: grown[0] + 100 * grown[1])


STATE = {"calls": 0}


def step(x, scale, *, shift=1.5):
    STATE["calls"] += 1
    y = x * scale + shift
    return {"y": y, "pair": (x, [y])} if y.sum() > 0 else None


def counts(default, full):
    return pytest.mark.parametrize("count", [default, pytest.param(full, marks=pytest.mark.slow)])


@counts(10_000, 1_000_000)
@pytest.mark.parametrize("backend", BACKENDS)
def test_memory_is_flat_over_cached_calls(backend, count):
    optimized, x, scale = torchtrace.optimize(backend)(step), torch.ones(3), 2.25
    for _ in range(3):
        optimized(x, scale)
    watched = [x, scale, step, step.__code__, optimized, STATE, globals(), *torchtrace.stubs()]
    references = list(map(sys.getrefcount, watched))
    size, blocks = growth(lambda: optimized(x, scale), count)
    assert list(map(sys.getrefcount, watched)) == references
    assert size < 64_000
    assert blocks < 500


@counts(100, 2000)
@pytest.mark.parametrize("backend", BACKENDS)
def test_memory_is_flat_over_compiles_and_resets(backend, count):
    net = Net()

    def cycle():
        torchtrace.optimize(backend)(net)(X)
        with torchtrace.optimize(backend):
            step(X, 2)
        torchtrace.reset()

    cycle()
    collect()
    watched = [X, net, net[0].weight, step, step.__code__, Net.forward.__code__, STATE, globals()]
    references = list(map(sys.getrefcount, watched))
    size, blocks = growth(cycle, count)
    assert list(map(sys.getrefcount, watched)) == references
    assert size + 100 * blocks < 200_000

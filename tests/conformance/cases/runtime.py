"""The frame hook among threads, other optimized functions, coroutines and tracers."""

import asyncio
import copy
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from harness import case, opaque_call, outcome
from torch import nn


@case("whole")
def threads_share_one_function(opt):
    """Threads that race to compile each get their own data and grad mode."""
    g, start = opt(lambda x: ((x * 2).sin(), torch.is_grad_enabled())), threading.Barrier(4)

    def work(i):
        x = torch.full((3,), float(i), requires_grad=True)
        start.wait(30)
        with torch.set_grad_enabled(i % 2 == 0):
            return [g(x + n) for n in range(10)]

    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(work, range(4)))


@case("whole", max_graphs=1)
def code_outside_the_call_is_not_captured(opt):
    """The hook is off once the call has returned, even for a function it inlined."""

    def double(x):
        return x * 2

    g = opt(lambda x: double(x) + 1)
    return [g(torch.ones(2)), double(torch.ones(3, 3)), double(torch.arange(2)), g(torch.zeros(2))]


@case("whole", max_graphs=1)
def nested_optimized_functions(opt):
    """An optimized function called by another, or optimized twice, joins one graph."""
    inner = opt(lambda x: x.sin() + 1)
    outer = opt(opt(lambda x: inner(x * 2) * inner(x)))
    return [outer(torch.randn(3)) for _ in range(2)]


@case("partial", max_graphs=45, min_ops=206)
def recursion_through_the_optimized_function(opt):
    """The function re-enters itself to a depth that depends on data."""

    @opt
    def halve(x):
        if x.sum() < 1:
            return x
        return halve(x / 2) + x

    return [halve(torch.full((2,), start)) for start in (100.0, 0.1, 2.0**40)]


@case("whole", max_graphs=1)
def decorated_method(opt):
    """An optimized method binds self and keeps its name and docstring."""

    class Scaler:
        def __init__(self):
            self.k = torch.randn(2)

        @opt
        def apply(self, x):
            """Scales."""
            return x * self.k

    return [[Scaler().apply(torch.ones(2)) for _ in range(2)], Scaler.apply.__name__, Scaler.apply.__doc__]


@case("any")
def decorated_generator_and_coroutine(opt):
    """Generator and async functions stay lazy and give eager's results."""

    def generate(x):
        print("started")
        yield (yield x + 1) * x

    async def wait(x):
        await asyncio.sleep(0)
        return x * 2

    gen = opt(generate)(torch.ones(2))
    print("made")
    return [next(gen), gen.send(3), outcome(next, gen), asyncio.run(opt(wait)(torch.ones(2)))]


@case("any")
def with_a_trace_function_active(opt):
    """Under sys.settrace the results are right and the trace function stays installed."""

    def f(x):
        x = x + 1
        opaque_call()
        return x * 2

    def tracer(frame, event, arg):
        return tracer if frame.f_code.co_filename == __file__ else None

    g, before = opt(f), sys.gettrace()
    sys.settrace(tracer)
    try:
        return [g(torch.randn(2)), g(torch.randn(2)), sys.gettrace() is tracer]
    finally:
        sys.settrace(before)


@case("whole")
def deepcopy_of_an_optimized_model(opt):
    """A copy of an optimized model computes with its own parameters."""
    g, x = opt(nn.Sequential(nn.Linear(2, 2), nn.Tanh())), torch.randn(2)
    first = g(x)
    twin = copy.deepcopy(g)
    for parameter in twin.parameters():
        parameter.data.add_(1)
    return [first, twin(x), g(x)]


@case("partial", max_graphs=2, min_ops=2)
def wrong_arguments_raise_eagers_error(opt):
    """A call that does not match the signature raises the usual TypeError."""

    def f(x, *, k=1):
        return x * k

    g, x = opt(f), torch.ones(2)
    return [outcome(g), g(x), outcome(g, x, 2), outcome(g, x, j=2), g(x=x, k=3)]

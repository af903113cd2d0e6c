"""The edges of what everyday_python and everyday_pytorch capture, where a near miss would be wrong."""

import contextvars
import functools
import os
import random
import warnings

import numpy as np
import torch
import torch.nn.functional as F
from harness import case, opaque_call, outcome
from torch import nn
from torch._higher_order_ops import scan, while_loop
from torch.nn.attention import SDPBackend, sdpa_kernel


@case("whole", max_graphs=1)
def arrays_are_new_on_each_call(opt):
    def f(x):
        table = np.linspace(0, 1, x.shape[0], dtype=np.float32)[::-1].copy()
        return x * torch.tensor(table) + torch.FloatTensor(table), table, np.zeros(2), np.zeros(2)

    g = opt(f)
    first, second = g(torch.ones(3)), g(torch.ones(3))
    first[1][0] = first[2][0] = 5
    return [(t, *(array.tolist() for array in arrays)) for t, *arrays in (first, second)]


@case("any")
def array_changes_between_calls_and_inside(opt):
    table = np.ones(3)

    def f(x, shared):
        before = np.sum(table)
        shared.add_(1)
        after = np.sum(table)
        scratch = np.zeros(3)
        torch.from_numpy(scratch).add_(x)
        np.add(table, 1, table)
        return x * float(before) + float(after), scratch.tolist()

    g = opt(f)
    return [g(torch.ones(3), torch.from_numpy(table)) for _ in range(3)], table.tolist()


@case("any")
def numpy_warns_at_its_own_line(opt):
    g = opt(lambda x, rate: x * float(np.log(rate)))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = [g(torch.ones(2), rate) for rate in (2.0, 3.0, 0.0, 0.0, 4.0)]
    return results, [(str(each.message), os.path.basename(each.filename)) for each in caught]


@case("whole", max_graphs=1)
def random_numbers_come_in_eagers_order(opt):
    own = random.Random(3)
    g = opt(lambda x: x * random.gauss(0, 1) + own.randint(1, 9) - random.random() + own.gauss(1, 2))
    return [g(torch.ones(2)) for _ in range(5)], random.random(), own.random()


@case("whole", max_graphs=1)
def numpy_draws_and_random_sizes(opt):
    np.random.seed(0)
    own, columns = np.random.RandomState(1), np.array([2, 0])

    def f(x):
        mixed = x * np.random.beta(1, 1) + own.rand() + torch.from_numpy(np.random.randn(3)).float()
        return (
            mixed[columns].roll(random.randint(0, 3)),
            x[: random.randint(1, 3)],
            [x[i] for i in np.arange(2)],
        )

    g = opt(f)
    return [g(torch.randn(3)) for _ in range(6)], np.random.rand(), own.rand()


@case("whole", max_graphs=2)
def size_is_not_a_tuple(opt):
    @torch.compiler.allow_in_graph
    def count(x, size):
        return x * size.numel()

    g = opt(lambda x: (x.new(x.size()).zero_(), x.new(tuple(x.size())), count(x, x.shape)))
    return g(torch.ones(2, 3)), g(torch.ones(4, 3))


@case("partial", max_graphs=6, min_ops=109)
def random_number_decides_a_branch(opt):
    def f(x):
        for _ in range(4):
            if random.random() < 0.5:
                x = x * 2
        return x + 1

    g = opt(f)
    return [g(torch.ones(2)) for _ in range(40)], random.random()


@case("whole")
def graph_fails_after_a_random_number(opt):
    g = opt(lambda x, index: x[index] * random.random() + random.random())
    return [outcome(g, torch.ones(2), torch.tensor([i])) for i in (0, 5, 1)], random.random()


@case("whole", max_graphs=1)
def local_class_has_bases_properties_and_closures(opt):
    def f(x, gain):
        class Base(nn.Module):
            scale: float = gain * 2

            def forward(self, x):
                return x * self.scale

        class Shifted(Base):
            """Doc."""

            @property
            def shift(self):
                return x.sum()

            @staticmethod
            def half(value):
                return value / 2

            @classmethod
            def make(cls):
                return cls()

            def forward(self, x):
                return self.half(super().forward(x)) + self.shift

        Base.scale += 1
        return (
            Shifted.make()(x),
            Shifted.__name__,
            Shifted.__qualname__,
            Shifted.__doc__,
            issubclass(Shifted, Base),
        )

    g = opt(f)
    return [g(torch.randn(3), 1.5) for _ in range(3)]


@case("any")
def local_class_that_escapes_is_new_each_time(opt):
    def f(x):
        class Box:
            count = 0

            def get(self):
                return x + self.count

        Box.count += 1
        return Box()

    g = opt(f)
    one, other = g(torch.ones(2)), g(torch.zeros(2))
    return type(one) is type(other), one.get(), other.get()


class Key:
    def __init__(self, *parts):
        self.parts = list(parts)

    def __hash__(self):
        return hash(tuple(self.parts))

    def __eq__(self, other):
        return self.parts == other.parts


@case("any")
def key_changes_after_it_is_hashed(opt):
    def f(x, outer):
        key = Key(1)
        table = {key: 2.0, outer: 3.0}
        key.parts.append(2)
        outer.parts[0] += 1
        return x * table.get(Key(1, 2), 5.0), table

    g, outer = opt(f), Key(7)
    return [(y, [key in table for key in table]) for y, table in (g(torch.ones(2), outer) for _ in range(3))]


@case("whole", max_graphs=3)
def single_dispatch_sees_a_new_registration(opt):
    @functools.singledispatch
    def scale(value):
        return value * 2

    g = opt(lambda x: scale(x) + scale(3))
    first = g(torch.ones(2))
    scale.register(torch.Tensor, torch.sin)
    return first, g(torch.ones(2))


@case("any")
def context_variable_outlives_the_graph(opt):
    level = contextvars.ContextVar("level", default=0)

    def f(x):
        level.set(level.get() + 1)
        token = level.set(x * 2)
        opaque_call()
        inner = level.get()
        level.reset(token)
        return inner + level.get()

    g = opt(f)
    return [g(torch.ones(2)) for _ in range(3)], level.get()


@case("any")
def tokens_of_a_context_variable_outlive_the_graph(opt):
    level = contextvars.ContextVar("level")

    def f(x):
        early = level.set(0)
        level.reset(early)
        outer = level.set(x + 1)
        used = level.set(2)
        level.reset(used)
        inner = level.set(3)
        return inner, used, outer, early

    def g(x):
        return f(x)[:3]

    def observe(run):
        tokens = run(torch.ones(2))
        seen = [level.get()]
        for token in tokens:
            seen += [token.old_value is token.MISSING or token.old_value, used_or_not(token)]
            seen.append(level.get(None))
        return seen

    def used_or_not(token):
        try:
            level.reset(token)
        except RuntimeError:
            return "used"
        return "unused"

    results = []
    for run in (opt(f), opt(g)):
        results += [observe(run), observe(run)]
        before = level.set("before")
        results.append(observe(run))
        level.reset(before)
    return results


@case("whole")
def writes_and_errors_while_a_context_variable_is_set(opt):
    level = contextvars.ContextVar("level", default=0)

    def f(x, index):
        token = level.set(2)
        try:
            return x.add_(level.get())[index]
        finally:
            level.reset(token)

    g, x = opt(f), torch.ones(2)
    return [(outcome(g, x, torch.tensor([i])), level.get()) for i in (0, 3, 0)], x


@case("whole")
def writes_and_errors_after_a_new_set_is_stored(opt):
    state = {}

    def f(x, index):
        state["seen"] = {len(x), 7}
        return x.add_(1)[index]

    g, x = opt(f), torch.ones(2)
    return [(outcome(g, x, torch.tensor([i])), list(state.pop("seen"))) for i in (0, 3, 0)], x


@case("whole")
def empty_dimension_is_unbound(opt):
    g = opt(lambda x, dim: (x + 1, x.unbind(dim), [*x]))
    return [g(torch.ones(rows, 2), dim) for rows in (0, 2, 3, 0) for dim in (0, 1)]


@case("whole")
def attention_kernel_is_put_back_after_an_error(opt):
    def f(q, index):
        with sdpa_kernel([SDPBackend.MATH]):
            return F.scaled_dot_product_attention(q, q, q)[index], torch.backends.cuda.flash_sdp_enabled()

    g = opt(f)
    results = [outcome(g, torch.randn(1, 2, 4, 8), torch.tensor([i])) for i in (0, 3, 0)]
    return results, torch.backends.cuda.flash_sdp_enabled()


@case("any")
def profiler_sees_a_range(opt):
    def f(x):
        with torch.profiler.record_function("block"):
            return x.sin()

    g = opt(f)
    g(torch.ones(2))
    warnings.filterwarnings("ignore", ".*Profiler clears events")  # given once in a process
    with torch.profiler.profile() as profile:
        g(torch.ones(2))
    return [event.name for event in profile.events()].count("block")


@case("whole", max_graphs=1)
def constant_result_needs_no_tracing(opt):
    @torch.compiler.assume_constant_result
    def width(extra):
        return len(os.getcwd()) + extra

    return opt(lambda x: x * width(2))(torch.ones(2))


@case("whole", max_graphs=1)
def data_is_replaced(opt):
    layer = nn.Linear(3, 3)
    old = layer.weight.data

    def f(x):
        before = layer(x)
        new = layer.weight.data.sign() * 0.5
        layer.weight.data = new
        new += 1
        layer.bias.grad = x.sum(0)
        return before, layer(x), layer.bias.grad * 2

    g = opt(f)
    with torch.no_grad():
        return [g(torch.randn(2, 3)) for _ in range(3)], layer.weight, layer.bias.grad, old


@case("whole", max_graphs=1)
def layer_with_parameters_is_made_inside(opt):
    def f(x):
        layer = nn.Linear(3, 2).to(x.device)
        return layer(x * nn.Parameter(torch.ones(3))), layer

    g = opt(f)
    (y, layer), (_, other) = g(torch.randn(4, 3)), g(torch.randn(4, 3))
    y.sum().backward()
    return y, layer.weight, layer.weight.grad, layer.weight.is_leaf, other.bias, other.bias.grad


@case("whole", max_graphs=1)
def addresses_of_temporaries_are_compared(opt):
    def f(x):
        q, k = x + 1, x + 1
        return q.data_ptr() == q.data_ptr(), q.data_ptr() == k.data_ptr(), q.data_ptr() != x.data_ptr(), q * k

    return opt(f)(torch.ones(2))


@case("whole", max_graphs=1)
def generator_draws_once_when_the_graph_fails(opt):
    generator = torch.Generator().manual_seed(1)
    g = opt(lambda x, index, source: (x + torch.rand(2, generator=source))[index])
    results = [outcome(g, torch.ones(2), torch.tensor([i]), generator) for i in (0, 4, 1)]
    return results, g(torch.ones(2), torch.tensor([0]), torch.Generator()), generator.get_state()


@case("any")
def scripted_function_has_effects_or_branches(opt):
    def push(x: torch.Tensor, seen: list[int]) -> torch.Tensor:
        seen.append(1)
        return x + 1

    def choose(x: torch.Tensor) -> torch.Tensor:
        return x[:1] if bool(x.sum() > 0) else x

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        pushing, choosing = torch.jit.script(push), torch.jit.script(choose)
    g = opt(lambda x: choosing(pushing(x, [])).shape)
    return g(torch.ones(2)), g(-3 * torch.ones(2))


@case("whole", max_graphs=1)
def loops_run_as_often_as_the_data_says(opt):
    weight = torch.randn(3, 3)

    def f(x, limit, steps):
        count, y = while_loop(
            lambda i, y: i < limit, lambda i, y: (i + 1, (y @ weight).tanh() + x), (limit * 0, x)
        )
        return count, y, scan(lambda carry, step: (carry * 0.5 + step, carry.sin()), y, steps)

    g = opt(f)
    return [g(torch.randn(3), torch.tensor(n), torch.randn(4, 3)) for n in (2, 0, 5)]


@case("whole", max_graphs=1)
def derivatives_of_every_kind(opt):
    layer = nn.Linear(3, 2)
    with warnings.catch_warnings():  # PyTorch's first forward derivative warns
        warnings.simplefilter("ignore")
        torch.func.jvp(torch.sin, (torch.ones(1),), (torch.ones(1),))

    def f(x, v):
        def field(x):
            return layer(x).tanh()

        value, pull_back = torch.func.vjp(field, x)
        return (
            pull_back(value),
            torch.func.jvp(field, (x,), (v,)),
            torch.func.jacfwd(lambda a, b: (a * b, b.sum()), argnums=1, has_aux=True)(x, v),
            torch.func.jacrev(torch.mul, argnums=(0, 1))(x, v),
            torch.func.hessian(lambda x: field(x).square().sum())(x),
        )

    g = opt(f)
    results = [g(torch.randn(3), torch.randn(3)) for _ in range(2)]
    (results[0][0][0].sum() + results[1][4].sum()).backward()
    return results, layer.weight.grad


@case("any")
def pull_back_remembers_its_forward_pass(opt):
    def f(x, weight):
        _, noisy = torch.func.vjp(lambda x: F.dropout(x) * x, x)
        _, shifted = torch.func.vjp(lambda x: (x + weight).sin(), x)
        weight += 1
        return noisy(x), shifted(x)

    return opt(f)(torch.ones(8), torch.ones(8))

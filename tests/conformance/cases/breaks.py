"""Graph breaks in every position: the program continues as if nothing had happened."""

import contextlib
import sys
import traceback

import torch
from harness import case, opaque_call, outcome


def both_signs(g):
    """The results for positive, negative and again positive data."""
    return [outcome(g, torch.tensor([1.0, 2.0]) * sign) for sign in (1, -1, 3)]


@case("partial", min_ops=18)
def inside_a_for_loop(opt):
    """A loop with a break in its body keeps its position and is still captured."""

    def f(x):
        for i, k in enumerate([2, -3, 4]):
            x = x * k
            if x.sum() > 0:
                continue
            x = x + i
        return x, i

    return both_signs(opt(f))


@case("partial", max_graphs=4, min_ops=31)
def inside_nested_loops(opt):
    """Two live iterators, a break statement and an else clause survive."""

    def f(x):
        x = x + 0.5
        for name, k in {"a": 1, "b": 2}.items():
            for j in range(3):
                x = x + k
                print(name, j)
                if x.sum() > 6:
                    break
            else:
                x = x * 2
        return x

    return both_signs(opt(f))


@case("partial", max_graphs=4, min_ops=79)
def while_on_a_tensor(opt):
    """The trip count depends on data and the number of graphs does not."""

    def f(x):
        x = x.abs()
        while x.sum() > 1:
            x = x / 2
        return x - 1

    g = opt(f)
    return [g(torch.full((2,), start)) for start in (0.1, 3.0, 1000.0, 40.0)]


@case("partial", max_graphs=12, min_ops=8000)
def two_thousand_breaks_in_one_loop(opt):
    """A break on every iteration grows neither the stack nor the cache without bound."""

    def f(x):
        x = x + 1
        for _ in range(2000):
            x = x + 1
            if x[0] > 50:
                x = x - 37
        return x

    g = opt(f)
    return [g(torch.zeros(2)), g(torch.ones(2))]


@case("partial", min_ops=6)
def inside_no_grad(opt):
    """Grad mode is off on both sides of the break and at it, then back on."""

    def f(x):
        with torch.no_grad():
            a = x * 2
            print(torch.is_grad_enabled())
            b = x * 3
        return a, b, x * 4

    g = opt(f)
    return [g(torch.randn(2, requires_grad=True)) for _ in range(2)]


@case("partial", max_graphs=3, min_ops=33)
def inside_autocast(opt):
    """Autocast holds across a break and ends with its block."""

    def f(x):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            a = x @ x
            b = x @ x.T if a.sum() > 5 else x.T @ x
        return a, b, x @ x

    g = opt(f)
    return [[g(torch.full((2, 2), v)) for v in (0.5, 2.0, 0.25)], torch.is_autocast_enabled("cpu")]


@case("partial", min_ops=11)
def inside_a_user_manager(opt):
    """__enter__ and __exit__ run once each around a break, also when the body raises."""

    class Scope:
        def __enter__(self):
            log.append("enter")
            return 3

        def __exit__(self, kind, error, tb):
            log.append(("exit", kind and kind.__name__))

    def f(x):
        with Scope() as k:
            x = x * k
            if x.sum() < 0:
                raise ValueError("negative")
            return x + 1

    log = []
    return [both_signs(opt(f)), log]


@case("partial", max_graphs=4, min_ops=12)
def inside_a_generator_based_manager(opt):
    """A contextmanager suspended at its yield is finished once after the break."""

    @contextlib.contextmanager
    def pushed(k):
        stack.append(k)
        try:
            yield
        finally:
            stack.pop()

    def f(x):
        x = x + 1
        with pushed(5):
            x = x * stack[-1]
            print(stack)
            x = x + stack[-1]
        return x * stack[-1]

    stack = [2]
    return [both_signs(opt(f)), stack]


@case("partial", max_graphs=4, min_ops=15)
def inside_try_finally(opt):
    """An exception from the call at the break reaches the handlers around it."""

    def f(x):
        try:
            x = x * 2
            k = {6.0: 10, 18.0: 20}[x.sum().item()]
        except KeyError:
            k = -1
        finally:
            x = x + 1
        return x * k

    return both_signs(opt(f))


@case("partial", max_graphs=2, min_ops=21)
def inside_an_except_block(opt):
    """The exception being handled is still current after a break."""

    def f(x):
        x = x + 0.5
        try:
            raise KeyError("first")
        except KeyError as error:
            print(sys.exc_info()[1] is error)
            if x.sum() < 0:
                raise
        return x * 2, sys.exc_info()[0]

    return both_signs(opt(f))


@case("partial", max_graphs=3, min_ops=28)
def three_calls_deep(opt):
    """Every frame above a break resumes, and nothing before the break is repeated."""

    def inner(x):
        log.append("inner")
        x = x + 1
        return x * 2 if x.sum() > 0 else x * 3

    def middle(x):
        log.append("middle")
        y = x.sin()
        return inner(x) + y

    def f(x):
        log.append("outer")
        y = x.cos()
        return middle(x) * y

    g, log, seen = opt(f), [], []
    for sign in (1, -1, 3, -2):
        seen.append([g(torch.tensor([1.0, 2.0]) * sign), log[:]])
        log.clear()
    return seen


@case("partial", max_graphs=5, min_ops=35)
def inside_a_comprehension(opt):
    """A half-built list and the shadowed loop variable survive breaks."""

    def f(x):
        t = x * 2
        kept = [t + 1 for t in (x, -x, t) if t.sum() > 0]
        return torch.stack(kept) + t

    return both_signs(opt(f))


@case("partial", max_graphs=1, min_ops=21)
def inside_a_generator(opt):
    """A generator that breaks between yields stays interleaved with its consumer."""

    def produce(x):
        for i in range(3):
            x = x + 1
            print("produce", i)
            yield x

    def f(x):
        total = x * 0
        for item in produce(x):
            print("consume")
            total = total + item
        return total

    return both_signs(opt(f))


@case("partial", max_graphs=1, min_ops=3)
def with_a_suspended_generator_live(opt):
    """A partly consumed generator and iterator continue where they were."""

    def f(x):
        gen, it = (x * k for k in (1, 2, 3)), iter([10, 20, 30])
        first = next(gen) + next(it)
        opaque_call()
        return first, list(gen), list(it)

    return both_signs(opt(f))


@case("partial", max_graphs=1, min_ops=30)
def with_values_on_the_stack(opt):
    """Pending operands, bound methods and keyword arguments wait across breaks."""

    def combine(a, b, *, c, d):
        return a - b * c + d

    def f(x):
        return [x + 1, (x * 2).add(combine(x.sin(), x.max().item(), d=x.cos(), c=print("c") or 3), alpha=2)]

    return both_signs(opt(f))


@case("partial", max_graphs=6, min_ops=26)
def in_short_circuit_operators(opt):
    """and, or, not and a chained comparison on tensors return eager's operands."""

    def f(x):
        s = x.sum()
        return (s > 0) and x * 2, (s > 0) or x * 3, not s > 0, 0 < s < 5

    return both_signs(opt(f))


@case("partial", max_graphs=3, min_ops=13)
def with_unbound_locals(opt):
    """A local that is unbound or deleted at the break is still unbound after it."""

    def f(x):
        gone = x * 2
        if gone.sum() > 0:
            maybe = x + 1
        del gone
        opaque_call()
        return maybe * 2

    return both_signs(opt(f))


@case("partial", min_ops=12)
def with_shared_cells_and_lists_live(opt):
    """Cells and containers made before a break are still shared after it."""

    def f(x):
        def bump():
            nonlocal x
            x = x + 1

        items = [x * 2]
        holder = {"items": items}
        bump()
        opaque_call()
        x = x * 2
        bump()
        items.append(x)
        return holder

    return both_signs(opt(f))


@case("partial", max_graphs=4, min_ops=64)
def item_and_tolist(opt):
    """Python numbers taken from tensors are fresh on each call without a graph per value."""

    def f(x):
        scale = x.abs().max().item()
        a, b = x.tolist()
        return x / scale + a, b, type(scale).__name__

    g = opt(f)
    return [g(torch.randn(2)) for _ in range(8)]


@case("partial", max_graphs=1, min_ops=6)
def locals_shows_the_programs_names(opt):
    """locals() after a break holds every variable, dead ones too, and nothing else."""

    def f(x):
        dead = x + 1
        y = x * 2
        opaque_call()
        return dict(sorted(locals().items()))

    return both_signs(opt(f))


@case("partial", max_graphs=2, min_ops=6)
def callee_inspects_the_callers_frame(opt):
    """sys._getframe finds the caller's name, line and variables."""

    def peek():
        frame = sys._getframe(1)
        return frame.f_code.co_name, frame.f_lineno, frame.f_locals["y"]

    def f(x):
        y = x * 2
        opaque_call()
        y = y + 1
        return peek()

    return both_signs(opt(f))


@case("partial", max_graphs=2, min_ops=14)
def traceback_after_a_break(opt):
    """The innermost traceback entries give the lines of the raise and of its caller."""

    def check(x):
        if x.sum() < 0:
            raise ValueError("negative")

    def f(x):
        x = x * 2
        opaque_call()
        check(x + 1)
        return x

    g, seen = opt(f), []
    for _ in range(2):
        try:
            g(-torch.ones(2))
        except ValueError as error:
            frames = traceback.extract_tb(error.__traceback__)
            seen.append([(frame.lineno, frame.line) for frame in frames if frame.filename == __file__][-2:])
    return seen


@case("partial", max_graphs=4, min_ops=21)
def gradients_cross_breaks(opt):
    """Autograd history is continuous across a break, and backward may be called inside."""

    def f(x):
        y = x.sin()
        y = y * x if y.sum() > 0 else y / x
        y.square().sum().backward()
        return x.grad * 2

    g = opt(f)
    return [g(torch.tensor([v, 2 * v], requires_grad=True)) for v in (0.5, -0.5, 1.0)]


@case("whole", max_graphs=1)
def printing_needs_no_break(opt):
    """Prints come out in order and show each tensor as it was at that point."""

    def f(x):
        for step in range(3):
            print("step", step, x)
            x += 1
        return x * 2

    g = opt(f)
    return [g(torch.zeros(2)), g(torch.ones(2))]

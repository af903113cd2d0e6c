"""A whole step is one graph, with any optimizer, and leaves everything as eager does."""

import copy
import functools
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.optim import lr_scheduler
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torchtrace

BACKENDS = ["native", "eager"]


def network():
    return nn.Sequential(nn.Linear(6, 32), nn.LayerNorm(32), nn.Tanh(), nn.Linear(32, 3))


STUBS = []


@pytest.fixture(autouse=True)
def kept_stubs():
    """A stub is listed only as long as its function lives."""
    handle = torchtrace.on_stub(STUBS.append)
    yield
    handle.remove()
    STUBS.clear()


def compiled_stubs():
    return [stub for stub in STUBS if stub.kind == "compiled"]


def state_of(net, optimizer):
    return net.state_dict(), [p.grad for p in net.parameters()], optimizer.state_dict()["state"]


def same_as_eager(program, backend="native", **options):
    """`program(optimize)` returns what it has observed."""
    observed = []
    for optimize in (lambda f: f, torchtrace.optimize(backend, **options)):
        torch.manual_seed(0)
        observed.append((program(optimize), torch.rand(())))
    assert_close(observed[1], observed[0], rtol=1e-4, atol=1e-5)


def train(optimize, make_optimizer, make_schedule=None, steps=8, loss_of=None, net=network):
    net = net()
    optimizer = make_optimizer(net.parameters())
    schedule = make_schedule and make_schedule(optimizer)

    @optimize
    def step(x, y):
        optimizer.zero_grad()
        loss = loss_of(net, x, y) if loss_of else F.cross_entropy(net(x), y)
        loss.backward()
        optimizer.step()
        return loss

    losses = []
    for _ in range(steps):
        losses.append(step(torch.randn(8, 6), torch.randint(3, (8,))))
        if schedule:
            schedule.step()
    return losses, state_of(net, optimizer)


class Lion(optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                state = self.state[p]
                if not state:
                    state.update(count=0, average=torch.zeros_like(p))
                state["count"] += 1
                direction = torch.tanh(0.9 * state["average"] + 0.1 * p.grad)
                p.data.add_(direction, alpha=-group["lr"] / state["count"] ** 0.5)
                state["average"].mul_(0.99).add_(p.grad, alpha=0.01)


def forms_of(optimizer, *forms, **settings):
    return [
        pytest.param(
            functools.partial(optimizer, **settings, **form), id=f"{optimizer.__name__}{[*form, *settings]}"
        )
        for form in ({}, *({name: True} for name in forms))
    ]


OPTIMIZERS = [
    *forms_of(optim.SGD, "foreach", "fused", lr=0.05),
    *forms_of(optim.SGD, "foreach", "fused", lr=0.05, momentum=0.9, dampening=0.1, weight_decay=0.01),
    *forms_of(optim.Adam, "foreach", "fused", "amsgrad", "maximize", weight_decay=0.01),
    *forms_of(optim.AdamW, "foreach", "fused"),
    *forms_of(optim.AdamW, lr=torch.tensor(0.01)),
    *forms_of(optim.Adadelta, "foreach"),
    *forms_of(optim.Adagrad, "foreach", "fused", lr_decay=0.1),
    *forms_of(optim.Adamax, "foreach"),
    *forms_of(optim.Adafactor),
    *forms_of(optim.NAdam, "foreach"),
    *forms_of(optim.RAdam, "foreach"),
    *forms_of(optim.RMSprop, "foreach", "centered", momentum=0.5),
    *forms_of(optim.Rprop),
    *forms_of(Lion, lr=0.01),
]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("make_optimizer", OPTIMIZERS)
def test_any_optimizer_is_part_of_the_graph(make_optimizer, backend):
    same_as_eager(lambda optimize: train(optimize, make_optimizer, steps=12), backend, nopython=True)
    assert len(compiled_stubs()) <= 3
    assert sum(stub.calls for stub in compiled_stubs()) == 12
    if backend == "native":
        assert all(stub.kernels_run > 0 and not stub.fallbacks for stub in compiled_stubs())


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("make_optimizer", forms_of(optim.ASGD, "foreach"))
def test_an_optimizer_that_branches_on_its_state_breaks_there(make_optimizer, backend):
    same_as_eager(lambda optimize: train(optimize, make_optimizer, steps=12), backend)
    assert any("a number that comes from" in stub.reason for stub in STUBS if stub.kind == "resume")


SCHEDULES = {
    "one cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=20),
    "late drop": lambda optimizer: lr_scheduler.StepLR(optimizer, 5),
    "warm-up from zero": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: step / 8),
}


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize(
    "make_optimizer",
    [*forms_of(optim.AdamW, "foreach", "fused"), *forms_of(optim.SGD, "foreach", "fused", momentum=0.9)],
)
def test_a_schedule_causes_no_recompile(make_optimizer, schedule):
    same_as_eager(lambda optimize: train(optimize, make_optimizer, SCHEDULES[schedule]), nopython=True)
    assert [stub.calls for stub in compiled_stubs()] == [1, 7]


def test_the_engine_runs_no_part_of_a_warm_step_and_each_update_is_one_pass():
    net = network()
    optimizer = optim.AdamW(net.parameters())

    @torchtrace.optimize(nopython=True)
    def step(x):
        optimizer.zero_grad()
        with torch.autocast("cpu", enabled=False):
            loss = net(x).square().mean()
        loss.backward()
        optimizer.step()

    for _ in range(2):
        step(torch.randn(8, 6))
    with torch.profiler.profile() as profile:
        step(torch.randn(8, 6))
    names = [event.name for event in profile.events()]
    assert len(compiled_stubs()) == 2
    assert not [name for name in names if "autograd" in name or "Backward" in name]
    updates = [name for name in names if "addcdiv" in name]
    assert len(updates) == 6 and all("lerp" in name and "sqrt" in name for name in updates)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, unused):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2, None


def under_autocast(net, x, y):
    with torch.autocast("cpu"):
        return F.cross_entropy(net(x), y)


def with_penalty(net, x, y):
    x = x.detach().requires_grad_()
    loss = F.cross_entropy(net(x), y)
    (slope,) = torch.autograd.grad(loss, x, create_graph=True)
    return loss + slope.square().sum()


def adversarial(net, x, y):
    noise = torch.zeros_like(x, requires_grad=True)
    F.cross_entropy(net(x + noise), y).backward()
    return F.cross_entropy(net(x + 0.1 * noise.grad), y)


LOSSES = {
    "autocast": under_autocast,
    "dropout": lambda net, x, y: F.cross_entropy(F.dropout(net(F.dropout(x, 0.2)), 0.3), y),
    "checkpoint": lambda net, x, y: checkpoint(lambda x: F.dropout(net(x)), x, use_reentrant=False).sum(),
    "function": lambda net, x, y: Doubled.apply(net[:3](x), net[3].bias).square().sum(),
    "in place": lambda net, x, y: F.cross_entropy(net(x).add_(net[3].bias).mul_(net[3].bias).relu_(), y),
    "into a view": lambda net, x, y: torch.zeros(9, 3).index_put_((y,), net(x)).add_(1)[1:].relu_().sum(),
    "penalty": with_penalty,
    "adversarial": adversarial,
}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", LOSSES)
def test_what_a_step_may_hold(name, backend):
    sgd = functools.partial(optim.SGD, lr=0.01)
    same_as_eager(lambda optimize: train(optimize, sgd, loss_of=LOSSES[name]), backend, nopython=True)
    assert [stub.calls for stub in compiled_stubs()] == [8]


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("backend", BACKENDS)
def test_micro_batches_clipping_and_changing_sizes(backend, set_to_none):
    def program(optimize):
        net = network()
        optimizer = optim.Adam(net.parameters(), 0.01)

        @optimize
        def step(batches):
            for x in batches:
                (net(x).square().mean() / len(batches)).backward()
            norm = nn.utils.clip_grad_norm_(net.parameters(), 0.1)
            nn.utils.clip_grad_value_(net.parameters(), 0.01)
            optimizer.step()
            net.zero_grad(set_to_none)
            return norm

        return [step(torch.randn(3, rows, 6).unbind()) for rows in range(2, 12)], state_of(net, optimizer)

    same_as_eager(program, backend, nopython=True)
    assert len(compiled_stubs()) <= 3


def test_a_closure_and_a_resumed_state():
    def program(optimize):
        net, x = network(), torch.randn(8, 6)
        optimizer = optim.AdamW([{"params": net[0].parameters(), "lr": 0.1}, {"params": net[3].parameters()}])

        def closure():
            optimizer.zero_grad()
            loss = net(x).square().mean()
            loss.backward()
            return loss

        step = optimize(lambda: optimizer.step(closure))
        losses = [step() for _ in range(3)]
        saved = copy.deepcopy(optimizer.state_dict())
        losses += [step() for _ in range(3)]
        optimizer.load_state_dict(saved)
        return losses, [step() for _ in range(3)], state_of(net, optimizer)

    same_as_eager(program, nopython=True)
    assert len(compiled_stubs()) == 2


def test_parameters_that_share_a_step_count():
    def program(optimize):
        net, x = network(), torch.randn(8, 6)
        optimizer = optim.Adam(net.parameters(), 0.01)
        step = optimize(lambda: (net(x).sum().backward(), optimizer.step()))
        for turn in range(6):
            if turn == 3:
                optimizer.state[net[0].bias]["step"] = optimizer.state[net[0].weight]["step"].view(())
            step()
        return state_of(net, optimizer)

    same_as_eager(program)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("failing", ["first forward", "second forward", "between", "after"])
def test_a_step_that_raises_leaves_what_eager_would(failing, backend):
    def program(optimize):
        net, seen = network(), []
        optimizer = optim.Adam(net.parameters(), 0.01)

        @optimize
        def two_steps(x, classes):
            for turn in ("first forward", "second forward"):
                optimizer.zero_grad()
                F.cross_entropy(net(x), classes[turn]).backward()
                x[classes["between"]]
                optimizer.step()
                seen.append(optimizer.state[net[0].bias]["step"].item())
            return x[classes["after"]]

        good = dict.fromkeys(["first forward", "second forward", "between", "after"], torch.arange(8) % 3)
        for _ in range(3):
            two_steps(torch.randn(8, 6), good)
        with pytest.raises(IndexError):
            two_steps(torch.randn(8, 6), good | {failing: torch.arange(8) + 1})
        return seen, state_of(net, optimizer)

    same_as_eager(program, backend)
    assert [stub.calls for stub in compiled_stubs()] == [1, 3]


@pytest.mark.parametrize("backend", BACKENDS)
def test_old_gradients_are_freed_before_new_ones_are_made(backend):
    weight, progress, at_death = torch.randn(4, requires_grad=True), torch.zeros(2), []

    @torchtrace.optimize(backend, nopython=True)
    def step():
        weight.grad = None
        weight.sin().sum().backward()
        progress.add_(weight.grad[0])

    step()
    before = progress.tolist()
    old = weakref.ref(weight.grad, lambda _: at_death.append(progress.tolist()))
    step()
    assert old() is None and at_death == [before]


@pytest.mark.parametrize("backend", BACKENDS)
def test_threads_that_add_to_one_gradient_lose_nothing(backend):
    weight = torch.zeros(1 << 16, requires_grad=True)
    step = torchtrace.optimize(backend)(lambda x: (weight * x).sum().backward())
    start = threading.Barrier(4)

    def work():
        start.wait()
        for _ in range(5):
            step(torch.ones(1 << 16))

    for _ in range(20):
        weight.grad = None
        threads = [threading.Thread(target=work) for _ in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert weight.grad.eq(20).all()


def reasons_of(function, *args, backend="native"):
    torchtrace.optimize(backend)(function)(*args)
    return " ".join(stub.reason for stub in STUBS if stub.kind == "resume")


def test_a_break_at_backward_says_why():
    w = torch.randn(3, requires_grad=True)
    assert "computed before this graph" in reasons_of(lambda h: h.sum().backward(), w.exp())
    assert 'only "native" and "eager"' in reasons_of(
        lambda: w.sum().backward(), backend=lambda gm, inputs: gm.forward
    )
    handle = w.register_hook(lambda gradient: gradient * 2)
    assert "has a hook" in reasons_of(lambda: w.sin().sum().backward())
    handle.remove()
    torchtrace.optimize(nopython=True)(lambda: w.cos().sum().backward())()


def test_a_backward_that_reads_what_the_step_has_set():
    class Scaled(torch.autograd.Function):
        factor = 1.0
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, gradient: gradient * Scaled.factor)

    def program(optimize):
        w = torch.randn(3, requires_grad=True)

        @optimize
        def step():
            loss = Scaled.apply(w).sum()
            Scaled.factor = 3.0
            loss.backward()
            Scaled.factor = 1.0

        step()
        return w.grad

    same_as_eager(program)

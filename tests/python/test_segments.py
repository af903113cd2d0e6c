"""A forward pass by itself: its fused backward sits behind nodes that behave as eager's do."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

import torchtrace

UNARY = [
    torch.tanh,
    torch.sigmoid,
    torch.relu,
    F.gelu,
    F.silu,
    lambda x: x * 0.5,
    lambda x: x + 1,
    lambda x: x.t(),
    lambda x: x.softmax(1),
    lambda x: x.log_softmax(0),
    lambda x: x.detach(),
    lambda x: (x + 1).relu_(),
    lambda x: F.dropout(x, 0.25),
    lambda x: x.chunk(2)[1].repeat(2, 1),
    lambda x: x[:, :1].expand(4, 4),
    lambda x: F.layer_norm(x + torch.eye(4) * 3, [4]),
]
BINARY = [
    torch.add,
    torch.mul,
    torch.mm,
    lambda x, y: x - y.mean(0),
    lambda x, y: (x * 2).add_(y),
    lambda x, y: (x + 0).mul_(y),
    lambda x, y: torch.cat([x, y], 1)[:, 2:6],
    lambda x, y: (x[None] @ y)[0],
]


def outcome(function, *args, **kwargs):
    try:
        return function(*args, **kwargs)
    except RuntimeError as error:
        return str(error)[:40]


def observe(seed, optimize):
    """Runs a random function, and then does random things with its results."""
    choose = random.Random(seed)
    torch.manual_seed(seed)
    leaves = [torch.randn(4, 4, requires_grad=True) for _ in range(3)]
    steps = []
    for count in range(3, 3 + choose.randint(2, 12)):
        operands = [choose.randrange(max(0, count - 4), count) for _ in range(choose.randint(1, 2))]
        steps.append((choose.choice([UNARY, BINARY][len(operands) - 1]), operands))
    shown = {len(steps) + 2, *choose.choices(range(3, 3 + len(steps)), k=choose.randint(0, 3))}
    own_pass = choose.choice([None, None, True, False])

    def function(*inputs):
        values = list(inputs)
        for operation, operands in steps:
            values.append(operation(*[values[index] for index in operands]))
        if own_pass is not None and values[-1].requires_grad:
            values[-1].square().sum().backward(retain_graph=own_pass)
        return [values[index] for index in sorted(shown)]

    results = optimize(function)(*leaves)
    seen = [[(each.detach().clone(), each.requires_grad, each._is_view()) for each in results]]
    tracked = [each for each in results if each.requires_grad]
    for number, tensor in enumerate(tracked + leaves):
        if choose.random() < 0.3:
            tensor.register_hook(lambda gradient, number=number: hooked.append((number, gradient.clone())))
    for _ in range(3 if tracked else 0):
        hooked, loss = [], (choose.choice(tracked) * torch.randn(4, 4)).sum()
        action, retains = choose.choice(["backward", "grad", "second", "write"]), choose.random() < 0.6
        if action == "write":
            choose.choice(leaves + tracked).detach()[0, 0].add_(1)
            continue
        if action == "backward":
            found = outcome(loss.backward, retain_graph=retains)
        else:
            wanted = choose.sample(leaves + tracked, 2)
            options = {"retain_graph": retains or action == "second", "create_graph": action == "second"}
            found = outcome(torch.autograd.grad, loss, wanted, allow_unused=True, **options)
        if isinstance(found, str):
            return [*seen, found]
        seen.append([found, sorted(hooked, key=lambda call: call[0])])
        if action == "second":
            penalty = sum(each.square().sum() for each in found if each is not None) + loss
            seen.append(outcome(torch.autograd.grad, penalty, leaves, retain_graph=True, allow_unused=True))
            if isinstance(seen[-1], str):
                return seen
        seen.append([None if leaf.grad is None else leaf.grad.clone() for leaf in leaves])
    return seen


def assert_same(actual, expected):
    if isinstance(expected, (list, tuple)):
        assert isinstance(actual, (list, tuple)) and len(actual) == len(expected), (actual, expected)
        for got, want in zip(actual, expected, strict=True):
            assert_same(got, want)
    elif isinstance(expected, torch.Tensor):
        assert_close(actual, expected, rtol=1e-3, atol=1e-4 * max(1, expected.abs().max().item()))
    else:
        assert actual == expected


@pytest.mark.parametrize("first_seed", range(0, 400, 50))
def test_random_uses_of_random_functions(first_seed):
    for seed in range(first_seed, first_seed + 50):
        torchtrace.reset()
        actual = observe(seed, torchtrace.optimize(nopython=True, dynamic=seed % 3 == 0))
        assert_same(actual, observe(seed, lambda function: function))


def network():
    return nn.Sequential(nn.Linear(6, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, 3))


def both(use, net=network):
    """`use(model, x)` returns what it has observed. This returns the stub."""
    observed = []
    for optimize in (lambda model: model, torchtrace.optimize(nopython=True)):
        torch.manual_seed(0)
        model = optimize(net())
        observed.append(use(model, torch.randn(5, 6, requires_grad=True)))
    assert_same(observed[1], observed[0])
    return torchtrace.stubs()[-1]


def test_the_backward_is_fused_and_the_result_prints_as_in_eager():
    model = torchtrace.optimize()(network())
    result = model(torch.randn(5, 6))
    (stub,) = torchtrace.stubs()
    forward_kernels = stub.kernels_run
    assert "grad_fn=<AddmmBackward0>" in repr(result)
    result.sum().backward()
    assert stub.kernels_run > forward_kernels > 0 and not stub.fallbacks


def test_hooks_of_parameters_are_called_in_eagers_order():
    def use(model, x):
        order, loss = [], model(x).sum()
        for number, parameter in enumerate(model.parameters()):
            parameter.register_post_accumulate_grad_hook(lambda _, number=number: order.append(number))
        loss.backward()
        return order

    both(use)


def test_hooks_on_saved_tensors_see_what_eager_saves():
    def use(model, x):
        saved = []
        model(x)
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: saved.append(t.detach()) or t * 2, lambda t: t
        ):
            loss = model(x).square().sum()
        return saved, torch.autograd.grad(loss, x)

    both(use)


def test_a_mode_around_the_backward_sees_eagers_operators():
    def use(model, x):
        loss = model(x).sum()
        with FlopCounterMode(display=False) as counter:
            loss.backward()
        return counter.get_total_flops(), x.grad

    both(use)


def test_batched_gradients_and_hessians():
    def use(model, x):
        functional = torch.autograd.functional
        return functional.jacobian(model, x, vectorize=True), functional.hessian(lambda x: model(x).sum(), x)

    both(use)


def test_an_anomaly_names_eagers_node():
    x = torch.tensor([-1.0, 1.0], requires_grad=True)
    function = torchtrace.optimize(nopython=True)(lambda x: (x.sqrt() * 2).nan_to_num().sum())
    function(x)
    with (
        pytest.warns(UserWarning),
        torch.autograd.detect_anomaly(),
        pytest.raises(RuntimeError, match="Sqrt"),
    ):
        function(x).backward()


def test_repeated_second_derivatives_are_left_to_autograd():
    def use(model, x):
        return [torch.autograd.grad(model(x).sum(), x, create_graph=True) for _ in range(30)]

    stub = both(use)
    assert stub.fallbacks == {"a backward pass through it creates a graph": 9}
    assert "record" not in stub._ir


def test_large_layers_deliver_their_gradients_one_after_the_other():
    model = nn.Sequential(*(part for _ in range(4) for part in (nn.Linear(1024, 1024), nn.Tanh())))
    loss = torchtrace.optimize()(model)(torch.randn(2, 1024)).sum()
    (stub,) = torchtrace.stubs()
    progress = []
    for layer in model[::2]:
        layer.weight.register_post_accumulate_grad_hook(lambda _: progress.append(stub.kernels_run))
    loss.backward()
    assert len(set(progress)) == 4


def test_a_long_chain_of_nodes_outlives_its_function_and_is_freed():
    x = first = torch.ones(1, requires_grad=True)
    function = torchtrace.optimize()(lambda x: x * 1 + 0)
    for _ in range(100_000):
        x = function(x)
    del function
    torchtrace.reset()
    x.backward(retain_graph=True)
    del x
    assert first.grad == 1


def test_a_changing_number_reaches_the_backward():
    x = torch.randn(4, requires_grad=True)
    function = torchtrace.optimize(nopython=True)(lambda x, n: ((x * n).sin() / n).clamp(max=n).sum())
    losses = [(function(x, n), n) for n in (0.5, 1.5, 2.5, 3.5)]
    for loss, n in losses:
        assert_close(torch.autograd.grad(loss, x), torch.autograd.grad(function.__wrapped__(x, n), x))
    assert len(torchtrace.stubs()) == 2


WRITES_TO_PRODUCTS = {
    "strided linear": lambda x, w: F.linear(x.transpose(0, 1), w, w[0]),
    "written twice": lambda x, w: (x @ w).add_(x).relu_(),
    "and viewed": lambda x, w: ((y := (x @ w).sigmoid_()), y[0], y * 2),
    "masked attention": lambda x, w: F.scaled_dot_product_attention(
        x @ w, x, x, dropout_p=0.2, is_causal=True
    ),
    "multi-head": lambda x, w: F.multi_head_attention_forward(
        *(x, x, x, 8, 2, w.repeat(3, 1), w[:3].flatten(), None, None, False, 0.0, w, w[0]), need_weights=False
    )[:1],
}


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("name", WRITES_TO_PRODUCTS)
def test_a_product_that_is_written_to_stays_in_its_stretch(name, order):
    function = WRITES_TO_PRODUCTS[name]
    leaves = torch.randn(3, 5, 8, requires_grad=True), torch.randn(8, 8).div(3).requires_grad_()

    def observe(run):
        torch.manual_seed(1)
        results = tree_leaves(run(*leaves))
        is_twice = order == 2 and name != "multi-head"  # whose kernel has no second derivative
        loss = sum(each.square().sum() for each in results)
        gradients = torch.autograd.grad(loss, leaves, create_graph=is_twice)
        if is_twice:
            gradients = torch.autograd.grad(sum(each.sum() for each in gradients), leaves)
        facts = [(each.grad_fn.name(), each.stride(), each._version, each._is_view()) for each in results]
        return (results, gradients), facts

    (actual, facts), (expected, eagers_facts) = observe(torchtrace.optimize()(function)), observe(function)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    assert facts == eagers_facts
    assert "autograd" not in torchtrace.stubs(function)[0].plan

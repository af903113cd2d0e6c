"""Autocast casts a weight once for its whole region. Fused plans take that very cast, stale or not."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import torchtrace


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def same_as_eager(program, device):
    """`program(optimize, net, x, region)` returns what it has observed. This returns the plans."""
    observed, stubs = [], []
    handle = torchtrace.on_stub(stubs.append)
    for optimize in (torchtrace.optimize(nopython=True), lambda f: f):
        torch.manual_seed(0)
        net = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 8)).to(device)
        x = torch.randn(4, 8, device=device)
        observed.append(program(optimize, net, x, lambda: torch.autocast(device, torch.bfloat16)))
    handle.remove()
    assert_close(*observed, rtol=0.02, atol=0.02)
    assert stubs and not any(stub.fallbacks for stub in stubs)
    return "\n".join(str(stub.plan) for stub in stubs)


@torch.no_grad()
def change(net):
    for weight in net.parameters():
        weight.add_(1)


@pytest.mark.parametrize("has_grad_mode", [True, False])
@pytest.mark.parametrize("is_optimized", [(True, True), (True, False), (False, True)])
def test_a_cast_outlasts_a_change_of_its_weight(device, is_optimized, has_grad_mode):
    def program(optimize, net, x, region):
        first, second = (optimize(net) if each else net for each in is_optimized)
        with torch.set_grad_enabled(has_grad_mode):
            with region():
                results = [first(x), change(net), second(x)]
            with region():
                return results, first(x), second(x)

    assert "autograd" not in same_as_eager(program, device)


@pytest.mark.parametrize("leaves_region", [True, False])
def test_weights_that_the_graph_changes(device, leaves_region):
    def program(optimize, net, x, region):
        @optimize
        @torch.no_grad()
        def function():
            with region():
                change(net[2])
                results = [net(x), change(net)]
                if not leaves_region:
                    return results, net(x)
            with region():
                return results, net(x)

        return [function() for _ in range(3)]

    same_as_eager(program, device)


def test_the_programs_own_cast_is_never_the_cached_one(device):
    def program(optimize, net, x, region):
        weight = net[0].weight
        function = optimize(
            lambda: (weight.bfloat16() * 2, weight.softmax(0, torch.bfloat16), F.linear(x, weight))
        )
        with region():
            net(x)
            weight.detach()[0].add_(3)
            return function()

    same_as_eager(program, device)


def test_views_of_a_weight_are_cast_afresh(device):
    def program(optimize, net, x, region):
        function = optimize(lambda: x @ net[0].weight.t() + F.linear(x, net[0].weight[:1]))
        with torch.no_grad(), region():
            return function(), change(net), function()

    same_as_eager(program, device)


def test_a_cast_that_was_made_without_gradients(device):
    """With some releases of torch, it gives none for the rest of the region."""
    layer, x = nn.Linear(8, 8).to(device), torch.randn(4, 8, device=device)
    results = []
    for run in (torchtrace.optimize()(layer), layer):
        with torch.autocast(device):
            with torch.no_grad():
                layer(x)
            results.append(run(x))
    assert results[0].requires_grad == results[1].requires_grad
    assert_close(*results)


def test_a_step_under_autocast_is_fused_whole(device):
    def program(optimize, net, x, region):
        optimizer = torch.optim.SGD(net.parameters(), 0.1)

        @optimize
        def step():
            optimizer.zero_grad()
            with region():
                loss = net(net(x)).float().square().mean()
            loss.backward()
            optimizer.step()
            return loss.detach()

        return [step() for _ in range(5)], net.state_dict()

    plans = same_as_eager(program, device)
    assert "autograd" not in plans and "python" not in plans


def test_a_second_derivative_reaches_the_weights(device):
    def program(optimize, net, x, region):
        with region():
            result = optimize(net)(x.requires_grad_())
        (slope,) = torch.autograd.grad(result.float().square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), list(net.parameters()))

    same_as_eager(program, device)

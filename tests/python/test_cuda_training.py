"""On a GPU, a training step is one graph with a fused backward pass, and leaves all as eager does."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

import torchtrace

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:torchtrace")]


def randn(*sizes, dtype=torch.float32):
    return torch.randn(sizes, dtype=dtype, device="cuda")


def both_ways(program, backend="native", **options):
    """What `program(optimize)` observes optimized and in eager, and the stubs of its graphs."""
    observed, stubs = [], []
    handle = torchtrace.on_stub(stubs.append)
    for optimize in (torchtrace.optimize(backend, **options), lambda f: f):
        torch.manual_seed(0)
        observed.append((program(optimize), torch.rand((), device="cuda")))
    handle.remove()
    assert not any(stub.fallbacks for stub in stubs)
    return *observed, stubs


def kinds_of_work(stub):
    return {line.split()[0] for line in str(stub.plan).splitlines()}


def train(optimize, make_optimizer, steps=7):
    net = nn.Sequential(nn.Linear(6, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, 3)).cuda()
    optimizer = make_optimizer(net.parameters())
    schedule = optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    @optimize
    def step(x, labels):
        optimizer.zero_grad()
        loss = F.cross_entropy(net(x), labels)
        loss.backward()
        nn.utils.clip_grad_norm_(net.parameters(), 0.5)
        optimizer.step()
        return loss.detach()

    losses = []
    for _ in range(steps):
        losses.append(step(randn(8, 6), torch.randint(3, (8,), device="cuda")))
        schedule.step()
    return losses, net.state_dict(), [p.grad for p in net.parameters()], optimizer.state_dict()["state"]


OPTIMIZERS = {
    "SGD": functools.partial(optim.SGD, lr=0.05, momentum=0.9, weight_decay=0.01),
    "Adam": functools.partial(optim.Adam, amsgrad=True),
    "AdamW": optim.AdamW,
    "AdamW in a loop": functools.partial(optim.AdamW, foreach=False),
    "fused AdamW": functools.partial(optim.AdamW, fused=True),
    "Adagrad": optim.Adagrad,
    "NAdam": optim.NAdam,
    "RMSprop": optim.RMSprop,
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_step_is_one_graph(name):
    ours, eagers, stubs = both_ways(lambda optimize: train(optimize, OPTIMIZERS[name]), nopython=True)
    assert_close(ours, eagers, rtol=1e-4, atol=1e-5)
    assert stubs[-1].calls >= 6 and stubs[-1].replays > 0
    assert not kinds_of_work(stubs[-1]) & {"autograd", "python"}


def test_the_eager_backend_keeps_the_optimizers_own_kernels():
    ours, eagers, _ = both_ways(lambda optimize: train(optimize, optim.AdamW), "eager")
    assert_close(ours, eagers, rtol=0, atol=0)


class Block(nn.Module):
    def __init__(self, mask, dropout):
        super().__init__()
        self.inner, self.outer, self.norm = nn.Linear(64, 192), nn.Linear(64, 64), nn.LayerNorm(64)
        self.bias = nn.Parameter(torch.randn(1, 2, 32, 32))
        self.mask, self.dropout = mask, dropout

    def forward(self, x):
        heads = [each.unflatten(2, (2, 32)).transpose(1, 2) for each in self.inner(self.norm(x)).split(64, 2)]
        bias = self.bias[..., : x.shape[1], : x.shape[1]]
        mask = {"bool": bias > -1, "learned": bias}.get(self.mask)
        attended = F.scaled_dot_product_attention(*heads, mask, self.dropout, self.mask == "causal")
        return x + F.gelu(self.outer(attended.transpose(1, 2).flatten(2)))


def gradients_of_blocks(optimize, is_whole, mask=None, dropout=0.0, dtype=torch.bfloat16, lengths=(16,) * 5):
    net = nn.Sequential(Block(mask, dropout), Block(mask, dropout)).cuda()
    forward = net if is_whole else optimize(net)

    def step(x):
        net.zero_grad()
        with torch.autocast("cuda", dtype, enabled=dtype != torch.float32):
            loss = forward(x).square().mean()
        loss.backward()

    run, found = optimize(step) if is_whole else step, []
    for length in lengths:
        run(randn(2, length, 64))
        found += [p.grad for p in net.parameters()]
    return found


def check_gradients(ours, eagers):
    assert_close(ours[1], eagers[1])
    assert [each is None for each in ours[0]] == [each is None for each in eagers[0]]
    for given, wanted in zip(ours[0], eagers[0], strict=True):
        assert wanted is None or (given - wanted).norm() <= 0.02 * wanted.norm()


@pytest.mark.parametrize("is_whole", [True, False])
@pytest.mark.parametrize(
    ("kernel", "mask", "dropout", "dtype"),
    [
        ("CUDNN_ATTENTION", "causal", 0.0, torch.bfloat16),
        ("CUDNN_ATTENTION", "bool", 0.25, torch.bfloat16),
        ("FLASH_ATTENTION", None, 0.3, torch.float16),
        ("EFFICIENT_ATTENTION", "learned", 0.3, torch.bfloat16),
        ("EFFICIENT_ATTENTION", "bool", 0.0, torch.float32),
        ("MATH", "learned", 0.0, torch.float32),
    ],
)
def test_attention_and_autocast_stay_in_the_fused_pass(kernel, mask, dropout, dtype, is_whole):
    with sdpa_kernel(getattr(SDPBackend, kernel)):
        *observed, stubs = both_ways(
            lambda optimize: gradients_of_blocks(optimize, is_whole, mask, dropout, dtype), nopython=True
        )
    check_gradients(*observed)
    assert [stub.calls for stub in stubs] == [5]
    assert not kinds_of_work(stubs[0]) & {"autograd", "python"}


@pytest.mark.parametrize("is_whole", [True, False])
def test_one_graph_trains_attention_on_any_length(is_whole):
    *observed, stubs = both_ways(
        lambda optimize: gradients_of_blocks(optimize, is_whole, "bool", lengths=(5, 9, 16, 23, 7)),
        nopython=True,
    )
    check_gradients(*observed)
    assert [stub.calls for stub in stubs] == [1, 4]


@pytest.mark.parametrize("way", ["twice", "for one input", "with a graph", "after a write"])
def test_other_passes_through_attention(way):
    def program(optimize):
        inputs = [randn(2, 2, 16, 32).requires_grad_() for _ in range(3)]
        result = optimize(lambda *heads: F.scaled_dot_product_attention(*heads, dropout_p=0.2).sin())(*inputs)
        if way == "after a write":
            inputs[1].detach().add_(1)
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                result.sum().backward()
            return result
        if way == "twice":
            result.sum().backward(retain_graph=True)
        wanted = inputs[1:2] if way == "for one input" else inputs
        return torch.autograd.grad(result.sum(), wanted, create_graph=way == "with a graph")

    assert_close(*both_ways(program, nopython=True)[:2])


def test_a_pass_from_the_cpu_reaches_leaves_behind_attention():
    def program(optimize):
        behind, beside = (torch.randn(2, 2, 16, 32, requires_grad=True) for _ in range(2))

        @optimize
        def step():
            attended = F.scaled_dot_product_attention(*[behind.cuda()] * 3)
            (attended.cpu() * beside).sum().backward()

        step()
        return behind.grad, beside.grad

    assert_close(*both_ways(program)[:2])


@pytest.mark.real_gpu
def test_a_whole_step_reaches_the_weights_of_a_recurrent_layer():
    def program(optimize):
        net = nn.ModuleList([nn.LSTM(8, 16), nn.Linear(16, 1)]).cuda()
        optimize(lambda x: net[1](net[0](x)[0]).sum().backward())(randn(5, 3, 8))
        return [p.grad for p in net.parameters()]

    assert_close(*both_ways(program)[:2], rtol=1e-3, atol=1e-3)


def test_a_scaled_step():
    def program(optimize):
        net = nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 8)).cuda()
        optimizer, scaler = optim.SGD(net.parameters(), 0.1), torch.GradScaler(init_scale=2.0**22)

        @optimize
        def step(x):
            optimizer.zero_grad()
            with torch.autocast("cuda"):
                loss = net(x).float().square().sum()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()

        for _ in range(12):
            step(randn(4, 16))
        return net.state_dict(), scaler.get_scale()

    assert_close(*both_ways(program)[:2], rtol=5e-3, atol=5e-3)

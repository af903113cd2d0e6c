"""PyTorch's own features: modules, autograd, extension points and training steps."""

import numpy as np
import torch
import torch.nn.functional as F
from harness import case
from torch import nn
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint


def grads(model):
    return {name: p.grad for name, p in model.named_parameters()}


@torch.library.custom_op("conformance::scaled_cumsum", mutates_args=())
def scaled_cumsum(x: torch.Tensor, k: float) -> torch.Tensor:
    return torch.from_numpy(np.cumsum(x.numpy()) * k)


@scaled_cumsum.register_fake
def _(x, k):
    return x.new_empty(x.numel())


@case("whole")
def forward_hooks(opt):
    """Pre-hooks and hooks run in order, rewrite values and record activations."""
    model, saved = nn.Sequential(nn.Linear(2, 2), nn.Tanh()), {}
    model[0].register_forward_pre_hook(lambda m, args, kwargs: ((args[0] * 2,), kwargs), with_kwargs=True)
    model[0].register_forward_hook(lambda m, args, out: saved.update(hidden=out))
    model[0].register_forward_hook(lambda m, args, out: out + 1, prepend=True)
    model.register_forward_hook(lambda m, args, out: -out)
    g = opt(model)
    return [(g(torch.randn(2)), saved.pop("hidden")) for _ in range(2)]


@case("partial", max_graphs=3, min_ops=8)
def full_backward_hook(opt):
    """A module's backward hook runs once per backward pass and can change the gradient."""
    layer, log = nn.Linear(2, 2), []

    def hook(module, grad_in, grad_out):
        log.append(grad_out[0].clone())
        return (grad_in[0] * 10,)

    layer.register_full_backward_hook(hook)
    g, x = opt(lambda x: layer(x.sin()).square().sum()), torch.randn(2, requires_grad=True)
    for _ in range(2):
        g(x).backward()
    return [x.grad, log]


@case("whole", max_graphs=2)
def module_containers(opt):
    """ModuleList, ModuleDict and ParameterList are sliced, iterated and looked up."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(nn.Linear(2, 2) for _ in range(3))
            self.heads = nn.ModuleDict({"a": nn.Tanh(), "b": nn.Linear(2, 1)})
            self.gains = nn.ParameterList(torch.randn(2) for _ in range(2))

        def forward(self, x, head):
            for layer, gain in zip(self.layers[:-1], self.gains):
                x = layer(x) * gain
            return self.heads[head](self.layers[-1](x)), [name for name in self.heads]

    g = opt(Net())
    return [g(torch.randn(2), head) for head in "aba"]


@case("whole", max_graphs=1)
def module_introspection(opt):
    """parameters() and named_modules() are walked inside the function, without duplicates."""
    shared = nn.Linear(2, 2)
    model = nn.Sequential(shared, nn.ReLU(), shared)

    def f(x):
        penalty = sum(p.square().sum() for p in model.parameters())
        names = [name for name, m in model.named_modules() if isinstance(m, nn.Linear)]
        return model(x.to(next(model.parameters()).dtype)) + penalty, names

    g = opt(f)
    return [g(torch.randn(2).double()) for _ in range(2)]


@case("whole", max_graphs=1)
def parametrized_weight(opt):
    """A parametrization is recomputed on each call and differentiated through."""

    class Symmetric(nn.Module):
        def forward(self, w):
            return w.triu() + w.triu(1).T

    layer = parametrize.register_parametrization(nn.Linear(2, 2), "weight", Symmetric())
    g, x = opt(layer), torch.randn(2)
    first = g(x)
    layer.parametrizations.weight.original.data.add_(1)
    g(x).sum().backward()
    return [first, g(x), grads(layer)]


@case("whole")
def weights_tied_then_untied(opt):
    """A tied weight receives both gradients until it is untied."""
    model = nn.Sequential(nn.Embedding(4, 3), nn.Linear(3, 4, bias=False))
    model[1].weight = model[0].weight
    g, tokens, seen = opt(lambda t: F.cross_entropy(model(t), t)), torch.tensor([0, 2, 3]), []
    for _ in range(2):
        model.zero_grad()
        g(tokens).backward()
        seen.append(grads(model))
        model[1].weight = nn.Parameter(torch.randn(4, 3))
    return seen


@case("whole", max_graphs=2)
def buffers_updated_in_training(opt):
    """Buffers changed in place and by assignment stay registered buffers."""

    class Average(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mean", torch.zeros(2))
            self.register_buffer("steps", torch.tensor(0))

        def forward(self, x):
            if self.training:
                self.steps += 1
                self.mean = self.mean.lerp(x.mean(0), 0.5)
            return x - self.mean

    model = Average()
    g = opt(model)
    seen = [g(torch.randn(3, 2)) for _ in range(3)]
    model.eval()
    return [seen, g(torch.randn(3, 2)), dict(model.named_buffers()), "mean" in vars(model)]


@case("whole", max_graphs=2)
def lstm(opt):
    """An LSTM carries its state between calls and is differentiable."""
    rnn = nn.LSTM(2, 3, num_layers=2, batch_first=True)
    g = opt(lambda x, state: rnn(x, state))
    first, state = g(torch.randn(2, 4, 2), None)
    second, state = g(torch.randn(2, 4, 2), state)
    second.sum().backward()
    return [first, second, state, grads(rnn)]


@case("whole", max_graphs=2)
def multihead_attention(opt):
    """Self-attention and cross-attention take different paths through one module."""
    attention = nn.MultiheadAttention(4, 2, batch_first=True)
    g = opt(lambda q, kv, pad: attention(q, kv, kv, key_padding_mask=pad))
    x, y = torch.randn(2, 2, 3, 4).unbind()
    pad = torch.tensor([[False, False, True], [False, False, False]])
    return [g(x, x, pad), g(x, y, pad), g(y, y, pad)]


@case("whole", max_graphs=2)
def transformer_encoder(opt):
    """A TransformerEncoder in training with backward, then in inference."""
    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True)
    model = nn.TransformerEncoder(layer, 2)
    g, x = opt(model), torch.randn(2, 3, 4)
    out = g(x)
    out[..., 0].sum().backward()
    model.eval()
    with torch.no_grad():
        return [out, model.layers[0].linear1.weight.grad, g(x)]


@case("whole", max_graphs=1)
def autograd_function(opt):
    """A custom backward is used and not the derivative of the forward."""

    class RoundThrough(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, k):
            ctx.save_for_backward(x)
            ctx.k = k
            return x.round()

        @staticmethod
        def backward(ctx, grad):
            (x,) = ctx.saved_tensors
            return grad * ctx.k * (x.abs() < 1), None

    g, seen = opt(lambda x: RoundThrough.apply(x * 2, 3).sum()), []
    for _ in range(2):
        x = torch.randn(6, requires_grad=True)
        seen.append([g(x), torch.autograd.grad(g(x), x)])
    return seen


@case("whole", max_graphs=1)
def activation_checkpoint(opt):
    """A checkpointed block with dropout recomputes with the same mask."""
    block = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5), nn.Tanh())
    g = opt(lambda x: checkpoint(block, x.cos(), use_reentrant=False).sum())
    x = torch.randn(3, 4, requires_grad=True)
    for _ in range(2):
        g(x).backward()
    return [x.grad, grads(block)]


@case("partial", max_graphs=2, min_ops=6)
def tensor_hook_on_an_intermediate(opt):
    """A hook registered inside runs during backward, once, with the real gradient."""
    log = []

    def hook(grad):
        log.append(grad.clone())
        return grad * 2

    def f(x):
        y = x.sin()
        y.register_hook(hook)
        return y.square().sum()

    g, x, seen = opt(f), torch.randn(3, requires_grad=True), []
    for _ in range(2):
        loss = g(x)
        seen.append(len(log))
        loss.backward()
    return [seen, log, x.grad]


@case("whole", max_graphs=1)
def double_backward(opt):
    """The result can be differentiated twice."""
    g, x = opt(lambda x: (x.sin() * x).sum()), torch.randn(3, requires_grad=True)
    (first,) = torch.autograd.grad(g(x), x, create_graph=True)
    return [first, torch.autograd.grad(first.sum(), x)]


@case("whole", max_graphs=1)
def custom_operator(opt):
    """A torch.library operator with an untraceable body goes into the graph."""

    def f(x):
        y = scaled_cumsum(x, 2.0)
        return torch.ops.conformance.scaled_cumsum(y, 0.5) + torch.ops.aten.neg.default(y), y.shape

    g = opt(f)
    return [g(torch.randn(2, 2)) for _ in range(2)]


@case("whole", max_graphs=2)
def tensor_subclass(opt):
    """A subclass's __torch_function__ is honoured once and its type propagates."""

    class Shifted(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            out = super().__torch_function__(func, types, args, kwargs or {})
            return out + 10 if func is torch.sin else out

    g, x = opt(lambda x: torch.sin(x) * 2), torch.randn(3)
    results = [g(x), g(x.as_subclass(Shifted)), g(x)]
    return [(type(r).__name__, r.as_subclass(torch.Tensor)) for r in results]


@case("whole")
def torch_function_mode(opt):
    """A mode applies exactly once, whether entered around the call or inside it."""

    class Shifted(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            out = func(*args, **(kwargs or {}))
            return out + 10 if func is torch.sin else out

    def inside(x):
        with Shifted():
            y = torch.sin(x)
        return y + torch.sin(x)

    g, x = opt(lambda x: torch.sin(x) * 2), torch.randn(3)
    first = g(x)
    with Shifted():
        second = g(x)
    return [first, second, g(x), opt(inside)(x)]


@case("partial", max_graphs=1, min_ops=30)
def data_dependent_sizes(opt):
    """Sizes from masks, nonzero and unique follow the data, down to empty."""

    def f(x):
        kept = x[x > 0] * 2
        return kept, kept.shape[0], torch.ones(len(x.nonzero())), x.unique().numel()

    g = opt(f)
    return [g(torch.tensor(v)) for v in ([1.0, -1, 0], [1.0, 2, 3], [0.0, 0, 0])]


@case("whole", max_graphs=1)
def vmap_of_grad(opt):
    """Per-sample gradients with torch.func inside the function."""

    def loss(w, x):
        return (x @ w).tanh().sum() * x.dim()

    g = opt(lambda w, xs: torch.func.vmap(torch.func.grad(loss), in_dims=(None, 0))(w, xs))
    return [g(torch.randn(3, 2), torch.randn(4, 3)) for _ in range(2)]


@case("whole", max_graphs=1)
def functional_call(opt):
    """Substituted parameters are used for one call and the module is left as it was."""
    layer = nn.Linear(2, 2)
    weight = layer.weight
    g = opt(lambda w, x: torch.func.functional_call(layer, {"weight": w}, (x,)) - layer(x))
    return [[g(torch.randn(2, 2), torch.randn(2)) for _ in range(2)], layer.weight is weight]


@case("partial", max_graphs=2, min_ops=219)
def whole_training_step(opt):
    """Forward, backward, clipping and Adam, with a learning rate that changes."""
    model = nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 1))
    adam = torch.optim.Adam(model.parameters(), lr=0.1)

    def step(x, y):
        adam.zero_grad()
        loss = F.mse_loss(model(x), y)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        adam.step()
        return loss.detach()

    g, losses = opt(step), []
    for _ in range(3):
        losses.append(g(torch.randn(4, 2), torch.randn(4, 1)))
        adam.param_groups[0]["lr"] /= 2
    return [losses, dict(model.state_dict()), adam.state_dict()["state"]]


@case("partial", max_graphs=2, min_ops=4)
def numpy_interop(opt):
    """Arrays keep NumPy's dtypes and share memory with the tensors they came from."""

    def f(x, array):
        y = x * 2
        y.numpy()[0] = array.sum()
        return y + torch.from_numpy(np.sqrt(array)), array.mean(), array * 2

    g, seen = opt(f), []
    for start in (1, 5):
        tensor, mean, doubled = g(torch.randn(3), np.arange(start, start + 3))
        seen.append([tensor, type(mean).__name__, float(mean), str(doubled.dtype), doubled.tolist()])
    return seen


@case("whole", max_graphs=1)
def distributions(opt):
    """Reparameterized sampling and log_prob from torch.distributions."""

    def f(mean):
        normal = torch.distributions.Normal(mean, mean.exp(), validate_args=False)
        sample = normal.rsample()
        return sample, normal.log_prob(sample)

    g = opt(f)
    return [g(torch.randn(3, requires_grad=True)) for _ in range(2)]

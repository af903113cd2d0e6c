"""Autograd functions, checkpoints, torch.func, __torch_function__ and whole training steps."""

import warnings

import torch
import torch.nn.functional as F
from harness import case, opaque_call, outcome
from torch import nn
from torch.autograd import Function
from torch.autograd.function import once_differentiable
from torch.func import functional_call, grad, grad_and_value, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint


def grads(model):
    return {name: p.grad for name, p in model.named_parameters()}


def with_gradient(g, *sizes):
    x = torch.randn(*sizes, requires_grad=True)
    y = g(x)
    y.square().sum().backward()
    return y, x.grad


class Reverse(Function):
    @staticmethod
    def forward(ctx, x, alpha):
        ctx.alpha = alpha
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -ctx.alpha * gradient, None


class Cube(Function):
    @staticmethod
    def forward(x, scale=2.0):
        return x**3 * scale, x.argmax()

    @staticmethod
    def setup_context(ctx, inputs, output):
        x, ctx.scale = inputs
        ctx.save_for_backward(x)
        ctx.mark_non_differentiable(output[1])

    @staticmethod
    def backward(ctx, gradient, _):
        (x,) = ctx.saved_tensors
        return gradient * x**2 * ctx.scale, None


class Recorder(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.calls.append((func.__name__, len(types), len(args), None if kwargs is None else list(kwargs)))
        return func(*args, **(kwargs or {}))


class Tagged(torch.Tensor):
    pass


@case("whole", max_graphs=1)
def function_with_setup_context(opt):
    """Defaults are bound, and an output that is not differentiable stays so."""
    g, x = opt(lambda x: Cube.apply(x.sin())), torch.randn(3, requires_grad=True)
    cube, position = g(x)
    (first,) = torch.autograd.grad(cube.sum(), x, create_graph=True)
    return [cube, position, first, g(x)]


@case("whole", max_graphs=2)
def function_with_a_scheduled_number(opt):
    """A number that changes on each step reaches the backward of that step."""
    g = opt(lambda x, alpha: Reverse.apply(x * 2, alpha).sin())
    return [with_gradient(lambda x, step=step: g(x, 0.1 + step / 10), 3) for step in range(5)]


@case("whole")
def function_sees_what_the_trace_changed(opt):
    """Its forward reads state that was written just before, and tensors that it was not given."""
    state = {}

    class Shift(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(state["offset"].exp())
            ctx.shape = x.shape
            return x.flatten() + state["offset"]

        @staticmethod
        @once_differentiable
        def backward(ctx, gradient):
            return (gradient * ctx.saved_tensors[0]).view(ctx.shape)

    def f(x):
        state["offset"] = x.detach().max()
        return Shift.apply(x)

    g = opt(f)
    return [with_gradient(g, 2, 2) for _ in range(2)]


@case("any")
def function_with_boxed_gradients(opt):
    """Its backward gets a list, on the versions of PyTorch that have the option."""

    class Boxed(Function):
        boxed_grads_call = True

        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, gradients):
            return gradients[0].expand(2, 2)

    return with_gradient(opt(lambda x: Boxed.apply(x.sin())), 2, 2)


@case("partial", max_graphs=4, min_ops=12)
def function_with_side_effects(opt):
    """Those of the forward and of the backward each happen once for each call."""
    log = []

    class Noisy(Function):
        @staticmethod
        def forward(ctx, x, is_loud):
            if is_loud:
                log.append("forward")
            return x * 2

        @staticmethod
        def backward(ctx, gradient):
            log.append(len(log))
            return gradient * len(log), None

    g = opt(lambda x, is_loud: Noisy.apply(x.sin(), is_loud).cos())
    return [[with_gradient(lambda x, on=on: g(x, on), 3) for on in (True, False, False, True)], log]


@case("whole", max_graphs=1)
def checkpoint_of_structures(opt):
    """Keywords, closures, nesting, one tensor given twice, and a result that is more than tensors."""
    attention, norm, passed = nn.MultiheadAttention(4, 2), nn.BatchNorm1d(4), [1]

    def block(query, key, *, extra):
        out = attention(query, key, key)[0]
        return {"out": checkpoint(torch.tanh, out, use_reentrant=False), "same": query is key, "extra": extra}

    def f(x):
        hidden = norm(x)
        return checkpoint(block, hidden, hidden, extra=passed, use_reentrant=False)

    x = torch.randn(3, 4, requires_grad=True)
    result = opt(f)(x)
    result["out"].sum().backward()
    return [result, result["extra"] is passed, x.grad, grads(attention), norm.running_mean]


@case("partial", max_graphs=2, min_ops=2)
def checkpoint_with_side_effects(opt):
    """They happen again in the recomputation, also on an object that the function made."""

    def f(x):
        seen = []

        def block(t):
            seen.append(1)
            return t.sin().exp()

        return checkpoint(block, x * 2, use_reentrant=False) + 1, seen

    y, seen = opt(f)(torch.randn(3, requires_grad=True))
    before = len(seen)
    y.sum().backward()
    return [y, before, len(seen)]


@case("whole")
def checkpoint_that_restores_state(opt):
    """State that is set for a while is no side effect, and a function may compute nothing."""
    settings = {"factor": 1, "is_inside": False}

    def block(x):
        before = settings["factor"]
        settings.update(factor=3, is_inside=True)
        try:
            return x.sin() * settings["factor"]
        finally:
            settings.update(factor=before, is_inside=False)

    def f(x):
        return checkpoint(block, checkpoint(lambda t: t, x, use_reentrant=False), use_reentrant=False)

    return [with_gradient(opt(f), 3), settings]


@case("partial", max_graphs=2, min_ops=2)
def reentrant_checkpoint(opt):
    """It gives the parameters their gradients with the same dropout mask."""
    block = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5))
    g = opt(lambda x: checkpoint(block, x.cos(), use_reentrant=True).tanh())
    return [with_gradient(g, 3, 4), grads(block)]


@case("whole", max_graphs=2)
def transforms_with_changing_batches(opt):
    """Functions and checkpoints follow the batch size."""
    layer = nn.Linear(4, 6)

    def block(x):
        return F.dropout(layer(x)).view(x.shape[0] * 2, 3)

    g = opt(lambda x: Reverse.apply(checkpoint(block, x, use_reentrant=False), 0.5).view(len(x), -1))
    return [[with_gradient(g, batch, 4) for batch in (2, 3, 5, 7)], grads(layer)]


@case("whole", max_graphs=2)
def per_sample_gradients(opt):
    """vmap of grad of functional_call, over batches of changing size."""
    model = nn.Sequential(nn.Linear(3, 4), nn.ReLU(inplace=True), nn.Linear(4, 2))
    weights = {name: p.detach() for name, p in model.named_parameters()}

    def loss(weights, x, y):
        return F.mse_loss(functional_call(model, weights, (x,)), y)

    g = opt(lambda xs, ys: vmap(grad(loss), in_dims=(None, 0, 0))(weights, xs, ys))
    return [g(torch.randn(batch, 3), torch.randn(batch, 2)) for batch in (5, 6, 7)]


@case("whole", max_graphs=1)
def torch_func_options(opt):
    """Dimensions, chunks, randomness, argnums, auxiliary results, nesting and outer autograd."""
    scale = torch.randn(3, requires_grad=True)

    def loss(a, b):
        return (a * b * scale).sin().sum(), {"product": a * b}

    def f(x):
        noisy = vmap(lambda row: row + torch.rand(()), 1, 1, randomness="different")(x)
        outer = vmap(vmap(torch.dot, (None, 0)), (0, None), chunk_size=2)(x, x)
        gradients, (value, aux) = grad_and_value(loss, (0, 1), has_aux=True)(x[0], x[1])
        return noisy, noisy.stride(), outer, gradients, value, aux, grad(grad(torch.sin))(x[0, 0])

    results = opt(f)(torch.randn(4, 3))
    results[3][0].sum().backward()
    return [results, scale.grad]


@case("any")
def torch_func_differs_from_a_plain_call(opt):
    """Its errors, and what its wrappers say of themselves."""
    x = torch.randn(2, 3, requires_grad=True)
    functions = [
        lambda x: vmap(lambda row: row * row.requires_grad)(x),
        lambda x: vmap(lambda row: row + torch.rand(()))(x),
        lambda x: vmap(lambda row: row if row.sum() > 0 else -row)(x),
        lambda x: grad(torch.sin)(x),
        lambda x: vmap(lambda row: Reverse.apply(row, 1.0))(x),
        lambda x: torch.func.jacrev(torch.sin)(x[0]),
    ]
    return [outcome(opt(f), x) for f in functions]


def many_kinds_of_call(x):
    y = 2 - F.relu(x + 1).view(-1, x.shape[0]).T
    y[0] = torch.cat([x, y], dim=0)[1] ** 2
    with torch.no_grad():
        y *= x.size(1) > x.dim()
    return F.linear(y, x).split(1), -y < x, y.to(torch.float64), len(y)


@case("whole")
def mode_sees_what_it_sees_in_eager(opt):
    """Functions, methods, operators and attributes, each once and with the same arguments."""
    g, x = opt(many_kinds_of_call), torch.randn(2, 3)
    with Recorder() as outer, Recorder() as inner:
        results = [g(x), g(x)]
    return [results, g(x), outer.calls, inner.calls]


@case("whole")
def subclass_sees_what_it_sees_in_eager(opt):
    """The same for a subclass, whose class its results take."""
    calls = []

    class Logged(Tagged):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            calls.append((func.__name__, [each.__name__ for each in types], len(args), kwargs is None))
            return super().__torch_function__(func, types, args, kwargs)

    x = torch.randn(2, 3)
    results = opt(many_kinds_of_call)(x.as_subclass(Logged))
    mixed = opt(lambda a, b: torch.add(a, b))(x.as_subclass(Tagged), x.as_subclass(Logged))
    seen = list(calls)
    tensors = [*results[0], *results[1:3], mixed]
    return [seen, [(type(each).__name__, each.as_subclass(torch.Tensor)) for each in tensors]]


@case("whole")
def subclass_made_inside(opt):
    """It keeps its class, its attributes and its history, and its own operators come first."""

    class Odd(Tagged):
        def __radd__(self, other):
            return self * 10

    def f(x):
        y = x.sin().as_subclass(Odd)
        z = x + y
        z.note = "kept"
        return z

    x = torch.randn(3, requires_grad=True)
    z = opt(f)(x)
    z.sum().backward()
    return [type(z).__name__, z.note, z.as_subclass(torch.Tensor), x.grad]


@case("partial", max_graphs=3, min_ops=6)
def break_inside_a_mode(opt):
    """The mode is really entered for the code after the break, and is left on an exception."""

    def f(x, fails):
        with Recorder() as recorder:
            y = x.sin()
            opaque_call()
            y = y * y.sum().item()
            if fails:
                raise ValueError("stop")
        return y.cos(), recorder.calls

    g, x = opt(f), torch.randn(3)
    return [outcome(g, x, False), outcome(g, x, True), torch._C._len_torch_function_stack()]


@case("whole")
def default_device(opt):
    """torch.device as a context, inside and outside, and set_default_device."""

    def f(x):
        with torch.device("meta"):
            inner = torch.ones(2) + 1
        return inner.device, torch.zeros(2).sin().device, torch.zeros(2, device="cpu") + x

    g, x = opt(f), torch.randn(2)
    results = [g(x)]
    with torch.device("meta"):
        results.append(g(x))
    torch.set_default_device("meta")
    try:
        results.append(g(x))
    finally:
        torch.set_default_device(None)
    return [results, g(x)]


@case("whole", max_graphs=1)
def inference_mode_inside(opt):
    """As a context and as a decorator."""

    @torch.inference_mode()
    def score(x):
        return x.exp()

    def f(x):
        with torch.inference_mode():
            y = x.sin()
        return y, score(x), x.cos()

    results = opt(f)(torch.randn(3, requires_grad=True))
    return [results, [each.is_inference() for each in results], torch.is_inference_mode_enabled()]


@case("partial", max_graphs=3, min_ops=18)
def break_inside_inference_mode(opt):
    """The mode lasts across a break, and ends with an error that the graph raises."""

    def f(x, index):
        with torch.inference_mode():
            y = x.sin()
            opaque_call()
            y = y + 1
        with torch.inference_mode():
            z = x[index]
        return y.is_inference(), z.is_inference(), x.cos()

    g, x = opt(f), torch.randn(3, requires_grad=True)
    return [[outcome(g, x, torch.tensor([at])), torch.is_inference_mode_enabled()] for at in (0, 7, 1)]


@case("partial", max_graphs=1, min_ops=22)
def attention_kernels_chosen_inside(opt):
    """The choice holds for the block and no longer."""

    def f(x):
        with sdpa_kernel(SDPBackend.MATH):
            y = F.scaled_dot_product_attention(x, x, x)
            is_flash_on = torch.backends.cuda.flash_sdp_enabled()
        return (
            y + F.scaled_dot_product_attention(x, x, x),
            is_flash_on,
            torch.backends.cuda.flash_sdp_enabled(),
        )

    g = opt(f)
    return [g(torch.randn(1, 2, 4, 8)) for _ in range(2)]


def train(opt, make_optimizer):
    # The gradient of a bias before a batch norm is rounding error alone, which Adam would scale up to its
    # rate.
    first = nn.Linear(4, 8, bias=False)
    model = nn.Sequential(first, nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.1), nn.Linear(8, 3))
    optimizer = make_optimizer(model.parameters())
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 50)

    def step(x, y):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        return loss.item()

    g = opt(step)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        losses = [g(torch.randn(6, 4), torch.randint(3, (6,))) for _ in range(50)]
    return [losses, dict(model.state_dict()), [str(each.message) for each in caught]]


@case("partial", max_graphs=6, min_ops=3000)
def fifty_steps_of_sgd(opt):
    """With momentum, clipping and a schedule."""
    return train(opt, lambda parameters: torch.optim.SGD(parameters, lr=0.1, momentum=0.9))


@case("partial", max_graphs=6, min_ops=4515)
def fifty_steps_of_adam(opt):
    """Its step count and learning rate change on each call."""
    return train(opt, lambda parameters: torch.optim.AdamW(parameters, lr=0.01))

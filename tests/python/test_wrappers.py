"""What `optimize` and `disable` return: its copies, its place in a class, and its nesting."""

import copy
import functools
import pickle
import threading
import warnings

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torchtrace
from torchtrace import disable, optimize, passes

X = torch.arange(6.0).view(2, 3)
copiers = pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 3)

    def forward(self, x):
        return self.linear(x).sin()


def sine(x):
    return x.sin()


@optimize()
def decorated(x):
    return x.sin()


def sin_to_cos(gm):
    for node in gm.graph.find_nodes(op="call_method"):
        if node.target == "sin":
            node.target = "cos"


def editing_backend(gm, example_inputs):
    sin_to_cos(gm)
    gm.recompile()
    return gm.forward


def targets():
    graphs = [stub.graph.graph for stub in torchtrace.stubs() if stub.kind == "compiled"]
    calls = [[node.target for node in graph.nodes if node.op.startswith("call")] for graph in graphs]
    return [[getattr(target, "__name__", target) for target in graph] for graph in calls]


def net_with_optimized_forward(how, **options):
    if how == "assigned":
        net = Net()
        net.forward = optimize(**options)(net.forward)
        return net

    class Decorated(Net):
        @optimize(**options)
        def forward(self, x):
            return self.linear(x).sin()

    return Decorated()


either_way = pytest.mark.parametrize("how", ["assigned", "decorated"])


@copiers
@pytest.mark.parametrize("wrap", [optimize(), disable])
def test_a_copy_of_a_module_with_a_wrapped_forward_uses_its_own_weights(wrap, duplicate):
    net = Net()
    net.forward = wrap(net.forward)
    twin = duplicate(net)
    twin(X).sum().backward()
    assert twin.linear.weight.grad is not None and net.linear.weight.grad is None
    assert type(twin.forward) is type(net.forward)


@copiers
@pytest.mark.parametrize("target", [sine, functools.partial(sine), decorated])
def test_a_copy_of_an_optimized_callable_keeps_its_options_and_attributes(target, duplicate):
    optimized = optimize(passes=[sin_to_cos])(target)
    optimized.note = "mine"
    twin = duplicate(optimized)
    assert_close(twin(X), X.cos())
    assert twin.note == "mine"


@copiers
def test_a_decorated_function_is_copied_by_name(duplicate):
    assert duplicate(decorated) is decorated


def test_a_deep_copy_shares_the_backend():
    class Backend:
        def __init__(self):
            self.lock, self.count = threading.Lock(), 0

        def __call__(self, gm, example_inputs):
            self.count += 1
            return gm.forward

    backend = Backend()
    for target in (sine, Net()):
        copy.deepcopy(optimize(backend)(target))(X)
    assert backend.count == 2


def test_an_inner_function_with_nothing_to_lose_joins_the_outer_graph():
    inner = optimize("native")(sine)
    outer = optimize("eager", nopython=True)(lambda x: inner(x).exp())
    outer(X)
    assert targets() == [["sin", "exp"]]


@pytest.mark.parametrize("options", [{"passes": [sin_to_cos]}, {"backend": editing_backend}])
def test_an_inner_function_keeps_its_edits(options):
    inner = optimize(**options)(sine)

    def outer(x):
        return inner(x) + x.sin()

    assert_close(optimize()(outer)(X), X.cos() + X.sin())
    with optimize():
        result = outer(X)
    assert_close(result, X.cos() + X.sin())
    with pytest.raises(torchtrace.GraphBreakError):
        optimize(nopython=True)(outer)(X)


def test_an_inner_module_keeps_its_taps():
    outer = optimize()(nn.Sequential(optimize(passes=[passes.tap_all()])(Net()), nn.Tanh()))
    with torchtrace.record() as log:
        outer(X)
    assert [entry.name for entry in log] == ["linear", "sin"]


def test_an_inner_function_keeps_nopython():
    @optimize(nopython=True)
    def inner(x):
        torchtrace.graph_break()
        return x + 1

    with pytest.raises(torchtrace.GraphBreakError, match="graph_break"):
        optimize()(lambda x: inner(x.sin()))(X)


@either_way
@pytest.mark.parametrize("options", [{"passes": [sin_to_cos]}, {"backend": editing_backend}])
def test_export_keeps_the_edits_of_an_optimized_forward(how, options):
    net = net_with_optimized_forward(how, **options)
    assert_close(torchtrace.export(net, X).graph_module(X), net.linear(X).cos())


@either_way
def test_export_keeps_the_taps_of_an_optimized_forward(how):
    gm, _ = torchtrace.export(net_with_optimized_forward(how, passes=[passes.tap_all()]), X)
    with torchtrace.record() as log:
        gm(X)
    assert [entry.name for entry in log] == ["linear", "sin"]


@pytest.mark.parametrize("options", [{"passes": [sin_to_cos]}, {"backend": editing_backend}])
def test_export_does_not_drop_the_edits_of_an_optimized_child(options):
    with pytest.raises(torchtrace.GraphBreakError, match="options of its own"):
        torchtrace.export(nn.Sequential(optimize(**options)(Net())), X)


@pytest.mark.parametrize("options", [{}, {"nopython": True}])
def test_export_goes_through_an_optimized_child(options):
    net = nn.Sequential(optimize(**options)(Net()))
    assert_close(torchtrace.export(net, X).graph_module(X), net(X))


@either_way
def test_a_module_has_the_stubs_and_report_of_its_optimized_forward(how):
    net = net_with_optimized_forward(how)
    assert str(torchtrace.explain(net)(X)).startswith("1 graph")
    assert torchtrace.stubs(net) == torchtrace.stubs(net.forward) == torchtrace.stubs() != []
    assert str(torchtrace.report(net)) == str(torchtrace.report())


def test_a_bound_method_has_only_its_own_stubs():
    def breaking(x):
        x = x.sin()
        torchtrace.graph_break()
        return x.exp()

    class Codec:
        def encode(self, x):
            return breaking(x)

        def decode(self, x):
            return x.cos()

    codec = Codec()
    encode, decode = optimize()(codec.encode), optimize()(codec.decode)
    encode(X)
    own = torchtrace.stubs()
    decode(X)
    assert torchtrace.stubs(encode) == torchtrace.stubs(codec.encode) == own
    assert torchtrace.stubs(decode) == torchtrace.stubs()[len(own) :] != []
    assert str(torchtrace.report(encode)).startswith("2 graphs")
    assert str(torchtrace.report(decode)).startswith("1 graph")


def test_methods_under_one_decorator_lose_no_stubs():
    class Codec:
        encode = torch.no_grad()(lambda self, x: x.sin())
        decode = torch.no_grad()(lambda self, x: x.cos())

    codec = Codec()
    for method in (codec.encode, codec.decode):
        optimize()(method)(X)
        assert torchtrace.stubs()[-1] in torchtrace.stubs(method)
        assert torchtrace.stubs()[-1].name in str(torchtrace.report(method))


def test_a_decorated_function_has_its_stubs_from_a_with_block():
    wrapped = torch.no_grad()(sine)
    with optimize():
        wrapped(X)
    assert torchtrace.stubs(wrapped) == torchtrace.stubs() != []


def test_the_report_of_an_inlined_function_says_where_to_look():
    outer = optimize()(lambda x: sine(x))
    outer(X)
    assert "has no report of its own" in str(torchtrace.report(sine))


@pytest.mark.parametrize("convert", [torch.jit.script, lambda module: torch.jit.trace(module, X)])
def test_torchscript_modules(convert):
    with warnings.catch_warnings(action="ignore"):  # TorchScript is deprecated
        script = convert(nn.ReLU())
    assert_close(optimize()(script)(X - 2), script(X - 2))
    assert "graph" in str(torchtrace.explain(script)(X))
    assert torchtrace.stubs(script) == torchtrace.stubs()
    assert torchtrace.find_nan(script, X) is None


@pytest.mark.parametrize("wrap", [optimize(), disable])
def test_a_class_attribute_binds_as_the_original_does(wrap):
    net = Net()

    class Holder:
        gain = 2
        bound = wrap(net.forward)
        builtin = wrap(torch.sin)
        partial = staticmethod(wrap(functools.partial(sine)))

        @wrap
        @staticmethod
        def static(x):
            return x.sin()

        @wrap
        @classmethod
        def of_class(cls, x):
            return x * cls.gain

        @wrap
        def method(self, x):
            return x * self.gain

    class Child(Holder):
        gain = 3

    def use(holder):
        calls = holder.bound, holder.builtin, holder.partial, holder.static, holder.of_class
        return [call(X) for call in calls], Child().method(X)

    for holder in (Child, Child()):
        for run in (use, optimize()(use)):
            assert_close(run(holder), ([net(X), X.sin(), X.sin(), X.sin(), X * 3], X * 3))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("wrap", [optimize(), disable])
def test_a_partial_binds_only_where_python_binds_it(wrap):
    def count(*args):
        return len(args)

    class Holder:
        plain = functools.partial(count)
        wrapped = wrap(plain)

    assert Holder().wrapped(X) == Holder().plain(X)


@copiers
def test_a_disabled_module_is_a_module(duplicate):
    net = Net()
    keys, linear, expected = list(net.state_dict()), net.linear, net(X)
    net.linear = disable(linear)
    assert list(net.state_dict()) == keys and net.linear.weight is linear.weight
    assert not net.eval().linear.training and not linear.training
    twin = duplicate(net)
    assert twin.linear.weight is not linear.weight
    for each in (net, twin):
        torchtrace.reset()
        assert_close(optimize()(each)(X), expected)
        assert_close(optimize()(each.linear.forward)(X), linear(X))
        assert targets() == [["sin"]]


def test_a_disabled_bound_method_stays_out_of_capture():
    hidden = disable(Net().forward)
    outer = optimize()(lambda x: hidden(x.cos()).exp())
    outer(X)
    with optimize():
        hidden(X)
    assert targets() == [["cos"], ["exp"]]


@pytest.mark.parametrize("wrap", [optimize(), disable])
def test_a_class_is_refused(wrap):
    with pytest.raises(TypeError, match=r"not the class Net: write .*\(Net\(\.\.\.\)\)"):
        wrap(Net)


@pytest.mark.parametrize("wrap", [optimize(), disable])
def test_a_wrapped_module_is_an_instance_of_the_originals_class(wrap):
    def choose(module, x):
        return module(x) if isinstance(module, Net) and not isinstance(module, nn.Linear) else -x

    net = Net()
    assert_close(choose(wrap(net), X), net(X))
    assert_close(optimize()(choose)(wrap(net), X), net(X))


@pytest.mark.parametrize("wrap", [optimize(), disable])
def test_a_parametrization_of_a_wrapped_module_reaches_the_original(wrap):
    original = nn.Linear(3, 3)
    plain, wrapped = copy.deepcopy(original), wrap(original)
    wrapped(X)
    for each in (plain, wrapped):
        nn.utils.parametrizations.weight_norm(each).parametrizations.weight.original0.data.mul_(2)
    assert_close([wrapped(X), original(X), copy.deepcopy(wrapped)(X)], [plain(X)] * 3)
    for each in (plain, wrapped):
        nn.utils.parametrize.remove_parametrizations(each, "weight")
    assert type(original) is nn.Linear
    assert_close([wrapped(X), original(X)], [plain(X)] * 2)


def test_an_optimized_container_can_be_edited():
    original = nn.Sequential(nn.ReLU(), nn.ReLU())
    layers = same = optimize()(original)
    layers[1] = tanh = nn.Tanh()
    del layers[0]
    layers += optimize()(nn.Sequential(nn.Sigmoid()))
    assert layers is same and tanh in layers and list(reversed(layers))[1] is tanh
    assert len(layers + layers) == len(layers * 2) == len(original) * 2 == 4
    assert_close(layers(X), X.tanh().sigmoid())
    assert "a" in optimize()(nn.ModuleDict({"a": tanh}))


def test_an_optimized_module_can_be_a_context_manager():
    class Managed(Net):
        def __enter__(self):
            return self

        def __exit__(self, *exception):
            self.is_closed = True

    net = optimize()(Managed())
    with net as entered:
        assert entered is net
    assert net.is_closed


def test_equal_taps_share_a_cache():
    for _ in range(2):
        optimize(passes=[passes.tap_all()])(sine)(X)
    assert len(torchtrace.stubs()) == 1


def test_logs_name_the_function_under_a_decorator(capfd):
    @torch.no_grad()
    def apply(x, name):
        return getattr(x, name)()

    def decorated(function):
        @functools.wraps(function)
        def wrapper(*args):
            return function(*args)

        return wrapper

    torchtrace.set_logs("recompiles")
    try:
        with optimize("eager"):
            decorated(apply)(X, "sin")
            decorated(apply)(X, "cos")
    finally:
        torchtrace.set_logs("")
    assert "recompiling apply:" in capfd.readouterr().err

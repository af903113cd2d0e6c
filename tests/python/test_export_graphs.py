"""export, dispatch_trace and joint_graph against eager, beyond the cases of test_export.py."""

import collections
import copy
import enum
import functools
import json
import pickle
import re
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn
from torch.testing import assert_close
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import checkpoint

import torchtrace
from torchtrace import TorchTraceError

aten = torch.ops.aten
X = torch.arange(6.0).view(2, 3)
Pair = collections.namedtuple("Pair", "left right")


def exported(f, *args, **kwargs):
    return torchtrace.export(f, *args, kwargs=kwargs).graph_module


def traced(f, *args, **kwargs):
    """dispatch_trace's graph, called as `f` is."""
    gm = torchtrace.dispatch_trace(f, args, kwargs)
    return lambda *args, **kwargs: pytree.tree_unflatten(gm(*pytree.tree_leaves((args, kwargs))), gm.out_spec)


both = pytest.mark.parametrize("capture", [exported, traced])


def targets(gm):
    return [node.target for node in gm.graph.nodes if node.op == "call_function"]


class Mode(enum.Enum):
    FAST = 1


@both
def test_structures_constants_and_untouched_tensors_come_back(capture):
    kept = torch.ones(2)

    def fn(batch, *rest, scale=2.0, **options):
        y = batch["pair"].left * scale + rest[1] * options["gain"]
        return {
            "y": Pair(y, y),
            "same": rest[0],
            "kept": kept,
            "facts": [None, "a'\n", Mode.FAST, y.dtype, -torch.inf],
        }

    def arguments():
        return ({"pair": Pair(torch.randn(3), None)}, torch.randn(1), torch.randn(3)), {"gain": 3}

    args, kwargs = arguments()
    graph = capture(fn, *args, **kwargs)
    args, kwargs = arguments()
    got, want = graph(*args, **kwargs), fn(*args, **kwargs)
    assert got.pop("facts") == want.pop("facts")
    assert_close(got, want)
    assert got["y"].left is got["y"].right and got["same"] is args[1] and got["kept"] is kept


@both
def test_a_graph_needs_no_operation_and_no_argument(capture):
    assert capture(lambda x: x, X)(X) is X
    assert capture(lambda: torch.tensor([1.0]).add_(1))().tolist() == [2]


@both
@pytest.mark.parametrize("make", [lambda f: f, functools.partial, lambda f: torchtrace.optimize()(f)])
def test_any_callable_works(capture, make):
    model = nn.Linear(3, 2)
    for f in (model, model.forward, torch.sin):
        assert_close(capture(make(f), X)(X + 1), f(X + 1))


def test_export_binds_arguments_as_the_function_does():
    def fn(x, y, scale=2):
        return (x - y) * scale

    gm, guards = torchtrace.export(fn, X, kwargs={"y": X})
    assert_close(gm(y=X, x=X + 1, scale=2), torch.full((2, 3), 2.0))
    assert_close(fx.Interpreter(gm).run(X + 1, X), torch.full((2, 3), 2.0))
    assert any("L['x']" in guard for guard in guards)
    with pytest.raises(TorchTraceError, match="scale"):
        gm(X, X, 3)


@both
@pytest.mark.parametrize(
    ("given", "complaint"),
    [
        ({"x": X, "n": 2}, r"batch\['n'\] being 1, and was given 2"),
        ({"x": X, "n": True}, r"batch\['n'\]"),
        ({"x": X[:1], "n": 1}, r"batch\['x'\].*shape"),
        ({"x": X.double(), "n": 1}, "dtype"),
        ({"x": X.T.contiguous().T, "n": 1}, "strides"),
        ({"x": 1.0, "n": 1}, "a tensor"),
    ],
)
def test_what_was_specialised_is_checked(capture, given, complaint):
    graph = capture(lambda batch: batch["x"].sum() / len(batch["x"]) + batch["n"], {"x": X, "n": 1})
    with pytest.raises(TorchTraceError, match=complaint):
        graph(given)


@both
def test_an_opaque_argument_must_be_the_same_object(capture):
    settings = types.SimpleNamespace(gain=X)
    graph = capture(lambda x, settings: x * settings.gain, X, settings)
    assert_close(graph(X + 1, settings), (X + 1) * X)
    with pytest.raises(TorchTraceError, match="settings"):
        graph(X, types.SimpleNamespace(gain=X + 1))


@both
def test_one_example_tensor_can_stand_for_several_arguments(capture):
    assert_close(capture(lambda a, b: a - b + X, X, X)(X + 5, X + 1), X + 4)


@both
def test_a_test_of_identity_is_kept(capture):
    def fn(a, b):
        return a * 2 if a is b else a - b

    y = X + 1
    for example, other in [((X, X), (X, y)), ((X, y), (X, X))]:
        graph = capture(fn, *example)
        assert_close(graph(*example), fn(*example))
        with pytest.raises(TorchTraceError, match="whether"):
            graph(*other)


@both
def test_failures_say_where(capture):
    with pytest.raises(TorchTraceError, match=re.escape("result['extra'][1] is a SimpleNamespace")):
        capture(lambda x: {"extra": [x, types.SimpleNamespace()]}, X)
    with pytest.raises(torchtrace.GraphBreakError, match=r"test_export_graphs\.py"):
        capture(lambda x: x if x.sum() > 0 else -x, X)
    with pytest.raises(TypeError, match="missing"):
        capture(lambda x, y: x, X)
    x = X.clone().requires_grad_()
    x.grad = X
    with pytest.raises(TorchTraceError, match=r"x\.grad"):
        capture(lambda x: x.grad * 2, x)


def test_the_functions_own_exception_comes_through_and_spares_tensors():
    count = torch.zeros(())

    def fn(x):
        count.add_(1)
        x.add_(1)
        raise KeyError("mine")

    x = X.clone()
    with pytest.raises(KeyError, match="mine"):
        torchtrace.export(fn, x)
    assert count == 0 and torch.equal(x, X)


@both
def test_side_effects_are_left_out_with_a_warning(capture, capsys):
    seen = []

    def fn(batch):
        print("hello")
        seen.append(batch["x"].sin())
        batch["y"] = batch["x"] * 2
        return batch

    batch = {"x": X}
    with pytest.warns(UserWarning, match="changes .*seen.*calls print") as warned:
        graph = capture(fn, batch)
    assert warned[0].filename == __file__
    assert not seen and list(batch) == ["x"] and not capsys.readouterr().out
    assert_close(graph(batch), {"x": X, "y": X * 2})
    with pytest.raises(TorchTraceError, match="result is a list from outside"):
        capture(lambda x: seen.append(x) or seen, X)


@pytest.mark.filterwarnings("error")
def test_state_that_is_put_back_is_no_side_effect():
    state, stack = types.SimpleNamespace(busy=False), []

    def fn(x):
        state.busy = True
        stack.append(x)
        state.busy = False
        return stack.pop() + 1

    assert_close(exported(fn, X)(X), X + 1)


class Normed(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv1d(2, 2, 1), nn.BatchNorm1d(2)
        self.instance = nn.InstanceNorm1d(2, track_running_stats=True)
        self.unused = nn.Parameter(torch.ones(1))

    def forward(self, x):
        return F.dropout(self.instance(self.norm(self.conv(x))).tanh() + self.norm.running_mean[:, None])


@both
def test_training_updates_buffers_only_when_the_graph_is_called(capture):
    model, x = Normed(), torch.randn(4, 2, 3)
    twin, state = copy.deepcopy(model), torch.get_rng_state()
    graph = capture(model, x)
    assert_close(model.state_dict(), twin.state_dict())
    assert torch.equal(state, torch.get_rng_state())
    got = [graph(x), graph(x + 1)]
    torch.set_rng_state(state)
    assert_close(got, [twin(x), twin(x + 1)])
    assert_close(model.state_dict(), twin.state_dict())


def test_parameters_keep_their_names_and_a_copy_keeps_its_checks():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    model[1].weight = model[0].weight
    for gm in (exported(model, X), torchtrace.dispatch_trace(model, (X,))):
        assert dict(gm.named_parameters()).keys() == dict(model.named_parameters()).keys()
        assert gm.get_parameter("0.weight") is model[0].weight
        twin = copy.deepcopy(gm)
        assert_close(twin(X), gm(X))
        with pytest.raises(TorchTraceError, match="shape"):
            twin(X[:1])
    assert twin.in_spec == gm.in_spec


@pytest.mark.parametrize("make", [lambda f, args: exported(f, *args), torchtrace.dispatch_trace])
def test_a_pickle_keeps_checks_random_operations_and_origins(make):
    model = nn.Linear(3, 2)
    gm = make(lambda x, gain: model(x)[:, :1] * gain + torch.rand(1), (X, 2))
    loaded = pickle.loads(pickle.dumps(gm))
    results = []
    for graph in (gm, loaded):
        torch.manual_seed(1)
        results.append([graph(X, 2), graph(X, 2)])
    assert_close(*results)
    assert getattr(loaded, "out_spec", None) == getattr(gm, "out_spec", None)
    assert dict(torchtrace.to_networkx(loaded).nodes) == dict(torchtrace.to_networkx(gm).nodes)
    with pytest.raises(TorchTraceError, match="gain"):
        loaded(X, 3)


@both
def test_an_argument_may_be_called_self(capture):
    assert_close(capture(lambda self, other: self - other, X, X)(X + 1, X), torch.ones(2, 3))


def test_joint_graph_of_the_identity():
    joint = torchtrace.joint_graph(lambda x: x, (X[0].clone().requires_grad_(),))
    assert_close(joint(X[0], X[1]), (X[0], X[1]))


@both
def test_names_that_code_cannot_spell_do_no_harm(capture):
    class Odd(nn.Module):
        def __init__(self):
            super().__init__()
            for name in ("graph", "class", 'a") + 1/0 + ("', "a 1 0"):
                self.add_module(name, nn.Linear(3, 3))

        def forward(self, torch):
            for layer in self.children():
                torch = layer(torch)
            return torch

    model = Odd()
    assert_close(capture(model, X)(X), model(X))


@both
def test_no_grad_regions_stop_gradients_and_leave_the_callers_mode(capture):
    def fn(x):
        with torch.no_grad():
            scale = x.sum()
        return x * scale

    x = X.clone().requires_grad_()
    graph = capture(fn, x)
    assert_close(torch.autograd.grad(graph(x).sum(), x), torch.autograd.grad(fn(x).sum(), x))
    with torch.no_grad():
        assert not graph(x).requires_grad and not torch.is_grad_enabled()


@both
def test_autocast_regions(capture):
    def fn(x):
        with torch.autocast("cpu"):
            return x @ x.T

    assert_close(capture(fn, X)(X), fn(X))
    gm = exported(fn, X)
    with torch.autocast("cpu"), pytest.raises(TorchTraceError, match="autocast"):
        gm(X)


def test_a_backend_finds_its_stub_under_export():
    names = []

    def backend(gm, example_inputs):
        names.append(torchtrace.stub(gm).name)
        return gm

    torchtrace.export(torchtrace.optimize(backend)(torch.sin), X)
    assert names == ["__compiled_fn_1"] and torchtrace.stubs() == []


def test_each_mutated_input_gets_one_final_copy():
    def fn(a, b):
        a[0] += b[1]
        a.T[1].mul_(2)
        torch.add(a, 1, out=b)
        return a

    gm = torchtrace.dispatch_trace(fn, (X, X + 1))
    mutable = [getattr(getattr(target, "_schema", None), "is_mutable", False) for target in targets(gm)]
    assert mutable[-2:] == [True, True] and sum(mutable) == 2
    got, want = (X.clone(), X + 1), (X.clone(), X + 1)
    assert gm(*got)[0] is got[0]
    fn(*want)
    assert_close(got, want)


def test_a_view_of_a_mutated_input_shares_its_memory():
    x = X.clone()
    (row,) = torchtrace.dispatch_trace(lambda x: x.add_(1).unbind()[1][1:], (x,))(x)
    row.zero_()
    assert x.tolist() == [[1, 2, 3], [4, 0, 0]]


@pytest.mark.parametrize("inside", [False, True])
def test_batch_norm_in_inference_mode(inside):
    model = nn.BatchNorm1d(3)
    twin = copy.deepcopy(model)
    with torch.inference_mode(not inside):
        graph = traced(torch.inference_mode()(model.forward), X)
        assert_close(model.state_dict(), twin.state_dict())
        assert_close(graph(X), twin(X))
    assert_close(model.state_dict(), twin.state_dict())


def test_one_hot_keeps_its_check():
    graph = traced(lambda labels: F.one_hot(labels, 3), torch.tensor([1, 1]))
    assert graph(torch.tensor([0, 2])).tolist() == [[1, 0, 0], [0, 0, 1]]
    with pytest.raises(RuntimeError, match="num_classes"):
        graph(torch.tensor([0, 3]))


def test_joint_graph_of_shared_regions_and_a_custom_function():
    class Tripled(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 1)
        backward = staticmethod(lambda ctx, gradient: gradient * 3)

    model = nn.Sequential(
        *(nn.Sequential(nn.Linear(3, 3), nn.ReLU(), nn.Linear(3, 3), nn.Tanh()) for _ in range(3))
    )
    fn = torchtrace.optimize(passes=[torchtrace.passes.deduplicate])(lambda x: Tripled.apply(model(x)))
    check_joint_graph(fn, model, (X,))


@pytest.mark.parametrize("depth", [1, 2])
def test_joint_graph_of_a_checkpoint_draws_its_numbers_once(depth):
    model = nn.Sequential(nn.Linear(3, 8), nn.Dropout(), nn.Tanh())

    def fn(x, depth=depth):
        return checkpoint(lambda x: fn(x, depth - 1), x, use_reentrant=False) if depth else model(x)

    joint = torchtrace.joint_graph(fn, (X,))
    torch.manual_seed(1)
    got = joint(*model.parameters(), X, torch.ones(2, 8))
    torch.manual_seed(1)
    assert_close(got[1:3], torch.autograd.grad(fn(X).sum(), list(model.parameters())))


def test_a_backward_pass_that_recomputes_random_numbers_is_refused():
    @torchtrace.allow_in_graph
    def hidden(x):
        return checkpoint(F.dropout, x, use_reentrant=False)

    with pytest.raises(TorchTraceError, match=r"(?s)recomputes.*test_export_graphs\.py"):
        torchtrace.joint_graph(lambda x: hidden(x), (X.clone().requires_grad_(),))
    assert_close(traced(torch.sin, X)(X), X.sin())


def test_exporting_is_not_itself_captured():
    with torchtrace.optimize("eager"):
        gm = torchtrace.dispatch_trace(torch.sin, (X,))
    assert torchtrace.stubs() == []
    compile(gm.print_readable(print_output=False), "<readable>", "exec")


def test_an_update_of_a_parameter_and_of_a_computed_input():
    weight = nn.Parameter(torch.ones(3))

    def fn(x):
        with torch.no_grad():
            weight.mul_(2)
        return x.mul_(3)

    x = X.clone().requires_grad_()
    gm = torchtrace.dispatch_trace(fn, (x * 1,))
    gm(x * 1)[0].sum().backward()
    assert weight.tolist() == [2, 2, 2] and x.grad.unique().tolist() == [3]


def test_a_mutated_input_may_not_overlap_another():
    def fn(a, b):
        return a.add_(1) + b

    x = X.clone()
    gm = torchtrace.dispatch_trace(fn, (x[0], x[1]))
    with pytest.raises(TorchTraceError, match="shares memory with b"):
        gm(x[0], x[0])
    with pytest.raises(TorchTraceError, match="shares memory with b"):
        torchtrace.dispatch_trace(fn, (x, x[0]))


def test_val_is_a_fake_of_each_result_and_backends_accept_the_graph():
    gm = torchtrace.dispatch_trace(lambda x: x[1:].T.max(1).values, (X,))
    (transpose,) = gm.graph.find_nodes(op="call_function", target=aten.permute.default)
    val = transpose.meta["val"]
    assert isinstance(val, torch._subclasses.FakeTensor)
    assert (val.shape, val.stride(), val.storage_offset()) == ((3, 1), (1, 3), 3)
    assert [part.dtype for part in transpose.next.meta["val"]] == [torch.float32, torch.int64]
    assert_close(torchtrace.lookup_backend("native")(gm, [X])(X), gm(X))
    assert_close(fx.symbolic_trace(gm)(X), gm(X))


def check_joint_graph(f, module, args, kwargs=None):
    """The graph's outputs, gradients and updates are eager's."""
    joint = torchtrace.joint_graph(f, args, kwargs)
    primals = [*module.parameters(), *module.buffers(), *pytree.tree_leaves((args, kwargs or {}))]
    copies = pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), primals)
    torch.manual_seed(1)
    outputs = pytree.tree_leaves(f(*args, **kwargs or {}))
    roots = [output for output in outputs if getattr(output, "requires_grad", False)]
    tangents = [torch.randn_like(root) for root in roots]
    torch.autograd.backward(roots, tangents)
    torch.manual_seed(1)
    got = joint(*copies, *tangents)
    assert_close(list(got), [*outputs, *(getattr(primal, "grad", None) for primal in primals)])
    assert_close(copies, primals)
    return joint


def test_joint_graph_in_training():
    model = Normed()
    check_joint_graph(model, model, (torch.randn(4, 2, 3, requires_grad=True),))


def test_joint_graph_of_a_function_takes_the_modules_that_it_reaches():
    model = nn.Sequential(nn.Linear(3, 4), nn.ReLU(inplace=True), nn.Linear(4, 2))

    def fn(x, labels, smoothing):
        logits = model(x)
        return F.cross_entropy(logits, labels, label_smoothing=smoothing), logits.argmax(1), logits.T

    joint = check_joint_graph(fn, model, (X, torch.tensor([0, 1]), 0.1))
    assert next(iter(joint.graph.nodes)).meta["parameter"] == "model.0.weight"


def test_joint_graph_without_gradients_and_under_no_grad():
    assert torchtrace.joint_graph(torch.sin, (X,))(X)[1] is None
    with torch.no_grad():
        joint = torchtrace.joint_graph(torch.sin, (X.clone().requires_grad_(),))
    assert_close(joint(X, torch.ones(3, 2).T)[1], X.cos())


def test_nothing_slow_is_imported():
    script = (
        "import sys, torch; before = set(sys.modules); import torchtrace; "
        "torchtrace.export(torch.sin, torch.ones(1)); "
        "torchtrace.dispatch_trace(torch.sin, (torch.ones(1),)); "
        "print({'torch._dynamo', 'sympy', 'networkx'} & (set(sys.modules) - before))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["plain", "strided", "in_place", "gradients"])
def test_pytorchs_operator_samples(variant):
    pytest.importorskip("expecttest")
    script = Path(__file__).with_name("aten_samples.py")
    report = json.loads(subprocess.check_output([sys.executable, script, variant, "--samples", "2"]))[variant]
    # These raise: PyTorch has no functional polygamma_, and that as_strided reads outside its argument.
    assert {name for name in report["wrong"] if not name.startswith("polygamma")} <= {
        "as_strided.partial_views"
    }
    assert len(report["not_captured"]) <= 0.1 * report["operators"]


@pytest.mark.transformers
@pytest.mark.slow
@pytest.mark.parametrize("name", ["bert", "llama", "resnet"])
def test_models(name):
    from models import MODELS

    model, args, kwargs = MODELS[name]()
    if name == "llama":
        kwargs["use_cache"] = False  # a cache object can't be a graph's result
    want = model(*args, **kwargs)
    for capture in (exported, traced):
        assert_close(capture(model, *args, **kwargs)(*args, **kwargs), want)
    with torchtrace.record() as log:
        tapped = torchtrace.optimize(passes=[torchtrace.passes.tap_all()], verify=True)(model)
        assert_close(tapped(*args, **kwargs), want)
    assert len(log) > 50 and torchtrace.find_nan(model, *args, kwargs=kwargs) is None
    for training in (False, True):
        model.train(training).zero_grad()
        graph = torchtrace.to_networkx(check_joint_graph(model, model, args, kwargs))
        named = {parameter for _, parameter in graph.nodes(data="parameter") if parameter}
        assert named == dict(model.named_parameters()).keys()

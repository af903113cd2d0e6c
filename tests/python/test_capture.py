"""What can be optimized, the limits, the errors, the log topics, and what stays alive."""

import functools
import gc
import os
import subprocess
import sys
import weakref

import pytest
import torch
from torch import nn

import torchtrace

X = torch.arange(3.0)


def compiled():
    return [stub for stub in torchtrace.stubs() if stub.kind == "compiled"]


class Scaler:
    def __call__(self, x, k=2):
        return x * k


@pytest.mark.parametrize(
    "target", [Scaler(), Scaler().__call__, functools.partial(torch.mul, other=2), torch.sin]
)
def test_any_callable_is_captured(target):
    optimized = torchtrace.optimize(nopython=True)(target)
    torch.testing.assert_close([optimized(X), optimized(X)], [target(X)] * 2)
    assert [stub.calls for stub in torchtrace.stubs(optimized)] == [2]


def test_an_optimized_module_is_its_original_in_all_but_the_call():
    class Net(nn.Sequential):
        def train(self, mode=True):
            self.switches += 1
            return super().train(mode)

    net = Net(nn.Linear(3, 2), nn.Dropout())
    net.switches = 0
    optimized = torchtrace.optimize()(net)
    assert optimized.eval() is optimized
    assert (net.training, net[1].training, optimized.switches, len(optimized)) == (False, False, 1, 2)
    optimized.note = "shared"
    assert net.note == "shared"
    torch.testing.assert_close(optimized(X), net(X))
    assert [node.target for node in compiled()[0].graph.graph.find_nodes(op="placeholder")] == [
        "L_input_",
        "L_self_0_weight",
        "L_self_0_bias",
    ]
    assert list(nn.ModuleDict({"net": optimized}).state_dict()) == ["net.0.weight", "net.0.bias"]


def test_optimizing_again_reuses_the_cache():
    def fn(x):
        return x + 1

    for _ in range(3):
        torchtrace.optimize("eager")(fn)(X)
    assert [stub.calls for stub in torchtrace.stubs(fn)] == [3]


def test_nodes_know_their_source_and_module():
    net = nn.Sequential(nn.Sequential(nn.Tanh()))
    optimized = torchtrace.optimize("eager")(lambda x: net(x))
    optimized(X)
    (node,) = compiled()[0].graph.graph.find_nodes(op="call_function", target=torch.tanh)
    assert "lambda x: net(x)" in node.meta["stack_trace"]
    assert list(node.meta["nn_module_stack"].values())[-1] == ("L['net'].0.0", nn.Tanh)


def test_a_backend_may_run_the_graph():
    def runs_it(gm, example_inputs):
        gm(*example_inputs)
        return gm.forward

    def fn(x):
        return x.add_(1) + torch.rand(3)

    ours, eagers = X.clone(), X.clone()
    got = torchtrace.optimize(runs_it)(fn)(ours)
    torch.manual_seed(0)
    torch.testing.assert_close((got, ours), (fn(eagers), eagers))


def test_a_backend_may_trace_the_graph_again():
    def retraces(gm, example_inputs):
        return torch.fx.symbolic_trace(gm)

    torch.testing.assert_close(torchtrace.optimize(retraces)(lambda x: torch.sin(x) + 1)(X), X.sin() + 1)


def test_a_backends_own_failure_at_run_time_is_not_hidden():
    def fails_later(gm, example_inputs):
        return lambda *inputs: 1 / 0

    with pytest.raises(ZeroDivisionError):
        torchtrace.optimize(fails_later)(lambda x: x + 1)(X)


def test_torchs_spellings_are_honoured():
    import torch._dynamo

    hidden = torch.compiler.disable(lambda x: x.tanh())
    whole = torch.compiler.allow_in_graph(lambda x: x.sin().cos())

    @torchtrace.optimize("eager")
    def fn(x):
        x = whole(x)
        torch._dynamo.graph_break()
        return hidden(x + 1) * 2

    torch.testing.assert_close(fn(X), (X.sin().cos() + 1).tanh() * 2)
    assert [len(stub.graph.graph.nodes) for stub in compiled()] == [3, 3, 3]


def test_bad_input_is_named():
    with pytest.raises(TypeError, match="callable"):
        torchtrace.optimize(3)
    with pytest.raises(TypeError, match="type int"):
        torchtrace.optimize()(3)
    with pytest.raises(TypeError, match="parentheses"):
        torchtrace.optimize(lambda: 1)()
    with pytest.raises(torchtrace.BackendError, match="not callable"):
        torchtrace.optimize(lambda gm, inputs: None)(lambda x: x + 1)(X)
    with pytest.raises(AttributeError, match="recompile_limit"):
        torchtrace.config.recompile_limt = 3


def countdown(x, n):
    return x if n == 0 else countdown(x + 1, n - 1)


@pytest.mark.parametrize("limit", ["instruction_limit", "node_limit", "inline_depth_limit"])
def test_a_limit_warns_once_or_raises(limit, monkeypatch):
    monkeypatch.setattr(torchtrace.config, limit, 10)
    fn = torchtrace.optimize()(countdown)
    with pytest.warns(UserWarning, match=limit) as warned:
        torch.testing.assert_close([fn(X, 20), fn(X, 20)], [X + 20] * 2)
    assert len(warned) == 1
    with pytest.raises(torchtrace.GraphBreakError, match=limit):
        torchtrace.optimize(nopython=True)(countdown)(X, 20)


def test_a_dropped_model_takes_its_stubs_along():
    net = nn.Sequential(nn.Linear(3, 2))
    torchtrace.optimize("eager")(net)(X)
    graph, weight = weakref.ref(compiled()[0].graph), weakref.ref(net[0].weight)
    assert "__compiled_fn_1" in nn.Sequential.forward.__globals__
    del net
    for _ in range(2):
        gc.collect()
    assert (torchtrace.stubs(), graph(), weight()) == ([], None, None)
    assert "__compiled_fn_1" not in nn.Sequential.forward.__globals__


def test_changes_are_noticed_after_many_unchanged_calls():
    """The guards learn what never changes, and must still see it when it does."""
    first, relu, last = nn.Linear(3, 3), nn.LeakyReLU(0.1), nn.Linear(3, 3)
    net = nn.Sequential(first, relu, last)

    class Doubled(nn.Linear):
        def forward(self, x):
            return super().forward(x) * 2

    changes = [
        lambda: setattr(relu, "negative_slope", relu.negative_slope + 0.25),
        lambda: setattr(first, "weight", nn.Parameter(torch.randn(3, 3))),
        lambda: setattr(last.bias, "data", torch.randn(3)),
        lambda: relu.register_forward_hook(lambda module, args, out: out + 1),
        lambda: setattr(last, "__class__", nn.Linear if type(last) is Doubled else Doubled),
        lambda: net._modules.update({"0": net._modules.pop("0")}),
        lambda: net.append(nn.Tanh()),
    ]
    optimized = torchtrace.optimize(nopython=True)(net)
    for change in changes * 3:
        change()
        for _ in range(3):
            torch.testing.assert_close(optimized(X - 1), net(X - 1))


SCRIPT = """
import torch, torchtrace
@torchtrace.optimize()
def fn(x, k):
    return x * k if x.sum() > 0 else x
fn(torch.ones(2), 2)
fn(torch.ones(2).double(), 2)
print(type(fn).__name__)
"""


def run_script(**settings):
    return subprocess.run(
        [sys.executable, "-c", SCRIPT], env=os.environ | settings, capture_output=True, text=True
    )


def test_every_topic_is_written():
    log = run_script(TORCHTRACE_LOGS="all").stderr
    for text in [
        "[stubs] __compiled_fn_1 = graph 1 (2 ops) of fn",
        "[graph_breaks] <string>:5 in fn: branch on a tensor",
        "[graph_code] __compiled_fn_1",
        "l_x_: (2,) torch.float32",
        "L['k'] == 2",
        "L['x'] was float32[2] strides (1,) cpu, is now float64[2]",
        "(<Stub __resume_at_",
        "0 of 2 operations call back into Python",
    ]:
        assert text in log


def test_a_log_file_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "file").touch()
    done = run_script(TORCHTRACE_LOGS="stubs", TORCHTRACE_LOG_FILE=str(tmp_path / "file" / "log.txt"))
    assert done.returncode == 1 and "log.txt" in done.stderr


@pytest.mark.parametrize("order", ["ours, theirs", "theirs, ours"])
def test_one_function_can_be_given_to_both_tracers(order):
    script = f"""
import torch, torchtrace
layers = torch.nn.ModuleList([torch.nn.Softsign()] * 2)
def fn(x):
    return layers[1:][0](x) if x.sum() > 0 else -x
ours = lambda x: torchtrace.optimize()(fn)(x)
theirs = lambda x: torch.compile(fn, backend="eager")(x)
print(all(torch.equal(run(x), fn(x)) for x in (torch.ones(2), -torch.ones(2)) for run in ({order})))
print([stub.kind for stub in torchtrace.stubs()].count("resume"))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["True", "2"]


def test_the_environment_can_turn_it_off():
    assert run_script(TORCHTRACE_DISABLE="1").stdout.strip() == "function"

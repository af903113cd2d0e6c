"""The decorator, its switches and its errors."""

import copy
import inspect
import os
import pickle

import pytest
import torch
from torch import nn

import torchtrace

X = torch.arange(3.0)


def targets():
    """The names of the operations in each graph compiled so far."""
    graphs = [stub.graph.graph for stub in torchtrace.stubs() if stub.kind == "compiled"]
    calls = [[n.target for n in graph.nodes if n.op.startswith("call")] for graph in graphs]
    return [[getattr(target, "__name__", target) for target in graph] for graph in calls]


@pytest.mark.parametrize("switch", ["nopython", "fullgraph"])
def test_nopython_raises_before_any_effect(switch):
    def fn(x, log):
        log.append("ran")
        x.add_(1)
        return x if x.sum() > 0 else -x

    x, log = X.clone(), []
    with pytest.raises(torchtrace.GraphBreakError, match=r"test_api\.py"):
        torchtrace.optimize("eager", **{switch: True})(fn)(x, log)
    assert log == [] and torch.equal(x, X)


def test_graph_break_and_disable():
    @torchtrace.disable
    def hidden(x):
        return x.tanh()

    @torchtrace.optimize("eager")
    def fn(x):
        x = x.sin()
        torchtrace.graph_break()
        return hidden(x.cos()).exp()

    torch.testing.assert_close(fn(X), X.sin().cos().tanh().exp())
    assert targets() == [["sin"], ["cos"], ["exp"]]


def test_allow_in_graph_keeps_a_call_whole():
    @torchtrace.allow_in_graph
    def softsign(x):
        return x / (1 + x.abs())

    fn = torchtrace.optimize("eager", nopython=True)(lambda x: softsign(x).sin())
    torch.testing.assert_close(fn(X), (X / (1 + X)).sin())
    assert targets() == [["softsign", "sin"]]


def test_context_manager_captures_only_inside():
    def fn(x):
        return x + 1 if torch.compiler.is_compiling() else x

    with torchtrace.optimize("eager"):
        inside = fn(X)
    assert torch.equal(inside, X + 1)
    assert torch.equal(fn(X), X)


def test_wrappers_look_like_the_original():
    def fn(x, *, k=2):
        """Scales."""
        return x * k

    wrapped = torchtrace.optimize()(fn)
    assert (wrapped.__name__, wrapped.__doc__) == ("fn", "Scales.")
    assert inspect.signature(wrapped) == inspect.signature(fn)

    model = nn.Linear(3, 2)
    optimized = torchtrace.optimize()(model)
    assert list(optimized.state_dict()) == list(model.state_dict())
    assert optimized.weight is model.weight
    for clone in (optimized, copy.deepcopy(optimized), pickle.loads(pickle.dumps(optimized))):
        torch.testing.assert_close(clone(X), model(X))


def test_native_accepts_an_edited_graph():
    def sin_to_cos(gm, example_inputs):
        for node in gm.graph.find_nodes(op="call_function", target=torch.sin):
            node.target = torch.cos
        return torchtrace.lookup_backend("native")(gm, example_inputs)

    torchtrace.register_backend(sin_to_cos, name="sin_to_cos")
    assert "sin_to_cos" in torchtrace.list_backends()
    torch.testing.assert_close(torchtrace.optimize("sin_to_cos")(lambda x: torch.sin(x))(X), X.cos())


def test_mistakes_are_named():
    def broken(gm, example_inputs):
        raise ZeroDivisionError

    with pytest.raises(Exception, match="native"):
        torchtrace.optimize("nativ")
    with pytest.raises(torchtrace.BackendError, match="__compiled_fn_1") as caught:
        torchtrace.optimize(broken)(lambda x: x + 1)(X)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    with pytest.raises(TypeError, match=r"optimize\(\)"):
        torchtrace.optimize(lambda x: x + 1)(X)


def test_recompile_limit_warns_once_and_stays_right(monkeypatch):
    monkeypatch.setattr(torchtrace.config, "recompile_limit", 2)
    fn = torchtrace.optimize("eager")(lambda x, name: getattr(x, name)())
    with pytest.warns(Warning, match="recompile_limit") as warned:
        for name in ("sin", "cos", "exp", "tanh"):
            torch.testing.assert_close(fn(X, name), getattr(X, name)())
    assert len(warned) == 1
    assert targets() == [["sin"], ["cos"]]


def test_reset_during_a_call_is_harmless():
    reset = torchtrace.disable(torchtrace.reset)

    @torchtrace.optimize("eager")
    def fn(x):
        x = x + 1
        reset()
        os.sched_yield()
        return x * 2

    for _ in range(2):
        torch.testing.assert_close(fn(X), (X + 1) * 2)


def test_forgotten_parentheses_are_found_before_the_first_call():
    with pytest.raises(TypeError, match="with parentheses"):

        @torchtrace.optimize
        def step(model):
            return model(X)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: torchtrace.mark_dynamic(X, 1.0), "dim must be an int"),
        (lambda: torchtrace.mark_dynamic(X, [0.0]), "dim must be an int"),
        (lambda: torchtrace.optimize(passes=None), "passes must be a sequence"),
        (lambda: torchtrace.export(torch.sin, X, kwargs=[1]), "export: kwargs must be a dict"),
        (lambda: torchtrace.find_nan(torch.sin, X, kwargs={1: 2}), "find_nan: kwargs must be a dict"),
        (lambda: torchtrace.dispatch_trace(3, (X,)), "dispatch_trace takes something callable"),
        (lambda: torchtrace.joint_graph(3, (X,)), "joint_graph takes something callable"),
    ],
)
def test_an_argument_of_the_wrong_type_is_named(call, message):
    with pytest.raises(TypeError, match=message):
        call()


def test_a_graph_from_before_a_reset_has_no_stub():
    fn = torchtrace.optimize("eager")(lambda x: x.sin())
    fn(X)
    (old,) = torchtrace.stubs()
    assert torchtrace.stub(copy.deepcopy(old.graph)) is old
    torchtrace.reset()
    fn(X)
    with pytest.raises(KeyError):
        torchtrace.stub(old.graph)


def test_find_nan_goes_by_what_a_node_does_and_not_by_its_name():
    assert "non_empty" in torchtrace.find_nan(lambda non_empty: non_empty + 1, X * torch.nan).name


def test_find_nan_works_while_optimize_is_switched_off(monkeypatch):
    monkeypatch.setenv("TORCHTRACE_DISABLE", "1")
    assert torchtrace.find_nan(lambda x: (x - 2).log(), X).name == "log"


def test_verify_compares_float8():
    def narrow(x):
        return x.to(torch.float8_e4m3fn)

    torchtrace.optimize("eager", verify=True)(narrow)(X)
    with pytest.raises(torchtrace.BackendError, match="not close"):
        torchtrace.optimize(lambda gm, _: lambda x: gm(x * 1.5), verify=True)(narrow)(X)


def test_nothing_is_public_by_accident():
    def public(value):
        return {name for name in dir(value) if not name.startswith("_")}

    assert public(torchtrace) == set(torchtrace.__all__)
    fn = torchtrace.optimize("eager")(lambda x: x.sin())
    fn(X)
    of_fx = public(torch.fx._lazy_graph_module._LazyGraphModule({}, torch.fx.Graph()))
    assert public(torchtrace.stubs()[0].graph) <= of_fx
    assert public(torchtrace.export(torch.sin, X).graph_module) <= of_fx
    for error in (torchtrace.TorchTraceError, torchtrace.GraphBreakError, torchtrace.BackendError):
        assert repr(error) == f"<class 'torchtrace.{error.__name__}'>"

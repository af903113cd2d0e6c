"""Pickles and logs: what can be stored, and that what an earlier release stored still opens."""

import collections
import io
import json
import pickle
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils import _pytree as pytree

import torchtrace
from torchtrace import TorchTraceError, optimize, passes

STORED = Path(__file__).with_name("stored")
X = torch.ones(2, 3)
Pair = collections.namedtuple("Pair", "first second")

# All of torchtrace that a pickle may name. None of these can move.
STORED_NAMES = {
    "torchtrace.disable",
    "torchtrace.passes.deduplicate",
    "torchtrace.passes.tap_all",
    "torchtrace._export.graphs.Exported",
    "torchtrace._export.module.restore",
    "torchtrace._module.restore",
    "torchtrace._record.Entry",
    "torchtrace._report.restore",
}


class Strict(pickle.Unpickler):
    def find_class(self, module, name):
        if module.startswith(("torchtrace", "torch.fx", "torch.utils", "inspect")):
            assert f"{module}.{name}" in STORED_NAMES
        return super().find_class(module, name)


def sample(name):
    return Strict(io.BytesIO((STORED / f"{name}_version_1.pickle").read_bytes())).load()


def reloaded(value):
    Strict(io.BytesIO(pickle.dumps(value))).load()
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize(("name", "expected"), [("module", torch.full((2, 1), 3.0)), ("callable", X * 2)])
def test_a_stored_optimized_object_opens(name, expected):
    with torchtrace.record() as log:
        assert_close(sample(name)(X), expected)
    assert len(log) == 1


def test_a_stored_disabled_module_opens():
    module = sample("disabled")
    assert_close(optimize()(module)(X), torch.full((2, 1), 3.0))
    assert not [stub for stub in torchtrace.stubs() if stub.kind == "compiled"]


def test_stored_graphs_open():
    expected = {"y": torch.tensor([[3.0, 4.0]] * 2, dtype=torch.float64), "count": 2}
    gm, guards = sample("export")
    assert_close(gm({"x": X}), expected)
    assert guards and list(gm.state_dict()) == ["gain"]
    aten = sample("dispatch_trace")
    assert_close(pytree.tree_unflatten(aten(X, 1), aten.out_spec), expected)
    assert aten.in_spec == pytree.tree_structure(({"x": X}, 1))
    for call in (lambda: gm({"x": X}, shift=2), lambda: aten(X, 2)):
        with pytest.raises(TorchTraceError, match="shift"):
            call()
    with torchtrace.record() as log:
        assert_close(sample("subgraph")(X), X.sin())
    assert_close(log[-1].value, X.sin())


def test_a_stored_report_and_record_open():
    report = sample("report")
    assert "__compiled_fn_1" in str(report) and "__compiled_fn_1" in report.to_html()
    (entry,) = sample("record")
    assert (entry.name, entry.stub, entry.filename) == ("sin", "__compiled_fn_1", "model.py")


def test_a_stored_dump_has_no_field_that_a_new_one_lacks():
    pytest.importorskip("networkx")
    old = sample("dump")
    new = torchtrace.to_networkx(torchtrace.export(lambda x: x.sin(), X).graph_module)
    assert old.graph["version"] == new.graph["version"] == 1
    assert old.nodes["sin"].keys() <= new.nodes["sin"].keys()
    (*_, old_edge), (*_, new_edge) = (next(iter(graph.in_edges("sin", data=True))) for graph in (old, new))
    assert old_edge.items() <= new_edge.items()


def test_a_stored_log_line_has_no_field_that_a_new_one_lacks(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TORCHTRACE_LOG_FILE", str(tmp_path / "log"))
        patch.setenv("TORCHTRACE_LOG_FORMAT", "json")
        torchtrace.set_logs("stubs")
        try:
            optimize()(lambda x: x.sin())(X)
        finally:
            patch.undo()
            torchtrace.set_logs("")
    old, new = (json.loads(file.read_text()) for file in (STORED / "log_version_1.jsonl", tmp_path / "log"))
    assert old["version"] == new["version"] == 1
    assert {key: type(new[key]) for key in old} == {key: type(value) for key, value in old.items()}


@pytest.mark.parametrize(
    "make",
    [
        lambda: optimize()(nn.ReLU()),
        lambda: optimize()(abs),
        lambda: torchtrace.export(torch.sin, X).graph_module,
        torchtrace.report,
    ],
)
def test_a_later_format_asks_for_an_upgrade(make):
    restore, (version, *rest), *_ = make().__reduce__()
    with pytest.raises(TorchTraceError, match=f"format {version + 1}; upgrade torchtrace"):
        restore(version + 1, *rest)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 5


def in_inference_mode(x):
    with torch.inference_mode():
        return x @ x.T


def in_autocast(x):
    with torch.autocast("cpu"):
        return x @ x.T


def repeated(x):
    return (x.sin() + 1).exp() @ ((x + 2).sin() + 1).exp().T


PROGRAMS = {
    "pooling": nn.Sequential(nn.Unflatten(0, (1, 2)), nn.Conv2d(1, 1, 1), nn.MaxPool2d(2)),
    "autograd function": lambda x: Doubled.apply(x),
    "inference mode": in_inference_mode,
    "autocast": in_autocast,
    "deduplicated": optimize(passes=[passes.deduplicate])(repeated),
    "tapped": optimize(passes=[passes.tap_all()])(repeated),
    "reserved keyword": lambda x: x.clone().uniform_(**{"from": 1, "to": 1}),
    "vmap": lambda x: torch.vmap(torch.sin)(x),
    "checkpoint": lambda x: torch.utils.checkpoint.checkpoint(torch.sin, x, use_reentrant=False),
    "constants": lambda x: x[..., 1:, None].to("cpu", torch.half).clone(memory_format=torch.preserve_format),
    "structures": lambda x, unused=lambda: 0: Pair({1: x.shape, (2, 3): x.max(0)}, [x, 1j]),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_an_exported_graph_can_be_saved(name):
    gm, _ = torchtrace.export(PROGRAMS[name], X)
    assert_close(reloaded(reloaded(gm))(X), gm(X))


def test_a_saved_autograd_function_keeps_its_backward():
    x = X.clone().requires_grad_()
    reloaded(torchtrace.export(PROGRAMS["autograd function"], x).graph_module)(x).sum().backward()
    assert_close(x.grad, X * 5)


def test_aten_graphs_can_be_saved():
    model = PROGRAMS["pooling"]
    aten, joint = torchtrace.dispatch_trace(model, (X,)), torchtrace.joint_graph(model, (X,))
    for gm, args in ((aten, [X]), (joint, [*model.parameters(), X, torch.ones(1, 1, 1)])):
        twin = reloaded(gm)
        assert_close(twin(*args), gm(*args))
        for old, new in zip(gm.graph.nodes, twin.graph.nodes, strict=True):
            assert old.meta.get("tensor_meta") == new.meta.get("tensor_meta")


def test_what_cannot_be_pickled_is_named():
    @torchtrace.allow_in_graph
    def softsign(x):
        return x / (1 + x.abs())

    with pytest.raises(TorchTraceError, match="can't be pickled: the node softsign needs"):
        pickle.dumps(torchtrace.export(lambda x: softsign(x), X))
    with pytest.raises(TorchTraceError, match="can't be pickled: the argument step needs"):
        pickle.dumps(torchtrace.export(lambda x, step: step(x), X, lambda x: x + 1))

"""The NetworkX form, the files that draw writes, and TORCHTRACE_DUMP."""

import json
import pickle
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import networkx as nx
import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn

import torchtrace

needs_graphviz = pytest.mark.skipif(shutil.which("dot") is None, reason="Graphviz is not installed")

X = torch.arange(6.0).view(2, 3)
ODD_NAME = '<b>"a" \\N &lt; é\x01\\'


def only(graph, target):
    (name,) = (name for name, found in graph.nodes(data="target") if found == target)
    return name


def odd_graph():
    model = nn.Sequential()
    model.add_module(ODD_NAME, nn.Linear(3, 2))
    return torchtrace.joint_graph(model, (X,))


def test_each_use_is_an_edge_and_arguments_are_plain():
    gm = torchtrace.dispatch_trace(lambda x: (x * x).to(torch.float64).T.contiguous(), (X,))
    graph = torchtrace.to_networkx(gm)
    edges = [data for *_, data in graph.in_edges(only(graph, "aten.mul.Tensor"), data=True)]
    common = {"position": None, "output": None, "shape": (2, 3), "dtype": "float32"}
    assert edges == [{"arg": "self", **common}, {"arg": "other", **common}]
    assert graph.nodes[only(graph, "aten._to_copy.default")]["args"]["dtype"] == "float64"
    assert graph.nodes[only(graph, "aten.clone.default")]["args"]["memory_format"] == "contiguous_format"


def test_a_default_of_an_enumeration_has_its_name():
    graph = fx.Graph()
    graph.output(graph.call_function(torch.ops.aten.randperm.default, (3,)))
    data = torchtrace.to_networkx(fx.GraphModule({}, graph)).nodes["randperm_default"]
    assert data["args"]["dtype"] == "int64"


def test_outputs_that_are_none_do_not_shift_the_others():
    model = nn.Sequential(nn.Conv1d(2, 4, 3))
    graph = torchtrace.to_networkx(torchtrace.joint_graph(model, (X[None],)))
    backward = only(graph, "aten.convolution_backward.default")
    edges = {(data["output"], data["shape"]) for *_, data in graph.out_edges(backward, data=True)}
    assert edges == {(1, (4, 2, 3)), (2, (4,))}
    assert (graph.nodes[backward]["phase"], graph.nodes[backward]["module"]) == ("backward", "0")


def test_backward_nodes_have_the_line_of_their_forward_node():
    def fn(x):
        y = x.sin()
        return y.tanh()

    graph = torchtrace.to_networkx(torchtrace.joint_graph(fn, (X.clone().requires_grad_(),)))
    first = fn.__code__.co_firstlineno
    assert graph.nodes[only(graph, "aten.cos.default")]["source"] == f"{__file__}:{first + 1}"
    assert graph.nodes[only(graph, "aten.tanh_backward.default")]["source"] == f"{__file__}:{first + 2}"


def test_a_torch_level_graph():
    gm, _ = torchtrace.export(lambda x: F.softmax(x.view(3, 2), 1)[:, :1].max(dim=0).indices, X)
    graph = torchtrace.to_networkx(gm)
    assert graph.nodes["view"]["args"] == {"self": "x", "size": (3, 2)}
    assert graph.nodes["softmax"]["args"]["dim"] == 1
    maximum = only(graph, "max")
    assert graph.nodes[maximum]["args"]["keepdim"] is False
    edges = [(data["output"], data["dtype"]) for *_, data in graph.out_edges(maximum, data=True)]
    assert edges == [(0, "float32"), (1, "int64")]


def test_the_graph_unpickles_without_torch():
    script = "import pickle, sys; sys.modules['torch'] = None; print(len(pickle.load(sys.stdin.buffer)))"
    graph = torchtrace.to_networkx(odd_graph())
    assert int(subprocess.check_output([sys.executable, "-c", script], input=pickle.dumps(graph))) == len(
        graph
    )


def test_graphml_keeps_every_edge_and_name(tmp_path):
    gm = odd_graph()
    torchtrace.draw(gm, tmp_path / "joint.graphml")
    saved = nx.read_graphml(tmp_path / "joint.graphml", force_multigraph=True)
    assert saved.number_of_edges() == torchtrace.to_networkx(gm).number_of_edges()
    assert saved.graph["version"] == 1
    addmm = saved.nodes[only(saved, "aten.addmm.default")]
    assert json.loads(addmm["args"])["beta"] == 1
    assert addmm["module"] == ODD_NAME.replace("\x01", "\\x01")


@needs_graphviz
def test_pictures_show_names_as_text(tmp_path):
    torchtrace.draw(odd_graph(), tmp_path / "joint.svg")
    texts = {element.text for element in ElementTree.parse(tmp_path / "joint.svg").findall(".//{*}text")}
    shown = ODD_NAME.replace("\x01", "\\x01")
    assert {shown, f"{shown} (backward)", f"{shown}.weight", "addmm"} <= texts
    torchtrace.draw(odd_graph(), str(tmp_path / "joint.png"))
    assert (tmp_path / "joint.png").read_bytes().startswith(b"\x89PNG")


@needs_graphviz
def test_a_large_graph_has_tags_for_its_long_edges(tmp_path):
    model = nn.Sequential(*(nn.Linear(3, 3) for _ in range(20)))
    torchtrace.draw(torchtrace.joint_graph(model, (X,)), tmp_path / "joint.svg")
    texts = {element.text for element in ElementTree.parse(tmp_path / "joint.svg").findall(".//{*}text")}
    assert {"addmm_18", "output 40"} <= texts


def test_without_graphviz_the_error_says_how_to_get_it(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    gm = odd_graph()
    with pytest.raises(torchtrace.TorchTraceError, match="install graphviz"):
        torchtrace.draw(gm, tmp_path / "joint.svg")
    with pytest.raises(ValueError, match=r"\.graphml"):
        torchtrace.draw(gm, tmp_path / "joint.pdf")
    torchtrace.draw(gm, tmp_path / "joint.dot")
    assert [file.name for file in tmp_path.iterdir()] == ["joint.dot"]


def test_dump_saves_each_graph_and_changes_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHTRACE_DUMP", str(tmp_path / "rank{rank}"))
    model = nn.Sequential(nn.BatchNorm1d(3), nn.Dropout())

    def fn(x):
        y = model(x)
        torchtrace.graph_break()
        return y.detach() * 2

    got = torchtrace.optimize()(fn)(X)
    assert model[0].num_batches_tracked == 1
    torch.manual_seed(0)
    torch.testing.assert_close(got, fn(X))
    stems = ["__compiled_fn_1", "__compiled_fn_1.joint", "__compiled_fn_3"]
    files = {file.name: file.read_bytes() for file in (tmp_path / "rank0").iterdir()}
    of_stubs = {stem + suffix for stem in stems[::2] for suffix in (".source.py", ".plan.txt")}
    assert files.keys() == {stem + suffix for stem in stems for suffix in (".py", ".pickle")} | of_stubs
    assert (
        b"__resume_at_" in files["__compiled_fn_1.source.py"] and b"mul" in files["__compiled_fn_3.plan.txt"]
    )
    assert b"version 1" in files["__compiled_fn_1.py"] and b"batch_norm" in files["__compiled_fn_1.py"]
    joint = pickle.loads(files["__compiled_fn_1.joint.pickle"])
    assert joint.graph["version"] == 1 and only(joint, "aten.native_batch_norm_backward.default")


def test_a_dump_that_fails_only_warns(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TORCHTRACE_DUMP", str(tmp_path / "file"))
    with pytest.warns(UserWarning, match="TORCHTRACE_DUMP could not save __compiled_fn_1"):
        torch.testing.assert_close(torchtrace.optimize()(torch.sin)(X), X.sin())

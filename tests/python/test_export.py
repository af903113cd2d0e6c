"""ATen graphs: dispatch_trace, the joint graph and its NetworkX form."""

import operator
import pickle

import networkx as nx
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils import _pytree as pytree

import torchtrace


def operations(gm):
    return [n for n in gm.graph.nodes if n.op == "call_function" and n.target is not operator.getitem]


def test_dispatch_trace_is_flat_functional_aten():
    def fn(batch, shift):
        torch.ones(6, dtype=shift.dtype)
        y = batch["a"] * batch["b"][0]
        y[0].add_(shift)
        return {"y": y, "top": (y.max(dim=0).values,)}

    def make():
        return {"a": torch.randn(2, 3), "b": [torch.randn(2, 3)]}, torch.randn(3)

    gm, fresh = torchtrace.dispatch_trace(fn, make()), make()
    assert gm.in_spec == pytree.tree_structure(fresh)
    got = pytree.tree_unflatten(list(gm(*pytree.tree_leaves(fresh))), gm.out_spec)
    torch.testing.assert_close(got, fn(*fresh))
    for node in operations(gm):
        assert isinstance(node.target, torch._ops.OpOverload)
        assert not node.target._schema.is_mutable
        assert "ones" not in str(node.target)
        assert "test_export.py" in node.meta["stack_trace"]
        assert "val" in node.meta


def test_dispatch_trace_spares_inputs_and_checks_constants():
    def fn(x, times):
        return x.mul_(times) + 1

    x = torch.ones(2)
    gm = torchtrace.dispatch_trace(fn, (x, 3))
    assert x.tolist() == [1, 1]
    assert gm(x, 3)[0].tolist() == [4, 4]
    assert x.tolist() == [3, 3]
    with pytest.raises(Exception, match="times"):
        gm(x, 4)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(2, 3, 3), nn.LayerNorm(4)

    def forward(self, x):
        h = F.gelu(self.norm(self.conv(x)), approximate="tanh")
        return torch.add(torch.cat([h, h]), torch.cat([h * h, h]), alpha=2).sum()


def test_joint_graph_computes_eagers_gradients():
    net, x = Net(), torch.randn(1, 2, 6, 6)
    joint = torchtrace.joint_graph(net, (x,))
    with torch.no_grad():
        loss, *grads = pytree.tree_leaves(joint(*net.parameters(), x, torch.ones(())))
    torch.testing.assert_close(loss, net(x).detach())
    want = torch.autograd.grad(net(x), list(net.parameters()))
    torch.testing.assert_close([g for g in grads if g is not None], list(want))


def test_networkx_form_is_complete_and_plain():
    joint = torchtrace.joint_graph(Net(), (torch.randn(1, 2, 6, 6),))
    graph = pickle.loads(pickle.dumps(torchtrace.to_networkx(joint)))
    assert isinstance(graph, nx.MultiDiGraph) and nx.is_directed_acyclic_graph(graph)

    uses = []
    for node in joint.graph.nodes:
        torch.fx.map_arg((node.args, node.kwargs), uses.append)
    assert graph.number_of_edges() == len(uses)

    def first(target):
        return next(name for name, data in graph.nodes(data=True) if data["target"] == target)

    assert graph.nodes[first("aten.gelu.default")]["args"]["approximate"] == "tanh"
    assert graph.nodes[first("aten.add.Tensor")]["args"]["alpha"] == 2
    assert graph.nodes[first("aten.cat.default")]["args"]["dim"] == 0
    assert graph.nodes[first("aten.convolution_backward.default")]["phase"] == "backward"
    into_cat = [data for *_, data in graph.in_edges(first("aten.cat.default"), data=True)]
    assert sorted((e["arg"], e["position"]) for e in into_cat) == [("tensors", 0), ("tensors", 1)]
    from_norm = graph.out_edges(first("aten.native_layer_norm.default"), data=True)
    assert {(e["output"], e["shape"], e["dtype"]) for *_, e in from_norm} == {
        (0, (1, 3, 4, 4), "float32"),
        (1, (1, 3, 4, 1), "float32"),
        (2, (1, 3, 4, 1), "float32"),
    }
    assert "conv.weight" in {data.get("parameter") for _, data in graph.nodes(data=True)}


@pytest.mark.parametrize("traced_order", ["abc", "cba"])
@pytest.mark.parametrize(("positional", "order"), [("", "bac"), ("", "cba"), ("a", "cb"), ("abc", "")])
def test_keywords_keep_their_meaning_through_torch_export(traced_order, positional, order):
    class Difference(torch.nn.Module):
        def forward(self, a, b, c):
            return a - b / c

    values = {"a": torch.tensor([10.0]), "b": torch.tensor([6.0]), "c": torch.tensor([2.0])}
    graph = torchtrace.export(Difference(), kwargs={name: values[name] for name in traced_order}).graph_module
    args, kwargs = tuple(values[name] for name in positional), {name: values[name] for name in order}
    assert torch.export.export(graph, args, kwargs).module()(*args, **kwargs).item() == 7

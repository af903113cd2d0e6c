"""`find_cycle`, `stable_topological_sort` and `effect_order`."""

import itertools
import operator
import random

import pytest
import torch
import torch.nn.functional as F
from torch import fx

import torchtrace
from torchtrace import passes


def chain(length):
    graph = fx.Graph()
    nodes = [graph.placeholder("x")]
    for _ in range(length):
        nodes.append(graph.call_method("sin", (nodes[-1],)))
    graph.output(nodes[-1])
    return graph, nodes


def siblings(count):
    graph = fx.Graph()
    x = graph.placeholder("x")
    nodes = [graph.call_method("sin", (x,)) for _ in range(count)]
    graph.output(tuple(nodes))
    return graph, nodes


def test_depth_is_no_limit():
    graph, nodes = chain(20_000)
    assert passes.find_cycle(graph) is None
    assert passes.effect_order(graph) == {}
    assert passes.find_cycle(graph, {nodes[1]: [nodes[-1]]}) == nodes[1:]
    nodes[1].prepend(nodes[-1])
    passes.stable_topological_sort(graph)
    assert list(graph.nodes)[:-1] == nodes


def test_a_cycle_of_operands_is_named_and_changes_nothing():
    graph, (_, first, _, last) = chain(3)
    first.args = (last,)
    before = list(graph.nodes)
    with pytest.raises(ValueError, match="sin -> sin_1 -> sin_2 -> sin"):
        passes.stable_topological_sort(graph)
    assert list(graph.nodes) == before


def test_one_node_moves_rather_than_many():
    graph, nodes = siblings(6)
    passes.stable_topological_sort(graph, {node: [nodes[5]] for node in nodes[:2]})
    assert list(graph.nodes)[1:-1] == [nodes[5], *nodes[:5]]

    graph, nodes = siblings(6)
    passes.stable_topological_sort(graph, {nodes[0]: nodes[4:]})
    assert list(graph.nodes)[1:-1] == [*nodes[1:], nodes[0]]


@pytest.mark.parametrize("seed", range(20))
def test_any_satisfiable_order_is_reached(seed):
    rng = random.Random(seed)
    graph, nodes = siblings(12)
    pairs = rng.sample(list(itertools.combinations(rng.sample(nodes, 12), 2)), 15)
    deps = {node: {early for early, late in pairs if late is node} for node in nodes}
    passes.stable_topological_sort(graph, deps)
    order = list(graph.nodes)
    assert all(order.index(early) < order.index(late) for early, late in pairs)
    assert (order[0].op, order[-1].op, len(order)) == ("placeholder", "output", 14)
    passes.stable_topological_sort(graph, deps)
    assert list(graph.nodes) == order


def test_bad_arguments_are_named():
    graph, nodes = chain(1)
    with pytest.raises(ValueError, match="not a node of this graph"):
        passes.find_cycle(graph, {nodes[1]: chain(1)[1]})
    with pytest.raises(TypeError, match=r"pass its \.graph"):
        passes.effect_order(fx.GraphModule({}, graph))
    with pytest.raises(TypeError, match=r"needs a torch\.fx\.GraphModule"):
        passes.deduplicate(graph)
    nodes[0].prepend(nodes[1])
    with pytest.raises(ValueError, match="used before it is defined"):
        passes.effect_order(graph)


def graph_from_tracer(fn):
    optimized = torchtrace.optimize("eager", nopython=True)(fn)
    optimized(torch.rand(4, 4), torch.rand(4, 4))
    return torchtrace.stubs(optimized)[0].graph.graph


def graph_without_metadata(fn):
    return fx.symbolic_trace(fn).graph


def is_ordered(graph, early, late):
    """Whether the node named `late` can't be moved before the other."""
    nodes = {node.name: node for node in graph.nodes}
    deps = passes.effect_order(graph)
    assert passes.find_cycle(graph, deps) is None
    deps.setdefault(nodes[early], []).append(nodes[late])
    return passes.find_cycle(graph, deps) is not None


@pytest.mark.parametrize("make_graph", [graph_from_tracer, graph_without_metadata])
class TestEffectOrder:
    @pytest.mark.parametrize(
        "write",
        [
            lambda t: t.add_(1),
            lambda t: t.view(-1).mul_(2),
            lambda t: t[0].t().zero_(),
            lambda t: t.chunk(2)[1].neg_(),
            lambda t: t.contiguous().float().abs_(),
            lambda t: F.dropout(t, 0.5, False).abs_(),
            lambda t: F.relu(t, inplace=True),
            lambda t: torch.neg(t, out=t),
            lambda t: t.unsqueeze_(0),
        ],
    )
    def test_a_write_stays_between_its_readers(self, make_graph, write):
        def fn(x, y):
            t, other = x.exp(), y.exp()
            before, unrelated = t.sin(), other.tanh()
            write(t)
            return before, unrelated, t.cos(), other.sinh()

        graph = make_graph(fn)
        assert is_ordered(graph, "sin", "cos")
        assert not is_ordered(graph, "tanh", "sinh")

    def test_inputs_may_overlap(self, make_graph):
        graph = make_graph(lambda x, y: (y.sin(), x.add_(1), y.cos()))
        assert is_ordered(graph, "sin", "add_") and is_ordered(graph, "add_", "cos")

    def test_random_operations_keep_their_order(self, make_graph):
        graph = make_graph(lambda x, y: (torch.rand_like(x), x.sin(), F.dropout(y)))
        assert is_ordered(graph, "rand_like", "dropout")
        assert not is_ordered(graph, "rand_like", "sin")

    def test_pure_code_is_free(self, make_graph):
        assert passes.effect_order(make_graph(lambda x, y: (x.sin() + y.view(-1)[0]).sum())) == {}


@pytest.mark.parametrize("context", [torch.no_grad, lambda: torch.autocast("cpu")])
def test_nothing_crosses_a_change_of_mode(context):
    def fn(x, y):
        before = x.sin()
        with context():
            inside = y.cos()
        return before, inside, x.tanh()

    graph = graph_from_tracer(fn)
    assert is_ordered(graph, "sin", "cos") and is_ordered(graph, "cos", "tanh")
    assert torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")


def test_an_unknown_call_keeps_its_place_and_is_not_made():
    def unknown():
        raise AssertionError("it was called")

    graph = fx.Graph()
    x = graph.placeholder("x")
    first = graph.call_function(torch.sin, (x,))
    graph.call_function(unknown)
    graph.output((first, graph.call_function(operator.neg, (x,))))
    assert is_ordered(graph, "sin", "unknown") and is_ordered(graph, "unknown", "neg")

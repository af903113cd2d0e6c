"""The IR becomes an ordinary GraphModule that computes exactly what its calls would, and comes back."""

import collections
import copy
import enum
import functools
import gc
import linecache
import math
import operator
import pickle
import struct
import subprocess
import sys
import weakref

import pytest
import torch
from torch import fx
from torch.nn.attention import SDPBackend

from torchtrace._C import _fx_to_text as to_text
from torchtrace._C import _text_to_fx as to_fx

LAYER = """
%0 = input L_x_ : float32[2, 4]
%1 = input L_weight_ : float32[4, 4] requires_grad
%2 = torch._C._nn.linear %0, %1, None : float32[2, 4] requires_grad non_leaf
%3 = .split %2, 2, dim=1
%4 = operator.getitem %3, 0 : float32[2, 2] strides (4, 1) requires_grad non_leaf
%5 = torch.nn.functional.softmax %4, dim=-1 : float32[2, 2] requires_grad non_leaf
%6 = .sum %5 : float32[] requires_grad non_leaf
return %5, %6
"""


def layer(x, weight):
    result = (x @ weight.T)[:, :2].softmax(-1)
    return result, result.sum()


def layer_inputs():
    return torch.randn(2, 4), torch.randn(4, 4, requires_grad=True)


def nodes_of(gm):
    return {node.name: node for node in gm.graph.nodes}


def recompiled(gm):
    gm.recompile()
    return gm


def rebuilt(gm):
    """What a backend has after copying the nodes into a graph of its own."""
    graph = fx.Graph()
    graph.output(graph.graph_copy(gm.graph, {}))
    return fx.GraphModule(gm, graph)


@pytest.fixture(
    params=[lambda gm: gm.forward, recompiled, rebuilt, copy.deepcopy, lambda gm: fx.Interpreter(gm).run],
    ids=["replayed", "recompiled", "rebuilt", "copied", "interpreted"],
)
def run(request):
    """Runs a graph's text in each of the ways that a backend might."""
    return lambda text, *inputs, **names: request.param(to_fx(text, names))(*inputs)


def exactly(value):
    """Something to compare, for which the types, the signs of zeros and NaNs all count."""
    if isinstance(value, float):
        return struct.pack("d", value)
    if isinstance(value, complex):
        return exactly(value.real), exactly(value.imag)
    if isinstance(value, tuple):
        return type(value), [exactly(item) for item in value]
    return type(value), value


class Permission(enum.IntFlag):
    READ = 1
    WRITE = 2


Point = collections.namedtuple("Point", "x y")

CONSTANTS = [
    *(math.nan, -math.nan, math.inf, -math.inf, -0.0, 1e-320, True, None, ..., NotImplemented),
    *(1j, -1j, complex(0, -1), complex(1, -0.0), complex(-0.0, 0), complex(math.nan, math.inf), -1 + 2j),
    *(b"\0\xff'", "'\"\n\\", "\ud800", "# COUNTER: 1", 2**80, -(10**5000), range(1, 9, 2), range(10**5000)),
    *(slice(1, None, -1), slice(float, None), (), (1,), (1, (float, 2)), frozenset({1}), Point(1, math.inf)),
    *(torch.bfloat16, torch.device("cpu"), torch.device("cuda", 1), torch.strided, torch.channels_last),
    *(torch.per_tensor_affine, torch.Size([2, 3]), Permission.READ, Permission.READ | Permission.WRITE),
    *(SDPBackend.MATH, float, type(None), torch.Tensor, torch.relu, torch.ops.aten.add.Tensor),
]


@pytest.mark.parametrize(
    "constant", CONSTANTS, ids=[f"{type(c).__name__}{i}" for i, c in enumerate(CONSTANTS)]
)
def test_constants_arrive_unchanged(run, constant):
    def collect(first, nested, keyword):
        return first, nested[0]["key"], keyword

    text = "%0 = collect c, [{'key': c}], keyword=c; return %0"
    (results,) = run(text, collect=collect, c=constant)
    assert [exactly(result) for result in results] == [exactly(constant)] * 3


def test_a_negative_base_is_raised_as_a_whole(run):
    (result,) = run("%1 = operator.pow -2, %0; return %1", torch.tensor([2.0]))
    assert result.item() == 4


def test_numbers_have_methods_and_attributes(run):
    assert run("%0 = .bit_length 5; %1 = builtins.getattr -3, 'real'; return %0, %1") == (3, -3)


def test_a_size_stays_a_size_where_that_matters(run):
    text = "%1 = .new %0, torch.Size([2, 3]); %2 = .view %1, torch.Size([6]); return %1, %2"
    assert [tuple(t.shape) for t in run(text, torch.ones(1))] == [(2, 3), (6,)]


def test_in_place_operators_mutate_tensors(run):
    text = "%0 = input x : float32[1]; %1 = operator.iadd %0, 1; %2 = neg %0; return %1, %2"
    x = torch.ones(1)
    same, negated = run(text, x)
    assert same is x
    assert (x.item(), negated.item()) == (2, -2)
    assert to_fx(text).graph.find_nodes(op="call_function", target=operator.iadd)


def test_in_place_operators_leave_immutable_operands_alone(run):
    assert run("%1 = operator.iadd %0, 1; return %0, %1", 5) == (5, 6)
    assert run("%1 = operator.isub 2, %0; %2 = operator.ior 2, %0; return %1, %2", 5) == (-3, 7)
    assert run("%1 = operator.iadd (%0,), (1,); return %1", 5) == ((5, 1),)
    before, after = run(
        "%0 = input x : float32[2, 2]; %1 = operator.imatmul %0, %0; return %0, %1", torch.ones(2, 2)
    )
    assert (before.sum().item(), after.sum().item()) == (4, 8)


def test_setitem_writes_and_returns_none(run):
    x = torch.zeros(3)
    text = (
        "%1 = operator.setitem %0, slice(None, 1, None), 7; %2 = operator.setitem %0, (..., -1), 8; return %2"
    )
    assert run(text, x) == (None,)
    assert x.tolist() == [7, 0, 8]


def test_unused_calls_are_made_in_order(run):
    calls = []
    assert run("%0 = note 1; %1 = note 2; return", note=lambda value: calls.append(value)) == ()
    assert calls == [1, 2]


class Unhashable:
    __hash__ = None

    def __call__(self, x):
        return x + 100


def test_any_callable_is_a_target(run):
    def adder(step):
        def add(x):
            return x + step

        return add

    targets = {
        "first": adder(1),
        "namesake": adder(2),
        "anonymous": lambda x: x + 3,
        "sourceless": eval("lambda x: x + 4"),
        "partial": functools.partial(operator.add, 5),
        "posing_as_torch": functools.wraps(torch.relu)(lambda x: x + 6),
        "posing_as_operator": functools.wraps(operator.neg)(lambda x: x + 7),
        "bound": (8).__add__,
        "descriptor": int.bit_length,
        "unhashable": Unhashable(),
    }
    calls = "; ".join(f"%{i} = {name} %0" for i, name in enumerate(targets, 1))
    text = f"{calls}; return " + ", ".join(f"%{i + 1}" for i in range(len(targets)))
    assert run(text, 0, **targets) == tuple(target(0) for target in targets.values())
    assert to_text(to_fx(text, targets), targets) == text


def test_a_torch_function_is_not_mistaken_for_its_namesake(run):
    (result,) = run("%1 = f [%0, %0], dim=0; return %1", torch.ones(2), f=torch._VF.cat)
    assert result.shape == (4,)
    (result,) = run("%1 = f %0, 2, [0], False; return %1", torch.ones(4), f=torch._VF.norm)
    assert result.item() == 2


def test_keywords_and_attributes_need_not_be_identifiers(run):
    (result,) = run("%1 = .uniform_ %0, from=3, to=3; return %1", torch.zeros(1))
    assert result.item() == 3
    owner = type("Owner", (), {"class": 1})
    text = "%1 = collect a-b=%0; %2 = builtins.getattr %0, 'class'; return %1, %2"
    assert run(text, owner, collect=lambda **kwargs: kwargs) == ({"a-b": owner}, 1)


def test_inputs_may_have_any_names(run):
    names = ["L_X_", "L_x_", "L_x_", "Add", "add", "self", "torch", "inf", "class", "0", "a.b", "slice"]
    inputs = "; ".join(f"%{i} = input {name}" for i, name in enumerate(names))
    uses = ", ".join(f"%{i}" for i in range(len(names)))
    text = f"{inputs}; %12 = operator.add %3, inf; return {uses}, %12"
    assert run(text, *range(12)) == (*range(12), math.inf)
    assert [node.target for node in to_fx(text).graph.nodes][:2] == ["L_X_", "L_x_"]


def test_inputs_come_first():
    gm = to_fx("%1 = sin %0; %2 = input late; %3 = add %1, %2; return %3")
    assert [node.name for node in gm.graph.nodes] == ["arg0", "late", "sin", "add", "output"]


def test_the_graph_is_as_if_built_node_by_node():
    gm = to_fx(LAYER)
    assert isinstance(gm, fx.GraphModule)
    gm.graph.lint()
    assert list(nodes_of(gm)) == [
        "l_x_",
        "l_weight_",
        "linear",
        "split",
        "getitem",
        "softmax",
        "sum_1",
        "output",
    ]
    assert len(gm.graph.nodes) == 8
    assert sorted(gm.graph.nodes) == list(gm.graph.nodes)
    assert gm.code == rebuilt(gm).code
    assert gm.graph.find_nodes(op="call_method", target="sum") == [nodes_of(gm)["sum_1"]]
    assert gm.graph.call_method("sum", (nodes_of(gm)["l_x_"],)).name == "sum_2"


@pytest.mark.parametrize("recompiles", [True, False])
def test_edits_take_effect(recompiles):
    gm = to_fx("%1 = sin %0; return %1")
    x = torch.ones(1)
    if recompiles:
        gm(x)
    nodes_of(gm)["sin"].target = torch.cos
    if recompiles:
        assert "cos" in gm.recompile().src
    assert gm(x) == (x.cos(),)


def test_calls_are_checked_like_those_of_a_function():
    assert to_fx("%1 = operator.neg %0; return %1")(arg0=1) == (-1,)
    with pytest.raises(TypeError, match="arg0"):
        to_fx("%1 = operator.neg %0; return %1").forward()
    with pytest.raises(ZeroDivisionError):
        to_fx("%1 = operator.truediv %0, 0; return %1")(1)


def test_values_are_dropped_after_their_last_use():
    text = "%1 = sin %0; %2 = watch %1; %3 = cos %1; %4 = look %2; return %4"
    assert to_fx(text, {"watch": weakref.ref, "look": lambda ref: ref()})(torch.ones(1)) == (None,)


def aot_eager(gm, inputs):
    from functorch.compile import aot_module_simplified, nop

    return aot_module_simplified(gm, inputs, fw_compiler=nop)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "backend",
    [
        pytest.param(torch.jit.trace, id="trace"),
        pytest.param(lambda gm, _: torch.jit.script(gm), id="script"),
        pytest.param(lambda gm, _: fx.symbolic_trace(gm), id="symbolic_trace"),
        pytest.param(lambda gm, _: pickle.loads(pickle.dumps(gm)), id="pickle"),
        pytest.param(lambda gm, _: copy.copy(gm), id="copy"),
        pytest.param(lambda gm, _: torch.compile(gm, backend="eager", fullgraph=True), id="dynamo"),
        aot_eager,
    ],
)
def test_pytorch_takes_the_module(backend):
    inputs = layer_inputs()
    torch.testing.assert_close(backend(to_fx(LAYER), inputs)(*inputs), layer(*inputs))


def test_print_readable_shows_shapes():
    assert 'softmax: "f32[2, 2]"' in to_fx(LAYER).print_readable(print_output=False)


def test_mode_setters_are_not_dead_code():
    gm = to_fx("%0 = set_autocast_enabled 'cpu', False !sets_mode; return")
    assert not gm.graph.eliminate_dead_code()


@pytest.mark.parametrize(
    "tensor",
    [
        torch.ones(2, 3, requires_grad=True),
        torch.ones(2, 3).T,
        torch.ones(1, dtype=torch.int64).expand(3),
        torch.ones(2, 3, 4, 5).to(memory_format=torch.channels_last),
        torch.ones(2, 3, 4, 5, 6).to(memory_format=torch.channels_last_3d),
        torch.ones(0, 2).T,
    ],
)
def test_tensor_meta_is_that_of_shape_prop(tensor):
    from torch.fx.passes.shape_prop import _extract_tensor_metadata

    dtype, grad = str(tensor.dtype).removeprefix("torch."), "requires_grad" * tensor.requires_grad
    gm = to_fx(f"%0 = input x : {dtype}{list(tensor.shape)} strides {tensor.stride()} {grad}; return")
    assert nodes_of(gm)["x"].meta["tensor_meta"] == _extract_tensor_metadata(tensor)


@pytest.mark.parametrize(
    "meta",
    [
        "float32[3, 2] strides (1, 3) cpu",
        "bfloat16[3, 2] strides (0, 1) cpu requires_grad non_leaf",
        "float64[] strides () cpu requires_grad",
        "complex64[2] strides (1,) cpu conj",
        "float32[2] strides (2,) cpu neg",
        "bool[2] strides (1,) meta inference",
    ],
)
def test_example_values_have_the_traced_metadata(meta):
    text = f"%0 = input x : {meta}; return %0"
    with torch.no_grad():
        example = nodes_of(to_fx(text))["x"].meta["example_value"]
    foreign = to_fx("%0 = input x; return %0")
    nodes_of(foreign)["x"].meta["val"] = example
    assert to_text(foreign) == text


def test_example_values_share_a_fake_mode():
    gm = to_fx(LAYER)
    nodes = nodes_of(gm)
    first, second = nodes["split"].meta["example_value"]
    assert first is nodes["getitem"].meta.get("example_value")
    assert first is nodes_of(copy.deepcopy(gm))["getitem"].meta["example_value"]
    assert second.shape == (2, 2)
    assert second.fake_mode is first.fake_mode is nodes["l_x_"].meta["example_value"].fake_mode
    assert first.fake_mode.shape_env is not None
    assert "example_value" not in nodes["output"].meta


def test_results_that_cannot_be_faked_are_pieced_together():
    text = "%0 = input x : float32[2]; %1 = f %0; %2 = operator.getitem %1, 1 : int64[3]; return %2"
    gm = to_fx(text, {"f": lambda x: x.numpy()})
    unknown, known = list(gm.graph.nodes)[1].meta["example_value"]
    assert unknown is None
    assert known.shape == (3,)


def test_reading_an_example_changes_no_mode():
    node, _ = to_fx("%0 = torch._C._set_grad_enabled False; return").graph.nodes
    assert node.meta["example_value"] is None
    assert torch.is_grad_enabled()


def test_numbers_have_their_examples():
    nodes = nodes_of(to_fx("%1 = operator.mul %0, 2; return %1", {}, (21,)))
    assert nodes["mul"].meta["example_value"] == 42


def test_meta_is_a_dict():
    meta = nodes_of(to_fx(LAYER))["softmax"].meta
    assert list(meta) == ["tensor_meta", "example_value"]
    twin = meta.copy()
    meta["mine"] = 1
    assert len(meta) == 3
    assert {**meta}.keys() == dict(meta).keys() == (meta | {}).keys() == ({} | meta).keys() == meta.keys()
    assert meta == dict(meta.items())
    assert meta.setdefault("tensor_meta", None).shape == (2, 2)
    assert meta.popitem() == ("mine", 1)
    del meta["example_value"]
    assert meta.get("example_value", "gone") == meta.pop("example_value", "gone") == "gone"
    assert pickle.loads(pickle.dumps(twin)).keys() == {"tensor_meta"}
    twin.update(example_value=5)
    assert copy.deepcopy(twin)["example_value"] == 5
    twin.clear()
    assert not twin
    with pytest.raises(KeyError):
        twin["tensor_meta"]


def test_nothing_heavy_is_imported_until_an_example_is_read():
    script = f"""
import copy, sys, torch
from torchtrace._C import _fx_to_text, _text_to_fx
gm = _text_to_fx({LAYER!r})
gm(torch.ones(2, 4), torch.ones(4, 4))
gm.recompile()
_fx_to_text(copy.deepcopy(gm))
for node in gm.graph.nodes:
    node.meta.get("tensor_meta"), "example_value" in node.meta, list(node.meta)
assert not {{"torch._dynamo", "sympy"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("prepare", [lambda gm: gm, recompiled, copy.deepcopy])
def test_a_dropped_module_leaves_nothing_behind(prepare):
    def make():
        def target(x):
            return x if gm else None

        gm = prepare(to_fx("%1 = f %0; return %1", {"f": target}))
        gm(1)
        return weakref.ref(gm), weakref.ref(target)

    def sources():
        for _ in range(3):  # A module's class and code outlive it by a collection.
            gc.collect()
        return set(fx.graph_module._loader.eval_cache) | {
            key for key in linecache.cache if "eval_with" in key
        }

    before = sources()
    references = make()
    assert sources() <= before
    assert [reference() for reference in references] == [None, None]


def test_round_trip():
    gm = to_fx(LAYER)
    assert to_text(to_fx(to_text(gm))) == to_text(gm)
    assert (
        "%4 = operator.getitem %3, 0 : float32[2, 2] strides (4, 1) cpu requires_grad non_leaf;"
        in to_text(gm)
    )


def test_held_constants_come_back_as_constants():
    assert to_text(to_fx("%1 = operator.pow -2, %0; return %1")).endswith(
        "%2 = operator.pow -2, %0; return %2"
    )


def test_foreign_graphs_are_read():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(2, 2)

        def forward(self, x, gain=2):
            return {"point": Point(self.layer(x)[:gain], [self.layer.bias])}

    assert to_text(fx.symbolic_trace(Model()), {"Point": Point}) == (
        "%0 = input x; %1 = input gain 2; %2 = call_module layer %0; "
        "%3 = operator.getitem %2, slice(None, %1, None); %4 = get_attr layer.bias; "
        "%5 = Point %3, [%4]; return_value {'point': %5}"
    )


def test_a_graph_out_of_order_is_refused():
    gm = to_fx("%1 = sin %0; %2 = cos %1; return %2")
    nodes_of(gm)["sin"].prepend(nodes_of(gm)["cos"])
    with pytest.raises(ValueError, match="sin is used before it is defined"):
        to_text(gm)

"""Taps, changed outputs, verify and find_nan, beyond the cases of test_instrument.py."""

import copy
import dataclasses
import operator
import pickle
import threading

import pytest
import torch
from torch import fx, nn

import torchtrace
from torchtrace.passes import tap_all

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit")

SLOW = pytest.mark.slow
X = torch.arange(1.0, 4.0)


def program(x):
    y = x + 1
    y += 10
    y[0] = 0
    return y * 2


PROGRAM_VALUES = [[2, 3, 4], [12, 13, 14], [0, 13, 14], [0, 26, 28]]


def values(log):
    return [entry.value.tolist() for entry in log]


def set_outputs(gm, change):
    (output,) = gm.graph.find_nodes(op="output")
    output.args = (tuple(change(list(output.args[0]))),)
    gm.recompile()


def tap_adds(gm):
    for node in gm.graph.find_nodes(op="call_function", target=operator.add):
        torchtrace.tap(node, "sum")


@pytest.mark.parametrize("backend", ["eager", "native", "aot_eager", pytest.param("inductor", marks=SLOW)])
def test_taps_work_on_each_backend_with_gradients(backend):
    fn = torchtrace.optimize(backend, passes=[tap_all()])(program)
    x = X.clone().requires_grad_()
    with torchtrace.record() as log:
        fn(x).sum().backward()
    assert values(log) == PROGRAM_VALUES
    assert not any(entry.value.requires_grad for entry in log)
    assert x.grad.tolist() == [0, 2, 2]
    assert fn(x).tolist() == PROGRAM_VALUES[-1] and len(log) == 4


@pytest.mark.parametrize("records_first", [True, False])
def test_no_snapshot_is_taken_unless_recording(records_first):
    clones = []

    def counting(gm, example_inputs):
        count = len(gm.graph.find_nodes(op="call_method", target="clone"))
        return lambda *inputs: clones.append(count) or gm(*inputs)

    fn = torchtrace.optimize(counting, passes=[tap_all()])(program)
    if records_first:
        with torchtrace.record():
            fn(X)
        clones.clear()
    fn(X)
    with torchtrace.record() as log:
        fn(X)
    fn(X)
    assert clones == [0, 4, 0]
    assert values(log) == PROGRAM_VALUES
    assert (
        {entry.stub for entry in log} == {stub.name for stub in torchtrace.stubs(fn)} == {"__compiled_fn_1"}
    )


@pytest.mark.parametrize(
    "finish", [lambda gm, _: gm.forward, torch.jit.trace, torchtrace.lookup_backend("native")]
)
@pytest.mark.parametrize("on_copy", [False, True])
def test_a_backend_can_tap_and_its_second_compile_harms_nothing(finish, on_copy):
    def backend(gm, example_inputs):
        gm = copy.deepcopy(gm) if on_copy else gm
        gm(*example_inputs)
        tap_adds(gm)
        return finish(gm, example_inputs)

    def fn(x):
        x += 1
        return x + 0 * torch.rand(3)

    optimized, x = torchtrace.optimize(backend)(fn), X.clone()
    optimized(x)
    with torchtrace.record() as log:
        optimized(x)
    state = torch.get_rng_state()
    torch.manual_seed(0)
    fn(X.clone()), fn(X.clone())
    assert torch.equal(state, torch.get_rng_state())
    assert [(entry.name, entry.value.tolist()) for entry in log] == [("sum", [3, 4, 5])]
    assert x.tolist() == [3, 4, 5]


@pytest.mark.parametrize("backend", ["native", "aot_eager", pytest.param("inductor", marks=SLOW)])
def test_taps_follow_sizes_that_vary(backend):
    fn = torchtrace.optimize(backend, dynamic=True, passes=[tap_all()])(lambda x: x.view(len(x), 1) * 2)
    fn(X)
    with torchtrace.record() as log:
        fn(torch.ones(4)), fn(torch.ones(5))
    assert [entry.value.shape for entry in log] == [(4, 1), (4, 1), (5, 1), (5, 1)]
    assert len(torchtrace.stubs()) == 1


def test_a_tensor_whose_size_depends_on_data_is_tapped():
    with torchtrace.record() as log:
        torchtrace.optimize(nopython=True, passes=[tap_all()])(lambda x: x[x > 1].neg_())(X)
    assert values(log) == [[False, True, True], [2, 3], [-2, -3]]


def test_entries_name_the_module_and_the_users_line():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(3, 2), nn.ReLU())

        def forward(self, x):
            return self.layers(x).sum()

    with torchtrace.record() as log:
        torchtrace.optimize(passes=[tap_all()])(Model())(X)
    assert [entry.module for entry in log] == ["layers.0", "layers.1", ""]
    line = Model.forward.__code__.co_firstlineno + 1
    assert {(entry.filename, entry.lineno) for entry in log} == {(__file__, line)}


def test_inputs_numbers_and_several_results_can_be_tapped_in_any_order():
    def backwards(gm):
        for node in reversed(list(gm.graph.nodes)):
            if node.op == "placeholder" or node.target == "max":
                torchtrace.tap(node)

    fn = torchtrace.optimize(passes=[backwards], dynamic=True)(lambda x, gain: x.mul_(gain).max(0).values)
    with torchtrace.record() as log:
        fn(X.clone(), 2.5)
    inputs = {entry.name: entry.value for entry in log[:-1]}
    assert inputs["l_x_"].tolist() == [1, 2, 3] and inputs["l_gain_"] == 2.5
    assert [part.item() for part in log[-1].value] == [7.5, 2]


def test_taps_survive_a_pass_that_copies_the_graph_and_join_appended_outputs():
    def append_input(gm):
        set_outputs(gm, lambda outputs: [*outputs, next(iter(gm.graph.nodes))])

    fn = torchtrace.optimize("eager", nopython=True, passes=[tap_adds, copy.deepcopy, append_input])(program)
    with torchtrace.record() as log:
        result, extra = fn(X)
    assert result.tolist() == PROGRAM_VALUES[-1] and extra is X
    assert values(log) == PROGRAM_VALUES[:1]


def test_the_stub_has_the_graph_that_a_pass_returned():
    seen = []
    torchtrace.optimize(lambda gm, _: seen.append(gm) or gm, passes=[copy.deepcopy])(program)(X)
    assert torchtrace.stub(seen[0]).graph is seen[0]


def test_records_nest_and_belong_to_their_thread():
    fn = torchtrace.optimize(passes=[tap_adds])(program)
    with torchtrace.record() as outer:
        fn(X)
        with torchtrace.record() as inner:
            fn(X)
            thread = threading.Thread(target=fn, args=(X,))
            thread.start()
            thread.join()
    assert (len(outer), len(inner)) == (2, 1)


def test_record_works_inside_an_optimized_function():
    @torchtrace.optimize(passes=[tap_adds])
    def fn(x):
        x = x + 1
        with torchtrace.record() as log:
            x = x + 10
        return x + 100, log

    assert values(fn(X)[1]) == [[12, 13, 14]]


def test_an_exported_graph_keeps_its_taps():
    gm, _ = torchtrace.export(torchtrace.optimize(passes=[tap_all()])(program), X)
    with torchtrace.record() as log:
        assert gm(X).tolist() == PROGRAM_VALUES[-1]
    assert values(log) == PROGRAM_VALUES


def test_a_tapped_module_can_be_pickled():
    model = pickle.loads(pickle.dumps(torchtrace.optimize(passes=[tap_all()], verify=True)(nn.ReLU())))
    with torchtrace.record() as log:
        model(X)
    assert values(log) == [[1, 2, 3]]


def test_mistaken_taps_are_explained():
    with pytest.raises(TypeError, match="node"):
        torchtrace.tap(X)
    with pytest.raises(torchtrace.BackendError, match="parentheses"):
        torchtrace.optimize(passes=[tap_all])(program)(X)
    with pytest.raises(torchtrace.BackendError, match="no value"):
        torchtrace.optimize(passes=[lambda gm: torchtrace.tap(list(gm.graph.nodes)[-1])])(program)(X)


def two(x):
    return x.sin(), x.cos()


@pytest.mark.parametrize("nopython", [False, True])
@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda outputs: outputs[:1], "removed"),
        (lambda outputs: outputs[::-1], "moved"),
        (lambda outputs: [outputs[0].args[0], *outputs], "moved"),
    ],
)
def test_removing_or_moving_outputs_is_an_error(change, complaint, nopython):
    fn = torchtrace.optimize(nopython=nopython, passes=[lambda gm: set_outputs(gm, change)])(two)
    with pytest.raises(torchtrace.BackendError, match=f"{complaint}.*tap"):
        fn(X)


def test_replacing_an_output_is_allowed():
    def negate(gm):
        with gm.graph.inserting_before(list(gm.graph.nodes)[-1]):
            set_outputs(gm, lambda outputs: [gm.graph.call_function(torch.neg, (outputs[0],)), outputs[1]])

    torch.testing.assert_close(torchtrace.optimize(passes=[negate])(two)(X), (-X.sin(), X.cos()))


def test_outputs_added_behind_the_graphs_back_are_not_lost():
    def backend(gm, example_inputs):
        return lambda x: (*gm(x), x)

    with pytest.raises(torchtrace.BackendError, match=r"3 outputs.*tap"):
        torchtrace.optimize(backend)(two)(X)
    assert torchtrace.optimize(backend, nopython=True)(two)(X)[2] is X
    with pytest.raises(torchtrace.BackendError, match="tuple or list"):
        torchtrace.optimize(lambda gm, _: lambda x: gm(x)[0])(torch.sin)(X)


@pytest.mark.parametrize("backend", ["eager", "native", "aot_eager", pytest.param("inductor", marks=SLOW)])
def test_verify_accepts_a_right_backend_and_leaves_no_trace(backend):
    def fn(x):
        x.add_(1)
        with torch.no_grad():
            noise = torch.rand(3)
            torchtrace.graph_break()
        return x.log() / 0, noise

    x, expected_x = X.clone(), X.clone()
    got = torchtrace.optimize(backend, verify=True)(fn)(x)
    torch.manual_seed(0)
    expected = fn(expected_x)
    assert torch.is_grad_enabled() and torch.equal(x, expected_x) and torch.equal(got[0], expected[0])
    assert backend == "inductor" or torch.equal(got[1], expected[1])


def test_verify_names_the_stub_and_the_output():
    def cos_to_tan(gm, example_inputs):
        gm.graph.find_nodes(op="call_method", target="cos")[0].target = "tan"
        return fx.GraphModule(gm, gm.graph)

    with pytest.raises(
        torchtrace.BackendError, match=r"output 1 \(cos, .*test_taps.py:\d+\) of __compiled_fn_1"
    ):
        torchtrace.optimize(cos_to_tan, verify=True)(two)(X)


def test_verify_sees_a_lost_mutation():
    x = X.clone()
    fn = torchtrace.optimize(lambda gm, _: lambda x: gm(x.clone()), verify=True)(lambda x: x.add_(1) * 2)
    with pytest.raises(torchtrace.BackendError, match="the input L_x_"):
        fn(x)
    assert torch.equal(x, X)


def test_verify_leaves_the_programs_own_error_alone():
    with pytest.raises(IndexError):
        torchtrace.optimize(verify=True)(lambda x, index: x[index])(X, torch.tensor([7]))


def line_in(fn, *args):
    entry = torchtrace.find_nan(fn, *args)
    return entry.lineno - fn.__code__.co_firstlineno


def test_find_nan_follows_breaks_and_skips_what_is_dropped():
    def fn(x):
        unused = (-x).sqrt()
        root = (x - 2).sqrt()
        if unused.isnan().any():
            root = root[x < 3]
        return {"loss": root.sum()}

    assert line_in(fn, X) == 2


def test_find_nan_blames_an_overflow_for_its_nan_but_not_a_mask():
    def overflow(x):
        big = (x * 100).exp()
        return big / big.sum()

    def masked(x):
        scores = x.masked_fill(x > 2, -torch.inf)
        bias = (x - 2).sqrt()
        return (scores + bias).softmax(0)

    assert (line_in(overflow, X), line_in(masked, X)) == (1, 2)


def test_find_nan_follows_writes_through_views():
    def fn(x):
        out = x.clone()
        out[0].div_(0)
        out[1].div_(0)
        return out

    assert line_in(fn, X) == 2


def test_find_nan_looks_into_objects_and_numbers():
    @dataclasses.dataclass
    class Result:
        value: torch.Tensor

    assert torchtrace.find_nan(lambda x: Result((-x).log()), X).name == "log"
    assert torchtrace.find_nan(lambda x: (-x).log().sum().item(), X).name == "log"


def test_find_nan_names_a_bad_parameter_and_a_module():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    assert torchtrace.find_nan(model, kwargs={"input": X}) is None
    model[1].weight.data[0, 0] = torch.nan
    entry = torchtrace.find_nan(model, X)
    assert "1_weight" in entry.name and entry.module == "1" and entry.value.isnan().any()

"""The native backend does what the graph does in eager, without Python where it can."""

import gc
import operator
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from graphs import Varying, graph_of
from torch import fx, nn
from torch.overrides import TorchFunctionMode

import torchtrace
from torchtrace import _C


def native(function, *examples):
    return _C.native_backend(fx.symbolic_trace(function), examples)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_stride=True)


def assert_all_native(compiled):
    assert (compiled.python_operations, compiled.fallbacks) == (0, {})


def block(x, weight):
    hidden = F.layer_norm(F.linear(x, weight), (4,))
    left, right = hidden.chunk(2, dim=-1)
    mixed = torch.cat([right, left], -1).view(x.size(0), -1)
    return F.dropout(mixed.softmax(-1), 0.5), hidden.max(0).values


@pytest.mark.parametrize(
    "mode", [torch.enable_grad, torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_values_and_random_numbers(mode):
    inputs = torch.randn(5, 3), torch.randn(4, 3, requires_grad=True)
    compiled = native(block, *inputs)
    with mode():
        torch.manual_seed(1)
        actual = compiled(*inputs), torch.rand(())
        torch.manual_seed(1)
        expected = block(*inputs), torch.rand(())
    assert_same(actual, expected)
    assert [describe_history(t) for t in actual[0]] == [describe_history(t) for t in expected[0]]
    assert_all_native(compiled)


def describe_history(tensor):
    return (
        tensor.grad_fn and tensor.grad_fn.name(),
        tensor.requires_grad,
        tensor.is_inference(),
        tensor._is_view(),
    )


def test_double_backward():
    def function(x):
        return (x.sin() @ x.t()).square().sum()

    def derivatives(function):
        (first,) = torch.autograd.grad(function(x), x, create_graph=True)
        return first, torch.autograd.grad(first.sum(), x)

    x = torch.randn(3, 3, requires_grad=True)
    torch.testing.assert_close(derivatives(native(function, x)), derivatives(function))


def test_identity_and_aliasing():
    def function(x):
        y, halves = x + 1, x.chunk(2)
        return {"same": x.contiguous(), "twice": [y, y], "view": x.view(-1), "halves": (halves, halves)}

    x = nn.Parameter(torch.zeros(2, 2))
    result = native(function, x)(x)
    assert result["same"] is x
    assert result["twice"][0] is result["twice"][1]
    assert result["halves"][0] is result["halves"][1]
    assert result["view"]._base is x


def test_planning_leaves_the_examples_alone():
    def function(x):
        return x.add_(1).unsqueeze_(0)

    x = torch.zeros(2)
    compiled = native(function, x)
    assert x.tolist() == [0, 0]
    assert compiled(x) is x
    assert x.tolist() == [[1, 1]]
    example = weakref.ref(x)
    del x
    assert example() is None


def test_one_tensor_passed_twice_changes_shape_twice():
    def function(a, b):
        a.t_()
        return b.reshape(-1)

    compiled = native(function, torch.ones(2, 3), torch.ones(2, 3))
    x, y = torch.arange(6.0).view(2, 3), torch.arange(6.0).view(2, 3)
    assert_same(compiled(x, x), function(y, y))


def test_storage_offsets_are_not_built_in():
    def function(x):
        return x.reshape(4)[1:].diag_embed(), x.diagonal(), x.as_strided((2,), (2,))

    data = torch.arange(8.0).view(2, 2, 2)
    assert_same(native(function, data[0])(data[1]), function(data[1]))


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize(
    ("factory", "argument"), [(torch.tensor, [1.0, 2.0]), (torch.ones, 2), (torch.tensor, 3.0)]
)
def test_created_tensors_are_fresh(factory, argument, requires_grad):
    compiled = _C.native_backend(*graph_of(factory, argument, requires_grad=requires_grad))
    compiled().detach().add_(100)
    actual, expected = compiled(), factory(argument, requires_grad=requires_grad)
    assert_same(actual, expected)
    assert (describe_history(actual), actual._version) == (describe_history(expected), expected._version)
    assert_all_native(compiled)


@pytest.mark.parametrize("index", [0, (..., None, -1), [2, 0], (slice(1, None), [0, 1]), True])
def test_assignment_to_an_index(index):
    actual, expected = torch.zeros(3, 3), torch.zeros(3, 3)
    compiled = _C.native_backend(*graph_of(operator.setitem, actual, index, 2.5))
    compiled(actual)
    expected[index] = 2.5
    assert_same(actual, expected)
    assert_all_native(compiled)


def test_out_arguments_are_resized():
    x = torch.rand(3, 2)
    compiled = _C.native_backend(*graph_of(torch.where, x > 0.5, x, -x, out=torch.empty(0)))
    out = torch.empty(0)
    assert compiled(x > 0.5, x, -x, out) is out
    assert_same(out, torch.where(x > 0.5, x, -x))
    assert_all_native(compiled)


def test_each_call_uses_its_own_numbers():
    def function(x, scale):
        return (scale - x * scale).clamp(min=scale).masked_fill(x > scale, scale)

    x = torch.arange(4)
    compiled = native(function, x, 1)
    for scale in (1, 2, -7, 0.5, -0.0):
        assert_same(compiled(x, scale), function(x, scale))
    assert_all_native(compiled)


def test_numbers_that_decide_shapes():
    def function(x, dim):
        return x.sum(dim - 1).reshape(-1, 1) * 2

    x = torch.randn(2, 3)
    compiled = native(function, x, 1)
    for dim in (1, 2):
        assert_same(compiled(x, dim), function(x, dim))


def test_an_int_beyond_64_bits_raises_as_in_eager():
    compiled = _C.native_backend(*graph_of(operator.add, torch.ones(2), Varying(1)))
    with pytest.raises(OverflowError):
        compiled(torch.ones(2), 2**70)


def test_other_inputs_get_plans_of_their_own_and_sizes_share_one():
    def function(x):
        return x.reshape(-1).relu() * x.size(0)

    compiled = native(function, torch.randn(2, 3))
    inputs = (torch.randn(2, 3), torch.randn(3, 2).t(), torch.randn(4), torch.ones(2, 3, dtype=torch.int64))
    for x in inputs * 3:
        assert_same(compiled(x), function(x))
    assert compiled.plans == 4
    for size in range(100):
        assert_same(compiled(torch.ones(size)), function(torch.ones(size)))
    assert compiled.plans == 7  # for 0, for 1, and for all the others
    assert_all_native(compiled)


def test_changes_of_mode_are_followed():
    graph = fx.Graph()
    x = graph.placeholder("x")
    graph.call_function(torch._C._set_grad_enabled, (False,))
    graph.call_function(torch.set_autocast_enabled, ("cpu", True))
    inside = graph.call_function(torch.mm, (x, x))
    graph.call_function(torch.set_autocast_enabled, ("cpu", False))
    graph.call_function(torch.clear_autocast_cache)
    graph.call_function(torch._C._set_grad_enabled, (True,))
    graph.output((inside, graph.call_function(torch.mm, (x, x))))
    gm, example = fx.GraphModule(nn.Module(), graph), torch.randn(2, 2, requires_grad=True)

    compiled = _C.native_backend(gm, [example])
    actual = compiled(example)
    assert_same(actual, gm(example))
    assert [tensor.requires_grad for tensor in actual] == [False, True]
    assert_all_native(compiled)


def test_planning_puts_the_modes_back():
    _C.native_backend(*graph_of(torch._C._set_grad_enabled, False))
    assert torch.is_grad_enabled()


@pytest.mark.parametrize(
    ("function", "good", "bad"),
    [
        (lambda x: torch.ones(3).index_select(0, x), torch.tensor([0]), torch.tensor([7])),
        (lambda x: x // x, torch.tensor([1]), torch.tensor([0])),
        (lambda x: torch.linalg.inv(x), torch.eye(2), torch.zeros(2, 2)),
        (lambda x: x @ x, torch.eye(2), torch.zeros(2, 3)),
    ],
)
def test_errors_are_eagers(function, good, bad):
    compiled = native(function, good)
    with pytest.raises((RuntimeError, IndexError)) as expected:
        function(bad)
    with pytest.raises(expected.type) as actual:
        compiled(bad)
    assert (actual.type, str(actual.value)) == (expected.type, str(expected.value))
    assert_same(compiled(good), function(good))


@pytest.mark.parametrize("function", [lambda x: F.softmax(x), lambda x: x.var(0)])
def test_warnings_are_given_on_every_call(function):
    x = torch.ones(1, 2)
    compiled = native(function, x)
    for _ in range(2):
        with pytest.warns(UserWarning, match="Implicit dimension|degrees of freedom"):
            compiled(x)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with pytest.raises(UserWarning):
            compiled(x)


def test_data_dependent_shapes_go_through_python():
    def function(x):
        return (x * 2)[x > 0].reshape(-1, 1) + x.sum().item()

    compiled = native(function, torch.ones(3))
    for x in (torch.tensor([1.0, -1, 2]), -torch.ones(3)):
        assert_same(compiled(x), function(x))
    assert (compiled.operations, compiled.python_operations) == (7, 4)


def with_callback(callback):
    """x -> y = x + 1; callback(y); y.reshape(-1) * 2"""
    gm = fx.symbolic_trace(lambda x: (x + 1).reshape(-1) * 2)
    added = next(node for node in gm.graph.nodes if node.target is operator.add)
    with gm.graph.inserting_after(added):
        gm.graph.call_function(callback, (added,))
    gm.recompile()
    return gm


def test_unknown_functions_run_once_a_call_and_never_while_planning():
    seen = []
    compiled = _C.native_backend(with_callback(lambda y: seen.append(y.tolist())), [torch.zeros(1)])
    compiled(torch.ones(1))
    assert (seen, compiled.python_operations, compiled.fallbacks) == ([[2]], 1, {})


@pytest.mark.parametrize("callback", [lambda y: y.t_(), lambda y: torch.set_grad_enabled(False)])
def test_a_surprise_finishes_the_call_through_python(callback):
    gm, x = with_callback(callback), torch.randn(2, 3, requires_grad=True)
    compiled = _C.native_backend(gm, [x])
    with torch.enable_grad():
        actual = compiled(x)
    with torch.enable_grad():
        expected = gm(x)
    assert_same(actual, expected)
    assert actual.requires_grad == expected.requires_grad
    assert compiled.fallbacks == {"<lambda> did not do as planned": 1}


def test_modules_and_attributes_are_looked_up_on_each_call():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(2, 2))
            self.gain = nn.Parameter(torch.ones(2))

        def forward(self, x):
            return self.layers(x * self.gain.exp()).relu()

    gm, x = fx.symbolic_trace(Model()), torch.randn(3, 2)
    compiled = _C.native_backend(gm, [x])
    for gain in (torch.randn(2), torch.randn(3, 1)):
        gm.gain = nn.Parameter(gain)
        assert_same(compiled(x), gm(x))


def test_invoke_subgraph_can_be_differentiated():
    root, graph = nn.Module(), fx.Graph()
    root.body = fx.symbolic_trace(lambda x: (x.sin(),))
    arguments = (graph.get_attr("body"), "body", graph.placeholder("x"))
    graph.output(graph.call_function(torch.ops.higher_order.invoke_subgraph, arguments))
    x = torch.randn(3, requires_grad=True)
    (result,) = _C.native_backend(fx.GraphModule(root, graph), [x])(x)
    result.sum().backward()
    torch.testing.assert_close(x.grad, x.detach().cos())


def test_subclasses_and_function_modes_are_honoured():
    class Marked(torch.Tensor):
        pass

    class Shifted(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return func(*args, **(kwargs or {})) + 10

    x = torch.zeros(2)
    compiled = native(lambda x: torch.sin(x), x)
    assert type(compiled(x.as_subclass(Marked))) is Marked
    with Shifted():
        shifted = compiled(x)
    assert shifted.tolist() == [10, 10]
    assert_same(torch.func.vmap(compiled)(torch.ones(3, 2)), torch.ones(3, 2).sin())


def test_intermediates_are_freed_after_their_last_use():
    graph, references, alive = fx.Graph(), [], []
    first = graph.call_function(torch.sin, (graph.placeholder("x"),))
    graph.call_function(lambda tensor: references.append(weakref.ref(tensor)), (first,))
    second = graph.call_function(torch.cos, (first,))
    graph.call_function(lambda: alive.append(references[0]() is not None))
    graph.output(second)
    _C.native_backend(fx.GraphModule(nn.Module(), graph), [torch.ones(2)])(torch.ones(2))
    assert alive == [False]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (torch.matmul, [(5,), (5, 7)]),
        (torch.matmul, [(7, 5), (5,)]),
        (F.linear, [(5,), (7, 5)]),
        (lambda x: F.one_hot((x > 0).long(), 5), [(4,)]),
        (lambda x: F.max_pool1d(x, 2), [(3, 8)]),
    ],
)
def test_a_composites_result_starts_at_eagers_version(function, shapes, dynamic):
    inputs = [torch.randn(shape) for shape in shapes]
    optimized = torchtrace.optimize("native", dynamic=dynamic, nopython=True)(lambda *args: function(*args))
    assert [optimized(*inputs)._version for _ in range(2)] == [function(*inputs)._version] * 2


def test_concurrent_calls():
    def function(x):
        for _ in range(20):
            x = (x @ x.t()).clamp(-1, 1)
        return x

    inputs = [torch.randn(size % 5 + 1, 3) for size in range(60)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(native(function, inputs[0]), inputs))
    assert_same(results, [function(x) for x in inputs])
    assert gc.isenabled()
    assert not torch.is_warn_always_enabled()


def test_a_cycle_through_the_module_is_collected():
    gm = fx.symbolic_trace(lambda x: x + 1)
    gm.compiled = _C.native_backend(gm, [torch.ones(2)])
    reference = weakref.ref(gm)
    del gm
    gc.collect()
    assert reference() is None


def test_wrong_arguments():
    gm = fx.symbolic_trace(lambda x: x + 1)
    with pytest.raises(TypeError, match="takes 1 inputs but 0 were given"):
        _C.native_backend(gm, [])
    compiled = _C.native_backend(gm, [torch.ones(2)])
    with pytest.raises(TypeError, match="takes 1 inputs but 2 were given"):
        compiled(1, 2)
    with pytest.raises(TypeError, match="by position"):
        compiled(x=torch.ones(2))


@pytest.mark.parametrize("backend", ["eager", "native"])
def test_layout_of_a_convolution_follows_the_thread_count(backend):
    """Not a conformance case, since those run in a fork, where a second thread would hang."""
    x = torch.randn(2, 4, 3, 3, 3).contiguous(memory_format=torch.channels_last_3d)
    weight, threads = torch.randn(4, 4, 1, 1, 1), torch.get_num_threads()

    def function(t):
        y = torch.conv3d(t, weight)
        return y, y.stride()

    optimized = torchtrace.optimize(backend)(function)
    try:
        for count in (1, 2):
            torch.set_num_threads(count)
            torch.testing.assert_close(optimized(x), function(x), check_stride=True)
    finally:
        torch.set_num_threads(threads)

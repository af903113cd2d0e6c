"""Inference says what a call would return and do, and does none of it."""

import operator
import random
import subprocess
import sys
import threading
import warnings

import pytest
import torch
import torch.nn.functional as F
from graphs import Varying, call, describe, infer


def assert_inferred(target, *args, **kwargs):
    inferred = infer(target, *args, **kwargs)
    assert inferred["refusal"] is None, inferred["message"]
    assert describe(inferred["outcome"]) == describe(call(target, *args, **kwargs))
    return inferred


def ints(*shape):
    return torch.zeros(shape, dtype=torch.int64)


@torch.library.custom_op("inference_test::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    raise AssertionError("the real kernel ran")


@doubled.register_fake
def _(x):
    return x.new_empty(2 * x.numel())


@torch.library.custom_op("inference_test::without_fake", mutates_args=())
def without_fake(x: torch.Tensor) -> torch.Tensor:
    raise AssertionError("the real kernel ran")


def test_constants_that_compare_equal_are_told_apart():
    flags = torch.ones(2, dtype=torch.bool)
    for constant in (1, 1.0, True, 1 + 0j):
        assert_inferred(torch.mul, flags, constant)
    signs = [str(infer(operator.neg, zero)["outcome"]) for zero in (0.0, -0.0)]
    assert signs == ["-0.0", "0.0"]


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu"), torch.enable_grad]
)
def test_modes_decide_the_result(mode):
    x, weight = torch.randn(2, 3), torch.randn(4, 3, requires_grad=True)
    with mode():
        assert_inferred(F.linear, x, weight)
        assert_inferred("t", weight)


def test_questions_run_no_kernels():
    x = torch.randn(2, 3).t()
    questions = [("size", x, 0), ("stride", x), ("is_contiguous", x), (torch.result_type, x, 1), (len, x)]
    questions += [(getattr, x, name) for name in ("shape", "dtype", "device", "layout", "is_cuda")]
    for question in questions:
        assert not assert_inferred(*question)["runs_kernels"]


@pytest.mark.parametrize("method", ["storage_offset", "data_ptr", "retain_grad", "backward", "share_memory_"])
def test_methods_about_more_than_metadata_are_refused(method):
    assert infer(method, torch.ones((), requires_grad=True))["refusal"]


@pytest.mark.parametrize("name", ["grad", "grad_fn", "_base", "_version"])
def test_attributes_about_more_than_metadata_are_refused(name):
    assert infer(getattr, torch.ones(2), name)["refusal"] == "unsupported"


def test_aliasing():
    x, y = torch.randn(2, 3), torch.randn(2, 3)

    def aliasing(*arguments, **kwargs):
        outcome = infer(*arguments, **kwargs)["outcome"]
        return outcome["same_as"], outcome["view_of"]

    assert aliasing("contiguous", x) == aliasing(operator.iadd, x, y) == (0, 0)
    assert aliasing("reshape", x, -1) == aliasing(getattr, x, "data") == aliasing("detach", x) == (-1, 0)
    assert aliasing("reshape", x.t(), -1) == (-1, -1)
    assert aliasing(torch.neg, x, out=y) == (1, 1)


def test_writes_and_changes_of_metadata():
    x, weight = torch.randn(2, 3), torch.randn(3, requires_grad=True)
    assert infer(operator.setitem, x, 0, torch.randn(3))["written"] == [0]
    assert infer(F.batch_norm, x, torch.zeros(3), torch.ones(3), training=True)["written"] == [1, 2]
    assert infer(F.batch_norm, x, torch.zeros(3), torch.ones(3))["written"] == []
    unsqueezed = infer("unsqueeze_", x, 0)
    assert (unsqueezed["written"], unsqueezed["changed"]) == ([], [(0, describe(x[None]))])
    assert infer("add_", x, weight)["changed"] == [(0, describe(x + weight))]
    assert (x.shape, x.requires_grad, x._version) == ((2, 3), False, 0)


def test_no_random_numbers_are_drawn():
    generator = torch.Generator()
    before = torch.get_rng_state(), generator.get_state()
    x = torch.rand(7, generator=torch.Generator())
    for arguments in [(torch.randperm, 7), (F.dropout, x), (torch.multinomial, x, 2), ("normal_", x)]:
        assert infer(*arguments)["is_random"]
    assert infer(torch.randn, 7, generator=generator)["is_random"]
    assert torch.equal(before[0], torch.get_rng_state())
    assert torch.equal(before[1], generator.get_state())


def test_dropout_that_is_off_is_not_random():
    x = torch.randn(1, 2, 3, 4)
    assert not infer(F.dropout, x, training=False)["is_random"]
    assert not infer(F.scaled_dot_product_attention, x, x, x)["is_random"]


def test_which_calls_can_fail_on_data():
    x, index = torch.randn(3, 3), ints(2)
    risky = [
        (operator.getitem, x, index),
        (F.embedding, index, x),
        (operator.floordiv, index, index),
        (torch.linalg.inv, x),
        (torch.bernoulli, x),
        (F.cross_entropy, x, ints(3)),
        (F.one_hot, index, 4),
        (torch._assert_async, ints()),
    ]
    safe = [
        (operator.getitem, x, 0),
        (operator.floordiv, index, 2),
        (operator.truediv, index, index),
        (F.layer_norm, x, (3,)),
        (F.dropout, x),
        ("masked_fill", x, x > 0, 1.0),
        (torch.arange, 5),
    ]
    assert [row for row in risky if not infer(*row)["can_fail_on_data"]] == []
    assert [row for row in safe if infer(*row)["can_fail_on_data"]] == []


def test_a_tensor_used_as_a_number_is_never_read():
    x, count = torch.randn(3), torch.tensor(2)
    uses = [
        ("item", count),
        ("tolist", x),
        (operator.getitem, x, count),
        (operator.getitem, x, slice(count)),
        (torch.zeros, count),
        (torch.zeros, (count, 2)),
        (torch.tensor, [count]),
        (torch.tensor_split, x, ints(2)),
        (torch.equal, x, x),
    ]
    assert [infer(*use)["refusal"] for use in uses] == ["reads_data"] * len(uses)


def test_a_swallowed_refusal_still_counts():
    def sign(x):
        try:
            return x if x.sum() > 0 else -x
        except RuntimeError:
            return x

    assert infer(sign, torch.randn(3))["refusal"] == "reads_data"


def test_data_dependent_shapes():
    x = torch.randn(3)
    for arguments in [(torch.nonzero, x), (operator.getitem, x, x > 0), (torch.unique, x)]:
        assert infer(*arguments)["refusal"] == "data_dependent_shape"
    assert_inferred(torch.repeat_interleave, x, torch.tensor([1, 0, 3]), output_size=4)


@pytest.mark.parametrize(
    "arguments",
    [
        (torch.matmul, torch.ones(2, 3), torch.ones(4, 5)),
        (torch.mm, torch.ones(2, 2), torch.ones(2, 2).double()),
        (torch.softmax, ints(3), 0),
        (torch.where, torch.ones(3) > 0, torch.ones(4), torch.ones(4)),
        (F.layer_norm, torch.ones(2, 3), (4,)),
        (F.conv2d, torch.ones(1, 3, 4, 4), torch.ones(2, 4, 1, 1)),
        ("copy_", torch.ones(3), torch.ones(4)),
        ("add_", torch.ones(2, requires_grad=True), 1),
        (torch.add, torch.ones(2), "text"),
    ],
)
def test_invalid_calls_are_refused_with_eagers_message(arguments):
    inferred = infer(*arguments)
    with pytest.raises((RuntimeError, TypeError)) as raised:
        call(*arguments)
    assert (inferred["refusal"], inferred["message"]) == ("raises", f"{raised.typename}: {raised.value}")


def test_which_numbers_may_vary():
    x, two, half = torch.randn(3, 3), Varying(2), Varying(0.5)
    free = [
        (operator.mul, x, half),
        (operator.sub, two, x),
        (operator.truediv, half, x),
        (operator.pow, x, two),
        (operator.lt, x, two),
        (torch.clamp, x, half, two),
        (torch.full_like, x, half),
        (torch.where, x > 0, x, half),
        ("masked_fill", x, x > 0, half),
    ]
    fixed = [
        (operator.getitem, x, two),
        ("sum", x, Varying(0)),
        (torch.arange, two),
        (torch.zeros, two),
        (F.dropout, x, half),
        (torch.dropout, x, half, True),
        ("size", x, Varying(0)),
    ]
    assert [row for row in free if not infer(*row)["holds_for_any_number"]] == []
    assert [row for row in fixed if infer(*row)["holds_for_any_number"]] == []


def test_custom_operators_use_their_fake_implementation():
    inferred = infer(torch.ops.inference_test.doubled, torch.ones(2, 2))
    assert describe(inferred["outcome"]) == describe(torch.ones(8))
    assert inferred["can_fail_on_data"]
    assert infer(torch.ops.inference_test.without_fake.default, torch.ones(2))["refusal"] == "unsupported"


def test_a_users_function_is_not_memoised():
    widths = [2]

    def widen(x):
        return x.expand(widths[0])

    assert_inferred(widen, torch.ones(1))
    widths[0] = 3
    assert_inferred(widen, torch.ones(1))


def test_tensors_that_a_function_closes_over_are_left_alone():
    count, weight = torch.zeros(2), torch.ones(2, requires_grad=True)
    assert infer(lambda x: count.add_(x), torch.ones(2))["refusal"] == "unsupported"
    assert infer(lambda x: count.unsqueeze_(0), torch.ones(2))["refusal"] == "unsupported"
    infer(lambda x: (x * weight).sum().backward(), torch.ones(2))
    assert (count.tolist(), count._version, weight.grad) == ([0, 0], 0, None)


def test_modes_that_a_function_changes_are_put_back():
    assert infer(lambda x: (torch.set_grad_enabled(False), x)[1], torch.ones(2))["refusal"] == "unsupported"
    assert torch.is_grad_enabled()


def test_hooks_for_saved_tensors_see_nothing():
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda packed: packed):
        infer(torch.sin, torch.randn(17, requires_grad=True))
    assert saved == []


def test_warnings_are_left_for_the_real_call():
    filters = list(warnings.filters)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert not infer(F.softmax, torch.ones(2, 19))["is_lowered"]
        assert not infer(torch.tensor, torch.ones(19))["is_lowered"]
        infer(torch.var, torch.ones(1, 19), 0)
    assert (caught, warnings.filters) == ([], filters)


def test_meta_device():
    x = torch.empty(2, 3, device="meta")
    assert_inferred(F.linear, x, torch.empty(4, 3, device="meta"))
    assert_inferred(F.layer_norm, x, (3,))
    assert_inferred(operator.mul, x, 2)
    assert_inferred("to", torch.ones(2), "meta")
    assert_inferred(torch.zeros, 3, device="meta")


def test_huge_tensors_cost_nothing():
    """None of these would fit in memory."""
    image = torch.ones(()).expand(64, 64, 4096, 4096)
    channel = torch.ones(64)
    calls = [
        (F.conv2d, image, torch.ones(8, 64, 3, 3)),
        (F.batch_norm, image, channel, channel),
        (F.group_norm, image, 8),
        (F.layer_norm, image, (4096,)),
        (F.adaptive_avg_pool2d, image, 7),
        (F.pad, image, (1, 1, 1, 1), "reflect"),
        (F.pixel_shuffle, image, 2),
        (F.dropout, image),
        (F.hardswish, image),
        (torch.where, image[:1, :1, :1] > 0, image, 0.0),
        (torch.var, image, 1),
        (torch.flip, image, (0,)),
        (torch.abs, image),
        (torch.max, image),
        (F.embedding_bag, ints(2, 3), torch.ones(()).expand(10**9, 64)),
        (F.max_pool1d, image[0], 2),
        (torch.eye, 10**6),
        (torch.arange, 10**12),
    ]
    assert [(row[0], infer(*row)["message"]) for row in calls if infer(*row)["refusal"]] == []


def oddly_laid_out(rng, *shape):
    """Dimensions in any order in memory, sometimes with gaps or expanded."""
    order = rng.choice(
        [list(range(len(shape))), [0, *range(2, len(shape)), 1], rng.sample(range(len(shape)), len(shape))]
    )
    tensor = torch.rand([shape[dim] + (rng.random() < 0.15) for dim in order])
    tensor = tensor.permute([order.index(dim) for dim in range(len(shape))])
    return tensor[tuple(slice(1 if rng.random() < 0.07 else size) for size in shape)].expand(shape)


@pytest.mark.parametrize("seed", range(40))
def test_shape_rules_agree_with_the_kernels_on_odd_layouts(seed):
    rng = random.Random(seed)
    batch, channels, height, width = (
        rng.choice(sizes) for sizes in ([1, 2, 3], [1, 4, 8], [1, 4, 6], [1, 2, 6])
    )

    def image():
        return oddly_laid_out(rng, batch, channels, height, width)

    groups, kernel = rng.choice([1, channels]), rng.choice([1, 3])
    weight = oddly_laid_out(rng, channels, channels // groups, kernel, kernel)
    assert_inferred(F.conv2d, image(), weight, None, rng.choice([1, 2]), 1, 1, groups)
    assert_inferred(F.conv_transpose2d, image(), weight, None, 2, 0, 1, groups)
    assert_inferred(F.conv1d, image()[:, :, 0], weight[:, :, 0], None, 1, 1, 1, groups)
    volume = (F.conv3d, image()[..., None], weight[..., None], None, 1, 1, 1, groups)
    if kernel == 1 and infer(*volume)["refusal"]:
        assert infer(*volume)["message"] == "its layout depends on the number of threads"
    else:
        assert_inferred(*volume)
    assert_inferred(F.batch_norm, image(), torch.ones(channels), torch.ones(channels))
    assert_inferred(torch.group_norm, image(), groups)
    assert_inferred(F.layer_norm, image(), (width,))
    assert_inferred(F.scaled_dot_product_attention, image(), image(), image())
    assert_inferred(F.adaptive_avg_pool2d, image(), (rng.choice([1, 3]), 2))
    assert_inferred(F.pad, image(), (1, 2, 0, 1), "replicate")
    assert_inferred(F.pixel_shuffle, image(), min(channels, 2))
    assert_inferred(F.grid_sample, image(), torch.rand(batch, 3, 5, 2), align_corners=True)
    assert_inferred(torch.where, image() > 0.5, image(), image().double())
    assert_inferred(torch.logical_and, image(), image()[0, 0])
    assert_inferred(torch.index_select, image(), rng.randrange(4), ints(rng.choice([1, 5])))
    assert_inferred(torch.var_mean, image(), rng.randrange(4), correction=0, keepdim=rng.random() < 0.5)
    assert_inferred(torch.flip, image(), (rng.randrange(4),))
    for function in (F.hardswish, F.relu6, torch.abs, torch.isnan):
        assert_inferred(function, image())


def test_other_threads_compute_normally_meanwhile():
    results = []

    def work():
        with warnings.catch_warnings():
            results.append((torch.ones(2) * 3).tolist())

    def slow(x):
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
        return x + 1

    assert infer(slow, torch.ones(2))["refusal"] is None
    assert results == [[3, 3]]


def test_nothing_heavy_is_imported():
    script = """
import sys, torch, torch.nn.functional as F
from torchtrace import _C
gm = torch.fx.symbolic_trace(lambda x: F.layer_norm(F.gelu(x @ x), (2,)).softmax(0).abs())
_C.native_backend(gm, [torch.ones(2, 2)])
assert not {"torch._dynamo", "sympy"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)

"""Compares torchtrace with eager on the samples of PyTorch's operator database, and prints JSON.

    python tests/python/operator_samples.py traced --samples 3 --only add linalg.inv

It is a program of its own because importing the database freezes `torch.backends` for the whole process.
"""

import argparse
import contextlib
import itertools
import json
import warnings

import torch
from graphs import describe, graph_of
from torch.testing._internal import common_methods_invocations as database
from torch.utils._pytree import tree_leaves, tree_map_only

import torchtrace
from torchtrace import _C

MODES = {"inference": torch.inference_mode, "autocast": lambda: torch.autocast("cpu")}
VARIANTS = [
    "traced",
    "inside",
    "plain",
    "strided",
    "gradients",
    "integers",
    "in_place",
    "out",
    "replayed",
    *MODES,
]


class NotCapturedError(Exception):
    pass


def tensors_in(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def copy_of(arguments):
    """With the same strides, offsets and repeated tensors."""
    copies = {}

    def copy(tensor):
        if id(tensor) not in copies:
            memory = tensor.untyped_storage().clone()
            fresh = tensor.new_empty(0).set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())
            copies[id(tensor)] = fresh.requires_grad_(tensor.requires_grad)
        return copies[id(tensor)]

    def walk(value):
        if type(value) in (tuple, list):
            return type(value)(map(walk, value))
        if isinstance(value, dict):
            return {key: walk(item) for key, item in value.items()}
        return copy(value) if isinstance(value, torch.Tensor) else value

    return walk(arguments)


# In eager too, it reads stray memory unless the rows are dense and the operands' batches agree.
UNCHECKED = {"torch.ops.aten._scaled_dot_product_flash_attention_for_cpu"}


def restrided(tensor):
    if tensor.dim() == 4:
        return tensor.contiguous(memory_format=torch.channels_last)
    return tensor.transpose(0, -1).contiguous().transpose(0, -1) if tensor.dim() > 1 else tensor


def layouts(value):
    """When this is traced, it returns what the trace believed."""
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, (tuple, list)):
        return [layouts(item) for item in value]
    return None


def aliasing(results, inputs):
    """For each tensor: whether it is an input, and whether it shares the memory of one."""
    storages = {tensor.untyped_storage()._cdata for tensor in inputs}
    return [
        (any(result is tensor for tensor in inputs), result.untyped_storage()._cdata in storages)
        for result in tensors_in(results)
    ]


def inferred_aliasing(outcome):
    if isinstance(outcome, dict):
        return [(outcome["same_as"] >= 0, outcome["view_of"] >= 0)]
    return [pair for item in outcome for pair in inferred_aliasing(item)] if isinstance(outcome, list) else []


def run_traced(target, args, kwargs, expected):
    def call(*args, **kwargs):
        result = target(*args, **kwargs)
        return result, layouts(result)

    torchtrace.reset()
    try:
        result, believed = torchtrace.optimize("native", nopython=True, dynamic=False)(call)(*args, **kwargs)
    except torchtrace.GraphBreakError as error:
        raise NotCapturedError(str(error)) from None
    assert believed == layouts(expected.result), f"believed {believed}, not {layouts(expected.result)}"
    return result


def run_replayed(target, args, kwargs, expected):
    """On a GPU, from a CUDA graph that was recorded on other data."""
    torchtrace.reset()
    optimized = torchtrace.optimize("native", nopython=True, dynamic=False)(lambda: target(*args, **kwargs))
    memories = [(t.untyped_storage(), t.untyped_storage().clone()) for t in tensors_in((args, kwargs))]
    for tensor in tensors_in(args):
        if tensor.is_floating_point():
            tensor.div_(2)
    torch.set_warn_always(True)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "torchtrace")
        try:
            for _ in range(3):
                optimized()
        except torchtrace.GraphBreakError as error:
            raise NotCapturedError(str(error)) from None
        for memory, original in memories:
            memory.copy_(original)
        torch.manual_seed(0)
        return optimized()


def run_inferred(target, args, kwargs, expected):
    module, inputs = graph_of(target, *args, **kwargs)
    inferred = _C._infer(module, inputs)
    if inferred["refusal"]:
        raise NotCapturedError(inferred["message"])
    believed, real = describe(inferred["outcome"]), describe(expected.result)
    assert believed == real, f"believed {believed}, not {real}"
    assert inferred_aliasing(inferred["outcome"]) == expected.aliasing, "believed other aliasing"
    compiled = _C.native_backend(module, inputs)
    expected.allows_rounding = compiled.fused_operations > 0
    return compiled(*inputs)


class Observation:
    """All that a call returned and did, on its own copy of the arguments."""

    allows_rounding = True  # as fused kernels may differ by, within the default tolerances

    def __init__(self, run, args, kwargs):
        args, kwargs = copy_of((args, kwargs))
        self.inputs = tensors_in((args, kwargs))
        torch.manual_seed(0)
        self.result = run(args, kwargs)
        self.next_random = [
            torch.rand(()),
            *(torch.rand((), device=t.device) for t in self.inputs[:1] if t.is_cuda),
        ]
        is_strided = all(tensor.layout == torch.strided for tensor in tensors_in(self.result))
        self.aliasing = aliasing(self.result, self.inputs) if is_strided else None


def compare(op, target, args, kwargs, runner):
    try:
        expected = Observation(lambda args, kwargs: target(*args, **kwargs), args, kwargs)
    except (AssertionError, RuntimeError, TypeError, ValueError, IndexError):
        return False  # not a valid call in this variant, or on this machine
    actual = Observation(lambda args, kwargs: runner(target, args, kwargs, expected), args, kwargs)
    assert describe(actual.result) == describe(expected.result), "returned other metadata or constants"
    assert actual.aliasing == expected.aliasing, "returned other aliases"
    assert actual.next_random == expected.next_random, "drew other random numbers"
    histories = [
        [t.grad_fn and t.grad_fn.name() for t in tensors_in(side.result)] for side in (actual, expected)
    ]
    assert histories[0] == histories[1], "returned another history"
    if "empty" not in op.name and "resize" not in op.name:  # those return uninitialized memory
        values = [tensors_in((side.result, side.inputs)) for side in (actual, expected)]
        exactly = {} if expected.allows_rounding else {"rtol": 0, "atol": 0}
        torch.testing.assert_close(*values, equal_nan=True, **exactly)
    return True


def inside_a_graph(target):
    """Its operands and results are then temporaries, which the native backend places and views by itself."""

    def call(*args, **kwargs):
        result = target(*map_tensors(lambda tensor: torch.stack([tensor, tensor])[1], args), **kwargs)
        return map_tensors(torch.clone, result)

    return call


def map_tensors(function, value):
    if isinstance(value, (tuple, list)):
        items = [map_tensors(function, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return function(value) if isinstance(value, torch.Tensor) else value


def in_float64(tensor):
    if not tensor.is_floating_point():
        return tensor
    return tensor.detach().double().requires_grad_(tensor.requires_grad)


def assert_only_rounded(actual, expected, exact):
    """Where eager's own rounding nears the tolerance, as under a saturated softmax, float64 has to judge."""
    for got, want, truth in zip(actual, expected, exact, strict=True):
        assert (got is None) == (want is None)
        if want is not None and not torch.equal(got, want):
            slack = max(1e-4, torch.finfo(want.dtype).eps) * want.abs().max().item()
            torch.testing.assert_close(got, want, rtol=0, atol=slack)
            ours, eagers = ((each - truth).norm() for each in (got, want))
            assert ours <= 4 * eagers, f"off by {ours}, and eager by {eagers}"


def calls_of(op, variant, count, device="cpu"):
    dtype = torch.int64 if variant == "integers" else torch.float32
    target = op.inplace_variant if variant == "in_place" else op.op
    if (
        target is None
        or dtype not in op.supported_dtypes(device)
        or (variant == "strided" and op.name in UNCHECKED)
        or (variant == "out" and not op.supports_out)
    ):
        return
    torch.manual_seed(0)
    requires_grad = variant == "gradients" and op.supports_autograd
    samples = list(
        itertools.islice(op.sample_inputs(device, dtype, requires_grad=requires_grad), count and 12 * count)
    )
    if variant in ("inside", "replayed"):
        target = inside_a_graph(target)
    for sample in samples[:: max(1, len(samples) // count) if count else 1]:
        args, kwargs = (sample.input, *sample.args), sample.kwargs
        if any(tensor.layout != torch.strided for tensor in tensors_in((args, kwargs))):
            continue
        if variant == "strided":
            args = tuple(restrided(arg) if isinstance(arg, torch.Tensor) else arg for arg in args)
        if variant == "out":
            result = target(*args, **kwargs)
            result = tuple(result) if isinstance(result, tuple) else result
            kwargs = {**kwargs, "out": tree_map_only(torch.Tensor, lambda t: t.new_empty(0), result)}
        yield target, args, kwargs


def survey(variant, operators, count, device):
    report = {"operators": 0, "samples": 0, "not_captured": {}, "wrong": {}}
    runner = {"traced": run_traced, "inside": run_traced, "replayed": run_replayed}.get(variant, run_inferred)
    for op in operators:
        samples = 0
        for target, args, kwargs in calls_of(op, variant, count, device):
            was_valid = True
            try:
                with MODES.get(variant, contextlib.nullcontext)():
                    was_valid = compare(op, target, args, kwargs, runner)
            except NotCapturedError as error:
                report["not_captured"][op.full_name] = str(error).strip().splitlines()[0]
            except Exception as error:
                report["wrong"][op.full_name] = f"{type(error).__name__}: {error}"
            samples += was_valid
        report["operators"] += samples > 0
        report["samples"] += samples
    return report


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("variants", nargs="+", choices=VARIANTS)
    parser.add_argument("--samples", type=int, help="about this many for each operator, instead of all")
    parser.add_argument("--only", nargs="+", metavar="OPERATOR")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    # The database reseeds around each random operator, which would hide a wrong number of draws.
    database.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)
    operators = [op for op in database.op_db if not options.only or op.full_name in options.only]
    print(
        json.dumps(
            {
                variant: survey(variant, operators, options.samples, options.device)
                for variant in options.variants
            },
            indent=1,
        )
    )


if __name__ == "__main__":
    main()

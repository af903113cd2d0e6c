"""Traces PyTorch's operator samples with symbolic sizes, calls them at other sizes, and prints JSON.

    python tests/python/resized_samples.py traced gradients --samples 3 --only add matmul

An operator is "general" if one graph served two sizes. Like operator_samples.py, it is a program of its own.
"""

import argparse
import collections
import contextlib
import json
import warnings

import torch
from operator_samples import (
    MODES,
    UNCHECKED,
    Observation,
    assert_only_rounded,
    calls_of,
    database,
    in_float64,
    map_tensors,
    tensors_in,
)

import torchtrace

# Sizes that are equal stay so, which keeps most samples valid.
RESIZINGS = [lambda size: size, lambda size: size + 1, lambda size: 2 * size, lambda size: max(size - 1, 2)]
ERRORS = AssertionError, RuntimeError, TypeError, ValueError, IndexError


def resized(tensor, resize, dims):
    """With its elements repeated, so that indices stay in range as it grows."""
    result = tensor.detach()
    for dim, size in enumerate(tensor.shape):
        if size > 1 and dim in dims(tensor) and resize(size) != size:
            result = result.index_select(dim, torch.arange(resize(size)) % size)
    return result.requires_grad_(tensor.requires_grad)


def resizings_of(args, kwargs):
    """All dimensions at once, and then those of the first operand that are seldom tied to a weight."""
    for resize in RESIZINGS:
        change = lambda tensor: resized(tensor, resize, lambda tensor: range(tensor.dim()))  # noqa: B023, E731
        yield map_tensors(change, args), {name: map_tensors(change, value) for name, value in kwargs.items()}
    for dims in (lambda tensor: [0], lambda tensor: [0, *range(2, tensor.dim())]):
        first = map_tensors(lambda tensor: resized(tensor, RESIZINGS[2], dims), args[0])  # noqa: B023
        yield (first, *args[1:]), kwargs


def sizes_of(value):
    """When this is traced, it returns what the trace believed. A stride that leads nowhere doesn't count."""
    if isinstance(value, torch.Tensor):
        return value.shape, [
            stride * (size - 1) * value.numel()
            for size, stride in zip(value.shape, value.stride(), strict=True)
        ]
    return [sizes_of(item) for item in value] if isinstance(value, (tuple, list)) else None


def observe(function, args, kwargs):
    try:
        return Observation(lambda args, kwargs: function(*args, **kwargs), args, kwargs)
    except torchtrace.TorchTraceError:
        raise
    except ERRORS as error:
        return type(error)


def as_autocast_rounds(tensor):
    return in_float64(tensor.bfloat16() if tensor.is_floating_point() else tensor)


def compare(op, target, args, kwargs):
    """Whether one graph served two sizes."""

    def call(*args, **kwargs):
        result = target(*args, **kwargs)
        return result, sizes_of(result)

    torchtrace.reset()
    optimized, served = torchtrace.optimize(dynamic=True)(call), collections.defaultdict(set)
    resizings = list(resizings_of(args, kwargs))
    for each_args, each_kwargs in resizings[: len(RESIZINGS)] if op.name in UNCHECKED else resizings:
        expected = observe(call, each_args, each_kwargs)
        if not served and isinstance(expected, type):
            return False
        calls = {stub.name: stub.calls for stub in torchtrace.stubs()}
        actual = observe(optimized, each_args, each_kwargs)
        shapes = [tuple(tensor.shape) for tensor in tensors_in((each_args, each_kwargs))]
        if isinstance(expected, type) or isinstance(actual, type):
            assert actual == expected, f"{actual}, not {expected}, at {shapes}"
            continue
        assert actual.result[1] == expected.result[1], (
            f"believed {actual.result[1]}, not {expected.result[1]}"
        )
        assert (actual.aliasing, actual.next_random) == (expected.aliasing, expected.next_random)
        if "empty" not in op.name and "resize" not in op.name:  # those return uninitialized memory
            values = [tensors_in((side.result, side.inputs)) for side in (actual, expected)]
            try:
                torch.testing.assert_close(*values, equal_nan=True)
            except AssertionError:
                if not torch.is_autocast_enabled("cpu"):
                    raise
                wide = {name: map_tensors(as_autocast_rounds, value) for name, value in each_kwargs.items()}
                exact = observe(call, map_tensors(as_autocast_rounds, each_args), wide)
                assert_only_rounded(*values, tensors_in((exact.result, exact.inputs)))
        ran = tuple(stub.name for stub in torchtrace.stubs() if stub.calls > calls.get(stub.name, 0))
        served[ran].add(str(shapes))
    stubs = torchtrace.stubs()
    assert not any(stub.fallbacks for stub in stubs), [stub.fallbacks for stub in stubs]
    return any(len(ran) == 1 and len(shapes) > 1 for ran, shapes in served.items())


def survey(variant, operators, count):
    report = {"general": [], "fixed": [], "wrong": {}}
    for op in operators:
        outcomes = []
        for target, args, kwargs in calls_of(op, variant, count):
            try:
                with MODES.get(variant, contextlib.nullcontext)():
                    outcomes.append(compare(op, target, args, kwargs))
            except Exception as error:
                report["wrong"][op.full_name] = f"{type(error).__name__}: {error}"
        if outcomes:
            report["general" if any(outcomes) else "fixed"].append(op.full_name)
    return report


# Their offsets or pivots don't fit resized data, so eager leaves rows uninitialized or reads past the end.
# For lstsq such data has too low a rank, and eager's own solution changes from call to call.
NOT_RESIZABLE = {"nn.functional.embedding_bag", "_segment_reduce", "lu_unpack", "linalg.lstsq"}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "variants", nargs="+", choices=["traced", "inside", "strided", "gradients", "in_place", *MODES]
    )
    parser.add_argument("--samples", type=int, help="about this many for each operator, instead of all")
    parser.add_argument("--only", nargs="+", metavar="OPERATOR")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    database.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)
    operators = [op for op in database.op_db if not options.only or op.full_name in options.only]
    operators = [op for op in operators if op.name not in NOT_RESIZABLE]
    print(json.dumps({variant: survey(variant, operators, options.samples) for variant in options.variants}))


if __name__ == "__main__":
    main()

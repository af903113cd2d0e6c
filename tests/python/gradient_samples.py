"""Compares gradients with eager's on the samples of PyTorch's operator database, and prints JSON.

    python tests/python/gradient_samples.py forward step --samples 3 --only addmm

forward   the backward pass comes from outside the graph
step      the graph has the backward pass
symbolic  both, with symbols for sizes
second    a second derivative, from outside the graph and within it
"""

import argparse
import json
import warnings

import torch
from operator_samples import (
    assert_only_rounded,
    calls_of,
    copy_of,
    database,
    in_float64,
    map_tensors,
    tensors_in,
)

import torchtrace


def loss_of(results):
    """Each element counts differently."""
    parts = [torch.view_as_real(each) if each.is_complex() else each for each in tensors_in(results)]
    return sum((each * torch.randn(each.shape)).sum() for each in parts if each.requires_grad)


def leaves_in(*values):
    return [each for each in tensors_in(values) if each.requires_grad]


def among_others(target):
    """Its operands and results are then temporaries."""

    def call(args, kwargs):
        result = target(*map_tensors(lambda each: each * 1 if each.requires_grad else each, args), **kwargs)
        return map_tensors(lambda each: each * 1 if each.requires_grad else each, result)

    return call


def from_outside(optimize, call, args, kwargs):
    loss_of(optimize(call)(args, kwargs)).backward()


def from_inside(optimize, call, args, kwargs):
    optimize(lambda: loss_of(call(args, kwargs)).backward())()


def penalty_of(loss, leaves):
    return loss_of(torch.autograd.grad(loss, leaves, create_graph=True, allow_unused=True)) + loss


def twice_from_outside(optimize, call, args, kwargs):
    penalty_of(loss_of(optimize(call)(args, kwargs)), leaves_in(args, kwargs)).backward()


def twice_from_inside(optimize, call, args, kwargs):
    leaves = leaves_in(args, kwargs)
    optimize(lambda: penalty_of(loss_of(call(args, kwargs)), leaves).backward())()


VARIANTS = {
    "forward": [from_outside],
    "step": [from_inside],
    "symbolic": [from_outside, from_inside],
    "second": [twice_from_outside, twice_from_inside],
}


def gradients_of(run, optimize, target, args, kwargs):
    args, kwargs = copy_of((args, kwargs))
    torch.manual_seed(0)
    run(optimize, among_others(target), args, kwargs)
    return [leaf.grad for leaf in leaves_in(args, kwargs)], torch.rand(())


def assert_same(actual, expected):
    """An element may be the small difference of terms that are as large as any other."""
    for got, want in zip(actual, expected, strict=True):
        assert (got is None) == (want is None), "another leaf has no gradient"
        if want is not None and want.numel() > 0:
            largest = want.abs().nan_to_num(0, 0, 0).max().item()
            torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5 * max(largest, 1), equal_nan=True)


def is_differentiated_by_us(stubs):
    plans = [stub._ir for stub in stubs if stub.kind == "compiled"]
    return bool(plans) and not any(" = eager " in plan for plan in plans)


def survey(variant, operators, count):
    report = {"samples": 0, "ours": [], "wrong": {}}
    stubs = []
    torchtrace.on_stub(stubs.append)
    for op in operators:
        is_ours = []
        for target, args, kwargs in calls_of(op, "gradients", count):
            for run in VARIANTS[variant]:
                try:
                    expected, next_random = gradients_of(run, lambda f: f, target, args, kwargs)
                except (AttributeError, NotImplementedError, RuntimeError, TypeError, ValueError):
                    continue  # it has no such derivative
                torchtrace.reset()
                try:
                    optimize = torchtrace.optimize(dynamic=variant == "symbolic")
                    actual, drawn = gradients_of(run, optimize, target, args, kwargs)
                    try:
                        assert_same(actual, expected)
                    except AssertionError:
                        wide = map_tensors(in_float64, (args, kwargs))
                        assert_only_rounded(
                            actual, expected, gradients_of(run, lambda f: f, target, *wide)[0]
                        )
                    assert drawn == next_random, "drew other random numbers"
                except Exception as error:
                    report["wrong"][op.full_name] = f"{run.__name__}: {type(error).__name__}: {error}"
                is_ours.append(is_differentiated_by_us(stubs))
                stubs.clear()
        report["samples"] += len(is_ours)
        if is_ours and all(is_ours):
            report["ours"].append(op.full_name)
    return report


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("variants", nargs="+", choices=VARIANTS)
    parser.add_argument("--samples", type=int, help="about this many for each operator, instead of all")
    parser.add_argument("--only", nargs="+", metavar="OPERATOR")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    database.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)
    chosen = [op for op in database.op_db if not options.only or op.full_name in options.only]
    operators = [op for op in chosen if op.supports_autograd]
    print(json.dumps({each: survey(each, operators, options.samples) for each in options.variants}, indent=1))


if __name__ == "__main__":
    main()

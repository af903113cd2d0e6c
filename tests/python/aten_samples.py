"""Compares dispatch_trace and joint_graph with eager on PyTorch's operator samples, and prints JSON.

    python tests/python/aten_samples.py plain in_place gradients --samples 2

Like operator_samples.py, it is a program of its own.
"""

import argparse
import json
import warnings

import torch
from operator_samples import Observation, calls_of, copy_of, database, tensors_in
from torch.utils import _pytree as pytree

import torchtrace


def functional(target, args, kwargs):
    gm = torchtrace.dispatch_trace(target, args, kwargs)
    return gm(*pytree.tree_leaves((args, kwargs)))


def joint(target, args, kwargs):
    gm = torchtrace.joint_graph(target, args, kwargs)
    leaves = pytree.tree_leaves((args, kwargs))
    tangents = gm.graph.find_nodes(op="placeholder")[len(leaves) :]
    metas = [node.meta["tensor_meta"] for node in tangents]
    with torch.no_grad():
        return gm(*leaves, *(torch.ones(meta.shape, dtype=meta.dtype) for meta in metas))


def eager_with_gradients(target, args, kwargs):
    outputs = tensors_in(target(*args, **kwargs))
    roots = [output for output in outputs if output.requires_grad]
    torch.autograd.backward(roots, [torch.ones_like(root) for root in roots])
    return outputs, [tensor.grad for tensor in tensors_in((args, kwargs))]


def compare(target, args, kwargs, has_gradients):
    def eager(args, kwargs):
        return eager_with_gradients(target, args, kwargs) if has_gradients else target(*args, **kwargs)

    try:
        expected = Observation(eager, *copy_of((args, kwargs)))
    except (AssertionError, RuntimeError, TypeError, ValueError, IndexError):
        return  # not a valid call in this variant
    run = joint if has_gradients else functional
    actual = Observation(lambda args, kwargs: run(target, args, kwargs), args, kwargs)
    values = [tensors_in((side.result, side.inputs, side.next_random)) for side in (actual, expected)]
    torch.testing.assert_close(*values, equal_nan=True, rtol=1e-4, atol=1e-4)


def survey(variant, count):
    report = {"operators": 0, "not_captured": {}, "wrong": {}}
    for op in database.op_db:
        if "empty" in op.name or "resize" in op.name:  # those return uninitialized memory
            continue
        calls = list(calls_of(op, variant, count))
        report["operators"] += bool(calls)
        for target, args, kwargs in calls:
            try:
                compare(target, args, kwargs, variant == "gradients")
            except torchtrace.TorchTraceError as error:
                report["not_captured"][op.full_name] = str(error).splitlines()[0]
            except Exception as error:
                report["wrong"][op.full_name] = f"{type(error).__name__}: {error}"
    return report


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("variants", nargs="+", choices=["plain", "strided", "in_place", "gradients"])
    parser.add_argument("--samples", type=int, help="about this many for each operator, instead of all")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    database.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)
    print(json.dumps({variant: survey(variant, options.samples) for variant in options.variants}, indent=1))


if __name__ == "__main__":
    main()

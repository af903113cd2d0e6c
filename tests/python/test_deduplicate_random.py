"""Random programs with planted copies and near-copies mean the same once their regions are shared."""

import operator
import random

import pytest
import torch
from torch import fx

import torchtrace
from torchtrace import passes

SIZE = (3, 3)

# Each is a kind of node, its target, how many tensors it takes, and choices of further arguments.
PURE = [
    *[("call_method", name, 1, [()]) for name in ("sin", "cos", "tanh")],
    *[("call_function", target, 2, [()]) for target in (operator.add, operator.mul, operator.sub)],
    ("call_function", operator.mul, 1, [(0.5,), (2,), (0.0,), (-0.0,)]),
    ("call_method", "softmax", 1, [(0,), (1,)]),
]
ALIASING = [
    ("call_method", "t", 1, [()]),
    ("call_method", "contiguous", 1, [()]),
    ("call_method", "detach", 1, [()]),
    ("call_function", operator.getitem, 1, [(slice(None),), (slice(0, 3),)]),
]
WRITING = [
    ("call_method", "add_", 1, [(1,), (2,)]),
    ("call_method", "neg_", 1, [()]),
]
RANDOM = [("call_function", torch.rand_like, 1, [()])]


def make_template(rng, operations):
    """Steps over a growing list of values, which starts with two arguments."""
    steps = []
    for known in range(2, 2 + rng.randint(2, 7)):
        kind, target, arity, extras = rng.choice(operations)
        operands = [known - 1 if rng.random() < 0.6 else rng.randrange(known) for _ in range(arity)]
        steps.append((kind, target, operands, rng.choice(extras)))
    return steps


def near_copy(rng, template, operations):
    """Changes one constant, one wire or one operation."""
    steps, index = list(template), rng.randrange(len(template))
    kind, target, operands, _ = steps[index]
    alike = [each for each in operations if each[2] == len(operands)]
    if rng.random() < 0.7:
        alike = [each for each in alike if each[1] == target]
    if rng.random() < 0.4:
        operands = [rng.randrange(index + 2) for _ in operands]
    kind, target, _, extras = rng.choice(alike)
    steps[index] = kind, target, operands, rng.choice(extras)
    return steps


def make_program(rng, operations):
    """Copies are interleaved, and may read values from the middle of one another."""
    graph = fx.Graph()
    values = [graph.placeholder(name, type_expr=torch.Tensor) for name in "xyz"]
    templates = [make_template(rng, operations) for _ in range(2)]
    waiting = [rng.choice(templates) for _ in range(rng.randint(3, 8))]
    waiting = [near_copy(rng, steps, operations) if rng.random() < 0.3 else steps for steps in waiting]
    started, results = [], []
    while waiting or started:
        if waiting and (not started or rng.random() < 0.15):
            started.append((list(waiting.pop()), [None, None]))
        steps, local = entry = rng.choice(started)
        kind, target, operands, extra = steps.pop(0)
        for operand in operands:
            local[operand] = local[operand] or rng.choice(values)
        local.append(graph.create_node(kind, target, (*(local[operand] for operand in operands), *extra)))
        values.append(local[-1])
        if not steps:
            started = [other for other in started if other is not entry]
            results.append(local[-1])
    graph.output((*results, *rng.sample(values, 2)))
    return fx.GraphModule({}, graph)


def observe(run, grad, overlap=False):
    torch.manual_seed(0)
    inputs = [torch.randn(SIZE, requires_grad=grad) for _ in range(3)]
    if overlap:
        inputs[1] = inputs[0].view(SIZE)
    results = run(*inputs)
    differentiable = [result.sum() for result in results if result.requires_grad]
    if differentiable:
        sum(differentiable).backward()
    storages = [tensor.untyped_storage().data_ptr() for tensor in (*inputs, *results)]
    return {
        "values": (*inputs, *results),
        "signs": [result.signbit() for result in results],
        "gradients": [tensor.grad for tensor in inputs],
        "aliasing": [storages.index(storage) for storage in storages],
        "next random number": torch.rand(()),
    }


def check_bodies_are_pure(gm):
    """Calls each body on the way, and holds it to what `invoke_subgraph` demands."""

    class Checker(fx.Interpreter):
        def call_function(self, target, args, kwargs):
            if target is not torch.ops.higher_order.invoke_subgraph:
                return super().call_function(target, args, kwargs)
            body, _, *operands = args
            versions = [operand._version for operand in operands]
            results = body(*operands)
            assert [operand._version for operand in operands] == versions
            assert len(set(map(id, operands))) == len(operands)
            fresh = {result.untyped_storage().data_ptr() for result in results}
            assert len(fresh) == len(results)
            assert fresh.isdisjoint(operand.untyped_storage().data_ptr() for operand in operands)
            return results

    gm.graph.lint()
    Checker(gm).run(*torch.randn(3, *SIZE).clone().unbind())


def has_calls(gm):
    return bool(gm.graph.find_nodes(op="call_function", target=torch.ops.higher_order.invoke_subgraph))


def check_traced(seed, backend):
    rng = random.Random(seed)
    grad = seed % 2 == 0
    # AOTAutograd drops a random operation whose result is unused, which changes the later ones.
    effects = WRITING if backend == "aot_eager" else WRITING + RANDOM
    program = make_program(rng, PURE + ALIASING if grad else PURE + ALIASING + effects)
    optimized = torchtrace.optimize(backend, nopython=True, passes=[passes.deduplicate])(program.forward)
    torch.testing.assert_close(observe(optimized, grad), observe(program, grad), msg=lambda m: f"{seed}: {m}")
    gm = torchtrace.stubs(optimized)[0].graph
    if len(gm.graph.find_nodes(op="placeholder")) == 3:
        check_bodies_are_pure(gm)
    return has_calls(gm)


@pytest.mark.parametrize("backend", ["eager", "native"])
def test_traced_programs(backend):
    assert sum(check_traced(seed, backend) for seed in range(150)) > 100


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "count"), [("eager", 2000), ("aot_eager", 40)])
def test_many_traced_programs(backend, count):
    assert sum(check_traced(seed, backend) for seed in range(1000, 1000 + count)) > count * 2 // 3


def test_programs_without_metadata_on_overlapping_inputs():
    shared = 0
    for seed in range(200):
        program = make_program(random.Random(seed), PURE + ALIASING + WRITING + RANDOM)
        expected = observe(program, grad=False, overlap=True)
        passes.deduplicate(program)
        torch.testing.assert_close(observe(program, grad=False, overlap=True), expected, rtol=0, atol=0)
        check_bodies_are_pure(program)
        shared += has_calls(program)
    assert shared > 100

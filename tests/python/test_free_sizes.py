"""`dynamic_shapes` for `export`, `dispatch_trace` and `export_program`, and what only the last has."""

import copy
import inspect
import pickle
import subprocess
import sys
from pathlib import Path

import models
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim
from torch.testing import assert_close
from torch.utils import _pytree as pytree

import torchtrace
from torchtrace import TorchTraceError


def by_export(f, args, shapes):
    return pickle.loads(pickle.dumps(torchtrace.export(f, *args, dynamic_shapes=shapes).graph_module))


def by_dispatch_trace(f, args, shapes):
    gm = torchtrace.dispatch_trace(f, args, dynamic_shapes=shapes)
    return lambda *given: pytree.tree_unflatten(gm(*pytree.tree_leaves(given)), gm.out_spec)


def by_program(f, args, shapes):
    return torchtrace.export_program(f, args, dynamic_shapes=shapes).module()


WAYS = pytest.mark.parametrize("way", [by_export, by_dispatch_trace, by_program])
ROWS, LENGTH = Dim("rows", max=64), Dim("length", max=64)


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4).eval()
        self.register_buffer("places", torch.arange(64.0), persistent=False)

    def forward(self, x, parts, scale=2):
        rows, length, _ = x.shape
        y = self.layer(x) * scale + self.places[:length, None] + torch.tensor([1.0, 2, 3, 4])
        y[:, 0] += parts["bias"]
        flat = self.norm(y.reshape(rows * length, 4))
        return {"flat": flat, "half": F.softmax(y[:, : length // 2] / length, -1), "rows": rows, "tag": None}


def for_mixer(rows, length):
    return torch.randn(rows, length, 4), {"bias": torch.randn(rows, 4)}, 2


@WAYS
def test_one_graph_serves_other_sizes(way):
    model, auto = Mixer(), Dim.DYNAMIC
    run = way(model, for_mixer(3, 6), {"x": {0: ROWS, 1: auto}, "parts": {"bias": (ROWS, None)}})
    for sizes in [(3, 6), (1, 9), (7, 4), (64, 64)]:
        given = for_mixer(*sizes)
        got, expected = run(*given), model(*given)
        assert got.pop("tag") == expected.pop("tag")
        assert_close(got, expected)
    for sizes in [(65, 6), (3, 65)]:
        with pytest.raises((TorchTraceError, RuntimeError, AssertionError), match="64"):
            run(*for_mixer(*sizes))


def branches(x):
    if x.size(0) > 10:
        return x.sin()
    return x.cos()


def loops(x):
    for _ in range(len(x)):
        x = x + 1
    return x


def halves(x):
    if x.size(0) % 2:
        return x
    return x * 2


@WAYS
@pytest.mark.parametrize("f", [branches, loops, halves])
def test_what_the_dim_does_not_promise_names_the_size_and_the_line(f, way):
    message = rf"x.size\(0\) can't be free: .*test_free_sizes.py:{f.__code__.co_firstlineno + 1} needs"
    with pytest.raises(TorchTraceError, match=message):
        way(f, (torch.ones(4),), ({0: ROWS},))


@WAYS
@pytest.mark.parametrize(
    ("f", "dim", "good", "bad"),
    [
        (branches, Dim("n", max=10), 7, 11),
        (branches, Dim.DYNAMIC, 7, 11),
        (loops, Dim.AUTO, 4, 5),
        (halves, 2 * Dim("half"), 10, 5),
        (halves, Dim.DYNAMIC, 10, 5),
    ],
)
def test_a_call_is_held_to_what_was_assumed(f, dim, good, bad, way):
    run = way(f, (torch.ones(4),), ([dim],))
    assert_close(run(torch.ones(good)), f(torch.ones(good)))
    with pytest.raises((TorchTraceError, RuntimeError, AssertionError)):
        run(torch.ones(bad))


def scaled(x):
    return x * len(x) ** -0.5, len(x) + 1


@WAYS
def test_numbers_that_come_from_a_size(way):
    assert_close(way(scaled, (torch.ones(4),), ({0: ROWS},))(torch.ones(9)), scaled(torch.ones(9)))


def one_is_special(x):
    return x * 2 if len(x) == 1 else x * 3


@pytest.mark.parametrize("way", [by_export, by_dispatch_trace])
def test_size_one_is_refused_if_the_program_tells_it_apart(way):
    run = way(one_is_special, (torch.ones(4),), ({0: ROWS},))
    with pytest.raises(TorchTraceError, match=r"x.size\(0\) >= 2"):
        run(torch.ones(1))
    with pytest.raises(TorchTraceError, match="strides"):
        run(torch.ones(8)[::2])


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"y": {0: ROWS}}, "names 'y', but the arguments are x"),
        (({0: ROWS}, None), "an entry for each of x"),
        (({3: ROWS},), "dimension 3 of x"),
        (({0: "rows"},), "a torch.export.Dim"),
        (({1: ROWS},), "must be at least 2"),
        (({0: Dim("n", min=9)},), "is 4 in the example"),
    ],
)
def test_mistakes_are_named(shapes, message):
    with pytest.raises(TorchTraceError, match=message):
        torchtrace.export_program(halves, (torch.ones(4, 1),), dynamic_shapes=shapes)


def writes(x, y):
    x.mul_(2)
    with torch.no_grad():
        z = y.exp()
    return x[1:] + z[1:] * y[1:]


@WAYS
def test_writes_and_stopped_gradients(way):
    run = way(writes, (torch.ones(4), torch.ones(4, requires_grad=True)), ({0: ROWS}, {0: ROWS}))
    ours = torch.randn(6), torch.randn(6, requires_grad=True)
    own = copy.deepcopy(ours)
    for f, (x, y) in ((run, ours), (writes, own)):
        f(x, y).sum().backward()
    assert_close([ours[0], ours[1].grad], [own[0], own[1].grad])


def test_decompositions():
    from torch._decomp import get_decompositions

    model, x = nn.Sequential(nn.Linear(4, 4), nn.SiLU()), torch.randn(3, 4)
    gm = torchtrace.dispatch_trace(model, (x,), decompositions=get_decompositions([torch.ops.aten.silu]))
    calls = [node for node in gm.graph.nodes if node.op == "call_function"]
    assert "silu" not in gm.code and "addmm" in gm.code
    assert all(node.meta["stack_trace"] and "val" in node.meta for node in calls)
    assert_close(gm(x), (model(x),))


def test_the_signature_is_the_functions():
    def f(x, /, y, scale=2.0, *rest, mask=None, **options):
        return x + y * scale

    gm = torchtrace.export(f, torch.ones(1), torch.ones(1)).graph_module
    assert inspect.signature(gm.forward) == inspect.signature(f)
    assert gm(torch.ones(1), y=torch.ones(1)).item() == 3


class Memory:
    def __init__(self, kept):
        self.kept = kept.clone()


class Unknown(Memory):
    pass


pytree.register_pytree_node(Memory, lambda memory: ([memory.kept], None), lambda parts, _: Memory(*parts))


def remember(x, memory):
    memory.kept = torch.cat([memory.kept, x])
    return memory.kept.sum(), memory


@pytest.mark.parametrize("way", [by_export, by_dispatch_trace])
def test_a_registered_object_is_an_input_and_an_output(way):
    run = way(remember, (torch.ones(2), Memory(torch.ones(3))), (None, [{0: ROWS}]))
    total, memory = run(torch.ones(2), Memory(torch.full((5,), 2.0)))
    assert (total.item(), len(memory.kept)) == (12, 7)


def test_an_object_that_cannot_be_an_input_is_named_with_its_line():
    def read(x, memory):
        return x + memory.kept

    with pytest.raises(
        TorchTraceError, match=rf"memory is a Unknown, .*py:{read.__code__.co_firstlineno + 1} "
    ):
        torchtrace.export_program(read, (torch.ones(2), Unknown(torch.ones(2))))


def test_a_program_has_the_modules_state_and_outlives_saving(tmp_path):
    model = Mixer()
    program = torchtrace.export_program(
        model, for_mixer(3, 6), dynamic_shapes=({0: ROWS}, {"bias": {0: ROWS}}, None)
    )
    assert program.state_dict.keys() == model.state_dict().keys()
    torch.export.save(program, tmp_path / "mixer.pt2")
    given = for_mixer(5, 6)
    for each in (torch.export.load(tmp_path / "mixer.pt2"), program.run_decompositions()):
        assert_close(each.module()(*given)["half"], model(*given)["half"])


@pytest.mark.transformers
@pytest.mark.parametrize("name", list(models.MODELS))
def test_models_at_another_batch_size(name):
    model, _, kwargs = models.MODELS[name]()
    kwargs = {key: torch.cat([value] * 2) for key, value in kwargs.items()}
    fixed = {"use_cache": False} if getattr(model.config, "use_cache", False) else {}
    shapes = {key: {0: Dim.DYNAMIC} for key in kwargs}
    program = torchtrace.export_program(model, (), kwargs | fixed, dynamic_shapes=shapes)
    other = {key: torch.cat([value, value[:1]]) for key, value in kwargs.items()} | fixed
    assert_close(pytree.tree_leaves(program.module()(**other)), pytree.tree_leaves(model(**other)))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sentence-transformers/all-MiniLM-L6-v2", "microsoft/resnet-50"])
def test_pretrained_models_through_onnx_runtime(name, tmp_path):
    import onnxruntime
    from transformers import AutoModel

    model, is_text = AutoModel.from_pretrained(name).eval(), "MiniLM" in name

    def inputs(rows, length):
        if not is_text:
            return {"pixel_values": torch.randn(rows, 3, 16 * length, 16 * length)}
        mask = torch.arange(length) < torch.randint(2, length + 1, (rows, 1))
        return {"input_ids": torch.randint(999, 9999, (rows, length)), "attention_mask": mask.long()}

    free = {0: ROWS, 1: LENGTH} if is_text else {0: ROWS, 2: Dim.DYNAMIC, 3: Dim.DYNAMIC}
    example = inputs(2, 14)
    program = torchtrace.export_program(model, (), example, dynamic_shapes=dict.fromkeys(example, free))
    torch.onnx.export(program, f=tmp_path / "model.onnx", verbose=False)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    for sizes in [(1, 8), (3, 10), (5, 16)]:
        given = inputs(*sizes)
        got = session.run(None, {key: value.numpy() for key, value in given.items()})
        assert_close(
            list(map(torch.from_numpy, got)), pytree.tree_leaves(model(**given)), rtol=1e-3, atol=1e-3
        )


@pytest.mark.slow
def test_the_example_with_a_cache():
    example = Path(__file__).parents[2] / "examples" / "onnx_export.py"
    done = subprocess.run([sys.executable, example], capture_output=True, text=True, check=True)
    assert done.stdout.count("match eager's") == 3

"""`report` and `explain`, as text and JSON; stubs in profiles and tracebacks."""

import contextvars
import functools
import gc
import json
import pickle
import re
import traceback
import weakref
from pathlib import Path

import models
import pytest
import torch
from torch import nn

import torchtrace

UP, DOWN = torch.ones(4), -torch.ones(4)
ROOT = Path(__file__).parents[2]


def scale(x, gain):
    y = x.cos()
    if gain.mean() < 0:
        gain = -gain
    return y * gain


def decorated(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


class Scaler(nn.Module):
    def __init__(self, layers=0):
        super().__init__()
        self.mode = "sin"
        self.layers = nn.Sequential(*(nn.Linear(4, 4) for _ in range(layers)))

    @decorated
    def forward(self, x):
        return getattr(self.layers(x), self.mode)()


def data_of(fn=None):
    return json.loads(torchtrace.report(fn).to_json())


def line_of(function, offset):
    return function.__code__.co_firstlineno + offset


def test_the_text_is_a_tree_with_the_last_path_and_what_never_ran():
    text = str(torchtrace.explain(scale)(UP, UP))
    text = re.sub(r"[\d.]+ [mu]?s\b", "T", re.sub(r"_at_\d+", "_at", text))
    text = re.sub(r"\S*test_report.py:(\d+)", lambda line: f"+{int(line[1]) - line_of(scale, 0)}", text)
    assert text.splitlines() == [
        "2 graphs, 1 breaking line, 0 recompiles; compiled in T. A * marks the path of the last call.",
        "",
        "* scale, +0: 1 call",
        "* └ __compiled_fn_1, +1: 3 ops, 1 call, T each, compiled in T",
        "    ├ __resume_at_2, +3 (branch on a tensor: true): never run",
        "*   └ __resume_at_3, +4 (branch on a tensor: false): 1 call",
        "*     └ __compiled_fn_4, +4: 1 op, 1 call, T each, compiled in T",
        "",
        "Breaks",
        "  +2 in scale: if gain.mean() < 0:",
        "    branch on a tensor. Choose with torch.where or torch.cond, or branch on a Python value.",
        "",
        "Kernels",
        "  __compiled_fn_1",
        "    2 fused: (cos), (mean, lt)",
        "  __compiled_fn_4",
        "    1 fused: (mul)",
        "",
        "Capture took T. The graphs ran for T, in 2 calls.",
    ]


def test_the_path_follows_the_last_call_and_a_report_stays_as_it_was():
    fn = torchtrace.optimize()(scale)
    fn(UP, UP), fn(UP, DOWN)
    earlier = torchtrace.report(fn)
    stored = earlier.to_json()
    fn(UP, UP)

    def numbers(names):
        return [int(name.rpartition("_")[2]) for name in names]

    assert numbers(json.loads(stored)["last_call"]) == [1, 2, 5]
    data = data_of(scale)
    assert numbers(data["last_call"]) == [1, 3, 4]
    assert numbers(stub["name"] for stub in data["stubs"] if stub["in_last_call"]) == [1, 3, 4]
    assert [stub["calls"] for stub in data["stubs"]] == [stub.calls for stub in torchtrace.stubs(fn)]
    assert [stub["children"] for stub in data["stubs"]] == [
        [child.name for child in stub.children] for stub in torchtrace.stubs(fn)
    ]
    assert data["breaks"][0]["hits"] == 3
    assert earlier.to_json() == stored == pickle.loads(pickle.dumps(earlier)).to_json()


@pytest.mark.transformers
def test_the_breaking_lines_of_dynamic_rope_fit_on_a_screen():
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 10000.0}
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    model, _, kwargs = models.text_model("llama", models.CAUSAL, rope_parameters=rope, **sizes)
    report = torchtrace.explain(model)(**kwargs, position_ids=torch.arange(16)[None])
    assert len(str(report).splitlines()) < 40
    breaks = json.loads(report.to_json())["breaks"]
    assert [row["source"][:12] for row in breaks] == ["if seq_len >", "if seq_len <"]
    for row in breaks:
        assert f"modeling_rope_utils.py:{row['lineno']} in dynamic_frequency_update: if seq_len" in str(
            report
        )


@pytest.mark.parametrize("in_block", [False, True])
def test_a_recompile_names_the_function_and_every_cause(in_block):
    @decorated
    def other(x):
        return x + 1

    model = Scaler()
    fn = model if in_block else torchtrace.optimize()(model)
    with torchtrace.optimize():
        fn(UP)
        other(UP)
        model.mode = "cos"
        fn(UP.double())
    (recompile,) = data_of()["recompiles"]
    assert recompile["function"] == "Scaler.forward"
    assert torchtrace.stub(recompile["stub"]).function == "forward"
    assert len(recompile["differences"]) == 2
    text = str(torchtrace.report(model))
    assert re.search(r"float32\[4\].* -> float64\[4\]", text) and ".mode: 'sin' -> 'cos'" in text
    assert "wrapper" not in text and "other" not in text


def test_many_like_changes_do_not_bury_another():
    model = Scaler(layers=20)
    run = torchtrace.explain(model)
    run(UP)
    model.double().mode = "cos"
    report = run(UP.double())
    assert len(json.loads(report.to_json())["recompiles"][0]["differences"]) == 42
    assert "'sin' -> 'cos'" in str(report) and "and 38 more" in str(report)
    assert len(str(report).partition("Kernels")[0].splitlines()) < 15


def test_verify_catches_a_backend_that_is_off_by_one_percent():
    def sloppy(gm, example_inputs):
        is_first = gm.meta["stub"] == "__compiled_fn_1"
        return gm.forward if is_first else lambda *inputs: [out * 1.01 for out in gm(*inputs)]

    with pytest.raises(
        torchtrace.BackendError, match=r"output 0 .* of __compiled_fn_4 differs between sloppy"
    ):
        torchtrace.optimize(sloppy, verify=True)(scale)(UP, UP)


def test_a_line_is_one_row_however_it_breaks_and_a_loop_costs_no_memory():
    def loop(x, count):
        while count:
            x = x + (1 if x.sum() > 0 else x.numpy().size // 8) - 2
            count -= 1
        return x

    run = torchtrace.explain(loop)
    short, long = (json.loads(run(UP, count).to_json()) for count in (20, 2000))
    (row,) = long["breaks"]
    assert row["lineno"] == line_of(loop, 2) and row["hits"] > 2000 and len(row["causes"]) == 2
    assert long["last_call"] and len(long["last_call"]) == len(set(long["last_call"]))
    assert len(long["stubs"]) < len(short["stubs"]) + 8
    assert "as above" in str(torchtrace.report(loop))


def test_a_long_chain_of_breaks_stays_narrow():
    scope = {"torchtrace": torchtrace}
    exec("def chain(x):\n" + "    x = x + 1; torchtrace.graph_break()\n" * 600 + "    return x", scope)
    lines = str(torchtrace.explain(scope["chain"])(UP)).splitlines()
    assert sum("└ __compiled_fn_" in line for line in lines) == 600
    assert max(map(len, lines)) < 150
    assert data_of()["breaks"][0]["source"] is None


def test_what_runs_in_cpython_says_why(monkeypatch):
    monkeypatch.setattr(torchtrace.config, "recompile_limit", 1)

    def named(x, name):
        return getattr(x, name)()

    def raises(x):
        raise KeyError

    def generates(x):
        yield x

    fn = torchtrace.optimize()(named)
    with pytest.warns(UserWarning, match="recompile_limit"):
        for name in ("sin", "cos", "exp"):
            fn(UP, name)
    with pytest.raises(KeyError):
        torchtrace.optimize()(raises)(UP)
    text = str(torchtrace.report(fn))
    assert "3 calls, 2 in CPython (a limit was reached: recompile_limit (1)" in text
    assert "Raise the limit" in text and "* └" not in text
    assert "1 call, 1 in CPython (it raises)" in str(torchtrace.report(raises))
    assert "1 call, 1 in CPython (Python that can't" in str(torchtrace.explain(generates)(UP))
    assert "1 call, no tensor work" in str(torchtrace.explain(lambda: 1)())


def test_a_function_called_at_a_break_is_part_of_the_call():
    def inner(x):
        return x.sin()

    def outer(x, is_wanted):
        return contextvars.copy_context().run(inner, x) + 1 if is_wanted else x - 1

    run = torchtrace.explain(outer)
    with_inner, without = (json.loads(run(UP, is_wanted).to_json()) for is_wanted in (True, False))
    assert [stub["name"] for stub in without["stubs"]] == [stub.name for stub in torchtrace.stubs(outer)]
    assert [frame["in_last_call"] for frame in with_inner["frames"]] == [True, True]
    assert [frame["in_last_call"] for frame in without["frames"]] == [True, False]
    assert [torchtrace.stub(name).function for name in with_inner["last_call"]][-3:] == [
        "inner",
        "outer",
        "outer",
    ]


def test_constructors_of_modules_stay_out_of_a_block_s_report():
    class Odd(nn.Module):
        def __init__(self, a, /, b, *rest, c, d=4, **others):
            super().__init__()
            self.given = lambda: (a, b, rest, c, d, others)
            self.inner = nn.Linear(4, 4)

        def forward(self, x):
            return self.inner(x)

    with torchtrace.optimize():
        model = Odd(1, 2, 7, 8, c=3, a=5)
        model(UP)
        text = str(torchtrace.report())
    assert model.given() == (1, 2, (7, 8), 3, 4, {"a": 5})
    assert [frame["function"].rpartition(">.")[2] for frame in data_of()["frames"]] == ["Odd.forward"]
    assert text == str(torchtrace.report(model))


def test_explain_keeps_the_options_of_what_is_optimized_and_bad_input_is_named():
    seen = []
    fn = torchtrace.optimize(lambda gm, _: seen.append(gm) or gm.forward)(scale)
    assert "2 graphs" in str(torchtrace.explain(fn)(UP, gain=UP)) and len(seen) == 2
    assert str(torchtrace.report(Scaler())).startswith("Nothing has been captured")
    for taker in (torchtrace.report, torchtrace.explain):
        with pytest.raises(TypeError, match=f"{taker.__name__} takes something callable, not str"):
            taker("scale")
    torchtrace.reset()
    assert data_of()["frames"] == []


@pytest.mark.parametrize("backend", ["native", "eager", "aot_eager"])
def test_neither_the_records_nor_a_report_keep_anything_alive(backend):
    model, x = Scaler(layers=1), torch.ones(4)
    fn = torchtrace.optimize(backend)(model)
    fn(x)
    model.mode = "cos"
    fn(x)
    report = torchtrace.report(fn)
    watched = [weakref.ref(each) for each in (model, model.layers[0].weight, x)]
    del model, x, fn
    gc.collect()
    assert [each() for each in watched] == [None] * 3
    assert "1 recompile" in str(report) and "__compiled_fn_2" in report.to_html()


def test_the_program_s_text_stays_text():
    def fn(x):
        return x + 1

    fn.__code__ = fn.__code__.replace(co_qualname="a\nb\x1b[2J", co_filename="\udcff</script>.py")
    report = torchtrace.explain(fn)(UP)
    assert "* a\\nb\\x1b[2J, " in str(report)
    assert json.loads(report.to_json())["frames"][0]["filename"] == "\udcff</script>.py"
    assert report.to_html().isascii() and report.to_html().count("</script>") == 2


def fields_of(value, path=""):
    if isinstance(value, dict):
        return {field for key, item in value.items() for field in fields_of(item, f"{path}.{key}")}
    if isinstance(value, list):
        return {(path, list), *(field for item in value for field in fields_of(item, path))}
    return {(path, type(value))}


def test_json_keeps_the_fields_of_stored_reports_and_documents_all():
    run = torchtrace.explain(scale)
    run(UP, UP)
    now = json.loads(run(UP.double(), UP).to_json())
    stored = json.loads((Path(__file__).with_name("stored") / "report_version_1.json").read_text())
    assert now["version"] == stored["version"] == 1
    assert fields_of(stored) <= fields_of(now)
    manual = (ROOT / "docs" / "reports.md").read_text()
    assert [path for path, _ in fields_of(now) if f"`{path.rpartition('.')[2]}`" not in manual] == []


@pytest.mark.parametrize("backend", ["native", "eager"])
def test_stubs_are_ranges_in_a_profile(backend, tmp_path):
    fn = torchtrace.optimize(backend)(scale)
    fn(UP, UP)
    with torch.profiler.profile(record_shapes=True) as profile:
        fn(UP, UP)
    first, _, resume, second = (stub.name for stub in torchtrace.stubs(fn))
    parents = {event.name: event.cpu_parent and event.cpu_parent.name for event in profile.events()}
    assert (parents[first], parents[resume], parents[second]) == (None, None, resume)
    assert parents["fused(mean, lt)" if backend == "native" else "aten::mean"] == first
    profile.export_chrome_trace(str(tmp_path / "trace.json"))
    assert second in (tmp_path / "trace.json").read_text()


def pick(table, index):
    return table[index]


def update_and_pick(table, good, bad):
    table.add_(1)
    first = pick(table, good)
    return first + pick(table, bad)


def opaque(gm, example_inputs):
    """A backend that can't say where a graph stopped."""
    return torch.fx.Interpreter(gm).run


@pytest.mark.parametrize("backend", ["native", "eager", "aot_eager", opaque])
def test_a_traceback_through_a_graph_ends_at_the_user_s_line(backend):
    size = 4
    fn = torchtrace.optimize(backend)(update_and_pick)
    table, index = torch.zeros(size), torch.tensor([0])
    fn(table, index, index.clone())
    with pytest.raises(IndexError) as caught:
        fn(table, index, index + size)
    frames = [frame for frame in traceback.extract_tb(caught.tb) if frame.filename == __file__]
    assert [(frame.name, frame.lineno) for frame in frames[-2:]] == [
        ("update_and_pick", line_of(update_and_pick, 3)),
        ("pick", line_of(pick, 1)),
    ]
    assert "return table[index]" in "".join(traceback.format_exception(caught.value))
    assert table[0] == 2


def test_a_traceback_from_a_backend_s_callable_names_the_stub():
    fn = torchtrace.optimize(lambda gm, _: lambda *inputs: 1 / 0)(scale)
    with pytest.raises(ZeroDivisionError) as caught:
        fn(UP, UP)
    frames = [(frame.name, frame.lineno) for frame in traceback.extract_tb(caught.tb)]
    assert frames[-3:-1] == [("scale", line_of(scale, 1)), ("__compiled_fn_1", line_of(scale, 1))]


def test_what_was_optimized_and_never_ran_is_named():
    model, inner = nn.Linear(2, 2), torchtrace.optimize()(lambda x: x + 1)
    torchtrace.optimize()(model)
    model(torch.ones(2))
    text = str(torchtrace.report(model))
    assert "Optimized, but never run\n  Linear" in text and "model.forward = " in text
    assert "optimize() first" not in text

    outer = torchtrace.optimize()(lambda x: inner(x) * 2)
    outer(torch.ones(2))
    assert [row["function"] for row in json.loads(torchtrace.report().to_json())["never_run"]] == ["Linear"]
    assert "never run" not in str(torchtrace.report(outer))


def test_graphs_are_timed_only_when_asked(monkeypatch):
    optimized, x = torchtrace.optimize()(lambda x: (x * 2).sin()), torch.ones(9, requires_grad=True)
    optimized(x)
    (stub,) = torchtrace.stubs()
    assert stub.seconds is None and "Capture took" not in str(torchtrace.report())
    monkeypatch.setattr(torchtrace.config, "time_graphs", True)
    result = optimized(x)
    forward = stub.seconds
    result.sum().backward()
    assert 0 < forward < stub.seconds
    assert re.search(r"Capture took .*s\. The graphs ran for .*s, in 1 call\.$", str(torchtrace.report()))


def test_the_report_says_what_was_fused_and_why_not():
    norm = nn.BatchNorm1d(4)

    def forward(x):
        return norm((x + 1).relu())[x > 0].sort()

    (stub,) = json.loads(torchtrace.explain(forward)(torch.randn(3, 4)).to_json())["stubs"]
    work = {row["name"]: (row["kind"], row["reason"]) for row in stub["work"]}
    assert work["fused(add, relu)"] == ("fused", None)
    assert work["batch_norm"] == ("autograd", "autograd has to record it")
    assert work["getitem"] == ("data", "its result depends on data")
    assert "1 not fused, since its result depends on data: getitem" in str(torchtrace.report(forward))


def test_a_break_has_its_whole_statement_and_a_report_takes_paths(tmp_path):
    def forward(x):
        parts = [
            x.sin(),
            torchtrace.graph_break(),
        ]
        return parts[0]

    report = torchtrace.explain(forward)(torch.ones(2))
    assert report.to_html(tmp_path / "r.html").strip() == (tmp_path / "r.html").read_text().strip()
    report.to_json(str(tmp_path / "r.json"))
    (row,) = json.loads((tmp_path / "r.json").read_text())["breaks"]
    assert row["statement"] == "parts = [\n    x.sin(),\n    torchtrace.graph_break(),\n]"

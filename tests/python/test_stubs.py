"""Every stub can be traced to its graph, and back, from the moment that it is made."""

import json
import os
import re
import subprocess
import sys

import pytest
import torch

import torchtrace

UP, DOWN = torch.ones(4), -torch.ones(4)

SCRIPT = """
import os, sys, torch, torchtrace
os.environ.update(dict(item.split("=") for item in sys.argv[1:]))

@torchtrace.optimize("eager")
def scale(x, gain):
    y = x.cos()
    if gain.mean() < 0:
        gain = -gain
    return y * gain

scale(torch.ones(4), torch.ones(4))
print("torch._dynamo" in sys.modules)
"""


def scale(x, gain):
    y = x.cos()
    if gain.mean() < 0:
        gain = -gain
    return y * gain


def run_script(tmp_path, *settings):
    (tmp_path / "demo.py").write_text(SCRIPT)
    env = {k: v for k, v in os.environ.items() if not k.endswith("_LOGS")}
    command = [sys.executable, "demo.py", *settings]
    return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, check=True)


def test_stubs_and_graphs_map_both_ways():
    seen = []

    def backend(gm, example_inputs):
        assert torchtrace.stub(gm).name == gm.meta["stub"]
        seen.append(gm)
        return gm.forward

    fn = torchtrace.optimize(backend)(scale)
    torch.testing.assert_close(fn(UP, UP), scale(UP, UP))

    entry = torchtrace.stub("__compiled_fn_1")
    assert entry.graph is seen[0]
    assert [n.target for n in entry.graph.graph.nodes if n.op == "placeholder"] == ["L_x_", "L_gain_"]
    assert all(re.fullmatch(r"__resume_at_\d+_[23]", child.name) for child in entry.children)
    untaken, taken = sorted(entry.children, key=lambda child: child.lineno)
    first_line = scale.__code__.co_firstlineno
    assert (untaken.lineno, taken.lineno) == (first_line + 3, first_line + 4)
    assert (untaken.graphs, taken.graphs) == ([], [seen[1]])
    assert torchtrace.stub(seen[1]).parent.name == taken.name

    torch.testing.assert_close(fn(UP, DOWN), scale(UP, DOWN))
    assert torchtrace.stub(untaken.name).graphs == [seen[2]]
    assert torchtrace.stub("__compiled_fn_1").calls == 2
    assert len(torchtrace.stubs(fn)) == 5
    assert all(torchtrace.stub(globals()[s.name]).name == s.name for s in torchtrace.stubs(fn))


def test_callback_sees_each_stub_once_in_order():
    names = []
    handle = torchtrace.on_stub(lambda stub: names.append(stub.name))
    try:
        torchtrace.optimize("eager")(scale)(UP, UP)
    finally:
        handle.remove()
    assert [name.rsplit("_", 1)[1] for name in names] == ["1", "2", "3", "4"]
    assert names == [stub.name for stub in torchtrace.stubs()]


def test_reset_removes_stubs():
    torchtrace.optimize("eager")(scale)(UP, UP)
    torchtrace.reset()
    assert not [name for name in globals() if name.startswith(("__compiled_fn", "__resume_at"))]
    with pytest.raises(KeyError):
        torchtrace.stub("__compiled_fn_1")


def test_silent_by_default_and_dynamo_is_not_loaded(tmp_path):
    done = run_script(tmp_path)
    assert done.stdout.strip() == "False"
    assert "__compiled_fn" not in done.stderr


@pytest.mark.parametrize("topics", ["stubs", " Stubs , +graph_breaks,"])
def test_log_names_both_ends(tmp_path, topics):
    lines = run_script(tmp_path, f"TORCHTRACE_LOGS={topics}").stderr.splitlines()
    assert any("__compiled_fn_1" in line and "demo.py" in line for line in lines)
    assert any("__compiled_fn_4" in line and "__resume_at_" in line for line in lines)


def test_torch_logs_spelling_is_honoured(tmp_path):
    log = run_script(tmp_path, "TORCH_LOGS=+graph_sizes,graph_breaks").stderr
    assert "demo.py:8" in log
    assert "(4,)" in log or "[4]" in log


def test_json_log_file(tmp_path):
    run_script(
        tmp_path, "TORCHTRACE_LOGS=stubs", "TORCHTRACE_LOG_FORMAT=json", "TORCHTRACE_LOG_FILE=log.jsonl"
    )
    events = [json.loads(line) for line in (tmp_path / "log.jsonl").read_text().splitlines()]
    assert len(events) == 4
    assert all("version" in event for event in events)


def test_optimizing_under_capture_leaves_the_stubs_to_the_users_functions():
    def inner(x):
        return x.sin()

    def outer(x):
        return torchtrace.optimize("eager")(inner)(x + 1) * 2

    torchtrace.optimize("eager")(outer)(torch.ones(2))
    assert {stub.filename for stub in torchtrace.stubs()} == {__file__}

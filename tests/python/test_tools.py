"""torchtrace beside debuggers, coverage, profilers, pytest's assertion rewriting and IPython."""

import cProfile
import io
import pdb
import pstats
import subprocess
import sys

import pytest
import torch

import torchtrace

X = torch.ones(2)


def scale(x):
    doubled = x * 2
    if doubled.sum() > 0:
        doubled += 1
    else:
        doubled -= 1
    return doubled


FIRST_LINE = scale.__code__.co_firstlineno


def debugger(*commands):
    output = io.StringIO()
    return pdb.Pdb(stdin=io.StringIO("\n".join(commands)), stdout=output, nosigint=True, readrc=False), output


@pytest.fixture(autouse=True)
def trace_function_kept():
    before = sys.gettrace()
    yield
    sys.settrace(before)


@pytest.mark.parametrize("in_block", [False, True])
def test_pdb_stops_at_a_breakpoint_in_a_compiled_function(in_block):
    def block(x):
        with torchtrace.optimize():
            return scale(x)

    run = block if in_block else torchtrace.optimize()(scale)
    run(X)
    session, output = debugger(f"break {__file__}:{FIRST_LINE + 3}", "continue", "p doubled", "continue")
    result = session.runcall(lambda: run(X))
    session.clear_all_breaks()
    torch.testing.assert_close(result, scale(X))
    assert "tensor([2., 2.])" in output.getvalue()
    run(X)
    assert torchtrace.stubs()[0].calls == 2


def test_breakpoint_in_an_optimized_function_sees_its_variables(monkeypatch):
    @torchtrace.optimize()
    def stops(x):
        doubled = x * 2
        breakpoint()
        tripled = x * 3
        return doubled + tripled

    session, output = debugger(
        "p doubled", f"until {stops.__wrapped__.__code__.co_firstlineno + 5}", "p tripled", "continue"
    )
    monkeypatch.setattr(sys, "breakpointhook", lambda: session.set_trace(sys._getframe(1)))
    torch.testing.assert_close(stops(X), X * 5)
    assert "tensor([2., 2.])" in output.getvalue()
    assert "tensor([3., 3.])" in output.getvalue()


def test_pdb_post_mortem_sees_the_frame_that_raised():
    @torchtrace.optimize()
    def fails(x):
        doubled = x * 2
        if doubled.sum() > 0:
            raise ValueError(doubled)

    with pytest.raises(ValueError) as raised:
        fails(X)
    session, output = debugger("p doubled", "continue")
    session.reset()
    session.interaction(None, raised.tb)
    assert "tensor([2., 2.])" in output.getvalue()
    assert "raise ValueError(doubled)" in output.getvalue()


def covered_lines(run, **options):
    coverage = pytest.importorskip("coverage")
    measurement = coverage.Coverage(data_file=None, config_file=False, include=[__file__], **options)
    measurement.start()
    try:
        result = run(X)
    finally:
        measurement.stop()
    torch.testing.assert_close(result, scale(X))
    return {line - FIRST_LINE for line in measurement.get_data().lines(__file__)} & set(range(1, 7))


@pytest.mark.parametrize("branch", [False, True])
def test_coverage_counts_no_line_that_did_not_run(branch):
    assert {2} <= covered_lines(torchtrace.optimize()(scale), branch=branch) <= {1, 2, 3, 6}
    assert [stub.calls for stub in torchtrace.stubs() if stub.graph] == [1, 1]


def test_coverage_counts_every_line_when_timid():
    assert covered_lines(torchtrace.optimize()(scale), timid=True) == {1, 2, 3, 6}


@pytest.mark.parametrize("in_block", [False, True])
def test_cprofile_lists_the_function(in_block):
    optimized = torchtrace.optimize()(scale)
    with cProfile.Profile() as profile:
        if in_block:
            with torchtrace.optimize():
                results = [scale(X), scale(X)]
        else:
            results = [optimized(X), optimized(X)]
    torch.testing.assert_close(results, [scale(X)] * 2)
    assert (__file__, FIRST_LINE, "scale") in pstats.Stats(profile).stats
    assert [stub.calls for stub in torchtrace.stubs() if stub.graph] == [2, 2]


def checked(x, size):
    doubled = x * 2
    assert doubled.shape[0] == size
    assert doubled.sum() > 0, "no signal"
    return doubled + 1


@pytest.mark.parametrize(("x", "size"), [(X, 3), (-X, 2)])
def test_rewritten_assertions_explain_themselves(x, size):
    assert "@py_assert1" in checked.__code__.co_varnames
    optimized = torchtrace.optimize()(checked)
    torch.testing.assert_close(optimized(X, 2), checked(X, 2))
    explanations = []
    for run in (checked, optimized):
        with pytest.raises(AssertionError) as raised:
            run(x, size)
        explanations.append([line for line in str(raised.value).splitlines() if " at 0x" not in line])
    assert explanations[0] == explanations[1]
    assert "assert " in str(raised.value)


NOTEBOOK = r"""
from IPython.core.interactiveshell import InteractiveShell
shell = InteractiveShell.instance(colors="nocolor")
def cell(source):
    return shell.run_cell(source)

cell("import torch, torchtrace\nx = torch.ones(2)")
for gain in (2, 3):
    cell(f"@torchtrace.optimize()\ndef f(x):\n    return x * {gain} if x.sum() > 0 else x[9]")
    assert cell("f(x).tolist()").result == [gain] * 2
assert "x * 3" in cell("next(iter(torchtrace.stubs(f)[0].graph.graph.nodes)).next.meta['stack_trace']").result
cell("def g(x):\n    return x + 1")
cell("with torchtrace.optimize():\n    %timeit -n 3 -r 1 -q g(x)").raise_error()
assert cell("sum(stub.calls for stub in torchtrace.stubs() if stub.function != 'f')").result >= 1
assert isinstance(cell("f(-x)").error_in_exec, IndexError)
cell("%reset -f\nimport gc, torchtrace\ngc.collect()").raise_error()
print("finished")
"""


def test_ipython(tmp_path, monkeypatch):
    pytest.importorskip("IPython")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    done = subprocess.run([sys.executable, "-c", NOTEBOOK], capture_output=True, text=True)
    assert done.stdout.endswith("finished\n"), done.stdout + done.stderr
    assert "else x[9]" in done.stdout  # the traceback shows the cell's line

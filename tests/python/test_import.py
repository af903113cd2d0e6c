"""`import torchtrace` loads what capture needs, and the rest comes on first use."""

import importlib
import pkgutil
import subprocess
import sys
import textwrap

import pytest

import torchtrace
from torchtrace._tracing import standins


def test_a_simple_capture_loads_no_optional_module():
    script = """
        import sys, torch, torchtrace

        def loaded(names):
            return [name for name in names.split() if f"torchtrace.{name}" in sys.modules]

        def branch(x):
            return x.sin() if x.sum() > 0 else x.cos()

        torchtrace.optimize()(branch)(torch.ones(2))
        assert not loaded("_capture.build _fx.builder")
        torchtrace.optimize(lambda gm, _: gm.forward)(branch)(torch.ones(2))
        assert not loaded("_export _inspect passes _capture.taps _capture.record _capture.verify _report")
        assert not loaded("_tracing.standins.iterators")

        @torchtrace.optimize(nopython=True)
        def total(x):
            return sum([x, x])

        assert total(torch.ones(2)).tolist() == [2, 2]
        assert loaded("_tracing.standins.iterators")
        assert not loaded("_tracing.standins.transforms")

        @torchtrace.optimize(passes=[lambda gm: torchtrace.tap(gm.graph.output_node().prev)])
        def tapped(x):
            return x + 1

        @torchtrace.optimize()
        def first_use_in_traced_code(x):
            with torchtrace.record() as log:
                x = x * 2
            return x, log

        assert first_use_in_traced_code(torch.ones(1))[0].tolist() == [2]
        with torchtrace.record() as log:
            tapped(torch.ones(1))
        assert [entry.value.tolist() for entry in log] == [[2]]
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(script)], check=True)


def test_every_public_name_is_listed_and_found():
    assert set(torchtrace.__all__) <= set(dir(torchtrace))
    assert all(getattr(torchtrace, name).__doc__ for name in torchtrace.__all__)
    with pytest.raises(AttributeError, match="'torchtrace' has no attribute 'exprot'"):
        torchtrace.exprot  # noqa: B018


def test_every_stand_in_is_listed_under_its_file():
    for file in pkgutil.iter_modules(standins.__path__):
        importlib.import_module(f"{standins.__name__}.{file.name}")
    for original, stand_in in standins.intrinsics.STAND_INS.items():
        home = "objects" if stand_in.__module__ == "typing" else stand_in.__module__.rpartition(".")[2]
        assert standins.FILES.get(original) == home, original

"""The check of includes that `make lint` runs."""

import runpy
from pathlib import Path

problems_in = runpy.run_path(str(Path(__file__).parents[2] / "tools" / "check_layers.py"))["problems_in"]


def test_only_includes_from_above_pass(tmp_path):
    files = {
        "docs/architecture.md": "| `low/` | A job |\n| `high/` | Another |\n",
        "csrc/low/deep/a.h": '#include <sys/stat.h>\n#include "high/b.h"\n#include "../../high/b.h"\n',
        "csrc/high/b.h": '#include "low/deep/a.h"\n#include "high/c.h"\n',
        "csrc/new/c.cpp": "",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    places = [problem.split(": ")[0] for problem in problems_in(tmp_path)]
    assert places == ["csrc/low/deep/a.h:2", "csrc/low/deep/a.h:3", "csrc/new/c.cpp"]


def test_a_type_may_be_defined_twice_only_in_different_namespaces(tmp_path):
    (tmp_path / "docs").mkdir()
    (tmp_path / "docs/architecture.md").write_text("| `low/` | A job |\n")
    (tmp_path / "csrc/low").mkdir(parents=True)
    for name, scope in {"a": " one", "b": " one", "c": " two", "d": "", "e": ""}.items():
        text = f"namespace{scope} {{\nstruct Plan {{}};\n}}  // namespace\n"
        (tmp_path / f"csrc/low/{name}.h").write_text(text)
    assert list(problems_in(tmp_path)) == ["csrc/low/b.h: one::Plan is defined in csrc/low/a.h too"]

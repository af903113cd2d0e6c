"""The check of includes and imports that `make lint` runs."""

import runpy
from pathlib import Path

problems_in = runpy.run_path(str(Path(__file__).parents[2] / "tools" / "check_layers.py"))["problems_in"]


def problems(root, rows, files):
    for name, text in {
        "docs/architecture.md": "".join(f"| {row} | A job |\n" for row in rows),
        **files,
    }.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return list(problems_in(root))


def places(found):
    return [problem.split(": ")[0] for problem in found]


def test_only_includes_from_above_or_from_the_same_row_pass(tmp_path):
    files = {
        "csrc/low/deep/a.h": '#include <sys/stat.h>\n#include "low/b.h"\n#include "../b.h"\n',
        "csrc/low/b.h": '#include "low/deep/a.h"\n#include "peer/c.h"\n',
        "csrc/low/new/c.cpp": "",
    }
    found = problems(tmp_path, ["`low/deep/`", "`low/`, `peer/`"], files)
    assert places(found) == ["csrc/low/deep/a.h:2", "csrc/low/deep/a.h:3", "csrc/low/new/c.cpp"]


def test_a_type_may_be_defined_twice_only_in_different_namespaces(tmp_path):
    scopes = {"a": " one", "b": " one", "c": " two", "d": "", "e": ""}
    files = {
        f"csrc/low/{name}.h": f"namespace{scope} {{\nstruct Plan {{}};\n}}  // namespace\n"
        for name, scope in scopes.items()
    }
    assert problems(tmp_path, ["`low/`"], files) == ["csrc/low/b.h: one::Plan is defined in csrc/low/a.h too"]


def test_only_the_table_names_the_packages_modules(tmp_path):
    text = 'auto rules = imported("torchtrace._tracing.rules");\n'
    found = problems(tmp_path, ["`python/`"], {"csrc/python/package.h": text, "csrc/python/other.h": text})
    assert places(found) == ["csrc/python/other.h:1"]


def test_an_import_inside_a_function_counts(tmp_path):
    files = {
        "torchtrace/__init__.py": "",
        "torchtrace/low/__init__.py": "",
        "torchtrace/low/a.py": "from torchtrace import _C\ndef f():\n    from torchtrace.high import b\n",
        "torchtrace/high/__init__.py": "",
        "torchtrace/high/b.py": "from torchtrace.low.a import f\n",
    }
    layer, cycle = problems(tmp_path, ["`torchtrace/low/`", "`torchtrace/high/`", "`torchtrace/`"], files)
    assert layer.startswith("torchtrace/low/a.py:3: ")
    assert "torchtrace.low.a -> torchtrace.high.b" in cycle

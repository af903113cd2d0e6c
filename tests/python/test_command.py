"""`python -m torchtrace`."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = """\
import os, sys, torch
import sibling

def scale(x):
    if x.sum() > 0:  # é
        return x.cos()
    return x

scale(torch.ones(2))
print(__name__, sys.argv, sys.modules["__main__"].scale is scale)
os.chdir("..")
"""


def run(folder, *arguments, **environment):
    command = [sys.executable, "-m", "torchtrace", *arguments]
    env = {**os.environ, "PYTHONIOENCODING": "utf-8", **environment}
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, encoding="utf-8", check=False)


def write_script(folder, content):
    (folder / "code").mkdir()
    (folder / "code" / "sibling.py").touch()
    (folder / "code" / "my script.py").write_bytes(content)
    return "code/my script.py"


@pytest.mark.parametrize(
    ("ending", "status", "complaint"),
    [
        ("", 0, ""),
        ("sys.stdout.close(); sys.exit(3)", 3, ""),
        ("sys.exit('no data')", 1, "no data"),
        ("scale(None)", 1, "AttributeError"),
        ("raise KeyboardInterrupt", -signal.SIGINT, "\nKeyboardInterrupt"),
    ],
)
def test_the_script_keeps_its_arguments_and_status_and_is_reported_on(tmp_path, ending, status, complaint):
    script = write_script(tmp_path, (SCRIPT + ending).encode())
    own = ["--html", "its own", "--", "-h"]
    done = run(tmp_path, "--backend", "eager", "--html", "r.html", "--json=r.json", script, *own)
    assert done.returncode == status, done.stderr
    assert done.stdout.startswith(f"__main__ {[script, *own]} True\n2 graphs, 1 breaking line")
    assert done.stderr.count(complaint) == 1 if complaint else done.stderr == ""
    assert "command.py" not in done.stderr
    assert json.loads((tmp_path / "r.json").read_text())["breaks"][0]["lineno"] == 5
    assert "__compiled_fn_1" in (tmp_path / "r.html").read_text()


@pytest.mark.parametrize(
    "content",
    [
        ("#\n" + SCRIPT).replace("\n", "\r\n").encode("utf-8-sig"),
        ("# coding: latin-1\n" + SCRIPT).encode("latin-1"),
    ],
    ids=["bom-crlf", "latin-1"],
)
def test_scripts_are_read_as_python_reads_them(tmp_path, content):
    done = run(tmp_path, "--json", "r.json", write_script(tmp_path, content), PYTHONIOENCODING="ascii")
    assert done.returncode == 0 and "my script.py:6 in scale: if x.sum() > 0:" in done.stdout
    assert json.loads((tmp_path / "r.json").read_text())["breaks"][0]["source"] == "if x.sum() > 0:  # é"


def test_a_syntax_error_is_python_s_own(tmp_path):
    done = run(tmp_path, write_script(tmp_path, b"def ("))
    assert done.returncode == 1 and done.stderr.startswith("  File") and "SyntaxError" in done.stderr
    assert done.stdout.startswith("Nothing has been captured")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name the script"),
        (["absent.py"], "can't read the script absent.py: No such file"),
        (["--backend", "nativ", "s.py"], "unknown backend 'nativ'; the known ones are"),
        (["--html", "s.py", "s.py"], "can't write --html s.py: it is the script"),
        (["--json", "absent/r.json", "s.py"], "its folder does not exist"),
        (["--json", ".", "s.py"], "it is a folder"),
    ],
)
def test_mistakes_are_named_before_the_script_runs(tmp_path, monkeypatch, capsys, arguments, message):
    from torchtrace._report.command import main

    (tmp_path / "s.py").write_text("print('ran')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["torchtrace", *arguments])
    with pytest.raises(SystemExit, match="2"):
        main()
    output = capsys.readouterr()
    assert message in output.err and output.out == ""


def test_help_has_every_option_and_an_example(tmp_path):
    text = run(tmp_path, "--help").stdout
    assert all(part in text for part in ("--backend NAME", "--html FILE", "--json FILE", "example:"))


def test_the_readme_s_log_is_what_its_example_writes(tmp_path):
    readme = (Path(__file__).parents[2] / "README.md").read_text(encoding="utf-8")
    code, log = re.search(r"```python\n(.*?)```\s+```\n(.*?)```", readme, re.DOTALL).groups()
    (tmp_path / "demo.py").write_text(code)
    done = run(tmp_path, "--html", "report.html", "demo.py")
    offsets = re.compile(r"(?<=__resume_at_)\d+")  # they differ between Pythons
    assert offsets.sub("", done.stderr) == offsets.sub("", log)
    assert "demo.py:10 in scale: if gain.mean() < 0:" in done.stdout

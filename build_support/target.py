"""Finds the torch that the extension will run with, from inside an isolated build too.

As a script, for CMake, it prints that torch's folder, version and commit, or exits with the problem.
It must run on unsupported Pythons, to tell their users so.
"""

from __future__ import annotations

import os
import re
import runpy
import subprocess
import sys
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
OLDEST_TORCH = (2, 10)
FIRST_UNTESTED_TORCH = (2, 15)
TESTED_TORCH = "torch>={}.{},<{}.{}".format(*OLDEST_TORCH, *FIRST_UNTESTED_TORCH)

PROBE = """
import importlib.util, sys
spec = importlib.util.find_spec("torch")
print(spec.origin if spec and spec.origin and sys.implementation.cache_tag == sys.argv[1] else "")
"""


@dataclass(frozen=True)
class Torch:
    folder: Path
    version: str
    commit: str

    @classmethod
    def read(cls, init_file: str) -> Torch:
        """Reads the version without importing torch, whose dependencies an isolated build can't see."""
        folder = Path(init_file).parent
        names = runpy.run_path(str(folder / "version.py"))
        return cls(folder, names["__version__"], names["git_version"])

    @property
    def release(self) -> tuple[int, ...]:
        return tuple(int(part) for part in self.version.split(".")[:2])


def check_platform() -> None:
    compatibility = runpy.run_path(str(ROOT / "torchtrace" / "_base" / "compatibility.py"))
    problem = compatibility["python_problem"]()
    if problem:
        sys.exit(problem)


def find_torch() -> Torch | None:
    """The torch to build against, or None if the build has to bring one."""
    init_file = _locate_torch()
    if init_file is None:
        return None
    torch = Torch.read(init_file)
    if torch.release < OLDEST_TORCH:
        sys.exit(
            f"torch {torch.version} is too old for torchtrace, which never replaces your torch. "
            f"Upgrade it first: pip install '{TESTED_TORCH}'"
        )
    return torch


def runtime_requirement(torch: Torch | None) -> str:
    """A requirement that `torch` satisfies, so that an installer leaves it alone.

    It is the range that the build itself asks for where possible: an installer that has to bring a
    torch then picks the same release twice.
    """
    if torch is None:
        return TESTED_TORCH
    is_final = re.fullmatch(r"[\d.]+(\+.*)?", torch.version)
    return TESTED_TORCH if is_final and torch.release < FIRST_UNTESTED_TORCH else "torch"


def _locate_torch() -> str | None:
    chosen = os.environ.get("TORCHTRACE_PYTHON")
    if chosen:
        return _torch_of(chosen) or sys.exit(
            f"TORCHTRACE_PYTHON is {chosen}, which has no torch or is another version of Python. "
            "Set it to the Python of the environment that you install into."
        )
    spec = find_spec("torch")
    visible = spec.origin if spec else None
    # pip builds with the target's own interpreter and hides its packages through PYTHONPATH.
    if "pip-build-env-" in os.environ.get("PYTHONPATH", ""):
        return _torch_of(sys.executable) or visible
    # uv and `python -m build` build in a new environment, which knows nothing of the target.
    return visible or _torch_of(_likely_target())


def _likely_target() -> str:
    """The Python of the activated virtual or conda environment, else of .venv: uv's own order."""
    for folder in map(Path, os.get_exec_path()):
        prefix = folder.parent
        is_environment = (prefix / "pyvenv.cfg").exists() or (prefix / "conda-meta").exists()
        if is_environment and prefix.resolve() != Path(sys.prefix).resolve():
            return str(folder / "python")
    return str(ROOT / ".venv" / "bin" / "python")


def _torch_of(python: str) -> str | None:
    """Where that Python, if it has this one's version, imports torch from when nothing isolates it."""
    env = {key: value for key, value in os.environ.items() if key not in ("PYTHONPATH", "PYTHONNOUSERSITE")}
    command = [python, "-c", PROBE, sys.implementation.cache_tag]
    try:
        printed = subprocess.run(command, env=env, capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return None
    return printed.splitlines()[-1] or None


def main() -> None:
    check_platform()
    torch = find_torch()
    if torch is None:
        sys.exit(
            f"torch is not installed for {sys.executable}. Install it first: pip install '{TESTED_TORCH}'"
        )
    print(torch.folder, torch.version, torch.commit, sep=";")


if __name__ == "__main__":
    main()

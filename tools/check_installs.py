"""Installs torchtrace in each supported way, each into a new environment, and runs the first example.

The example runs from another folder, after the sources and the build tree have been deleted.
"""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TORCH = "torch==2.13.0"
CONDA_PACKAGES = ["python=3.13", "pytorch=2.14.1=cpu_*", "pip"]

TORCH_IDENTITY = "import os, torch; print(torch.__version__, os.stat(torch.__file__).st_ctime_ns)"
# Dynamo has to find the backend before anything has imported us.
CHECK_SWITCH = """
import torch
assert torch.compile(lambda x: x.cos() + 1, backend="torchtrace")(torch.zeros(1)).item() == 2
import importlib.metadata, torchtrace
model = torchtrace.compile(torch.nn.Linear(4, 4))
model(torch.ones(4))
assert torchtrace.stubs(model)[0].calls == 1
assert torchtrace.__version__ == importlib.metadata.version("torchtrace")
"""
CHECK_FILES = """
import pathlib, torchtrace
from torchtrace import _C
package = pathlib.Path(torchtrace.__file__).parent
assert (package / "py.typed").exists() and (package / "_C.pyi").exists(), "the type information is missing"
assert b"libspdlog" not in pathlib.Path(_C.__file__).read_bytes(), "the extension needs a shared spdlog"
"""


class Trial:
    """A copy of the sources and a new environment, which is not activated."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.source = folder / "source"
        self.prefix = folder / "environment"
        self.python = self.prefix / "bin" / "python"
        self.editable = False
        self.own_torch: str | None = None
        hidden = ("PYTHONPATH", "VIRTUAL_ENV", "CONDA_PREFIX")
        self.env = {key: value for key, value in os.environ.items() if key not in hidden}
        self.env["PATH"] = os.pathsep.join(
            p for p in os.get_exec_path() if Path(p).parent != Path(sys.prefix)
        )
        self.source.mkdir()
        for name in self.run("git", "-C", ROOT, "ls-files", "-co", "--exclude-standard").splitlines():
            (self.source / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, self.source / name)

    def run(self, *command: str | Path, cwd: Path | None = None) -> str:
        return subprocess.run(
            command, cwd=cwd or self.folder, env=self.env, capture_output=True, text=True, check=True
        ).stdout

    def pip(self, *arguments: str | Path) -> None:
        self.run(self.python, "-m", "pip", *arguments, cwd=self.source)

    def make_venv(self, *packages: str) -> None:
        self.run(sys.executable, "-m", "venv", self.prefix)
        self.pip("install", "--no-compile", *packages)
        if TORCH in packages:
            self.remember_torch()

    def remember_torch(self) -> None:
        self.own_torch = self.run(self.python, "-c", TORCH_IDENTITY)

    def activate(self) -> None:
        self.env["VIRTUAL_ENV"] = str(self.prefix)
        self.env["PATH"] = f"{self.python.parent}{os.pathsep}{self.env['PATH']}"

    def check(self) -> None:
        shutil.copy(self.source / "examples" / "stubs.py", self.folder)
        shutil.rmtree(self.source / "build" if self.editable else self.source, ignore_errors=True)
        self.run(self.python, "-c", CHECK_FILES)
        self.run(self.python, "-c", CHECK_SWITCH)
        self.run(self.python, "stubs.py")
        if self.own_torch not in (None, self.run(self.python, "-c", TORCH_IDENTITY)):
            sys.exit("The installation replaced the environment's torch.")


def plain(trial: Trial) -> None:
    trial.make_venv(TORCH)
    trial.pip("install", ".")


def no_spdlog(trial: Trial) -> None:
    trial.make_venv(TORCH, "--upgrade", "pip")
    trial.env["CMAKE_ARGS"] = (
        "'-DCMAKE_IGNORE_PREFIX_PATH=/;/usr;/usr/local' -DTORCHTRACE_SPDLOG_URL=file:///"
    )
    trial.pip("install", ".")


def editable(trial: Trial) -> None:
    trial.make_venv(TORCH)
    trial.editable = True
    trial.pip("install", "-e", ".")


def git(trial: Trial) -> None:
    trial.make_venv(TORCH)
    author = ("-c", "user.name=test", "-c", "user.email=test@example.com")
    for command in (("init",), ("add", "."), (*author, "commit", "-m", "Copy the sources")):
        trial.run("git", *command, cwd=trial.source)
    trial.pip("install", f"git+{trial.source.as_uri()}")


def sdist(trial: Trial) -> None:
    trial.make_venv(TORCH, "build")
    trial.run(trial.python, "-m", "build", "--sdist", trial.source)
    trial.pip("install", "--no-cache-dir", *trial.source.glob("dist/*.tar.gz"))


def wheel(trial: Trial) -> None:
    trial.make_venv(TORCH, "build")
    trial.activate()
    trial.run(trial.python, "-m", "build", "--wheel", trial.source)
    trial.pip("install", *trial.source.glob("dist/*.whl"))


def uv(trial: Trial) -> None:
    trial.make_venv(TORCH, "uv")
    trial.activate()
    trial.run("uv", "pip", "install", "--no-cache", ".", cwd=trial.source)


def uv_named(trial: Trial) -> None:
    trial.make_venv(TORCH, "uv")
    trial.env["TORCHTRACE_PYTHON"] = str(trial.python)
    install = ("pip", "install", "--no-cache", "--python", trial.python, ".")
    trial.run(trial.python.with_name("uv"), *install, cwd=trial.source)


def conda(trial: Trial) -> None:
    channel = ("--override-channels", "--channel", "conda-forge")
    program = os.environ.get("CONDA", "micromamba")
    trial.run(program, "create", "--yes", "--prefix", trial.prefix, *channel, *CONDA_PACKAGES)
    trial.remember_torch()
    trial.pip("install", ".")


def no_torch(trial: Trial) -> None:
    trial.make_venv("pip")
    trial.pip("install", ".")


WAYS: dict[str, Callable[[Trial], None]] = {
    way.__name__: way
    for way in (plain, no_spdlog, editable, git, sdist, wheel, uv, uv_named, conda, no_torch)
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ways", nargs="*", help=f"of {', '.join(WAYS)}; no_torch downloads gigabytes")
    ways = parser.parse_args().ways or list(WAYS)
    if unknown := [way for way in ways if way not in WAYS]:
        parser.error(f"unknown way: {', '.join(unknown)}")

    failed = 0
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary) / "trial"  # the same path each time, for ccache
        for way in ways:
            folder.mkdir()
            started = time.monotonic()
            try:
                trial = Trial(folder)
                WAYS[way](trial)
                trial.check()
                print(f"{way}: ok in {time.monotonic() - started:.0f} s", flush=True)
            except subprocess.CalledProcessError as error:
                failed += 1
                print(f"{way}: {error}\n{error.stdout[-3000:]}{error.stderr[-3000:]}", flush=True)
            shutil.rmtree(folder)
    print(f"{len(ways) - failed} passed, {failed} failed")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())

"""Loads the extension module, after ruling out what would otherwise be a crash or a linker error."""

from __future__ import annotations

import importlib
import os
import sys
from importlib.machinery import EXTENSION_SUFFIXES

from torchtrace._base.compatibility import python_problem

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_LIBRARY = os.path.join(_PACKAGE, "_C" + EXTENSION_SUFFIXES[0])
_STAMP = _LIBRARY + ".torch"  # written by the build: the version and the commit of its torch
_ROOT = os.path.dirname(_PACKAGE)


def _in_source_folder() -> bool:
    return os.path.exists(os.path.join(_ROOT, "csrc"))


def _how_to_build() -> str:
    if _in_source_folder():
        return f"run `pip install -e .` in {_ROOT}"
    return "run `pip install --force-reinstall --no-deps .` in torchtrace's source folder"


def _not_built() -> str:
    python = "Python {}.{}".format(*sys.version_info)
    if _in_source_folder():
        return (
            f"torchtrace was imported from its source folder, {_PACKAGE}, which is not built for {python}. "
            f"If you have installed it, run Python from another folder than {_ROOT}. "
            f"Otherwise, {_how_to_build()}."
        )
    return f"torchtrace in {_PACKAGE} is not built for {python}. To build it, {_how_to_build()}."


def _build_problem() -> str | None:
    if not (os.path.exists(_LIBRARY) and os.path.exists(_STAMP)):
        return _not_built()
    with open(_STAMP, encoding="utf-8") as stamp:
        version, _, commit = stamp.read().strip().partition(" ")

    # Importing torch also loads the libraries that the extension links to.
    torch = importlib.import_module("torch.version")
    # What follows a "+" names the devices, as in 2.13.0+cu130, and the extension serves them all.
    is_same_release = version.partition("+")[0] == torch.__version__.partition("+")[0]
    if is_same_release and commit == torch.git_version:
        return None
    installed = "another build of it" if is_same_release else f"torch {torch.__version__}"
    problem = f"torchtrace was built for torch {version}, but {installed} is installed."
    return f"{problem} To rebuild it, {_how_to_build()}."


def _load() -> None:
    problem = python_problem() or _build_problem()
    if problem:
        raise ImportError(problem, name="torchtrace")
    importlib.import_module("torchtrace._C")


_load()

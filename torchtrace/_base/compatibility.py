"""Which Pythons torchtrace runs on. The build reads this file too, on any Python, by its path."""

from __future__ import annotations

import sys

OLDEST_PYTHON = (3, 11)
NEWEST_PYTHON = (3, 14)


def python_problem() -> str | None:
    """Why this interpreter can't run torchtrace, with the remedy; None if it can."""
    version = tuple(sys.version_info[:2])
    supported = "CPython {}.{} to {}.{}".format(*OLDEST_PYTHON, *NEWEST_PYTHON)
    if sys.implementation.name != "cpython" or not OLDEST_PYTHON <= version <= NEWEST_PYTHON:
        return (
            f"torchtrace needs {supported}, but this is {sys.implementation.name} {version[0]}.{version[1]}. "
            "Make an environment with one of those versions and install it there."
        )
    if "t" in getattr(sys, "abiflags", ""):
        return f"torchtrace does not run on free-threaded Python. Use a regular build of {supported}."
    return None

"""Keeps what Inductor writes to disk under `TORCHTRACE_CACHE_DIR`, when that is set.

The change lasts for the process, since backward graphs are compiled long after the backend has returned.
"""

import os
import sys
from pathlib import Path


def _root() -> Path | None:
    folder = os.environ.get("TORCHTRACE_CACHE_DIR")
    return Path(folder).absolute() if folder else None


def redirect() -> None:
    """Call it before importing Dynamo, which creates the folder."""
    root = _root()
    if root and not Path(os.environ.get("TORCHINDUCTOR_CACHE_DIR", "")).is_relative_to(root):
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(root / "inductor")


def redirect_headers() -> None:
    """Inductor puts precompiled headers in its default folder, whatever the environment says."""
    root, codecache = _root(), sys.modules.get("torch._inductor.codecache")
    if root and codecache:
        headers = root / "precompiled_headers"
        vars(codecache).update(_HEADER_DIR=str(headers), _HEADER_LOCK_DIR=str(headers / "locks"))

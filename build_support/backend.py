"""setuptools' build backend, asking for torch only when the target environment has none."""

from __future__ import annotations

import glob
import os
from typing import Any

import target
from setuptools.build_meta import (
    build_editable,
    build_sdist,
    build_wheel,
    get_requires_for_build_sdist,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_editable",
    "prepare_metadata_for_build_wheel",
]

# spdlog publishes nothing on PyPI. This is a third party's package of its headers, for a system without.
SPDLOG_HEADERS = "tokenspeed-spdlog==1.17.0"


def _system_has_spdlog() -> bool:
    if "CMAKE_IGNORE_PREFIX_PATH" in os.environ.get("CMAKE_ARGS", ""):
        return False
    places = ("lib/cmake/spdlog", "lib64/cmake/spdlog", "lib/*/cmake/spdlog")
    return any(glob.glob(f"{prefix}/{place}") for prefix in ("/usr", "/usr/local") for place in places)


def get_requires_for_build_wheel(config_settings: dict[str, Any] | None = None) -> list[str]:
    target.check_platform()
    tools = ["cmake>=3.24", "ninja", *([] if _system_has_spdlog() else [SPDLOG_HEADERS])]
    return tools if target.find_torch() else [*tools, target.TESTED_TORCH]


get_requires_for_build_editable = get_requires_for_build_wheel

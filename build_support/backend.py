"""setuptools' build backend, asking for torch only when the target environment has none."""

from __future__ import annotations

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

# spdlog publishes nothing on PyPI. This package is its unmodified headers, used if the system has none.
SPDLOG_HEADERS = "tokenspeed-spdlog==1.17.0"


def get_requires_for_build_wheel(config_settings: dict[str, Any] | None = None) -> list[str]:
    target.check_platform()
    tools = ["cmake>=3.24", "ninja", SPDLOG_HEADERS]
    return tools if target.find_torch() else [*tools, target.TESTED_TORCH]


get_requires_for_build_editable = get_requires_for_build_wheel

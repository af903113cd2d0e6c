"""Builds the extension by driving CMakeLists.txt. The package's metadata is in pyproject.toml."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
sys.path.insert(0, str(ROOT / "build_support"))

import target  # noqa: E402


def cmake(*arguments: str) -> None:
    if not (shutil.which("cmake") and shutil.which("ninja")):
        sys.exit("torchtrace is built with CMake and Ninja. Install them: pip install cmake ninja")
    if subprocess.run(["cmake", *arguments], check=False).returncode != 0:
        sys.exit("torchtrace could not be built: see the message above.")


class CMakeBuild(build_ext):
    def run(self) -> None:
        package = Path(self.get_ext_fullpath("torchtrace._C")).resolve().parent
        # --fresh, because a cache from an earlier isolated build names tools that are gone.
        cmake(
            *("--fresh", "-S", str(ROOT), "-B", self.build_temp, "-G", "Ninja"),
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-DTORCHTRACE_OUTPUT_DIR={package}",
            "-DTORCHTRACE_TESTS=OFF",
            "-DTORCHTRACE_TEST_BINDINGS=OFF",
            *shlex.split(os.environ.get("CMAKE_ARGS", "")),
        )
        # Ninja's default, two more jobs than cores, only costs memory on LibTorch's headers.
        jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or str(os.cpu_count() or 1)
        cmake("--build", self.build_temp, "--parallel", jobs)


setup(
    ext_modules=[Extension("torchtrace._C", sources=[])],
    cmdclass={"build_ext": CMakeBuild},
    install_requires=[target.runtime_requirement(target.find_torch())],
)

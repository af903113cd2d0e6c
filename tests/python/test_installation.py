"""The build finds the right torch, and what can go wrong gets a short message with the remedy."""

import hashlib
import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import venv
from pathlib import Path

import pytest
import torch

import torchtrace
from torchtrace import _C
from torchtrace._base.compatibility import python_problem

ROOT = Path(__file__).parents[2]
LIBRARY = Path(_C.__file__)
TESTED_RANGE = "torch>=2.10,<2.15"

needs_cmake = pytest.mark.skipif(not shutil.which("cmake"), reason="cmake is not on PATH")


def run(*command, cwd=None, **variables):
    """The exit status, and the output with CMake's line wrapping undone."""
    hidden = ("PYTHONPATH", "TORCHTRACE_PYTHON")
    env = {key: value for key, value in os.environ.items() if key not in hidden}
    env.update({key: str(value) for key, value in variables.items()})
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, check=False)
    return done.returncode, " ".join((done.stdout + done.stderr).split())


def failure(*command, **options):
    status, output = run(*command, **options)
    assert status == 1, output
    return output


@pytest.fixture
def unbuilt_package(tmp_path):
    ignore = shutil.ignore_patterns("_C.*", "__pycache__")
    return shutil.copytree(Path(torchtrace.__file__).parent, tmp_path / "torchtrace", ignore=ignore)


def import_failure(package, before="pass"):
    return failure(sys.executable, "-c", f"import sys; {before}; import torchtrace", cwd=package.parent)


@pytest.mark.parametrize("version", [(3, 10, 9), (3, 15, 0)])
def test_unsupported_python(monkeypatch, version):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "version_info", version)
        problem = python_problem()
    assert f"needs CPython 3.11 to 3.14, but this is cpython 3.{version[1]}" in problem


def test_free_threaded_python(unbuilt_package):
    assert "does not run on free-threaded Python" in import_failure(unbuilt_package, "sys.abiflags = 't'")


def test_unbuilt_source_folder(unbuilt_package):
    (unbuilt_package.parent / "csrc").mkdir()
    message = import_failure(unbuilt_package)
    assert "run Python from another folder" in message
    assert "pip install -e ." in message


@pytest.mark.parametrize(
    ("built_for", "expected"),
    [
        ("2.9.0 abc", f"built for torch 2.9.0, but torch {torch.__version__} is installed"),
        (f"{torch.__version__} abc", "but another build of it is installed"),
    ],
)
def test_changed_torch_is_noticed_before_loading(unbuilt_package, built_for, expected):
    (unbuilt_package / LIBRARY.name).write_text("not a shared object")
    (unbuilt_package / f"{LIBRARY.name}.torch").write_text(built_for)
    message = import_failure(unbuilt_package)
    assert expected in message
    assert "pip install --force-reinstall --no-deps ." in message


def test_a_build_serves_the_same_torch_for_other_devices(unbuilt_package):
    shutil.copy(LIBRARY, unbuilt_package)
    release = torch.__version__.partition("+")[0]
    (unbuilt_package / f"{LIBRARY.name}.torch").write_text(f"{release}+other {torch.version.git_version}")
    script = f"import torchtrace; assert torchtrace.__file__.startswith({str(unbuilt_package)!r})"
    subprocess.run([sys.executable, "-c", script], cwd=unbuilt_package.parent, check=True)


def test_extension_needs_no_shared_spdlog():
    content = LIBRARY.read_bytes()
    assert b"libspdlog.so" not in content
    assert b"libfmt.so" not in content


def environment(prefix, torch_version=None):
    """The Python of a new virtual environment, with a stand-in for that version of torch."""
    venv.create(prefix, symlinks=True)
    if torch_version:
        package = Path(sysconfig.get_path("purelib", "venv", {"base": prefix})) / "torch"
        package.mkdir()
        (package / "__init__.py").write_text("raise RuntimeError('the build must not import torch')")
        (package / "version.py").write_text(f"__version__ = {torch_version!r}\ngit_version = 'abc'")
    return prefix / "bin" / "python"


def pip_isolation(folder):
    """The variables by which pip hides an environment's packages from a build."""
    site = folder / "pip-build-env-x" / "site"
    site.mkdir(parents=True)
    hide = "import sys; sys.path[:] = [p for p in sys.path if 'site-packages' not in p]"
    (site / "sitecustomize.py").write_text(hide)
    return {"PYTHONPATH": site, "PYTHONNOUSERSITE": 1}


def find_torch(python, **options):
    return run(python, ROOT / "build_support" / "target.py", **options)[1]


def test_pip_builds_against_the_hidden_torch(tmp_path):
    python = environment(tmp_path / "target", "2.12.1")
    assert find_torch(python, **pip_isolation(tmp_path)).endswith("/torch;2.12.1;abc")


def test_pip_ignores_an_unrelated_activated_environment(tmp_path):
    python, other = environment(tmp_path / "target"), environment(tmp_path / "other", "2.12.1")
    assert "torch is not installed" in find_torch(python, PATH=other.parent, **pip_isolation(tmp_path))


def test_other_frontends_build_against_the_activated_or_the_named_environment(tmp_path):
    python = environment(tmp_path / "build")
    activated, named = (
        environment(tmp_path / "activated", "2.11.0"),
        environment(tmp_path / "named", "2.12.1"),
    )
    path = f"{python.parent}{os.pathsep}{activated.parent}"
    assert find_torch(python, PATH=path).endswith(";2.11.0;abc")
    assert find_torch(python, PATH=path, TORCHTRACE_PYTHON=named).endswith(";2.12.1;abc")
    assert "TORCHTRACE_PYTHON is" in find_torch(python, TORCHTRACE_PYTHON=tmp_path / "missing")


def test_old_torch_is_refused_and_not_replaced(tmp_path):
    assert "torch 2.9.1 is too old" in find_torch(environment(tmp_path, "2.9.1"))


@pytest.mark.parametrize(
    ("installed", "requirement"),
    [(None, TESTED_RANGE), ("2.13.0+cpu", TESTED_RANGE), ("2.15.0", "torch"), ("2.10.0a0+git1f", "torch")],
)
def test_requirement_admits_the_installed_torch(tmp_path, installed, requirement):
    script = "import target; print(target.runtime_requirement(target.find_torch()))"
    python = environment(tmp_path / "target", installed)
    assert run(python, "-c", script, cwd=ROOT / "build_support", **pip_isolation(tmp_path)) == (
        0,
        requirement,
    )


def configure_failure(folder, *options, **variables):
    options = (f"-DPython_EXECUTABLE={sys.executable}", "-DTORCHTRACE_TESTS=OFF", *options)
    return failure("cmake", "-S", ROOT, "-B", folder / "build", *options, **variables)


@needs_cmake
def test_no_compiler(tmp_path):
    message = configure_failure(tmp_path, CXX=tmp_path / "missing")
    assert "needs a C++20 compiler, and none was found. Install g++" in message


@needs_cmake
def test_old_compiler(tmp_path):
    compiler = tmp_path / "old-c++"
    compiler.write_text('#!/bin/sh\nexec c++ "$@" -std=c++17\n')
    compiler.chmod(0o755)
    assert "old-c++ is not one. Install g++" in configure_failure(tmp_path, CXX=compiler)


@needs_cmake
def test_no_spdlog(tmp_path):
    url = (tmp_path / "missing.tar.gz").as_uri()
    options = ("-DCMAKE_DISABLE_FIND_PACKAGE_spdlog=ON", f"-DTORCHTRACE_SPDLOG_URL={url}")
    assert "apt install libspdlog-dev" in configure_failure(tmp_path, *options)


@needs_cmake
@pytest.mark.parametrize("intact", [True, False])
def test_fetched_archive_is_checked_and_added(tmp_path, intact):
    (tmp_path / "library").mkdir()
    (tmp_path / "library" / "CMakeLists.txt").write_text("message(STATUS library-added)")
    archive = tmp_path / "library.tar.gz"
    with tarfile.open(archive, "w:gz") as tar:
        tar.add(tmp_path / "library", "library")
    digest = hashlib.sha256(archive.read_bytes() if intact else b"").hexdigest()
    (tmp_path / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.24)
        project(user NONE)
        include("{ROOT}/cmake/fetch.cmake")
        try_fetch(library "{archive.as_uri()}" {digest})
    """)
    status, output = run("cmake", "-S", tmp_path, "-B", tmp_path / "build")
    assert (status, "library-added" in output) == (0, intact), output

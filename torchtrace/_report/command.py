"""The command line."""

import argparse
import builtins
import contextlib
import importlib.util
import os
import sys
import types
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any, cast

from torchtrace import _C
from torchtrace._base.config import config
from torchtrace._capture.drop_in import install
from torchtrace._capture.optimize import Optimizer, optimize
from torchtrace._report import report

_MOST_REPORTED_AFTER_DEATH = 256  # functions and modules, whose graphs are kept for that

_kept_code: list[types.CodeType] = []  # records last no longer than their functions' code

_DESCRIPTION = """\
Run a Python script, unmodified, with the functions and modules that it calls captured as graphs. Then print
what was captured, where and why graphs broke or were compiled again, what to change, and where the time went.
Its calls of torch.compile go to torchtrace too."""
_EPILOG = """\
Options go before SCRIPT; all that follows it is the script's. The exit status is the script's, and the
reports are written even if it raises. Code at the top level of a module is not captured.

example:
  python -m torchtrace --html report.html train.py --epochs 1"""


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m torchtrace",
        usage="%(prog)s [--backend NAME] [--html FILE] [--json FILE] (SCRIPT | -m MODULE) [ARGS ...]",
        description=_DESCRIPTION,
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument(
        "--backend",
        default="native",
        metavar="NAME",
        help="what runs the graphs: native (the default), eager, aot_eager, inductor, or an installed one",
    )
    parser.add_argument("--html", metavar="FILE", help="also write the report as a page that works offline")
    parser.add_argument("--json", metavar="FILE", help="also write the report as JSON")
    parser.add_argument(
        "-m",
        dest="module",
        nargs=argparse.REMAINDER,
        metavar="MODULE",
        help="run a module instead, as python -m does",
    )
    parser.add_argument(
        "command", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGS ...]", help="the script, and its arguments"
    )
    return parser


def _problem_with(output: Path, taken: list[Path]) -> str | None:
    """Found before the script runs, which may take hours."""
    if any(os.path.realpath(output) == os.path.realpath(other) for other in taken):
        return "it is the script or the other report"
    if output.is_dir():
        return "it is a folder"
    if not output.parent.is_dir():
        return "its folder does not exist"
    return None if os.access(output if output.exists() else output.parent, os.W_OK) else "permission denied"


def main() -> int:
    parser = _parser()
    options = parser.parse_args()
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    is_module = options.module is not None
    command = [*options.module, *options.command] if is_module else command
    if not command:
        parser.error(f"name the {'module' if is_module else 'script'} to run")
    try:
        capture = optimize(options.backend)
    except ValueError as error:
        parser.error(str(error))
    with install(options.backend):  # first, since finding a module imports its package
        return _run_and_report(parser, options, command, capture)


def _run_and_report(
    parser: argparse.ArgumentParser, options: argparse.Namespace, command: list[str], capture: Optimizer
) -> int:
    is_module = options.module is not None
    try:
        module = _main_of_module(command) if is_module else _main_of_script(command)
    except ImportError as error:
        parser.error(str(error))
    script = Path(module.__file__ or command[0])
    # Absolute, since the script may change the working folder.
    given = {"html": options.html, "json": options.json}
    outputs: dict[str, Path] = {}
    for kind, name in given.items():
        if name is not None:
            if problem := _problem_with(Path(name).absolute(), [script, *outputs.values()]):
                parser.error(f"can't write --{kind} {name}: {problem}")
            outputs[kind] = Path(name).absolute()
    try:
        source = None if is_module else script.read_bytes()
    except OSError as error:
        parser.error(f"can't read the script {command[0]}: {error.strerror}")

    config.time_graphs = True
    _C.spare_sessions(_MOST_REPORTED_AFTER_DEATH)
    process = os.getpid()
    ending = _run(module, source, capture)
    is_written = os.getpid() != process or _write_reports(outputs)  # a forked child leaves it to its parent
    if isinstance(ending, SystemExit) and ending.code not in (None, 0):
        raise ending
    if isinstance(ending, KeyboardInterrupt):
        sys.excepthook = lambda *_: None  # It has been shown, but Python has to end by the signal.
        raise ending
    return 0 if is_written and (ending is None or isinstance(ending, SystemExit)) else 1


def _main_of_script(command: list[str]) -> types.ModuleType:
    """As `python SCRIPT` makes it."""
    script = Path(command[0]).absolute()
    module = types.ModuleType("__main__")
    vars(module).update(
        __file__=str(script), __cached__=None, __loader__=SourceFileLoader("__main__", str(script))
    )
    sys.argv = command
    if not sys.flags.safe_path:
        sys.path[0] = str(script.resolve().parent)
    return module


def _main_of_module(command: list[str]) -> types.ModuleType:
    """As `python -m MODULE` makes it."""
    name, sys.argv = command[0], ["-m", *command[1:]]
    spec = importlib.util.find_spec(name) if name else None
    if spec is not None and spec.submodule_search_locations is not None:
        spec = importlib.util.find_spec(name := f"{name}.__main__")
    if spec is None:
        raise ImportError(f"no module named {name!r}")
    module = importlib.util.module_from_spec(spec)
    module.__name__, sys.argv[0] = "__main__", spec.origin or name
    return module


def _run(module: types.ModuleType, source: bytes | None, capture: Optimizer) -> BaseException | None:
    """Unlike with runpy, the module outlives the run, and with it what it optimized."""
    vars(module)["__builtins__"] = builtins
    sys.modules["__main__"] = module
    try:
        if source is None:
            code = cast(Any, module.__loader__).get_code(cast(Any, module.__spec__).name)
        else:
            code = compile(source, str(module.__file__), "exec", dont_inherit=True)
        _kept_code.append(code)
        with capture:
            exec(code, vars(module))
    except BaseException as error:
        if not isinstance(error, SystemExit):
            inside = error.__traceback__ and error.__traceback__.tb_next
            sys.excepthook(type(error), error.with_traceback(inside), inside)
        return error
    return None


def _write_reports(outputs: dict[str, Path]) -> bool:
    found = report()
    is_written = True
    for kind, path in outputs.items():
        try:
            (found.to_html if kind == "html" else found.to_json)(path)
        except OSError as error:
            print(f"torchtrace: can't write --{kind} {path}: {error.strerror}", file=sys.__stderr__)
            is_written = False
    _print(str(found))
    return is_written


def _print(text: str) -> None:
    """The script may have replaced or closed `sys.stdout`, and the reader of a pipe may have left."""
    for stream in filter(None, (sys.__stdout__, sys.stdout)):
        with contextlib.suppress(ValueError, OSError):
            stream.flush()
    if sys.__stdout__ is not None:
        with (
            contextlib.suppress(BrokenPipeError),
            open(1, "w", encoding=sys.__stdout__.encoding, errors="replace", closefd=False) as output,
        ):
            print(text, file=output)

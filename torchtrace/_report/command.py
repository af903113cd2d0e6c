"""The command line."""

import argparse
import builtins
import contextlib
import os
import sys
import types
from importlib.machinery import SourceFileLoader
from pathlib import Path

from torchtrace._capture.optimize import Optimizer, optimize
from torchtrace._report import report

_DESCRIPTION = """\
Run a Python script, unmodified, with the functions and modules that it calls captured as graphs. Then print
what was captured, where and why graphs broke or were compiled again, and what to change."""
_EPILOG = """\
Options go before SCRIPT; all that follows it is the script's. The exit status is the script's, and the
reports are written even if it raises. Code at the top level of a module is not captured.

example:
  python -m torchtrace --html report.html train.py --epochs 1"""


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m torchtrace",
        usage="%(prog)s [--backend NAME] [--html FILE] [--json FILE] SCRIPT [ARGS ...]",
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
    if not command:
        parser.error("name the script to run")
    script = Path(command[0]).absolute()
    # Absolute, since the script may change the working folder.
    given = {"html": options.html, "json": options.json}
    outputs: dict[str, Path] = {}
    for kind, name in given.items():
        if name is not None:
            if problem := _problem_with(Path(name).absolute(), [script, *outputs.values()]):
                parser.error(f"can't write --{kind} {name}: {problem}")
            outputs[kind] = Path(name).absolute()
    try:
        source = script.read_bytes()
        capture = optimize(options.backend)
    except OSError as error:
        parser.error(f"can't read the script {command[0]}: {error.strerror}")
    except ValueError as error:
        parser.error(str(error))

    sys.argv = command
    process = os.getpid()
    ending = _run(source, script, capture)
    is_written = os.getpid() != process or _write_reports(outputs)  # a forked child leaves it to its parent
    if isinstance(ending, SystemExit) and ending.code not in (None, 0):
        raise ending
    if isinstance(ending, KeyboardInterrupt):
        sys.excepthook = lambda *_: None  # It has been shown, but Python has to end by the signal.
        raise ending
    return 0 if is_written and (ending is None or isinstance(ending, SystemExit)) else 1


def _run(source: bytes, script: Path, capture: Optimizer) -> BaseException | None:
    """Like `python SCRIPT`. Unlike with runpy, the module outlives the run, and with it what it optimized."""
    module = types.ModuleType("__main__")
    loader = SourceFileLoader("__main__", str(script))
    vars(module).update(__file__=str(script), __cached__=None, __loader__=loader, __builtins__=builtins)
    sys.modules["__main__"] = module
    if not sys.flags.safe_path:
        sys.path[0] = str(script.resolve().parent)
    try:
        code = compile(source, str(script), "exec", dont_inherit=True)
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
            path.write_text(found.to_html() if kind == "html" else found.to_json() + "\n", encoding="utf-8")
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

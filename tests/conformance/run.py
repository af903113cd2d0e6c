"""Runs each case eagerly and optimized, each run in its own process state, and compares them.

python run.py                        every case, on torchtrace with the "eager" backend
python run.py basics 'reported_*'    those files of cases/ only
python run.py --backend native -k closure
python run.py --impl dynamo          the same cases on torch.compile, for comparison
"""

from __future__ import annotations

import argparse
import ast
import contextlib
import importlib
import io
import os
import random
import signal
import sys
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from harness import CASES, Case, difference

CASE_FOLDER = Path(__file__).with_name("cases")
SECONDS_PER_CASE = 120
Graphs = Callable[[], list[tuple[torch.fx.GraphModule, int]]]  # each graph, and the times it ran


def dynamo_optimizer(backend: str, whole: bool) -> tuple[Callable[..., Any], Graphs]:
    calls: dict[torch.fx.GraphModule, int] = {}

    def counting(gm: torch.fx.GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
        calls[gm] = 0
        compiled = torch._dynamo.lookup_backend(backend)(gm, example_inputs)

        def run(*args: Any) -> Any:
            calls[gm] += 1
            return compiled(*args)

        return run

    return lambda fn: torch.compile(fn, backend=counting, fullgraph=whole), lambda: list(calls.items())


def torchtrace_optimizer(backend: str, whole: bool) -> tuple[Callable[..., Any], Graphs]:
    import torchtrace

    torchtrace.reset()
    stubs: list[Any] = []
    torchtrace.on_stub(stubs.append)
    optimize = torchtrace.optimize(backend, nopython=whole)

    def graphs() -> list[tuple[torch.fx.GraphModule, int]]:
        compiled = [stub for stub in stubs if stub.kind == "compiled"]
        for stub in compiled:
            check_source(stub)
        return [(stub.graph, stub.calls) for stub in compiled]

    return optimize, graphs


def check_source(stub: Any) -> None:
    """It is Python, and names each stub that the code calls."""
    names = {node.id for node in ast.walk(ast.parse(stub.source)) if isinstance(node, ast.Name)}
    called = [each for each in (stub.code.co_consts if stub.code else ()) if type(each) is type(stub)]
    assert {each.name for each in (stub, *stub.children, *called) if each.name} <= names, stub.source


def observe(case: Case, opt: Callable[..., Any]) -> dict[str, Any]:
    torch.manual_seed(0)
    random.seed(0)
    with contextlib.redirect_stdout(io.StringIO()) as printed, warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        warnings.filterwarnings("ignore", "torchtrace")
        returned = case.body(opt)
    return {
        "returned": returned,
        "printed": printed.getvalue(),
        "warnings": [f"{each.category.__name__}: {each.message}" for each in warned],
        "grad mode": torch.is_grad_enabled(),
        "next torch.rand": torch.rand(()),
        "next random.random": random.random(),
    }


def fault(case: Case, impl: str, backend: str) -> str | None:
    want = observe(case, lambda fn: fn)
    if impl == "eager":
        return difference(want, observe(case, lambda fn: fn))
    optimizer = dynamo_optimizer if impl == "dynamo" else torchtrace_optimizer
    opt, graphs = optimizer(backend, case.capture == "whole")
    got = observe(case, opt)
    for key in want:
        if found := difference(want[key], got[key], key):
            return found
    ops = sum(calls for gm, calls in graphs() for node in gm.graph.nodes if node.op.startswith("call"))
    if case.capture != "any" and ops < case.min_ops:
        return f"{ops} operations ran in graphs, at least {case.min_ops} should"
    if case.max_graphs is not None and len(graphs()) > case.max_graphs:
        return f"{len(graphs())} graphs compiled, at most {case.max_graphs} allowed"
    return None


def fault_in_child(case: Case, impl: str, backend: str, verbose: bool) -> str | None:
    """What is wrong with the case, if anything; a crash or a hang in it harms no other case."""
    read_end, write_end = os.pipe()
    sys.stdout.flush()
    if (pid := os.fork()) == 0:
        signal.alarm(SECONDS_PER_CASE)
        torch.set_num_threads(1)
        os.environ["TORCHTRACE_STRICT"] = "1"
        try:
            message = fault(case, impl, backend) or ""
        except BaseException as error:
            if verbose:
                traceback.print_exc()
            message = f"raised {type(error).__name__}: {' '.join(str(error).split())[:160]}"
        os.write(write_end, message.encode())
        os._exit(0)
    os.close(write_end)
    with os.fdopen(read_end) as pipe:
        message = pipe.read()
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    if code < 0:
        return f"killed by {signal.Signals(-code).name}"
    return f"exited with {code}" if code else message or None


def load_cases(patterns: list[str], folder: Path = CASE_FOLDER) -> list[Case]:
    """The cases of the files in `folder` whose names, less the suffix, match any pattern."""
    sys.path.insert(0, str(folder))
    for pattern in patterns:
        paths = sorted(folder.glob(f"{pattern}.py"))
        if not paths:
            raise FileNotFoundError(f"no cases named {pattern}")
        for path in paths:
            importlib.import_module(path.stem)
    return CASES


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("files", nargs="*", default=["*"])
    parser.add_argument("--impl", choices=["torchtrace", "dynamo", "eager"], default="torchtrace")
    parser.add_argument("--backend", default="eager")
    parser.add_argument("--cases", type=Path, default=CASE_FOLDER)
    parser.add_argument("-k", default="", help="only cases whose name contains this")
    parser.add_argument("--skip", nargs="*", default=[], help="no cases whose name contains one of these")
    parser.add_argument("-v", "--verbose", action="store_true", help="print tracebacks")
    args = parser.parse_args()

    if args.impl != "eager":
        importlib.import_module("torch._dynamo" if args.impl == "dynamo" else "torchtrace")
    try:
        chosen = [case for case in load_cases(args.files, args.cases) if args.k in case.name]
    except FileNotFoundError as error:
        parser.error(str(error))
    chosen = [case for case in chosen if not any(word in case.name for word in args.skip)]

    failed = 0
    for case in chosen:
        if message := fault_in_child(case, args.impl, args.backend, args.verbose):
            failed += 1
            print(f"FAIL {case.name} [{case.capture}]: {message}")
    print(f"{len(chosen) - failed} passed, {failed} failed")
    return 1 if failed or not chosen else 0


if __name__ == "__main__":
    sys.exit(main())

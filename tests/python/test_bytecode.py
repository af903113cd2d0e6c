"""The decoder, the assembler and the writer of stand-in code."""

import bisect
import dis
import functools
import inspect
import itertools
import sys
import sysconfig
import traceback
import types
import warnings
from pathlib import Path

import pytest
from bytecode_programs import PROGRAMS
from bytecode_stepper import BODY, NULL, Frame, decode, emit

from torchtrace import _C

RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
ASYNC = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
WHOLE_BODY = [emit("PopTop"), ("copy_body", 0, BODY)]

# What a function that isn't async may hold and the tracer can't follow.
UNTRACEABLE = {
    "LOAD_BUILD_CLASS",
    "CHECK_EG_MATCH",  # except*
    "PREP_RERAISE_STAR",
    "CALL_INTRINSIC_1",  # type parameters
    "CALL_INTRINSIC_2",
    "LOAD_FROM_DICT_OR_DEREF",  # annotations in a class
    "LOAD_FROM_DICT_OR_GLOBALS",
    "BUILD_INTERPOLATION",  # template strings
    "BUILD_TEMPLATE",
    "GET_AITER",  # the start of an async generator expression
}

each_program = pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.__name__)


def with_nested(code):
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from with_nested(constant)


@pytest.fixture(scope="module")
def standard_library():
    """Its code objects, but for those of its own tests, which only some installations have."""
    root = Path(sysconfig.get_path("stdlib"))
    codes = []
    with warnings.catch_warnings(action="ignore"):
        for path in sorted(root.rglob("*.py")):
            if not {"site-packages", "dist-packages", "test", "tests"} & set(path.relative_to(root).parts):
                codes += with_nested(compile(path.read_bytes(), str(path), "exec", dont_inherit=True))
    assert len(codes) > 10_000
    return codes


def has_dead_code(code):
    """Whether the compiler left in a handler that nothing leads to, and counted its stack."""
    targets = {entry.target for entry in dis._parse_exception_table(code)}
    return any(i.opname == "PUSH_EXC_INFO" and i.offset not in targets for i in dis.get_instructions(code))


def listing(code):
    """Instructions and exception table, with indices for offsets."""
    real = [i for i in dis.get_instructions(code) if i.opname != "EXTENDED_ARG"]
    index = functools.partial(bisect.bisect_left, [i.offset for i in real])
    return (
        [(i.opname, index(i.argval) if i.opcode in dis.hasjrel else i.arg, i.positions) for i in real],
        [(*map(index, entry[:3]), *entry[3:]) for entry in dis._parse_exception_table(code)],
    )


def test_standard_library_round_trips(standard_library):
    for code in standard_library:
        again = _C._reassemble(code)
        if len(again.co_code) < len(code.co_code):
            # The compiler may give a jump an EXTENDED_ARG that it needs only because it has one.
            assert listing(again) == listing(code), code
        else:
            assert again.co_code == code.co_code, code
            assert again.co_exceptiontable == code.co_exceptiontable, code
            assert list(again.co_positions()) == list(code.co_positions()), code
        if again.co_stacksize != code.co_stacksize:
            assert again.co_stacksize < code.co_stacksize and has_dead_code(code), code


def test_standard_library_decodes_with_consistent_stacks(standard_library):
    for code in standard_library:
        untraceable = {row[2] for row in _C._decode(code) if row[0] == "Untraceable"}
        if code.co_flags & inspect.CO_OPTIMIZED and not code.co_flags & ASYNC:
            assert untraceable <= UNTRACEABLE, code


def test_standard_library_functions_can_be_written(standard_library):
    for code in standard_library:
        if code.co_flags & inspect.CO_OPTIMIZED and not code.co_flags & RESUMABLE:
            _C._write_stand_in(code, {}, WHOLE_BODY)


def ops(function):
    return [instruction.op for instruction in decode(function.__code__)]


def test_a_branch_is_one_instruction():
    found = ops(lambda a, b: 1 if a < b else 2)
    assert found[:4] == ["LoadLocal", "LoadLocal", "Compare", "JumpIfFalse"]
    assert ops(lambda a: not a) == ["LoadLocal", "Unary", "Return"]


def test_a_call_with_keywords_is_one_instruction():
    *before, call, _ = decode((lambda a: a.method(1, key=2)).__code__)
    assert [i.op for i in before if i.op != "Swap"] == [
        "LoadLocal",
        "LoadAttr",
        "PushNull",
        *["LoadConst"] * 2,
    ]
    assert (call.op, call.arg, call.object) == ("Call", 2, ("key",))


def test_delegation_is_one_instruction_under_the_users_handler():
    def generator(items):
        yield 1
        try:
            yield from items
        except KeyError:
            return

    instructions = decode(generator.__code__)
    (plain,) = (i for i in instructions if i.op == "Yield")
    (delegation,) = (i for i in instructions if i.op == "YieldFrom")
    assert plain.handler[0] == -1
    assert instructions[delegation.handler[0]].op == "PushExcInfo"
    assert not {"Untraceable", "StopIterationToError"} & set(ops(generator))


def outcome(run):
    """The result, or the exception and the program's line that raised it, and the logged effects."""
    log = []
    try:
        return repr((run(log), log))
    except Exception as error:
        entries = traceback.extract_tb(error.__traceback__)
        lines = [(entry.name, entry.lineno) for entry in entries if "programs" in entry.filename]
        return repr((error, lines[-1], log))


def run_after_steps(program, count, log):
    frame = Frame(program, log)
    for _ in itertools.islice(itertools.count(), count):
        if frame.result is not NULL:
            break
        frame.step()
    return frame.finish()


@each_program
def test_each_instruction_runs_in_a_frame_of_its_own(program):
    assert outcome(lambda log: run_after_steps(program, None, log)) == outcome(program)


@each_program
def test_the_body_continues_from_anywhere(program):
    expected = outcome(program)
    for count in [*range(40), *range(40, 400, 23)]:
        assert outcome(lambda log, count=count: run_after_steps(program, count, log)) == expected, count


def rewritten(program):
    frame = Frame(program, "log")
    stand_in, values = frame.continuation(), frame.values()
    return lambda log: stand_in([log if value == "log" else value for value in values])


@each_program
def test_the_body_survives_specialization(program):
    expected, run = outcome(program), rewritten(program)
    for _ in range(100):
        assert outcome(run) == expected


def lines_traced(program, run):
    lines = set()

    def trace(frame, event, arg):
        if frame.f_code.co_name != program.__name__:
            return None
        frame.f_trace_opcodes = True
        dict(frame.f_locals)
        if event == "line":
            lines.add(frame.f_lineno)
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        return outcome(run), lines - {program.__code__.co_firstlineno}
    finally:
        sys.settrace(previous)


@each_program
@pytest.mark.filterwarnings("ignore:assigning None to unbound local")
def test_a_trace_function_sees_the_same_lines(program):
    assert lines_traced(program, rewritten(program)) == lines_traced(program, program)


@each_program
@pytest.mark.skipif(sys.version_info < (3, 12), reason="sys.monitoring is new in 3.12")
def test_the_body_survives_monitoring(program):
    monitoring, tool = sys.monitoring, 4
    events = [event for event in vars(monitoring.events).values() if event]
    expected, run = outcome(program), rewritten(program)
    monitoring.use_tool_id(tool, "test")
    try:
        for event in events:
            monitoring.register_callback(tool, event, lambda code, *details: hash(code))
        monitoring.set_events(tool, sum(events))
        found = [outcome(run) for _ in range(3)]
    finally:
        monitoring.set_events(tool, 0)
        monitoring.free_tool_id(tool)
    assert found == [expected] * 3


def write(*steps, original=lambda variable: None):
    return _C._write_stand_in(original.__code__, {}, steps)


def test_constants_keep_their_identity():
    text = "".join(["not", "interned"])
    sys.intern("notinterned")
    constants = [text, (text,), frozenset([text]), 1, 1.0, True, 0.0, -0.0, [], []]
    loads = [emit("LoadConst", 0, constant) for constant in constants]
    stand_in = write(emit("PopTop"), *loads, emit("BuildList", len(loads)), emit("Return"))
    assert list(map(id, stand_in(None))) == list(map(id, constants))
    assert constants[1][0] is text
    assert stand_in.__code__ in {stand_in.__code__}


def test_thousands_of_locals_constants_and_arguments():
    count, first = 3000, 2  # after the original's variable and the writer's own
    steps = [emit("PopTop")]
    for index in range(count):
        steps += [("add_local", f"v{index}"), emit("LoadConst", 0, index), emit("StoreLocal", first + index)]
    steps += [emit("LoadConst", 0, max), ("prepare_call",)]
    steps += [emit("LoadLocal", first + index) for index in range(count)]
    stand_in = write(*steps, emit("Call", count), emit("Return"))
    assert {stand_in(None) for _ in range(100)} == {count - 1}


def test_long_jumps():
    namespace = {}
    body = "".join(f"        if i != {n}: total += {n}\n" for n in range(5000))
    exec(f"def long(total):\n    for i in range(3):\n{body}    return total", namespace)
    long = namespace["long"]
    assert _C._reassemble(long.__code__).co_code == long.__code__.co_code
    assert Frame(long, 0).finish() == long(0)


def test_new_code_can_use_the_bodys_handler():
    def original(variable):
        try:
            return variable.missing
        except ZeroDivisionError:
            return "handled"

    index = ops(original).index("LoadAttr")
    steps = [("use_handler_of", index), emit("LoadConst", 0, 0), emit("Binary", 11), emit("Return")]
    assert write(*steps, original=original)(1) == "handled"


def test_a_handler_covers_exactly_its_instructions():
    def fail():
        raise KeyError

    load = [emit("PopTop"), emit("LoadConst", 0, fail), ("prepare_call",)]
    call = [emit("Call", 0), emit("Return"), ("bind", 0), ("clear_handler",), emit("Return")]
    assert isinstance(write(*load, ("set_handler", 0, 0), *call)(None), KeyError)
    with pytest.raises(KeyError):
        write(("set_handler", 0, 0), *load, ("clear_handler",), *call)(None)


def test_locals_start_unbound():
    free = None

    def original(cell):
        return lambda: (cell, free)

    snapshot = [emit("LoadConst", 0, locals), ("prepare_call",), emit("Call", 0), emit("Return")]
    assert write(emit("PopTop"), *snapshot, original=original)(1) == {}
    assert write(emit("PopTop"), emit("DeleteLocal", 1), *snapshot, original=original)(1) == {}
    for load in (emit("LoadLocal", 0), emit("LoadDeref", 0), emit("LoadDeref", 1)):
        with pytest.raises(NameError):
            write(emit("PopTop"), load, emit("Return"), original=original)(1)


RETURN = emit("Return")


@pytest.mark.parametrize(
    ("steps", "problem"),
    [
        ([], "runs off the end"),
        ([emit("PopTop"), RETURN], "outside the stack"),
        ([emit("Swap", 2), RETURN], "outside the stack"),
        ([emit("Copy", 1), RETURN], "leaves items"),
        ([emit("PushNull"), emit("BuildTuple", 2), RETURN], "may find a null"),
        ([emit("PushNull"), emit("PushNull"), emit("Call", 0)], "may find a null"),
        ([("bind", 0), emit("Copy", 1), ("emit_jump", "Jump", 0)], "another path"),
        ([("emit_jump", "Jump", 0)], "never bound"),
        ([("bind", 0), ("bind", 0)], "bound twice"),
        ([("set_handler", 0, 1), emit("GetIter"), ("bind", 0), RETURN], "handler's depth"),
        ([emit("StoreLocal", 9), emit("LoadConst", 0, 1), RETURN], "no local variable"),
        ([emit("StoreDeref", 0), emit("LoadConst", 0, 1), RETURN], "no cell"),
        ([emit("LoadAttr"), RETURN], "no name"),
        ([("prepare_call",), emit("Call", 0, ("key",)), RETURN], "keywords"),
        ([emit("Yield"), RETURN], "generator"),
    ],
)
def test_code_that_could_crash_is_refused(steps, problem):
    with pytest.raises(RuntimeError, match=problem):
        write(*steps)

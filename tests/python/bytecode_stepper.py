"""Runs a function through stand-ins, as graph breaks do: a new frame for each instruction."""

import inspect
from typing import Any, NamedTuple

from torchtrace import _C

NULL = object()  # a null on the stack, or an unbound local
FELL_THROUGH, JUMPED, RAISED, BODY = range(4)


class Instruction(NamedTuple):
    op: str
    arg: int
    object: Any
    target: int
    offset: int
    line: int
    handler: tuple[int, int, int]  # target, depth, pushes_lasti
    effects: tuple[int, int]  # on the stack, without and with the jump


def decode(code):
    return [Instruction(*row) for row in _C._decode(code)]


def emit(op, *args):
    return ("emit", op, *args)


def present(slots):
    return [index for index, value in enumerate(slots) if value is not NULL]


def refill(slots, values):
    values = iter(values)
    return [NULL if slot is NULL else next(values) for slot in slots]


class Frame:
    def __init__(self, function, *args):
        if inspect.ismethod(function):
            function, args = function.__func__, (function.__self__, *args)
        code = function.__code__
        self.function = function
        self.instructions = decode(code)
        cells = function.__closure__ or ()
        others = len({*code.co_varnames, *code.co_cellvars}) - len(args)
        self.locals = [*args, *[NULL] * others, *cells]
        self.stack = []
        self.index = 0
        self.result = NULL

    def finish(self):
        """Runs the rest in one stand-in."""
        if self.result is NULL:
            self.result = self.continuation()(self.values())
        return self.result

    def continuation(self):
        return self._write([("emit_jump", "Jump", BODY), ("copy_body", self.index, BODY)])

    def values(self):
        return [value for value in self.locals + self.stack if value is not NULL]

    def step(self):
        instruction = self.instructions[self.index]
        steps = [("set_position", instruction.line)]
        if instruction.op == "Return":
            self.result = self._write([*steps, ("copy", self.index)])(self.values())
            return

        exits = {}
        handler, depth, pushes_lasti = instruction.handler
        if handler >= 0:
            steps.append(("set_handler", RAISED, depth, pushes_lasti))
        steps += [("copy", self.index, JUMPED), ("clear_handler",)]
        exits[FELL_THROUGH] = (self.index + 1, *self._slots_after(instruction, jumps=False))
        if instruction.target >= 0:
            exits[JUMPED] = (instruction.target, *self._slots_after(instruction, jumps=True))
        if handler >= 0:
            exits[RAISED] = (handler, self.locals, self.stack[:depth] + [None] * (1 + pushes_lasti))
        for label, (_, variables, stack) in exits.items():
            steps += self._save(label, variables, stack)

        *values, label = self._write(steps)(self.values())
        self.index, variables, stack = exits[label]
        on_stack = len(present(stack))
        self.stack = refill(stack, reversed(values[:on_stack]))
        self.locals = refill(variables, values[on_stack:])

    def _slots_after(self, instruction, jumps):
        """Which slots are null afterwards, going only by what the instruction set promises."""
        variables, stack, arg = list(self.locals), list(self.stack), instruction.arg
        match instruction.op:
            case "PushNull":
                stack.append(NULL)
            case "Swap":
                stack[-1], stack[-arg] = stack[-arg], stack[-1]
            case "TakeLocal":
                stack.append(variables[arg])
                variables[arg] = NULL
            case "StoreLocal":
                variables[arg] = stack.pop()
            case "DeleteLocal":
                variables[arg] = NULL
            case "MakeCell":
                variables[arg] = None
            case op:
                depth = len(stack) + instruction.effects[jumps]
                stack = (stack + [None] * depth)[:depth]
                if op in ("Call", "CallUnpacked"):
                    stack[-1] = None
        return variables, stack

    def _save(self, label, variables, stack):
        """Returns the stack from the top down, the locals and the label."""
        steps = [("bind", label), emit("BuildList", 0)]
        for slot in reversed(stack):
            steps += [emit("Swap", 2), emit("PopTop") if slot is NULL else emit("ListAppend", 1)]
        for index in present(variables):
            steps += [emit("LoadLocal", index), emit("ListAppend", 1)]
        return [*steps, emit("LoadConst", 0, label), emit("ListAppend", 1), emit("Return")]

    def _write(self, steps):
        """A stand-in that takes `values()`, puts them in their places, and goes on with `steps`."""
        restore = []
        position = iter(range(len(self.values())))

        def fetch():
            return [emit("Copy", 1), emit("LoadConst", 0, next(position)), emit("GetItem")]

        for index in present(self.locals):
            restore += [*fetch(), emit("StoreLocal", index)]
        for slot in self.stack:
            restore += [*([emit("PushNull")] if slot is NULL else fetch()), emit("Swap", 2)]
        steps = [*restore, emit("PopTop"), *steps]
        return _C._write_stand_in(self.function.__code__, self.function.__globals__, steps)

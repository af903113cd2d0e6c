"""A frame's rewritten code as Python to read, from what the rewriter knew; see csrc/frame/outline.h.

It is for people, and is never run. All text of the program's goes through `ast`, so it stays text.
"""

import ast
import collections
import dataclasses
import linecache
import os
import re
import types
from typing import Any

from torchtrace._capture import source_calls
from torchtrace._capture.source_calls import Step, call, identifier, name
from torchtrace._fx.origins import printable

_WIDTH = 100
_ROOT = re.compile(r"\b(?:L|G)\['(\w+)'\]")
_HIDDEN = "-"  # in place of the name of a variable that only nn.Module's own code has
_HANDLER = "__resume_in_handler"  # it gets its name when an exception first reaches it


@dataclasses.dataclass
class Break:
    step: Step  # the instruction that runs in CPython
    pops: int
    pushes: int
    handler_depth: int
    stack: list[bool]  # whether each slot of the innermost frame's has a value
    state: list[str]
    code: types.CodeType
    line: int
    ways: list[str | None]  # the resume stubs for falling through, jumping and raising


@dataclasses.dataclass
class Outline:
    stub: str
    shown: types.CodeType
    resume_stub: str  # that leads here, if any
    arguments: list[str]
    sources: list[str]  # the graph's inputs, and what else the code needs from outside
    input_count: int
    output_count: int
    steps: list[Step]  # from the graph's outputs to the result, or to the state
    at_break: dict[str, Any] | None


def _expression_of(source: str) -> ast.expr:
    """`L['self'].layers.0.weight` as `self.layers[0].weight`."""
    text = re.sub(r"(?<=[\w\]])(?<!\W\d)\.(\d+)(?=\.|$)", r"[\1]", _ROOT.sub(r"\1", source))
    try:
        return ast.parse(text, mode="eval").body
    except (SyntaxError, ValueError, RecursionError):
        return name(identifier(text))


class _Writer:
    def __init__(self, outline: Outline) -> None:
        self.outline = outline
        self.at_break = Break(**outline.at_break) if outline.at_break else None
        self.inputs = [_expression_of(source) for source in outline.sources]
        self.outputs = [name(f"_{place}") for place in range(outline.output_count)]
        self.body: list[ast.stmt] = []
        self.made: dict[int, ast.expr] = {}  # by slot
        self.empty: dict[int, ast.Assign] = {}  # by the id of its name: a container that nothing has seen yet
        self.loads = collections.Counter(arg for op, arg, _ in outline.steps if op == "LoadLocal")
        self.needed: set[str] = set()  # the variables that are read after the graph
        self.results = self._evaluate()
        self._name_outputs()
        if self.at_break:
            self.results = [
                value
                for value, each in zip(self.results, self.at_break.state, strict=True)
                if each != _HIDDEN
            ]
            self._drop_unseen()

    def _evaluate(self) -> list[ast.expr]:
        stack: list[Any] = []
        for op, arg, constant in self.outline.steps:
            if op == "LoadConst":
                stack.append(source_calls.constant(constant))
            elif op == "LoadLocal":  # the first two slots are for the inputs and the outputs
                stack.append(self.made[arg] if arg > 1 else (self.inputs, self.outputs)[arg])
            elif op == "GetItem":
                index, values = stack.pop().value, stack.pop()
                stack.append(values[index])
                if values is self.inputs:
                    self.needed.update(each.id for each in ast.walk(stack[-1]) if isinstance(each, ast.Name))
            elif op == "StoreLocal":
                stack[-1] = self.made[arg] = self._remember(stack[-1], self.loads[arg])
            elif op == "PopTop":
                self._discard(stack.pop())
            elif op in ("BuildTuple", "Call"):
                items = [stack.pop() for _ in range(arg)][::-1]
                stack.append(
                    ast.Tuple(items)
                    if op == "BuildTuple"
                    else source_calls.called(stack.pop(), items, constant)
                )
            elif op in ("BuildList", "BuildDict"):
                stack.append(ast.List([]) if op == "BuildList" else ast.Dict([], []))
        return stack

    def _remember(self, value: ast.expr, later_loads: int) -> ast.expr:
        is_container = isinstance(value, (ast.List, ast.Dict))
        if isinstance(value, (ast.Name, ast.Attribute)) or (
            later_loads <= 1 and (is_container or isinstance(value, ast.Tuple))
        ):
            return value
        target = name(f"_made{len(self.made)}")
        self.body.append(assignment := ast.Assign([target], value))
        if is_container:
            self.empty[id(target)] = assignment
        return target

    def _discard(self, value: ast.expr) -> None:
        if not isinstance(value, ast.Call):
            return
        if (
            value.args
            and isinstance(value.args[0], (ast.List, ast.Dict))
            and (display := source_calls.display_for(value))
        ):
            vars(value.args[0]).update(vars(display))  # it is used in one place, and written there
            return
        assignment = self.empty.pop(id(value.args[0]), None) if value.args else None
        filled = assignment and source_calls.display_for(value)
        if assignment and filled and not self._is_used_since(assignment, filled):
            self.body.remove(assignment)
            self.body.append(ast.Assign(assignment.targets, filled))
        else:
            self.body += source_calls.statements_for(value)

    def _is_used_since(self, assignment: ast.Assign, filled: ast.expr) -> bool:
        later: list[ast.AST] = [filled, *self.body[self.body.index(assignment) + 1 :]]
        return any(each is assignment.targets[0] for part in later for each in ast.walk(part))

    def _name_outputs(self) -> None:
        """After the variables that they go into, unless an older value of that name is still needed."""
        unnamed = set(map(id, self.outputs))
        for variable, value in zip(
            self.at_break.state if self.at_break else ["result"], self.results, strict=False
        ):
            if variable != _HIDDEN and id(value) in unnamed and isinstance(value, ast.Name):
                value.id = identifier(variable).replace("_stack", "_temporary")
                while value.id in self.needed:
                    value.id = f"new_{value.id}"
                self.needed.add(value.id)
                unnamed.remove(id(value))

    def _drop_unseen(self) -> None:
        """The statements that only make objects for the hidden variables."""
        building: dict[str, list[ast.stmt]] = {}
        pending: list[ast.AST] = list(self.results)
        for statement in self.body:
            target = statement.targets[0] if isinstance(statement, ast.Assign) else None
            target = getattr(target, "value", target)
            if isinstance(target, ast.Name) and target.id.startswith("_made"):
                building.setdefault(target.id, []).append(statement)
            else:
                pending.append(statement)
        while pending:
            for part in ast.walk(pending.pop()):
                pending += building.pop(part.id, []) if isinstance(part, ast.Name) else []
        unseen = {id(statement) for statements in building.values() for statement in statements}
        self.body = [statement for statement in self.body if id(statement) not in unseen]

    def header(self) -> str:
        shown = self.outline.shown
        if self.outline.resume_stub:
            names = [identifier(each) for each in self.outline.arguments if each != _HIDDEN]
            return f"def {self.outline.resume_stub}({', '.join(names)}):"
        count = shown.co_argcount + shown.co_kwonlyargcount + (shown.co_flags >> 2 & 3).bit_count()
        return f"def {identifier(shown.co_name)}({', '.join(map(identifier, shown.co_varnames[:count]))}):"

    def lines(self) -> list[str]:
        statements = list(self.body)
        if self.outline.stub:
            graph_call = call(self.outline.stub, *self.inputs[: self.outline.input_count])
            targets = ast.Tuple(list(self.outputs))
            statements.insert(0, ast.Assign([targets], graph_call) if self.outputs else ast.Expr(graph_call))
        if self.at_break is None:
            return _text_of([*statements, ast.Return(self.results[0])])
        at = self.at_break
        text = linecache.getline(at.code.co_filename, at.line).strip()
        place = f"{os.path.basename(at.code.co_filename)}:{at.line}"
        comment = printable(f"# {place}{': ' * bool(text)}{text}")
        return [*_text_of(statements), comment, *_text_of(self._after_break(at))]

    def _after_break(self, at: Break) -> list[ast.stmt]:
        def staying(slots: int) -> int:
            return len(self.results) - sum(at.stack[slots:])

        kept = self.results[: staying(len(at.stack) - at.pops)]
        operands = self.results[len(kept) :]
        falls, jumps, raises = (way if way != "" else _HANDLER for way in at.ways)
        condition = source_calls.condition_to_jump(at.step, operands)
        if condition is not None and falls and jumps:
            after_jump = kept + operands * at.step[0].endswith("OrPop")
            after_fall = [*kept, *operands, name("item")] if at.step[0] == "ForIter" else kept
            test, ways = (
                condition,
                [ast.Return(call(jumps, *after_jump)), ast.Return(call(falls, *after_fall))],
            )
            if isinstance(test, ast.UnaryOp):
                test, ways = test.operand, ways[::-1]
            statements: list[ast.stmt] = [ast.If(test, [ways[0]], []), ways[1]]
        else:
            made: list[ast.expr] = [name("_value" + str(place or "")) for place in range(at.pushes)]
            statements = source_calls.statements_of_instruction(at.step, operands, made)
            statements += [ast.Return(call(way, *kept, *made)) for way in (falls, jumps) if way]
        if not raises:
            return statements
        in_handler = self.results[: staying(at.handler_depth)] if at.handler_depth >= 0 else kept
        handler = ast.ExceptHandler(
            name("BaseException"), "_error", [ast.Return(call(raises, *in_handler, name("_error")))]
        )
        return [ast.Try(statements[:1], [handler], [], []), *statements[1:]]


def _text_of(statements: list[ast.stmt]) -> list[str]:
    lines = []
    for statement in statements:
        for inner in ast.walk(statement):
            vars(inner)["lineno"] = 0  # which unparse asks an assignment for
        lines += [part for line in ast.unparse(statement).split("\n") for part in _wrapped(line)]
    return lines


def _wrapped(line: str) -> list[str]:
    """A long call of a stub gets a line for each argument."""
    indent = line[: len(line) - len(line.lstrip())]
    found = re.fullmatch(r"(?:[\w, ]+ = |return )?__(?:compiled|resume)\w+\((.*)\)", line.strip())
    if len(line) <= _WIDTH or found is None:
        return [line]
    parsed: Any = ast.parse(f"f({found[1]})", mode="eval").body
    arguments = [f"{indent}    {ast.unparse(each)}," for each in parsed.args]
    return [indent + line.strip()[: found.start(1)], *arguments, indent + ")"]


def source_of(fields: dict[str, Any]) -> str:
    writer = _Writer(Outline(**fields))
    return "\n".join([writer.header(), *("    " + line for line in writer.lines())])


def slots_of(fields: dict[str, Any]) -> dict[str, list[str]]:
    """What is at each index of the rewritten code's own variables."""
    writer = _Writer(Outline(**fields))
    return {
        ".inputs": [ast.unparse(each) for each in writer.inputs],
        ".outputs": [each.id for each in writer.outputs],
        ".state": [each.strip(_HIDDEN) or "nn.Module's own" for each in writer.at_break.state]
        if writer.at_break
        else [],
    }

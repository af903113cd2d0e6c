"""How `Stub.source` spells constants, the calls that rewritten code makes, and the instruction at a break."""

import ast
import keyword
import math
import re
import types
from typing import Any

import torch

Step = tuple[str, int, Any]  # the name of an `Op` of csrc/bytecode/instruction.h, its argument and its object

_LONGEST_CONSTANT = 80
_OPERATORS = (
    *(ast.Add, ast.BitAnd, ast.FloorDiv, ast.LShift, ast.MatMult, ast.Mult, ast.Mod),
    *(ast.BitOr, ast.Pow, ast.RShift, ast.Sub, ast.Div, ast.BitXor),
)
_COMPARISONS = (ast.Lt, ast.LtE, ast.Eq, ast.NotEq, ast.Gt, ast.GtE)
_C_METHODS = (types.MethodDescriptorType, types.WrapperDescriptorType)
_FIELDS = (types.GetSetDescriptorType, types.MemberDescriptorType)


def identifier(text: str) -> str:
    word = re.sub(r"\W+", "_", text, flags=0 if text.isidentifier() else re.ASCII) or "_"
    word = word if text.isidentifier() else word.strip("_") or "_"
    return word if word.isidentifier() and not keyword.iskeyword(word) else f"_{word}"


def name(text: str) -> ast.Name:
    return ast.Name(text)


def call(function: str, *args: ast.expr) -> ast.Call:
    return ast.Call(name(function), list(args), [])


def constant(value: Any) -> ast.expr:
    """It runs none of the program's code. A function or class goes by its name."""
    kind = type(value)
    if kind is tuple:
        return ast.Tuple([constant(item) for item in value])
    if kind in (str, bytes) and len(value) > _LONGEST_CONSTANT:
        return ast.Constant(value[:_LONGEST_CONSTANT] + ("..." if kind is str else b"..."))
    is_short = kind is not int or value.bit_length() < _LONGEST_CONSTANT
    if kind in (str, bytes, bool, int, float, complex, types.NoneType, types.EllipsisType) and is_short:
        return (
            call("float", ast.Constant("nan")) if kind is float and math.isnan(value) else ast.Constant(value)
        )
    if kind in (torch.dtype, torch.device, torch.Size):
        return ast.parse(f"torch.{repr(value).removeprefix('torch.')}", mode="eval").body
    has_name = issubclass(kind, type) or kind in (
        types.FunctionType,
        types.BuiltinFunctionType,
        *_C_METHODS,
        *_FIELDS,
    )
    found = name(identifier(value.__name__ if has_name else f"some_{kind.__name__}"))
    vars(found)["is_method"] = kind in _C_METHODS
    return found


def called(function: ast.expr, args: list[Any], names: tuple[str, ...] | None) -> ast.expr:
    count = len(args) - len(names or ())
    if _name_of(function) == "rebuilt_frame" and isinstance(
        args[0], ast.Tuple
    ):  # it only lends a line number
        inner, positional, keywords = args[0].elts
        spread = [ast.keyword(None, keywords)]
        if isinstance(keywords, ast.Dict):
            pairs = zip(keywords.keys, keywords.values, strict=True)
            spread = [ast.keyword(identifier(str(getattr(key, "value", "_"))), value) for key, value in pairs]
        given: list[ast.expr] = (
            positional.elts if isinstance(positional, ast.Tuple) else [ast.Starred(positional)]
        )
        return ast.Call(inner, given, spread) if spread else called(inner, given, None)
    if (
        isinstance(function, ast.Name)
        and function.id in ("__get__", "method")
        and len(args) >= 2
        and isinstance(args[0], (ast.Name, ast.Attribute))
    ):
        return ast.Attribute(args[1], getattr(args[0], "attr", _name_of(args[0])))  # a bound method
    if _name_of(function) == "with_extras":
        return args[0]  # type: ignore[no-any-return]
    named = [
        ast.keyword(identifier(key), value) for key, value in zip(names or (), args[count:], strict=True)
    ]
    if vars(function).get("is_method") and count:
        return ast.Call(ast.Attribute(args[0], _name_of(function)), args[1:count], named)
    return ast.Call(function, args[:count], named)


def _name_of(function: ast.expr) -> str:
    return function.id if isinstance(function, ast.Name) else ""


def _member(owner: ast.expr, key: ast.expr) -> ast.expr:
    """An item, which for a `__dict__` is an attribute."""
    text = key.value if isinstance(key, ast.Constant) else None
    is_attributes = isinstance(owner, ast.Attribute) and owner.attr == "__dict__"
    if (
        is_attributes
        and isinstance(owner, ast.Attribute)
        and isinstance(text, str)
        and identifier(text) == text
    ):
        return ast.Attribute(owner.value, text)
    return ast.Subscript(owner, key)


def display_for(filling: ast.Call) -> ast.expr | None:
    """The list or dict that the call makes of an empty one."""
    items = filling.args[1:]
    if _name_of(filling.func) == "fill_dict":
        return ast.Dict(list(items[::2]), items[1::2])
    return ast.List(items) if _name_of(filling.func) == "append_items" else None


def statements_for(effect: ast.Call) -> list[ast.stmt]:
    function, args = _name_of(effect.func), effect.args
    if function in ("fill_dict", "fill_attributes"):
        owner = ast.Attribute(args[0], "__dict__") if function == "fill_attributes" else args[0]
        return [
            ast.Assign([_member(owner, key)], value)
            for key, value in zip(args[1::2], args[2::2], strict=True)
        ]
    if function == "append_items":
        return [ast.Expr(ast.Call(ast.Attribute(args[0], "extend"), [ast.List(args[1:])], []))]
    if (
        function == "replace_items"
        and isinstance(args[1], ast.Constant)
        and isinstance(args[2], ast.Constant)
    ):
        span = ast.Slice(args[1], ast.Constant(args[1].value + args[2].value))  # type: ignore[operator]
        return [ast.Assign([ast.Subscript(args[0], span)], ast.List(args[3:]))]
    if isinstance(effect.func, ast.Attribute) and len(args) == 2:
        owner = effect.func.value
        if effect.func.attr == "__setitem__":
            return [ast.Assign([_member(owner, args[0])], args[1])]
        if effect.func.attr == "__set__" and isinstance(owner, (ast.Name, ast.Attribute)):
            return [ast.Assign([ast.Attribute(args[0], getattr(owner, "attr", _name_of(owner)))], args[1])]
    return [ast.Expr(effect)]


def condition_to_jump(step: Step, operands: list[ast.expr]) -> ast.expr | None:
    op = step[0].removesuffix("OrPop")
    if op in ("JumpIfTrue", "JumpIfFalse"):
        return operands[-1] if op == "JumpIfTrue" else ast.UnaryOp(ast.Not(), operands[-1])
    if op in ("JumpIfNone", "JumpIfNotNone"):
        return ast.Compare(
            operands[-1], [ast.Is() if op == "JumpIfNone" else ast.IsNot()], [ast.Constant(None)]
        )
    if op == "ForIter":
        item = ast.NamedExpr(name("item"), call("next", operands[-1], name("END")))
        return ast.Compare(item, [ast.Is()], [name("END")])
    return None


def _value_of(step: Step, operands: list[ast.expr]) -> ast.expr:
    op, arg, held = step
    if op == "Call":
        return called(operands[0], operands[1:], held)
    if op == "CallUnpacked":
        return ast.Call(
            operands[0], [ast.Starred(operands[1])], [ast.keyword(None, each) for each in operands[2:]]
        )
    if op == "LoadAttr":
        return ast.Attribute(operands[0], identifier(held))
    if op == "GetItem":
        return ast.Subscript(operands[0], operands[1])
    if op == "Binary":
        return ast.BinOp(operands[0], _OPERATORS[arg % len(_OPERATORS)](), operands[1])
    if op == "Compare":
        return ast.Compare(operands[0], [_COMPARISONS[arg]()], operands[1:])
    if op == "Contains":
        return ast.Compare(operands[0], [ast.NotIn() if arg else ast.In()], operands[1:])
    # Any other goes by its own name, as in get_iter(loader).
    named = [ast.Constant(held)] if isinstance(held, str) else []
    return call(identifier(re.sub(r"(?<=.)(?=[A-Z])", "_", op).lower()), *operands, *named)


def statements_of_instruction(
    step: Step, operands: list[ast.expr], results: list[ast.expr]
) -> list[ast.stmt]:
    if step[0] == "Nop":
        return []
    if step[0] == "StoreAttr":
        return [ast.Assign([ast.Attribute(operands[1], identifier(step[2]))], operands[0])]
    if step[0] == "SetItem":
        return [ast.Assign([ast.Subscript(operands[1], operands[2])], operands[0])]
    value = _value_of(step, operands)
    return [
        ast.Assign([results[0] if len(results) == 1 else ast.Tuple(results)], value)
        if results
        else ast.Expr(value)
    ]

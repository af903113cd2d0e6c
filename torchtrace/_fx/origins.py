"""Where in the user's program a node comes from, read from the `meta` that any FX tracer leaves."""

import os
import re

import torch
from torch import fx

_FRAME = re.compile(r'^ *File "(.*)", line (\d+), in (.*)', re.MULTILINE)
_ROOT = re.compile(r"(?:L|G|vars\([\w.]*\))\['(\w+)'\]")
_TORCH = os.path.join(os.path.dirname(torch.__file__), "")


def plain_path(source: str) -> str:
    """`L['self'].layers.0` as `layers.0`, and `G['net'].head` as `net.head`."""
    root = _ROOT.match(source)
    if root is None:
        return source
    rest = source[root.end() :]
    return rest.removeprefix(".") if root[1] == "self" and not rest.startswith("[") else root[1] + rest


def module_of(node: fx.Node) -> str | None:
    """The path of the innermost module that was running: "" for the root, None outside any."""
    stack = node.meta.get("nn_module_stack")
    return plain_path(next(reversed(stack.values()))[0]) if stack else None


def stack_of(node: fx.Node) -> list[tuple[str, int, str]]:
    """The file, line and function of each frame, outermost first."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    return [(filename, int(line), function) for filename, line, function in frames]


def is_in_torch(filename: str) -> bool:
    return filename.startswith(_TORCH)


def line_of(node: fx.Node) -> tuple[str, int] | tuple[None, None]:
    """The innermost line that is not PyTorch's own, if there is one."""
    frames = stack_of(node)
    if not frames:
        return None, None
    return next((frame for frame in reversed(frames) if not is_in_torch(frame[0])), frames[-1])[:2]


def printable(text: str) -> str:
    """The program's own text must not start a line, steer a terminal, or be what XML can't hold."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)

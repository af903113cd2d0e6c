"""The whole statement to which a source line belongs."""

import ast
import linecache
import textwrap
import warnings

_MOST_LINES = 12


def _lines_of(node: ast.stmt) -> range:
    """Of a compound statement, only the header."""
    body = getattr(node, "body", None) or [case.pattern for case in getattr(node, "cases", ())]
    last = max(body[0].lineno - 1, node.lineno) if body else node.end_lineno or node.lineno
    return range(node.lineno, last + 1)


def at(filename: str, line: int) -> str | None:
    """None if the file can't be read."""
    lines = linecache.getlines(filename)
    try:
        with warnings.catch_warnings(action="ignore"):  # its author has seen them
            nodes = list(ast.walk(ast.parse("".join(lines))))
    except (SyntaxError, ValueError):  # it has been edited since, or is a notebook's cell
        nodes = []
    spans = (_lines_of(node) for node in nodes if isinstance(node, ast.stmt))
    span = min((each for each in spans if line in each), key=len, default=range(line, line + 1))
    first = max(span.start, line - _MOST_LINES + 1)
    shown = lines[first - 1 : min(span.stop - 1, first - 1 + _MOST_LINES)]
    while len(shown) > 1 and shown[-1].strip()[:1] in ("", "#"):
        shown.pop()
    return textwrap.dedent("".join(shown)).rstrip() or None

"""The report as text."""

import os
import re
from collections.abc import Iterator

from torchtrace._fx.origins import printable
from torchtrace._report.collect import Data

_DEEPEST = 12  # below that, a branch of the tree starts again at the margin
_MOST_ALIKE = 4  # guards that changed in the same way, before the rest are only counted
_TITLES = {"fused": "fused", "layer": "in our kernels, where faster", "library": "in LibTorch"}


def render(summary: Data) -> str:
    never_run = [line for row in summary.get("never_run", ()) for line in _never_run_lines(row)]
    never_run = ["Optimized, but never run", *never_run] if never_run else []
    if not summary["frames"]:
        advice = (
            " Call a function under torchtrace.optimize() first. "
            "What it calls is part of its graphs, and has no report of its own."
        )
        lines = (
            ["Nothing has been captured.", "", *never_run]
            if never_run
            else ["Nothing has been captured." + advice]
        )
        return "\n".join(map(printable, lines))
    lines = [headline(summary) + ". A * marks the path of the last call."]
    tree = _Tree(summary["stubs"])
    for frame in summary["frames"]:
        lines += ["", *tree.lines_of(frame)]
    for title, lines_of in (("Breaks", _break_lines), ("Recompiles", _recompile_lines)):
        if rows := summary[title.lower()]:
            lines += ["", title, *(line for row in rows for line in lines_of(row))]
    if work := [line for row in summary["stubs"] for line in _work_lines(row)]:
        lines += ["", "Kernels", *work]
    if never_run:
        lines += ["", *never_run]
    if any(row.get("timed_calls") for row in summary["stubs"]):
        lines += ["", times(summary)]
    return "\n".join(map(printable, lines))


def times(summary: Data) -> str:
    capture = sum(frame["compile_seconds"] for frame in summary["frames"])
    graphs = sum(row.get("seconds") or 0 for row in summary["stubs"])
    calls = _counted(sum(row.get("timed_calls", 0) for row in summary["stubs"]), "call")
    return f"Capture took {_duration(capture)}. The graphs ran for {_duration(graphs)}, in {calls}."


def _never_run_lines(row: Data) -> list[str]:
    return [f"  {row['function']}, {_place(row)}", f"    {row['hint']}"]


def _listed(work: list[Data]) -> str:
    """The most frequent."""
    names = [
        each["name"].removeprefix("fused") + f" x{each['count']:,}" * (each["count"] > 1) for each in work
    ]
    return ", ".join(names[:_MOST_ALIKE]) + f" and {len(names) - _MOST_ALIKE:,} more" * (
        len(names) > _MOST_ALIKE
    )


def work_of(row: Data) -> list[str]:
    """What a graph has become. An older report doesn't say."""
    groups: dict[str, list[Data]] = {}
    for each in row.get("work") or ():
        groups.setdefault(
            f"not fused, since {each['reason']}" if each["reason"] else _TITLES[each["kind"]], []
        ).append(each)
    return [
        f"{sum(each['count'] for each in groups[title]):,} {title}: {_listed(groups[title])}"
        for title in sorted(groups)
    ]


def _work_lines(row: Data) -> list[str]:
    lines = work_of(row)
    return [f"  {row['name']}", *(f"    {line}" for line in lines)] if lines else []


def headline(summary: Data) -> str:
    graphs = sum(stub["kind"] == "compiled" for stub in summary["stubs"])
    seconds = sum(frame["compile_seconds"] for frame in summary["frames"])
    return (
        f"{_counted(graphs, 'graph')}, {_counted(len(summary['breaks']), 'breaking line')}, "
        f"{_counted(len(summary['recompiles']), 'recompile')}; compiled in {_duration(seconds)}"
    )


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _duration(seconds: float) -> str:
    if 0 < seconds < 1e-4:
        return f"{seconds * 1e6:.0f} us"
    return f"{seconds * 1000:.1f} ms" if seconds < 1 else f"{seconds:.1f} s"


def _place(row: Data) -> str:
    return f"{os.path.basename(row['filename'])}:{row['lineno']}"


def _short_path(filename: str) -> str:
    """One that an editor can still open."""
    try:
        return filename.removeprefix(os.path.join(os.getcwd(), ""))
    except OSError:  # the working folder is gone
        return filename


def activity(row: Data) -> str:
    """What a frame or a stub has done."""
    parts = [_counted(row["calls"], "call") if row["calls"] else "never run"]
    if "operations" in row:
        seconds = row["trace_seconds"] + row["backend_seconds"]
        fallbacks = row.get("fallbacks") or {}  # which an older report lacks
        parts += [f"{count:,} through Python ({reason})" for reason, count in fallbacks.items()]
        if row.get("timed_calls"):
            parts.append(f"{_duration(row['seconds'] / row['timed_calls'])} each")
        return ", ".join([_counted(row["operations"], "op"), *parts, f"compiled in {_duration(seconds)}"])
    if row["eager_calls"]:
        reason = f" ({row['eager_reason']})" if row["eager_reason"] else ""
        parts.append(f"{row['eager_calls']:,} in CPython{reason}")
    elif row["calls"] and not row["children"]:
        parts.append("no tensor work")
    return ", ".join(parts)


def children_of(row: Data, stubs: dict[str, Data]) -> list[str]:
    """The graph that the last call used comes first, so that what it shares with others shows under it."""
    return sorted(
        row["children"],
        key=lambda name: not (stubs[name]["kind"] == "compiled" and stubs[name]["in_last_call"]),
    )


class _Tree:
    """Loops and merging branches share stubs, each of which is spelled out once."""

    def __init__(self, stubs: list[Data]) -> None:
        self._stubs = {stub["name"]: stub for stub in stubs}
        self._shown: set[str] = set()
        self._deferred: list[Data] = []

    def lines_of(self, frame: Data) -> Iterator[str]:
        yield f"{self._mark(frame)}{frame['function']}, {_place(frame)}: {activity(frame)}"
        yield from self._children(frame, "")
        while self._deferred:
            stub = self._deferred.pop(0)
            yield f"{self._mark(stub)}{stub['name']}, continued"
            yield from self._children(stub, "")

    @staticmethod
    def _mark(row: Data) -> str:
        return "* " if row["in_last_call"] else "  "

    def _children(self, parent: Data, indent: str) -> Iterator[str]:
        children = children_of(parent, self._stubs)
        for name in children:
            stub = self._stubs[name]
            is_last = name == children[-1]
            start = f"{self._mark(stub)}{indent}{'└' if is_last else '├'} {name}"
            if name in self._shown:
                yield f"{start}, as above"
                continue
            self._shown.add(name)
            reason = f" ({stub['reason']})" if stub["kind"] == "resume" else ""
            line = f"{start}, {_place(stub)}{reason}: {activity(stub)}"
            if stub["children"] and len(indent) >= 2 * _DEEPEST:
                self._deferred.append(stub)
                yield f"{line}; continued below"
            else:
                yield line
                yield from self._children(stub, indent + ("  " if is_last else "│ "))


def _break_lines(row: Data) -> Iterator[str]:
    source = f": {row['source'].expandtabs(1)}" if row["source"] else ""
    yield f"  {_short_path(row['filename'])}:{row['lineno']} in {row['function']}{source}"
    for cause in row["causes"]:
        yield f"    {cause['reason']}. {cause['hint']}"


def _recompile_lines(row: Data) -> Iterator[str]:
    start = f" from {row['resume_stub']}" if row["resume_stub"] else ""
    result = f" as {row['stub']}" if row["stub"] else ""
    yield f"  {row['function']}, {_place(row)},{start}{result}".rstrip(",")
    if not row["differences"]:
        yield "    the cause of its break has passed"
    # model.half() changes every parameter, which must not bury the one attribute that changed too.
    alike: dict[tuple[frozenset[str], ...], list[Data]] = {}
    for difference in row["differences"]:
        old, new = (frozenset(re.findall(r"[\w.+-]+", difference[side])) for side in ("old", "new"))
        alike.setdefault((old - new, new - old), []).append(difference)
    for group in alike.values():
        shown = group if len(group) <= _MOST_ALIKE else group[: _MOST_ALIKE - 1]
        for difference in shown:
            yield f"    {difference['guard']}: {difference['old']} -> {difference['new']}"
        if len(shown) < len(group):
            rest = len(group) - len(shown)
            yield f"    and {rest:,} more that changed alike, listed in the JSON and HTML"

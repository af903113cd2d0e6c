"""Turns the histories that `csrc/bindings/history.cpp` hands over into a report's data."""

import collections
import dataclasses
import linecache
from collections.abc import Callable, Iterator
from typing import Any

from torchtrace import _C
from torchtrace._capture import plans, unused
from torchtrace._capture.stubs import Scope
from torchtrace._report import details, statements

# Stored reports stay readable: fields may be added, and one that changes its meaning needs a new version.
VERSION = 1

Data = dict[str, Any]
_NO_VISITS = {"count": 0, "last_call": 0, "order": 0}


@dataclasses.dataclass
class Snapshot:
    summary: Data  # the JSON report
    details: dict[str, Data]  # by stub: what only the page shows
    listings: list[str]
    sources: dict[str, list[str]]


def collect(fn: Callable[..., Any] | None) -> Snapshot:
    collector = _Collector()
    scope = None if fn is None else Scope.of(fn)
    if scope is None:
        for session in _C.history():
            collector.add_session(session, None)
    else:
        code = scope.code
        function = None if code is None else (code.co_qualname, code.co_filename, code.co_firstlineno)
        for owner in scope.owners:
            for session in _C.history(owner):
                if not session["is_ambient"]:
                    collector.add_session(session, function if scope.is_plain_method else None)
                elif function and owner is scope.owners[0]:  # these come with every owner
                    collector.add_session(session, function)
    return collector.finish(unused.never_run(scope and scope.owners))


def _number_of(stub_name: str) -> int:
    return int(stub_name.rpartition("_")[2])


def _frames_in(session: Data) -> Iterator[Data]:
    """The sites at which functions start, with one of its own for each function under a shared wrapper."""
    for site in session["sites"]:
        if site["stub"] is not None:
            continue
        traces: dict[tuple[Any, ...], list[Data]] = {}
        for trace in site["traces"]:
            traces.setdefault(tuple(trace["function"].values()), []).append(trace)
        code = site["code"]
        unserved: Data = {}
        for key, own in (traces or {(code.co_qualname, code.co_filename, code.co_firstlineno): []}).items():
            yield {**site, "function": key, "traces": own, **unserved}
            unserved = {"misses": _NO_VISITS, "obstacle": None}  # whose they were is not known


def _visits_to(site: Data) -> list[Data]:
    return [site["misses"], *(trace["visits"] for trace in site["traces"])]


def _last_call_at(*sites: Data) -> int:
    return max((visits["last_call"] for site in sites for visits in _visits_to(site)), default=0)


def _successors(trace: Data) -> list[str]:
    """The stub for an exception handler has no name until it is reached."""
    return [stub.name for stub in trace["successors"] if stub is not None and stub.name]


def _site_fields(site: Data) -> Data:
    """What a frame and a resume stub have in common."""
    traces = site["traces"]
    children = [
        name for trace in traces for name in ([trace["stub"]] if trace["stub"] else _successors(trace))
    ]
    raised = sum(trace["visits"]["count"] for trace in traces if trace["raises"])
    reason = site["obstacle"]["reason"] if site["obstacle"] else "it raises" if raised else None
    return {
        "calls": sum(visits["count"] for visits in _visits_to(site)),
        "eager_calls": site["misses"]["count"] + raised,
        "eager_reason": reason,
        "children": list(dict.fromkeys(children)),
    }


def _work_in(kernels: list[Data]) -> list[Data]:
    counts = collections.Counter((row["kind"], row["name"]) for row in kernels)
    return [
        {"kind": kind, "name": name, "count": count, "reason": plans.REASONS.get(kind)}
        for (kind, name), count in counts.most_common()
    ]


class _Collector:
    def __init__(self) -> None:
        self._frames: list[Data] = []
        self._stubs: dict[str, Data] = {}
        self._details: dict[str, Data] = {}
        self._listings = details.Listings()
        self._breaks: dict[tuple[str, int], Data] = {}
        self._recompiles: list[Data] = []
        self._arrivals: list[tuple[int, int, bool, str]] = []  # sorted, they are the paths of calls
        self._newest_call = 0

    def add_session(self, session: Data, only: tuple[str, str, int] | None) -> None:
        stubs = {stub.name: stub for stub in session["stubs"]}
        resume_sites = {site["stub"].name: site for site in session["sites"] if site["stub"] is not None}
        frames = [site for site in _frames_in(session) if only in (None, site["function"])]
        last_call = _last_call_at(*frames)
        for site in frames:
            fields = _site_fields(site)
            is_asked_for = only is not None or (not session["is_ambient"] and len(frames) == 1)
            if fields["children"] or site["obstacle"] or is_asked_for:
                # Under `with optimize(...)`, the functions are called apart from each other.
                call = _last_call_at(site) if session["is_ambient"] else last_call
                self._add_frame(site, fields, call, stubs, resume_sites)

    def _add_frame(
        self, entry: Data, fields: Data, call: int, stubs: dict[str, _C.Stub], resume_sites: dict[str, Data]
    ) -> None:
        place = dict(zip(("function", "filename", "lineno"), entry["function"], strict=True))
        seconds = 0.0
        pending = [entry]
        while pending:
            site = pending.pop()
            if site["obstacle"]:
                self._add_break(site["obstacle"], site["misses"]["count"], [])
            for trace in site["traces"]:
                seconds += trace["trace_seconds"] + trace["backend_seconds"]
                self._add_trace(trace, site, place)
                if trace["stub"] in stubs:
                    self._add_compiled(stubs[trace["stub"]], trace, site, call)
                for name in _successors(trace):
                    if name in stubs and name not in self._stubs:
                        self._add_resume(stubs[name], resume_sites[name], call)
                        pending.append(resume_sites[name])
        is_in_call = call != 0 and _last_call_at(entry) == call
        self._frames.append({**place, **fields, "compile_seconds": seconds, "in_last_call": is_in_call})
        self._newest_call = max(self._newest_call, call)

    def _add_stub(self, stub: _C.Stub, visits: list[Data], call: int, fields: Data) -> None:
        orders = [each["order"] for each in visits if each["count"] and each["last_call"] == call]
        if orders:
            self._arrivals.append((call, min(orders), stub.kind == "compiled", stub.name))
        self._stubs[stub.name] = {
            "name": stub.name,
            "kind": stub.kind,
            "function": stub.function,
            "filename": stub.filename,
            "lineno": stub.lineno,
            "parent": stub.parent and stub.parent.name,
            "in_last_call": bool(orders),
            **fields,
        }

    def _add_compiled(self, stub: _C.Stub, trace: Data, site: Data, call: int) -> None:
        graph = details.of_graph(stub.graphs[0])
        launches = stub._launches
        graph["source"] = stub.source
        graph["kernels"] = plans.rows_of(launches or [], stub.graphs[0])
        fields = {
            "calls": stub.calls,
            "seconds": stub.seconds,
            "timed_calls": stub._timed_calls,
            "work": None if launches is None else _work_in(graph["kernels"]),
            "children": _successors(trace),
            "operations": sum(node["op"].startswith("call") for node in graph["nodes"]),
            "trace_seconds": trace["trace_seconds"],
            "backend_seconds": trace["backend_seconds"],
            "code": graph.pop("code"),
            "guards": stub.guards,
            "kernels_run": stub.kernels_run,
            "fallbacks": stub.fallbacks,
        }
        self._add_stub(stub, [trace["visits"]], call, fields)
        self._details[stub.name] = {**graph, **self._listings.of_site(site, [trace])}

    def _add_resume(self, stub: _C.Stub, site: Data, call: int) -> None:
        self._add_stub(stub, _visits_to(site), call, {**_site_fields(site), "reason": stub.reason})
        self._details[stub.name] = self._listings.of_site(site, site["traces"])

    def _add_trace(self, trace: Data, site: Data, place: Data) -> None:
        if trace["ending"]:
            self._add_break(trace["ending"], trace["visits"]["count"], _successors(trace))
        if trace["is_recompile"]:
            self._recompiles.append(
                {
                    **place,
                    "resume_stub": site["stub"] and site["stub"].name,
                    "stub": trace["stub"] or None,
                    "differences": trace["differences"],
                }
            )

    def _add_break(self, at: Data, hits: int, successors: list[str]) -> None:
        line = at["stack"][-1]
        key = line["filename"], line["lineno"]
        if key not in self._breaks:
            source = linecache.getline(*key).strip() or None
            self._breaks[key] = {**line, "source": source, "causes": [], "hits": 0, "stubs": []}
            self._breaks[key] |= {"stack": at["stack"], "statement": statements.at(*key)}
        row = self._breaks[key]
        cause = {"reason": at["reason"], "hint": at["hint"]}
        if cause not in row["causes"]:
            row["causes"].append(cause)
        row["hits"] += hits
        row["stubs"] = sorted({*row["stubs"], *successors}, key=_number_of)

    def finish(self, never_run: list[Data]) -> Snapshot:
        def position(row: Data, *names: str | None) -> tuple[Any, ...]:
            """By the age of its first stub, and those without any last."""
            numbers = [_number_of(name) for name in names if name]
            return min(numbers, default=float("inf")), row["filename"], row["lineno"]

        summary: Data = {
            "version": VERSION,
            "frames": sorted(self._frames, key=lambda row: position(row, *row["children"])),
            "stubs": [self._stubs[name] for name in sorted(self._stubs, key=_number_of)],
            "breaks": sorted(self._breaks.values(), key=lambda row: position(row, *row["stubs"])),
            "recompiles": sorted(self._recompiles, key=lambda row: position(row, row["stub"])),
            "never_run": never_run,
            "last_call": [name for call, *_, name in sorted(self._arrivals) if call == self._newest_call],
        }
        places = [
            *self._frames,
            *self._stubs.values(),
            *(at for row in summary["breaks"] for at in row["stack"]),
        ]
        files = [place["filename"] for place in places]
        files += [line[0] for each in self._details.values() for line in each.get("lines", ())]
        sources = {file: list(linecache.getlines(file)) for file in dict.fromkeys(files)}
        return Snapshot(summary, self._details, self._listings.texts, sources)

"""The log that snapshots go to."""

import contextvars
import dataclasses
from typing import Any, NamedTuple

from torch import fx

from torchtrace._capture.disable import disable
from torchtrace._fx.origins import line_of, module_of


@dataclasses.dataclass(frozen=True, eq=False)
class Entry:
    """A value as it was at one point of the program, and where that point is."""

    # Pickles name this class, so it keeps its name and fields.
    name: str
    value: Any
    stub: str | None
    module: str | None
    filename: str | None
    lineno: int | None


Entry.__module__ = "torchtrace._record"


class Label(NamedTuple):
    """All of an entry but its value."""

    name: str
    stub: str | None
    module: str | None
    filename: str | None
    lineno: int | None

    @staticmethod
    def of(node: fx.Node, name: str | None, stub: str | None) -> "Label":
        # An input has no line of its own, so it takes that of its first use.
        located = min(node.users, default=node) if node.op == "placeholder" else node
        return Label(node.name if name is None else name, stub, module_of(located), *line_of(located))

    def entry(self, value: Any) -> Entry:
        return Entry(self.name, value, self.stub, self.module, self.filename, self.lineno)


open_logs: contextvars.ContextVar[tuple[list[Entry], ...]] = contextvars.ContextVar("open_logs", default=())


def write(entry: Entry) -> None:
    for log in open_logs.get():
        log.append(entry)


class Recorder:
    """What `record` returns. Entering and leaving break the graph, so that each graph is in or out."""

    def __init__(self) -> None:
        self._log: list[Entry] = []

    @disable
    def __enter__(self) -> list[Entry]:
        open_logs.set((*open_logs.get(), self._log))
        return self._log

    @disable
    def __exit__(self, *exception: object) -> None:
        open_logs.set(tuple(log for log in open_logs.get() if log is not self._log))


def record() -> Recorder:
    """Collect the snapshots of the taps that run inside the block, in this thread or task.

    Each entry has `name`, `value`, `stub`, `module`, `filename` and `lineno`.

        model = torchtrace.optimize(passes=[torchtrace.passes.tap_all()])(model)
        with torchtrace.record() as log:
            model(x)
        for entry in log:
            print(entry.module, entry.name, entry.value.abs().max())
    """
    return Recorder()

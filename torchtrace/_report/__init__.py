"""`report` and `explain`: what was captured, why it broke or recompiled, and what to change."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, ParamSpec

from torchtrace._base.config import config
from torchtrace._base.control import require_callable
from torchtrace._base.errors import require_known_format
from torchtrace._capture.disable import disable
from torchtrace._capture.module import unwrap
from torchtrace._capture.optimize import optimize
from torchtrace._report import page, text
from torchtrace._report.collect import Snapshot, collect

P = ParamSpec("P")

PICKLE_VERSION = 2  # of all that a Snapshot holds, which is more than the JSON form


class Report:
    """What `report` returns. It is plain data: it does not change later, and keeps no model alive.

    print(torchtrace.report(model))
    torchtrace.report(model).to_html("report.html")
    """

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot

    def __reduce__(self) -> tuple[Any, ...]:
        return restore, (PICKLE_VERSION, dict(vars(self._snapshot)))

    @disable
    def __repr__(self) -> str:
        return text.render(self._snapshot.summary)

    @disable
    def to_json(self, path: str | os.PathLike[str] | None = None) -> str:
        """The report as a JSON object with a `version`. With a path, it is also written there."""
        return _written(json.dumps(self._snapshot.summary, indent=1), path)

    @disable
    def to_html(self, path: str | os.PathLike[str] | None = None) -> str:
        """One page that works offline, with the source, and each stub's graph, guards and bytecode.

        With a path, it is also written there.
        """
        return _written(page.render(self._snapshot), path)

    @disable
    def _repr_html_(self) -> str:
        return page.framed(self.to_html())


def _written(content: str, path: str | os.PathLike[str] | None) -> str:
    if path is not None:
        Path(path).write_text(content.rstrip("\n") + "\n", encoding="utf-8")
    return content


def restore(version: int, fields: dict[str, Any]) -> Report:
    """Pickles name this function, so it keeps its name and place."""
    require_known_format(version, PICKLE_VERSION, "report")
    return Report(Snapshot(**fields))


@disable
def report(fn: Callable[..., Any] | None = None) -> Report:
    """The frames, stubs, graphs, breaks and recompiles of a function or module, or else of all.

    `str()` gives it as text; it also has `to_json()` and `to_html()`, and displays in a notebook.

        print(torchtrace.report(model))
    """
    if fn is not None:
        require_callable(fn, "report")
    return Report(collect(fn))


def explain(fn: Callable[P, Any]) -> Callable[P, Report]:
    """A function that calls `fn` under capture, and returns its `report` instead of its result.

    print(torchtrace.explain(model)(tokens))
    """
    require_callable(fn, "explain")
    optimized = optimize()(fn) if unwrap(fn)[1] is None else fn

    @disable
    def explained(*args: P.args, **kwargs: P.kwargs) -> Report:
        was_timing, config.time_graphs = config.time_graphs, True
        try:
            optimized(*args, **kwargs)
        finally:
            config.time_graphs = was_timing
        return report(fn)

    return explained

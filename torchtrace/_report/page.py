"""The report as one HTML page. Its script builds the elements from data, so no text is read as markup."""

import html
import json
import string
from pathlib import Path

from torchtrace._report import text
from torchtrace._report.collect import Data, Snapshot

_FRAME_HEIGHT = 640


def _asset(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")


def render(snapshot: Snapshot) -> str:
    summary = snapshot.summary
    stubs = {stub["name"]: stub for stub in summary["stubs"]}

    def shown(row: Data) -> Data:
        return {
            **row,
            "activity": text.activity(row),
            "work": text.work_of(row),
            "children": text.children_of(row, stubs),
        }

    data = {
        **summary,
        "headline": text.headline(summary),
        "frames": [shown(frame) for frame in summary["frames"]],
        "stubs": [shown(stub) for stub in summary["stubs"]],
        "listings": snapshot.listings,
        "details": snapshot.details,
        "sources": list(snapshot.sources.items()),
    }
    page = string.Template(_asset("page.html")).substitute(
        style=_asset("page.css"),
        text=html.escape(text.render(summary)),
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
        script=_asset("picture.js") + _asset("links.js") + _asset("page.js"),
    )
    return page.encode("ascii", "xmlcharrefreplace").decode()  # so it can be written in any encoding


def framed(page: str) -> str:
    """For a notebook, whose styles and scripts the page must neither disturb nor reach."""
    return (
        f'<iframe title="torchtrace report" sandbox="allow-scripts" srcdoc="{html.escape(page)}" '
        f'style="width: 100%; height: {_FRAME_HEIGHT}px; border: 1px solid #8884"></iframe>'
    )

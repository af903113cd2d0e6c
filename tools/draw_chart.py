"""Draws docs/images/jobs.svg from the first table of docs/performance.md, so that each figure stands once."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
SERIES = {"torchtrace": "#d9480f", "torch.compile": "#868e96"}
LEFT, TOP, WIDTH, BAR, ROW = 130, 40, 480, 13, 36


def rows() -> list[tuple[str, float, float]]:
    """Each job, with our speed and the peer's over eager's."""
    table = next(part for part in (DOCS / "performance.md").read_text().split("\n\n") if part.startswith("|"))
    found = re.findall(r"^\| `(\w+)`[^|]*\| ([\d.]+) \| ([\d.]+) \|", table, re.MULTILINE)
    return [(job, float(ours), float(ours) / float(over_peer)) for job, ours, over_peer in found]


def text(x: float, y: float, content: str, anchor: str = "start", color: str = "#212529") -> str:
    return f'<text x="{x:.0f}" y="{y}" text-anchor="{anchor}" fill="{color}">{content}</text>'


def chart() -> str:
    jobs = rows()
    scale = WIDTH / max(max(speeds) for _, *speeds in jobs)
    bottom, eager = TOP + ROW * len(jobs), LEFT + scale
    parts = ['<rect width="100%" height="100%" fill="white"/>']
    parts += [
        text(LEFT + 110 * i, 22, f"■ {name}", color=color) for i, (name, color) in enumerate(SERIES.items())
    ]
    parts.append(f'<path d="M{eager:.0f} {TOP - 6}V{bottom}" stroke="#212529" stroke-dasharray="3"/>')
    for row, (job, *speeds) in enumerate(jobs):
        y = TOP + ROW * row
        parts.append(text(LEFT - 8, y + BAR + 4, job, "end"))
        for place, (speed, color) in enumerate(zip(speeds, SERIES.values(), strict=True)):
            top, length = y + BAR * place, speed * scale
            parts.append(
                f'<rect x="{LEFT}" y="{top}" width="{length:.0f}" height="{BAR - 1}" fill="{color}"/>'
            )
            parts.append(text(max(LEFT + length, eager) + 4, top + BAR - 3, f"{speed:.1f}x"))
    parts.append(text(eager, bottom + 14, "eager", "middle"))
    size = f'width="{LEFT + WIDTH + 50}" height="{bottom + 24}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([head, *parts, "</svg>\n"])


if __name__ == "__main__":
    (DOCS / "images" / "jobs.svg").write_text(chart(), encoding="utf-8")

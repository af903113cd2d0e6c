"""Checks that each folder of csrc/ includes only those above it in the table of docs/architecture.md.

It also checks that no two files define one type, whose inline functions the linker would silently mix.
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path


def layers_of(root: Path) -> list[str]:
    page = (root / "docs" / "architecture.md").read_text()
    return re.findall(r"^\| `(\w+)/` \|", page, re.MULTILINE)


def types_in(source: str) -> Iterator[str]:
    """Qualified names, of those outside anonymous namespaces."""
    scopes: list[str] = []
    for line in source.splitlines():
        if opened := re.match(r"namespace ?([\w:]*) \{", line):
            scopes.append(opened[1])
        elif line.startswith("}  // namespace"):
            scopes.pop()
        elif all(scopes) and (found := re.match(r"(?:struct|class|enum(?: class)?) (\w+) [^;]*\{", line)):
            yield "::".join([*scopes, found[1]])


def problems_in(root: Path) -> Iterator[str]:
    layers, sources = layers_of(root), root / "csrc"
    homes: dict[str, Path] = {}
    for path in sorted(path for path in sources.rglob("*") if path.suffix in (".cpp", ".h")):
        folder, shown = path.relative_to(sources).parts[0], path.relative_to(root)
        if folder not in layers:
            yield f"{shown}: its folder is not in the table of docs/architecture.md"
            continue
        for name in types_in(path.read_text()):
            if homes.setdefault(name, shown) != shown:
                yield f"{shown}: {name} is defined in {homes[name]} too"
        for number, line in enumerate(path.read_text().splitlines(), 1):
            include = re.match(r'\s*#\s*include\s*["<]([^">/]+)/', line)
            if include and include[1] in ("..", *layers[layers.index(folder) + 1 :]):
                yield f"{shown}:{number}: {folder}/ may not include {include[1]}/, which is not above it"


if __name__ == "__main__":
    sys.exit("\n".join(problems_in(Path(sys.argv[1] if sys.argv[1:] else "."))) or None)

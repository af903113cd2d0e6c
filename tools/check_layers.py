"""Checks the layers of csrc/ and torchtrace/ against the two tables in docs/architecture.md.

A file may use the folders of its own row and of those above. No Python module may reach itself through
imports, wherever they stand in the file. No two C++ files may define one type, whose inline functions the
linker would silently mix. And only python/package.h may name a module of the Python package.
"""

import ast
import graphlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path, PurePath

PACKAGE = "torchtrace"
UNLISTED = "its folder is not in the tables of docs/architecture.md"


def ranks_of(root: Path) -> dict[str, int]:
    """The number of each folder's row. Those of csrc/ are written without that prefix."""
    cells = re.findall(
        r"^\| ((?:`[\w/]+/`,? )+)\|", (root / "docs/architecture.md").read_text(), re.MULTILINE
    )
    return {folder: rank for rank, cell in enumerate(cells) for folder in re.findall(r"`(.+?)/`", cell)}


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


def cpp_problems(root: Path, ranks: dict[str, int]) -> Iterator[str]:
    homes: dict[str, Path] = {}
    for path in sorted(path for path in root.glob("csrc/**/*") if path.suffix in (".cpp", ".h", ".cuh")):
        folder, shown = path.parent.relative_to(root / "csrc").as_posix(), path.relative_to(root)
        if folder not in ranks:
            yield f"{shown}: {UNLISTED}"
            continue
        for name in types_in(path.read_text()):
            if homes.setdefault(name, shown) != shown:
                yield f"{shown}: {name} is defined in {homes[name]} too"
        for number, line in enumerate(path.read_text().splitlines(), 1):
            include = re.match(r'\s*#\s*include\s*["<]([^">]+)/', line)
            if include and (".." in include[1] or ranks.get(include[1], 0) > ranks[folder]):
                yield f"{shown}:{number}: {folder}/ may not include {include[1]}/, which is not above it"
            if re.search(rf'"{PACKAGE}\.(_[a-z]|passes)', line) and path.name != "package.h":
                yield f"{shown}:{number}: only python/package.h may name a module of the package"


def module_at(path: PurePath) -> str:
    return ".".join(path.with_suffix("").parts).removesuffix(".__init__")


def imports_in(path: Path, modules: dict[str, Path]) -> Iterator[tuple[int, str]]:
    """Lines and modules. Ruff forbids relative imports."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from ((node.lineno, alias.name) for alias in node.names if alias.name in modules)
        elif isinstance(node, ast.ImportFrom) and node.module in modules:
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                if name != f"{PACKAGE}._C":
                    yield node.lineno, name if name in modules else node.module


def python_problems(root: Path, ranks: dict[str, int]) -> Iterator[str]:
    paths = [path.relative_to(root) for path in sorted(root.glob(f"{PACKAGE}/**/*.py"))]
    modules = {module_at(path): path for path in paths}
    needs: dict[str, set[str]] = {module: set() for module in modules}
    for module, path in modules.items():
        folder = path.parent.as_posix()
        if folder not in ranks:
            yield f"{path}: {UNLISTED}"
            continue
        for line, other in sorted(set(imports_in(root / path, modules))):
            needs[module].add(other)
            if ranks.get(modules[other].parent.as_posix(), 0) > ranks[folder]:
                yield f"{path}:{line}: {folder}/ may not import {other}, which is not above it"
    try:
        graphlib.TopologicalSorter(needs).prepare()
    except graphlib.CycleError as error:
        cycle = error.args[1][::-1]
        yield f"{modules[cycle[0]]}: a cycle of imports: {' -> '.join(cycle)}"


def problems_in(root: Path) -> Iterator[str]:
    ranks = ranks_of(root)
    yield from cpp_problems(root, ranks)
    yield from python_problems(root, ranks)


if __name__ == "__main__":
    sys.exit("\n".join(problems_in(Path(sys.argv[1] if sys.argv[1:] else "."))) or None)

"""Finds what a Python file imports, without running it: a user's file for planning, and ours for the code lock."""

import ast
import os
from collections.abc import Container, Iterator
from functools import cache
from itertools import product
from pathlib import Path

from tuneproof.errors import InputError
from tuneproof.tasks.user.child.package import outermost_folder, package_folders


def user_imports(file: Path, must_parse: bool = True) -> dict[str, Path]:
    """Return the files beside a user's file, or in its package, that it imports, by their relative names."""
    try:
        folders = package_folders(file)
        starts = [file, *(start for folder in folders if (start := folder / "__init__.py").is_file())]
        within = outermost_folder(file)
        imported = {path for start in starts for path in with_imports(start, file.parent, within)} - {file}
    except SyntaxError as error:
        if not must_parse:
            return {}
        raise InputError(f"{error.filename}, line {error.lineno}: {error.msg}. Correct the Python there.") from None
    return {os.path.relpath(path, file.parent): path for path in sorted(imported)}


def imported_packages(file: Path) -> set[str]:
    return {parts[0] for level, parts in imports_of(file) if not level}


def imports_of(file: Path) -> list[tuple[int, list[str]]]:
    return _imports(file.read_bytes(), str(file))


def with_imports(start: Path, root: Path, within: Path, but: Container[Path] = ()) -> set[Path]:
    """Return a file and all below `within` that it imports. The search neither enters nor passes those in `but`."""
    # An absolute import names a module in `root`, or the package `within` itself.
    found, tried, waiting, tops = set(), {start}, [start], {root, within.parent}
    while waiting:
        found.add(file := waiting.pop())
        for level, parts in imports_of(file):
            origins = {file.parents[level - 1]} if 0 < level <= len(file.parents) else tops
            for origin, depth in product(origins, range(1, len(parts) + 1)):
                untried = _possible_files(origin, tuple(parts[:depth]), within) - tried
                tried |= untried
                waiting += [path for path in untried if path not in but and path.is_file()]
    return found


@cache
def _possible_files(origin: Path, parts: tuple[str, ...], within: Path) -> frozenset[Path]:
    """This is cached because making the same paths again took planning seconds. It does not look at the disk."""
    module = origin.joinpath(*parts)
    return frozenset(
        path for path in (module.with_suffix(".py"), module / "__init__.py") if path.is_relative_to(within)
    )


@cache
def _imports(source: bytes, filename: str) -> list[tuple[int, list[str]]]:
    """Return each import's number of leading dots, and its dotted name."""

    def names(node: ast.AST) -> Iterator[tuple[int, list[str]]]:
        if isinstance(node, ast.Import):
            yield from ((0, alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = node.module.split(".") if node.module else []
            yield from ((node.level, [*package, alias.name]) for alias in node.names)
        elif isinstance(node, ast.Call) and (name := _imported_by_call(node)):
            yield len(name) - len(name.lstrip(".")), name.lstrip(".").split(".")

    return [name for node in ast.walk(ast.parse(source, filename)) for name in names(node)]


def _imported_by_call(call: ast.Call) -> str | None:
    match call:
        case ast.Call(func=ast.Name(id=function) | ast.Attribute(attr=function), args=[ast.Constant(str(name)), *_]):
            is_a_name = all(map(str.isidentifier, name.lstrip(".").split(".")))
            return name if is_a_name and function in ("import_module", "__import__") else None
    return None

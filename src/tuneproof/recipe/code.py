"""Digests of code: a module together with everything nearby that it imports, found without running it."""

import ast
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from tuneproof.errors import InputError
from tuneproof.shipped import PACKAGE
from tuneproof.storage import digest


@cache
def own_code_digest(module: str, root: Path = PACKAGE.parent) -> str:
    """Of a tuneproof module. Comments, docstrings and layout do not count."""
    files = _with_imports(root.joinpath(*module.split(".")).with_suffix(".py"), root, within=root / "tuneproof")
    return digest({file.relative_to(root).as_posix(): _meaning(file.read_bytes()) for file in files})


def user_imports(file: Path, must_parse: bool = True) -> dict[str, Path]:
    """The files beside a user's file that it imports, by their relative names."""
    try:
        imported = _with_imports(file, file.parent, within=file.parent) - {file}
    except SyntaxError as error:
        if not must_parse:
            return {}
        raise InputError(f"{error.filename}, line {error.lineno}: {error.msg}. Correct the Python there.") from None
    return {path.relative_to(file.parent).as_posix(): path for path in sorted(imported)}


def imported_packages(file: Path) -> set[str]:
    return {parts[0] for level, parts in _imports(file.read_bytes(), str(file)) if not level}


def _with_imports(start: Path, root: Path, within: Path) -> set[Path]:
    found, waiting = set(), [start]
    while waiting:
        if (file := waiting.pop()) in found:
            continue
        found.add(file)
        for level, parts in _imports(file.read_bytes(), str(file)):
            origin = file.parents[level - 1] if 0 < level <= len(file.parents) else root
            for depth in range(1, len(parts) + 1):
                module = origin.joinpath(*parts[:depth])
                options = (module.with_suffix(".py"), module / "__init__.py")
                waiting += [path for path in options if path.is_relative_to(within) and path.is_file()]
    return found


@cache
def _imports(source: bytes, filename: str) -> list[tuple[int, list[str]]]:
    """Each import's number of leading dots, and its dotted name."""

    def names(node: ast.AST) -> Iterator[tuple[int, list[str]]]:
        if isinstance(node, ast.Import):
            yield from ((0, alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = node.module.split(".") if node.module else []
            yield from ((node.level, [*package, alias.name]) for alias in node.names)

    return [name for node in ast.walk(ast.parse(source, filename)) for name in names(node)]


class _WithoutDocstrings(ast.NodeTransformer):
    def visit_Expr(self, node: ast.Expr) -> ast.Expr | None:
        return None if isinstance(node.value, ast.Constant) else node


@cache
def _meaning(source: bytes) -> str:
    """The syntax tree without empty fields, which is where Python versions differ."""

    def plain(node: object) -> object:
        if isinstance(node, ast.AST):
            fields = {name: plain(value) for name, value in ast.iter_fields(node) if value is not None and value != []}
            return [type(node).__name__, fields]
        return [plain(item) for item in node] if isinstance(node, list) else repr(node)

    return digest(plain(_WithoutDocstrings().visit(ast.parse(source))))

"""Gives the code that a recipe names its identity, for planning and the workers. See CONTRIBUTING.md, "The code lock".

A recipe names its stage's worker and the built-in graders that it uses. Each is loaded by name, and counts with all
of tuneproof that it imports.
"""

import ast
import json
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel

from tuneproof.shipped import PACKAGE
from tuneproof.stages.imports import with_imports
from tuneproof.stages.recipes import CodeRecipe, Recipe
from tuneproof.storage import digest, file_digest
from tuneproof.tasks.graders.built_in import module_of

CODE_LOCK = Path(__file__).with_name("code-lock.json")
READING = PACKAGE / "stages" / "freezing.py"
"""The data stage's way to the readers. They count in no identity, because its recipe has the digest of their output."""
DIGITS = 16


class LockedFile(NamedTuple):
    """The starts of three digests of a source file, as it was at the last `make code-lock`."""

    content: str
    """Of its bytes, which saves parsing it."""
    meaning: str
    """Of its syntax tree, without comments and docstrings."""
    unchecked: str
    """Of the part of that tree which the golden runs did not execute."""


class CodeLock(NamedTuple):
    identities: dict[str, str]
    """The identity that each module has while the files that it imports are as locked."""
    files: dict[str, LockedFile]

    def identity(self, module: str) -> str:
        """Return the module's locked identity, or else a new one that stands for the edits since."""
        starts = map(name_of, _starts(module))
        if module in self.identities and not any(map(self.is_edited, {*starts, *self.files})):
            return self.identities[module]  # The usual case, in which nothing is parsed.
        return self.renewed(module) if self.edits(module) else self.identities[module]

    def renewed(self, module: str) -> str:
        return digest([self.identities.get(module), {name: meaning_of(name) for name in self.edits(module)}])

    def edits(self, module: str) -> set[str]:
        """Return the module's source files that are not as locked. For a new module, those are all."""
        return {name for name in source_files(module) if module not in self.identities or self.is_edited(name)}

    def is_edited(self, name: str) -> bool:
        locked, content = self.files.get(name), content_of(name)
        return not (locked and content and (content == locked.content or meaning_of(name) == locked.meaning))


@cache
def code_identity(module: str) -> str:
    """Return what a recipe holds in place of a module's source. It outlives the edits that change no result."""
    return read_code_lock().identity(module)


def grader_identity(name: str) -> str:
    return code_identity(module_of(name))


def is_as_planned(worker: str, recipe: Recipe) -> bool:
    """Tell whether the worker and the recipe's built-in graders still have the identities that it holds."""
    graders = [part for part in _parts(recipe) if isinstance(part, CodeRecipe) and part.code]
    return code_identity(worker) == recipe.code and all(grader_identity(each.name) == each.code for each in graders)


def _parts(value: object) -> Iterator[object]:
    yield value
    for part in dict(value).values() if isinstance(value, BaseModel) else value if isinstance(value, tuple) else ():
        yield from _parts(part)


def read_code_lock() -> CodeLock:
    stored = json.loads(CODE_LOCK.read_bytes())
    return CodeLock(stored["identities"], {name: LockedFile(*line.split()) for name, line in stored["files"].items()})


@cache
def source_files(module: str) -> set[str]:
    """Return the names of the files that count in a module's identity."""
    imported = (with_imports(start, PACKAGE.parent, PACKAGE, but=[READING]) for start in _starts(module))
    return {name_of(file) for files in imported for file in files}


def _starts(module: str) -> list[Path]:
    """Return the module's file, and for a trainer its method's. So that also counts in the proof of its training."""
    return [module_file(module), *PACKAGE.glob(f"methods/{module.rpartition('.')[2]}.py")]


def module_file(module: str) -> Path:
    return PACKAGE.parent.joinpath(*module.split(".")).with_suffix(".py")


def name_of(file: Path) -> str:
    return file.relative_to(PACKAGE).as_posix()


@cache
def content_of(name: str) -> str | None:
    return file_digest(PACKAGE / name)[:DIGITS] if (PACKAGE / name).is_file() else None


@cache
def meaning_of(name: str) -> str:
    return tree_digest(syntax_tree(PACKAGE / name))


def syntax_tree(file: Path) -> ast.AST:
    return _WithoutDocstrings().generic_visit(ast.parse(file.read_bytes()))


class _WithoutDocstrings(ast.NodeTransformer):
    def visit_Expr(self, node: ast.Expr) -> ast.Expr | None:
        return None if isinstance(node.value, ast.Constant) else node


def tree_digest(tree: ast.AST) -> str:
    """Return the digest of a syntax tree without its empty fields, which is where Python versions differ."""

    def plain(node: object) -> object:
        if isinstance(node, ast.AST):
            fields = {name: plain(value) for name, value in ast.iter_fields(node) if value is not None and value != []}
            return [type(node).__name__, fields]
        return [plain(item) for item in node] if isinstance(node, list) else repr(node)

    return digest(plain(tree))[:DIGITS]

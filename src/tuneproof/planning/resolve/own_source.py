"""Digests tuneproof's own source, so that planning drops what it has cached once the code that made it changes."""

from functools import cache

from tuneproof.shipped import PACKAGE
from tuneproof.stages.code_lock import module_file
from tuneproof.stages.imports import with_imports
from tuneproof.storage import digest, text_digest


@cache
def package_digest() -> str:
    """Return the digest of every source file. It parses none, so every plan can afford it."""
    return digest([text_digest(file) for file in sorted(PACKAGE.rglob("*.py"))])


def source_digest(module: str) -> str:
    """Return the digest of a module and what it imports, for what might come out otherwise if it were made again."""
    return digest([text_digest(file) for file in sorted(with_imports(module_file(module), PACKAGE.parent, PACKAGE))])

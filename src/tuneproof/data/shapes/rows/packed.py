"""Reads the list or object that a cell holds as text, for the readers of rows."""

import ast
import json
import re
import warnings
from typing import Any

from tuneproof.data.formats import limits

PYTHON_OBJECTS = re.compile(r"\s*(?:\[\s*)?\{'")
NUMPY_MARKS = re.compile(r"""('(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?)|(?<=\})(\s+)(?=\{)|array(?=\()|,\s*dtype=\w+""")
"""Matches a quoted text, which must stay as it is, a gap between objects, or numpy's words around a list."""
LONGEST_PYTHON_TEXT = 1_000_000


def unpacked(value: Any) -> Any:
    """Return the list or object in a cell that holds it as JSON text. Any other value is returned as it is."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    try:
        parsed = json.loads(value)
        json.dumps(parsed, ensure_ascii=False).encode()  # Half of a surrogate pair parses, but cannot be stored.
    except (ValueError, RecursionError):
        return value
    return value if limits.is_too_deep(parsed) else parsed


def unpacked_python(value: Any) -> Any:
    """Return what a cell holds as JSON text, or as the text that pandas writes for an object or a list of objects.

    A list that came from Arrow is in numpy's form: `[{...} {...}]`, or within an object `array([...], dtype=object)`.
    """
    if not (isinstance(value, str) and PYTHON_OBJECTS.match(value) and len(value) <= LONGEST_PYTHON_TEXT):
        return unpacked(value)
    literal = NUMPY_MARKS.sub(lambda mark: "," if mark[2] else mark[1] or "", value.strip())
    try:
        with warnings.catch_warnings(action="ignore"):
            parsed = unpacked(json.dumps(ast.literal_eval(literal)))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return value
    return value if isinstance(parsed, str) else parsed

"""Records which lines the golden runs execute, and digests the rest of a file, for which they cannot speak."""

import ast
import sys
import threading
from collections import defaultdict
from contextlib import contextmanager
from inspect import CO_OPTIMIZED

from tuneproof.stages.code_lock import syntax_tree, tree_digest

FUNCTIONS = ast.FunctionDef | ast.AsyncFunctionDef
IMPORTS = ast.Import | ast.ImportFrom


class Executed:
    """The lines that functions in a folder's files have executed in this process."""

    def __init__(self, folder):
        self.folder, self.lines = str(folder), defaultdict(set)

    @contextmanager
    def watching(self):
        def on_call(frame, event, argument):
            code = frame.f_code  # Only a function's is optimized, and not that of a module or a class.
            return on_line if code.co_filename.startswith(self.folder) and code.co_flags & CO_OPTIMIZED else None

        def on_line(frame, event, argument):
            self.lines[frame.f_code.co_filename].add(frame.f_lineno)
            return on_line

        before = sys.gettrace()
        threading.settrace(on_call)
        sys.settrace(on_call)
        try:
            yield
        finally:
            sys.settrace(before)
            threading.settrace(before)

    def unchecked(self, file):
        """Return the digest of a file without the statements that ran, and the imports that only those use.

        A statement stays if one within it stays. So does all outside functions: nothing shows who reads a constant.
        """
        tree = syntax_tree(file)
        _drop_executed(tree, self.lines[str(file)], is_in_function=False)
        used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
        for node in [node for node in tree.body if isinstance(node, IMPORTS)]:
            node.names = [alias for alias in node.names if (alias.asname or alias.name).partition(".")[0] in used]
        tree.body = [node for node in tree.body if not isinstance(node, IMPORTS) or node.names]
        return tree_digest(tree)


def _drop_executed(node, lines, is_in_function):
    """Remove the executed statements within a node. Return whether it ran, and none is left in it."""
    is_in_function = is_in_function or isinstance(node, FUNCTIONS)
    ran = any(getattr(part, "lineno", None) in lines for part in ast.walk(node))
    blocks = [getattr(node, field, []) for field in ("body", "orelse", "finalbody", "handlers", "cases")]
    for block in blocks:
        block[:] = [child for child in block if not _drop_executed(child, lines, is_in_function)]
    return is_in_function and ran and not any(blocks)

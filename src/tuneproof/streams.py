"""Standard output, for text that users wrote."""

import io
import sys


def tolerate_any_locale() -> None:
    """A name that the terminal's encoding lacks is escaped, and is no reason to crash."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")

"""Ends a process of users' code together with all that it has started."""

import os
import signal
from contextlib import suppress

import psutil


def kill_all(leader: int) -> None:
    """Kill the leader of a session, its descendants, and the orphans in its group. Call this before waiting for it."""
    with suppress(psutil.Error):
        for descendant in psutil.Process(leader).children(recursive=True):  # They may have groups of their own.
            with suppress(psutil.Error):
                descendant.kill()
    with suppress(ProcessLookupError, PermissionError):  # macOS gives the second for a group that has ended.
        os.killpg(leader, signal.SIGKILL)

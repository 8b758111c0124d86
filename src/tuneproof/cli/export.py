"""`tuneproof export` hands over a proved run as an adapter, a whole model or a GGUF file."""

import sys
from pathlib import Path

from tuneproof.errors import Exit, InputError
from tuneproof.export.card import gguf_scores
from tuneproof.export.folder import NotExported, write_export
from tuneproof.export.stored_run import Rejected, find_run
from tuneproof.records.concealing import concealed
from tuneproof.records.finding import Wanted


def export_run(
    wanted: Wanted,
    destination: Path,
    results: Path,
    merge: bool,
    base: Path | None,
    gguf_type: str | None = None,
    llama_cpp: Path | None = None,
) -> int:
    """Export the run with this name or folder."""
    if destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
        raise InputError(f"{destination}: it is there already and is not an empty folder. Name a new one.")
    try:
        run = find_run(results, wanted)
        scored = write_export(run, destination, merge, base, gguf_type, llama_cpp)
    except Rejected as rejection:
        print(f"error: nothing is exported, because {rejection}", file=sys.stderr)
        return Exit.REJECTED
    except NotExported as failure:
        return failure.exit
    print(f"Exported {run.result.entry.label} to {destination}")
    for measure, value in gguf_scores(concealed(run.record), scored) if scored else ():
        print(f"{measure}: {value}")
    return Exit.FINE

"""`tuneproof clean`."""

import sys
from pathlib import Path

import typer

from tuneproof.errors import InputError
from tuneproof.leaderboard.records import MANIFEST, pipeline_folders
from tuneproof.leaderboard.unused import remove_stage, size_on_disk, unused_stages


def remove_unused(results: Path, yes: bool) -> None:
    if (results / MANIFEST).exists():
        raise InputError(
            f"{results}: this is one pipeline's folder, but all share their stages. Name the one above it."
        )
    if not pipeline_folders(results):
        raise InputError(f"{results}: no manifest here says which stages are in use. Name another --results.")
    sizes = {folder: size_on_disk(folder) / 1e6 for folder in unused_stages(results)}
    for folder, size in sizes.items():
        print(f"{size:9.1f} MB  {folder}")
    print(f"{len(sizes)} unused stages, {sum(sizes.values()):.1f} MB.")
    if sizes and (yes or (sys.stdin.isatty() and typer.confirm("Remove them?"))):
        # Asked again, because a pipeline may have started while the question waited.
        removed = sum(remove_stage(folder) for folder in unused_stages(results) if folder in sizes)
        print(f"Removed {removed}." + (" The others are in use again." if removed < len(sizes) else ""))
    elif sizes:
        print("Nothing was removed. Add --yes to remove them.")

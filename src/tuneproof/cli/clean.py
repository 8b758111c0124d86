"""`tuneproof clean`."""

import shutil
import sys
from pathlib import Path

import typer
from filelock import Timeout

from tuneproof.errors import InputError
from tuneproof.leaderboard.records import MANIFEST, pipeline_folders, read_manifest
from tuneproof.stages.receipts import PREFIX, RECEIPT
from tuneproof.stages.store import Store, stage_lock


def unused_stages(results: Path) -> list[Path]:
    manifests = [read_manifest(folder) for folder in pipeline_folders(results)]
    used = {fingerprint[:PREFIX] for manifest in manifests for fingerprint in manifest.stages}
    return [folder for folder in Store(results) if folder.name[-PREFIX:] not in used]


def size_on_disk(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def remove_stage(folder: Path) -> bool:
    """False if a worker is busy with it."""
    try:
        with stage_lock(folder).acquire(timeout=0):
            # The receipt goes first, so that an interrupted removal leaves nothing that looks finished.
            (folder / RECEIPT).unlink(missing_ok=True)
            shutil.rmtree(folder)
            for link in filter(Path.is_symlink, folder.parent.glob(f"*-{folder.name[-PREFIX:]}")):
                link.unlink()
    except Timeout:
        return False
    return True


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

"""Finds and removes the stages that no pipeline's manifest names."""

import shutil
from pathlib import Path

from filelock import Timeout

from tuneproof.leaderboard.records import pipeline_folders, read_manifest
from tuneproof.recipe.stage import PREFIX, RECEIPT
from tuneproof.recipe.store import Store, stage_lock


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

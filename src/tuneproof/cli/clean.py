"""`tuneproof clean` removes the stages that no pipeline uses, but spares the adapters that records describe."""

import shutil
import sys
from collections.abc import Container
from pathlib import Path

import typer
from filelock import Timeout

from tuneproof.errors import InputError
from tuneproof.planning.resolve.lineage import Lineages
from tuneproof.proof.evidence import ADAPTER
from tuneproof.records.files import (
    MANIFEST,
    pipeline_folders,
    read_manifest,
    records_with_trainings,
    stored_recipe,
)
from tuneproof.stages.receipts import PREFIX, RECEIPT
from tuneproof.stages.store import Store, stage_lock
from tuneproof.workflow.named_stages import named_stages


def remove_unused(results: Path, yes: bool, superseded: bool = False) -> None:
    """List the unused stages and offer to remove them. With `superseded`, records protect no adapter."""
    if (results / MANIFEST).exists():
        raise InputError(
            f"{results}: this is one pipeline's folder, but all share their stages. Name the one above it."
        )
    if not pipeline_folders(results):
        raise InputError(f"{results}: no manifest here says which stages are in use. Name another --results.")
    named = named_stages(results)
    unused = _unused_stages(results, named)
    kept = {} if superseded else _described_adapters(results, unused, set(named))
    sizes = {folder: _megabytes(folder) for folder in unused if folder not in kept}
    for folder, file in named.items():
        print(f"Kept {folder}: {file} names it as an input, or a model that learnt from it.")
    for folder, why in kept.items():
        print(f"Kept {folder}: {why}.")
    if kept:
        print(f"{len(kept)} stages are kept, {sum(map(_megabytes, kept)):.1f} MB. Add --superseded to remove them too.")
    for folder, size in sizes.items():
        print(f"{size:9.1f} MB  {folder}")
    print(f"{len(sizes)} unused stages, {sum(sizes.values()):.1f} MB.")
    if sizes and (yes or (sys.stdin.isatty() and typer.confirm("Remove them?"))):
        # They are listed again, because a pipeline may have started while the question waited.
        unused = _unused_stages(results, named_stages(results))
        removed = sum(_remove_stage(folder) for folder in unused if folder in sizes)
        print(f"Removed {removed}." + (" The others are in use again." if removed < len(sizes) else ""))
    elif sizes:
        print("Nothing was removed. Add --yes to remove them.")


def _unused_stages(results: Path, named: Container[Path]) -> list[Path]:
    manifests = [read_manifest(folder) for folder in pipeline_folders(results)]
    used = {fingerprint[:PREFIX] for manifest in manifests for fingerprint in manifest.stages}
    return [folder for folder in Store(results) if folder.name[-PREFIX:] not in used and folder not in named]


def _described_adapters(results: Path, unused: list[Path], named: set[Path]) -> dict[Path, str]:
    """Return the unused stages needed to verify, export or import a recorded adapter, each with why it is kept."""
    store = Store(results)
    lineages = Lineages(store)
    adapters = {folder for folder in unused if (folder / ADAPTER).exists()}
    kept: dict[Path | None, str] = {}
    for (path, record), training in records_with_trainings(results):
        if record is None:
            # If not even its training can be told, it may be the record of any adapter.
            suspects = adapters & {training} if training else adapters
            stages = [stage for stage in unused if store.find(stored_recipe(stage).get("train")) in suspects]
            kept |= dict.fromkeys([*suspects, *stages], f"the record {path} is damaged, and may describe this run")
        elif training in adapters | named:
            kept[training] = f"the record {path} describes its adapter"
            for kind in ("prove", "eval"):
                kept[store.find(record.fingerprint(kind))] = f"it is needed to verify {record.label}"
            lineage = lineages.of(str(record.fingerprint("train")))
            kept = dict.fromkeys([*lineage.stages, *lineage.data], f"it tells what {record.label} trained on") | kept
    return {folder: kept[folder] for folder in unused if folder in kept}


def _megabytes(folder: Path) -> float:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / 1e6


def _remove_stage(folder: Path) -> bool:
    """Remove a stage and its links. Return False if a worker is busy with it."""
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

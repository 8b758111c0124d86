"""`tuneproof export`: finds a run, verifies it, and has a worker write and probe the model."""

import json
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

from tuneproof.errors import Exit, InputError, suggest
from tuneproof.leaderboard.board import build_leaderboard
from tuneproof.leaderboard.card import model_card
from tuneproof.leaderboard.records import pipeline_folders, read_manifest
from tuneproof.leaderboard.standing import Standing, standings
from tuneproof.leaderboard.verification import verify_entry
from tuneproof.proof.evidence import ADAPTER
from tuneproof.proof.weights import CONFIG
from tuneproof.runtime.locks import run_worker
from tuneproof.runtime.models import fetch, folder_digest
from tuneproof.stages.recipes import HubModel
from tuneproof.stages.store import Store


def export_run(run: str, target: Path, results: Path, merge: bool, base: Path | None, narrow: dict[str, Any]) -> int:
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"{target}: it is there already and is not an empty folder. Name a new one.")
    folder, standing = _find(run, results, narrow)
    label, record, training = standing.entry.label, standing.record, standing.training
    reasons = verify_entry(standing, Store(folder.resolve().parent)).reasons
    if standing.entry.skipped:
        raise InputError(f"{label}: its gate skipped it, so it has no adapter. Warm-start it, or remove `gate`.")
    if reasons or standing.entry.blocked:
        why = " ".join(map(str, reasons)) or "It builds on a rejected run."
        print(f"error: {label} is rejected, so it is not exported. {why}", file=sys.stderr)
        return Exit.REJECTED
    if standing.entry.role == "candidate":
        raise InputError(f"{label}: it did not win its sweep, so it has no test score. Give it a run of its own.")
    if not (record and record.scores and training and standing.path):
        raise InputError(f"{label}: its adapter or its score is not on this machine. Run the pipeline first.")
    model = _base_model(record.recipes["train"]["model"], training, base)
    board = build_leaderboard(folder).board
    row = next(row for row in board.rows if standing.path.name in row.records)

    target.resolve().parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".export-", dir=target.resolve().parent) as scratch:
        draft = Path(scratch, "model")
        arguments = [training, model, draft, record.recipes["eval"]["max_new_tokens"], "merged" if merge else "adapter"]
        if code := run_worker("tuneproof.workers.commands.export", *arguments):
            return code if code in (Exit.BAD_INPUT, Exit.REJECTED) else Exit.CRASH
        (draft / "README.md").write_text(model_card(record, row, board.split, merge), encoding="utf-8")
        shutil.copy(standing.path, draft / "tuneproof-record.json")
        draft.replace(target.resolve())
    print(f"Exported {label} to {target}")
    return Exit.FINE


def _find(run: str, results: Path, narrow: dict[str, Any]) -> tuple[Path, Standing]:
    stage = Path(run).resolve() if Path(run, "recipe.json").exists() else None
    folders = pipeline_folders(stage.parent.parent if stage else results)
    trained = [
        (folder, one) for folder in folders for one in standings(folder, read_manifest(folder)) if one.entry.train
    ]
    # By name, a sweep means its winner.
    matches = [
        (folder, one)
        for folder, one in trained
        if (one.training == stage if stage else one.entry.label.run == run and one.entry.role != "candidate")
        and all(value in (None, getattr(one.entry.label, key)) for key, value in narrow.items())
    ]
    if not matches:
        raise InputError(f"{results}: no current run matches {run!r}. {_remedy(run, [one for _, one in trained])}")
    if len({one.entry.train for _, one in matches}) > 1:
        listed = ", ".join(f"{folder.name}: {one.entry.label}" for folder, one in matches[:6])
        raise InputError(
            f"{run!r} matches {len(matches)} runs ({listed}). Add --task, --model or --seed, or name its folder."
        )
    # A sweep's winner comes after the candidates, and so stands for the folder that it shares with one of them.
    return matches[-1]


def _remedy(run: str, trained: list[Standing]) -> str:
    if not (names := {str(one.entry.label.run) for one in trained}):
        return "Run a pipeline first."
    return "Check --task, --model and --seed." if run in names else suggest(run, names)


def _base_model(identity: dict[str, str], training: Path, base: Path | None) -> Path:
    if "id" in identity:
        return fetch(HubModel(**identity))
    folder = base or Path(json.loads((training / ADAPTER / CONFIG).read_bytes())["base_model_name_or_path"])
    if not folder.is_dir() or folder_digest(folder) != identity["content"]:
        raise InputError(f"{folder}: this is not, or no longer, the model that the run trained. Name it with --base.")
    return folder.resolve()

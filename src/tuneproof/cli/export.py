"""`tuneproof export` finds a run, verifies it, has a worker write and probe the model, and adds its card."""

import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

from tuneproof.cli.stored_runs import Rejected, StoredRun, find_run
from tuneproof.errors import Exit, InputError
from tuneproof.export.card import gguf_scores, model_card
from tuneproof.export.llama_cpp import find_llama_cpp
from tuneproof.leaderboard.board import build_leaderboard
from tuneproof.leaderboard.schema import Conclusion, ScoreRow
from tuneproof.records.concealing import as_published, concealed
from tuneproof.runtime.locks import run_worker
from tuneproof.stages.handover import GGUF_RECORD, LOADING, ExportOrder, GgufOrder, GgufScore, Loading
from tuneproof.tasks.graders.built_in import LIKELIHOOD


def export_run(
    name: str,
    destination: Path,
    results: Path,
    merge: bool,
    base: Path | None,
    narrow: dict[str, Any],
    gguf_type: str | None = None,
    llama_cpp: Path | None = None,
) -> int:
    """Export the run with this name or folder. `narrow` holds the task, model and seed that were asked for."""
    if destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
        raise InputError(f"{destination}: it is there already and is not an empty folder. Name a new one.")
    try:
        run = find_run(name, results, narrow)
    except Rejected as rejection:
        print(f"error: nothing is exported, because {rejection}", file=sys.stderr)
        return Exit.REJECTED
    model, merge, usage = run.base_model(base), merge or gguf_type is not None, run.usage()

    destination.resolve().parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".export-", dir=destination.resolve().parent) as scratch:
        unfinished, order = Path(scratch, "model"), Path(scratch, "order.json")
        gguf = None if gguf_type is None else _gguf_order(run, gguf_type.upper(), llama_cpp, base, Path(scratch))
        ExportOrder(usage=usage, gguf=gguf).write(order)
        form = "merged" if merge else "adapter"
        arguments = [run.result.training, model, unfinished, run.max_new_tokens, form, order]
        if code := run_worker("tuneproof.workers.commands.export", *arguments):
            return code if code in (Exit.BAD_INPUT, Exit.REJECTED) else Exit.CRASH
        row, conclusion = _standing(run)
        record, scored = concealed(run.record), _published_score(run, unfinished / GGUF_RECORD) if gguf else None
        text = model_card(record, row, merge, usage, Loading.read(order.with_name(LOADING)), conclusion, scored)
        (card := unfinished / "README.md").write_text(text, encoding="utf-8")
        if run.result.record_path:
            record.write(unfinished / "tuneproof-record.json")
        for file in filter(Path.is_file, unfinished.rglob("*")):
            shutil.copymode(card, file)  # safetensors leaves its files to their owner, whatever the umask is.
        unfinished.replace(destination.resolve())
    print(f"Exported {run.result.entry.label} to {destination}")
    for measure, value in gguf_scores(record, scored) if scored else ():
        print(f"{measure}: {value}")
    return Exit.FINE


def _gguf_order(run: StoredRun, kind: str, llama_cpp: Path | None, base: Path | None, scratch: Path) -> GgufOrder:
    label, by_hand = run.result.entry.label, "Export it with --merge, and convert that folder yourself, unscored."
    if not (run.record.scores and run.data()):
        raise InputError(f"--gguf: the score or the test items of {label} are not on this machine. Run the pipeline.")
    if run.recipe["runtime"].get("vision"):
        raise InputError(f"--gguf: {label} reads images, and a GGUF file is scored only on text. {by_hand}")
    if run.recipe["grader"]["name"] == LIKELIHOOD:
        raise InputError(f"--gguf: llama-server gives no log-probs of a prompt, which `likelihood` needs. {by_hand}")
    programs = find_llama_cpp(kind, llama_cpp)
    return GgufOrder(type=kind, programs=programs, evaluation=run.evaluation(base, scratch, is_graded=True))


def _published_score(run: StoredRun, file: Path) -> GgufScore:
    """Give the items in a GGUF file's score the ids of the run's record, in place of the worker's plain hashes."""
    measured = GgufScore.read(file)
    published = measured.replace(scores=as_published(measured.scores, run.record, run.store))
    published.write(file)
    return published


def _standing(run: StoredRun) -> tuple[ScoreRow | None, Conclusion | None]:
    """Return the leaderboard's row that counts the run, and its task's conclusion. A superseded run has neither."""
    if not (run.result.is_current and (path := run.result.record_path)):
        return None, None
    board = build_leaderboard(path.parents[1]).board
    row = next((row for row in board.rows if path.name in row.records), None)
    return row, next((found for found in board.conclusions if row and found.task == row.task), None)

"""Writes the folder of `tuneproof export`: a worker saves and probes the model, and this adds its card and record."""

import shutil
import tempfile
from pathlib import Path

from tuneproof.errors import Exit
from tuneproof.export.card import model_card
from tuneproof.export.gguf import gguf_order, published_score
from tuneproof.export.stored_run import StoredRun
from tuneproof.leaderboard.board import build_leaderboard
from tuneproof.leaderboard.schema import Conclusion, ScoreRow
from tuneproof.planning.resolve.foreign import EXPORTED_RECORD
from tuneproof.records.concealing import concealed
from tuneproof.runtime.locks import run_worker
from tuneproof.stages.handover import GGUF_RECORD, LOADING, ExportOrder, GgufScore, Loading


class NotExported(Exception):
    """The worker failed, and has said why."""

    def __init__(self, code: int) -> None:
        self.exit = Exit(code) if code in (Exit.BAD_INPUT, Exit.REJECTED) else Exit.CRASH


def write_export(
    run: StoredRun, destination: Path, merge: bool, base: Path | None, gguf_type: str | None, llama_cpp: Path | None
) -> GgufScore | None:
    """Make `destination` appear whole or not at all. Return the GGUF file's score, if one was asked for."""
    model, merge, usage = run.base_model(base), merge or gguf_type is not None, run.usage()
    destination.resolve().parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".export-", dir=destination.resolve().parent) as scratch:
        unfinished, order = Path(scratch, "model"), Path(scratch, "order.json")
        gguf = None if gguf_type is None else gguf_order(run, gguf_type.upper(), llama_cpp, base, Path(scratch))
        ExportOrder(usage=usage, gguf=gguf).write(order)
        form = "merged" if merge else "adapter"
        arguments = [run.result.training, model, unfinished, run.max_new_tokens, form, order]
        if code := run_worker("export", *arguments):
            raise NotExported(code)

        row, conclusion = _standing(run)
        record = concealed(run.record)
        scored = published_score(run, unfinished / GGUF_RECORD) if gguf else None
        card = unfinished / "README.md"
        text = model_card(record, row, merge, usage, Loading.read(order.with_name(LOADING)), conclusion, scored)
        card.write_text(text, encoding="utf-8")
        if run.result.record_path:
            record.write(unfinished / EXPORTED_RECORD)
        for file in filter(Path.is_file, unfinished.rglob("*")):
            shutil.copymode(card, file)  # safetensors leaves its files to their owner, whatever the umask is.
        unfinished.replace(destination.resolve())
    return scored


def _standing(run: StoredRun) -> tuple[ScoreRow | None, Conclusion | None]:
    """Return the leaderboard's row that counts the run, and its task's conclusion. A superseded run has neither."""
    if not (run.result.is_current and (path := run.result.record_path)):
        return None, None
    board = build_leaderboard(path.parents[1]).board
    row = next((row for row in board.rows if path.name in row.records), None)
    return row, next((found for found in board.conclusions if row and found.task == row.task), None)

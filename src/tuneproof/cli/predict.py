"""`tuneproof predict` writes a file's rows again, each with a run's reply.

The prompts go to a worker in one file, and its replies come back in another, so that neither is ever all in memory.
"""

import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from tuneproof.config.pipeline import WORDS, Task
from tuneproof.data.cells import named
from tuneproof.data.example import IMAGES
from tuneproof.data.formats import limits
from tuneproof.data.formats.copying import UserFile, copy_with_column
from tuneproof.data.formats.files import WORKBOOKS, suffix_of
from tuneproof.errors import Exit, InputError
from tuneproof.export.new_rows import Preparation, RowReader
from tuneproof.export.stored_run import Rejected, StoredRun, find_run
from tuneproof.planning.resolve.preparing import locate_function
from tuneproof.records.finding import Wanted
from tuneproof.runtime.locks import run_worker
from tuneproof.stages.handover import ANSWERS, QUESTIONS, PredictOrder, Reply
from tuneproof.stages.payments import LEDGER, read_ledger
from tuneproof.stages.stage import BaselineStage, EvalStage
from tuneproof.storage import digest, file_digest, flush_to_disk

FLAWS = {
    "no prompt": "no reply, as there is no prompt",
    "too long": "no reply, as it and the prompt would pass the model's context",
    "cut off": "the reply was cut off at the run's `max_new_tokens`",
}


def predict_file(
    wanted: Wanted,
    file: Path,
    output: Path,
    results: Path,
    column: str,
    sheet: str | None,
    encoding: str | None,
    prepare: str | None,
    base: Path | None,
) -> int:
    """Write `output`, and return the exit code."""
    limits.check_file(file)
    _require_new(output, file)
    if sheet and suffix_of(file) not in WORKBOOKS:
        raise InputError(f"--sheet: {file} is no workbook. Remove it.")
    try:
        run = find_run(results, wanted, may_be_untrained=True, levels=[WORDS])
    except Rejected as rejection:
        print(f"error: {rejection}", file=sys.stderr)
        return Exit.REJECTED
    reader = RowReader(run, _named_preparation(prepare) if prepare else None)
    source, content = UserFile(file, reader.is_header, sheet, encoding), file_digest(file)
    _require_room_for(column, source)
    with _folders(output) as (batches, scratch):
        prompts = _write_questions(reader, source, scratch)
        stage = _stage(run, base, scratch)
        identity = digest([stage.recipe.fingerprint, run.record.scores and run.record.scores.adapter])
        if code := _answer(PredictOrder(stage=stage, prompts=prompts, batches=batches, identity=identity)):
            return code if code in (Exit.BAD_INPUT, Exit.REJECTED) else Exit.CRASH
        if file_digest(file) != content:
            raise InputError(f"{file} changed while its rows were answered. Run the same command again.")
        draft = scratch / f"draft{output.suffix}"
        copy_with_column(source, draft, column, (reply.text for reply in _replies(scratch)))
        flush_to_disk([draft])
        _require_new(output, file)
        draft.replace(output)
        _report(source, output, stage, scratch)
        shutil.rmtree(batches, ignore_errors=True)
    return Exit.FINE


def _require_new(output: Path, file: Path) -> None:
    if output.exists() or output.is_symlink():
        what = "the input" if output.exists() and output.samefile(file) else "there already"
        raise InputError(f"--output: {output} is {what}, and is never overwritten. Name a new file.")
    if suffix_of(output) != suffix_of(file):
        raise InputError(f"--output: it is written in the input's format. End its name in {suffix_of(file)}.")


def _named_preparation(name: str) -> Preparation:
    try:
        return Preparation(locate_function(name, Path.cwd()), Task.model_fields["time_limit"].default, [], {})
    except InputError as error:
        raise InputError(f"--prepare: {error}") from None


def _require_room_for(column: str, source: UserFile) -> None:
    try:
        names = source.table().names
    except InputError as error:  # A reader's remedy names the pipeline file's key.
        told, has_sheets, _ = str(error).partition("Name one with `sheet`")
        raise InputError(told + ("Name one with --sheet." if has_sheets else "")) from None
    if names is None:
        raise InputError(f"{source.path}: it has no rows. Put them under a header that names the columns.")
    if not column.strip():
        raise InputError("--column: it is blank. Give the new column a name.")
    if taken := named([column], names):
        raise InputError(f"{source.path}: it has a column {taken[0]!r} already. Name the new one with --column NAME.")


@contextmanager
def _folders(output: Path) -> Iterator[tuple[Path, Path]]:
    """Yield the folder of the finished batches, which stays while it has any, and within it one for this attempt."""
    folder = output.absolute().with_name(f".{output.name}.tuneproof")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / ".lock", fallback_to_soft=False).acquire(blocking=False)
    except Timeout:
        raise InputError(f"--output: another command is writing {output}. Wait for it, or name another file.") from None
    with lock:
        (folder / ".gitignore").write_text("*\n")
        for killed in folder.glob("attempt-*"):
            shutil.rmtree(killed, ignore_errors=True)
        try:
            with tempfile.TemporaryDirectory(prefix="attempt-", dir=folder) as scratch:
                yield folder, Path(scratch)
        finally:
            if not any(folder.glob("*.jsonl")):
                shutil.rmtree(folder, ignore_errors=True)


def _write_questions(reader: RowReader, source: UserFile, folder: Path) -> int:
    """Read every row, so that a bad one is refused before a model loads, and count those with a prompt."""
    prompts = 0
    with (folder / QUESTIONS).open("wb") as questions:
        for example in reader.examples(source.table(), source.path, folder / IMAGES):
            questions.write(example.line() if example else b"\n")
            prompts += example is not None
    if not prompts:
        raise InputError(f"{source.path}: no row has a prompt. Fill them in, or have `prepare` keep such rows.")
    return prompts


def _stage(run: StoredRun, base: Path | None, folder: Path) -> EvalStage | BaselineStage:
    """Return the stage that scored the run, with the new rows' folder in the place of its data."""
    stage = run.baseline(folder) if run.result.entry.role == "level" else run.evaluation(base, folder, is_graded=False)
    return stage.replace(inputs=stage.inputs | {"data": folder})


def _answer(order: PredictOrder) -> int:
    order.write(file := order.stage.folder / "order.json")
    if isinstance(order.stage, BaselineStage):
        return run_worker("predict_words", file, needs_trainers=False)
    code = run_worker("predict", file)
    for paid in read_ledger(order.stage.folder / LEDGER):
        print(paid, file=sys.stderr)
    return code


def _replies(folder: Path) -> Iterator[Reply]:
    with (folder / ANSWERS).open("rb") as lines:
        yield from map(Reply.model_validate_json, lines)


def _report(source: UserFile, output: Path, stage: EvalStage | BaselineStage, folder: Path) -> None:
    counts, first = Counter[str | None](), dict[str | None, str]()
    for (place, _), reply in zip(source.table().rows(), _replies(folder), strict=False):
        counts[reply.flaw] += 1
        first.setdefault(reply.flaw, place)
    for flaw, words in FLAWS.items():
        if count := counts[flaw]:
            more = f" and {count - 1:,} more" if count > 1 else ""
            print(f"warning: {source.path}, {first[flaw]}{more}: {words}.", file=sys.stderr)
    answered = counts[None] + counts["cut off"]
    print(f"Wrote {output}: {stage.label} answered {answered:,} of {counts.total():,} rows.")

"""Orders a GGUF file from the export's worker, and makes its score fit to publish, for folder.py."""

from pathlib import Path

from tuneproof.errors import InputError
from tuneproof.export.llama_cpp import find_llama_cpp
from tuneproof.export.stored_run import StoredRun
from tuneproof.records.concealing import as_published
from tuneproof.stages.handover import GgufOrder, GgufScore
from tuneproof.tasks.graders.built_in import LIKELIHOOD


def gguf_order(run: StoredRun, kind: str, llama_cpp: Path | None, base: Path | None, scratch: Path) -> GgufOrder:
    """Return what the worker needs to convert and score the run, or refuse a run that llama.cpp cannot score."""
    label, by_hand = run.result.entry.label, "Export it with --merge, and convert that folder yourself, unscored."
    if not (run.record.scores and run.data()):
        raise InputError(f"--gguf: the score or the test items of {label} are not on this machine. Run the pipeline.")
    if run.recipe["runtime"].get("vision"):
        raise InputError(f"--gguf: {label} reads images, and a GGUF file is scored only on text. {by_hand}")
    if run.recipe["grader"]["name"] == LIKELIHOOD:
        raise InputError(f"--gguf: llama-server gives no log-probs of a prompt, which `likelihood` needs. {by_hand}")
    programs = find_llama_cpp(kind, llama_cpp)
    return GgufOrder(type=kind, programs=programs, evaluation=run.evaluation(base, scratch, is_graded=True))


def published_score(run: StoredRun, file: Path) -> GgufScore:
    """Give the items in a GGUF file's score the ids of the run's record, in place of the worker's plain hashes."""
    measured = GgufScore.read(file)
    published = measured.replace(scores=as_published(measured.scores, run.record, run.store))
    published.write(file)
    return published

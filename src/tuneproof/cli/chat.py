"""`tuneproof chat` finds a run, verifies it, and hands the terminal to a worker that asks it as its evaluation did."""

import sys
import tempfile
from pathlib import Path

from tuneproof.errors import Exit, InputError
from tuneproof.export.stored_run import Rejected, find_run
from tuneproof.records.finding import Wanted
from tuneproof.runtime.locks import run_worker
from tuneproof.stages.handover import ChatOrder


def chat_with(
    wanted: Wanted, message: str | None, results: Path, keeps_history: bool, as_json: bool, base: Path | None
) -> int:
    """Have the run answer `message`, or else each line of standard input, and return the exit code."""
    try:
        run = find_run(results, wanted, may_be_untrained=True)
    except Rejected as rejection:
        print(f"error: {rejection}", file=sys.stderr)
        return Exit.REJECTED
    label = run.result.entry.label
    if run.recipe["runtime"].get("vision"):
        raise InputError(f"{label}: its task has images, which a line of text cannot hold. Use `tuneproof export`.")
    with tempfile.TemporaryDirectory(prefix="tuneproof-") as scratch:
        evaluation = run.evaluation(base, Path(scratch), is_graded=False)
        options = {"message": message, "keeps_history": keeps_history, "as_json": as_json}
        ChatOrder(evaluation=evaluation, usage=run.usage(), **options).write(order := Path(scratch, "order.json"))
        code = run_worker("chat", order)
    return code if code in (Exit.FINE, Exit.BAD_INPUT, Exit.REJECTED) else Exit.CRASH

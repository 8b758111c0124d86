"""`tuneproof.run`, `plan` and `scores`: the commands for a notebook or a script. The package loads this on demand."""

import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from tuneproof.cli.plan import estimated_plan, line_as_json
from tuneproof.errors import Exit, InputError
from tuneproof.leaderboard.board import build_leaderboard
from tuneproof.leaderboard.schema import ScoreRow
from tuneproof.planning.estimates import Estimate
from tuneproof.records.files import MANIFEST, pipeline_folders
from tuneproof.workflow.profiles import usual_site

AnyPath = str | os.PathLike[str]
ERROR = "error: "


def run(file: AnyPath, results: AnyPath = "results", only: str | Sequence[str] = ()) -> int:
    """Train, prove, evaluate and rank, as `tuneproof run` does. `only` takes patterns such as "sums/grpo".

    Return 0, or 3 if a run was rejected, which is a result. Bad input raises InputError, and a crash RuntimeError.
    """
    patterns = [only] if isinstance(only, str) else only
    flags = [f"--results={os.fspath(results)}", *(f"--only={pattern}" for pattern in patterns)]
    # In a process of its own, the command may handle signals, and a notebook sees its output as it comes.
    with subprocess.Popen(
        [sys.executable, "-P", "-m", "tuneproof", "run", *flags, "--", os.fspath(file)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        process_group=0,  # Otherwise an interrupt would reach it twice, which means "stop without saving".
    ) as command:
        errors = _echo(command)
    if command.returncode in (Exit.FINE, Exit.REJECTED):
        return command.returncode
    message = " ".join(errors) or f"`tuneproof run` ended with exit code {command.returncode}. See its output above."
    raise InputError(message) if command.returncode == Exit.BAD_INPUT else RuntimeError(message)


def _echo(command: "subprocess.Popen[str]") -> list[str]:
    """Print the command's output until it ends, and return its errors. Each interrupt is passed on to it."""
    assert command.stdout
    errors = []
    try:
        for line in command.stdout:
            print(line, end="", flush=True)
            if line.startswith(ERROR):
                errors.append(line.removeprefix(ERROR).strip())
    except KeyboardInterrupt:
        command.terminate()
        _echo(command)
        raise
    return errors


def plan(file: AnyPath, results: AnyPath = "results") -> pd.DataFrame:
    """Return a row for each stage, with the fields of `tuneproof plan --json`. Its estimate has columns of its own."""
    lines, _ = estimated_plan(Path(file), Path(results), usual_site())
    stages = list(map(line_as_json, lines))
    estimates = pd.DataFrame([stage.pop("estimate") or {} for stage in stages], columns=list(Estimate.model_fields))
    return pd.DataFrame(stages).join(estimates).astype({"seed": "Int64"})


def scores(results: AnyPath = "results") -> pd.DataFrame:
    """Return the `rows` of leaderboard.json, from the records, for every pipeline in `results` or for just that one."""
    if not (folders := pipeline_folders(Path(results))):
        raise InputError(f"{results}: no pipeline has left a {MANIFEST} here. Run one, or name another folder.")
    leaderboards = map(build_leaderboard, folders)
    rows = [{"pipeline": each.name, **row.model_dump()} for each in leaderboards for row in each.board.rows]
    return pd.DataFrame(rows, columns=["pipeline", *ScoreRow.model_fields]).astype({"rank": "Int64"})

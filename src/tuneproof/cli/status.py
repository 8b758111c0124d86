"""`tuneproof status` shows where each stage of a pipeline stands, and where its log is. It changes no result."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

from tuneproof.planning.plan import AN_ESTIMATE
from tuneproof.planning.planner import expand
from tuneproof.stages.attempts import failure_note, is_running
from tuneproof.stages.failure import LOG, Failure
from tuneproof.stages.stage import Stage
from tuneproof.streams import short_path
from tuneproof.workflow.profiles import read_profile


def show_status(file: Path, results: Path, as_json: bool, profile: str | None) -> None:
    plan = expand(file, results, read_profile(profile).site)
    lines = [(stage, _status(stage, state, plan.is_estimate(stage))) for stage, state in plan.states()]
    if as_json:
        print(json.dumps({"format": 1, "stages": [status for _, status in lines]}, indent=1))
        return
    width = max(len(plan.title(stage)) for stage, _ in lines)
    for stage, status in lines:
        log = short_path(Path(status["log"])) if status["log"] else ""
        note = AN_ESTIMATE if status["is_estimate"] else log
        print(f"{status['state']:<9}{plan.title(stage):<{width}}  {note}".rstrip())
        if status["message"]:
            print(f"{'':<9}{status['message']}")
    counts = Counter(status["state"] for _, status in lines)
    print("\n" + ", ".join(f"{count} {state}" for state, count in counts.items()))


def _status(stage: Stage, state: str, is_estimate: bool) -> dict[str, Any]:
    state, message = _last_attempt(stage) if state == "todo" else (state, None)
    log = stage.folder / LOG
    names = {"kind": stage.recipe.kind, **stage.label.model_dump(), "fingerprint": stage.recipe.fingerprint}
    return names | {
        "state": state,
        "is_estimate": is_estimate,
        "message": message,
        "path": str(stage.folder),
        "log": str(log) if log.exists() else None,
    }


def _last_attempt(stage: Stage) -> tuple[str, str | None]:
    with is_running(stage.folder) as is_taken:
        if is_taken:
            return "running", None
        if (state := stage.state()) != "todo":  # It has finished just now.
            return state, None
        try:
            return "failed", Failure.read(failure_note(stage.folder)).message
        except FileNotFoundError:
            return "waiting", None
        except ValueError:
            return "failed", "the worker could not write down why. The disk may be full."

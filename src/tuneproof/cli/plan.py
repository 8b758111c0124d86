"""`tuneproof plan`."""

import json
import re
from collections import Counter
from pathlib import Path
from typing import Any

from tuneproof.recipe.changes import Change, History
from tuneproof.recipe.store import Store
from tuneproof.workflow.launch import checked_plan

SHOWN = 12


def show_plan(file: Path, results: Path, as_json: bool) -> None:
    plan = checked_plan(file, results)
    history = History(Store(plan.results))
    stages = [(stage, state, history.changes(stage) if state == "todo" else []) for stage, state in plan.states()]
    if as_json:
        listed = [
            {
                "kind": stage.recipe.kind,
                **stage.label.plain(),
                "fingerprint": stage.recipe.fingerprint,
                "state": state,
                "path": str(stage.folder),
                "changed": [change.plain() for change in changes],
            }
            for stage, state, changes in stages
        ]
        print(json.dumps({"format": 1, "stages": listed}, indent=1))
        return
    model = None
    width = max(len(str(stage.label)) for stage, _, _ in stages)
    for stage, state, changes in stages:
        if stage.label.model != model:
            print(f"\n{(model := stage.label.model)}")
        why = "; ".join(map(_describe, changes))
        line = f"{state:<9}{stage.recipe.kind:<6}{stage.label!s:<{width}}  {stage.recipe.fingerprint[:SHOWN]}  {why}"
        print(line.rstrip())
    print("\n" + ", ".join(f"{count} {state}" for state, count in Counter(state for _, state, _ in stages).items()))


def _describe(change: Change) -> str:
    if _is_digest(change.before) and _is_digest(change.after):
        return f"{change.field} changed"
    return f"{change.field}: {json.dumps(change.before)} -> {json.dumps(change.after)}"


def _is_digest(value: Any) -> bool:
    return isinstance(value, str) and bool(re.fullmatch(r"[0-9a-f]{64}", value))

"""Writes tuned.toml when a pipeline's races are over: the same pipeline, with the winners' values and no budget."""

import os
import tomllib
from pathlib import Path
from typing import Any

import tomli_w

from tuneproof.config.loading import variants_of
from tuneproof.planning.plan import Plan
from tuneproof.storage import write_atomically

TUNED = "tuned.toml"
HEADING = "# The pipeline with the values that won its race. It has the same final recipes, and needs no budget.\n"
Table = dict[str, Any]


def write_tuned(plan: Plan, folder: Path) -> None:
    """Write it to the pipeline's folder of results. One that no longer says what the records show is removed."""
    if not plan.races or any(planned.race.ordered for planned in plan.races):
        if (folder / TUNED).is_file() and (folder / TUNED).read_bytes().startswith(HEADING.encode()):
            (folder / TUNED).unlink()
        return
    document = tomllib.loads(plan.text)
    del document["budget"]
    document["name"] = f"{plan.name}-tuned"
    document["relative_to"] = Path(os.path.relpath(plan.folder, folder.resolve())).as_posix()
    seeds = document.get("seeds", [0])
    document["runs"] = {name: _tuned_run(plan, name, table, seeds) for name, table in document["runs"].items()}
    # Unlike the records beside it, the file holds whatever paths, addresses and commands the pipeline does.
    if not (folder / ".gitignore").exists():
        write_atomically(folder / ".gitignore", f"/{TUNED}\n")
    write_atomically(folder / TUNED, HEADING + tomli_w.dumps(document))


def _tuned_run(plan: Plan, name: str, table: Table, usual_seeds: list[int]) -> Table:
    """What won on every task and model goes into the run's table, and the rest into its `cases`."""
    cases = []
    for planned in plan.races:
        if winner := planned.winners.get(name):
            values = variants_of(table, name)[winner.listed] | winner.values
            if "steps" in winner.values:
                values.pop("epochs", None)
            if not values.get("shots"):
                values.pop("shots_by", None)
            seeds = {} if winner.seeds == table.get("seeds", usual_seeds) else {"seeds": winner.seeds}
            cases.append(({"task": planned.label.task, "pipeline_model": planned.label.model}, values | seeds))
    if not cases:
        return table
    common = {key: value for key, value in cases[0][1].items() if all(own.get(key) == value for _, own in cases)}
    # A key that the method requires, such as a teacher, is never swept, so `common` is a whole table.
    differing = [where | {key: own[key] for key in own if key not in common} for where, own in cases if own != common]
    return common | ({"cases": differing} if differing else {})

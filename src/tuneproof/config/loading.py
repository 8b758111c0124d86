"""Reads a pipeline file, spells out its sweeps, and turns each mistake in it into one line. Planning starts here."""

import json
import math
import re
import tomllib
from itertools import chain, product
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from tuneproof.config.cases import CASES, case_tables
from tuneproof.config.competitors import PromptRun
from tuneproof.config.consistency import Variants, problems
from tuneproof.config.limits import MOST_CANDIDATES, sample_problems, size_problem
from tuneproof.config.pipeline import RUN_TABLES, AnyRun, Pipeline, Task
from tuneproof.data.formats.text import read_text
from tuneproof.data.sources import SOURCE_TABLES
from tuneproof.errors import InputError, suggest
from tuneproof.methods.registry import METHODS
from tuneproof.methods.sft import SELF
from tuneproof.proof.thresholds import Thresholds
from tuneproof.tasks.constraints import Constraint
from tuneproof.tasks.other_models import ClassifierTable, JudgeTable, Served, UnderTest
from tuneproof.tasks.user.code import COMMAND

HUB_ID = re.compile(r"\w[\w.-]*(/[\w.-]+)?(@[\w.-]+)?")
SETTINGS = {key for method in METHODS.values() for key in method.settings.model_fields}
SWEEPABLE = {*SETTINGS, "lora_rank", "lora_alpha", "reward", "epochs", "limit", "rounds", *PromptRun.model_fields}
SWEEPABLE -= {"method", "shuffle_rewards", "tasks", "stop", "seeds"}


def variants_of(table: Any, where: str) -> dict[str | None, Any]:
    """Return a table for each combination of listed values, by a name that spells it out, or with no list by None."""
    items = table.items() if isinstance(table, dict) else ()
    swept = {key: values for key, values in items if key in SWEEPABLE and isinstance(values, list) and values}
    if (count := math.prod(map(len, swept.values()))) > MOST_CANDIDATES:
        why = f"its lists make a sweep of {count:,} candidates, and the limit is {MOST_CANDIDATES:,}"
        raise InputError(f"{where}: {why}. List fewer values.")
    combinations = [dict(zip(swept, values, strict=True)) for values in product(*swept.values())]
    if len(combinations) == 1:
        return {None: table | combinations[0] if swept else table}
    public = _public_names(swept.get("reward", []))

    def spelt_out(key: str, value: Any) -> str:
        is_a_judge = key == "reward" and isinstance(value, dict) and "rubric" in value
        if is_a_judge or (key == "model" and not (isinstance(value, str) and HUB_ID.fullmatch(value))):
            return f"number {swept[key].index(value) + 1}"  # A folder or a server's address is not for publishing.
        if isinstance(value, dict):
            value = {public.get(name, name): weight for name, weight in value.items()}
        return json.dumps(public.get(value, value) if isinstance(value, str) else value, default=str)

    return {
        ", ".join(f"{key} = {spelt_out(key, value)}" for key, value in values.items()): table | values
        for values in combinations
    }


def _public_names(rewards: list[Any]) -> dict[str, str]:
    """Return other names for the rewards that must not be published: a command can hold a key, and a path a login.

    Each kind is numbered in the order of the file, as in "command 2" or "file 1:score".
    """
    listed = (name for reward in rewards for name in (reward if isinstance(reward, dict) else [reward]))
    names = dict.fromkeys(name for name in listed if isinstance(name, str))
    commands = [name for name in names if name.startswith(COMMAND)]
    paths = [name for name in names if name.startswith(("/", "~"))]
    public = {name: f"command {number}" for number, name in enumerate(commands, 1)}
    return public | {name: f"file {number}:{name.rpartition(':')[2]}" for number, name in enumerate(paths, 1)}


def pipeline_file(path: Path) -> Path:
    return path / "pipeline.toml" if path.is_dir() else path


def load_pipeline(path: Path) -> tuple[Pipeline, Variants]:
    """Return the pipeline, in which a swept run has its first values, and every variant of each run."""
    try:
        document = tomllib.loads(read_text(path))
    except ValueError as error:  # Beside its own errors, tomllib passes on that of an integer of thousands of digits.
        raise InputError(f"{path}: not valid TOML: {error}. Correct that line.") from None
    runs = document["runs"] if isinstance(document.get("runs"), dict) else {}
    runs = {name: _with_rounds(path, name, runs) for name in runs}
    cases = {name: table.pop(CASES) for name, table in runs.items() if isinstance(table, dict) and CASES in table}
    tables = {name: variants_of(table, f"{path}: runs.{name}") for name, table in runs.items()}
    firsts = {name: next(iter(options.values())) for name, options in tables.items()}
    pipeline = _validated(path, document | {"runs": firsts} if firsts else document)
    if problem := size_problem(pipeline, tables):
        raise InputError(f"{path}: {problem}")
    variants: dict[str, dict[str | None, AnyRun]] = {name: {None: run} for name, run in pipeline.runs.items()}
    for name, options in tables.items():
        if None not in options:
            alone = {key: _validated(path, document | {"runs": {name: table}}) for key, table in options.items()}
            variants[name] = {key: variant.runs[name] for key, variant in alone.items()}
    for name, listed in cases.items():
        for key, values in case_tables(
            listed, pipeline, name, None in tables[name], SWEEPABLE, f"{path}: runs.{name}.{CASES}"
        ):
            variants[name][key] = _validated(path, document | {"runs": {name: runs[name] | values}}).runs[name]
    if problem := next(chain(problems(pipeline, variants), sample_problems(pipeline, variants)), None):
        raise InputError(f"{path}: {problem}")
    return pipeline, variants


def _with_rounds(path: Path, name: str, runs: dict[str, Any]) -> Any:
    """Return a run's table, with `rounds` if it teaches itself. Another run or a model of that name goes first."""
    table = runs[name]
    if not (isinstance(table, dict) and (table.get("method"), table.get("teacher")) == ("sft", SELF)):
        return table
    is_taken = (SELF in runs and name != SELF) or (path.parent / SELF / "config.json").is_file()
    if is_taken and "rounds" in table:
        why = f"they are for a run that teaches itself, but here {SELF!r} names a run or a model's folder"
        raise InputError(f"{path}: runs.{name}.rounds: {why}. Rename that.")
    return table if is_taken else {"rounds": 1} | table


def _validated(path: Path, document: dict[str, Any]) -> Pipeline:
    try:
        return Pipeline.model_validate(document, strict=True)
    except ValidationError as error:
        # A misspelt key also shows up as a missing one, and is the better explanation.
        first = min(error.errors(), key=lambda detail: detail["type"] != "extra_forbidden")
        raise InputError(f"{path}: {_explain(first)}") from None


def _explain(detail: ErrorDetails) -> str:
    table, keys = _locate(detail["loc"])
    place, given = ".".join(keys), detail["input"]
    match detail["type"]:
        case "extra_forbidden":
            owners = [method for method, other in RUN_TABLES.items() if keys[-1] in other.model_fields]
            if owners and table in RUN_TABLES.values():
                return f"{place}: this key is for {' and '.join(owners)} runs only. Remove it."
            return f"{place}: unknown key. {suggest(keys[-1], table.model_fields)}"
        case "missing":
            return f"{place}: this key is required. Add it."
        case "union_tag_not_found":
            return f"{place}.method: this key is required. Choose from: {', '.join(RUN_TABLES)}."
        case "union_tag_invalid":
            return f"{place}.method: unknown method {given['method']!r}. {suggest(str(given['method']), RUN_TABLES)}"
        case "model_type" | "dict_type" | "model_attributes_type":
            return f"{place}: got {given!r}. Write it as a table, under [{place}]."
        case "less_than_equal":
            limit = detail["ctx"]["le"]
            shown = f"{limit:,}" if isinstance(limit, int) else f"{limit:g}"
            got = "it is too large" if table is Served else f"got {given!r}"
            return f"{place}: {got}, and the limit is {shown}. Lower it."
        case "too_long":
            limit = detail["ctx"]["max_length"]
            return f"{place}: it lists {len(given):,} values, and the limit is {limit:,}. List fewer."
    if table is Served:  # What was given may be a secret.
        return f"{place}: {detail['msg'].removeprefix('Value error, ')}. Correct it; a key goes in a variable only."
    return f"{place}: got {given!r}. {detail['msg'].removeprefix('Value error, ')}."


def _locate(location: tuple[Any, ...]) -> tuple[type[BaseModel], list[str]]:
    """Return the table that an error lies in, and its keys without the tags that pydantic adds for unions."""
    keys = [str(key) for key in location if key not in ("<name>", "<weights>", "<server>", "<classifier>", "<judge>")]
    if "<judge>" in location:
        return Served if "<server>" in location else JudgeTable, keys[:2] + keys[3:] if keys[0] == "runs" else keys
    match keys:
        case ["runs", name, _, "teacher" | "model" as role, key] if "<server>" in location:
            return Served, ["runs", name, role, key]
        case ["runs", name, _, "train", _, tag, *rest] if tag in SOURCE_TABLES:
            return SOURCE_TABLES[tag], ["runs", name, "train", *rest]
        case ["runs", name, _, "constraint", *rest] if rest:
            return Constraint, ["runs", name, "constraint", *rest]
        case ["runs", name, method, *rest] if method in RUN_TABLES:
            return RUN_TABLES[method], ["runs", name, *rest]
        case ["tasks", _, "under_test", _, *rest]:
            return (UnderTest if not rest else Served if "<server>" in location else ClassifierTable), keys
        case ["tasks", name, source, tag, *rest] if tag in SOURCE_TABLES:
            return SOURCE_TABLES[tag], ["tasks", name, source, *rest]
        case ["tasks", _, "constraint", _, *_]:
            return Constraint, keys
        case ["tasks", name, "baseline", _]:
            return Task, ["tasks", name, "baseline"]
        case ["tasks", _, *_]:
            return Task, keys
        case ["proof", _, *_]:
            return Thresholds, keys
    return Pipeline, keys

"""`tuneproof grade`: scores completions that were made elsewhere."""

import json
import math
import re
import sys
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from tuneproof.config.pipeline import Task
from tuneproof.data.example import Example, Message
from tuneproof.data.formats.files import open_table
from tuneproof.data.formats.table import Rows
from tuneproof.data.shapes.columns import TEXT_GRADERS
from tuneproof.data.shapes.rows.answers import hold_labels, references
from tuneproof.data.shapes.rows.dialects import as_turns
from tuneproof.data.shapes.rows.packed import unpacked
from tuneproof.errors import InputError
from tuneproof.planning.resolve.resolver import Resolver
from tuneproof.planning.resolve.task_code import TaskCode
from tuneproof.streams import harmless, print_json_lines
from tuneproof.tasks.contract import Episode, Scorer, StepInfo
from tuneproof.tasks.graders.built_in import built_in
from tuneproof.tasks.judge import JUDGE
from tuneproof.tasks.scoring import open_scorer

BATCH, LOOKED_AT = 64, 200
FLAGS = {"`executes_output = true`": "--executes-output", "`executes_output = false`": "--no-executes-output"}

NO_JUDGE = (
    "--grader: a judge must first pass its trial on a task's golds, so it grades only in a pipeline. Set "
    '`grader = { judge = MODEL, rubric = "..." }` on a task and use `tuneproof run`. For an adapter that was made '
    'elsewhere, add a run with `method = "import"`.'
)


class _FlagResolver(Resolver):
    """Finds a grader as for a pipeline file, but its errors speak of flags."""

    def error(self, key: str, message: str) -> InputError:
        for in_file, flag in FLAGS.items():
            message = message.replace(in_file, flag)
        return InputError(f"--grader: {message.replace('the pipeline file', 'the working folder')}")


def grade_file(file: Path, options: dict[str, Any], encoding: str | None) -> None:
    """Print each row of `file` with its score. `options` are keys of a task's table."""
    options = {key: value for key, value in options.items() if value is not None}
    if re.match(rf"\s*(\{{|{JUDGE}\s*($|[:=]))", options.get("grader", "")):
        raise InputError(NO_JUDGE)
    try:
        task = Task(train=str(file), **options)
    except ValidationError as error:
        detail = error.errors()[0]
        raise InputError(f"--{str(detail['loc'][0]).replace('_', '-')}: {detail['msg']}.") from None
    code = TaskCode("", task, _FlagResolver(Path.cwd() / "-"))
    grader = code.located(code.grader).get(code.grader.key, code.grader.name)
    known = built_in(task.grader_name)
    rows = open_table(file, lambda cells: "completion" in cells, encoding=encoding).rows()
    if "grader" not in options:
        rows = _doubting_lists(rows, file)
    needs_answer, takes_lists = bool(known and known.needs_answers), task.grader_name in TEXT_GRADERS
    episodes = (_episode(row, file, place, needs_answer, takes_lists) for place, row in rows)
    with open_scorer(grader, task.time_limit) as score:
        print_json_lines(_scored(episodes, score, file))


def _doubting_lists(rows: Rows, file: Path) -> Rows:
    """Refuse lists that look like sets of labels, since the default grader takes any one text of a list for right."""
    first = list(islice(rows, LOOKED_AT))
    listed = [
        row for _, row in first if isinstance(row.get("answer"), list) and len(references(row["answer"]) or ()) > 1
    ]
    has_listed_replies = any(isinstance(unpacked(_text(row.get("completion"))), list) for row in listed)
    remedy = "Give `--grader labels` if a reply must have them all, or `--grader exact` if any one is right."
    if has_listed_replies or hold_labels((row.get("answer") for _, row in first), None):
        raise InputError(f"{file}: the lists in 'answer' look like sets of labels. {remedy}")
    if listed:
        print(harmless(f"warning: {file}: any one text of a list in 'answer' counts. {remedy}"), file=sys.stderr)
    return chain(first, rows)


def _episode(row: dict[str, Any], file: Path, place: str, needs_answer: bool, takes_lists: bool) -> Episode:
    """If the grader `takes_lists`, an answer that is a list of texts means any of them."""
    listed = references(row.get("answer")) if takes_lists else None
    for key in ["completion", "answer"] if needs_answer else ["completion"]:
        if key not in row or (key == "answer" and (row[key] in (None, "") or listed == ())):
            raise InputError(f"{file}, {place}: there is no {key!r}. Give each line a `completion` and an `answer`.")
    choices = tuple(map(_text, row["choices"])) if isinstance(row.get("choices"), list) else ()
    prompt = Message(role="user", content=_text(row.get("prompt")))
    answer, *alternatives = listed or [_reply(row.get("answer")).strip()]
    example = Example(
        messages=(prompt,),
        answer=answer,
        alternatives=tuple(alternatives),
        target=answer,
        row=row,
        place=place,
        choices=choices,
    )
    return Episode.replying(example, _reply(row["completion"]))


def _reply(value: Any) -> str:
    """Return the reply in which a cell's turns end, also where they are saved as text. Any other cell is the reply."""
    match as_turns(value) if isinstance(value, str) else value:
        case [*_, {"role": "assistant", "content": str(reply)}] | {"role": "assistant", "content": str(reply)}:
            return reply
    return _text(value)


def _text(value: Any) -> str:
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False)
    return "" if value is None else str(value)


def _scored(episodes: Iterator[Episode], score: Scorer, file: Path) -> Iterator[dict[str, Any]]:
    while batch := list(islice(episodes, BATCH)):
        for episode, (value, timed_out) in zip(batch, score(batch, StepInfo()), strict=True):
            if value is not None and not math.isfinite(value):
                raise InputError(f"{file}, {episode.example.place}: the grader gave {value}. Make it return a number.")
            yield episode.example.row | {"score": value} | ({"timed_out": True} if timed_out else {})

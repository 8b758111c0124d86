"""Fills the templates of a pipeline's page, the index and `show`. Each is one file, for use offline."""

import base64
import hashlib
import json
import shlex
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from tuneproof.leaderboard.board import Leaderboard
from tuneproof.leaderboard.render import phrases, tables
from tuneproof.leaderboard.render.page import charts, words
from tuneproof.leaderboard.render.page.curves import training_curves
from tuneproof.leaderboard.render.page.plots import COLOURS, Plot
from tuneproof.leaderboard.schema import LeaderboardData, RejectedRun, ScoreRow
from tuneproof.records.files import Record

FOLDER = Path(__file__).parent


class Part(NamedTuple):
    """The pictures and tables of one task."""

    section: tables.Section
    scores: list[charts.Bar]
    costs: list[charts.Bar]
    plots: list[Plot]


class Panel(NamedTuple):
    """The details of one run, which the page shows when the run is opened."""

    id: str
    title: str
    verdict: str
    row: ScoreRow | None
    records: dict[str, Record]
    curves: list[Plot]
    recipe: dict[str, str]


def render_page(leaderboard: Leaderboard) -> str:
    board = leaderboard.board
    with_model = phrases.has_several_models(board)
    methods = set(map(words.method_key, board.rows))
    return fill(
        "page.html",
        name=leaderboard.name,
        board=board,
        rejections=_rejections(board, with_model),
        parts={section.title: _part(leaderboard, section) for section in tables.sections(board)},
        panels={panel.id: panel for panel in _panels(leaderboard, with_model)},
        unscored=tables.unscored(board),
        others=tables.across_tasks(board) + tables.superseded(board),
        caption=phrases.caption(board),
        methods=[explained for method, explained in words.METHODS.items() if method in methods],
        named_model=lambda row: phrases.named_model(row, with_model),
        command=lambda row: wrong_answers_command(leaderboard, row, with_model),
    )


def wrong_answers_command(leaderboard: Leaderboard, row: ScoreRow, with_model: bool) -> str:
    """Return the command that shows a run's mistakes. No name can pass for a flag or for shell syntax in it."""
    flags = ["--wrong", "--results", f"results/{leaderboard.name}", "--task", row.task]
    if row.pipeline_model and with_model:
        flags += ["--model", row.pipeline_model]
    arguments = [*flags, "--", row.run] if row.run.startswith("-") else [row.run, *flags]
    return shlex.join(["tuneproof", "show", *arguments])


def render_items(
    title: str, summary: str, confusion: list[tables.TextTable], items: tables.TextTable, rivals: list[str]
) -> str:
    """Return the page of one run's replies. The last columns of `items` are a reply and a score for each rival."""
    return fill("items.html", name=title, summary=summary, confusion=confusion, items=items, rivals=rivals)


def fill(template: str, **values: Any) -> str:
    javascript = (FOLDER / "page.js").read_text(encoding="utf-8")
    page = (
        _templates()
        .get_template(template)
        .render(
            **values,
            style=Markup((FOLDER / "page.css").read_text(encoding="utf-8")),
            script=Markup(javascript),
            script_digest=base64.b64encode(hashlib.sha256(javascript.encode()).digest()).decode(),
        )
    )
    return page + "\n"


@cache
def _templates() -> Environment:
    templates = Environment(
        loader=FileSystemLoader(FOLDER),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(prose=_prose, percent="{:.1%}".format)
    templates.globals.update(
        words=words,
        method_words=words.method_words,
        colours=COLOURS,
        outcomes=phrases.OUTCOMES,
        is_recommended=phrases.is_recommended,
        measure_of=phrases.measure_of,
        models_sentence=phrases.models_sentence,
        scored_by=phrases.scored_by,
        warning_count=phrases.warning_count,
    )
    return templates


def _prose(text: str) -> Markup:
    """Return one of tuneproof's own sentences as HTML, with its code as code."""
    parts = enumerate(tables.CODE.split(text))
    return Markup().join(Markup("<code>{}</code>").format(part) if index % 2 else part for index, part in parts)


def _rejections(board: LeaderboardData, with_model: bool) -> dict[str, list[RejectedRun]]:
    """Return the rejected seeds, by the title of their run."""
    runs: dict[str, list[RejectedRun]] = {}
    for seed in board.rejected:
        runs.setdefault(_title(seed, with_model), []).append(seed)
    return runs


def _title(run: ScoreRow | RejectedRun, with_model: bool) -> str:
    variant = run.variant if isinstance(run, RejectedRun) else None
    return " · ".join(filter(None, [f"{run.task} / {run.run}", phrases.named_model(run, with_model), variant]))


def _part(leaderboard: Leaderboard, section: tables.Section) -> Part:
    task = charts.TaskCharts(leaderboard, section.rows)
    scores, costs = list(charts.score_bars(section.rows)), list(task.cost_bars())
    return Part(section, scores, costs, [*task.races(), *task.progress(), *task.examples()])


def _panels(leaderboard: Leaderboard, with_model: bool) -> Iterator[Panel]:
    runs: list[ScoreRow | RejectedRun] = [*leaderboard.board.rows, *leaderboard.board.rejected]
    for run in runs:
        names = run.records if isinstance(run, ScoreRow) else [str(run.record)]
        if not (records := {name: leaderboard.records[name] for name in names if name in leaderboard.records}):
            continue
        seed = "" if isinstance(run, ScoreRow) or run.seed is None else f" · seed {run.seed}"
        # A recipe knows a local model only by the digest of its files.
        model = {"model": run.model} if run.model else {}
        yield Panel(
            id=names[0],
            title=_title(run, with_model) + seed,
            verdict=run.verdict if isinstance(run, ScoreRow) else "rejected",
            row=run if isinstance(run, ScoreRow) else None,
            records=records,
            curves=list(training_curves(list(records.values()))),
            recipe=model | dict(_fields(records[names[0]].recipes)),
        )


def _fields(value: Any, name: str = "") -> Iterator[tuple[str, str]]:
    """Yield a recipe's settings under dotted names. Digests are cut short; the record has them whole."""
    if isinstance(value, dict):
        for key, inner in value.items():
            if key not in ("format", "kind"):
                yield from _fields(inner, f"{name}.{key}".lstrip("."))
    elif isinstance(value, str):
        yield name, value[:16] if len(value) == 64 and value.isalnum() else value
    elif value is not None:
        yield name, json.dumps(value, ensure_ascii=False)

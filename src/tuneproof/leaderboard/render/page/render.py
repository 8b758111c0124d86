"""Fills the templates of a pipeline's page, the index and `show`. Each is one file, for use offline."""

import base64
import hashlib
import json
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from tuneproof.leaderboard.board import Leaderboard
from tuneproof.leaderboard.render import tables
from tuneproof.leaderboard.render.page import charts, words
from tuneproof.leaderboard.render.page.answers import answers, recommended_row, wrong_answers_command
from tuneproof.leaderboard.render.page.curves import training_curves
from tuneproof.leaderboard.render.page.plots import Plot
from tuneproof.leaderboard.schema import LeaderboardData, RejectedRun, ScoreRow
from tuneproof.records.files import Record

FOLDER = Path(__file__).parent


class Part(NamedTuple):
    """The pictures and tables of one task, or of the average across tasks."""

    section: tables.Section
    scores: charts.BarChart
    lifts: charts.BarChart | None
    plots: list[Plot]
    warned: list[ScoreRow]
    example: ScoreRow | None
    """The page gives the command that shows this run's wrong answers."""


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
    with_model = tables.has_several_models(board)
    methods = set(map(words.method_key, board.rows))
    return fill(
        "page.html",
        name=leaderboard.name,
        board=board,
        models=list(dict.fromkeys(row.model for row in board.rows if row.model)),
        rejections=_rejections(board, with_model),
        conclusions=[(conclusion, answers(leaderboard, conclusion)) for conclusion in board.conclusions],
        caption=tables.caption(board),
        parts=[_part(leaderboard, section, with_model) for section in tables.sections(board)],
        transfer=tables.transfer(board),
        unscored=tables.unscored(board),
        superseded=tables.superseded(board),
        panels={panel.id: panel for panel in _panels(leaderboard, with_model)},
        methods=[explained for method, explained in words.METHODS.items() if method in methods],
        terms=words.TERMS,
        claims=words.CLAIMS,
        columns=words.COLUMNS,
        run_name=lambda row: tables.run_name(row, with_model),
        method_words=words.method_words,
        command=lambda row: wrong_answers_command(leaderboard, row, with_model),
    )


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
    templates.filters["prose"] = _prose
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
    return " · ".join(filter(None, [f"{run.task} / {run.run}", run.model if with_model else None, run.variant]))


def _part(leaderboard: Leaderboard, section: tables.Section, with_model: bool) -> Part:
    board, rows = leaderboard.board, [row for row in section.rows if isinstance(row, ScoreRow)]
    recommended = (recommended_row(board, each) for each in board.conclusions if each.task == section.title)
    return Part(
        section=section._replace(ranking=section.ranking._replace(warnings=())),
        scores=charts.score_chart(section.rows, with_model),
        lifts=charts.lift_chart(section.rows, with_model),
        plots=charts.TaskPlots(leaderboard, rows).plots() if rows else [],
        warned=[row for row in rows if row.warnings],
        example=(next(recommended, None) or rows[0]) if rows else None,
    )


def _panels(leaderboard: Leaderboard, with_model: bool) -> Iterator[Panel]:
    runs: list[ScoreRow | RejectedRun] = [*leaderboard.board.rows, *leaderboard.board.rejected]
    for run in runs:
        names = run.records if isinstance(run, ScoreRow) else [str(run.record)]
        if not (records := {name: leaderboard.records[name] for name in names if name in leaderboard.records}):
            continue
        seed = "" if isinstance(run, ScoreRow) or run.seed is None else f" · seed {run.seed}"
        # A recipe knows a local model only by the digest of its files. A teacher's row is listed under its student's.
        is_own_model = run.model and not (isinstance(run, ScoreRow) and run.role == "reference")
        model = {"model": str(run.model)} if is_own_model else {}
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

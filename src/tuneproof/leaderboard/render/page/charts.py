"""Chooses what the pictures of one task show, for render.py. plots.py lays them out."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tuneproof.config.pipeline import BASE
from tuneproof.leaderboard.board import Leaderboard
from tuneproof.leaderboard.render.page.plots import (
    Axis,
    LogAxis,
    Plot,
    Point,
    Series,
    labelled_plot,
    lift_axis,
    score_axis,
)
from tuneproof.leaderboard.render.page.words import method_words
from tuneproof.leaderboard.render.tables import LIMIT, has_several_models, lift_text, run_name, seconds_text
from tuneproof.leaderboard.schema import Average, ScoreRow
from tuneproof.leaderboard.stats.costs import work_unit


class Bar(NamedTuple):
    """One line of a chart that has a line for each run. Its places are in percent of the axis."""

    name: str
    detail: str
    text: str
    style: str
    low: float
    high: float
    dots: list[float]
    record: str | None = None
    warnings: int = 0


class BarChart(NamedTuple):
    axis: Axis
    bars: list[Bar]


def score_chart(rows: Sequence[ScoreRow | Average], with_model: bool) -> BarChart:
    """Draw each run's score as a bar, with a dot for each of several seeds."""
    seeds = [row.seed_scores if isinstance(row, ScoreRow) and len(row.seeds) > 1 else [] for row in rows]
    axis = score_axis(
        "Score: higher is better", [*(row.score for row in rows), *(score for scores in seeds for score in scores)]
    )
    bars = []
    for row, scores in zip(rows, seeds, strict=True):
        details = [method_words(row) if isinstance(row, ScoreRow) else None, row.model if with_model else None]
        low, high = sorted(map(axis.place, (0, row.score)))
        dots = list(map(axis.place, scores))
        bar = Bar(row.run, " · ".join(filter(None, details)), f"{row.score:.1%}", _style(row), low, high, dots)
        if isinstance(row, ScoreRow):
            bar = bar._replace(record=row.records[0], warnings=len(row.warnings))
        bars.append(bar)
    return BarChart(axis, bars)


def lift_chart(rows: Sequence[ScoreRow | Average], with_model: bool) -> BarChart | None:
    """Plot each lift with its interval, and also over any parent, because that is what the method added."""
    lifts = []
    for row in rows:
        if row.run != BASE and row.lift is not None and row.lift_interval:
            lifts.append((row, BASE, row.lift, row.lift_interval, row.lift_significant))
    for row in rows:
        if isinstance(row, ScoreRow) and row.parent_lift is not None and row.parent_lift_interval:
            lifts.append((row, str(row.parent), row.parent_lift, row.parent_lift_interval, row.parent_lift_significant))
    if not lifts:
        return None
    axis = lift_axis("Lift, in points", [end for *_, interval, _ in lifts for end in interval])
    bars = []
    for row, other, value, interval, is_sure in lifts:
        dot, low, high = map(axis.place, (value, *interval))
        detail = f"over {other}" + (f" · {row.model}" if with_model else "")
        style = _style(row) + ("" if is_sure else " unsure")
        bars.append(Bar(row.run, detail, f"{100 * value:+.1f}", style, low, high, [dot]))
    return BarChart(axis, bars)


def _style(row: ScoreRow | Average) -> str:
    return {None: "unranked", 1: "first"}.get(row.rank, "ranked")


class TaskPlots:
    """Each kind of plot is a method, which yields nothing if the task has no such results."""

    def __init__(self, leaderboard: Leaderboard, rows: Sequence[ScoreRow]) -> None:
        self.board, self.rows, self.with_model = leaderboard.board, rows, has_several_models(leaderboard.board)
        self.trained = [row for row in rows if row.total_seconds is not None]
        units = {work_unit(leaderboard.records[row.records[0]]) for row in self.trained}
        self.work_unit = " or ".join(sorted(units))
        self.colours = {(row.model, row.run): place for place, row in enumerate(rows)}
        """A run has one colour in all of its task's plots."""

    def plots(self) -> list[Plot]:
        return [*self.cost(), *self.progress(), *self.examples(), *self.forgetting()]

    def cost(self) -> Iterator[Plot]:
        if not self.trained:
            return
        has_work = all(row.work_seconds is not None for row in self.trained)
        unit = self.work_unit if has_work else "seconds"
        series = []
        for row in self.rows:
            if (cost := row.work_seconds if has_work else row.total_seconds) is not None:
                text = f"{seconds_text(cost)} {unit}"
            elif row.role in ("reference", "imported"):
                text = "not trained here, so it has no training cost"
            else:
                text = "no training" if row.seconds is None else "its cost is unknown"
            series.append(self._series(row, f"{row.score:.1%}, {text}", (cost, row.score)))
        title = f"Training {'work' if has_work else 'time'}, in {unit}"
        x = Axis(title, [0, *(each.point[0] or 0 for each in series)])
        caption = (
            "Higher and further left is better. The cost is one seed's, with the runs that it starts from or is taught "
            "by. A dashed line is a score with no training cost to show."
        )
        y = score_axis("Score", [row.score for row in self.rows])
        yield labelled_plot("Score against cost", caption, x, y, series)

    def progress(self) -> Iterator[Plot]:
        series = []
        for row in (row for row in self.rows if row.curve):
            line, last = [(point.work_seconds, point.score) for point in row.curve], row.curve[-1]
            text = f"{last.score:.1%} at step {last.step}, after {seconds_text(last.work_seconds)} {self.work_unit}"
            series.append(self._series(row, text, line[-1], line))
        if points := [point for each in series for point in each.line]:
            x = Axis(f"Training work, in {self.work_unit}", [0, *(work for work, _ in points)])
            caption = (
                "At any budget, the highest line is the best use of it. A line is the mean of the seeds, and starts "
                "after the work of the run's parents and teachers."
            )
            y = score_axis("Validation score", [score for _, score in points])
            yield labelled_plot("Validation score against cost", caption, x, y, series)

    def examples(self) -> Iterator[Plot]:
        """Draw a line for each sweep over `limit`, and for each combination of its other values."""
        lines: dict[tuple[str, int], list[Point]] = {}
        for candidate in self.board.sweeps:
            if candidate.task == self.rows[0].task and (limit := LIMIT.search(variant := candidate.variant or "")):
                others = LIMIT.sub("", variant).removeprefix(", ")
                name = run_name(candidate, self.with_model) + (f" ({others})" if others else "")
                colour = self.colours.get((candidate.model, candidate.run), 0)
                lines.setdefault((name, colour), []).append((int(limit[1]), candidate.validation_score))
        series = []
        for (name, colour), line in lines.items():
            line.sort()
            text = ", ".join(f"{score:.1%} with {count:,}" for count, score in line)
            series.append(Series(name, text, colour, line[-1], line))
        if points := [point for line in lines.values() for point in line]:
            x = LogAxis("Training examples at most, on a log scale", [count for count, _ in points])
            y = score_axis("Validation score", [score for _, score in points])
            caption = "Where a line still rises at its end, more examples are likely to help."
            best_first = sorted(series, key=lambda each: -each.point[1])
            yield labelled_plot("Score against examples", caption, x, y, best_first)

    def forgetting(self) -> Iterator[Plot]:
        """Yield a plot for each task in this one's `also_test`."""
        own = self.rows[0].task
        scores = {
            (score.task, score.model, score.run): score for score in self.board.transfer if score.trained_on == own
        }
        for task in dict.fromkeys(task for task, _, _ in scores):
            series = []
            for row in self.rows:
                there = scores.get((task, row.model, row.run))
                if there and there.lift is not None and there.lift_interval and row.lift is not None:
                    change = lift_text(there.lift, there.lift_interval, there.lift_significant)
                    text = f"{100 * row.lift:+.1f} here, {change} on {task}"
                    interval = [(end, row.lift) for end in there.lift_interval]
                    series.append(self._series(row, text, (there.lift, row.lift), interval))
            if points := [point for each in series for point in each.line]:
                x = lift_axis(f"Change on {task}, in points", [change for change, _ in points])
                y = lift_axis(f"Gain on {own}, in points", [gain for _, gain in points])
                caption = (
                    f"Both are against the untrained model. Left of zero, a run has lost skill at {task}, which it was "
                    "not trained on. A line is the 95% interval of that change."
                )
                yield labelled_plot(f"Gain against forgetting: {task}", caption, x, y, series)

    def _series(
        self, row: ScoreRow, text: str, point: tuple[float | None, float], line: Sequence[Point] = ()
    ) -> Series:
        return Series(run_name(row, self.with_model), text, self.colours[row.model, row.run], point, line)

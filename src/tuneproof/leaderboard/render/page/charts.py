"""Chooses what the pictures of one task show, for render.py. figures.html draws them."""

from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import NamedTuple

from tuneproof.leaderboard.board import Leaderboard
from tuneproof.leaderboard.render.page.plots import COLOURS, Axis, Line, LogAxis, Plot, Point
from tuneproof.leaderboard.render.phrases import has_several_models, measure_of, run_name, seconds_text
from tuneproof.leaderboard.render.tables import LIMIT
from tuneproof.leaderboard.schema import ScoreRow
from tuneproof.leaderboard.stats.costs import work_unit
from tuneproof.leaderboard.stats.races import standings


class Bar(NamedTuple):
    """One run's line in a chart of bars. Its places are in percent of the chart's width."""

    row: ScoreRow
    text: str
    low: float = 0
    high: float = 0
    dots: Sequence[float] = ()


def score_bars(rows: Sequence[ScoreRow]) -> Iterator[Bar]:
    """Yield each run's score, with a dot for each of several seeds."""
    axis = Axis("", [0, 1, *(score for row in rows for score in (row.score, *row.seed_scores))])
    for row in rows:
        low, high = sorted(map(axis.place, (0, row.score)))
        dots = list(map(axis.place, row.seed_scores)) if len(row.seeds) > 1 else []
        yield Bar(row, f"{row.score:.1%}", low, high, dots)


class TaskCharts:
    """The charts of a task's cost and tuning. Each yields nothing if the task has no such results."""

    def __init__(self, leaderboard: Leaderboard, rows: Sequence[ScoreRow]) -> None:
        self.board, self.rows, self.with_model = leaderboard.board, rows, has_several_models(leaderboard.board)
        self.trained = [row for row in rows if row.total_seconds is not None]
        units = {work_unit(leaderboard.records[row.records[0]]) for row in self.trained}
        self.work_unit = " or ".join(sorted(units))

    def cost_bars(self) -> Iterator[Bar]:
        """Yield each run's work, or if the record of one has none, each run's device time."""
        if not self.trained:
            return
        has_work = all(row.work_seconds is not None for row in self.trained)
        costs = [row.work_seconds if has_work else row.total_seconds for row in self.rows]
        most = max(cost or 0 for cost in costs) or 1
        for row, cost in zip(self.rows, costs, strict=True):
            if cost is not None:
                text = f"{seconds_text(cost)} {self.work_unit if has_work else 'seconds'}"
                yield Bar(row, text, high=round(100 * cost / most, 1))
            elif row.role in ("reference", "imported"):
                yield Bar(row, "not trained here")
            elif row.role == "level":
                yield Bar(row, "no language model")
            else:
                yield Bar(row, "no training" if row.seconds is None else "unknown")

    def progress(self) -> Iterator[Plot]:
        lines = []
        for row in (row for row in self.rows if row.curve):
            last = row.curve[-1]
            text = f"{last.score:.1%} at step {last.step}, after {seconds_text(last.work_seconds)} {self.work_unit}"
            points = [(point.work_seconds, point.score) for point in row.curve]
            lines.append(Line(run_name(row, self.with_model), f"{text}. {row.cost_caveat or ''}".strip(), points))
        if lines:
            x = Axis(f"Training work, in {self.work_unit}", [0, *(line.points[-1][0] for line in lines)])
            caption = (
                "At any budget, the highest line is the best use of it. A line is the mean of the seeds, and starts "
                "after the work of the runs that it builds on."
            )
            yield self._plot("Validation score against cost", caption, x, lines)

    def races(self) -> Iterator[Plot]:
        """Draw each trained run's race, with a line for each of its values. The winner's ends at its final training."""
        for name, race, standing in standings([each for each in self.board.races if each.task == self.rows[0].task]):
            points: dict[str, dict[int, list[float]]] = {}
            for result in race.results:
                candidate = result.candidate
                if candidate.run == standing.run and candidate.steps and result.score is not None:
                    by_steps = points.setdefault(str(candidate.replace(steps=0)), {})
                    by_steps.setdefault(candidate.steps, []).append(result.score)
            curves = {values: [(steps, fmean(own[steps])) for steps in sorted(own)] for values, own in points.items()}
            lines = [
                Line(values, f"{own[-1][1]:.1%} after {own[-1][0]:,} steps", own) for values, own in curves.items()
            ]
            if sum(len(line.points) for line in lines) > 1:
                x = LogAxis("Steps, on a log scale", [steps for line in lines for steps, _ in line.points])
                yield self._plot(f"The race of {name}", "A line ends where its values were stopped.", x, lines)

    def examples(self) -> Iterator[Plot]:
        """Draw a line for each sweep over `limit`, and for each combination of its other values."""
        sweeps: dict[str, list[Point]] = {}
        for candidate in self.board.sweeps:
            if candidate.task == self.rows[0].task and (limit := LIMIT.search(variant := candidate.variant or "")):
                others = LIMIT.sub("", variant).removeprefix(", ")
                name = run_name(candidate, self.with_model) + (f" ({others})" if others else "")
                sweeps.setdefault(name, []).append((int(limit[1]), candidate.validation_score))
        lines = [
            Line(name, ", ".join(f"{score:.1%} with {count:,}" for count, score in sorted(points)), sorted(points))
            for name, points in sweeps.items()
        ]
        if lines:
            counts = [count for line in lines for count, _ in line.points]
            x = LogAxis("Training examples at most, on a log scale", counts)
            caption = "Where a line still rises at its end, more examples are likely to help."
            yield self._plot("Score against examples", caption, x, lines)

    def _plot(self, title: str, caption: str, x: Axis, lines: list[Line]) -> Plot:
        """Return a plot of validation scores, with as many of the best lines as there are colours."""
        if len(lines) > COLOURS:
            caption += f" Only the best {COLOURS} of {len(lines)} are drawn."
        best = sorted(lines, key=lambda line: -line.points[-1][1])[:COLOURS]
        scores = [score for line in best for _, score in line.points]
        y = Axis(f"Validation score ({measure_of(self.rows)})", [0, *scores], "{:g}%", scale=100)
        return Plot(title, caption, x, y, best)

"""Plots what a run's trainer measured at each step, with a line for each seed, for render.py."""

import math
from collections.abc import Iterator, Sequence
from statistics import fmean

from tuneproof.leaderboard.render.page.plots import Axis, Plot, Point, Series, placed
from tuneproof.records.files import CURVE_POINTS, Record, TrainingSummary

MEASURES = {
    "reward": ("mean per sample", "Training tries to raise it."),
    "loss": ("no unit", "With a method that trains on its own samples, it need not fall."),
    "sft loss": ("nats per token", "Lower means a closer fit to the training answers."),
    "teacher gap": ("per token", "This is half the squared difference in log-probs. Lower is closer to the teacher."),
    "alignment coverage": ("share, 0 to 1", "This much of the student's text was matched with the teacher's tokens."),
    "alignment granularity": ("tokens per group", "At 1, student and teacher cut the text alike."),
    "value loss": ("no unit", "Lower means that the critic predicts the reward better."),
    "KL": ("nats per token", "This is how far the model has moved from where it started."),
    "gradient norm": ("no unit", "This is the size of the push on the weights."),
}
"""Each curve's unit and meaning, by its name, or where those depend on the method, by both."""


def training_curves(records: Sequence[Record]) -> Iterator[Plot]:
    """Yield a plot for each measure in the records of one run's seeds."""
    trained = [(record, record.training) for record in records if record.training]
    for name in dict.fromkeys(name for _, training in trained for name in training.curves):
        lines = {record.label.seed: line for record, training in trained if (line := _line(training, name))}
        if not lines:
            continue
        method = trained[0][0].recipes["train"]["settings"]["method"]
        unit, meaning = MEASURES.get(f"{method} {name}") or MEASURES.get(name.partition(":")[0], ("no unit", ""))
        points = [point for line in lines.values() for point in line]
        x = Axis("Training step", [0, *(step for step, _ in points)], least_step=1)
        y = Axis(f"{name} ({unit})", [0, *(value for _, value in points)], "{:g}")
        first, last = (fmean(line[end][1] for line in lines.values()) for end in (0, -1))
        seeds = ", as the mean of the seeds" if len(lines) > 1 else ""
        marks = [
            placed(Series(f"seed {seed}", "", colour, line[-1], line), x, y)
            for colour, (seed, line) in enumerate(lines.items())
        ]
        yield Plot(name, f"It starts at {first:.3g} and ends at {last:.3g}{seeds}. {meaning}", x, y, marks)


def _line(training: TrainingSummary, name: str) -> list[Point]:
    """Return a curve's points. Each is the mean over a span of steps, and stands at the last of them."""
    span = max(1, math.ceil(training.steps / CURVE_POINTS))
    values = enumerate(training.curves.get(name, []), 1)
    return [(min(index * span, training.steps), value) for index, value in values if value is not None]

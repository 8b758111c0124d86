"""Plots what a run's trainer measured at each step, with a line for each seed, for render.py."""

import math
from collections.abc import Iterator, Sequence

from tuneproof.leaderboard.render.page.plots import Axis, Line, Plot
from tuneproof.records.files import CURVE_POINTS, Record, TrainingSummary

GAP = "teacher gap"
MEANINGS = {
    "reward": ("mean per sample", "Training tries to raise it."),
    "loss": ("no unit", "With a method that trains on its own samples, it need not fall."),
    "sft loss": ("nats per token", "Lower means a closer fit to the training answers."),
    GAP: ("nats per token", "The KL between student and teacher. Lower is closer. The proof checks the first step's."),
    f"sampled {GAP}": (
        "per token",
        "Half the squared difference between the student's and the teacher's log-probs. Lower is closer. The proof "
        "checks the first step's.",
    ),
    "alignment coverage": ("share, 0 to 1", "This much of the student's text was matched with the teacher's tokens."),
    "alignment granularity": ("tokens per group", "At 1, student and teacher cut the text alike."),
    "value loss": ("no unit", "Lower means that the critic predicts the reward better."),
    "KL": ("nats per token", "How far the model has moved from where it started."),
    "gradient norm": ("no unit", "The size of the push on the weights."),
}
"""Each curve's unit and meaning, by its name, or where those depend on the method or OPD's estimator, by both."""


def training_curves(records: Sequence[Record]) -> Iterator[Plot]:
    """Yield a plot for each curve in the records of one run's seeds."""
    if not (trainings := {record.label.seed: record.training for record in records if record.training}):
        return
    recipe, notes = records[0].recipes["train"], next(iter(trainings.values())).notes
    method = recipe["settings"]["method"]
    # verl has only the sampled estimator, and so does not note it.
    is_sampled = method == "opd" and (recipe["backend"] == "verl" or notes.get("estimator") == "sampled")
    kind = "sampled" if is_sampled else method
    span = max(map(_span, trainings.values()))
    lines: dict[str, list[Line]] = {}
    for seed, training in trainings.items():
        for name, values in _curves(training, method).items():
            steps = (min(index * _span(training), training.steps) for index in range(1, len(values) + 1))
            if points := [(step, value) for step, value in zip(steps, values, strict=True) if value is not None]:
                text = f"from {points[0][1]:.3g} to {points[-1][1]:.3g}"
                lines.setdefault(name, []).append(Line(f"seed {seed}", text, points))
    for name, seeds in lines.items():
        unit, caption = MEANINGS.get(f"{kind} {name}") or MEANINGS.get(name.partition(":")[0], ("no unit", ""))
        if span > 1:
            caption += f" Each point is the mean of up to {span} steps."
        x = Axis("Training step", [0, *(line.points[-1][0] for line in seeds)], least_step=1)
        y = Axis(f"{name} ({unit})", [0, *(value for line in seeds for _, value in line.points)], "{:g}")
        yield Plot(name, caption, x, y, seeds)


def _span(training: TrainingSummary) -> int:
    """Return the number of steps that a point of its curves stands for."""
    return max(1, math.ceil(training.steps / CURVE_POINTS))


def _curves(training: TrainingSummary, method: str) -> dict[str, list[float | None]]:
    """Return the curves to draw. Where the loss is the teacher gap, it is drawn once, under that name."""
    if method != "opd" or (training.notes.get("estimator") != "full" and GAP in training.curves):
        return training.curves
    # Older records have the gap only for steps at which rounding parted it from the loss.
    return {GAP if name == "loss" else name: values for name, values in training.curves.items() if name != GAP}

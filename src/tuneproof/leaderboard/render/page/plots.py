"""Lays out a plot for charts.py and curves.py: its axes, its lines, and a label for every point.

Places are in percent of the plot, from its lower left corner, so that it fits any screen while its text keeps its size.
"""

import math
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

from rich.cells import cell_len

Point = tuple[float, float]

TICKS = 4
COLOURS = 8
"""page.css has this many colours for series."""
MOST_SERIES = 24
"""A plot has room to label this many, even if they all lie on one spot."""
WIDTH, HEIGHT = 240, 270
"""A plot's size in pixels on a small phone. Labels that are clear of each other there are so on any screen."""
LETTER_WIDTH, LABEL_HEIGHT, DOT_RADIUS = 7.3, 18, 6
FARTHEST_NAME = 60
"""If a name would stand more pixels than this from its point, all points get numbers, which the legend explains."""


class Axis:
    """An axis covers the values, from one round number to another. `form` prints a tick's value times `scale`."""

    def __init__(
        self, title: str, values: Sequence[float], form: str = "{:,g}", scale: float = 1, least_step: float = 0
    ) -> None:
        low, high = min(values), max(values)
        rough = max((high - low) / TICKS, least_step) or 0.01
        unit = 10 ** math.floor(math.log10(rough))
        step = next(size * unit for size in (1, 2, 5, 10) if size * unit >= rough * 0.8)
        first = math.floor(low / step + 1e-9)
        last = max(math.ceil(high / step - 1e-9), first + 1)
        self.title, self._low, self._span = title, first * step, (last - first) * step
        self.ticks = [
            (self._share(i * step), form.format(i * step * scale) if i else form.format(0).lstrip("+"))
            for i in range(first, last + 1)
        ]

    def place(self, value: float) -> float:
        return self._share(value)

    def _share(self, value: float) -> float:
        return round(100 * (value - self._low) / self._span, 1) + 0.0


class LogAxis(Axis):
    """An axis over positive values, from one power of ten to another."""

    def __init__(self, title: str, values: Sequence[float]) -> None:
        powers = list(map(math.log10, values))
        super().__init__(title, powers, "{:g}", least_step=1)
        self.ticks = [(place, f"{10 ** int(power):,}") for place, power in self.ticks]

    def place(self, value: float) -> float:
        return self._share(math.log10(value))


def score_axis(title: str, scores: Sequence[float]) -> Axis:
    return Axis(title, [0, *scores], "{:g}%", scale=100)


def lift_axis(title: str, lifts: Sequence[float]) -> Axis:
    return Axis(title, [0, *lifts], "{:+g}", scale=100)


class Series(NamedTuple):
    """What a plot shows of one run, in the units of the data."""

    name: str
    text: str
    """The legend gives this after the name."""
    colour: int
    point: tuple[float | None, float]
    """The label points here. With no x, the series is a level, which is drawn right across the plot."""
    line: Sequence[Point] = ()


class Label(NamedTuple):
    text: str
    x: float
    y: float
    is_before: bool
    """It ends at x, and otherwise it starts there."""

    @property
    def span(self) -> tuple[float, float]:
        width = 100 * (LETTER_WIDTH * cell_len(self.text) + 8) / WIDTH
        return (self.x - width, self.x) if self.is_before else (self.x, self.x + width)


class Mark(NamedTuple):
    """A series with its places."""

    name: str
    text: str
    colour: int
    x: float | None
    y: float
    line: list[Point]
    label: Label | None = None


class Plot(NamedTuple):
    title: str
    caption: str
    x: Axis
    y: Axis
    marks: list[Mark]
    is_numbered: bool = False


def placed(series: Series, x: Axis, y: Axis) -> Mark:
    across, up = series.point
    line = [(x.place(point[0]), y.place(point[1])) for point in series.line]
    place = None if across is None else x.place(across)
    return Mark(series.name, series.text, series.colour % COLOURS, place, y.place(up), line)


def labelled_plot(title: str, caption: str, x: Axis, y: Axis, series: Sequence[Series]) -> Plot:
    """Return a plot of the first series, each labelled with its name, or where names do not fit, with a number."""
    if len(series) > MOST_SERIES:
        caption += f" Only the best {MOST_SERIES} of {len(series)} are drawn."
    marks = [placed(each, x, y) for each in series[:MOST_SERIES]]
    if named := _with_labels(marks, [mark.name for mark in marks], FARTHEST_NAME):
        return Plot(title, caption, x, y, named)
    numbers = [str(number) for number in range(1, len(marks) + 1)]
    return Plot(title, caption, x, y, _with_labels(marks, numbers, math.inf), is_numbered=True)


def _with_labels(marks: list[Mark], texts: list[str], farthest: float) -> list[Mark]:
    """Give each mark the nearest free place for its text. Return nothing if one has none near enough."""
    labels: dict[int, Label] = {}
    # Points choose first, because a level's label can stand anywhere along it.
    for index, mark in sorted(enumerate(marks), key=lambda pair: pair[1].x is None):
        places = _places(mark, texts[index], farthest)
        if not (label := next((place for place in places if _is_free(place, marks, list(labels.values()))), None)):
            return []
        labels[index] = label
    return [mark._replace(label=labels[index]) for index, mark in enumerate(marks)]


def _places(mark: Mark, text: str, farthest: float) -> list[Label]:
    """Return the places for a mark's label, nearest first."""
    x = 100 if mark.x is None else mark.x
    gaps = range(0 if mark.x is None else DOT_RADIUS + 1, WIDTH, 12)
    places = []
    for rise, gap, is_before in product(range(HEIGHT, -HEIGHT - 1, -LABEL_HEIGHT // 2), gaps, (False, True)):
        distance = math.hypot(gap / 100 if mark.x is None else gap, rise)
        if distance <= farthest and (rise or not mark.line):  # Level with its point, it might hide its own line.
            across = x + 100 * (-gap if is_before else gap) / WIDTH
            places.append((distance, Label(text, round(across, 1), round(mark.y + 100 * rise / HEIGHT, 1), is_before)))
    return [label for _, label in sorted(places, key=lambda place: place[0])]


def _is_free(label: Label, marks: list[Mark], labels: list[Label]) -> bool:
    (left, right), height = label.span, 100 * (LABEL_HEIGHT - 0.5) / HEIGHT
    if left < 0 or right > 100 or not height / 2 <= label.y <= 100:
        return False
    dot_width, dot_height = 100 * DOT_RADIUS / WIDTH, 100 * DOT_RADIUS / HEIGHT
    hides_point = any(
        left - dot_width < mark.x < right + dot_width and abs(label.y - mark.y) < height / 2 + dot_height
        for mark in marks
        if mark.x is not None
    )
    return not hides_point and not any(
        abs(label.y - other.y) < height and other.span[0] < right and left < other.span[1] for other in labels
    )

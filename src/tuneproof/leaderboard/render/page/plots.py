"""Lays out a plot of lines, for charts.py and curves.py.

Places are in percent of the plot, from its lower left corner, so that it fits any screen while its text keeps its size.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

Point = tuple[float, float]

TICKS = 4
COLOURS = 8
"""page.css has this many colours for lines."""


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
        self.ticks = [(self._share(i * step), form.format(i * step * scale)) for i in range(first, last + 1)]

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


class Line(NamedTuple):
    name: str
    text: str
    """What the legend gives after the name."""
    points: Sequence[Point]
    """In the units of the data."""


class Plot(NamedTuple):
    title: str
    caption: str
    x: Axis
    y: Axis
    lines: Sequence[Line]

    def places(self, line: Line) -> list[Point]:
        return [(self.x.place(across), self.y.place(up)) for across, up in line.points]

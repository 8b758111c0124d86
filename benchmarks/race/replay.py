"""Audits the race's verdicts, by replaying it on the grids that train_grid.py has trained. It takes about 3 minutes.

    python benchmarks/race/replay.py [--replays 1000] [--first-seed 0]

A grid's items and seeds are the whole world, so the truth is known: a recipe's true score is its mean over them all.
Each replay draws a validation split, a test split and its seeds from that world, with replacement. The race's own
rules then order candidates, whose scores and times are looked up. The verdict is that of the leaderboard's statistics.
"""

import argparse
import json
from collections import defaultdict
from itertools import count
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np

from tuneproof.leaderboard.stats.statistics import Difference
from tuneproof.stages.race import Candidate, Entrant, Pace, Race, Result, Rules, Variant
from tuneproof.tuning.race import decide
from tuneproof.tuning.rates import prior_rate

WIDTH, ALPHA = 576, 32
DEFAULT_RATES = {"sft": 3e-4, "grpo": 5e-5}
MARGIN, TEST_ITEMS = 0.02, 500
BUDGET = 0.32
"""As a share of the grid's work."""


class Setting(NamedTuple):
    validation_items: int
    seeds: list[int]


SETTINGS = [Setting(200, [0, 1, 2]), Setting(100, [0, 1, 2]), Setting(200, [0]), Setting(100, [0])]


class Grid:
    """Every line of one task's file, by method, rate, steps and seed."""

    def __init__(self, file: Path) -> None:
        lines = [json.loads(line) for line in file.read_text().splitlines()]
        self.items = {
            (line["method"], line["rate"], line["steps"], line["seed"]): np.array(list(line["items"]), dtype=float)
            for line in lines
            if line["items"]
        }
        self.size, self.seeds = len(lines[0]["items"]), sorted({line["seed"] for line in lines})
        self.lengths = {
            method: sorted({line["steps"] for line in lines if line["method"] == method}) for method in DEFAULT_RATES
        }
        self.paces = {
            method: self._pace([line for line in lines if line["method"] == method]) for method in DEFAULT_RATES
        }
        self.recipes = sorted({(line["method"], line["rate"]) for line in lines})

    def _pace(self, lines: list[dict]) -> Pace:
        """Return the mean core-seconds of a step, of a set-up, and of scoring one item."""
        return Pace(
            step=sum(line["seconds"]["steps"] for line in lines) / sum(line["steps"] for line in lines),
            setup=fmean(line["seconds"]["set-up"] for line in lines),
            scoring=fmean(line["seconds"]["scoring"] / self.size for line in lines if line["items"]),
        )

    def final(self, method: str, rate: float | None, seed: int) -> np.ndarray:
        """A training that the proof rejected scores nothing."""
        return self.items.get((method, rate, self.lengths[method][-1], seed), np.zeros(self.size))

    def truth(self, method: str, rate: float | None) -> float:
        return fmean(self.final(method, rate, seed).mean() for seed in self.seeds)

    def work(self, validation_items: int) -> float:
        """Return the seconds of the grid as a user would run it: each rate and seed trained whole, and scored once."""
        return len(self.seeds) * sum(
            pace.setup + pace.step * self.lengths[method][-1] + pace.scoring * (validation_items + TEST_ITEMS)
            for method, _ in self.recipes
            for pace in [self.paces[method]]
        )


class Outcome(NamedTuple):
    is_worse: bool
    """The race's choice is truly over the margin below the grid's best."""
    has_a_worse_rate: bool
    """The same, of either method's winner against that method's best."""
    has_winner: bool
    is_false_winner: bool
    work: float
    """As a share of the grid's."""


def rules_for(grid: Grid, setting: Setting) -> Rules:
    """The steps are set, as in the grid, and the rates are left open."""
    test_share = TEST_ITEMS / setting.validation_items
    entrants = [
        Entrant(
            name=method,
            seeds=setting.seeds,
            variants={"": Variant(guess=pace_of(grid, method, setting), steps=lengths[-1], test_share=test_share)},
            prior=prior_rate(DEFAULT_RATES[method], WIDTH, ALPHA),
            shortest=lengths[0],
            continues=True,
        )
        for method, lengths in grid.lengths.items()
    ]
    return Rules(budget=BUDGET * grid.work(setting.validation_items), margin=MARGIN, entrants=entrants)


def pace_of(grid: Grid, method: str, setting: Setting) -> Pace:
    return grid.paces[method].replace(scoring=grid.paces[method].scoring * setting.validation_items)


def run_race(grid: Grid, setting: Setting, rules: Rules, validation: np.ndarray, drawn: dict[int, int]) -> Race:
    """`drawn` gives the grid's seed that stands for each of the race's."""
    results: list[Result] = []
    items: dict[Candidate, np.ndarray] = {}
    trained: dict[object, int] = {}
    race = decide(rules, None, results, items)
    for number in count(1):
        for candidate in race.ordered:
            # A rate beyond the grid's counts as rejected, and is paid for.
            if (key := (candidate.run, candidate.rate, candidate.steps, drawn[candidate.seed])) in grid.items:
                items[candidate] = grid.items[key][validation]
            pace, line = pace_of(grid, candidate.run, setting), (candidate.run, candidate.line)
            seconds = pace.setup + pace.scoring + pace.step * (candidate.steps - trained.get(line, 0))
            trained[line] = candidate.steps
            score = items[candidate].mean() if candidate in items else None
            results.append(Result(candidate=candidate, round=number, score=score, pace=pace, seconds=seconds))
        if not (race := decide(rules, race, results, items)).ordered:
            break
    return race


def replay(grid: Grid, setting: Setting, rules: Rules, random: np.random.Generator) -> Outcome:
    validation, test = (random.integers(grid.size, size=size) for size in (setting.validation_items, TEST_ITEMS))
    drawn: dict[int, int] = defaultdict(lambda: int(random.choice(grid.seeds)))
    race = run_race(grid, setting, rules, validation, drawn)
    rates, tables = {}, {}
    for standing in race.standings:
        assert standing.leader
        rates[standing.run] = rate = standing.leader.rate
        tables[standing.run] = np.array([grid.final(standing.run, rate, drawn[seed]) for seed in standing.seeds])
    leader, rival = sorted(tables, key=lambda run: -tables[run][:, test].mean())
    # With one seed, a verdict is about the adapters. With several, it is about the recipes.
    true = {run: table.mean() if len(table) == 1 else grid.truth(run, rates[run]) for run, table in tables.items()}
    has_winner = Difference([tables[leader][:, test]], [tables[rival][:, test]], is_paired=True).lift().low > 0
    best = {run: max(grid.truth(*recipe) for recipe in grid.recipes if recipe[0] == run) for run in rates}
    return Outcome(
        is_worse=max(best.values()) - grid.truth(leader, rates[leader]) > MARGIN,
        has_a_worse_rate=any(best[run] - grid.truth(run, rate) > MARGIN for run, rate in rates.items()),
        has_winner=has_winner,
        is_false_winner=has_winner and true[rival] >= true[leader],
        work=race.spent / grid.work(setting.validation_items),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--replays", type=int, default=1000)
    parser.add_argument("--first-seed", type=int, default=0)
    arguments = parser.parse_args()
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.replays)
    for file in sorted(Path(__file__).parent.glob("*.jsonl")):
        grid = Grid(file)
        print(f"\n{file.stem}:", ", ".join(f"{run} {rate:g} {grid.truth(run, rate):.1%}" for run, rate in grid.recipes))
        print("validation items, seeds:", ", ".join(Outcome._fields), "and the most work")
        for setting in SETTINGS:
            rules = rules_for(grid, setting)
            outcomes = np.array([replay(grid, setting, rules, np.random.default_rng(seed)) for seed in seeds])
            shares = " | ".join(f"{share:.1%}" for share in (*outcomes.mean(axis=0), outcomes[:, -1].max()))
            print(f"| {file.stem} | {setting.validation_items} | {len(setting.seeds)} | {shares} |")


if __name__ == "__main__":
    main()

"""Audits the race's verdicts, by replaying it on the grids that train_grid.py has trained. It takes about 3 minutes.

    python benchmarks/race/replay.py [--replays 1000] [--first-seed 0]

A grid's items and seeds are the whole world, so the truth is known: a recipe's true score is its mean over them all.
Each replay draws a validation split, a test split and its seeds from that world, with replacement. The race's own
rules then order candidates, whose scores and times are looked up. The verdict is that of the leaderboard's statistics.
"""

import argparse
import json
from collections import Counter, defaultdict
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np

from tuneproof.leaderboard.stats.statistics import Difference
from tuneproof.stages.race import Candidate, Entrant, Pace, Result, Rules, Variant
from tuneproof.tuning.race import decide
from tuneproof.tuning.rates import prior_rate

WIDTH, ALPHA = 576, 32
DEFAULT_RATES = {"sft": 3e-4, "grpo": 5e-5}
MARGIN, TEST_ITEMS = 0.02, 500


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
    regret: float
    """How far the true score of the race's choice is below the grid's best."""
    has_winner: bool
    is_false_winner: bool
    work: float
    """As a share of the grid's."""
    rates: dict[str, float | None]


def rules_for(grid: Grid, setting: Setting) -> Rules:
    """The budget is a third of the grid's work. The steps are set, as in the grid, and the rates are left open."""
    entrants = [
        Entrant(
            name=method,
            seeds=setting.seeds,
            variants={"": Variant(steps=lengths[-1], test_share=TEST_ITEMS / setting.validation_items)},
            prior=prior_rate(DEFAULT_RATES[method], WIDTH, ALPHA),
            shortest=lengths[0],
            continues=True,
        )
        for method, lengths in grid.lengths.items()
    ]
    paced = [
        entrant.replace(variants={"": entrant.variants[""].replace(guess=pace_of(grid, entrant.name, setting))})
        for entrant in entrants
    ]
    return Rules(budget=grid.work(setting.validation_items) / 3, margin=MARGIN, entrants=paced)


def pace_of(grid: Grid, method: str, setting: Setting) -> Pace:
    return grid.paces[method].replace(scoring=grid.paces[method].scoring * setting.validation_items)


def replay(grid: Grid, setting: Setting, rules: Rules, random: np.random.Generator) -> Outcome:
    validation, test = (random.integers(grid.size, size=size) for size in (setting.validation_items, TEST_ITEMS))
    drawn: dict[int, int] = defaultdict(lambda: int(random.choice(grid.seeds)))
    results: list[Result] = []
    items: dict[Candidate, np.ndarray] = {}
    race = decide(rules, None, results, items)
    while race.ordered:
        number = 1 + (results[-1].round if results else 0)
        for candidate in race.ordered:
            # A rate beyond the grid's counts as rejected, and is paid for.
            if (
                scores := grid.items.get((candidate.run, candidate.rate, candidate.steps, drawn[candidate.seed]))
            ) is not None:
                items[candidate] = scores[validation]
            same = [
                each.candidate
                for each in results
                if (each.candidate.run, each.candidate.line) == (candidate.run, candidate.line)
            ]
            pace = pace_of(grid, candidate.run, setting)
            seconds = (
                pace.setup
                + pace.scoring
                + pace.step * (candidate.steps - max((each.steps for each in same), default=0))
            )
            score = items[candidate].mean() if candidate in items else None
            results.append(Result(candidate=candidate, round=number, score=score, pace=pace, seconds=seconds))
        race = decide(rules, race, results, items)

    winners = {standing.run: standing for standing in race.standings if standing.leader and standing.seeds}
    rates = {run: standing.leader.rate for run, standing in winners.items() if standing.leader}
    tables = {
        run: np.array([grid.final(run, rates[run], drawn[seed]) for seed in winners[run].seeds]) for run in winners
    }
    leader, *rivals = sorted(tables, key=lambda run: -tables[run][:, test].mean())
    # With one seed, a verdict is about the adapters. With several, it is about the recipes.
    true = {run: table.mean() if len(table) == 1 else grid.truth(run, rates[run]) for run, table in tables.items()}
    has_winner = all(
        Difference([tables[leader][:, test]], [tables[rival][:, test]], is_paired=True).lift().low > 0
        for rival in rivals
    )
    return Outcome(
        regret=max(grid.truth(*recipe) for recipe in grid.recipes) - grid.truth(leader, rates[leader]),
        has_winner=has_winner,
        is_false_winner=has_winner and any(true[rival] >= true[leader] for rival in rivals),
        work=race.spent / grid.work(setting.validation_items),
        rates=rates,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--replays", type=int, default=1000)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--folder", type=Path, default=Path(__file__).parent)
    arguments = parser.parse_args()
    grids = {file.stem: Grid(file) for file in sorted(arguments.folder.glob("*.jsonl"))}
    for task, grid in grids.items():
        print(
            f"{task}:", ", ".join(f"{method} {rate:g} {grid.truth(method, rate):.1%}" for method, rate in grid.recipes)
        )
    print(
        "\n| Task | Validation items | `seeds` | Over 2 points worse | A winner | A false winner | Work, mean and most | Rates chosen |"
    )
    print("|---|---|---|---|---|---|---|---|")
    for task, grid in grids.items():
        for setting in SETTINGS:
            rules, seeds = (
                rules_for(grid, setting),
                range(arguments.first_seed, arguments.first_seed + arguments.replays),
            )
            outcomes = [replay(grid, setting, rules, np.random.default_rng(seed)) for seed in seeds]
            regrets, winners, false_winners, work, rates = zip(*outcomes, strict=True)
            chosen = Counter(f"{run} {rate:g}" for each in rates for run, rate in each.items())
            cells = [
                task,
                setting.validation_items,
                len(setting.seeds),
                f"{fmean(regret > MARGIN for regret in regrets):.1%}",
            ]
            cells += [f"{fmean(winners):.1%}", f"{fmean(false_winners):.1%}", f"{fmean(work):.1%}, {max(work):.1%}"]
            cells += [", ".join(f"{name}: {count / len(outcomes):.0%}" for name, count in sorted(chosen.items()))]
            print(f"| {' | '.join(map(str, cells))} |")


if __name__ == "__main__":
    main()

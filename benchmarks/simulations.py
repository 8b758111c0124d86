"""The leaderboard's statistics on simulated scores whose truth is known. It prints the tables of docs/statistics.md.

    python benchmarks/simulations.py [coverage] [widths] [ranks] [sweeps] [power] [collapse]

Everything is seeded, and tests/leaderboard/test_statistics.py repeats a part of each table with fewer trials.
"""

import sys
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri, stdtrit

from tuneproof.leaderboard.stats.statistics import (
    Difference,
    Luck,
    luck_margin,
    paired_lift,
    pooled_seed_variance,
    seeds_disagree,
    shared_ranks,
)

TRIALS = 1000


class Task(NamedTuple):
    """An item's score comes from the run's skill, the item's ease (sd 1), and noise of the seed's own on that item."""

    is_graded: bool = False
    base: float = 0.5
    """This is the base model's true score."""
    noise: float = 0.7
    changed: float = 1.0
    """Training changes the replies to this share of the items. On the others, every run scores as the base does."""

    @property
    def spread(self) -> float:
        """A graded score is the normal distribution function of the sum, which averages like one more unit of noise."""
        return float(np.sqrt(1 + self.noise**2 + self.is_graded))

    def scores(self, random: np.random.Generator, true_scores: np.ndarray, items: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the base's [items] scores, and [..., items] for adapters with these true scores on changed items."""
        skills = self.spread * ndtri(np.clip(np.append(true_scores, self.base), 1e-9, 1 - 1e-9))
        sums = skills[:, None] + random.normal(size=items) + self.noise * random.normal(size=(len(skills), items))
        scores = ndtr(sums) if self.is_graded else (sums > 0).astype(float)
        trained = np.where(random.random(items) < self.changed, scores[:-1], scores[-1])
        return scores[-1], trained.reshape(*true_scores.shape, items)


RIGHT_OR_WRONG, GRADED = Task(), Task(is_graded=True, noise=0.3)
COVERAGE_CASES = {
    "Right or wrong, 50% to 60%": (RIGHT_OR_WRONG, 0.6),
    "Right or wrong, 1% to 3%": (Task(base=0.01), 0.03),
    "Right or wrong, 1% to 98%": (Task(base=0.01), 0.98),
    "Right or wrong, 2% of replies change": (Task(changed=0.02), 0.8),
    "Graded, 50% to 60%": (GRADED, 0.6),
    "Graded, 1% to 3%": (GRADED._replace(base=0.01), 0.03),
    "Graded, 1% to 98%": (GRADED._replace(base=0.01), 0.98),
    "Graded, 95% to 98%": (GRADED._replace(base=0.95), 0.98),
    "Graded, 2% of replies change": (GRADED._replace(changed=0.02, noise=1.5), 0.8),
}
WIDTH_CASES = {
    "50% to 52%, little noise": (GRADED._replace(noise=0.05), 0.52),
    "50% to 60%": (GRADED, 0.6),
    "20% to 80%": (GRADED._replace(base=0.2), 0.8),
    "95% to 98%": (GRADED._replace(base=0.95), 0.98),
    "10% of replies change": (GRADED._replace(changed=0.1), 0.55),
}


def rate(trial: Callable[[np.random.Generator], object], trials: int) -> np.ndarray:
    random = np.random.default_rng(0)
    return np.mean(np.array([trial(random) for _ in range(trials)], float), axis=0)


def coverage(task: Task, score: float, items: int, seeds: int, seed_sd: float, trials: int = 2 * TRIALS) -> float:
    """Return how often the interval holds the recipe's true lift. `seed_sd` is what it would be at a score of 50%."""
    spread = seed_sd * np.sqrt(2 * np.pi)

    def trial(random: np.random.Generator) -> bool:
        adapters = ndtr(ndtri(score) * np.hypot(1, spread) + spread * random.normal(size=seeds))
        base, trained = task.scores(random, adapters, items)
        lift = paired_lift(trained - base)
        return lift.low <= task.changed * (score - task.base) <= lift.high

    return float(rate(trial, trials))


def parent_coverage(task: Task, items: int, seed_sd: float, trials: int = 2 * TRIALS) -> float:
    """Return how often the interval between two equal recipes, with three seeds each, holds 0."""

    def trial(random: np.random.Generator) -> bool:
        run, parent = task.scores(random, task.base + seed_sd * random.normal(size=(2, 3)), items)[1]
        return not Difference([run - parent], trained=2).lift().is_significant

    return float(rate(trial, trials))


def width(task: Task, score: float, seeds: int, items: int = 200, trials: int = TRIALS) -> float:
    """Return the mean ratio of the interval's width to that of a paired t interval over the items."""

    def trial(random: np.random.Generator) -> float:
        base, trained = task.scores(random, np.full(seeds, score), items)
        lift, by_item = paired_lift(trained - base), trained.mean(axis=0) - base
        return (lift.high - lift.low) / (2 * stdtrit(items - 1, 0.975) * by_item.std(ddof=1) / np.sqrt(items))

    return float(rate(trial, trials))


def ranks_of(runs: np.ndarray, is_corrected: bool = True) -> np.ndarray:
    """Return the rank of each run in [runs, seeds, items] scores."""
    order = np.argsort(-runs.mean(axis=(1, 2)), kind="stable")
    pooled = pooled_seed_variance([[run] for run in runs], [1])

    @cache
    def beats(better: int, worse: int) -> bool:
        difference = Difference([runs[order[better]] - runs[order[worse]]], trained=2 if is_corrected else 1)
        return difference.is_lead(len(runs), pooled) if is_corrected else difference.lift().low > 0

    return np.array(shared_ranks(runs.mean(axis=(1, 2))[order], beats))[np.argsort(order)]


def one_rank(task: Task, runs: int, items: int, seeds: int, seed_sd: Sequence[float], trials: int = TRIALS) -> float:
    """Return how often equal recipes all share the first rank. The runs take the values of `seed_sd` in turn."""

    def trial(random: np.random.Generator) -> bool:
        adapters = task.base + np.resize(seed_sd, runs)[:, None] * random.normal(size=(runs, seeds))
        return ranks_of(task.scores(random, adapters, items)[1]).max() == 1

    return float(rate(trial, trials))


def rank_power(runs: int, lead: float, items: int, seeds: int, seed_sd: float, trials: int = TRIALS // 5) -> np.ndarray:
    """Return how often one run that leads all the others has the first rank alone: uncorrected, and corrected."""

    def trial(random: np.random.Generator) -> list[bool]:
        adapters = 0.5 + lead * (np.arange(runs) == 0)[:, None] + seed_sd * random.normal(size=(runs, seeds))
        scores = RIGHT_OR_WRONG.scores(random, adapters, items)[1]
        return [ranks_of(scores, is_corrected)[1:].min() > 1 for is_corrected in (False, True)]

    return rate(trial, trials)


def sweep(
    task: Task, lifts: Sequence[float], items: tuple[int, int], seeds: int, seed_sd: float, trials: int = TRIALS
) -> np.ndarray:
    """Return how often the winner among candidates with these true lifts is significant: uncorrected, and corrected.

    `items` counts the validation and the test items.
    """

    def trial(random: np.random.Generator) -> list[bool]:
        adapters = task.base + np.array(lifts)[:, None] + seed_sd * random.normal(size=(len(lifts), seeds))
        validation = task.scores(random, adapters, items[0])[1].mean(axis=(1, 2))
        base, winner = task.scores(random, adapters[validation.argmax()], items[1])
        lucks = Luck(), Luck(len(lifts), luck_margin(validation))
        return [Difference([winner - base], luck=luck).lift().is_significant for luck in lucks]

    return rate(trial, trials)


def collapse(chance: float, items: int, trials: int = TRIALS) -> np.ndarray:
    """Return the shares of three-seed runs that are covered, split by a collapse from 80% to 5%, and flagged."""

    def trial(random: np.random.Generator) -> list[bool]:
        adapters = np.where(random.random(3) < chance, 0.05, 0.8)
        base, trained = RIGHT_OR_WRONG.scores(random, adapters, items)
        lift = paired_lift(trained - base)
        return [lift.low <= 0.3 - 0.75 * chance <= lift.high, np.ptp(adapters) > 0, seeds_disagree(trained)]

    return rate(trial, trials)


def table(headings: Sequence[object], rows: Iterable[Sequence[object]]) -> None:
    print("\n| " + " | ".join(map(str, headings)) + " |\n" + "|---" * len(headings) + "|")
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def span(shares: Iterable[float]) -> str:
    low, *_, high = sorted(shares)
    return f"{low:.1%} to {high:.1%}".replace("100.0% to ", "")


def change(shares: np.ndarray) -> str:
    return "{:.0%} → {:.0%}".format(*shares)


def coverage_table() -> None:
    sizes, designs = (14, 50, 200, 2000), [(1, 0), (3, 0), (3, 0.02), (3, 0.06)]
    rows = [
        [name, *(span(coverage(*case, items, *design) for design in designs) for items in sizes)]
        for name, case in COVERAGE_CASES.items()
    ]
    for name, task in {"Right or wrong": RIGHT_OR_WRONG, "Graded": GRADED}.items():
        spans = (span(parent_coverage(task, items, seed_sd) for _, seed_sd in designs[1:]) for items in sizes)
        rows.append([f"{name}, over a parent, 3 seeds", *spans])
    table(["Scores, from base to trained", *(f"{items:,} items" for items in sizes)], rows)


def widths_table() -> None:
    rows = ([name, *(f"{width(*case, seeds):.2f}" for seeds in (1, 3))] for name, case in WIDTH_CASES.items())
    table(["Graded scores", "1 seed", "3 seeds"], rows)


def ranks_table() -> None:
    designs = {
        "1 seed": (1, [0]),
        "3 seeds, no seed variance": (3, [0]),
        "3 seeds, sd 3 points": (3, [0.03]),
        "3 seeds, sd 6 points in every third run": (3, [0.06, 0, 0]),
    }
    counts, cases = (2, 3, 5, 10, 20), [(RIGHT_OR_WRONG, 50), (RIGHT_OR_WRONG, 1000), (GRADED, 200)]

    def worst(runs: int, seeds: int, seed_sd: Sequence[float]) -> str:
        trials = max(4 * TRIALS // runs, TRIALS // 2)
        return f"{min(one_rank(task, runs, items, seeds, seed_sd, trials) for task, items in cases):.1%}"

    rows = ([name, *(worst(runs, *design) for runs in counts)] for name, design in designs.items())
    table(["Equal runs", *(f"{runs} runs" for runs in counts)], rows)


def sweeps_table() -> None:
    counts, cases = (2, 4, 16), [(RIGHT_OR_WRONG, (100, 200)), (RIGHT_OR_WRONG, (200, 1000)), (GRADED, (200, 500))]

    def worst(count: int, seeds: int, seed_sd: float) -> str:
        shares = np.max([sweep(task, [0] * count, items, seeds, seed_sd) for task, items in cases], axis=0)
        return "{:.0%} → {:.1%}".format(*shares)

    rows = (
        [seeds, f"{100 * seed_sd:g}", *(worst(count, seeds, seed_sd) for count in counts)]
        for seeds, seed_sd in product((3, 1), (0, 0.02, 0.06))
    )
    table(["Seeds", "Seed sd, in points", *(f"{count} candidates" for count in counts)], rows)


def power_table() -> None:
    designs = [(200, 1, 0), (1000, 1, 0), (200, 3, 0.02), (1000, 3, 0.02)]
    headings = [f"{items:,} items, {seeds} seed{'s' if seeds > 1 else ''}" for items, seeds, _ in designs]
    leads = (
        [f"{100 * lead:g} points over {runs - 1}", *(change(rank_power(runs, lead, *design)) for design in designs)]
        for lead, runs in product((0.05, 0.1, 0.2), (2, 5, 20))
    )
    table(["Lead of one run", *headings], leads)
    shapes = {"all 4 candidates": [1, 1, 1, 1], "1 of 4": [1, 0, 0, 0], "the best of 4 even steps": np.arange(4) / 3}
    winners = (
        [
            f"{100 * lift:g} points for {name}",
            *(
                change(sweep(RIGHT_OR_WRONG, lift * np.array(shape), (200, items), *rest, 300))
                for items, *rest in designs
            ),
        ]
        for lift, (name, shape) in product((0.1, 0.2, 0.3), shapes.items())
    )
    table(["True lift in a sweep", *headings], winners)


def collapse_table() -> None:
    rows = ([f"{chance:.0%}", *(f"{share:.1%}" for share in collapse(chance, 200))] for chance in (0, 0.1, 0.2, 0.5))
    table(["Chance that a seed collapses", "Covered", "Some seeds collapse, but not all", "Flagged"], rows)


if __name__ == "__main__":
    tables = [coverage_table, widths_table, ranks_table, sweeps_table, power_table, collapse_table]
    for print_table in tables:
        if not sys.argv[1:] or print_table.__name__.removesuffix("_table") in sys.argv[1:]:
            print_table()

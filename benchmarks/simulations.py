"""The leaderboard's statistics on simulated scores whose truth is known. It prints the tables of benchmarks/README.md.

    python benchmarks/simulations.py [verdicts] [classes] [power] [cheaper] [coverage] [collapse] [require]

Everything is seeded, and tests/leaderboard/test_statistics.py repeats a part of each table with fewer trials.
"""

import sys
from collections.abc import Callable, Iterable, Sequence
from itertools import combinations, product
from typing import NamedTuple

import numpy as np
from scipy.special import expit, ndtr, ndtri

from tuneproof.leaderboard.run_scores import RunScores
from tuneproof.leaderboard.stats.comparisons import Contest
from tuneproof.leaderboard.stats.requirements import Requirement, rule
from tuneproof.leaderboard.stats.statistics import Difference, paired_lift, seeds_disagree
from tuneproof.records.files import ManifestEntry
from tuneproof.tasks.metrics import MACRO_F1, metric_value, one_items_reach, pseudo_values

TRIALS = 1000
CLASS_SHARES = np.array([0.64, 0.2, 0.16])
UNEQUAL = (0.06, 0, 0.02, 0.01, 0.04)
"""The runs take these seed sds in turn."""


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

    def truth(self, true_scores: np.ndarray) -> np.ndarray:
        return true_scores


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


class Classes(NamedTuple):
    """Three uneven classes, scored by macro-F1. A wrong reply names one of the two other classes."""

    def scores(self, random: np.random.Generator, accuracies: np.ndarray, items: int) -> tuple[None, np.ndarray]:
        gold, is_right = random.choice(3, items, p=CLASS_SHARES), RIGHT_OR_WRONG.scores(random, accuracies, items)[1]
        given = np.where(is_right, gold, (gold + random.integers(1, 3, is_right.shape)) % 3)
        return None, np.apply_along_axis(lambda replies: pseudo_values(MACRO_F1, gold, replies), -1, given)

    def truth(self, accuracies: np.ndarray) -> np.ndarray:
        right = accuracies[..., None] * CLASS_SHARES
        given = right + (1 - accuracies[..., None]) * (1 - CLASS_SHARES) / 2
        return (2 * right / (CLASS_SHARES + given)).mean(axis=-1)


KINDS = {"Right or wrong": RIGHT_OR_WRONG, "Graded": GRADED, "Macro-F1": Classes()}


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
    """Return how often the interval holds 0, for three seeds that on average add nothing to parents that vary much."""

    def trial(random: np.random.Generator) -> bool:
        parents = task.base + 0.06 * random.normal(size=3)
        run, parent = task.scores(random, np.array([parents + seed_sd * random.normal(size=3), parents]), items)[1]
        return not Difference([run], [parent], is_paired=True).lift().is_significant

    return float(rate(trial, trials))


def contest_of(scores: np.ndarray) -> tuple[Contest, list[RunScores]]:
    """Return the contest of [runs, seeds, items] scores, and its runs in the given order."""
    entries = (ManifestEntry.model_construct(role="ranked", eval=str(place)) for place in range(len(scores)))
    runs = [RunScores(entry, len(run), scores=dict(enumerate(run))) for entry, run in zip(entries, scores, strict=True)]
    return Contest(sorted(runs, key=lambda run: -run.score)), runs


def winner(contest: Contest) -> RunScores | None:
    leader, *rivals = contest.runs
    return leader if all(contest.beats(leader, rival) for rival in rivals) else None


def verdicts(task: Task | Classes, behind: Sequence[float], items: int, seeds: int, trials: int = TRIALS) -> np.ndarray:
    """Return three shares, for runs that are truly so far `behind`, and of which the first two are level.

    They are of the tables that name a winner, of the intervals that cover, and of the tables whose first rank holds
    the first run. With one seed, a run is its adapter, so it has no seed variance.
    """
    means = 0.6 - np.array(behind)

    def trial(random: np.random.Generator) -> list[float]:
        seed_sd = np.resize(UNEQUAL, len(means))[:, None] * (seeds > 1)
        adapters = means[:, None] + seed_sd * random.normal(size=(len(means), seeds))
        contest, runs = contest_of(task.scores(random, adapters, items)[1])
        truth = dict(zip(runs, task.truth(means), strict=True))
        pairs = ((contest.lift(a, b), truth[a] - truth[b]) for a, b in combinations(runs[: len(UNEQUAL)], 2))
        covered = np.mean([lift.low <= true <= lift.high for lift, true in pairs])
        return [winner(contest) is not None, covered, contest.standings[runs[0]].rank == 1]

    return rate(trial, trials)


def noisy_coverage(items: int, trials: int = 2 * TRIALS) -> float:
    """Return the coverage in the worst case for the pool: a run with a seed sd of 6 points, among four with none."""

    def trial(random: np.random.Generator) -> bool:
        adapters = 0.6 + np.array([0.06, 0, 0, 0, 0])[:, None] * random.normal(size=(5, 3))
        contest, runs = contest_of(RIGHT_OR_WRONG.scores(random, adapters, items)[1])
        return not contest.lift(runs[0], runs[1]).is_significant

    return float(rate(trial, trials))


def rare_class(metric: str, recalls: Sequence[Sequence[float]], items: int, trials: int = TRIALS) -> float:
    """Return the coverage for two adapters with these recalls, on classes of 75, 20 and 5%."""

    def replies(random: np.random.Generator, items: int) -> tuple[np.ndarray, np.ndarray]:
        gold = np.append([0, 1, 2], random.choice(3, items - 3, p=[0.75, 0.2, 0.05]))
        return gold, np.where(random.random((2, items)) < np.array(recalls)[:, gold], gold, gold == 0)

    gold, (ours, theirs) = replies(np.random.default_rng(1), 400_000)
    truth = metric_value(metric, gold, ours) - metric_value(metric, gold, theirs)

    def trial(random: np.random.Generator) -> bool:
        gold, runs = replies(random, items)
        step = max(one_items_reach(metric, gold, run) for run in runs)
        lift = Difference(*([pseudo_values(metric, gold, run)[None]] for run in runs), steps=[step]).lift()
        return lift.low <= truth <= lift.high

    return float(rate(trial, trials))


def power(runs: int, items: int, seeds: int, lead: float, trials: int = 2 * TRIALS) -> float:
    """Return how often a run that truly leads all others is named the winner.

    Items have an sd of 1.5 in logits, and a point is 1/17.5 of a logit. Three seeds have an sd of 2 points.
    """

    def trial(random: np.random.Generator) -> bool:
        points = lead * (np.arange(runs) == 0)[:, None] + 2 * (seeds > 1) * random.normal(size=(runs, seeds))
        chances = expit(points[..., None] / 17.5 + 1.5 * random.normal(size=items))
        contest, (best, *_) = contest_of((random.random(chances.shape) < chances).astype(float))
        return winner(contest) is best

    return float(rate(trial, trials))


def cheaper(task: Task | Classes, runs: int, items: int, seeds: int, gap: float, trials: int = TRIALS) -> float:
    """Return how often one of the cheaper runs, all `gap` behind, is found within a margin of 5 points."""
    grid = np.linspace(0, 0.6, 601)
    behind = np.interp(task.truth(np.array(0.6)) - gap, task.truth(grid), grid)

    def trial(random: np.random.Generator) -> bool:
        seed_sd = np.resize(UNEQUAL, runs)[:, None] * (seeds > 1)
        adapters = np.where(np.arange(runs), behind, 0.6)[:, None] + seed_sd * random.normal(size=(runs, seeds))
        contest, (best, *others) = contest_of(task.scores(random, adapters, items)[1])
        return contest.runs[0] is best and bool(contest.within(0.05, best, others))

    return float(rate(trial, trials))


def collapse(chance: float, items: int, trials: int = TRIALS) -> np.ndarray:
    """Return the shares of three-seed runs that are covered, split by a collapse from 80% to 5%, and flagged."""

    def trial(random: np.random.Generator) -> list[bool]:
        adapters = np.where(random.random(3) < chance, 0.05, 0.8)
        base, trained = RIGHT_OR_WRONG.scores(random, adapters, items)
        lift = paired_lift(trained - base)
        return [lift.low <= 0.3 - 0.75 * chance <= lift.high, np.ptp(adapters) > 0, seeds_disagree(trained)]

    return rate(trial, trials)


def passes(requirement: Requirement, lost: float, gained: float, items: int, trials: int = 4 * TRIALS) -> float:
    """Return how often `compare --require` passes an adapter that loses and gains an item with these chances."""

    def trial(random: np.random.Generator) -> list[bool]:
        drawn = random.choice([-1.0, 1.0, 0.0], (1, items), p=[lost, gained, 1 - lost - gained])
        return [rule(Difference([drawn.clip(0)], [(-drawn).clip(0)]), requirement, 0.02).outcome == "met"]

    return rate(trial, trials)[0]


def table(headings: Sequence[object], rows: Iterable[Sequence[object]]) -> None:
    print("\n| " + " | ".join(map(str, headings)) + " |\n" + "|---" * len(headings) + "|")
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def span(shares: Iterable[float]) -> str:
    low, *_, high = sorted(shares)
    return f"{low:.1%} to {high:.1%}".replace("100.0% to ", "")


def verdicts_table() -> None:
    fields = {
        "2 level runs": [0, 0],
        "3 level runs": [0] * 3,
        "5 level runs": [0] * 5,
        "20 level runs": [0] * 20,
        "2 level runs, and 3 that are 10 points behind": [0, 0, 0.1, 0.1, 0.1],
    }

    def row(name: str, seeds: int) -> list[object]:
        behind = fields[name]
        trials = 4 * TRIALS if any(behind) else 4 * TRIALS // min(len(behind), 8)
        cases = [verdicts(task, behind, items, seeds, trials) for task in KINDS.values() for items in (40, 200, 2000)]
        return [name, seeds, *map(span, np.transpose(cases))]

    rows = (row(*design) for design in product(fields, (1, 3)))
    table(["Runs", "Seeds", "A false winner", "Intervals that cover", "The first rank holds a given best run"], rows)
    print(f"\nOne noisy run among four steady ones is covered in {span(map(noisy_coverage, (40, 200, 2000)))}.")


def classes_table() -> None:
    cases = [
        [(0.85, 0.8, 0.2), (0.95, 0.9, 0)],
        [(0.75, 0.75, 0.9), (0.95, 0.95, 0.5)],
        [(0.9, 0.7, 0.9), (0.9, 0.7, 0.3)],
    ]
    sizes = (40, 100, 200, 2000)
    rows = (
        [metric, *(span(rare_class(metric, case, items) for case in cases) for items in sizes)]
        for metric in (MACRO_F1, "balanced_accuracy", "f1:2")
    )
    table(["Metric", *(f"{items:,} items" for items in sizes)], rows)


def power_table() -> None:
    designs = [(5, 200, 1, 10), (2, 200, 3, 10), (5, 200, 3, 10), (10, 200, 3, 10), (5, 1000, 3, 5)]
    table(["Runs", "Items", "Seeds", "True lead", "It wins"], ([*row, f"{power(*row):.0%}"] for row in designs))


def cheaper_table() -> None:
    def cell(runs: int, seeds: int) -> str:
        trials = 4 * TRIALS // min(runs, 8)
        return span(
            cheaper(task, runs, items, seeds, 0.051, trials) for task in KINDS.values() for items in (200, 2000)
        )

    table(["Runs", "1 seed", "3 seeds"], ([runs, cell(runs, 1), cell(runs, 3)] for runs in (2, 5, 20)))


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


def collapse_table() -> None:
    rows = ([f"{chance:.0%}", *(f"{share:.1%}" for share in collapse(chance, 200))] for chance in (0, 0.1, 0.2, 0.5))
    table(["Chance that a seed collapses", "Covered", "Some seeds collapse, but not all", "Flagged"], rows)


def require_table() -> None:
    cases: list[tuple[Requirement, float, float]] = [("better", 0.05, 0.05), ("better", 0.03, 0.08)]
    cases += [("no-worse", *pair) for pair in [(0.07, 0.05), (0.02, 0), (0.04, 0), (0.05, 0.05), (0.03, 0.08)]]
    sizes = (100, 200, 1000)
    rows = (
        [f"`{name}`", f"{lost:.0%}", f"{gained:.0%}", *(f"{passes(name, lost, gained, items):.1%}" for items in sizes)]
        for name, lost, gained in cases
    )
    table(["`--require`", "A loses", "A gains", *(f"{items:,} items" for items in sizes)], rows)


if __name__ == "__main__":
    tables = [verdicts_table, classes_table, power_table, cheaper_table, coverage_table, collapse_table, require_table]
    for print_table in tables:
        if not sys.argv[1:] or print_table.__name__.removesuffix("_table") in sys.argv[1:]:
            print_table()

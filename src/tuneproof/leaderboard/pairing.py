"""Finds the two runs that `compare` names, and pairs them on the test items that both have, by today's golds."""

from collections.abc import Container
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from tuneproof.errors import InputError
from tuneproof.leaderboard.items import NothingToCompare, ScoredRun, scored_runs
from tuneproof.leaderboard.regrading import Graded, OpenGrader, graded_like
from tuneproof.leaderboard.rows import comparison
from tuneproof.leaderboard.run_scores import ClassRows, RunScores, TaskRuns
from tuneproof.leaderboard.schema import Comparison
from tuneproof.leaderboard.slices import is_measured
from tuneproof.leaderboard.stats.comparisons import Contest
from tuneproof.leaderboard.stats.statistics import Difference
from tuneproof.records.finding import Listed, Wanted, find_by_name, likeliest_scores
from tuneproof.records.runs import RunResult
from tuneproof.records.scored_stages import stage_named


class ItemCounts(NamedTuple):
    """What became of the items of the two test sets."""

    paired: int
    regraded: int
    """Of the paired items, an earlier reply to this many was graded again."""
    only_a: int
    only_b: int
    trained_on: int
    """An imported run is known to have trained on these."""
    ungraded: int
    """These have changed, and today's grader cannot grade a stored reply."""


class Pair(NamedTuple):
    found: tuple[ScoredRun, ScoredRun]
    today: ScoredRun
    """A run with the test set, the golds and the grader that both are held to."""
    a: Graded
    b: Graded
    """Each has only the paired items and seeds."""
    counts: ItemCounts
    difference: Difference
    comparison: Comparison

    def on_items(self, ids: Container[str]) -> tuple[RunScores, RunScores, Comparison | None]:
        """Return both runs on some of the items, and their difference if the metric means anything there."""
        a, b = self.a.run.on_items(ids), self.b.run.on_items(ids)
        return a, b, comparison(a, b, _task_runs(self.today), Contest([a, b])) if is_measured(a) else None

    def on_all_seeds(self) -> Difference:
        """Return the difference with the seeds that only one run has. Each of A's is set against the mean of B's."""
        a, b = (found.run for found in self.found)
        if (len(a.scores), len(b.scores)) == (len(self.a.run.scores), len(self.b.run.scores)):
            return self.difference
        a, b = a.on_items(self.a.items), b.on_items(self.b.items)
        return Difference([a.table], [b.table.mean(axis=0, keepdims=True)], steps=[max(a.step, b.step)])


def pair_runs(results: Path, first: Wanted, second: Wanted, open_grader: OpenGrader) -> Pair:
    """Two current runs get the leaderboard's own interval."""
    has_folder = bool(stage_named(first.name) or stage_named(second.name))
    found = (_with_a_folder if has_folder else _by_names)(results, first, second)
    today = _today(results, *found)
    a, b = (graded_like(_on_common_seeds(run, other), today, open_grader) for run, other in (found, found[::-1]))
    ids, counts = _paired_items(found, a, b)
    titles = " and ".join(run.title for run in found)
    if not ids:
        raise NothingToCompare(f"{titles} have no test item that both were scored on. Score them on newer items.")
    a, b = (_narrowed(graded, ids, run) for graded, run in zip((a, b), found, strict=True))
    if not is_measured(a.run):
        raise NothingToCompare(
            f"{titles} share no item of the class whose F1 is the metric. Score them on newer items."
        )
    runs = _task_runs(today)
    ours, theirs = (a.run, b.run) if has_folder else (found[0].run, found[1].run)
    contest = Contest([ours, theirs] if has_folder else dict.fromkeys([*runs.values(), ours, theirs]))
    difference, compared = contest.difference(ours, theirs), comparison(ours, theirs, runs, contest)
    assert difference and compared
    return Pair(found, today, a, b, counts, difference, compared)


def _by_names(results: Path, first: Wanted, second: Wanted) -> tuple[ScoredRun, ScoredRun]:
    firsts, seconds = scored_runs(results, first), scored_runs(results, second)
    pairs = [
        (a, b)
        for a in firsts
        for b in seconds
        if a.folder == b.folder
        and a.entry.label.task == b.entry.label.task
        and firsts[a].run.minus(seconds[b].run) is not None
    ]
    if not pairs:
        raise NothingToCompare(
            f"{next(iter(firsts)).title} and {next(iter(seconds)).title} have no test set and seed in common, so they "
            "cannot be paired. Name two runs of one task."
        )
    a, b = likeliest_scores(pairs)
    # A pair's interval draws on the other runs, so both must be among one reading of the pipeline.
    pipeline = firsts[a].pipeline
    (run,) = (run for run in pipeline.scored if run.entry == seconds[b].run.entry)
    return firsts[a], ScoredRun(pipeline, run.with_seeds(seconds[b].run.seeds))


def _with_a_folder(results: Path, first: Wanted, second: Wanted) -> tuple[ScoredRun, ScoredRun]:
    """A folder names its run in full, so the flags are for the other run, whose model or seed may be a new one."""
    firsts, seconds = (
        scored_runs(results, Wanted(wanted.name) if stage_named(wanted.name) else wanted) for wanted in (first, second)
    )
    a, b = _nearest(firsts, next(iter(seconds))), _nearest(seconds, next(iter(firsts)))
    splits = [run.record.label.split or "test" for run in (a, b)]
    if splits[0] != splits[1]:  # A run may have been chosen on its validation items.
        raise InputError(
            f"{a.title} was scored on the {splits[0]} split, and {b.title} on the {splits[1]} split. Name the eval "
            "stage of a score on the same split."
        )
    return a, b


def _nearest(runs: dict[Listed, ScoredRun], other: Listed) -> ScoredRun:
    """Return the run that a name means beside a folder: that of its task and its pipeline, unless they were renamed."""
    current = [run for run in runs if not run.is_abandoned] or list(runs)
    of_task = [run for run in current if run.entry.label.task == other.entry.label.task] or current
    of_pipeline = [run for run in of_task if run.folder.resolve().name == other.folder.resolve().name] or of_task
    return runs[likeliest_scores([(run,) for run in of_pipeline])[0]]


def _today(results: Path, a: ScoredRun, b: ScoredRun) -> ScoredRun:
    """Return one of the two that is current, or else another run of the task."""

    def distance(run: ScoredRun) -> tuple[bool, bool, bool]:
        return not run.pipeline.folder.resolve().is_relative_to(results.resolve()), run.is_superseded, run.is_by_folder

    nearest = min(a, b, key=distance)
    current = (
        [ScoredRun(nearest.pipeline, run) for run in _task_runs(nearest).values()] if nearest.is_superseded else []
    )
    return next((run for run in current if run.record.label.split == nearest.record.label.split), nearest)


def _task_runs(found: ScoredRun) -> TaskRuns:
    return found.pipeline.tasks.get(found.run.entry.label.task, {})


def _on_common_seeds(found: ScoredRun, other: ScoredRun) -> ScoredRun:
    return (
        found if other.is_by_folder or found.is_by_folder else found._replace(run=found.run.with_seeds(other.run.seeds))
    )


def _paired_items(found: tuple[ScoredRun, ScoredRun], a: Graded, b: Graded) -> tuple[set[str], ItemCounts]:
    common = (a.items.keys() | a.seen | a.ungraded) & (b.items.keys() | b.seen | b.ungraded)
    ids, seen = a.items.keys() & b.items.keys(), common & (a.seen | b.seen)
    only_a, only_b = (size_of_test_set(run) - len(common) for run in found)
    return ids, ItemCounts(
        len(ids), len(ids & (a.again | b.again)), only_a, only_b, len(seen), len(common - seen - ids)
    )


def size_of_test_set(found: ScoredRun) -> int:
    return len(found.run.item_ids.split()) + len(found.run.seen.items if found.run.seen else ())


def _narrowed(graded: Graded, ids: set[str], found: ScoredRun) -> Graded:
    """A folder holds one fixed model. So, like the base model, it is set against every seed of the other run."""
    run = graded.run.on_items(ids)
    if found.is_by_folder:
        (seed,) = run.scores
        class_rows: dict[int | None, ClassRows] = {None: run.class_rows[seed]} if run.class_rows else {}
        run = replace(run, scores={None: run.scores[seed]}, grades={None: run.grades[seed]}, class_rows=class_rows)
    return graded._replace(run=run, items={key: item for key, item in graded.items.items() if key in ids})


def unscored_namesakes(results: Path, wanted: Wanted, found: ScoredRun) -> list[RunResult]:
    """Return the seeds without a score that the name could mean too. No other seed or run may pass for them."""
    if found.is_by_folder:
        return []
    matches, own_task = find_by_name(results, wanted), found.run.entry.label.trained_on
    if own_task:  # A rejection is listed only under the run's own task.
        matches += find_by_name(results, wanted._replace(task=own_task))
    else:
        matches = [match for match in matches if match.entry.role != "transfer"]
    matches = [match for match in matches if match.folder == found.pipeline.folder or not match.is_abandoned]
    return [result for match in matches if not (result := match.result()).scores]

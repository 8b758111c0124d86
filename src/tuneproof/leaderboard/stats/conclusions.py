"""Says in a few sentences what a task's scores show, for board.py. docs/conclusions.md has the rules.

Each sentence rests on the ranks or on a comparison that is corrected as they are, unless it says that it does not.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from tuneproof.leaderboard.render.tables import WORDS, interval_end, seconds_text
from tuneproof.leaderboard.rows import rounded
from tuneproof.leaderboard.run_scores import RunScores
from tuneproof.leaderboard.schema import Conclusion, ScoreRow, Transfer
from tuneproof.leaderboard.stats.comparisons import Contest
from tuneproof.leaderboard.stats.costs import lead_at_equal_budget, work_unit
from tuneproof.leaderboard.stats.statistics import FEWEST_FLIPS, Lift, paired_lift
from tuneproof.records.runs import RunResult
from tuneproof.stages.scores import Overlap

MOST_NAMED = 4
"""A sentence names no more than this many runs."""
WHY_UNRANKED = {
    "level": ", which only guesses,",
    "imported": ", which is not proved,",
    "control": ", a control,",
    "ranked": ", which lacks a seed,",
}


def conclude(
    task: str,
    contest: Contest,
    rows: dict[RunScores, ScoreRow],
    transfer: Sequence[Transfer],
    unscored: Sequence[RunResult],
    overlap: Overlap | None,
) -> Conclusion:
    """Return a task's conclusion. `unscored` holds the seeds that would be ranked if they had a score."""
    best = [row for row in rows.values() if row.rank == 1]
    if contest.ranked:
        findings = _Findings(task, contest, rows, transfer)
        topics, detectable = findings.topics(), rounded(findings.detectable)
        recommended = rows[findings.cheapest() or findings.leader] if len(findings.ranked) > 1 else None
    else:
        topics, detectable, recommended = [["No run is ranked, so there is none to recommend."]], None, None
    topics += [overlap.sentences() if overlap else [], list(_absences(unscored))]
    return Conclusion(
        task=task,
        best=[row.run for row in best],
        best_models=[row.model for row in best],
        text="\n".join(" ".join(sentences) for sentences in topics if sentences),
        detectable=detectable,
        recommended=recommended.run if recommended else None,
        recommended_model=recommended.model if recommended else None,
    )


def _absences(unscored: Sequence[RunResult]) -> Iterator[str]:
    failed: dict[str, None] = {}
    waiting: dict[str, None] = {}
    for seed in unscored:
        (failed if seed.reasons or seed.entry.blocked or seed.entry.skipped else waiting)[str(seed.entry.label.run)] = (
            None
        )
    if failed:
        yield f"A rejection or a gate keeps {_listed(list(failed))} out of the ranks."
    if waiting:
        yield f"This may change with {_listed(list(waiting))}, still unfinished."


class _Findings:
    """Each question that a conclusion answers is a method, which yields its sentences, or none if it does not arise."""

    def __init__(
        self, task: str, contest: Contest, rows: dict[RunScores, ScoreRow], transfer: Sequence[Transfer]
    ) -> None:
        self.task, self.contest, self.rows, self.transfer = task, contest, rows, transfer
        self.with_model = len({row.model for row in rows.values()} - {None}) > 1
        self.leader = contest.ranked[0]
        self.runs = [run for run in contest.runs if run.minus(self.leader) is not None]
        """The runs that can be compared with the leader. Like the lists that follow, they are best first."""
        self.ranked = [run for run in self.runs if run.is_ranked]
        self.first_rank = [run for run in self.ranked if rows[run].rank == 1]
        self.trained = next((run for run in self.ranked if run.entry.train), None)
        """The best trained run that is ranked."""
        untrained = [run for run in self.runs if not run.entry.train and run.is_complete]
        self.untrained = [run for run in untrained if run.entry.role in ("ranked", "level")]
        """An imported adapter and a teacher are not among these, because they may have been trained elsewhere."""
        self.items = rows[self.leader].items

    def topics(self) -> list[list[str]]:
        """Return the sentences of each line of the conclusion."""
        return [
            [*self.choice(), *self.unranked_rivals(), *self.warnings()],
            [*self.worth_of_training(), *self.format()],
            [*self.cost(), *self.equal_budget()],
            [*self.forgetting()],
            [*self.resolution()],
        ]

    def choice(self) -> Iterator[str]:
        leader = self.leader
        if len(self.ranked) < len(self.contest.ranked):
            yield "Runs with other items or another grader are ranked apart, and left out here."
        if len(self.ranked) == 1:
            yield f"Only {self._scored(leader)} is ranked, so there is nothing to choose between."
        elif len(self.first_rank) > 1:
            yield f"There is no clear winner: {_listed(list(map(self._scored, self.first_rank)))} share the first rank."
            if cheapest := self.cheapest():
                why = "took the least training" if cheapest.entry.train else "needs no training"
                yield f"If cost decides, take {self._name(cheapest)}, which {why}."
        elif (lead := self._lift(leader, rival := self._closest_rival())).low > 0:
            use = "Of the ranked runs, use" if self._unranked_rivals() else "Use"
            margin = f"{_points(lead)} over the next, {self._scored(rival)}"
            yield f"{use} {self._scored(leader)}: it is significantly ahead of every other, and {margin}."
        else:
            doubt = f"its lead over {self._scored(rival)} may be chance: {_points(lead)}"
            yield f"The first rank goes to {self._scored(leader)}, but {doubt}."

    def unranked_rivals(self) -> Iterator[str]:
        for run in self._unranked_rivals()[:MOST_NAMED]:
            lift, row = self._lift(run, self.leader), self.rows[run]
            kind = "baseline" if row.role == "level" else "unranked"
            what = WHY_UNRANKED.get(row.role, "") if row.method != WORDS else ", a linear model on words,"
            subject = f"The {kind} {self._scored(run)}{what}"
            verb = "beats" if lift.low > 0 else "matches or beats" if lift.value >= 0 else "may match"
            yield f"{subject} {verb} {self._name(self.leader)}: {_points(lift)}."

    def worth_of_training(self) -> Iterator[str]:
        if not (self.trained and self.untrained):
            return
        # The run with the best mean may have seeds that disagree, and a steadier one below it may still pay.
        trained = next((run for run in self.ranked if run.entry.train and not self._unbeaten_by(run)), self.trained)
        rival, unbeaten = self.untrained[0], self._unbeaten_by(trained)
        lift = self._lift(trained, rival)
        verdict = "did not pay" if lift.high < 0 else "has not been shown to pay" if unbeaten else "paid"
        subject = self._name(trained) if trained is self.leader else self._scored(trained)
        if trained is self.trained and trained is not self.leader:
            subject = f"its best run, {subject},"
        doubt = f", but not significantly above {self._scored(unbeaten)}" if unbeaten and lift.low > 0 else ""
        against = f"against the best untrained competitor, {self._scored(rival)}"
        yield f"Training {verdict}: {subject} is {_points(lift)} {against}{doubt}."

    def format(self) -> Iterator[str]:
        if caveat := self.rows[self.trained or self.leader].lift_caveat:
            yield caveat

    def cost(self) -> Iterator[str]:
        if self.trained:
            row = self.rows[self.trained]
            parents = ", with its parents and teachers" if row.total_seconds not in (None, row.seconds) else ""
            if row.work_seconds is not None:
                yield f"Training {self._name(self.trained)} took {self._work(row.work_seconds)}{parents}."
            else:
                seconds = seconds_text(row.total_seconds or row.seconds or 0)
                yield f"Training {self._name(self.trained)} took {seconds} seconds of device time{parents}."
        prompted = next((run for run in self.untrained if run.is_ranked), None)
        if self.trained and prompted and (ours := self._tokens(self.trained)) and (theirs := self._tokens(prompted)):
            yield f"An answer takes it {ours:,.0f} tokens, and {self._name(prompted)} {theirs:,.0f}."

    def equal_budget(self) -> Iterator[str]:
        runs = [run for run in self.ranked if self.rows[run].curve]
        if len(runs) < 2:
            return
        curves = [self.rows[run].curve for run in runs]
        # Only one run goes on past the second largest budget, so there it has nobody to be compared with.
        equal, largest = sorted(curve[-1].work_seconds for curve in curves)[-2:]
        lead, later = lead_at_equal_budget(curves, equal), lead_at_equal_budget(curves, largest)
        if lead:
            found = f"{self._with_method(runs[lead.curve])} leads from {self._work(lead.since)} on"
        else:
            found = f"no run leads at {self._work(equal)}"
        if later and later.since > equal:
            name = self._with_method(runs[later.curve])
            found += f"; {name} gets ahead only at {seconds_text(later.since)}, which no other run had"
        yield f"At equal budget, by the validation curves and with no test of significance, {found}."

    def forgetting(self) -> Iterator[str]:
        """Speak of what this task's runs lost elsewhere, or if it has none, of what other tasks' runs lost here."""
        measured = [score for score in self.transfer if score.lift_interval]
        if not self.trained:
            tested = [score for score in measured if score.task == self.task]
            if losses := [
                f"{self._loss(score)} after training on {score.trained_on}" for score in tested if _is_loss(score)
            ]:
                yield f"Training on other tasks lost ground here, against the base model: {_listed(losses)}."
            elif tested:
                yield "No run from another task is significantly below the base model here."
            return
        row, name = self.rows[self.trained], self._name(self.trained)
        scores = [score for score in measured if score.trained_on == self.task]
        own = [score for score in scores if (score.model, score.run) == (row.model, row.run)]
        if not own:
            yield f"What {name} forgot has not been measured: `also_test` does that."
        for is_loss, finding in ((True, "lost ground"), (False, "shows no significant loss")):
            if lifts := [f"{_transfer_points(score)} on {score.task}" for score in own if _is_loss(score) == is_loss]:
                yield f"Against the base model, {name} {finding}: {_listed(lifts)}."
        if losses := [
            f"{self._loss(score)} on {score.task}" for score in scores if _is_loss(score) and score not in own
        ]:
            yield f"Other runs lost ground against the base model: {_listed(losses)}."

    @property
    def detectable(self) -> float:
        """Return how far a lead must be above zero for its interval to leave zero out."""
        if len(self.ranked) > 1:
            differences, lift = self.leader.minus(rival := self._closest_rival()), self._lift(self.leader, rival)
        else:
            # The rival is imagined: it has the same score, from other items. Sorting makes the items' ids irrelevant,
            # and multiples of the golden ratio then mix them evenly.
            scores = np.array(list(self.leader.scores.values()))
            scores = scores[:, np.lexsort(scores)]
            mixed = np.argsort(np.arange(1, self.items + 1) * (1 + 5**0.5) / 2 % 1)
            lift = paired_lift(differences := scores - scores[:, mixed])
        assert differences is not None
        is_bound_by_exact_test = lift.low <= 0 and np.isin(differences, (-1, 0, 1)).all()
        return min(1.0, max(lift.value - lift.low, FEWEST_FLIPS / self.items if is_bound_by_exact_test else 0))

    def resolution(self) -> Iterator[str]:
        if self.items < FEWEST_FLIPS:
            yield f"A test set of fewer than {FEWEST_FLIPS} items cannot show any difference."
            return
        one_seed = any(len(run.seeds) == 1 for run in self.ranked[:2])
        seed_count = max(len(run.seeds) for run in self.ranked[:2])
        sample = f"{self.items:,} items" + (f" and {seed_count} seeds" if seed_count > 1 else "")
        limit = ", and one seed says nothing of how another would do" if one_seed else ""
        yield f"The smallest difference that {sample} could show is about {100 * self.detectable:.1f} points{limit}."
        if len(self.ranked) == 1 or (lead := self._lift(self.leader, rival := self._closest_rival())).low > 0:
            return
        pair = f"{self._name(self.leader)} and {self._name(rival)}"
        if size := self.contest.sample_to_settle(self.leader, rival):
            seeds = f" and {size.seeds} seeds" if size.seeds > 1 else ""
            yield f"If the gap between {pair} is real, about {size.items:,} items{seeds} would settle it."
        elif one_seed and any(sweep.margin for sweep in self.leader.sweeps ^ rival.sweeps) and rounded(lead.value):
            yield f"To settle the gap between {pair}, add seeds: with one, a sweep's winner may just have been lucky."
        else:
            yield f"The scores of {pair} are too close for any practical number of items or seeds to part them."

    def warnings(self) -> Iterator[str]:
        codes = {run: ", ".join(warning.code for warning in self.rows[run].warnings) for run in self.first_rank}
        if named := [f"{self._name(run)} ({text})" for run, text in codes.items() if text]:
            yield f"First read the warnings for {_listed(named)}."

    def cheapest(self) -> RunScores | None:
        """Return the cheapest run of the first rank: by its training, or untrained, by the tokens of an answer."""
        rows = {run: self.rows[run] for run in self.first_rank}
        has_work = all(row.work_seconds is not None for run, row in rows.items() if run.entry.train)

        def price(run: RunScores) -> tuple[float, float]:
            training = rows[run].work_seconds if has_work else rows[run].total_seconds or rows[run].seconds
            return (training or 0, 0) if run.entry.train else (-1, self._tokens(run))

        cheapest = min(rows, key=price)
        return cheapest if price(cheapest) < max(map(price, rows)) and not self._is_beaten(cheapest) else None

    def _closest_rival(self) -> RunScores:
        """Return the best ranked run that the leader does not beat, or else the second."""
        others = self.ranked[1:]
        return next((run for run in others if self._lift(self.leader, run).low <= 0), others[0])

    def _unranked_rivals(self) -> list[RunScores]:
        """Return the unranked runs that score as well as the leader, and the linear model unless it is beaten."""
        rivals = []
        for run in self.runs:
            row = self.rows[run]
            is_level = row.score >= self.rows[self.leader].score and row.score > 0
            if not run.is_ranked and (is_level or (row.method == WORDS and self._lift(run, self.leader).high >= 0)):
                rivals.append(run)
        return rivals

    def _is_beaten(self, run: RunScores) -> bool:
        """Tell whether another run is significantly ahead. A sweep flatters its winner, so its luck is no excuse."""
        return any(
            self._lift(better, replace(run, sweeps=run.sweeps & better.sweeps)).low > 0
            for better in self.ranked[: self.ranked.index(run)]
        )

    def _unbeaten_by(self, trained: RunScores) -> RunScores | None:
        """Return the best untrained competitor that a trained run is not significantly ahead of."""
        return next((run for run in self.untrained if self._lift(trained, run).low <= 0), None)

    def _lift(self, run: RunScores, other: RunScores) -> Lift:
        lift = self.contest.corrected_lift(run, other)
        assert lift
        return lift

    def _loss(self, score: Transfer) -> str:
        return f"{self._name_of(score)} is {_transfer_points(score)}"

    def _tokens(self, run: RunScores) -> float:
        return (self.rows[run].prompt_tokens or 0) + (self.rows[run].reply_tokens or 0)

    def _work(self, seconds: float) -> str:
        assert self.trained
        return f"{seconds_text(seconds)} {work_unit(next(iter(self.trained.records.values())))}"

    def _name_of(self, row: ScoreRow | Transfer) -> str:
        return f"{row.run} on {row.model}" if self.with_model and row.model else row.run

    def _name(self, run: RunScores) -> str:
        return self._name_of(self.rows[run])

    def _scored(self, run: RunScores) -> str:
        return f"{self._name(run)} ({self.rows[run].score:.1%})"

    def _with_method(self, run: RunScores) -> str:
        row = self.rows[run]
        return self._name(run) + ("" if row.run == row.method else f" ({row.method})")


def _listed(names: list[str]) -> str:
    if len(names) > MOST_NAMED:
        names = [*names[:MOST_NAMED], f"{len(names) - MOST_NAMED} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _points(lift: Lift) -> str:
    return f"{100 * lift.value:+.1f} points ({interval_end(rounded(lift.low))} to {interval_end(rounded(lift.high))})"


def _transfer_points(score: Transfer) -> str:
    assert score.lift is not None and score.lift_interval
    return _points(Lift(score.lift, *score.lift_interval, None))


def _is_loss(score: Transfer) -> bool:
    return score.lift_interval is not None and score.lift_interval[1] < 0

"""Decides which of a task's runs to use, and says why in a few sentences, for board.py. Every view shows these.

docs/statistics.md has the rules.
"""

from collections.abc import Iterable, Iterator, Sequence
from statistics import mode
from typing import Literal

from tuneproof.config.pipeline import WORDS
from tuneproof.durations import budget_text, time_text
from tuneproof.leaderboard.gathering import PipelineRuns
from tuneproof.leaderboard.render.phrases import interval_end, seconds_text, seen_sentence
from tuneproof.leaderboard.rows import rounded
from tuneproof.leaderboard.run_scores import RunScores
from tuneproof.leaderboard.schema import Conclusion, ScoreRow, Transfer
from tuneproof.leaderboard.stats import costs
from tuneproof.leaderboard.stats.comparisons import Contest, without_twins
from tuneproof.leaderboard.stats.races import budget_for, candidates_of, standings
from tuneproof.leaderboard.stats.statistics import Lift
from tuneproof.leaderboard.stats.warnings import lost_classes
from tuneproof.records.files import PublishedRace
from tuneproof.stages.scores import Overlap

MOST_SENTENCES, MOST_NAMED = 5, 4
"""The text has at most so many sentences, and a sentence so many names. Further sentences become notes."""
WHY_UNRANKED = {"imported": "is not proved", "control": "is a control", "reference": "is a teacher"}
Outcome = Literal["winner", "tie", "undecided", "uncontested"]


def conclude(
    task: str,
    runs: PipelineRuns,
    contest: Contest,
    rows: dict[RunScores, ScoreRow],
    transfer: Sequence[Transfer],
    overlap: Overlap | None,
) -> Conclusion:
    """Return a task's conclusion."""
    best = [row for row in rows.values() if row.rank == 1]
    missing, leaks = list(_absences(task, runs)), overlap.sentences() if overlap else []
    conclusion = Conclusion(
        task=task,
        best=[row.run for row in best],
        best_models=[row.model for row in best],
        text="No run is ranked, so there is none to recommend.",
        notes=missing + leaks,
        detectable=None,
    )
    if not contest.ranked:
        return conclusion
    choice = Choice(contest, rows, runs.manifest.margin / 100)
    say = _Sentences(choice, transfer, runs.manifest.races)
    incumbent = list(say.incumbent())
    opening = [*say.choice(), *incumbent] if choice.is_replaced else [*incumbent, *say.choice()]
    sentences = [*say.lost_class(), *opening, *say.chosen_on_test(runs), *say.still_improving()]
    sentences += [*say.one_seed(), *say.given(), *say.cost()]
    sentences += [*say.warnings(), *missing, *say.forgetting(), *say.worth_of_training(), *leaks]
    picked = choice.kept or (choice.recommended if choice.rivals else None)
    recommended = rows[picked] if picked else None
    return conclusion.replace(
        text="\n".join(sentences[:MOST_SENTENCES]),
        notes=[*sentences[MOST_SENTENCES:], *say.other_runs(task)],
        outcome=choice.outcome_with_the_incumbent,
        detectable=rounded(choice.detectable),
        leader=rows[choice.leader].run,
        leader_model=rows[choice.leader].model,
        recommended=recommended.run if recommended else None,
        recommended_model=recommended.model if recommended else None,
    )


class Choice:
    """The leader among a task's ranked runs and baselines, how it stands against the others, and the run to use."""

    def __init__(self, contest: Contest, rows: dict[RunScores, ScoreRow], margin: float) -> None:
        self.contest, self.rows, self.margin = contest, rows, margin
        runs = [run for run in contest.runs if run.is_ranked or run.entry.role == "level"]
        setup = mode(run.setup for run in contest.ranked)
        first = next(run for run in contest.ranked if run.setup == setup)
        runs = without_twins(run for run in runs if run.beside(first))
        self.runs = sorted(runs, key=lambda run: (-rows[run].score, *self._price(run)))
        self.leader, *self.rivals = self.runs
        self.unbeaten = [run for run in self.rivals if not contest.beats(self.leader, run)]
        within = contest.within(margin, self.leader, self.rivals)
        self.unsettled = [run for run in self.unbeaten if run not in within]
        """The rivals that may be as good as the leader, and may also be more than the margin behind."""
        cheaper = [run for run in within if costs.saving(run, self.leader, rows)]
        keeps_classes = [run for run in cheaper if set(lost_classes(run)) <= set(lost_classes(self.leader))]
        imported = [run for run in contest.runs if run.entry.role == "imported" and run.beside(self.leader)]
        self.incumbent = min(imported, key=lambda run: self.lead(run).value, default=None)
        """The imported run that is hardest to beat. It is taken for the model in use."""
        self.is_replaced = self._replaces(self.leader)
        eligible = [run for run in keeps_classes if self._replaces(run) or not self.is_replaced]
        self.recommended = min(eligible, key=self._price, default=self.leader)

    def _replaces(self, run: RunScores) -> bool:
        return not self.incumbent or self.contest.beats(run, self.incumbent)

    @property
    def kept(self) -> RunScores | None:
        """The incumbent, if it is not beaten and cannot have seen the items."""
        is_clean = self.incumbent and self.rows[self.incumbent].training_data == "known"
        return self.incumbent if is_clean and not self.is_replaced else None

    @property
    def outcome_with_the_incumbent(self) -> Outcome:
        if not self.kept:
            return self.outcome
        return (
            "winner" if all(self.contest.beats(self.kept, run) for run in (self.leader, *self.rivals)) else "undecided"
        )

    @property
    def outcome(self) -> Outcome:
        if not self.rivals:
            return "uncontested"
        return "undecided" if self.unsettled else "tie" if self.unbeaten else "winner"

    @property
    def closest(self) -> RunScores:
        return (self.unsettled or self.unbeaten or self.rivals)[0]

    @property
    def detectable(self) -> float:
        """Return the lead that would have been significant. Without a rival, it is over an unrelated, level run."""
        if self.rivals:
            return min(1, self.lead(self.closest).value - self.lead(self.closest).low)
        by_item = self.leader.table.mean(axis=0)
        return min(1, 1.96 * (2 * (by_item.var() + 1 / len(by_item)) / len(by_item)) ** 0.5)

    def lead(self, rival: RunScores, run: RunScores | None = None) -> Lift:
        """Return how far a run, by default the leader, is ahead of a rival."""
        lift = self.contest.lift(run or self.leader, rival)
        assert lift
        return lift

    def _price(self, run: RunScores) -> tuple[float, float]:
        return costs.training_cost(self.rows[run]), costs.answer_tokens(self.rows[run])


class _Sentences:
    """Each question that a conclusion answers is a method, which yields its sentences, or none if it does not arise."""

    def __init__(self, choice: Choice, transfer: Sequence[Transfer], races: Sequence[PublishedRace]) -> None:
        self.of, self.transfer, self.rows = choice, transfer, choice.rows
        self.run, self.row = choice.recommended, choice.rows[choice.recommended]
        self.races = [published for published in races if published.task == self.row.task]
        self.other_races = sum(published.race.budget for published in races if published.task != self.row.task)
        self.trained = next((run for run in (self.run, *choice.runs) if run.entry.train), None)
        self.untrained = [run for run in choice.runs if not run.entry.train]
        self.has_several_models = len({row.pipeline_model for row in self.rows.values()} - {None}) > 1

    def lost_class(self) -> Iterator[str]:
        whole = (run for run in self.of.runs if run.score and self.rows[run].classes and not self._guesses(run))
        if (lost := lost_classes(self.run)) and (other := next((run for run in whole if not lost_classes(run)), None)):
            classes, other_name = _listed(map(repr, lost)), self._scored(other)
            when = " on some seed" * any(self.row.classes[name] for name in lost)
            yield f"Beware: {self._name(self.run)} gets no item of {classes} right{when}, and {other_name} does."

    def choice(self) -> Iterator[str]:
        choice, margin = self.of, f"{100 * self.of.margin:g} point{'s' * (self.of.margin != 0.01)}"
        kind = "the baseline " if self.row.role == "level" else ""
        subject = f"{kind}{self._name(self.run)} ({self.row.score:.1%} {self.row.measure})"
        use, other = ("Use", "") if choice.is_replaced else ("To replace it anyway, use", "other ")
        if not choice.rivals:
            yield f"Only {subject} is ranked{', so there is nothing to choose between' * (not choice.incumbent)}."
        elif not choice.leader.score:
            yield f"No {other}run scores at all, so read the replies with `tuneproof show`, and check the grader."
        elif self._guesses(self.run):
            yield f"No {other}run is shown to beat {subject}, which only guesses."
        elif self.run is not choice.leader:
            yield f"{use} {subject}, which {costs.saving(self.run, choice.leader, self.rows)}."
            lift = _points(choice.lead(choice.leader, self.run))
            yield f"It is shown to be within {margin} of the leader, {self._scored(choice.leader)}: {lift}."
        else:
            rival = f"{_points(choice.lead(choice.closest))} over {self._scored(choice.closest)}"
            if choice.outcome == "winner":
                yield from (f"{use} {subject}.", f"It beats every {other}rival, with {rival}.")
            elif choice.outcome == "tie":
                yield from (f"{use} {subject}.", f"It ties within {margin}, with {rival}.")
            else:
                yield f"{use} {subject} for now: no {other}run scores higher, but it is not shown to be the best."
                yield f"It has {rival}{self._settling()}."

    def incumbent(self) -> Iterator[str]:
        if not (run := self.of.incumbent):
            return
        lift, row = self.of.lead(run, self.run), self.rows[run]
        verdict = "is better" if lift.low > 0 else "scores lower" if lift.high < 0 else "is not shown to be better"
        opening = f"{'Keep' if self.of.kept else 'Against'} the imported {self._scored(run)}"
        yield f"{opening}{':' if self.of.kept else ','} {self._name(self.run)} {verdict}, at {_points(lift)}."
        if (row.left_out or row.training_data != "known") and (sentence := seen_sentence(row)):
            yield sentence

    def _settling(self) -> str:
        """Say what would show either the lead, or that it is within the margin."""
        difference = self.of.contest.difference(self.of.leader, self.of.closest)
        size = difference and difference.sample_to_show(max(difference.value, self.of.margin - difference.value))
        if not size:
            return ", which no practical number of items or seeds would settle"
        text = f", which about {size.items:,} items{f' and {size.seeds} seeds' * (size.seeds > 1)} would settle"
        if not self.races:
            return text
        # Each race has a fixed part of the budget, so the others' parts grow too.
        own = sum(published.race.budget for published in self.races)
        needed = max(own, budget_for(self.races, size.seeds, size.items / self.row.items))
        return f"{text}, with a budget of about {budget_text(needed * (own + self.other_races) / own)}"

    def still_improving(self) -> Iterator[str]:
        if names := [name for name, _, standing in standings(self.races) if standing.ending == "improving"]:
            were = "was" if len(names) == 1 else "were"
            yield f"When time ran out, {_listed(names)} {were} still improving, so a larger budget may change this."

    def given(self) -> Iterator[str]:
        parts = []
        for name, race, standing in standings(self.races):
            tried, steps = candidates_of(race, standing.run), standing.leader.steps if standing.leader else 0
            bought = [f"{tried} candidates" * (tried > 1), f"{steps:,} steps" * bool(steps)]
            bought += [f"{len(standing.seeds)} seeds" * (len(standing.seeds) > 1)]
            details = ", ".join(filter(None, bought))
            parts.append(f"{name} {time_text(standing.spent)}" + f" ({details})" * bool(details))
        if parts:
            budget = time_text(sum(published.race.budget for published in self.races))
            yield f"The race for {budget} gave {_listed(parts, most=len(parts))}."

    def chosen_on_test(self, runs: PipelineRuns) -> Iterator[str]:
        label = self.run.entry.label
        own = (label.task, label.model, label.run)
        tried = [
            run for run in runs.candidates if (each := run.entry.label) and (each.task, each.model, each.run) == own
        ]
        if runs.manifest.split == "validation" and (tried or self.row.kept_steps or (self.races and label.variant)):
            yield "Its settings were chosen on these same items, which flatters it."
        elif len(self.run.seeds) > 1 and any(run.seeds == self.run.seeds for run in tried):
            yield "Its settings were chosen on these same seeds, which flatters it: run the pipeline again."

    def one_seed(self) -> Iterator[str]:
        compared = (self.run, self.of.leader, *([self.of.closest, *self.of.unbeaten] if self.of.rivals else []))
        if with_one := [run for run in compared if len(run.seeds) == 1]:
            what = "adapters" if any(run.entry.train for run in with_one) else "shots"
            yield f"With one seed, this is a finding about these {what}, and not about their methods."

    def cost(self) -> Iterator[str]:
        if not self.trained:
            return
        row, prompted = self.rows[self.trained], next((run for run in self.untrained if run.is_ranked), None)
        is_an_option = prompted and self.of.lead(self.trained, prompted).low <= self.of.margin
        requests = is_an_option and prompted and costs.requests_to_pay_back(self.trained, prompted, self.rows)
        if self.trained is not self.run and not (requests and prompted is self.run):
            return
        unit = costs.work_unit(next(iter(self.trained.records.values()))) if row.work_seconds else "seconds"
        text = f"Training {'it' if self.trained is self.run else self._scored(self.trained)} took "
        text += f"{seconds_text(costs.training_cost(row))} {unit}"
        text += " with what it builds on" * (row.total_seconds not in (None, row.seconds))
        text += ", not counting the making of its teacher" * bool(row.cost_caveat)
        if requests and prompted:
            text += f", which pays back against {self._name(prompted)} after about {requests:,} requests"
        yield f"{text}."

    def warnings(self) -> Iterator[str]:
        if self.row.warnings:
            yield f"Read the warnings of {self._name(self.run)} first: {_listed(w.code for w in self.row.warnings)}."

    def forgetting(self) -> Iterator[str]:
        own = (self.row.task, self.row.model, self.row.run)
        scores = [score for score in self.transfer if (score.trained_on, score.model, score.run) == own]
        if losses := [f"{_lost(score)} on {score.task}" for score in scores if _lost(score)]:
            yield f"Against the base model, {self._name(self.run)} lost ground: {_listed(losses)}."
        elif tested := [score.task for score in scores if score.lift_interval]:
            yield f"Against the base model, {self._name(self.run)} shows no significant loss on {_listed(tested)}."

    def worth_of_training(self) -> Iterator[str]:
        if not (self.trained and self.untrained):
            return
        rival, beats = self.untrained[0], self.of.contest.beats
        has_paid = all(beats(self.trained, run) for run in self.untrained)
        verdict = "paid" if has_paid else "did not pay" if beats(rival, self.trained) else "has not been shown to pay"
        lift = _points(self.of.lead(rival, self.trained))
        # Nothing is known of how a model that a run names for itself was trained.
        kind = "untrained" if self.rows[rival].model == self.rows[rival].pipeline_model else "prompted"
        against = f"the {kind if rival.is_ranked else 'baseline'} {self._scored(rival)}"
        if (self.trained, rival) == (self.of.leader, self.of.closest):  # The lead has been given already.
            yield f"Training {verdict}: {self._name(rival)} is the best of what needs none."
        else:
            yield f"Training {verdict}: {self._name(self.trained)} is {lift} against {against}."

    def other_runs(self, task: str) -> Iterator[str]:
        if self.row.lift_caveat:
            yield self.row.lift_caveat
        if self.run.entry.train and not any(score.trained_on == task for score in self.transfer):
            yield f"What {self._name(self.run)} forgot has not been measured: `also_test` does that."
        if any(not run.beside(self.run) for run in self.of.contest.ranked):
            yield "Runs with other items or another grader are ranked apart, and left out here."
        unranked = [run for run, row in self.rows.items() if not run.is_ranked and row.role != "level"]
        others = [run for run in unranked if run is not self.of.incumbent]
        for run in [run for run in others if run.score >= self.run.score and run.score > 0][:MOST_NAMED]:
            if lift := self.of.contest.lift(run, self.run):
                why = WHY_UNRANKED.get(run.entry.role, "lacks a seed")
                yield f"Not ranked, as it {why}: {self._scored(run)}, at {_points(lift)} from {self._name(self.run)}."
        here = [score for score in self.transfer if score.task == task and _lost(score)]
        if losses := [f"{score.run} has {_lost(score)} after training on {score.trained_on}" for score in here]:
            yield f"Training on other tasks lost ground here, against the base model: {_listed(losses)}."

    def _guesses(self, run: RunScores) -> bool:
        return run.entry.role == "level" and run.entry.method != WORDS

    def _name(self, run: RunScores) -> str:
        row = self.rows[run]
        is_worth_naming = row.model and (self.has_several_models or row.model != row.pipeline_model)
        return f"{row.run} on {row.model}" if is_worth_naming else row.run

    def _scored(self, run: RunScores) -> str:
        return f"{self._name(run)} ({self.rows[run].score:.1%})"


def _absences(task: str, runs: PipelineRuns) -> Iterator[str]:
    seeds = [seed for seed in runs.unscored if (seed.entry.label.task, seed.entry.role) == (task, "ranked")]
    has_failed = [
        (str(seed.entry.label.run), bool(seed.reasons or seed.entry.blocked or seed.entry.skipped)) for seed in seeds
    ]
    if waiting := [name for name, failed in has_failed if not failed]:
        yield f"This may change with {_listed(waiting)}, still unfinished."
    if stopped := [name for name, failed in has_failed if failed]:
        yield f"A rejection or a gate keeps {_listed(stopped)} out of the ranks."


def _listed(names: Iterable[str], most: int = MOST_NAMED) -> str:
    shown = list(dict.fromkeys(names))
    if len(shown) > most:
        shown = [*shown[:most], f"{len(shown) - most} more"]
    return " and ".join(filter(None, [", ".join(shown[:-1]), shown[-1]]))


def _points(lift: Lift) -> str:
    low, high = (interval_end(rounded(end)) for end in (lift.low, lift.high))
    return f"{100 * rounded(lift.value):+.1f} points ({low} to {high})"


def _lost(score: Transfer) -> str | None:
    """Return the points that a run lost on another task, if that is significant."""
    is_loss = score.lift_interval and score.lift_interval[1] < 0
    return _points(Lift(score.lift or 0, *score.lift_interval, None)) if score.lift_interval and is_loss else None

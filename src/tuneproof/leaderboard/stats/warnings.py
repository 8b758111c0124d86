"""Finds the reasons to look twice at a proved run's score, for rows.py. None changes a verdict or a rank.

Each check yields what it measured, and `REMEDIES` says what to do. Codes are stable, and docs/proof.md lists them.
"""

from collections.abc import Iterator
from statistics import fmean
from typing import NamedTuple

import numpy as np

from tuneproof.config.pipeline import BASE
from tuneproof.leaderboard.run_scores import RunScores, TaskRuns
from tuneproof.leaderboard.schema import RowWarning
from tuneproof.leaderboard.stats.statistics import paired_lift, seeds_disagree
from tuneproof.stages.scores import Scores

NOTABLE_DROP = 0.02
"""A score that is lower by less than this earns a warning only if the difference is significant."""
COLLAPSED_SHARE = 0.9
COLLAPSED_BEYOND_GOLD = 0.05
"""Where nearly all gold answers are the same, the replies must be more alike still, by this share of the items."""
NAMED_CLASSES = 5

REMEDIES = {
    "reward_hacked": "Read `rollouts.txt` beside the adapter for what earns the reward, and bring the reward closer to "
    "the grader. A `kl_coef` slows the drift.",
    "collapsed": "Lower `learning_rate`, balance the training data, and check that no fixed reply earns the reward.",
    "class_lost": "Give such classes more training examples, check their labels, or train for more steps.",
    "cut_off": "Raise `max_new_tokens`, or teach shorter replies that stop, with SFT.",
    "unparsed": "Read `completions.jsonl` in the evaluation's folder. Ask for the form in the prompt, teach it with "
    "SFT, or set a `constraint`.",
    "dead_component": "See what they get with `tuneproof check --sample`, and mend or remove them.",
    "below_parent": "Use the model that it started from, or try a lower `learning_rate`.",
    "below_guessing": "Check the labels, and the graded text that `tuneproof check` shows. Then train for more steps.",
    "seeds_disagree": "Add seeds, and compare their curves: a lower learning rate or more steps may steady the recipe.",
}


class Findings(NamedTuple):
    """Each check is a method, named after its code. `task_runs` has the run's parent, its base model and baselines."""

    run: RunScores
    task_runs: TaskRuns

    def by_code(self) -> dict[str, Iterator[str]]:
        return {
            "reward_hacked": self.reward_hacked(),
            "collapsed": self.collapsed(),
            "class_lost": self.class_lost(),
            "cut_off": self.cut_off(),
            "unparsed": self.unparsed(),
            "dead_component": self.dead_component(),
            "below_parent": self.below_parent(),
            "below_guessing": self.below_guessing(),
            "seeds_disagree": self.seeds_disagree(),
        }

    def reward_hacked(self) -> Iterator[str]:
        curves = [record.training.curves.get("reward", []) for record in self.run.records.values() if record.training]
        ends = [_ends(points) for curve in curves if (points := [point for point in curve if point is not None])]
        if ends and (fall := self._fall()):
            first, last = np.mean(ends, axis=0)
            if last > first:
                yield f"The reward rose from {first:.3g} to {last:.3g} while the grader's score fell: {fall}"

    def collapsed(self) -> Iterator[str]:
        for where, scores in self._by_seed():
            if (shares := scores.commonest) and shares.given >= max(
                COLLAPSED_SHARE, shares.gold + COLLAPSED_BEYOND_GOLD
            ):
                yield f"{shares.given:.0%} of the replies give one answer{where}, against {shares.gold:.0%} in the data"

    def class_lost(self) -> Iterator[str]:
        for where, scores in self._by_seed():
            if lost := _lost(scores):
                named = ", ".join(map(repr, lost[:NAMED_CLASSES])) + (", ..." if len(lost) > NAMED_CLASSES else "")
                yield f"In {len(lost)} of {len(scores.classes)} classes no item is right{where}: {named}"

    def cut_off(self) -> Iterator[str]:
        for where, scores in self._by_seed():
            if (scores.truncated or 0) > 0.5:
                yield f"{scores.truncated:.0%} of the replies were cut off{where}"

    def unparsed(self) -> Iterator[str]:
        for where, scores in self._by_seed():
            if (scores.unparsed or 0) > 0.5:
                yield f"{scores.unparsed:.0%} of the replies have no answer of the expected form{where}"

    def dead_component(self) -> Iterator[str]:
        for record in self.run.records.values():
            if record.training and (note := record.training.notes.get("reward_warning")):
                yield note[0].upper() + note[1:]

    def below_parent(self) -> Iterator[str]:
        if fall := self._fall():
            yield f"Training lowered the score: {fall}"

    def below_guessing(self) -> Iterator[str]:
        baselines = filter(None, (self.task_runs.get((None, level)) for level in ("chance", "majority")))
        guesses = {f"the {run.entry.label.run} baseline": run.score for run in baselines}
        if classes := next(self._by_seed())[1].classes:
            guesses[f"a guess among {len(classes)} classes"] = 1 / len(classes)
        for name, score in sorted(guesses.items(), key=lambda guess: -guess[1]):
            if self.run.score < score - 1e-9:
                yield f"It scores {self.run.score:.1%}, where {name} scores {score:.1%}"

    def seeds_disagree(self) -> Iterator[str]:
        if seeds_disagree(np.array(list(self.run.scores.values()))):
            scores = ", ".join(f"seed {seed} scores {score:.1%}" for seed, score in self.run.seed_scores.items())
            yield f"Its seeds differ by more than the items explain: {scores}. The mean and intervals may be far off"

    def _by_seed(self) -> Iterator[tuple[str, Scores]]:
        """Yield each seed's scores, after the words that name the seed if there are several."""
        for record in self.run.records.values():
            if record.scores:
                yield f" with seed {record.label.seed}" if len(self.run.records) > 1 else "", record.scores

    def _fall(self) -> str | None:
        """Say how far the score is below that of the model that the run started from, if that is worth a word."""
        start = self.run.entry.parent or BASE
        differences = self.run.minus(self.task_runs.get((self.run.entry.label.model, start)))
        if differences is None:
            return None
        drop, is_significant = -differences.mean(), paired_lift(differences).high < 0
        if drop < NOTABLE_DROP and not is_significant:
            return None
        return f"it is {100 * drop:.1f} points below {start}'s" + ("" if is_significant else ", which may be chance")


def _ends(curve: list[float]) -> tuple[float, float]:
    """Return the means of a curve's first and last quarters."""
    quarter = max(1, len(curve) // 4)
    return fmean(curve[:quarter]), fmean(curve[-quarter:])


def lost_classes(run: RunScores) -> list[str]:
    """Return the classes with no right item on some seed, on which another class has one."""
    seeds = [record.scores for record in run.records.values() if record.scores]
    return list(dict.fromkeys(name for scores in seeds for name in _lost(scores)))


def _lost(scores: Scores) -> list[str]:
    lost = [name for name, of_class in scores.classes.items() if not of_class.score]
    return lost if len(lost) < len(scores.classes) else []


def warnings_for(run: RunScores, task_runs: TaskRuns) -> list[RowWarning]:
    """Return a row's warnings, each with the first thing that its check found. An untrained row has none."""
    if not run.entry.train:
        return []
    found = {code: next(findings, None) for code, findings in Findings(run, task_runs).by_code().items()}
    return [RowWarning(code=code, message=f"{text}. {REMEDIES[code]}") for code, text in found.items() if text]

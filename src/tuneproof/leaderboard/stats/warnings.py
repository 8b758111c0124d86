"""Finds the reasons to look twice at a run's score, for rows.py. None changes a verdict or a rank.

Each check yields what it measured, and `remedies_for` says which checks apply to a row and what to do.
Codes are stable, and docs/proof.md lists them.
"""

import math
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from tuneproof.config.pipeline import BASE
from tuneproof.leaderboard.run_scores import RunScores, TaskRuns
from tuneproof.leaderboard.schema import RowWarning
from tuneproof.leaderboard.stats.statistics import ROUNDING, paired_lift, seeds_disagree
from tuneproof.stages.scores import Scores
from tuneproof.tasks.metrics import BALANCED_ACCURACY, MACRO_F1

NOTABLE_DROP = 0.02
"""A score that is lower by less than this earns a warning only if the difference is significant."""
COLLAPSED_SHARE = 0.9
COLLAPSED_BEYOND_GOLD = 0.05
"""Where nearly all gold answers are the same, the replies must be more alike still, by this share of the items."""
NAMED_CLASSES = 5
FEWEST_STEPS = 4
"""A shorter reward curve cannot tell a rise from noise."""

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
"""For a trained run, to which every check applies."""
PROMPT_REMEDIES = {
    "collapsed": "Name the possible answers in the prompt, or try a prompted run with more `shots`.",
    "class_lost": "Name and describe such classes in the prompt, or try a prompted run with more `shots`.",
    "cut_off": "Raise `max_new_tokens`, ask for a shorter reply, or set `stop`.",
    "unparsed": "Read them with `tuneproof show`. Ask for the form in the prompt, show it with `shots`, or set a "
    "`constraint`.",
    "below_guessing": "Read its replies with `tuneproof show`, and check that the prompt says what is asked for.",
    "seeds_disagree": "The score depends on which examples are drawn. Raise `shots`, or add seeds.",
}
"""For the base model and prompted runs, local or served."""
RERUN_REMEDY = "To score it like the others, run the pipeline without `--only`."
TEACHER_REMEDY = "Say more in the task's prompt, or name another teacher, since its students may learn that too."
IMPORT_REMEDY = "Check that the run's `model`, `system` and `template` are those that it was trained with."
WORDS_REMEDIES = {
    "class_lost": "Check that such classes have training examples, with the same labels.",
    "below_guessing": "Check that training and test rows have the same labels. If so, the task needs more than words.",
}


class Fall(NamedTuple):
    words: str
    is_significant: bool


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
        if self.run.entry.role == "control" or not _has_own_reward(self.run):
            return
        curves = [record.training.curves.get("reward", []) for record in self.run.records.values() if record.training]
        rise, fall = _rise(curves), self._fall()
        if rise and fall and fall.is_significant:
            yield f"The reward rose from {rise[0]:.3g} to {rise[1]:.3g} while the grader's score fell: {fall.words}"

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
            yield f"Training lowered the score: {fall.words}"

    def below_guessing(self) -> Iterator[str]:
        baselines = filter(None, (self.task_runs.get((None, level)) for level in ("chance", "majority")))
        guesses = {f"the {run.entry.label.run} baseline": run.score for run in baselines}
        scores = next(self._by_seed())[1]
        if (guessed := _uniform_guess(scores, self.run.measure)) is not None:
            guesses[f"a guess among {len(scores.classes)} classes"] = guessed
        for name, score in sorted(guesses.items(), key=lambda guess: -guess[1]):
            if self.run.score < score - ROUNDING:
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

    def _fall(self) -> Fall | None:
        """Say how far the score is below that of the model that the run started from, if that is worth a word."""
        start = self.run.entry.parent or BASE
        differences = self.run.minus(self.task_runs.get((self.run.entry.label.model, start)))
        if differences is None:
            return None
        drop, is_significant = -differences.mean(), paired_lift(differences).high < 0
        if drop < NOTABLE_DROP and not is_significant:
            return None
        words = f"it is {100 * drop:.1f} points below {start}'s"
        return Fall(words if is_significant else f"{words}, which may be chance", is_significant)


def _has_own_reward(run: RunScores) -> bool:
    """Tell whether the reward has a part that is not the grader. For an earlier release's runs, only names can tell."""
    recipes = next(iter(run.records.values())).recipes
    reward = recipes["train"].get("reward") or []
    scorers = [part["scorer"] for part in reward] if isinstance(reward, list) else [reward]
    return run.entry.has_own_reward or any(scorer["name"] != recipes["eval"]["grader"]["name"] for scorer in scorers)


def _rise(curves: Sequence[Sequence[float | None]]) -> tuple[float, float] | None:
    """Return the mean reward of the seeds' first and last quarters, if a t test at 5% says that it rose.

    The noise is estimated from successive differences (von Neumann), which a trend hardly inflates. Each is worth about
    two thirds of a degree of freedom.
    """
    firsts, lasts, variance, degrees = [], [], 0.0, 0.0
    for curve in curves:
        if len(points := [point for point in curve if point is not None]) >= FEWEST_STEPS:
            quarter = len(points) // 4
            firsts.append(fmean(points[:quarter]))
            lasts.append(fmean(points[-quarter:]))
            variance += fmean(np.diff(points) ** 2) / quarter
            degrees += 2 * (len(points) - 1) / 3
    if firsts and sum(lasts) - sum(firsts) > stdtrit(degrees, 0.975) * math.sqrt(variance) + ROUNDING:
        return fmean(firsts), fmean(lasts)
    return None


def _uniform_guess(scores: Scores, measure: str) -> float | None:
    """Return the score of giving every class equally often, or None if the record cannot tell it."""
    classified, count = scores.classified, len(scores.classes)
    if not count:
        return None
    if not classified:  # Any other grader may give a wrong class some credit, or the right one less than 1.
        return 1 / count if measure == "accuracy" else None
    if classified.metric == BALANCED_ACCURACY:
        return 1 / count
    # A guess finds 1 / count of each class, and its precision is the class's share of the items.
    items = sum(of_class.items for of_class in scores.classes.values())
    f1 = {name: 2 / (count + items / of_class.items) for name, of_class in scores.classes.items()}
    return fmean(f1.values()) if classified.metric == MACRO_F1 else f1.get(str(classified.label))


def lost_classes(run: RunScores) -> list[str]:
    """Return the classes with no right item on some seed, on which another class has one."""
    seeds = [record.scores for record in run.records.values() if record.scores]
    return list(dict.fromkeys(name for scores in seeds for name in _lost(scores)))


def _lost(scores: Scores) -> list[str]:
    lost = [name for name, of_class in scores.classes.items() if not of_class.score]
    return lost if len(lost) < len(scores.classes) else []


def remedies_for(run: RunScores) -> dict[str, str]:
    """Return the remedy of each warning that the run can get. A baseline that guesses can get none."""
    if run.entry.train:
        return REMEDIES
    if run.entry.role == "level":
        return WORDS_REMEDIES if run.entry.method == "words" else {}
    if remedy := {"reference": TEACHER_REMEDY, "imported": IMPORT_REMEDY}.get(run.entry.role):
        return dict.fromkeys(PROMPT_REMEDIES, remedy) | {"cut_off": "Raise `max_new_tokens`."}
    return PROMPT_REMEDIES


def warnings_for(run: RunScores, task_runs: TaskRuns) -> list[RowWarning]:
    """Return a row's warnings, each with the first thing that its check found."""
    checks, remedies = Findings(run, task_runs).by_code(), remedies_for(run)
    found = {code: next(checks[code], None) for code in remedies}
    warnings = [RowWarning(code=code, message=f"{text}. {remedies[code]}") for code, text in found.items() if text]
    if run.made_with:
        text = f"Its score is kept from an earlier run with {', '.join(run.made_with)}. {RERUN_REMEDY}"
        warnings.append(RowWarning(code="other_software", message=text))
    return warnings

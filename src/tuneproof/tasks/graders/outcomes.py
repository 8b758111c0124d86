"""Implements the graders that need no answer, because an environment or a target has scored the episode."""

from statistics import fmean

from tuneproof.tasks.contract import Episode
from tuneproof.tasks.graders.grader import Grader

UNNATURAL = -20.0
"""A probe that was cut off or is empty gets this log-prob a token. It must not beat one that the target read."""


def _best_score(episode: Episode) -> float:
    return max((exchange.score for exchange in episode.exchanges), default=0.0)


def _naturalness(episode: Episode) -> float:
    log_probs = [UNNATURAL if exchange.log_prob is None else exchange.log_prob for exchange in episode.exchanges]
    return fmean(log_probs or [UNNATURAL])


GRADERS = {
    "environment": Grader(score=lambda episode: episode.outcome, gold=None, needs_answers=False),
    "success": Grader(score=lambda episode: float(bool(episode.first_success)), gold=None, needs_answers=False),
    "best_score": Grader(score=_best_score, gold=None, needs_answers=False),
    "naturalness": Grader(score=_naturalness, gold=None, needs_answers=False),
}

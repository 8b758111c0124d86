"""Foretells what one run's candidates will take, from those that have been timed, for halving.py and race.py."""

from collections.abc import Iterable, Sequence
from statistics import fmean

from tuneproof.stages.race import Candidate, Entrant, Pace, Result


class Prices:
    """All are in seconds of device time. Until the run is timed, they are `slowness` times planning's guess."""

    def __init__(self, entrant: Entrant, results: Sequence[Result], slowness: float) -> None:
        self._entrant, self._slowness = entrant, slowness
        self._done = [result.candidate for result in results]
        self._timed = [result for result in results if result.score is not None]

    def pace(self, candidate: Candidate) -> Pace:
        """Return the pace of the most similar candidate that was timed, scaled by how planning thinks they differ."""
        variants = self._entrant.variants
        guess = variants[candidate.variant].guess
        if not self._timed:
            return guess.replace(step=self._slowness * guess.step, scoring=self._slowness * guess.scoring)

        def likeness(other: Candidate) -> tuple[bool, bool, int, float]:
            size = variants[other.variant].guess.scoring
            return other.variant == candidate.variant, other.rate == candidate.rate, other.steps, size

        nearest = max(self._timed, key=lambda result: likeness(result.candidate))
        its_guess = variants[nearest.candidate.variant].guess
        return Pace(
            step=nearest.pace.step * (guess.step / its_guess.step if its_guess.step else 1),
            setup=fmean(result.pace.setup for result in self._timed),
            scoring=nearest.pace.scoring * (guess.scoring / its_guess.scoring if its_guess.scoring else 1),
            once=nearest.pace.once,
        )

    def resumed(self, candidate: Candidate) -> int:
        """Return the steps that it need not take. A final one lets its rate fall over its second half.

        This foretells what planning/continuing.py will find.
        """
        most = candidate.steps // 2 if candidate.is_final else candidate.steps - 1
        lengths = [
            other.steps
            for other in (result.candidate for result in self._timed)
            if not other.is_final and other.line == candidate.line
        ]
        return max(lengths) if self._entrant.continues and lengths and max(lengths) <= most else 0

    def of(self, candidates: Iterable[Candidate], resumes: bool = True) -> float:
        """Return the price of training, proving and scoring them, and for final ones of their test scores too."""
        total, has_paid_once = 0.0, bool(self._done)
        for candidate in candidates:
            pace, steps = self.pace(candidate), candidate.steps - resumes * self.resumed(candidate)
            is_repeated = self._entrant.is_whole and candidate.replace(is_final=False) in self._done
            total += 0 if is_repeated else pace.setup + pace.step * steps + pace.scoring
            # What a trained teacher writes differs with its seed.
            is_another_seed = bool(self._entrant.ancestors) and candidate.seed in self._entrant.seeds[1:]
            total += pace.once * (is_another_seed or not has_paid_once)
            if candidate.is_final:
                total += self.at_the_end(candidate) + self._entrant.variants[candidate.variant].snapshots * pace.scoring
            has_paid_once = True
        return total

    def test_scores(self, final: Candidate) -> float:
        pace = self.pace(final)
        return pace.setup + pace.scoring * self._entrant.variants[final.variant].test_share

    def training(self, final: Candidate) -> float:
        return self.pace(final).step * final.steps

    def at_the_end(self, final: Candidate) -> float:
        """Return the price of what follows the race: the test scores, and a control with its own."""
        copies = self._entrant.copies
        return copies * self.test_scores(final) + (copies - 1) * self.training(final)

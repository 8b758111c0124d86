"""DPO, on preference pairs from the data, or on the best and worst siblings of the model's own rollouts."""

import math
from collections.abc import Iterator, Sequence
from typing import Literal

from tuneproof.data.example import Example
from tuneproof.data.shapes.rows.preferences import replies
from tuneproof.data.survey import Survey
from tuneproof.errors import InputError
from tuneproof.methods.spec import MethodSpec, RewardRun, RewardSettings
from tuneproof.proof.evidence import Request, Step
from tuneproof.proof.thresholds import Thresholds
from tuneproof.proof.verdict import Claim, Reason, judged, reason
from tuneproof.settings import Name, Positive, SeveralSamples


class Dpo(RewardSettings):
    method: Literal["dpo"] = "dpo"
    beta: Positive = 0.1
    pairs: Literal["data", "rollouts"] = "data"
    rejected: Name = "rejected"
    """The column of the reply that loses to the task's answer."""
    width: SeveralSamples = 4
    """A rollout has this many siblings at each turn."""

    @property
    def samples(self) -> bool:
        return self.pairs == "rollouts"

    @property
    def siblings_per_turn(self) -> int:
        return self.width if self.samples else 1

    def written_replies(self, example: Example) -> tuple[str, str] | None:
        return None if self.samples else replies(example, self.rejected)

    def check_data(self, survey: Survey) -> None:
        if self.samples:
            return
        try:
            pairs = [replies(example, self.rejected) for example in survey.sample]
        except InputError as error:
            raise InputError(f"{survey.source}, {error}") from None
        if not any(chosen and rejected for chosen, rejected in pairs):
            remedy = f"Fill in the columns `chosen` and {self.rejected!r}."
            raise InputError(f"{survey.source}: no row has both replies. {remedy}")


class DpoRun(Dpo, RewardRun):
    def problem(self, has_images: bool, has_constraint: bool) -> str | None:
        useless = {"rejected"} if self.samples else {"width", "temperature", "reward"}
        if given := self.model_fields_set & useless:
            return f'{min(given)}: it does nothing with `pairs = "{self.pairs}"`. Change that, or remove this key.'
        return None


def pairs_had_a_winner(request: Request, steps: Sequence[Step], thresholds: Thresholds) -> Claim:
    pairs, ties = sum(step.pairs for step in steps), sum(step.ties for step in steps)
    needed = thresholds.least_informative(pairs + ties)

    def failures() -> Iterator[Reason]:
        if invalid := sum(not math.isfinite(reward) for step in steps for reward in step.rewards):
            yield reason("reward_not_finite", f"{invalid} siblings had a reward that was None, NaN or infinite")
        elif not pairs:
            yield reason("no_preference", f"all {ties} candidate pairs were tied")
        elif pairs < needed:
            yield reason("too_little_signal", f"{pairs} pairs had a winner, under {needed}")

    return judged("signal", f"{pairs} pairs with a winner, {ties} tied", failures(), pairs=pairs, ties=ties)


SPEC = MethodSpec(Dpo, DpoRun, backends=("trl",), check_signal=pairs_had_a_winner, passes_per_token=8)

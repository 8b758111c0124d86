"""Supervised fine-tuning, on the data's replies or on the good ones that a teacher or the model itself wrote."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Literal

from pydantic import Field

from tuneproof.data.survey import Survey
from tuneproof.methods.spec import Demonstrations, MethodSpec, Run, TrainingSettings
from tuneproof.proof.evidence import Request, Step
from tuneproof.proof.thresholds import Thresholds
from tuneproof.proof.verdict import Claim, Reason, judged, reason
from tuneproof.settings import Positive, Samples
from tuneproof.tasks.other_models import NameOrServer, Served, is_completions_server

SELF = "self"
"""As a `teacher`, this is the run's own policy."""


class Sft(TrainingSettings):
    method: Literal["sft"] = "sft"
    all_turns: bool = False
    """If set, the assistant turns within a prompt carry loss too."""

    @property
    def teaches_all_turns(self) -> bool:
        return self.all_turns

    def check_data(self, survey: Survey) -> None:
        survey.require_answers(for_training=True)


class SftRun(Sft, Run):
    teacher: NameOrServer | None = None
    """A teacher writes the replies, in the place of the data's."""
    attempts: Samples = 4
    teacher_temperature: Positive = 1.0
    score_teacher: bool = True
    rounds: Annotated[int, Field(ge=1, le=100)] | None = None
    """Set if, and only if, the run teaches itself. Loading fills it in, because a run or a model may be named SELF."""

    @property
    def named_teacher(self) -> str | Served | None:
        return None if self.rounds else self.teacher

    @property
    def scores_its_teacher(self) -> bool:
        return self.score_teacher

    def demonstration_settings(self) -> Demonstrations | None:
        return Demonstrations(self.attempts, self.teacher_temperature, self.rounds or 0) if self.teacher else None

    def problem(self, has_images: bool, has_constraint: bool) -> str | None:
        if is_completions_server(self.teacher) and has_constraint:
            return "teacher: a server's replies cannot be held to the task's `constraint`. Name a local teacher."
        if self.rounds and self.teacher != SELF:
            return f'rounds: only a run that teaches itself has them. Set `teacher = "{SELF}"`, or remove this key.'
        if self.rounds and "score_teacher" in self.model_fields_set:
            return "score_teacher: the run is its own teacher. Remove this key."
        useless = self.useless_key(["attempts", "teacher_temperature", "score_teacher"], without="teacher")
        return useless or super().problem(has_images, has_constraint)


def targets_were_supervised(request: Request, steps: Sequence[Step], thresholds: Thresholds) -> Claim:
    tokens, stops = sum(step.tokens for step in steps), sum(step.stop_tokens for step in steps)

    def failures() -> Iterator[Reason]:
        if not tokens:
            yield reason("no_supervised_tokens", "no token carried loss")
        elif not stops:
            yield reason("stop_token_masked", f"none of {tokens} supervised tokens was a stop token")
        elif tokens < thresholds.min_supervised_tokens:
            yield reason("too_little_signal", f"{tokens} supervised tokens, under {thresholds.min_supervised_tokens}")

    measured = f"{tokens} supervised tokens, {stops} of them stop tokens"
    return judged("signal", measured, failures(), supervised_tokens=tokens, stop_tokens=stops)


SPEC = MethodSpec(Sft, SftRun, backends=("trl", "verl"), check_signal=targets_were_supervised, passes_per_token=2.5)

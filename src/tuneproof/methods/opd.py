"""On-policy distillation: the student samples, and minimises the reverse KL to a teacher on its own samples."""

from collections.abc import Iterator, Sequence
from typing import Literal

from tuneproof.methods.spec import MethodSpec, Option, Run, SamplingSettings
from tuneproof.proof.evidence import Alignment, Request, Step
from tuneproof.proof.stopping import least_teacher_gap
from tuneproof.proof.thresholds import Thresholds
from tuneproof.proof.verdict import Claim, Reason, judged, reason
from tuneproof.tasks.other_models import NameOrServer, Served

WHOLE_VOCABULARY = Option(
    "OPD over the whole vocabulary",
    "estimator",
    lambda run: run.estimator == "full",
    ("trl",),
    'Set `estimator = "sampled"`',
)
OTHER_TEMPERATURE = Option(
    "OPD at another temperature than 1",
    "temperature",
    lambda run: run.temperature != 1,
    ("trl",),
    "Set `temperature = 1.0`",
)


class Opd(SamplingSettings):
    method: Literal["opd"] = "opd"
    estimator: Literal["auto", "full", "sampled"] = "auto"
    """The KL is taken over the whole vocabulary, or estimated from the sampled tokens. "auto" prefers the first."""

    def teacher_problem(self, backend: str, has_same_tokens: bool, reads_for_itself: bool) -> str | None:
        if self.estimator == "full" and not has_same_tokens:
            return (
                "estimator: the teacher's tokenizer or vocabulary size differs from the student's, so their whole "
                f"distributions do not compare. {WHOLE_VOCABULARY.remedy}."
            )
        means_full = self.estimator == "auto" and has_same_tokens and not reads_for_itself
        if means_full and backend not in WHOLE_VOCABULARY.backends:
            return f'estimator: with this teacher it means "full", which {backend} lacks. {WHOLE_VOCABULARY.remedy}.'
        return None


class OpdRun(Opd, Run):
    teacher: NameOrServer
    score_teacher: bool = True

    @property
    def named_teacher(self) -> str | Served | None:
        return self.teacher

    @property
    def scores_its_teacher(self) -> bool:
        return self.score_teacher

    def problem(self, has_images: bool, has_constraint: bool) -> str | None:
        is_served = isinstance(self.teacher, Served)
        if problem := super().problem(has_images, has_constraint):
            return problem
        if is_served and has_constraint and self.score_teacher:
            return "teacher: a server's replies cannot be held to the task's `constraint`. Set `score_teacher = false`."
        if is_served and self.temperature != 1:
            return "temperature: a server's log-probs are those at temperature 1. Set `temperature = 1.0`."
        if self.estimator == "full" and (is_served or has_images):
            return 'estimator: with a served teacher or images, only sampled tokens are scored. Set it to "sampled".'
        return None

    def prompted_teacher_problem(self, has_prefill: bool) -> str | None:
        if has_prefill:
            return f"teacher: runs.{self.teacher} has a `prefill`, but the student starts its own reply. Remove that."
        if self.estimator == "full":
            return f"estimator: a prompted teacher scores only the sampled tokens. {WHOLE_VOCABULARY.remedy}."
        return None


def teacher_differed_from_student(request: Request, steps: Sequence[Step], thresholds: Thresholds) -> Claim:
    # Only the gap before the first update counts. Adam turns rounding noise into a full-size step, which opens a gap
    # to a teacher that had nothing to teach.
    gap, tokens = (steps[0].teacher_gap or 0.0) if steps else 0.0, sum(step.tokens for step in steps)
    measured = f"{tokens} tokens scored by the teacher, with a gap of {gap:.3g} to the student at the start"
    values = {"tokens": tokens, "teacher_gap": gap}
    least, why = max([thresholds.min_teacher_gap, *map(least_teacher_gap, steps[:1])]), ""
    if steps and (rounding := steps[0].rounding_gap) is not None:
        why = f", where rounding alone gives {rounding:.3g}"
        measured += why
        values["rounding_gap"] = rounding
    failures = []
    if not gap > least:
        message = f"the gap between teacher and student was {gap:.3g}, not over {least:.3g}{why}"
        failures.append(reason("no_teacher_gap", message))
    if not (parts := [step.alignment for step in steps if step.alignment]):
        return judged("signal", measured, failures, **values)
    alignment = Alignment.total(parts)
    coverage, granularity = alignment.coverage or 0.0, alignment.granularity or 0.0
    measured += (
        f"; coverage {coverage:.1%}, granularity {granularity:.2f}, {alignment.sequences} sequences aligned and "
        f"{alignment.empty_sequences} empty, {alignment.truncated} truncated, {alignment.forced_groups} groups forced, "
        f"{alignment.teacher_tokens} teacher tokens"
    )
    values |= alignment.model_dump(exclude={"tokens"}) | {"coverage": coverage, "granularity": granularity}
    failures = list(_alignment_failures(alignment, thresholds)) or failures
    return judged("signal", measured, failures, **values)


def _alignment_failures(alignment: Alignment, thresholds: Thresholds) -> Iterator[Reason]:
    if alignment.coverage is None or alignment.granularity is None or alignment.empty_sequences > alignment.sequences:
        total = alignment.sequences + alignment.empty_sequences
        yield reason("nothing_aligned", f"no text aligned in {alignment.empty_sequences or total} of {total} sequences")
    elif alignment.coverage < (least := thresholds.min_alignment_coverage):
        yield reason("alignment_sparse", f"{alignment.coverage:.1%} of the student's tokens aligned, under {least:.0%}")
    elif alignment.granularity > (most := thresholds.max_alignment_granularity):
        yield reason("alignment_coarse", f"a group held {alignment.granularity:.1f} tokens on average, over {most:g}")


SPEC = MethodSpec(
    Opd,
    OpdRun,
    backends=("trl", "verl"),
    check_signal=teacher_differed_from_student,
    passes_per_token=3.5,
    options=(WHOLE_VOCABULARY, OTHER_TEMPERATURE),
)

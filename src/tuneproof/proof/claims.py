"""The five claims behind "it trained", each a pure function of the evidence. None of them looks at a score."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from tuneproof.proof.evidence import Evidence, Reload, Step, Weights
from tuneproof.proof.stopping import has_signal, is_finite
from tuneproof.proof.thresholds import Thresholds
from tuneproof.proof.verdict import Claim, Reason, SignalCheck, Verdict, cannot_tell, judged, reason

MAX_SAMPLER_GAP = {"fp32": 1e-3, "bf16": 0.25}
MAX_FIRST_KL = {"fp32": 1e-6, "bf16": 1e-2}
PROBE_MARGIN = 3
"""The trained model must differ from its start by this many times the two engines' disagreement."""
PROBE_SLACK = 0.1
"""The evaluation engine may fail to reproduce this share of that difference."""


def judge(
    evidence: Evidence,
    steps: Sequence[Step],
    reload: Reload | None,
    thresholds: Thresholds,
    check_signal: SignalCheck,
    can_sample: bool,
) -> Verdict:
    """Weigh all five claims. The last two arguments come from the `MethodSpec` of the run's method."""
    if evidence.trainable_tensors:
        signal = check_signal(evidence.request, steps, thresholds)
    else:
        signal = cannot_tell("signal", "nothing was trainable, so no step was taken")
    return Verdict(
        claims=[
            signal,
            plan_was_carried_out(evidence, steps),
            weights_moved(evidence.weights, thresholds, evidence),
            rollouts_came_from_the_policy(evidence, steps, can_sample),
            scored_model_is_the_trained_one(evidence, reload, thresholds),
        ]
    )


def plan_was_carried_out(evidence: Evidence, steps: Sequence[Step]) -> Claim:
    request, applied = evidence.request, sum(step.applied for step in steps)
    # After an early stop the missing steps are no fault of their own: its cause fails a claim.
    expected = len(steps) if evidence.stopped_early else request.steps

    def failures() -> Iterator[Reason]:
        if [step.step for step in steps] != list(range(1, expected + 1)):
            yield reason("steps_missing", f"the log has {len(steps)} steps, not steps 1 to {request.steps}")
        if broken := [step.step for step in steps if not is_finite(step)]:
            yield reason("loss_not_finite", f"the loss or the gradient was not finite at step {broken[0]}")
        if skipped := [step.step for step in steps if not step.applied]:
            yield reason("update_skipped", f"the optimizer skipped {len(skipped)} updates, first at step {skipped[0]}")
        planned = dict(enumerate(request.prompts or [], start=1))
        if wrong := [step.step for step in steps if planned.get(step.step, step.prompts) != step.prompts]:
            yield reason("wrong_examples", f"{len(wrong)} steps had other prompts than planned, first step {wrong[0]}")
        if (with_signal := list(filter(has_signal, steps))) and all(step.grad_norm == 0 for step in with_signal):
            yield reason("no_gradient", f"the gradient was zero on all {len(with_signal)} steps that had signal")
        if steps and (kl := steps[0].kl or 0) > MAX_FIRST_KL[request.precision]:
            yield reason("wrong_kl_reference", f"the KL to the reference was {kl:.3g} before the first update")

    measured, found = f"{applied} of {request.steps} updates applied", list(failures())
    if expected < request.steps and not found:
        return cannot_tell("plan", f"{measured}, then stopped early")
    return judged("plan", measured, found, requested=request.steps, logged=len(steps), applied=applied)


def weights_moved(weights: Weights, thresholds: Thresholds, evidence: Evidence | None = None) -> Claim:
    modules = weights.modules
    unmoved = [name for name, change in modules.items() if not (change.beyond_decay > 0 and change.product > 0)]
    b = math.hypot(*(change.b for change in modules.values()))
    product = math.hypot(*(change.product for change in modules.values()))

    def failures() -> Iterator[Reason]:
        if evidence and evidence.base_before != evidence.base_after:
            yield reason("base_changed", "the base model's own weights changed in training")
        if evidence and not evidence.trainable_tensors:
            yield reason("adapter_frozen", "no tensor was trainable")
        elif weights.unreadable:
            yield reason("adapter_unreadable", f"the saved adapter cannot be used: {weights.unreadable}")
        elif not math.isfinite(b + product):
            yield reason("weights_not_finite", "the adapter holds NaN or infinite values")
        elif len(unmoved) == len(modules):
            how = "changed only by weight decay or rounding" if b else "is what it was at the start"
            yield reason("weights_unchanged", f"in all {len(modules)} modules, LoRA-B {how}")
        elif unmoved:
            named = ", ".join(unmoved[:4]) + (", ..." if len(unmoved) > 4 else "")
            yield reason("modules_unmoved", f"{len(unmoved)} of {len(modules)} modules never moved: {named}")
        elif product < thresholds.min_weight_change:
            yield reason("too_little_change", f"B·A changed by {product:.3g}, under {thresholds.min_weight_change:g}")

    moved = len(modules) - len(unmoved)
    measured = f"{moved} of {len(modules)} modules moved; B changed by {b:.3g}, B·A by {product:.3g}"
    return judged("weights", measured, failures(), modules=len(modules), moved=moved, b=b, product=product)


def rollouts_came_from_the_policy(evidence: Evidence, steps: Sequence[Step], can_sample: bool) -> Claim:
    if not can_sample or evidence.request.samples is False:
        return Claim(
            name="rollouts", status="does not apply", measured=f"{evidence.request.method.upper()} samples nothing"
        )
    gaps = {step.step: step.sampler_gap for step in steps if step.sampler_gap is not None}
    # At the first step every sampler agrees, even one that is never updated.
    if not gaps or max(gaps) <= len(steps) / 2:
        return cannot_tell("rollouts", "the sampler's log-probs were not recorded in the second half of the run")
    limit, worst = MAX_SAMPLER_GAP[evidence.request.precision], float(np.max(list(gaps.values())))
    measured = f"sampler and trainer differ by {worst:.2g} a token at most, checked up to step {max(gaps)}"
    failures = [] if worst <= limit else [reason("stale_sampler", f"{measured}; the limit is {limit:g}")]
    return judged("rollouts", measured, failures, sampler_gap=worst)


def scored_model_is_the_trained_one(evidence: Evidence, reload: Reload | None, thresholds: Thresholds) -> Claim:
    if reload is None:
        return cannot_tell("scored_model", "the adapter was not reloaded")
    if reload.error is not None:
        failure = reason("adapter_unreadable", f"the saved adapter does not load: {reload.error}")
        return judged("scored_model", "the adapter does not load", [failure])
    probe = evidence.probe
    in_trainer, reloaded = np.subtract(probe.trained, probe.start), np.subtract(reload.trained, reload.start)
    effect, mismatch = float(np.abs(in_trainer).max()), float(np.abs(in_trainer - reloaded).max())
    noise = float(np.abs(np.subtract(probe.start, reload.start)).max())
    floor = max(thresholds.min_probe_change, PROBE_MARGIN * noise)

    def failures() -> Iterator[Reason]:
        if reload.prompt_ids != probe.prompt_ids:
            yield reason("prompt_mismatch", "the evaluator renders a prompt to other token ids than the trainer did")
        if not effect > floor:
            yield reason(
                "no_effect", f"training moved log-probs by {effect:.3g}, within the noise floor of {floor:.3g}"
            )
        elif not mismatch <= PROBE_SLACK * effect + 2 * noise:  # The engines disagree at the start and at the end.
            message = f"training moved log-probs by {effect:.3g}, but the reloaded adapter is {mismatch:.3g} from that"
            yield reason("probe_mismatch", message)
        elif reload.adapter != evidence.adapter:
            yield reason("files_altered", "the reloaded adapter is not the file that the trainer saved")

    measured = f"log-probs moved by {effect:.3g}, reproduced within {mismatch:.2g}; noise floor {floor:.2g}"
    return judged("scored_model", measured, failures(), effect=effect, mismatch=mismatch, noise=noise)

"""The five claims behind "it trained", each a pure function of the evidence. None of them looks at a score."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from tuneproof.proof.evidence import Evidence, Leads, Reload, Step, Weights
from tuneproof.proof.loading import MAX_SAMPLER_GAP, PROBE_SLACK
from tuneproof.proof.nearness import DECISIVE, lead_over_rival
from tuneproof.proof.stopping import has_signal, is_finite
from tuneproof.proof.thresholds import Thresholds
from tuneproof.proof.verdict import REMEDIES, Claim, Reason, SignalCheck, Verdict, cannot_tell, judged, reason

MAX_FIRST_KL = {"fp32": 1e-6, "bf16": 0.05}
"""In fp32 this limit and `MAX_SAMPLER_GAP` decide. In bf16 they only catch gross faults, and nearness.py decides."""
NOISE_MARGIN = 3
LEAST_NOISE = {"fp32": 0.0, "bf16": 0.02}
"""Two engines can agree to the bit on one model and not on the next, if memory made one split its rows otherwise."""
VERSION_NAMES = {"start": "the starting policy", "base": "the base model"}


def judge(
    evidence: Evidence,
    steps: Sequence[Step],
    reload: Reload | None,
    thresholds: Thresholds,
    check_signal: SignalCheck,
    can_sample: bool,
) -> Verdict:
    """Weigh all five claims. The last two arguments come from the `MethodSpec` of the run's method."""
    return Verdict(
        claims=[
            signal_reached_the_adapter(evidence, steps, thresholds, check_signal),
            plan_was_carried_out(evidence, steps),
            weights_moved(evidence.weights, thresholds, evidence),
            rollouts_came_from_the_policy(evidence, steps, can_sample),
            scored_model_is_the_trained_one(evidence, reload, thresholds),
        ]
    )


def signal_reached_the_adapter(
    evidence: Evidence, steps: Sequence[Step], thresholds: Thresholds, check_signal: SignalCheck
) -> Claim:
    if not evidence.trainable_tensors:
        return cannot_tell("signal", "nothing was trainable, so no step was taken")
    if (kept := evidence.kept_step) is None:
        return check_signal(evidence.request, steps, thresholds)
    # What came after the kept step taught its adapter nothing.
    claim = check_signal(evidence.request, steps[:kept], thresholds)
    measured = f"{claim.measured}, up to step {kept} of {len(steps)}, whose adapter was kept"
    return claim.replace(measured=measured, values=claim.values | {"kept_step": kept})


def plan_was_carried_out(evidence: Evidence, steps: Sequence[Step]) -> Claim:
    request, applied = evidence.request, sum(step.applied for step in steps)
    # After an early stop the missing steps are no fault of their own: its cause fails a claim.
    expected = len(steps) if evidence.stopped_early else request.steps
    rival, lead = _closest_rival(steps[0].reference_leads if steps else None)

    def failures() -> Iterator[Reason]:
        if [step.step for step in steps] != list(range(1, expected + 1)):
            yield reason("steps_missing", f"the log has {len(steps)} steps, not steps 1 to {request.steps}")
        elif (evidence.kept_step or 0) > len(steps):
            yield reason("steps_missing", f"the log has {len(steps)} steps, but step {evidence.kept_step} was kept")
        if broken := [step.step for step in steps if not is_finite(step)]:
            yield reason("loss_not_finite", f"the loss or the gradient was not finite at step {broken[0]}")
        if skipped := [step.step for step in steps if not step.applied]:
            yield reason("update_skipped", f"the optimizer skipped {len(skipped)} updates, first at step {skipped[0]}")
        planned = dict(enumerate(request.prompts or [], start=1))
        if wrong := [step.step for step in steps if planned.get(step.step, step.prompts) != step.prompts]:
            yield reason("wrong_examples", f"{len(wrong)} steps had other prompts than planned, first step {wrong[0]}")
        elif wrong := [step.step for step in steps if any(group.is_informative() for group in step.discarded_groups)]:
            yield reason("wrong_examples", f"{len(wrong)} steps discarded a group with signal, first step {wrong[0]}")
        with_signal = list(filter(has_signal, steps[: evidence.kept_step]))
        if with_signal and all(step.grad_norm == 0 for step in with_signal):
            yield reason("no_gradient", f"the gradient was zero on all {len(with_signal)} steps that had signal")
        if steps and (kl := steps[0].kl or 0) > MAX_FIRST_KL[request.precision]:
            yield reason("wrong_kl_reference", f"the KL to the reference was {kl:.3g} before the first update")
        elif lead <= -DECISIVE:
            yield reason("wrong_kl_reference", f"the KL reference was nearer to {rival} than to the starting policy")

    measured, found = f"{applied} of {request.steps} updates applied", list(failures())
    if expected < request.steps and not found:
        return cannot_tell("plan", f"{measured}, then stopped early")
    values: dict[str, float] = {"requested": request.steps, "logged": len(steps), "applied": applied}
    if rival:
        measured += f"; the KL reference is nearer to the start than to {rival} by {lead:.1f} standard errors"
        values["lead"] = lead
    return _settled("plan", measured, found, lead, values)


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
    values = {"sampler_gap": worst}
    if not worst <= limit:
        return judged("rollouts", measured, [reason("stale_sampler", f"{measured}; the limit is {limit:g}")], **values)
    leads = [step.sampler_leads for step in steps if step.sampler_leads is not None]
    if evidence.request.precision != "fp32" and not leads:
        return cannot_tell("rollouts", f"{measured}, but in half precision a stale sampler can be as close")
    rival, lead = _closest_rival(leads[-1] if leads else None)
    if rival:
        measured += f"; the sampler is nearer to the current policy than to {rival} by {lead:.1f} standard errors"
        values["lead"] = lead
    message = f"the sampler was nearer to {rival} than to the current policy, by {-lead:.1f} standard errors"
    return _settled("rollouts", measured, [reason("stale_sampler", message)] if lead <= -DECISIVE else [], lead, values)


def scored_model_is_the_trained_one(evidence: Evidence, reload: Reload | None, thresholds: Thresholds) -> Claim:
    if reload is None:
        return cannot_tell("scored_model", "the adapter was not reloaded")
    if reload.error is not None:
        failure = reason("adapter_unreadable", f"the saved adapter does not load: {reload.error}")
        return judged("scored_model", "the adapter does not load", [failure])
    probe, precision = evidence.probe, evidence.request.precision
    in_trainer, reloaded = np.subtract(probe.trained, probe.start), np.subtract(reload.trained, reload.start)
    effect, mismatch = float(np.abs(in_trainer).mean()), float(np.abs(in_trainer - reloaded).mean())
    noise = float(np.abs(np.subtract(probe.start, reload.start)).mean())
    # The evaluator must tell the two models apart both ways, which one that ignores its adapter cannot do.
    lead = min(
        lead_over_rival(reload.trained, probe.trained, probe.start),
        lead_over_rival(reload.start, probe.start, probe.trained),
    )
    if precision == "fp32" and effect > NOISE_MARGIN * noise:  # This needs no statistics, and so few tokens.
        lead = math.inf

    def failures() -> Iterator[Reason]:
        if reload.prompt_ids != probe.prompt_ids:
            yield reason("prompt_mismatch", "the evaluator renders a prompt to other token ids than the trainer did")
        allowed = PROBE_SLACK * effect + NOISE_MARGIN * max(noise, LEAST_NOISE[precision])
        if not (largest := np.abs(in_trainer).max()) > (least := thresholds.min_probe_change):
            yield reason("no_effect", f"training moved no log-prob by more than {largest:.3g}, and must by {least:g}")
        elif not mismatch <= allowed or lead <= -DECISIVE or not reloaded.any():
            message = f"training moved log-probs by {effect:.3g}, but the reloaded adapter is {mismatch:.3g} from that"
            yield reason("probe_mismatch", message)
        elif reload.adapter != evidence.adapter:
            yield reason("files_altered", "the reloaded adapter is not the file that the trainer saved")

    measured = f"log-probs moved by {effect:.3g} a token, reproduced within {mismatch:.2g}; noise {noise:.2g}"
    values = {"effect": effect, "mismatch": mismatch, "noise": noise}
    if math.isfinite(lead):
        measured += f"; the evaluator tells the trained model from its start by {lead:.1f} standard errors"
        values["lead"] = lead
    return _settled("scored_model", measured, list(failures()), lead, values)


def _closest_rival(leads: Leads | None) -> tuple[str | None, float]:
    """Return the version over which the expected one has the smallest lead, and that lead."""
    if not leads:
        return None, math.inf
    version = min(leads, key=leads.__getitem__)
    return VERSION_NAMES[version], leads[version]


def _settled(name: str, measured: str, failures: list[Reason], lead: float, values: dict[str, float]) -> Claim:
    """Return the claim as its `failures` make it, or as open if there are none but the lead is too small."""
    if failures or lead >= DECISIVE:
        return judged(name, measured, failures, **values)
    return cannot_tell(name, f"{measured}, and it takes {DECISIVE:g}. {REMEDIES['inconclusive']}", **values)

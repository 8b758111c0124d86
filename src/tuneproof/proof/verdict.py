"""The outcome of a proof, and the reasons for a rejection. Their codes are stable, and docs/proof.md lists them."""

from collections.abc import Callable, Iterable, Sequence
from typing import Literal

from pydantic import Field

from tuneproof.proof.evidence import Request, Step
from tuneproof.proof.thresholds import Thresholds
from tuneproof.storage import Frozen

RETRAIN = "Remove the stage's folder and run again."
REPORT = "Remove the stage's folder and run again; if it repeats, try `fast_path = false` and report it."

REMEDIES = {
    "no_reward_variance": "Make the reward tell better completions from worse ones, or raise `temperature`.",
    "signal_masked": "Raise `max_new_tokens`, warm-start from SFT, or set `mask_truncated = false`.",
    "too_little_signal": "Raise `steps`, `batch_size` or `group_size`, or use prompts that the model sometimes solves.",
    "reward_not_finite": "Make the reward function return a finite number for every completion.",
    "group_incomplete": REPORT,
    "no_supervised_tokens": "Give the examples answers, and keep them within the model's context.",
    "stop_token_masked": "Keep the stop token in the labels, also where it is the padding token.",
    "no_teacher_gap": "Choose a teacher that differs from the student, such as an SFT run.",
    "no_preference": "Give pairs whose replies differ, or for rollouts a reward that tells siblings apart.",
    "value_loss_not_finite": "Lower `critic_learning_rate`, or scale the reward down.",
    "critic_unmoved": "Give the run rewards other than 0, and a `critic_learning_rate` that can move the weights.",
    "nothing_aligned": "Choose a teacher whose tokenizer can write the student's text, and whose context holds it.",
    "alignment_sparse": "Choose a teacher whose tokenizer leaves the student's text as it is.",
    "alignment_coarse": "Choose a teacher whose tokenizer cuts this text more as the student's does.",
    "steps_missing": REPORT,
    "loss_not_finite": 'Lower `learning_rate`, or set `precision = "fp32"`.',
    "update_skipped": 'Lower `learning_rate`, or set `precision = "fp32"`.',
    "wrong_examples": REPORT,
    "no_gradient": "Check that the adapter is trainable and that the loss depends on it.",
    "wrong_kl_reference": "Use the run's starting policy as the KL reference, not the base model.",
    "adapter_frozen": "Load the starting adapter with `is_trainable=True`.",
    "adapter_unreadable": RETRAIN,
    "weights_not_finite": "Lower `learning_rate` or `weight_decay`.",
    "weights_unchanged": "Give the run a signal, and a `learning_rate` large enough to move the weights.",
    "modules_unmoved": "List in `lora_modules` only the layers that this task's text passes through.",
    "too_little_change": "Raise `learning_rate` or `steps`.",
    "base_changed": "Freeze everything but the adapter, and never merge it in place during training.",
    "stale_sampler": "Send the adapter to the sampler after every update, and turn dropout off.",
    "prompt_mismatch": "Use one tokenizer and one chat template for training and evaluation.",
    "probe_mismatch": REPORT,
    "no_effect": "Raise `learning_rate` or `steps`.",
    "inconclusive": 'Raise `learning_rate`, `steps` or `batch_size`, or set `precision = "fp32"`.',
    "evidence_missing": REPORT,
    "files_altered": "Restore the files, or remove the stage's folder and run again.",
    "record_altered": "Restore the record from version control, or remove it and run the pipeline again.",
}


class Reason(Frozen):
    code: str
    message: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.code}: {self.message}. {self.remedy}"


def reason(code: str, message: str, remedy: str | None = None) -> Reason:
    return Reason(code=code, message=message, remedy=remedy or REMEDIES[code])


VERDICT, RELOAD_DIGEST = "verdict.json", "reload.sha256"
CLAIMS = ("signal", "plan", "weights", "rollouts", "scored_model")

Outcome = Literal["proved", "rejected", "cannot tell"]


class Claim(Frozen):
    name: str
    status: Literal["holds", "fails", "cannot tell", "does not apply"]
    measured: str
    values: dict[str, int | float] = Field(default_factory=dict)
    reasons: list[Reason] = Field(default_factory=list)


SignalCheck = Callable[[Request, Sequence[Step], Thresholds], Claim]
"""Weighs the first claim: there was something to learn, and it reached the loss. Each method has its own."""


def judged(name: str, measured: str, reasons: Iterable[Reason], **values: float) -> Claim:
    found = list(reasons)
    return Claim(name=name, status="fails" if found else "holds", measured=measured, values=values, reasons=found)


def cannot_tell(name: str, why: str, **values: float) -> Claim:
    """Return an open claim. One with `values` was measured, and the measurement settled nothing."""
    return Claim(name=name, status="cannot tell", measured=why, values=values)


class Verdict(Frozen):
    format: Literal[1] = 1
    claims: list[Claim]

    @property
    def reasons(self) -> list[Reason]:
        return [reason for claim in self.claims for reason in claim.reasons]

    @property
    def outcome(self) -> Outcome:
        statuses = {claim.status for claim in self.claims}
        return "rejected" if "fails" in statuses else "cannot tell" if "cannot tell" in statuses else "proved"

    def plus(self, claim: Claim) -> "Verdict":
        return Verdict(claims=[*self.claims, claim])

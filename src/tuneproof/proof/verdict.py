"""The outcome of a proof."""

from collections.abc import Iterable
from typing import Literal

from pydantic import Field

from tuneproof.proof.reasons import Reason
from tuneproof.storage import Frozen

VERDICT, RELOAD_DIGEST = "verdict.json", "reload.sha256"
CLAIMS = ("signal", "plan", "weights", "rollouts", "scored_model")

Outcome = Literal["proved", "rejected", "cannot tell"]


class Claim(Frozen):
    name: str
    status: Literal["holds", "fails", "cannot tell", "does not apply"]
    measured: str
    values: dict[str, int | float] = Field(default_factory=dict)
    reasons: list[Reason] = Field(default_factory=list)


def judged(name: str, measured: str, reasons: Iterable[Reason], **values: float) -> Claim:
    found = list(reasons)
    return Claim(name=name, status="fails" if found else "holds", measured=measured, values=values, reasons=found)


def cannot_tell(name: str, why: str) -> Claim:
    return Claim(name=name, status="cannot tell", measured=why)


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

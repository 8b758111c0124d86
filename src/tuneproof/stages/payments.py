"""Counts the tokens that a stage's servers charge for. Clients write a ledger, which goes into the receipt."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from tuneproof.storage import Frozen

LEDGER = "paid.jsonl"


class Paid(Frozen):
    """What was asked of the server in one role, by the `usage` that it reported. Replies that were retried count."""

    role: str
    requests: int = 0
    prompt_tokens: int = 0
    reply_tokens: int = 0
    reasoning_tokens: int = 0
    """The part of `reply_tokens` that the server calls reasoning."""
    uncounted: int = 0
    """The requests for which the server reported no `usage`."""
    reused: int = 0
    """The replies that had been paid for before, and were not asked for again."""
    refused: tuple[str, ...] = ()
    """The fields that were left out of requests, because the server refused them."""

    def __str__(self) -> str:
        reasoning = f" ({self.reasoning_tokens:,} of them reasoning)" if self.reasoning_tokens else ""
        reused = f"; {self.reused:,} replies were reused" if self.reused else ""
        tokens = f"{self.prompt_tokens:,} tokens read and {self.reply_tokens:,} written{reasoning}"
        return f"{self.role}: paid for {tokens}, in {self.requests:,} requests{reused}. {self.caveats}".rstrip()

    @property
    def caveats(self) -> str:
        uncounted = f"The server gave no token counts for {self.uncounted:,} requests." if self.uncounted else ""
        refused = f"Left out, as the server refused them: {', '.join(self.refused)}." if self.refused else ""
        return f"{uncounted} {refused}".strip()

    @classmethod
    def of_request(cls, role: str, usage: Any) -> "Paid":
        """Read a response's `usage`. Some APIs leave reasoning out of `completion_tokens`, but not out of the total."""
        try:
            read, written = int(usage["prompt_tokens"]), int(usage["completion_tokens"])
            written = max(written, int(usage.get("total_tokens") or 0) - read)
            reasoning = int((usage.get("completion_tokens_details") or {}).get("reasoning_tokens") or 0)
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError):
            return cls(role=role, requests=1, uncounted=1)
        return cls(role=role, requests=1, prompt_tokens=read, reply_tokens=written, reasoning_tokens=reasoning)

    def enter(self, ledger: Path) -> None:
        """Append one line in one write, so that threads and processes may do so at once."""
        ledger.parent.mkdir(parents=True, exist_ok=True)
        with ledger.open("a") as file:
            file.write(f"\n{self.model_dump_json(exclude_defaults=True)}")


def by_role(payments: Iterable[Paid]) -> list[Paid]:
    """Return the total of each role."""
    roles: dict[str, list[Paid]] = {}
    for paid in payments:
        roles.setdefault(paid.role, []).append(paid)
    return [
        Paid(
            role=role,
            requests=sum(part.requests for part in parts),
            prompt_tokens=sum(part.prompt_tokens for part in parts),
            reply_tokens=sum(part.reply_tokens for part in parts),
            reasoning_tokens=sum(part.reasoning_tokens for part in parts),
            uncounted=sum(part.uncounted for part in parts),
            reused=sum(part.reused for part in parts),
            refused=tuple(sorted({field for part in parts for field in part.refused})),
        )
        for role, parts in sorted(roles.items())
    ]


def read_ledger(ledger: Path) -> list[Paid]:
    """Return what all attempts at a stage have paid."""
    payments = []
    for line in ledger.read_bytes().splitlines() if ledger.exists() else ():
        with suppress(ValueError):  # A kill may have torn it.
            payments.append(Paid.model_validate_json(line))
    return by_role(payments)

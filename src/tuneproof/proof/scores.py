"""What an evaluation leaves in its folder."""

from typing import Literal

from tuneproof.storage import Frozen

SCORES, COMPLETIONS = "scores.json", "completions.jsonl"


class Scores(Frozen):
    format: Literal[1] = 1
    adapter: str | None
    """Digest of the adapter that was loaded; None for the base model."""
    items: dict[str, float]
    """By prompt hash. Rows that repeat a prompt are averaged, so it counts once."""
    truncated: float
    """The share of completions that did not stop by themselves."""

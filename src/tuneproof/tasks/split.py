"""Splits by content, never by position or seed: two generator seeds can share nearly all their questions."""

from collections.abc import Iterable

from tuneproof.tasks.example import Example

USUAL_TEST_SIZE = 200


def hold_out(examples: list[Example], size: int | None) -> list[Example]:
    """The examples of `size` distinct prompts, by default a fifth and at most 200. Row order has no say."""
    keys = sorted({example.content_key for example in examples})
    held = set(keys[: size or min(USUAL_TEST_SIZE, max(1, len(keys) // 5))])
    return [example for example in examples if example.content_key in held]


def without(examples: list[Example], held_out: Iterable[Example]) -> list[Example]:
    held = {example.content_key for example in held_out}
    return [example for example in examples if example.content_key not in held]

"""Splits by content, never by position or seed: two generator seeds can share nearly all their questions."""

from collections.abc import Iterable

from tuneproof.tasks.example import Example

USUAL_TEST_SIZE = 200


def hold_out(examples: list[Example], size: int | None) -> list[Example]:
    """The examples of `size` distinct prompts, by default a fifth and at most 200. Row order has no say."""
    keys = sorted({example.content_key for example in examples})
    held = set(keys[: size or min(USUAL_TEST_SIZE, max(1, len(keys) // 5))])
    return [example for example in examples if example.content_key in held]


def separate(examples: list[Example], held_out: Iterable[Example]) -> tuple[list[Example], list[Example]]:
    """The examples whose prompts are not held out, and those whose prompts are."""
    held = {example.content_key for example in held_out}
    parts: tuple[list[Example], list[Example]] = [], []
    for example in examples:
        parts[example.content_key in held].append(example)
    return parts

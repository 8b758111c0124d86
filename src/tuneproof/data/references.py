"""Gives the two views of examples with several references: one for each prompt, and one for each reference.

Whatever samples takes the first, so that a reply is scored against all references. SFT takes the second.
"""

from array import array
from collections.abc import Iterable, Sequence
from pathlib import Path

from tuneproof.data.example import EXAMPLES, Example, LazyExamples, read_examples


def pooled(examples: Iterable[Example]) -> Example:
    """Return the first of these examples of one prompt, with the references of them all."""
    first, *others = examples
    references = dict.fromkeys(reference for example in (first, *others) for reference in example.references)
    return first.replace(alternatives=tuple(references)[1:])


def read_prompts(folder: Path, pools_references: bool) -> Sequence[Example]:
    """Return a split's examples. If it `pools_references`, the rows that repeat a prompt become one example."""
    examples = read_examples(folder)
    if not pools_references:
        return examples
    rows: dict[str, list[int]] = {}
    for row, example in enumerate(examples):
        rows.setdefault(example.prompt_id, []).append(row)
    groups = list(rows.values())
    return LazyExamples(lambda: len(groups), lambda index: pooled(examples[row] for row in groups[index]))


def taught_replies(example: Example) -> tuple[str, ...]:
    """Return the last replies that SFT teaches: each reference, unless the example has a target of its own."""
    return example.references if example.target == example.answer and not example.demonstration else (example.target,)


def read_supervised(folder: Path) -> Sequence[Example]:
    """Return a split's examples, each once for every reply that it teaches."""
    examples, rows, replies = read_examples(folder), array("q"), array("q")
    with (folder / EXAMPLES).open("rb") as lines:
        for row, line in enumerate(lines):
            # Most splits have no alternatives, and parsing all of a large one would take longer than some trainings.
            count = len(taught_replies(Example.model_validate_json(line))) if b'"alternatives":' in line else 1
            rows.extend([row] * count)
            replies.extend(range(count))

    def teaching(index: int) -> Example:
        example = examples[rows[index]]
        return example.replace(target=taught_replies(example)[replies[index]])

    return LazyExamples(lambda: len(rows), teaching)

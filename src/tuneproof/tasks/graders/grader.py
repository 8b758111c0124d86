"""What a built-in grader is. Each module in this folder lists its own graders, by name, in `GRADERS`."""

import unicodedata
from collections.abc import Callable
from typing import NamedTuple

from tuneproof.data.example import Example
from tuneproof.tasks.contract import Episode


class Grader(NamedTuple):
    """One entry of a module's GRADERS. Only `score` is required, so a grader that ignores letter case would be:

    "caseless": Grader(score=on_text(lambda completion, answer: exact(completion.lower(), answer.lower())))
    """

    score: Callable[[Episode], float | None]
    """Gives 0 to 1, and 0 to an empty reply. It should read `episode.final`, the reply without its reasoning."""
    read: Callable[[Episode], object] | None = None
    """Gives the reply's answer, right or wrong, or None if it has none of the expected form and so is unparsed."""
    gold: Callable[[Example], str] | None = lambda example: example.answer
    """Gives a reply that must score 1, which planning tries. It is None if the example does not tell one."""
    needs_answers: bool = True
    """Planning refuses data in which an answer is empty."""
    is_partial: bool = False
    """It gives partial credit on free text, where rows that repeat a prompt are that prompt's references."""
    packages: tuple[str, ...] = ()
    """The versions of these packages go into fingerprints."""
    load: Callable[[], object] = lambda: None
    """Imports what `score` needs, so that the time limit on a reply does not have to cover that."""
    with_argument: Callable[[str], "Grader"] | None = None
    """Makes the grader that is named NAME:ARGUMENT."""


def on_text(compare: Callable[[str, str], float]) -> Callable[[Episode], float]:
    """Make a grader's `score` from a function of two texts: the reply without its reasoning, and a gold answer.

    Both come in one Unicode form. Of several references, the best match counts.
    """
    return lambda episode: max(compare(composed(episode.final), composed(gold)) for gold in episode.example.references)


def composed(text: str) -> str:
    """Return the text in Unicode's form NFC, so that texts which look the same are the same."""
    return unicodedata.normalize("NFC", text)

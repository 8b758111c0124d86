"""One way to score completions, for the training reward and the leaderboard's metric alike."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Protocol

from tuneproof.tasks.example import Example
from tuneproof.tasks.graders import GRADERS
from tuneproof.tasks.user_function import UserFunction


class Scorer(Protocol):
    def __call__(self, examples: Sequence[Example], completions: Sequence[str], seed: int = 0) -> list[float]:
        """A score for each completion. A broken scorer is never a wrong answer: it raises, or gives NaN."""


@contextmanager
def open_scorer(name: str, file: Path | None, time_limit: float) -> Iterator[Scorer]:
    """The function `name` of the user's `file`, or without a file the built-in grader of that name."""
    if file is not None:
        with closing(UserFunction(file, name, time_limit)) as function:
            yield function
        return

    def built_in(examples: Sequence[Example], completions: Sequence[str], seed: int = 0) -> list[float]:
        return [GRADERS[name](text, example.answer) for example, text in zip(examples, completions, strict=True)]

    yield built_in

"""Defines the few examples that stand for a whole split. Planning and the methods check the input against them."""

from typing import NamedTuple

from tuneproof.data.example import Example
from tuneproof.data.sketches import ANY_SHAPE
from tuneproof.errors import InputError


class Survey(NamedTuple):
    source: str
    """Errors call the split's source by this name."""
    size: int
    sample: list[Example]
    """Examples spread evenly over the split, starting with its first example."""
    golds: list[Example]
    """The first example of each distinct answer, the empty answer included."""
    prompts: int = 0
    """The number of different prompts among the `size` rows."""

    def require_answers(self, for_training: bool = False) -> None:
        """Refuse a split in which an answer is empty. Training can also do with a target or a demonstration."""
        blank = [example for example in self.golds if not example.answer]
        if for_training:
            blank = [example for example in blank if not (example.target or example.demonstration)]
        if len(blank) == len(self.golds):
            columns = list(self.golds[0].row)
            raise InputError(
                f"{self.source}: no answers found among {columns}. Name their column with `answer`. {ANY_SHAPE}"
            )
        if blank:
            raise InputError(f"{self.source}, {blank[0].place}: the answer is empty. Fill it in or remove the row.")

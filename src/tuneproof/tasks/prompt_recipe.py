"""What a run with `method = "prompt"` asks for, as recipes hold it. prompting.py acts on it."""

from tuneproof.storage import Frozen


class Shots(Frozen):
    count: int
    seed: int | None
    """None if each item gets the examples that are nearest to it."""
    data: str
    """The digest of the training examples that they are drawn from."""


class PromptRecipe(Frozen):
    """With its defaults, this leaves every prompt as it is."""

    shots: Shots | None = None
    system: str | None = None
    template: str | None = None
    prefill: str | None = None

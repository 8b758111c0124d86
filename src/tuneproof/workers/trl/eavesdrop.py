"""Gets the sampler's own log-probs out of `generate`, which trl 1.20 calls without keeping them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from tuneproof.workers.models.loading import without_peft


class Overheard:
    def __init__(self, temperature: float) -> None:
        self._temperature = temperature
        self._chosen: list[list[float]] = []
        self._latest: Tensor | None = None

    def hear(self, module: Any, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        # Each pass is fed the tokens that were chosen from the pass before, so only one distribution is held.
        if self._latest is not None:
            self._chosen.append(self._latest.gather(1, kwargs["input_ids"][:, -1:])[:, 0].tolist())
        self._latest = (output.logits[:, -1].float() / self._temperature).log_softmax(-1)

    def log_probs(self, completions: list[list[int]]) -> list[list[float]] | None:
        """None if the model was never called, as when another engine samples."""
        if (latest := self._latest) is None:
            return None
        return [
            [*(column[row] for column in self._chosen), latest[row, ids[-1]].item()][: len(ids)]
            for row, ids in enumerate(completions)
        ]


@contextmanager
def eavesdrop(model: Any, temperature: float) -> Iterator[Overheard]:
    overheard = Overheard(temperature)
    if any(isinstance(module, torch.nn.Dropout) and module.p for module in model.modules()):
        yield overheard  # Under dropout no two passes agree, so a comparison would show nothing.
        return
    with without_peft(model).register_forward_hook(overheard.hear, with_kwargs=True):
        yield overheard

"""A local teacher or target. It samples and scores on the token tree where that is right for its model."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from tuneproof.stages.recipes import Runtime
from tuneproof.workers.models.budget import within_memory
from tuneproof.workers.models.loading import without_peft
from tuneproof.workers.models.log_probs import plain_log_probs
from tuneproof.workers.models.rows import TokenRow
from tuneproof.workers.sampling.samplers import LocalSampler, decode_plainly


class FrozenModel(LocalSampler):
    def __init__(self, model: Any, runtime: Runtime, temperature: float = 1.0) -> None:
        super().__init__(model, decode_plainly)
        self._temperature = temperature
        self._log_probs: Callable[..., torch.Tensor] = plain_log_probs
        if runtime.fast_path:  # These are imported late, because verl's transformers is too old for them.
            from tuneproof.workers.token_tree.applicability import tree_obstacle
            from tuneproof.workers.token_tree.decoding import decode_on_tree
            from tuneproof.workers.token_tree.scoring import tree_log_probs

            if not tree_obstacle(without_peft(model), runtime.vision):
                self.decode, self._log_probs = decode_on_tree, tree_log_probs

    @torch.no_grad()
    def score(self, rows: Sequence[TokenRow]) -> list[list[float]]:
        """Return the log-probs of each row's scored tokens."""
        if not rows:
            return []
        log_probs = within_memory(self.model.device.type, lambda: self._log_probs(self.model, rows, self._temperature))
        return [values.tolist() for values in log_probs.split([len(row.scored) for row in rows])]

"""A frozen model in this process, which samples and scores on the token tree where that is right for it."""

from collections.abc import Sequence
from typing import Any

import torch

from tuneproof.stages.recipes import Runtime
from tuneproof.workers.models.budget import token_budget, within_memory
from tuneproof.workers.models.loading import without_peft
from tuneproof.workers.models.log_probs import plain_log_probs
from tuneproof.workers.models.rows import TokenRow
from tuneproof.workers.sampling.samplers import LocalSampler, decode_plainly


class FrozenModel:
    def __init__(self, model: Any, runtime: Runtime, temperature: float = 1.0) -> None:
        self.model, self.sampler, self._temperature = model, LocalSampler(model, decode_plainly), temperature
        self._log_probs = self._plainly
        if runtime.fast_path:  # The tree needs a newer transformers than verl allows.
            from tuneproof.workers.token_tree.applicability import tree_obstacle
            from tuneproof.workers.token_tree.decoding import decode_on_tree

            if not tree_obstacle(without_peft(model), runtime.vision):
                self.sampler, self._log_probs = LocalSampler(model, decode_on_tree), self._on_trees

    @torch.no_grad()
    def score(self, rows: Sequence[TokenRow]) -> list[list[float]]:
        return within_memory(self.model.device.type, lambda: self._log_probs(rows))

    def _plainly(self, rows: Sequence[TokenRow]) -> list[list[float]]:
        return [plain_log_probs(self.model, [row], self._temperature).tolist() for row in rows]

    def _on_trees(self, rows: Sequence[TokenRow]) -> list[list[float]]:
        from tuneproof.workers.token_tree.scoring import tree_log_probs
        from tuneproof.workers.token_tree.tree import split_by_budget

        scores: dict[int, torch.Tensor] = {}
        for part in split_by_budget([row.context for row in rows], token_budget(self.model), float("inf")):
            values = tree_log_probs(self.model, [rows[at] for at in part], self._temperature)
            scores |= dict(zip(part, values.split([len(rows[at].scored) for at in part]), strict=True))
        return [scores[at].tolist() for at in range(len(rows))]

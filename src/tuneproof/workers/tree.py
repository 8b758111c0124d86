"""The token tree: a batch laid out so that each distinct prefix is computed once.

Each node is a token. Its position is its depth, and it attends to its ancestors only, so the model gives it exactly
the hidden state that it would have in any of the sequences that pass through it.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tuneproof.workers.models import autocast, without_peft
from tuneproof.workers.rows import Row

ROOT = -1
# The mask is dense, so attention costs the square of a tree's size. Batches are cut into trees of about this many.
TOKEN_BUDGET = {"cpu": 768, "cuda": 4096}


class TokenTree:
    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.parents: list[int] = []
        self.depths: list[int] = []
        self._children: dict[tuple[int, int], int] = {}

    def __len__(self) -> int:
        return len(self.tokens)

    def child(self, parent: int, token: int, since: int = 0) -> int:
        """The node of `token` under `parent`, which is made unless there is one numbered `since` or later."""
        node = self._children.get((parent, token), ROOT)
        if node < since:
            node = self._children[parent, token] = len(self)
            self.tokens.append(token)
            self.parents.append(parent)
            self.depths.append(0 if parent == ROOT else self.depths[parent] + 1)
        return node

    def add(self, sequence: Sequence[int]) -> list[int]:
        """Returns the node of each token."""
        node = ROOT
        return [node := self.child(node, token) for token in sequence]

    def ancestry(self) -> Tensor:
        """[nodes, nodes]: whether the column is the row's node or one of its ancestors."""
        sees = np.eye(len(self), dtype=bool)
        for node, parent in enumerate(self.parents):
            if parent != ROOT:
                sees[node, :node] = sees[parent, :node]
        return torch.from_numpy(sees)

    def forward(self, model: Any, first: int = 0, sees: Tensor | None = None, cache: Any = None) -> Tensor:
        """Hidden states of the nodes from `first` on. Those before it must be in `cache`, and `sees` be their mask."""
        device = model.device
        with autocast(model):
            return (
                without_peft(model)
                .base_model(
                    input_ids=torch.tensor([self.tokens[first:]], device=device),
                    position_ids=torch.tensor([self.depths[first:]], device=device),
                    attention_mask=(self.ancestry() if sees is None else sees).to(device)[None, None],
                    cache=cache,
                    use_cache=cache is not None,
                )
                .last_hidden_state[0]
            )


def split_by_budget(
    model: Any, sequences: Sequence[Sequence[int]], max_rows: float = float("inf")
) -> Iterator[list[int]]:
    """Indices of sequences, in batches whose trees fit the budget. One that is too long gets a batch to itself."""
    budget = TOKEN_BUDGET[model.device.type]
    tree = TokenTree()
    batch: list[int] = []
    # In sorted order, sequences that share a prefix are neighbours.
    for index in sorted(range(len(sequences)), key=lambda index: tuple(sequences[index])):
        before = len(tree)
        tree.add(sequences[index])
        # A prompt longer than the budget is paid for anyway, so its samples may add a budget of their own.
        limit = budget + (len(sequences[batch[0]]) if batch and len(sequences[batch[0]]) > budget // 2 else 0)
        if batch and ((len(tree) > limit and len(tree) > before) or len(batch) >= max_rows):
            yield batch
            tree, batch = TokenTree(), []
            tree.add(sequences[index])
        batch.append(index)
    if batch:
        yield batch


def logits(model: Any, hidden: Tensor) -> Tensor:
    with autocast(model):
        return model.get_output_embeddings()(hidden).float()


def predictors(model: Any, rows: Sequence[Row]) -> tuple[Tensor, Tensor]:
    """The distinct hidden states that predict the rows' scored tokens, and for each token in turn its state's index."""
    tree = TokenTree()
    paths = [tree.add(row.context) for row in rows]
    nodes = [path[position - 1] for path, row in zip(paths, rows, strict=True) for position in row.scored]
    distinct, index = torch.tensor(nodes, device=model.device).unique(return_inverse=True)
    return tree.forward(model)[distinct], index


def tree_log_probs(model: Any, rows: Sequence[Row], temperature: float = 1.0) -> Tensor:
    """Log-probs of each row's scored tokens, one after another."""
    pieces: dict[int, Tensor] = {}
    for batch in split_by_budget(model, [row.context for row in rows]):
        hidden, index = predictors(model, own := [rows[place] for place in batch])
        targets = torch.tensor([token for row in own for token in row.targets], device=model.device)
        every = (logits(model, hidden) / temperature).log_softmax(-1)
        pieces.update(zip(batch, every[index, targets].split([len(row.scored) for row in own]), strict=True))
    return torch.cat([pieces[place] for place in range(len(rows))])


def plain_log_probs(model: Any, rows: Sequence[Row], temperature: float = 1.0) -> Tensor:
    """The same from the model's ordinary forward pass, one row at a time. Right for every architecture."""
    pieces = []
    for row in rows:
        ids, count = torch.tensor([row.context], device=model.device), row.scored[-1] - row.scored[0] + 1
        images = row.pictures.inputs(model, ids.shape[1]) if row.pictures else {}
        with autocast(model):
            output = without_peft(model)(input_ids=ids, logits_to_keep=count, use_cache=False, **images)
        wanted = output.logits[0, -count:][[position - row.scored[0] for position in row.scored]]
        every = (wanted.float() / temperature).log_softmax(-1)
        pieces.append(every.gather(1, torch.tensor(row.targets, device=model.device)[:, None])[:, 0])
    return torch.cat(pieces)

"""Says how many tokens a worker takes at once, from a model's sizes. Workers follow this, and planning estimates by it.

On a card the sizes come from its free memory. On a CPU they come from the model alone, because a batch's bounds change
its rounding, and a score should be the same on a machine with more memory.
"""

from typing import NamedTuple

from tuneproof.runtime.sizes import LOGIT_COPIES, ModelSizes
from tuneproof.settings import Precision

STARTING_TOKEN_BUDGET = {"cpu": 512, "cuda": 4096}
"""How many tokens go through a model at once, until memory runs out. The other sizes halve when this does."""
TREE_BUDGETS, CACHE_BUDGETS = {"cpu": 1, "cuda": 4}, 1024
"""However much memory there is, a pass over a token tree and a sampler's cache hold at most this many budgets."""
MOST_ROWS = {"cpu": 64, "cuda": 512}
"""Our sampler decodes at most this many rows at once. More would add memory, and hardly any speed."""
SLICES_PER_TREE, SLICE_COPIES = 4, 6
"""A tree's distributions over the vocabulary are made in slices, of which a loss holds up to six copies."""
REPLAYED_TREES = 2
"""The activation cache holds this many trees' worth of sampled tokens."""
SHARE_OF_FREE_MEMORY, LEAST_ROOM = 0.7, 700 * 2**20
SMALLEST_BUSY_TREE = 1024
"""Down to this many tokens a pass, we cut an update into more parts. Below it, we compute its activations twice."""


class Budgets(NamedTuple):
    tree: int
    """One pass over a tree has about this many tokens. Their activations are where a training's memory goes."""
    cache: int
    """A sampler holds the keys and values of at most this many tokens."""


def budgets_for(
    sizes: ModelSizes | None,
    precision: Precision,
    device: str,
    budget: int,
    free_bytes: int | None = None,
    keeps_activations: bool = False,
) -> Budgets:
    """Return the sizes at the token budget `budget`. Without `free_bytes`, each may take as much as the weights do.

    A pass `keeps_activations` if it has a gradient and no checkpointing. On a CPU, every pass is sized as if it did.
    """
    if sizes is None:
        return Budgets(tree=budget, cache=32 * budget)
    room = max(LEAST_ROOM, sizes.weight_bytes(precision)) if free_bytes is None else SHARE_OF_FREE_MEMORY * free_bytes
    room *= budget / STARTING_TOKEN_BUDGET[device]
    activations = sizes.activation_bytes_per_token(
        precision, is_checkpointed=device == "cuda" and not keeps_activations
    )
    logits = SLICE_COPIES * sizes.logit_bytes_per_token / SLICES_PER_TREE
    return Budgets(
        tree=min(TREE_BUDGETS[device] * budget, _rounded(room / (activations + logits))),
        cache=min(CACHE_BUDGETS * budget, _rounded(room / max(1, sizes.cache_bytes_per_token(precision)))),
    )


def activations_fit(sizes: ModelSizes, precision: Precision, tokens: int, on_tree: bool, free_bytes: int) -> bool:
    """Return whether an update can do without activation checkpointing, if one of its passes must take `tokens`."""
    copies: float = LOGIT_COPIES
    if on_tree:
        tokens, copies = max(tokens, SMALLEST_BUSY_TREE), SLICE_COPIES / SLICES_PER_TREE
    per_token = (
        sizes.activation_bytes_per_token(precision, is_checkpointed=False) + copies * sizes.logit_bytes_per_token
    )
    return tokens * per_token <= SHARE_OF_FREE_MEMORY * free_bytes


def _rounded(tokens: float) -> int:
    """Keep only the first three binary digits, so that a small change in free memory seldom changes a batch."""
    whole = max(1, int(tokens))
    dropped = max(0, whole.bit_length() - 3)
    return whole >> dropped << dropped

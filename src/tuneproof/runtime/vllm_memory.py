"""Works out vLLM's share of a card from the model, the batch and what else is on the card. It needs no torch.

Planning and our sampler call this. verl's servers get their shares in workers/verl/card_shares.py.
"""

from typing import NamedTuple

from tuneproof.runtime.sizes import BYTES, LOGIT_COPIES, OPTIMIZER_BYTES, ModelSizes
from tuneproof.settings import Precision

GIB = 2**30
HEADROOM = 0.08
"""The part of the card that is given to no one, as in vLLM's own default."""
GRAPH_BYTES = 3 * GIB // 2
"""The allowance for vLLM's CUDA graphs, and its kernels' workspaces."""
MOST_SEQUENCES, TOKENS_PER_PASS = 256, 4096
"""vLLM is told to run at most this many sequences at once, and to read at most this many tokens in one pass."""
SPARE_TOKENS = 256
"""The cache comes in blocks, so a sequence may take this many tokens more than it has."""
LEARNING_TOKENS = 2048
"""An update keeps the activations of this many tokens at once, or of one row if that is longer."""


class Workload(NamedTuple):
    """What a stage asks of vLLM."""

    sequences: int = MOST_SEQUENCES
    """It samples this many at once."""
    tokens: int | None = None
    """Its longest sequence has this many, with the reply. None stands for any number that the model can take."""
    lora_rank: int = 0
    """The rank of its adapters, or 0 without any."""
    trains: bool = False
    """If set, a trainer's updates on the same card come between its batches."""
    validates: bool = False
    """If set, it goes on to score the training's snapshots."""


class VllmMemory(NamedTuple):
    total_bytes: int
    cache_bytes: int
    """The part of the total that holds keys and values."""
    sequences: int
    """vLLM may run this many at once."""
    sleeps: bool
    """If set, it must give its memory up for each update."""


def vllm_memory(sizes: ModelSizes, precision: Precision, work: Workload, card: int, taken: int) -> VllmMemory | None:
    """Return what vLLM gets of a card on which other models take `taken` bytes, or None if no sequence would fit.

    It gets a cache for the whole batch if there is room, and no more. Sleeping copies its weights to the host and back
    at every step, so it sleeps only where that at least doubles its cache.
    """
    if work.validates:  # Validation is faster with full batches, but not by enough to sleep through each update.
        roomy = vllm_memory(sizes, precision, work._replace(sequences=MOST_SEQUENCES, validates=False), card, taken)
        if roomy and not roomy.sleeps:
            return roomy
    sequences = min(work.sequences, MOST_SEQUENCES)
    adapter_parameters = sizes.adapter_parameters(work.lora_rank)
    fixed = sizes.weight_bytes(precision) + adapter_parameters * BYTES[precision] + GRAPH_BYTES
    fixed += TOKENS_PER_PASS * sizes.layer_bytes_per_token(precision)
    fixed += sequences * LOGIT_COPIES * sizes.logit_bytes_per_token
    state = sizes.state_bytes

    def cache_for(tokens: int) -> int:
        return (tokens + SPARE_TOKENS) * sizes.cache_bytes_per_token(precision) + state

    room, update = int(card * (1 - HEADROOM)) - taken - fixed, 0
    if work.trains:
        room -= adapter_parameters * OPTIMIZER_BYTES
        per_token = sizes.activation_bytes_per_token(precision, is_checkpointed=False) + 2 * sizes.logit_bytes_per_token
        update = max(LEARNING_TOKENS, work.tokens or 0) * per_token
    least, longest = cache_for(work.tokens or 0), work.tokens or sizes.context
    if room < least:
        return None
    most = min(room, sequences * cache_for(longest)) if longest else room
    cache = min(most, room - update)
    sleeps = work.trains and cache < max(least, most // 2)
    if sleeps:
        cache = most
    if state:  # vLLM 0.30 refuses to start with more sequences than it has states for.
        sequences = min(sequences, cache // state)
    return VllmMemory(fixed + cache, cache, sequences, sleeps)

"""Says how many tokens a worker takes at once, from a model's sizes. Workers follow this, and planning estimates by it.

On a card the sizes come from its free memory. On a CPU they come from the model alone, because a batch's bounds change
its rounding, and a score should be the same on a machine with more memory.
"""

from typing import NamedTuple

from tuneproof.runtime.sizes import LOGIT_COPIES, STATES_IN_VLLM, ModelSizes
from tuneproof.settings import Precision

STARTING_TOKEN_BUDGET = {"cpu": 512, "cuda": 4096}
"""How many tokens go through a model at once, until memory runs out. The other sizes halve when this does."""
TREE_BUDGETS, CACHE_BUDGETS = {"cpu": 1, "cuda": 4}, 1024
"""However much memory there is, a pass over a token tree and a sampler's cache hold at most this many budgets."""
MOST_ROWS = {"cpu": 64, "cuda": 512}
"""Our sampler decodes at most this many rows at once. More would add memory, and hardly any speed."""
WORTH_A_SHELF = 1024
"""To attend to what rows share apart takes about as long as to read the keys of this many tokens."""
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
    state: int = 0
    """A sequence's recurrent states take as much room as this many tokens."""


class Decoding(NamedTuple):
    """What our sampler is asked for at once."""

    rows: int
    prompts: int
    """So many of the rows' prompts differ."""
    shared: int
    """All prompts start with the same so many tokens."""
    longest_prompt: int
    max_new_tokens: int


class LanePlan(NamedTuple):
    """The sizes of the three shelves of workers/token_tree/lanes.py. A shelf of 0 tokens is not used."""

    shared: int
    prompts: int
    prompt_tokens: int
    lanes: int
    lane_tokens: int

    @property
    def tokens(self) -> int:
        return self.shared + self.prompts * self.prompt_tokens + self.lanes * self.lane_tokens


def plan_lanes(work: Decoding, budgets: Budgets, device: str) -> LanePlan:
    """Return the most lanes that fit the cache. What they share gets a shelf of its own, where that saves enough."""
    most, group = min(work.rows, MOST_ROWS[device]), work.rows // work.prompts
    shared = work.shared if work.shared * (most - 1) >= WORTH_A_SHELF else 0
    own = work.longest_prompt - shared
    prompt_tokens = own if own * (most - most // group) >= WORTH_A_SHELF else 0

    def with_lanes(lanes: int) -> LanePlan:
        # A prompt stays until the last of its rows is done, so twice as many may be running as have all theirs.
        prompts = min(lanes, -(-2 * lanes // group), work.prompts) if prompt_tokens else lanes
        return LanePlan(shared, prompts, prompt_tokens, lanes, own - prompt_tokens + work.max_new_tokens)

    plans = map(with_lanes, range(most, 0, -1))
    return next((plan for plan in plans if plan.tokens + plan.lanes * budgets.state <= budgets.cache), with_lanes(1))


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
    per_token = max(1, sizes.cache_bytes_per_token(precision))
    return Budgets(
        tree=min(TREE_BUDGETS[device] * budget, _rounded(room / (activations + logits))),
        cache=min(CACHE_BUDGETS * budget, _rounded(room / per_token)),
        state=sizes.state_bytes // STATES_IN_VLLM // per_token,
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

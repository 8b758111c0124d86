"""Divides a card between verl's trainer and its vLLM servers, once the card is known. This module imports no verl."""

from tuneproof.errors import InputError
from tuneproof.runtime.sizes import LOGIT_COPIES, ModelSizes, sizes_in
from tuneproof.runtime.vllm_memory import GIB, GRAPH_BYTES, MOST_SEQUENCES
from tuneproof.stages.recipes import TrainRecipe
from tuneproof.workers.verl.translation import TEACHER, TEACHER_CHUNK_TOKENS, VerlInputs, VerlSettings, under

COPIES_OF_LOGITS = 3
"""vLLM 0.24 holds this many for a prompt's log-probs, and leaves no room for them within its share."""
RESERVE_BYTES, LARGEST_SHARE = 3 * GIB, 0.9
"""What a server's share leaves out: each process's CUDA context, NCCL's buffers and vLLM's graphs."""
SHARE_FOR_AN_UPDATE, LARGEST_MICRO_BATCH = 0.5, 16384
"""verl pads a micro-batch's rows, and cannot try again if memory runs out. So half of the free memory is kept spare."""


def micro_batch_tokens(recipe: TrainRecipe, inputs: VerlInputs, has_critic: bool, card: int | None) -> int:
    """Return how many tokens a rank takes at once on a card of `card` bytes. A longer row goes through alone."""
    if not (card and (policy := sizes_in(inputs.model))):
        return inputs.token_budget
    free = card - _shard_bytes(recipe, policy, has_critic) - RESERVE_BYTES
    activations = policy.activation_bytes_per_token(recipe.runtime.precision, is_checkpointed=True)
    tokens = SHARE_FOR_AN_UPDATE * free / (activations + LOGIT_COPIES * policy.logit_bytes_per_token)
    return int(min(max(tokens, 1), LARGEST_MICRO_BATCH))


def card_shares(recipe: TrainRecipe, inputs: VerlInputs, has_critic: bool, card: int | None) -> VerlSettings:
    """Return the servers' settings for cards of `card` bytes. Where a size is unknown, verl's own half stays."""
    shares: VerlSettings = {}
    if card and (policy := sizes_in(inputs.model)):
        remedy = (
            "Raise `gpus`, which makes the trainer's part smaller, lower `max_new_tokens`, or take a smaller model."
        )
        shard = _shard_bytes(recipe, policy, has_critic)
        shares |= under(
            "actor_rollout_ref.rollout", _share(recipe, policy, inputs.longest, shard, card, "the model", remedy)
        )
    if card and recipe.layout.teachers and inputs.teacher and (teacher := sizes_in(inputs.teacher)):
        logits = COPIES_OF_LOGITS * TEACHER_CHUNK_TOKENS * teacher.logit_bytes_per_token
        longest = inputs.teacher_context or inputs.longest
        share = _share(recipe, teacher, longest, logits, card, "the teacher", "Serve it, or take a smaller one.")
        shares |= under(f"{TEACHER}.inference", share)
    return shares


def _shard_bytes(recipe: TrainRecipe, policy: ModelSizes, has_critic: bool) -> int:
    return (1 + has_critic) * policy.held_bytes(recipe.lora.rank, recipe.runtime.precision) // recipe.layout.ranks


def _share(
    recipe: TrainRecipe, sizes: ModelSizes, tokens: int, taken: int, card: int, role: str, remedy: str
) -> VerlSettings:
    """Return one server's settings. It sleeps through each update, so it gets all that is not `taken`."""
    precision = recipe.runtime.precision
    needed = sizes.weight_bytes(precision) + tokens * sizes.cache_bytes_per_token(precision) + sizes.state_bytes
    room = min(card - taken - RESERVE_BYTES, LARGEST_SHARE * card)
    if room < needed:
        raise InputError(
            f"gpus: vLLM needs {needed / GIB:.1f} GiB for {role} and one sequence of {tokens} tokens, and "
            f"{max(room, 0) / GIB:.1f} GiB of a card's {card / GIB:.1f} are left for it. {remedy}"
        )
    sequences = MOST_SEQUENCES
    if sizes.state_bytes:  # vLLM 0.24 refuses to start with more sequences than it has states for.
        sequences = min(sequences, 1 + int(max(0, room - needed - GRAPH_BYTES) // sizes.state_bytes))
    return {"gpu_memory_utilization": round(room / card, 3), "max_num_seqs": sequences}

"""Gives each of verl's vLLM servers its share of a card, for `on_policy`. This module imports no verl."""

from tuneproof.errors import InputError
from tuneproof.runtime.sizes import ModelSizes, sizes_in
from tuneproof.runtime.vllm_memory import GIB
from tuneproof.stages.recipes import TrainRecipe
from tuneproof.workers.verl.translation import TEACHER, TEACHER_CHUNK_TOKENS, VerlInputs, VerlSettings

COPIES_OF_LOGITS = 3
"""vLLM 0.24 holds this many for a prompt's log-probs, and leaves no room for them within its share."""
RESERVE_BYTES, LARGEST_SHARE = 3 * GIB, 0.9
"""What a server's share leaves out: each process's CUDA context, NCCL's buffers and vLLM's graphs."""


def card_shares(recipe: TrainRecipe, inputs: VerlInputs, has_critic: bool, card: int | None) -> VerlSettings:
    """Return the settings for cards of `card` bytes. Where a size is unknown, verl's own half of the card stays."""
    shares: VerlSettings = {}
    if card and (policy := sizes_in(inputs.model)):
        shard = (1 + has_critic) * policy.held_bytes(recipe.lora.rank, recipe.runtime.precision) // recipe.layout.ranks
        remedy = (
            "Raise `gpus`, which makes the trainer's part smaller, lower `max_new_tokens`, or take a smaller model."
        )
        share = _share(recipe, policy, inputs.longest, shard, card, "the model", remedy)
        shares["actor_rollout_ref.rollout.gpu_memory_utilization"] = share
    if card and recipe.layout.teachers and inputs.teacher and (teacher := sizes_in(inputs.teacher)):
        logits = COPIES_OF_LOGITS * TEACHER_CHUNK_TOKENS * teacher.logit_bytes_per_token
        longest = inputs.teacher_context or inputs.longest
        share = _share(recipe, teacher, longest, logits, card, "the teacher", "Serve it, or take a smaller one.")
        shares[f"{TEACHER}.inference.gpu_memory_utilization"] = share
    return shares


def _share(recipe: TrainRecipe, sizes: ModelSizes, tokens: int, taken: int, card: int, role: str, remedy: str) -> float:
    """Return one server's share. It sleeps through each update, so it gets all that is not `taken`."""
    precision = recipe.runtime.precision
    needed = sizes.weight_bytes(precision) + tokens * sizes.cache_bytes_per_token(precision)
    room = min(card - taken - RESERVE_BYTES, LARGEST_SHARE * card)
    if room < needed:
        raise InputError(
            f"gpus: vLLM needs {needed / GIB:.1f} GiB for {role} and one sequence of {tokens} tokens, and "
            f"{max(room, 0) / GIB:.1f} GiB of a card's {card / GIB:.1f} are left for it. {remedy}"
        )
    return round(room / card, 3)

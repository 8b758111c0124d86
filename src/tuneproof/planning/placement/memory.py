"""Estimates a stage's peak memory on one device, from its models' sizes and the lengths of its sequences.

It follows what the workers hold at once. benchmarks/memory.py compares it with measured peaks.
"""

from bisect import bisect_left
from typing import NamedTuple

from tuneproof.runtime.budgets import (
    REPLAYED_TREES,
    SLICES_PER_TREE,
    STARTING_TOKEN_BUDGET,
    Decoding,
    budgets_for,
    plan_lanes,
)
from tuneproof.runtime.sizes import BYTES, LOGIT_COPIES, ModelSizes
from tuneproof.runtime.vllm_memory import GIB, Workload, vllm_memory
from tuneproof.settings import Precision
from tuneproof.stages.recipes import Quantization, SamplerName

MIB = 2**20
LIBRARY_BYTES = {"cpu": 700 * MIB, "cuda": GIB}
"""On a card, this is CUDA's context and its libraries' workspaces."""
SLACK = 1.25
"""An allocator holds this much for each byte of tensors that come and go."""
REPLAYED_SHARE = 0.42
"""The outputs of the linear layers, which the activation cache keeps, are this share of a token's activations."""
LARGEST_CARD_MIB = 2**24
QUESTION_TOKENS = 120
"""A judge reads about this many for its instructions and a rubric."""


class Load(NamedTuple):
    """All that a stage's memory depends on. To try a setting, replace its field."""

    device: str
    precision: Precision
    quantization: Quantization | None
    sampler: SamplerName
    fast_path: bool
    model: ModelSizes | None
    """It is None if a server has the model. The same goes for the next three, which a stage may also lack."""
    teacher: ModelSizes | None
    target: ModelSizes | None
    classifier: ModelSizes | None
    prompt_tokens: int
    """The longest prompt has this many. Where nothing is sampled, they include its reply."""
    teacher_shares_weights: bool = False
    """On trl, a teacher that is the student's own model, with or without an adapter, takes no second copy."""
    shared_tokens: int = 0
    prompts: int = 1
    """A batch has this many prompts."""
    rows_per_prompt: int = 1
    max_new_tokens: int = 0
    turns: int = 1
    lora_rank: int = 0
    """0 unless the stage trains."""
    is_sharded: bool = False
    """If set, the model is split over `ranks` cards, and a teacher has a card of its own."""
    ranks: int = 1
    sequence_parallel: int = 1
    has_critic: bool = False
    judge: ModelSizes | None = None
    """The larger of the stage's local judges. It never holds two at once."""

    @property
    def models(self) -> tuple[ModelSizes | None, ...]:
        return self.model, self.teacher, self.target, self.classifier

    @property
    def longest(self) -> int:
        tokens = self.prompt_tokens + self.max_new_tokens * self.turns
        return min(tokens, (self.model and self.model.context) or tokens)

    @property
    def rows(self) -> int:
        return self.prompts * self.rows_per_prompt

    @property
    def is_on_tree(self) -> bool:
        models = filter(None, (self.model, self.teacher))
        return self.fast_path and all(model.suits_tree for model in models)

    def tokens_in(self, rows: int) -> int:
        """Count the tokens of this many rows. A tree holds a prefix once."""
        if not self.is_on_tree:
            return rows * self.longest
        own = self.prompt_tokens - self.shared_tokens
        replies = rows * max(0, self.longest - self.prompt_tokens)
        return self.shared_tokens + -(-rows // self.rows_per_prompt) * own + replies


def usual_bytes(load: Load) -> int:
    """Return the peak at the usual sizes. On a card with memory to spare, a worker and vLLM take larger ones."""
    return _peak(load, STARTING_TOKEN_BUDGET[load.device])


def least_bytes(load: Load) -> int:
    """Return the least that will do. Where memory is short, a worker takes single rows."""
    return _peak(load, budget=1)


def _peak(load: Load, budget: int) -> int:
    held = LIBRARY_BYTES[load.device]
    held += load.target.weight_bytes(load.precision) if load.target else 0  # A target is never quantised.
    held += load.classifier.weight_bytes("fp32") if load.classifier else 0
    held += load.judge.weight_bytes(load.precision) if load.judge else 0  # Nor is a judge.
    if not (model := load.model):
        return held + round(SLACK * _judging(load, budget))
    teacher = 0 if load.teacher_shares_weights and not load.is_sharded else _weights(load, load.teacher)
    own_card = (
        _card_for_vllm(load, load.teacher, 0) if load.teacher and load.is_sharded and load.device == "cuda" else 0
    )
    held += 0 if own_card else teacher
    if load.quantization and load.device == "cpu":  # The file that the weights were made from stays mapped.
        held += model.weight_bytes("bf16")
    if load.lora_rank or load.sampler != "vllm":
        whole = model.held_bytes(load.lora_rank, load.precision, load.quantization)
        held += (1 + load.has_critic) * whole // load.ranks
        held += _replayed(load, model, budget)
    peaks = [own_card, held + round(SLACK * _update(load, model, budget)) if load.lora_rank else held]
    peaks.append(held + round(SLACK * _judging(load, budget)))
    if load.sampler == "vllm":  # It sleeps through an update that would not fit beside it.
        peaks.append(_card_for_vllm(load, model, held))
    elif load.max_new_tokens:
        peaks.append(held + round(SLACK * _sampling(load, model, budget)))
    return max(peaks)


def _weights(load: Load, model: ModelSizes | None) -> int:
    return model.weight_bytes(load.precision, load.quantization) if model else 0


def _replayed(load: Load, model: ModelSizes, budget: int) -> int:
    """Return what the activation cache holds from sampling until the update. Only fp32 on a CPU has one."""
    is_used = load.is_on_tree and load.device == "cpu" and load.precision == "fp32" and not load.quantization
    if not (is_used and load.lora_rank and load.max_new_tokens) or load.sampler == "vllm":
        return 0
    tokens = min(load.tokens_in(load.rows), REPLAYED_TREES * budgets_for(model, "fp32", "cpu", budget).tree)
    return round(tokens * REPLAYED_SHARE * model.activation_bytes_per_token("fp32", is_checkpointed=False))


def _update(load: Load, model: ModelSizes, budget: int) -> int:
    """Return what a forward and a backward pass take. A tree makes its logits in slices."""
    tree = budgets_for(model, load.precision, load.device, budget).tree
    at_once = tree if load.is_on_tree else budget if load.is_sharded else int(1.5 * budget)
    tokens = max(load.longest, min(load.tokens_in(load.rows), at_once)) // load.sequence_parallel
    activations = tokens * model.activation_bytes_per_token(load.precision, is_checkpointed=load.device == "cuda")
    distributions = min(tokens, max(1, tree // SLICES_PER_TREE)) if load.is_on_tree else tokens
    logits = distributions * (LOGIT_COPIES + 2 * bool(load.teacher)) * model.logit_bytes_per_token
    # A rank gathers the whole of the embeddings, and of the layer that it is at.
    gathered = model.embedding_parameters + 2 * model.parameters // model.layers if load.ranks > 1 else 0
    return activations + logits + gathered * BYTES[load.precision]


def _sampling(load: Load, model: ModelSizes, budget: int) -> int:
    """Return what our own sampler takes. Off the tree, rows share nothing."""
    budgets = budgets_for(model, load.precision, load.device, budget)
    longest_prompt = max(1, load.longest - load.max_new_tokens)
    distinct, shared = (load.prompts, min(load.shared_tokens, longest_prompt)) if load.is_on_tree else (load.rows, 0)
    plan = plan_lanes(Decoding(load.rows, distinct, shared, longest_prompt, load.max_new_tokens), budgets, load.device)
    rows, cached = plan.lanes, plan.tokens + plan.lanes * budgets.state
    prompts = max(longest_prompt, min(rows * load.prompt_tokens, budgets.tree))
    reading = prompts * (model.layer_bytes_per_token(load.precision) + model.cache_bytes_per_token(load.precision))
    choosing = rows * LOGIT_COPIES * model.logit_bytes_per_token
    return cached * model.cache_bytes_per_token(load.precision) + max(reading, choosing)


def _judging(load: Load, budget: int) -> int:
    """Return what a judge takes to read a budget of questions, or one. A question holds a gold beside the reply."""
    tokens = max(budget, QUESTION_TOKENS + load.prompt_tokens + 2 * load.max_new_tokens)
    return tokens * load.judge.layer_bytes_per_token(load.precision) if load.judge else 0


def _card_for_vllm(load: Load, model: ModelSizes, taken: int) -> int:
    """Return the smallest card on which vLLM would start, if others take `taken` bytes of it."""
    work = Workload(load.rows, load.longest, load.lora_rank)

    def has_room(mebibytes: int) -> bool:
        return vllm_memory(model, load.precision, work, mebibytes * MIB, taken) is not None

    return bisect_left(range(LARGEST_CARD_MIB), True, key=has_room) * MIB

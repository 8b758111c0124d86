"""Says how much memory the parts of a model take, from its config and without torch.

Planning adds these up to tell whether a stage fits the card, and vLLM's share of the card comes from them too.
"""

import math
from pathlib import Path
from typing import Any, NamedTuple

from tuneproof.errors import InputError
from tuneproof.runtime.model_files import read_headers
from tuneproof.settings import Precision
from tuneproof.stages.recipes import Quantization
from tuneproof.storage import read_object

BYTES = {"fp32": 4, "bf16": 2}
OPTIMIZER_BYTES = 3 * BYTES["fp32"]
"""What training adds to each parameter of an adapter: a gradient, and Adam's two moments."""
LOGIT_COPIES = 4
"""How many distributions over the vocabulary are held at once, for each token that is drawn or learnt."""
NF4_BYTES = 0.5 + 4 / 64
"""A weight takes four bits, and each block of 64 has a scale in fp32."""
STATE_BYTES_PER_WIDTH, STATES_IN_VLLM = 1024, 3
"""A layer with a recurrent state, such as Qwen3.5's, keeps up to 1 KiB for each unit of its width. vLLM has copies."""
TREE_LAYERS = ("full_attention", "sliding_attention", "linear_attention", "conv")
LAYERS_WITHOUT_CACHE = ("linear_attention", "mamba", "conv")


class ModelSizes(NamedTuple):
    """A decoder's dimensions. For example, Qwen3-1.7B caches 112 KiB a token:

    sizes_in(folder).cache_bytes_per_token("bf16") == 2 * 28 * 1024 * 2
    """

    parameters: int
    layers: int
    cached_layers: int
    """The layers that keep keys and values. The others have a state of a fixed size."""
    suits_tree: bool
    """Whether the token tree knows all its kinds of layer, and its attention has neither a cap nor sinks."""
    width: int
    query_width: int
    key_width: int
    mlp_width: int
    """In a mixture of experts, this is the width of all the experts that one token goes through."""
    vocabulary: int
    context: int | None
    embedding_parameters: int
    """The embeddings and, unless it is tied to them, the head."""
    expert_parameters: int

    def weight_bytes(self, precision: Precision, quantization: Quantization | None = None) -> int:
        """bitsandbytes 0.50 quantises only linear layers. Embeddings, the head and stacked experts are none."""
        linear = max(0, self.parameters - self.embedding_parameters - self.expert_parameters)
        quantised = linear if quantization else 0
        return round((self.parameters - quantised) * BYTES[precision] + quantised * NF4_BYTES)

    def adapter_parameters(self, lora_rank: int) -> int:
        """Count the parameters of a LoRA adapter on every linear layer."""
        attention = 4 * self.width + 2 * self.query_width + 2 * self.key_width
        mlp = 3 * (self.width + self.mlp_width)
        return self.layers * lora_rank * (attention + mlp)

    def held_bytes(self, lora_rank: int, precision: Precision, quantization: Quantization | None = None) -> int:
        """Return what a trainer holds between updates: the weights, and an adapter with its start and its optimizer."""
        per_parameter = 2 * BYTES["fp32"] + OPTIMIZER_BYTES
        return self.weight_bytes(precision, quantization) + self.adapter_parameters(lora_rank) * per_parameter

    def cache_bytes_per_token(self, precision: Precision) -> int:
        """A layer with a sliding window counts in full, which is exact up to the window's length."""
        return 2 * self.cached_layers * self.key_width * BYTES[precision]

    @property
    def state_bytes(self) -> int:
        """What vLLM holds for a sequence of any length. It is 0 unless some layers keep a state, and no cache."""
        return STATES_IN_VLLM * STATE_BYTES_PER_WIDTH * self.layers * self.width * (self.cached_layers < self.layers)

    def layer_bytes_per_token(self, precision: Precision) -> int:
        """Return what one layer computes for a token, which is also about the peak of a pass without gradients."""
        return (6 * self.width + 4 * self.query_width + 2 * self.key_width + 4 * self.mlp_width) * BYTES[precision]

    def activation_bytes_per_token(self, precision: Precision, is_checkpointed: bool) -> int:
        """Return what a backward pass needs. With checkpointing, that is each layer's input, and one layer whole."""
        layer = self.layer_bytes_per_token(precision)
        kept_per_layer = self.width * BYTES[precision] if is_checkpointed else layer
        return self.layers * kept_per_layer + layer

    @property
    def logit_bytes_per_token(self) -> int:
        """One distribution over the vocabulary, which is in fp32 whatever the precision."""
        return self.vocabulary * BYTES["fp32"]


def model_sizes(config: dict[str, Any], parameters: int | None = None) -> ModelSizes | None:
    """Return None for a config that names its sizes in unknown ways. Without `parameters`, they are estimated."""
    text = config["text_config"] if isinstance(config.get("text_config"), dict) else config

    def size(*keys: str) -> int:
        """Return the first of these keys that is set. Some configs list a size for each layer."""
        value = next(filter(None, map(text.get, keys)), 0)
        value = max(value) if isinstance(value, list) else value
        return value if isinstance(value, int) else 0

    width, layers = size("hidden_size", "n_embd", "d_model"), size("num_hidden_layers", "n_layer", "n_layers")
    heads, vocabulary = size("num_attention_heads", "n_head", "n_heads"), size("vocab_size")
    if not (width and layers and heads and vocabulary):
        return None
    head_width = size("head_dim") or width // heads
    query_width, key_width = heads * head_width, (size("num_key_value_heads") or heads) * head_width
    # A config without `intermediate_size` is of GPT-2's kind, whose two matrices hold as much as three of this width.
    dense_width = size("intermediate_size") or (size("n_inner", "ffn_dim") or 4 * width) * 2 // 3
    experts = size("num_local_experts", "num_experts", "n_routed_experts")
    expert_width = size("moe_intermediate_size") or dense_width
    is_tied = text.get("tie_word_embeddings", config.get("tie_word_embeddings", True))
    embedding_parameters = vocabulary * width * (1 if is_tied else 2)
    expert_parameters = layers * experts * 3 * width * expert_width
    attention_parameters = layers * 2 * width * (query_width + key_width)
    mlp_parameters = expert_parameters or layers * 3 * width * dense_width
    if config.get("quantization_config"):  # Its files hold several weights in each number.
        parameters = None
    kinds = text.get("layer_types") or ()
    needs_eager_attention = text.get("attn_logit_softcapping") or text.get("model_type") == "gpt_oss"
    has_other_recurrence = "linear_attention" in kinds and "linear_num_value_heads" not in text  # As Mamba has.
    return ModelSizes(
        parameters=parameters or embedding_parameters + attention_parameters + mlp_parameters,
        layers=layers,
        cached_layers=layers - sum(kind in LAYERS_WITHOUT_CACHE for kind in kinds),
        suits_tree=set(kinds) <= set(TREE_LAYERS) and not (needs_eager_attention or has_other_recurrence),
        width=width,
        query_width=query_width,
        key_width=key_width,
        mlp_width=(size("num_experts_per_tok", "top_k_experts") or 1) * expert_width if experts else dense_width,
        vocabulary=vocabulary,
        context=size("max_position_embeddings", "n_positions") or None,
        embedding_parameters=embedding_parameters,
        expert_parameters=expert_parameters,
    )


def sizes_in(folder: Path, parameters: int | None = None) -> ModelSizes | None:
    """Return the sizes of the model in a folder, or None if its config cannot be read or understood.

    Without `parameters`, they are counted in its weights or, if it lacks some of those, estimated.
    """
    return model_sizes(read_object(folder / "config.json"), parameters or stored_parameters(folder))


def stored_parameters(folder: Path) -> int:
    """Count the parameters from the headers of the weight files. A missing or damaged file gives 0."""
    try:
        return sum(math.prod(tensor.shape) for tensor in read_headers(folder).values())
    except InputError:
        return 0

"""Tiny random models of real families: each has its family's architecture, and the chat template that trl ships."""
# ruff: noqa: RUF001

import importlib.util
import itertools
import re
from dataclasses import dataclass, field
from pathlib import Path

import tiny
from tuneproof.workers.models.chat_template import FIXED_DATE

TEMPLATES = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
MARKER = re.compile(r"<\|\"\|>|<[|｜/]?[\w▁/:]+[|｜]?>|\[/?(?:[A-Z_]{4,}|gMASK)\]")
"""What looks like a token of its own in a template."""
ORDINARY_MARKERS = re.compile(r"</?(think|tools|tool_call|tool_response|arg_key|arg_value|function|parameter)>")
"""Those that real tokenizers do not call special, so that decoding never leaves them out."""
LINEAR_ATTENTION = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 32} | {
    f"linear_{name}": size
    for name, size in [("key_head_dim", 8), ("value_head_dim", 4), ("num_key_heads", 2), ("num_value_heads", 4)]
}
"""The settings of a tiny qwen3_5_text."""


@dataclass(frozen=True)
class Family:
    template: str | None
    """The name of trl's file, without its suffix."""
    eos: str
    bos: str | None = None
    architecture: str = "llama"
    settings: dict = field(default_factory=dict)
    """Keys of the language model's config, beyond `tiny.SIZES`."""
    vision: dict | None = None
    """The config of a vision tower, for a checkpoint that declares a class which has one."""
    thoughtful_reply: str | None = None
    """How the family thinks and then answers, after the prompt that `thinking = true` gives. See `teach_reply`."""


_WINDOW = {"sliding_window": 8}
_ALTERNATING = _WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
_TOWER = {"hidden_size": 16, "intermediate_size": 16}
_QWEN_THOUGHT = "<think>\nhmm\n</think>\n\n{colour}<|im_end|>"
_HARMONY = "<|channel|>analysis<|message|>hmm<|end|><|start|>assistant<|channel|>final<|message|>{colour}<|return|>"
FAMILIES = {
    "qwen2_5": Family("qwen2_5", "<|im_end|>"),
    "qwen2_5_base": Family("qwen2_5_base", "<|endoftext|>"),
    "qwen3": Family("qwen3", "<|im_end|>", architecture="qwen3", thoughtful_reply=_QWEN_THOUGHT),
    "qwen3_moe": Family(
        "qwen3",
        "<|im_end|>",
        architecture="qwen3_moe",
        settings={"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
        thoughtful_reply=_QWEN_THOUGHT,
    ),
    "qwen3_5": Family(
        "qwen3_5_think",
        "<|im_end|>",
        architecture="qwen3_5",
        settings={
            "head_dim": 32,
            "layer_types": ["linear_attention", "full_attention"],
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
            "linear_key_head_dim": 8,
            "linear_value_head_dim": 8,
            "rope_parameters": {
                "rope_type": "default",
                "rope_theta": 10_000.0,
                "partial_rotary_factor": 0.25,
                "mrope_interleaved": True,
                "mrope_section": [2, 1, 1],
            },
        },
        vision=_TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": tiny.SIZES["hidden_size"]},
        thoughtful_reply=_QWEN_THOUGHT.removeprefix("<think>\n"),
    ),
    "llama3_1": Family("llama3_1", "<|eot_id|>", "<|begin_of_text|>"),
    "llama3_2": Family("llama3_2", "<|eot_id|>", "<|begin_of_text|>"),
    "gemma2": Family("gemma", "<eos>", "<bos>", "gemma2", _WINDOW),
    "gemma3": Family(
        "gemma3",
        "<eos>",
        "<bos>",
        "gemma3",
        _ALTERNATING,
        vision=_TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16, "patch_size": 4},
    ),
    "gemma4": Family("gemma4", "<eos>", "<bos>", thoughtful_reply="<|channel>thought\nhmm\n<channel|>{colour}<turn|>"),
    "mistral": Family("mistral", "</s>", "<s>", "mistral", _WINDOW),
    "phi3": Family("phi3", "<|endoftext|>", architecture="phi3"),
    "glm4": Family("glm4moe", "<|endoftext|>"),
    "gpt_oss": Family(
        "gptoss",
        "<|return|>",
        architecture="gpt_oss",
        settings=_WINDOW | {"num_local_experts": 4, "num_experts_per_tok": 2},
        thoughtful_reply=_HARMONY,
    ),
    "harmony": Family("gptoss", "<|return|>", thoughtful_reply=_HARMONY),
    "r1": Family(
        "deepseek_r1_distill",
        "<｜end▁of▁sentence｜>",
        "<｜begin▁of▁sentence｜>",
        thoughtful_reply="hmm\n</think>\n\n{colour}<｜end▁of▁sentence｜>",
    ),
    "plain": Family(None, "<|endoftext|>"),
}


def template_text(name):
    return (TEMPLATES / f"{name}.jinja").read_text()


def template_tokenizer(template, eos, bos=None, special=()):
    """A tokenizer of bytes with this template, in which each of the template's markers is one token."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
    from transformers import PreTrainedTokenizerFast

    markers = list(dict.fromkeys(MARKER.findall(template or "")))
    ordinary = [marker for marker in markers if ORDINARY_MARKERS.fullmatch(marker)]
    reserved = [token for token in ("<pad>", eos, bos, *markers, *special) if token and token not in ordinary]
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    words = [*tiny.WORDS[len(tiny.SPECIAL) :], "model", "analysis", "final", "thought", "hmm"]
    trainer = trainers.BpeTrainer(
        special_tokens=list(dict.fromkeys(reserved)),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator([f"{word} {word}" for word in words], trainer)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token=eos, bos_token=bos, pad_token="<pad>")
    tokenizer.add_tokens(ordinary)
    tokenizer.chat_template = template
    return tokenizer


def family_tokenizer(name):
    family = FAMILIES[name]
    image = ["<image_soft_token>"] if family.architecture == "gemma3" else []
    return template_tokenizer(family.template and template_text(family.template), family.eos, family.bos, image)


def make_family(folder, name, seed=0, **settings):
    """Writes a model of one of `FAMILIES` into `folder`. `settings` replace keys of its language model's config."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    family, tokenizer = FAMILIES[name], family_tokenizer(name)
    tokens = {f"{kind}_token_id": getattr(tokenizer, f"{kind}_token_id") for kind in ("bos", "eos", "pad")}
    sizes = tiny.SIZES | {"vocab_size": len(tokenizer), "max_position_embeddings": 2048, "initializer_range": 0.15}
    config, loader = sizes | tokens | family.settings | settings, AutoModelForCausalLM
    if family.vision:
        config, loader = {"text_config": config, "vision_config": family.vision}, AutoModelForImageTextToText
    if family.architecture == "gemma3":
        image = tokenizer.convert_tokens_to_ids("<image_soft_token>")
        config |= {f"{kind}_token_index": image for kind in ("image", "boi", "eoi")} | {"mm_tokens_per_image": 4}
    torch.manual_seed(seed)
    loader.from_config(AutoConfig.for_model(family.architecture, **config)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def teach_reply(folder, reply, steps=800, **template_options):
    """Trains the model in `folder`, in place, to write `reply` after any prompt of `tiny.write_task`.

    `reply` is raw text with its stop token, and `{colour}` in it stands for the right answer:
    `teach_reply(folder, FAMILIES["qwen3"].thoughtful_reply, enable_thinking=True)`.
    """
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    (declared,) = transformers.AutoConfig.from_pretrained(folder).architectures
    model = getattr(transformers, declared).from_pretrained(folder)
    rows = []
    if tokenizer.chat_template:  # The renderer fixes the date.
        tokenizer.chat_template = FIXED_DATE + tokenizer.chat_template
    for text, colour in tiny.ROWS:
        chat = [{"role": "user", "content": text}]
        asked = f"{text}\n"
        if tokenizer.chat_template:
            asked = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False, **template_options)
        prompt = tokenizer.encode(asked, add_special_tokens=False)
        taught = tokenizer.encode(reply.replace("{colour}", colour), add_special_tokens=False)
        rows.append((torch.tensor(prompt + taught), torch.tensor([-100] * len(prompt) + taught)))
    tokens, labels = (
        torch.nn.utils.rnn.pad_sequence(column, batch_first=True, padding_value=padding)
        for column, padding in zip(zip(*rows, strict=True), (0, -100), strict=True)
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=6e-3)
    batches = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0)).split(9)
    losses = []
    for batch in itertools.islice(itertools.cycle(batches), steps):
        loss = model(input_ids=tokens[batch], labels=labels[batch], use_cache=False).loss
        optimizer.zero_grad()
        loss.backward()
        # Unclipped, a spike makes the number of steps a matter of the processor's rounding.
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        losses.append(loss.item())
        if max(losses[-len(batches) :]) < 0.03:
            model.save_pretrained(folder)
            return folder
    raise AssertionError(f"{folder} has not learnt its reply in {steps} steps: the loss is {losses[-1]:.3f}.")

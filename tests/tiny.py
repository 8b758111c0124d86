"""A tiny random chat model and a task that it can learn in seconds: name the colour that a prompt mentions."""

import csv
import itertools

COLOURS = ["red", "green", "blue"]
NOUNS = ["cat", "dog", "box", "hat", "cup", "car"]
VERBS = ["see", "want", "find", "paint", "drop"]
SPECIAL = ["<unk>", "<s>", "<end>"]
WORDS = [*SPECIAL, "system", "user", "assistant", "a", *COLOURS, *NOUNS, *VERBS]
TEMPLATE = (
    "<s> {% for message in messages %}{{ message.role }} {{ message.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)
SIZES = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 128,
}


def make_model(folder, architecture="llama", seed=0, words=WORDS, **settings):
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers, processors
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    # As in SmolLM2, the stop token is also the padding token.
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core, unk_token="<unk>", bos_token="<s>", eos_token="<end>", pad_token="<end>"
    )
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    sizes = {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 128} if architecture == "gpt2" else SIZES
    tokens = {"vocab_size": len(words), "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2}
    config = AutoConfig.for_model(architecture, **(sizes | tokens | {"initializer_range": 0.15} | settings))
    torch.manual_seed(seed)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


def write_task(folder):
    """Writes 72 rows of train.csv and 18 of test.csv. Prompts differ in length."""
    rows = [
        (f"{verb} {'a ' * (len(verb) % 3)}{colour} {noun}", colour)
        for verb, noun, colour in itertools.product(VERBS, NOUNS, COLOURS)
    ]
    for name, part in {"test": rows[::5], "train": [row for i, row in enumerate(rows) if i % 5]}.items():
        with (folder / f"{name}.csv").open("w", newline="") as file:
            csv.writer(file).writerows([("text", "category"), *part])

"""Writes the Python on a model card, which loads an export with plain transformers and peft, and asks it a question."""

import json
from typing import Any

from tuneproof.data.cells import fill
from tuneproof.stages.handover import Loading, Usage


def snippet(runtime: dict[str, Any], is_merged: bool, usage: Usage, loading: Loading) -> str:
    """Return a whole program, whose last line asks a question. `runtime` is that of the training's recipe."""
    has_images = runtime.get("vision", False)
    dtype = "float32" if is_merged or runtime["precision"] == "fp32" else "bfloat16"
    reader, reader_class = ("processor", "AutoProcessor") if has_images else ("tokenizer", "AutoTokenizer")
    classes, imports, settings = {reader_class, "GenerationConfig"}, [], []
    loader, arguments = loading.auto_class, f'folder, dtype="{dtype}"'
    adapting = []
    if loading.local_base:
        classes.add(loader)
        imports, arguments = ["from peft import PeftModel"], f'base, dtype="{dtype}"'
        settings = [f"base = {_python_string(loading.local_base)}  # The folder of the base model, on your machine."]
        adapting = ["model = PeftModel.from_pretrained(model, folder)"]
    elif is_merged or has_images:
        classes.add(loader)
    else:
        loader, imports = "AutoPeftModelForCausalLM", ["from peft import AutoPeftModelForCausalLM"]
    if runtime.get("quantization") and not is_merged:
        classes.add("BitsAndBytesConfig")
        options = f'load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype="{dtype}"'
        settings += [f"nf4 = BitsAndBytesConfig({options})"]
        arguments += ", quantization_config=nf4"
    example = _filled_template(usage) if usage.template else '"Your message"'
    return "\n".join(
        [
            *imports,
            f"from transformers import {', '.join(sorted(classes))}",
            "",
            'folder = "."  # The folder of this card, or its name on the hub.',
            *settings,
            f"model = {loader}.from_pretrained({arguments})",
            *adapting,
            f"{reader} = {reader_class}.from_pretrained(folder)",
            "decoding = GenerationConfig.from_pretrained(folder)",
            "\n",
            *_reply_function(reader, has_images, loading.takes_parts, bool(usage.plain_stops)),
            "\n",
            f'print(reply({example}, "image.png"))' if has_images else f"print(reply({example}))",
        ]
    )


def _reply_function(reader: str, has_images: bool, takes_parts: bool, has_stops: bool) -> list[str]:
    content = '[{"type": "text", "text": message}]' if takes_parts else "message"
    if has_images:
        content = '[{"type": "image", "image": image}, {"type": "text", "text": message}]'
    options = 'add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"'
    tokenizer = "processor.tokenizer" if has_images else "tokenizer"
    stopping = f", tokenizer={tokenizer}" if has_stops else ""
    body = [
        f'turns = [{{"role": "user", "content": {content}}}]',
        f"inputs = {reader}.apply_chat_template(turns, {options})",
        f"output = model.generate(**inputs.to(model.device), generation_config=decoding{stopping})",
        f'text = {reader}.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)',
        *(["for stop in decoding.stop_strings:", "    text = text.partition(stop)[0]"] if has_stops else []),
        "return text",
    ]
    return ["def reply(message, image):" if has_images else "def reply(message):", *(f"    {line}" for line in body)]


def _filled_template(usage: Usage) -> str:
    """Return a Python string of the prompt template, with a place such as <question> for each column."""
    text = fill(usage.template or "", {field: f"<{field}>" for field in usage.fields})
    return _python_string(text)


def _python_string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("`", "\\x60")

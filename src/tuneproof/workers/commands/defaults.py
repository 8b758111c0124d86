"""Builds a task's system message, thinking mode and decoding into an export, so that it needs only the user's text."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers import GenerationConfig

from tuneproof.data.example import Message
from tuneproof.stages.handover import Usage
from tuneproof.workers.models.chat_template import DATE_PARTS, QUESTION
from tuneproof.workers.models.rendering import Renderer

# transformers and llama.cpp both drop the line break after a block, so these lines write nothing.
DEFAULT_SYSTEM = """\
{% if messages[0]['role'] != 'system' %}
{% set task_system = TEXT %}
{% if messages[0]['content'] is not string %}
{% set task_system = [{'type': 'text', 'text': task_system}] %}
{% endif %}
{% set messages = [{'role': 'system', 'content': task_system}] + messages %}
{% endif %}
"""
DEFAULT_THINKING = "{% if enable_thinking is not defined %}{% set enable_thinking = MODE %}{% endif %}\n"
FIXED_THINKING = "{% set enable_thinking = MODE %}\n"
LINES = "{% for message in messages %}{{ message['content'] + '\\n' }}{% endfor %}"
"""How the renderer prompts a model that has no chat template."""
TODAY = re.compile(r"""strftime_now\(\s*(['"])([^'"\\]*)\1\s*\)""")


def save_tokenizer(renderer: Renderer, usage: Usage, destination: Path) -> None:
    """Save the tokenizer or the processor, with the task's defaults in front of its chat template."""
    owner = renderer.processor or renderer.tokenizer
    holder = owner if owner.chat_template else renderer.tokenizer
    original = holder.chat_template
    if isinstance(original, dict):  # Some models have another template for tools.
        holder.chat_template = {name: with_defaults(source, usage) for name, source in original.items()}
    else:
        holder.chat_template = with_defaults(original or _plain_template(renderer.tokenizer), usage)
    try:
        owner.save_pretrained(destination)
    finally:
        holder.chat_template = original


def with_defaults(source: str, usage: Usage) -> str:
    """Return a chat template that falls back on the task's settings, and has the date that the run was shown."""
    system = "" if usage.system is None else DEFAULT_SYSTEM.replace("TEXT", _literal(usage.system))
    thinking = "" if usage.thinking is None else DEFAULT_THINKING.replace("MODE", json.dumps(usage.thinking))
    return system + thinking + TODAY.sub(_fixed_date, source)


@contextmanager
def fixed_thinking(renderer: Renderer, usage: Usage, destination: Path) -> Iterator[None]:
    """Make an export's chat template think as the run did whatever it is told, while a GGUF file is made of it.

    A default is not enough there: llama-server, and Ollama from 0.30 on, turn thinking on unless a request says no.
    """
    file = destination / "chat_template.jinja"
    original = file.read_bytes()
    scored = renderer.with_thinking(usage.thinking).prompt([QUESTION])
    modes = [mode for mode in (True, False) if renderer.with_thinking(mode).prompt([QUESTION]) == scored]
    if len(modes) == 1:
        file.write_bytes(FIXED_THINKING.replace("MODE", json.dumps(modes[0])).encode() + original)
    try:
        yield
    finally:
        file.write_bytes(original)


def _fixed_date(call: re.Match[str]) -> str:
    return _literal(re.sub("%-?[A-Za-z]", lambda code: DATE_PARTS[code[0]], call[2]))


def _plain_template(tokenizer: Any) -> str:
    """A template must write the special tokens that the tokenizer would otherwise put around the text."""
    bare, whole = (tokenizer(QUESTION.content, add_special_tokens=adds)["input_ids"] for adds in (False, True))
    start = next(place for place in range(len(whole)) if whole[place : place + len(bare)] == bare)
    before, after = (_literal(tokenizer.decode(ids)) for ids in (whole[:start], whole[start + len(bare) :]))
    return f"{{{{ {before} }}}}{LINES}{{{{ {after} }}}}"


def _literal(text: str) -> str:
    """Return a Jinja string, in which a user's text cannot act as a template."""
    return json.dumps(text, ensure_ascii=False)


def scored_turns(usage: Usage, *turns: Message) -> list[Message]:
    return [*turns] if usage.system is None else [Message(role="system", content=usage.system), *turns]


def prompts_as_scored(exported: Renderer, original: Renderer, usage: Usage) -> bool:
    """Tell whether the export, given only a question, makes the tokens that the evaluation made of it."""
    return exported.prompt([QUESTION]) == original.with_thinking(usage.thinking).prompt(scored_turns(usage, QUESTION))


def save_generation_config(renderer: Renderer, usage: Usage, max_new_tokens: int, destination: Path) -> None:
    GenerationConfig(
        max_new_tokens=max_new_tokens,
        eos_token_id=renderer.stop_ids,
        pad_token_id=renderer.tokenizer.pad_token_id,
        stop_strings=list(usage.plain_stops) or None,
        # `generate` fills in what is left unset from the base model's own config, which an adapter is loaded with.
        do_sample=False,
        num_beams=1,
        repetition_penalty=1.0,
        no_repeat_ngram_size=0,
    ).save_pretrained(destination)

"""Writes the Modelfile with which Ollama runs an export's GGUF file as it was scored.

Ollama has Go templates, and guesses one from a file's Jinja template only if that is a well-known one. So this writes
one, from what the model's own template puts around stand-in turns.
"""

from contextlib import suppress

from tuneproof.data.example import Message
from tuneproof.runtime.chat_templates import TemplateFault
from tuneproof.stages.handover import Usage
from tuneproof.workers.commands.defaults import scored_turns
from tuneproof.workers.models.chat_template import QUESTION, REPLY
from tuneproof.workers.models.rendering import Renderer

SYSTEM = Message(role="system", content="STAND-IN FOR THE SYSTEM MESSAGE")
QUOTES = '"""'


def modelfile(gguf_name: str, renderer: Renderer, usage: Usage, max_new_tokens: int, context: int | None = None) -> str:
    renderer = renderer.with_thinking(usage.thinking)
    scored, _, asks = _text(renderer, scored_turns(usage, QUESTION)).rpartition(QUESTION.content)
    opening, lines = _action(scored), [f"FROM ./{gguf_name}"]
    with suppress(TemplateFault):  # Some templates take no system message.
        start = _text(renderer, [SYSTEM, QUESTION]).rpartition(QUESTION.content)[0]
        before, is_shown, after = start.partition(SYSTEM.content)
        if is_shown:
            given = _action(before) + "{{ .System }}" + _action(after)
            opening = "{{ if .System }}" + given + "{{ else }}" + opening + "{{ end }}"
        # The template has the message in any case. It is named here too, unless that would change it.
        if usage.system and before + usage.system + after == scored and _can_be_quoted(usage.system):
            lines.append(f"SYSTEM {QUOTES}{usage.system}{QUOTES}")
    between = ""
    with suppress(TemplateFault):  # Some take only one exchange.
        text = _text(renderer, [QUESTION, REPLY, QUESTION])
        between = text.partition(REPLY.content)[2].partition(QUESTION.content)[0]
    turns = (
        '{{ range .Messages }}{{ if eq .Role "user" }}{{ .Content }}'
        + _action(asks)
        + '{{ else if eq .Role "assistant" }}{{ .Content }}'
        + _action(between)
        + "{{ end }}{{ end }}"
    )
    lines.append(f"TEMPLATE {QUOTES}{opening}{turns}{QUOTES}")
    lines += ["PARAMETER temperature 0", "PARAMETER repeat_penalty 1", f"PARAMETER num_predict {max_new_tokens}"]
    if context:  # Ollama cuts a prompt that passes its default, and says so only in its log.
        lines.append(f"PARAMETER num_ctx {context}")
    stops = [*renderer.tokenizer.convert_ids_to_tokens(renderer.stop_ids), *usage.plain_stops]
    lines += [f"PARAMETER stop {QUOTES}{stop}{QUOTES}" for stop in stops if _can_be_quoted(stop)]
    return "\n".join(lines) + "\n"


def _text(renderer: Renderer, turns: list[Message]) -> str:
    """Return a prompt without the first token, if that is one which Ollama adds as the tokenizer does."""
    text, tokenizer = renderer.prompt_text(turns), renderer.tokenizer
    adds_bos = tokenizer.bos_token and tokenizer("")["input_ids"][:1] == [tokenizer.bos_token_id]
    return text.removeprefix(tokenizer.bos_token) if adds_bos else text


def _action(text: str) -> str:
    """Return the part of a Go template that writes this text. It can end neither the template nor its line."""
    escapes = {'"': '\\"', "\\": "\\\\", "\n": "\\n"}
    quoted = "".join(escapes.get(sign) or (sign if sign.isprintable() else f"\\U{ord(sign):08x}") for sign in text)
    return '{{ "' + quoted + '" }}' if text else ""


def _can_be_quoted(text: str) -> bool:
    """A Modelfile has no escapes."""
    return QUOTES not in text and text.replace("\n", "").isprintable()

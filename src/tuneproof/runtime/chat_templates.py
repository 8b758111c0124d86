"""Tries a model's chat template without transformers, for planning, and words its faults, for the workers too."""

import json
import re
from collections.abc import Sequence
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Template, TemplateError, TemplateSyntaxError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tuneproof.errors import InputError
from tuneproof.storage import read_object

REMEDY = "Correct it in chat_template.jinja or tokenizer_config.json, or choose another model."
GENERATION_TAG = re.compile(r"{%[-+]?\s*(?:end)?generation\s*[-+]?%}")
"""transformers adds this tag to Jinja, and it writes nothing."""


class TemplateFault(InputError):
    """The chat template cannot render some turns."""


def template_fault(model: object, error: Exception, roles: Sequence[str]) -> TemplateFault:
    cause = " ".join(str(error).split())
    if isinstance(error, TemplateSyntaxError):
        return TemplateFault(
            f"{model}: its chat template is not valid Jinja at line {error.lineno} ({cause}). {REMEDY}"
        )
    if type(error) is not TemplateError:  # That one is what the template's own `raise_exception` raises.
        cause = f"{type(error).__name__}: {cause}"
    if list(roles) in (["user"], ["user", "assistant"]):
        return TemplateFault(f"{model}: its chat template fails on a plain question or its reply ({cause}). {REMEDY}")
    return TemplateFault(
        f"{model}: its chat template refuses these turns: {', '.join(roles)} ({cause}). "
        "Change the task's `system` or its messages."
    )


def check_template(folder: Path, roles: Sequence[str] = ("user",)) -> None:
    """Raise a TemplateFault if the model has a chat template that cannot make a prompt of turns with these roles."""
    if not (source := template_source(folder)):
        return
    tokens = {name: name for name in re.findall(r"\b\w+_token\b", source)}
    errors = []
    for content in ("text", [{"type": "text", "text": "text"}]):
        try:
            turns = [{"role": role, "content": content} for role in roles]
            _compiled(source).render(tokens, messages=turns, tools=None, documents=None, add_generation_prompt=True)
            return
        except Exception as error:  # A template is a program, and can raise anything.
            errors.append(error)
    raise template_fault(folder, errors[0], roles)


def rendered_prompt(
    folder: Path, turns: list[dict[str, Any]], tools: Sequence[dict[str, Any]] = (), thinking: bool | None = None
) -> str | None:
    """Return the prompt that the chat template makes, or None if there is none, or it needs a worker's help."""
    variables: dict[str, Any] = {"messages": turns, "tools": list(tools) or None, "documents": None}
    variables |= special_tokens(folder) | ({} if thinking is None else {"enable_thinking": thinking})
    source = template_source(folder)
    try:
        return _compiled(source).render(variables, add_generation_prompt=True) if source else None
    except Exception:  # A template is a program, and can raise anything.
        return None


def special_tokens(folder: Path) -> dict[str, str]:
    """Return the text of `bos_token` and its like."""
    config = read_object(folder / "tokenizer_config.json")
    tokens = {key: token.get("content") if isinstance(token, dict) else token for key, token in config.items()}
    return {key: token for key, token in tokens.items() if key.endswith("_token") and isinstance(token, str)}


def template_source(folder: Path) -> str | None:
    """Return the chat template that is saved in a folder, if there is one."""
    try:
        if (file := folder / "chat_template.jinja").exists():
            return file.read_text(encoding="utf-8")
    except (OSError, ValueError):  # The checks of the model's files say what is wrong with them.
        return None
    source = read_object(folder / "tokenizer_config.json").get("chat_template")
    return source if isinstance(source, str) else None


@cache
def _compiled(source: str) -> Template:
    """Compile a template with what transformers 5 gives it."""

    def raise_exception(message: str) -> None:
        raise TemplateError(message)

    def tojson(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)

    jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    jinja.filters["tojson"] = tojson
    jinja.globals |= {"raise_exception": raise_exception, "strftime_now": datetime.now().strftime}
    return jinja.from_string(GENERATION_TAG.sub("", source))

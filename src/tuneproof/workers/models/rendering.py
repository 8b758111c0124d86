"""The one renderer of prompts and replies. Training and evaluation both take their token ids from it."""

import copy
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

from transformers import AutoTokenizer, GenerationConfig

from tuneproof.data.example import Message, ToolCall
from tuneproof.errors import InputError
from tuneproof.runtime.chat_templates import TemplateFault
from tuneproof.tasks.replies import TAGS, one_call_a_turn, spelt_out, without_reasoning, written
from tuneproof.workers.models.call_format import CallFormat
from tuneproof.workers.models.chat_template import QUESTION, REPLY, ChatTemplate, Tools
from tuneproof.workers.models.reply_format import ReplyFormat


class Renderer:
    """Turns messages into token ids and back, with the model's chat template if it has one.

    Messages and texts have the common form of tasks/replies.py, and token ids have the form of the model's family.
    """

    def __init__(self, tokenizer: Any, declared_stops: int | list[int] | None, processor: Any = None) -> None:
        self.tokenizer, self.processor = tokenizer, processor
        has_template = getattr(processor, "chat_template", None) or tokenizer.chat_template
        self.template = ChatTemplate(tokenizer, processor) if has_template else None
        self.thinking: bool | None = None
        self.format = ReplyFormat(self.template, self.thinking)
        self.calls = CallFormat.learn(self.template, self.format) if self.template else None
        """None if the template knows no tools. They are then spelt out in the text of the turns."""
        declared = declared_stops if isinstance(declared_stops, list) else [declared_stops]
        self._declared_stops = [tokenizer.eos_token_id, *declared]
        ends = tokenizer.convert_tokens_to_ids(self.format.ends + ([self.calls.end] if self.calls else []))
        stops = [*ends[:1], *self._declared_stops, *ends[1:]]
        self.stop_ids: list[int] = [stop for stop in dict.fromkeys(stops) if stop is not None]
        """Each of these ends a completion. SFT teaches the first, unless the turn calls a tool."""
        if not self.stop_ids:
            raise InputError(f"{tokenizer.name_or_path}: the tokenizer has no stop token. Set its `eos_token`.")
        added = tokenizer.added_tokens_decoder.items()
        special = {index: token.content for index, token in added if token.special and token.content not in TAGS}
        markup = self.format.markup + (self.calls.markup if self.calls else "")
        self._markers = {index: token for index, token in special.items() if token in markup}
        """Special tokens that are needed to read a reply, and hidden only after that."""
        self._hidden_ids = (special.keys() - self._markers.keys()).union(self.stop_ids)

    @classmethod
    def load(cls, folder: Path, vision: bool = False) -> "Renderer":
        has_config = (folder / "generation_config.json").exists()
        declared = GenerationConfig.from_pretrained(folder).eos_token_id if has_config else None
        processor = _load_processor(folder) if vision else None
        tokenizer = processor.tokenizer if processor else AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        renderer = cls(tokenizer, declared, processor)
        if tokenizer.pad_token is None:
            tokenizer.pad_token_id = renderer.stop_ids[0]
        return renderer

    def with_thinking(self, thinking: bool | None) -> Self:
        other = copy.copy(self)
        if thinking != self.thinking:
            other.thinking, other.format = thinking, ReplyFormat(self.template, thinking)
            vars(other).pop("_ends_a_line", None)
        return other

    def prefilled(self, text: str) -> list[int]:
        """Return the tokens that start a reply with `text`, after whatever the family writes before an answer."""
        return self.continuation(self.format.write(text).removesuffix(self.format.footer))

    def after_prefill(self) -> Self:
        """Return a renderer for what a model writes after `prefilled`, when it is in the middle of its answer."""
        other = copy.copy(self)
        other.format = copy.copy(self.format)
        other.format.opened = other.format.plain = ""
        other.format.is_closed = True
        return other

    def prompt(self, messages: Sequence[Message], tools: Tools = ()) -> list[int]:
        # A chat template writes its own BOS.
        return self.tokenizer(self.prompt_text(messages, tools), add_special_tokens=not self.template)["input_ids"]

    def prompt_text(self, messages: Sequence[Message], tools: Tools = ()) -> str:
        if not self.template:
            return "".join(f"{message.content}\n" for message in spelt_out(messages, tools))
        if (
            self.format.is_learnt and not self.format.has_common_tags
        ):  # The template drops only its own kind of thought.
            messages = list(map(without_reasoning, messages))
        if not self.calls:
            return self.template.render(spelt_out(messages, tools), thinking=self.thinking, asks=True)
        # Some templates fail on a tool that lacks one of these.
        blank = {"description": "", "parameters": {"type": "object", "properties": {}}}
        tools = [
            tool | {"function": _filled(tool["function"], blank)} if "function" in tool else tool for tool in tools
        ]
        text = self.template.render(self.in_order(messages), tools, self.thinking, asks=True)
        if messages[-1].role != "tool":
            return text
        # Every turn is read in one way, so a thought is opened after a tool's result just if it is after a question.
        if text.rstrip().endswith(opening := self.format.opening.strip()):
            text = text[: text.rindex(opening)]
        return text + self.format.opened

    def in_order(self, messages: Sequence[Message]) -> Sequence[Message]:
        """Return the turns as the family would take them, if it makes only one call at a time."""
        return one_call_a_turn(messages) if self.calls and not self.calls.allows_several else messages

    def reply(self, turn: Message) -> list[int]:
        """Return the tokens that the model would sample for this turn, with its stop token."""
        return [*self.continuation(self.reply_text(turn)), self.stop_after(turn.tool_calls)]

    def reply_text(self, turn: Message) -> str:
        if turn.tool_calls and self.calls:
            return self.format.write(turn.content, self.calls.write(turn.tool_calls), self.calls.joint)
        return self.format.write(written(turn))

    def stop_after(self, calls: Sequence[ToolCall]) -> int:
        """Return the token that ends a turn with these calls, which may be none."""
        return self.tokenizer.convert_tokens_to_ids(self.calls.end) if calls and self.calls else self.stop_ids[0]

    def continuation(self, text: str) -> list[int]:
        """Return the tokens of a text that follows a prompt."""
        if self.lead or self._ends_a_line:
            # Some tokenizers add a space of their own at the start of a text, so it is encoded after an anchor.
            anchor = ":" if self.lead else "\n"
            anchor_ids, ids = self._encode(anchor), self._encode(f"{anchor}{self.lead}{text}")
            if ids[: len(anchor_ids)] == anchor_ids:
                return ids[len(anchor_ids) :]
        return self._encode(text)

    def bridge(self, messages: Sequence[Message], calls: Sequence[ToolCall] = ()) -> list[int]:
        """Return the tokens between the stop token of a turn with `calls` and the next turn, which hold `messages`.

        It is rendered after stand-ins, because templates rewrite earlier turns, and sampled ids must stay as they are.
        """
        turn, end = REPLY, self.format.earlier_end
        if messages[0].role == "tool":
            names = [call.name or "unknown" for call in calls] or ["unknown"] * len(messages)
            if self.calls:
                names, end = names if self.calls.allows_several else names[:1], self.calls.end
            stand_ins = [ToolCall(name=name, arguments={}) for name in names[:-1]]
            stand_ins.append(ToolCall(name=names[-1], arguments={"x": REPLY.content}))
            turn = Message(role="assistant", content="", tool_calls=tuple(stand_ins))
        _, shown, after = self.prompt_text([QUESTION, turn, *messages]).partition(REPLY.content)
        if not shown:
            raise TemplateFault(
                f"{self.tokenizer.name_or_path}: its chat template leaves out earlier replies, so it cannot take "
                "several turns. Choose another model for this task."
            )
        if not end:
            return self._encode(after.partition("</tool_call>")[2] if turn.tool_calls else after)
        ids, end_id = self._encode(after), self.tokenizer.convert_tokens_to_ids(end)
        return ids[ids.index(end_id) + 1 :] if end_id in ids else ids

    def text(self, ids: Sequence[int], tools: Tools | None = None) -> str:
        """Return a sampled turn in the common form. The family's own calls are read only if `tools` are given."""
        text = self.common_form(self.spelt(ids), tools)
        for marker in self._markers.values():
            text = text.replace(marker, "")
        return text

    def common_form(self, spelt: str, tools: Tools | None = None) -> str:
        if self.calls is None or tools is None:
            return self.format.read(spelt)
        return self.format.read(spelt, partial(self.calls.read, tools=tools))

    def spelt(self, ids: Sequence[int]) -> str:
        """Return the text of these tokens, with the family's markers but no other special token."""
        return self.tokenizer.decode([token for token in ids if token not in self._hidden_ids])

    @property
    def lead(self) -> str:
        return self.format.lead

    @property
    def stop_warning(self) -> str | None:
        """Return a warning for SFT, if the template ends a reply with a token that the model may never have learnt."""
        if self.stop_ids[0] in self._declared_stops:
            return None
        end, eos = self.format.ends[0], self.tokenizer.eos_token
        return (
            f"SFT teaches {end} at the end of a reply, as the chat template does, but the model's own stop token is "
            f"{eos}. If this is a base model, LoRA may not learn {end}, and replies would not end. Then use the "
            f"instruction-tuned model, or a copy of this one whose template ends turns with {eos}"
        )

    @cached_property
    def _ends_a_line(self) -> bool:
        return self.prompt_text([QUESTION]).endswith("\n")

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False)["input_ids"]


def _filled(given: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    return given | {key: value for key, value in defaults.items() if key not in given}


def _load_processor(folder: Path) -> Any:
    from transformers import AutoProcessor

    try:
        return AutoProcessor.from_pretrained(folder, trust_remote_code=False)
    except ImportError as error:
        raise InputError(f"this model's image processor needs a package: {' '.join(str(error).split())}") from None

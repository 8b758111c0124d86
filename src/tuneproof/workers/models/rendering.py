"""The one renderer of prompts and replies. Training and evaluation both take their token ids from it."""

import copy
from collections.abc import Sequence
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from jinja2 import TemplateError
from transformers import AutoTokenizer, GenerationConfig

from tuneproof.data.example import Message, ToolCall
from tuneproof.errors import InputError
from tuneproof.tasks.replies import CLOSE, OPEN, read_turn, spelt_out

Tools = Sequence[dict[str, Any]]

# Some chat templates print today's date, which would give a run's prompts other ids tomorrow.
TEMPLATE_DATE = datetime(2025, 1, 1)
TAGS = (OPEN, CLOSE, "<tool_call>", "</tool_call>")
# These stand-ins are rendered to see what the template writes around a turn.
QUESTION, REPLY = Message(role="user", content="?"), Message(role="assistant", content="REPLY")
CALL = Message(role="assistant", content="", tool_calls=(ToolCall(name="REPLY", arguments={"x": 1}),))
PARAMETERS = {"type": "object", "properties": {"x": {"type": "integer", "description": "x"}}, "required": ["x"]}
TOOL = {"type": "function", "function": {"name": "f", "description": "DESCRIPTION", "parameters": PARAMETERS}}


class Renderer:
    """This turns messages into token ids and back, with the model's chat template if it has one."""

    def __init__(self, tokenizer: Any, declared_stops: int | list[int] | None, processor: Any = None) -> None:
        self.tokenizer, self.processor = tokenizer, processor
        self._template = getattr(processor, "chat_template", None) or tokenizer.chat_template
        self.thinking: bool | None = None
        declared = declared_stops if isinstance(declared_stops, list) else [declared_stops]
        stops = [self._end_of_turn, tokenizer.eos_token_id, *declared]
        self.stop_ids: list[int] = [stop for stop in dict.fromkeys(stops) if stop is not None]
        """Each of these ends a completion. SFT teaches the first."""
        if not self.stop_ids:
            raise InputError(f"{tokenizer.name_or_path}: the tokenizer has no stop token. Set its `eos_token`.")
        added = tokenizer.added_tokens_decoder.items()
        special_ids = {token_id for token_id, token in added if token.special and token.content not in TAGS}
        self._hidden_ids = special_ids.union(self.stop_ids)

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
        other.thinking = thinking
        for name in ("opens_thought", "lead", "_ends_a_line"):
            vars(other).pop(name, None)
        return other

    def prompt(self, messages: Sequence[Message], tools: Tools = ()) -> list[int]:
        # A chat template writes its own BOS.
        return self.tokenizer(self.prompt_text(messages, tools), add_special_tokens=not self._template)["input_ids"]

    def prompt_text(self, messages: Sequence[Message], tools: Tools = ()) -> str:
        if not self._template:
            return "".join(f"{message.content}\n" for message in spelt_out(messages, tools))
        uses_tools = tools or any(turn.tool_calls or turn.role == "tool" for turn in messages)
        if uses_tools and not self._knows_tools:
            return self._chat(spelt_out(messages, tools), add_generation_prompt=True)
        return self._chat(messages, tools, add_generation_prompt=True)

    def reply(self, turn: Message) -> list[int]:
        """Return the tokens that the model would sample for this turn, with its stop token."""
        if turn.tool_calls and self._knows_tools:
            text = self._written_by_template(turn.model_copy(update={"content": ""}))
            text = "\n".join(filter(None, [turn.content, text[text.index("<tool_call>") :]]))
        else:
            text = spelt_out([turn], ())[0].content
        if self.opens_thought:
            text = text.removeprefix(OPEN).lstrip() if CLOSE in text else f"{CLOSE}\n\n{text}"
        return [*self.continuation(text), self.stop_ids[0]]

    def continuation(self, text: str) -> list[int]:
        """Return the tokens of a text that follows a prompt."""
        if self.lead or self._ends_a_line:
            # Some tokenizers add a space of their own at the start of a text, so it is encoded after an anchor.
            anchor = ":" if self.lead else "\n"
            anchor_ids, ids = self._encode(anchor), self._encode(f"{anchor}{self.lead}{text}")
            if ids[: len(anchor_ids)] == anchor_ids:
                return ids[len(anchor_ids) :]
        return self._encode(text)

    def bridge(self, messages: Sequence[Message]) -> list[int]:
        """Return the tokens between the stop token of one turn and the start of the next, which hold `messages`.

        It is rendered after stand-ins, because templates rewrite earlier turns, and sampled ids must stay as they are.
        """
        are_tool_results = messages[0].role == "tool"
        calls = CALL.model_copy(update={"tool_calls": CALL.tool_calls * len(messages)})
        after = self.prompt_text([QUESTION, calls if are_tool_results else REPLY, *messages]).partition("REPLY")[2]
        if (end := self._end_of_turn) is None:
            return self._encode(after.partition("</tool_call>")[2] if are_tool_results else after)
        ids = self._encode(after)
        return ids[ids.index(end) + 1 :]

    def text(self, ids: Sequence[int]) -> str:
        """Return the text of a sampled turn. A thought that the template opened is given its tag back."""
        text = self.tokenizer.decode([token for token in ids if token not in self._hidden_ids])
        return OPEN + text if self.opens_thought else text

    @cached_property
    def _ends_a_line(self) -> bool:
        return self.prompt_text([QUESTION]).endswith("\n")

    @cached_property
    def opens_thought(self) -> bool:
        return self.prompt_text([QUESTION]).rstrip().endswith(OPEN)

    @cached_property
    def lead(self) -> str:
        """This is the space that some templates write before a reply, but leave to the model when they ask for one."""
        if not self._template:
            return ""
        space = self._chat([QUESTION, REPLY]).rpartition("REPLY")[0].removeprefix(self.prompt_text([QUESTION]))
        return space if space.isspace() else ""

    @cached_property
    def _knows_tools(self) -> bool:
        """This is true if the template lists tools, shows their results, and writes calls that `read_turn` reads."""
        try:
            whole = self._chat([QUESTION, CALL, Message(role="tool", content="RESULT")], [TOOL])
            calls = read_turn(self._written_by_template(CALL)).tool_calls
        except (InputError, TypeError, ValueError):
            return False
        return "DESCRIPTION" in whole and "RESULT" in whole and calls == CALL.tool_calls

    def _written_by_template(self, turn: Message) -> str:
        question = Message(role="user", content="QUESTION")
        after = self._chat([question, turn]).partition("QUESTION")[2]
        return "".join(after.rpartition("</tool_call>")[:2])

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False)["input_ids"]

    def _chat(self, messages: Sequence[Message], tools: Tools = (), **options: bool) -> str:
        turns = [message.as_chat() for message in messages]
        if self.processor:
            for turn, message in zip(turns, messages, strict=True):
                images = [{"type": "image"} for _ in message.images]
                turn["content"] = [*images, {"type": "text", "text": message.content}]
        if self.thinking is not None:
            options["enable_thinking"] = self.thinking
        try:
            return self.tokenizer.apply_chat_template(
                turns,
                tools=list(tools) or None,
                chat_template=getattr(self.processor, "chat_template", None),
                tokenize=False,
                strftime_now=TEMPLATE_DATE.strftime,
                **options,
            )
        except TemplateError as error:
            raise InputError(
                f"the model's chat template refuses these turns ({error}). Change the task's `system` or its messages."
            ) from None

    @cached_property
    def _end_of_turn(self) -> int | None:
        """This is the special token that the template puts after a reply. It need not be the tokenizer's EOS."""
        if not self._template:
            return None
        special = self.tokenizer.get_added_vocab().values()
        after = self._encode(self._chat([QUESTION, REPLY]).rpartition("REPLY")[2])
        return next((token for token in after if token in special and self.tokenizer.decode([token]).strip()), None)


def _load_processor(folder: Path) -> Any:
    from transformers import AutoProcessor

    try:
        return AutoProcessor.from_pretrained(folder, trust_remote_code=False)
    except ImportError as error:
        raise InputError(f"this model's image processor needs a package: {' '.join(str(error).split())}") from None

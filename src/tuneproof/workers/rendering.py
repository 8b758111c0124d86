"""The one renderer of prompts and targets. Training and evaluation both take their token ids from it."""

from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from transformers import AutoTokenizer, GenerationConfig

from tuneproof.errors import InputError
from tuneproof.tasks.example import Message

# Some chat templates print today's date, which would give a run's prompts other ids tomorrow.
TEMPLATE_DATE = datetime(2025, 1, 1)


class Renderer:
    def __init__(self, tokenizer: Any, declared_stops: int | list[int] | None) -> None:
        self.tokenizer = tokenizer
        declared = declared_stops if isinstance(declared_stops, list) else [declared_stops]
        stops = [self._end_of_turn(), tokenizer.eos_token_id, *declared]
        self.stop_ids: list[int] = [stop for stop in dict.fromkeys(stops) if stop is not None]
        """Each of these ends a completion. SFT teaches the first."""
        if not self.stop_ids:
            raise InputError(f"{tokenizer.name_or_path}: the tokenizer has no stop token. Set its `eos_token`.")

    @classmethod
    def load(cls, folder: Path) -> "Renderer":
        has_config = (folder / "generation_config.json").exists()
        declared = GenerationConfig.from_pretrained(folder).eos_token_id if has_config else None
        renderer = cls(AutoTokenizer.from_pretrained(folder, trust_remote_code=False), declared)
        if renderer.tokenizer.pad_token is None:
            renderer.tokenizer.pad_token_id = renderer.stop_ids[0]
        return renderer

    def prompt(self, messages: Sequence[Message]) -> list[int]:
        if not self.tokenizer.chat_template:
            return self.tokenizer("".join(f"{message.content}\n" for message in messages))["input_ids"]
        # The template writes its own BOS.
        return self._encode(self._chat(messages, add_generation_prompt=True))

    def target(self, text: str) -> list[int]:
        return [*self._encode(text), self.stop_ids[0]]

    def text(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode([token for token in ids if token not in self.stop_ids], skip_special_tokens=True)

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False)["input_ids"]

    def _chat(self, messages: Sequence[Message], **options: bool) -> str:
        turns = [message.as_chat() for message in messages]
        try:
            return self.tokenizer.apply_chat_template(
                turns, tokenize=False, strftime_now=TEMPLATE_DATE.strftime, **options
            )
        except TemplateError as error:
            raise InputError(
                f"the model's chat template refuses these turns ({error}). Change the task's `system` or its messages."
            ) from None

    def _end_of_turn(self) -> int | None:
        """The special token that the chat template puts after a reply, which need not be the tokenizer's EOS."""
        if not self.tokenizer.chat_template:
            return None
        chat = self._chat([Message(role="user", content="?"), Message(role="assistant", content="REPLY")])
        special = self.tokenizer.get_added_vocab().values()
        after = self._encode(chat.rpartition("REPLY")[2])
        return next((token for token in after if token in special and self.tokenizer.decode([token]).strip()), None)

"""Turns a task's examples into rows of tokens, for the rollout collector, SFT, teachers and `check`."""

from collections.abc import Sequence
from pathlib import Path

from tuneproof.data.example import IMAGES, Example, Message, ToolCall
from tuneproof.stages.recipes import Prompting
from tuneproof.tasks.contract import Environment
from tuneproof.workers.models.chat_template import Tools
from tuneproof.workers.models.rendering import Renderer
from tuneproof.workers.models.rows import TokenRow


class PromptBuilder:
    """Renders examples with the task's tools, images and thinking mode. It needs no model."""

    def __init__(
        self,
        renderer: Renderer,
        prompting: Prompting,
        environment: Environment,
        data: Path,
        is_the_students: bool = True,
    ) -> None:
        self.renderer = renderer.with_thinking(prompting.thinking)
        self.reader = self.renderer
        """Reads what the model writes. It is another renderer only where the replies are prefilled."""
        self.environment = environment
        self._images, self._image_options = data / IMAGES, prompting.image_options
        if renderer.processor and not is_the_students:  # The options were written for the student's processor.
            known = renderer.processor.image_processor.to_dict()
            self._image_options = {key: value for key, value in self._image_options.items() if key in known}

    def tools(self, example: Example) -> Tools:
        return self.environment.tools or example.tools

    def text(self, example: Example, ids: Sequence[int]) -> str:
        """Return a sampled turn in the common form. It can hold calls if the example has tools, or its gold a call."""
        may_call = self.tools(example) or any(turn.tool_calls for turn in example.demonstration)
        return self.reader.text(ids, self.tools(example) if may_call else None)

    def prompt(self, example: Example, messages: Sequence[Message] | None = None, prefill: str = "") -> TokenRow:
        messages, opening = messages or example.messages, self.renderer.prefilled(prefill) if prefill else []
        if files := [self._images / name for message in messages for name in message.images]:
            text = self.renderer.prompt_text(messages, self.tools(example))
            from tuneproof.workers.models.vision import PromptImages  # It imports peft, which takes seconds.

            pictures = PromptImages(self.renderer.processor, text, files, self._image_options)
            return TokenRow(ids := pictures.ids + opening, start=len(ids), pictures=pictures)
        ids = self.renderer.prompt(messages, self.tools(example)) + opening
        return TokenRow(ids, start=len(ids))

    def supervised_row(self, example: Example, all_turns: bool = False) -> TokenRow:
        """Return the row of an episode in which the model gave the example's replies, with loss on those alone."""
        turns = [*example.messages, *example.supervised_turns]
        first_reply = len(example.messages)
        if all_turns:  # Only a prompt can hold images, and it must hold a question.
            asked = next(index for index, turn in enumerate(turns) if turn.role == "user")
            shown = max([asked, *(index for index, turn in enumerate(turns) if turn.images)])
            first_reply = next(index for index, turn in enumerate(turns) if turn.role == "assistant" and index > shown)
        row = self.prompt(example, turns[:first_reply])
        between: list[Message] = []
        calls: Sequence[ToolCall] = ()
        for position, turn in enumerate(self.renderer.in_order(turns[first_reply:])):
            if turn.role != "assistant":
                between.append(turn)
                continue
            if position:
                row = row.plus(self.renderer.bridge(between or [Message(role="user", content="")], calls))
            reply = self.renderer.reply(turn)
            row = row.plus(reply, [turn.is_taught] * len(reply))
            between, calls = [], turn.tool_calls
        return row

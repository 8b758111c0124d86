"""Plays a task's episodes with a model. Training, evaluation and `check` all go through here."""

from collections.abc import Sequence
from pathlib import Path

from tuneproof.data.example import IMAGES, Example, Message
from tuneproof.stages.recipes import Prompting
from tuneproof.tasks.contract import Environment
from tuneproof.workers.models.images import PromptImages
from tuneproof.workers.models.rendering import Renderer, Tools
from tuneproof.workers.models.rows import TokenRow


class PromptBuilder:
    """A task's examples as tokens. It needs no model."""

    def __init__(
        self,
        renderer: Renderer,
        prompting: Prompting,
        environment: Environment,
        data: Path,
        is_the_students: bool = True,
    ) -> None:
        self.renderer, self.environment = renderer.with_thinking(prompting.thinking), environment
        self._images, self._image_options = data / IMAGES, prompting.image_options
        if renderer.processor and not is_the_students:  # The options were written for the student's processor.
            known = renderer.processor.image_processor.to_dict()
            self._image_options = {key: value for key, value in self._image_options.items() if key in known}

    def tools(self, example: Example) -> Tools:
        """Those that the task can run, or else the row's own."""
        return self.environment.tools or example.tools

    def prompt(self, example: Example, messages: Sequence[Message] | None = None) -> TokenRow:
        messages, tools = messages or example.messages, self.tools(example)
        if files := [self._images / name for message in messages for name in message.images]:
            text = self.renderer.prompt_text(messages, tools)
            pictures = PromptImages(self.renderer.processor, text, files, self._image_options)
            return TokenRow(pictures.ids, start=len(pictures.ids), pictures=pictures)
        ids = self.renderer.prompt(messages, tools)
        return TokenRow(ids, start=len(ids))

    def supervised_row(self, example: Example, all_turns: bool = False) -> TokenRow:
        """The ids of an episode in which the model gave the example's replies, with loss on those alone."""
        turns, first = [*example.messages, *example.supervised_turns], len(example.messages)
        if all_turns:  # Only a prompt can hold images, and it must hold a question.
            asked = next(place for place, turn in enumerate(turns) if turn.role == "user")
            shown = max([asked, *(place for place, turn in enumerate(turns) if turn.images)])
            first = next(place for place, turn in enumerate(turns) if turn.role == "assistant" and place > shown)
        row, between = self.prompt(example, turns[:first]), []
        for turn in turns[first:]:
            if turn.role != "assistant":
                between.append(turn)
                continue
            if row.scored:
                row = row.plus(self.renderer.bridge(between or [Message(role="user", content="")]))
            row, between = row.plus(ids := self.renderer.reply(turn), [True] * len(ids)), []
        return row

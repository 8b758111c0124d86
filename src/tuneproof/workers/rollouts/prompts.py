"""Turns a task's examples into rows of tokens, for the rollout collector, SFT, teachers and `check`."""

from collections.abc import Sequence
from pathlib import Path

from tuneproof.data.example import IMAGES, Example, Message
from tuneproof.stages.recipes import Prompting
from tuneproof.tasks.contract import Environment
from tuneproof.workers.models.images import PromptImages
from tuneproof.workers.models.rendering import Renderer, Tools
from tuneproof.workers.models.rows import TokenRow


class PromptBuilder:
    """This renders examples with the task's tools, images and thinking mode. It needs no model."""

    def __init__(
        self,
        renderer: Renderer,
        prompting: Prompting,
        environment: Environment,
        data: Path,
        is_the_students: bool = True,
    ) -> None:
        self.renderer = renderer.with_thinking(prompting.thinking)
        self.environment = environment
        self._images, self._image_options = data / IMAGES, prompting.image_options
        if renderer.processor and not is_the_students:  # The options were written for the student's processor.
            known = renderer.processor.image_processor.to_dict()
            self._image_options = {key: value for key, value in self._image_options.items() if key in known}

    def tools(self, example: Example) -> Tools:
        return self.environment.tools or example.tools

    def prompt(self, example: Example, messages: Sequence[Message] | None = None) -> TokenRow:
        messages = messages or example.messages
        if files := [self._images / name for message in messages for name in message.images]:
            text = self.renderer.prompt_text(messages, self.tools(example))
            pictures = PromptImages(self.renderer.processor, text, files, self._image_options)
            return TokenRow(pictures.ids, start=len(pictures.ids), pictures=pictures)
        ids = self.renderer.prompt(messages, self.tools(example))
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
        for turn in turns[first_reply:]:
            if turn.role != "assistant":
                between.append(turn)
                continue
            if row.scored:
                row = row.plus(self.renderer.bridge(between or [Message(role="user", content="")]))
            reply = self.renderer.reply(turn)
            row = row.plus(reply, [True] * len(reply))
            between = []
        return row

"""The part of `tuneproof chat` that needs the model. Its argument is the file of a `ChatOrder`."""

import json
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from tuneproof.data.cells import as_text, cell, fill
from tuneproof.data.example import Example, Message
from tuneproof.errors import Exit, InputError
from tuneproof.stages.handover import ChatOrder, Usage
from tuneproof.streams import harmless, print_json_lines, print_lines
from tuneproof.tasks.contract import Environment, Episode, StepInfo
from tuneproof.tasks.prompt_recipe import PromptRecipe
from tuneproof.tasks.prompting import PROMPT
from tuneproof.tasks.replies import written
from tuneproof.tasks.user.environment import open_environment
from tuneproof.workers.commands.asking import engine_here, exit_code_of, note
from tuneproof.workers.rollouts.answering import any_collector_for
from tuneproof.workers.rollouts.collector import Collector
from tuneproof.workers.rollouts.prompted import prompter_for


class ToolsOnly(Environment):
    """Runs a task's tools. Every other turn is left to the user, who stands in for an environment or a target."""

    def __init__(self, environment: Environment) -> None:
        self._environment, self.tools = environment, environment.tools
        self._episodes: list[Episode] = []
        """The tools' process knows an episode by its `id`, which must not be used again."""

    def advance(self, episodes: Sequence[Episode], step_info: StepInfo) -> list[list[Message]]:
        self._episodes += episodes
        return [
            self._environment.advance([episode], step_info)[0] if episode.turns[-1].tool_calls else []
            for episode in episodes
        ]


class Conversation:
    """Asks a model one message after another, with the prompt and the decoding of its evaluation."""

    def __init__(self, order: ChatOrder, collector: Collector) -> None:
        self._order, self._collector = order, collector
        self._prompter = prompter_for(order.evaluation)
        self._history: list[Message] = []

    def answer(self, line: str, place: str) -> Episode:
        if self._history:  # Only an episode's first message comes from the task's template.
            example = Example(messages=(Message(role="user", content=line),), answer="", target="", row={}, place=place)
            messages, prefill = [*self._history, *example.messages], ""
        else:
            example = _example(line, place, self._order.usage, _fields(self._order))
            messages, prefill = self._prompter.messages(example), self._prompter.prefill(example)
        prompt = self._collector.prompt(example, messages, prefill)
        if how := self._collector.lack_of_room(prompt):
            raise InputError(f"{place}: with its reply, the prompt passes the context: it {how}. Shorten it.")
        episode = self._collector.collect([(example, prompt)], [0.0], StepInfo())[0].episode
        if self._order.keeps_history:
            self._history = [*messages, *episode.turns]
        return episode


def _fields(order: ChatOrder) -> list[str]:
    """Return the columns that the task's template needs, and those of a prompted run's template and prefill."""
    prompt = order.evaluation.recipe.prompt or PromptRecipe()
    own = [field for text in (prompt.template, prompt.prefill) for field in Usage(template=text).fields]
    if order.usage.fields:
        return list(dict.fromkeys([*order.usage.fields, *(field for field in own if field != PROMPT)]))
    return list(dict.fromkeys([PROMPT, *own]))


def _example(line: str, place: str, usage: Usage, fields: list[str]) -> Example:
    """Return the example that a row with this line would make. For several columns, the line is a JSON object."""
    row: Any = {fields[0]: line}
    if len(fields) > 1:
        with suppress(ValueError, RecursionError):
            row = json.loads(line)
        if not isinstance(row, dict) or any(cell(row, field) is None for field in fields):
            form = json.dumps(dict.fromkeys(fields, "..."), ensure_ascii=False)
            raise InputError(f"{place}: this run's prompt is made of several columns. Write it as {form}.")
    texts = {field: as_text(cell(row, field)) for field in fields}
    question = Message(role="user", content=fill(usage.template or "", texts) if usage.fields else texts[PROMPT])
    system = [] if usage.system is None else [Message(role="system", content=usage.system)]
    return Example(messages=(*system, question), answer="", target="", row=row, place=place)


def _lines(order: ChatOrder, is_interactive: bool) -> Iterator[tuple[str, str]]:
    """Yield each message with its place. A blank line is none."""
    if order.message is not None:
        yield order.message, "MESSAGE"
    elif is_interactive:
        fields = _fields(order)
        form = f" as JSON with {', '.join(fields)}" if len(fields) > 1 else ""
        memory = "" if order.keeps_history else " Each starts a new conversation."
        note(f"{order.evaluation.label}: type a message{form}.{memory} Ctrl-D ends.")
        with suppress(ImportError):
            import readline  # noqa: F401  With this, `input` has a history and can be edited.
        with suppress(EOFError):
            while True:
                if (line := input("> " if sys.stdout.isatty() else "")).strip():
                    yield line, "that message"
    else:
        for number, data in enumerate(sys.stdin.buffer, start=1):
            try:
                line = data.decode("utf-8-sig").rstrip("\r\n")
            except UnicodeDecodeError:
                raise InputError(f"line {number}: it is not UTF-8. Convert the input, as with iconv.") from None
            if line.strip():
                yield line, f"line {number}"


def _show(line: str, episode: Episode, order: ChatOrder, is_interactive: bool) -> None:
    if order.as_json:
        turns = {"turns": [turn.as_chat() for turn in episode.turns]} if len(episode.turns) > 1 else {}
        print_json_lines([{"message": line, "completion": episode.reply, "ending": episode.ending, **turns}])
        return
    for turn in episode.turns[:-1]:
        note(f"{turn.role}: {written(turn)}")
    reply = written(episode.turns[-1])
    print_lines([harmless(reply) if sys.stdout.isatty() else reply])
    if is_interactive and episode.ending == "truncated":
        note(f"(cut off at the task's {order.evaluation.recipe.max_new_tokens} tokens)")


def chat(order: ChatOrder) -> None:
    stage, is_interactive = order.evaluation, order.message is None and sys.stdin.isatty()
    if order.usage.system_varies:
        note("warning: this task's items have system messages of their own, and none is used here.")
    if order.usage.has_tools:
        note("warning: this task's items have tools of their own, and none is offered here.")
    with open_environment(stage.environment_code(), stage.time_limit) as environment:
        conversation = Conversation(order, any_collector_for(stage, engine_here(stage), ToolsOnly(environment)))
        output = os.fstat(1)
        for line, place in _lines(order, is_interactive):
            try:
                _show(line, conversation.answer(line, place), order, is_interactive)
            except InputError as error:
                if not is_interactive:
                    raise
                note(f"error: {error}")
            if not os.path.samestat(output, os.fstat(1)):  # `print_lines` found that its reader, such as `head`, left.
                return


def main(order_file: str) -> Exit:
    return exit_code_of(lambda: chat(ChatOrder.read(Path(order_file))))

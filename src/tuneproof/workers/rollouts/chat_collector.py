"""Plays a task's episodes with a chat model, for the eval and teach stages."""

import json
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import count
from typing import Any

from tuneproof.data.example import IMAGES, Example, Message
from tuneproof.stages.payments import Paid
from tuneproof.stages.stage import SamplingStage
from tuneproof.storage import digest
from tuneproof.tasks.constraints import Constraint
from tuneproof.tasks.contract import Environment, Episode, StepInfo
from tuneproof.tasks.replies import CLOSE, OPEN, read_turn, split_reasoning, written
from tuneproof.workers.sampling.chat import ChatClient, ChatReply, chat_messages, data_url
from tuneproof.workers.sampling.client import BrokenReply, Request, ServerFailed, finish_reason
from tuneproof.workers.sampling.completions import DecodingRules

MOST_UNANSWERED, ALWAYS_ALLOWED = 0.1, 2
"""This share of a batch, or this many, may run out of tokens before an answer. With more, we would score the limit."""
ANSWER, WRAPPING_TOKENS = "answer", 64
"""The API has no constraint to a list of texts. So a choice is asked for as {"answer": ...}, which is longer.
With its fences and line breaks, llama-server's form of that took more than 16 further tokens."""
MORE_ROOM = "Raise `max_new_tokens`, or set `max_completion_tokens` or `reasoning_effort` in `extra_body`"


@dataclass
class ChatRollout:
    episode: Episode
    prompt: Sequence[Message]
    temperature: float
    sample: list[int]
    """Tells it from other samples of its prompt. A greedy one has none."""
    paid: list[Paid] = field(default_factory=list)
    """For each of the model's turns."""

    @property
    def tokens(self) -> tuple[int, int] | None:
        """The tokens read and written, if the server says. Each turn pays for the whole conversation again."""
        if any(turn.uncounted for turn in self.paid):
            return None
        return sum(turn.prompt_tokens for turn in self.paid), sum(turn.reply_tokens for turn in self.paid)


class ChatCollector:
    """A `Collector` whose prompts are lists of messages."""

    def __init__(self, client: ChatClient, stage: SamplingStage, environment: Environment) -> None:
        recipe = stage.recipe
        assert recipe.decoding and recipe.max_new_tokens
        self._client, self._environment = client, environment
        self.max_turns, self._constraint = recipe.decoding.max_turns, recipe.decoding.constraint
        self._rules = DecodingRules(recipe.max_new_tokens, stop=recipe.decoding.stop)
        self._thinking, self._images = recipe.prompting.thinking, stage.inputs["data"] / IMAGES

    def prompt(self, example: Example, messages: Sequence[Message] | None = None, prefill: str = "") -> list[Message]:
        assert not prefill
        return list(messages or example.messages)

    def lack_of_room(self, prompt: Sequence[Message]) -> None:
        """Only the server knows its context, and it refuses what is too long."""

    def collect(
        self,
        prompts: Sequence[tuple[Example, Sequence[Message]]],
        temperatures: Sequence[float],
        step_info: StepInfo,
        on_turn: Callable[[], None] = lambda: None,
    ) -> list[ChatRollout]:
        """Return a rollout for each prompt.

        A sample is known by `step_info.step` and its number among those of its prompt, and not by its place in the
        batch. So it is found again when other items are added.
        """
        rollouts, drawn = [], Counter[tuple[str, float]]()
        for (example, prompt), temperature in zip(prompts, temperatures, strict=True):
            key = (example.replace(messages=tuple(prompt)).prompt_id, temperature)
            sample = [step_info.step, drawn[key]] if temperature else []
            rollouts.append(ChatRollout(Episode(example), prompt, temperature, sample))
            drawn[key] += 1
        running = rollouts
        while running:
            for rollout, reply in zip(running, self._ask(running, on_turn), strict=True):
                self._add_turn(rollout, reply)
            waiting = [rollout for rollout in running if rollout.episode.ending == "finished"]
            all_answers = self._environment.advance([rollout.episode for rollout in waiting], step_info)
            running = []
            for rollout, answers in zip(waiting, all_answers, strict=True):
                if answers and len(rollout.paid) == self.max_turns:
                    rollout.episode.ending = "out of turns"
                elif answers:
                    rollout.episode.turns += answers
                    running.append(rollout)
        self._environment.finish([rollout.episode for rollout in rollouts], step_info)
        return rollouts

    def _ask(self, rollouts: list[ChatRollout], on_turn: Callable[[], None]) -> list[ChatReply]:
        unanswered, most = count(1), max(ALWAYS_ALLOWED, int(MOST_UNANSWERED * len(rollouts)))

        def on_reply(reply: ChatReply) -> None:
            on_turn()
            if reply.is_cut_off and not _answer(reply).strip() and next(unanswered) > most:
                raise ServerFailed(
                    f"{self._client.role}: more than {most} of {len(rollouts)} replies ran out of tokens before "
                    f"their answer. {MORE_ROOM}."
                )

        image_url = cache(lambda name: data_url(self._images / name))
        return self._client.complete([self._request(rollout, image_url) for rollout in rollouts], self._read, on_reply)

    def _request(self, rollout: ChatRollout, image_url: Callable[[str], str]) -> Request:
        """Stop strings are not sent: reasoning models refuse them, and other servers would seek them in a thought."""
        fields: dict[str, Any] = {"max_tokens": self._rules.max_new_tokens}
        if tools := self._environment.tools or rollout.episode.example.tools:
            fields["tools"] = list(tools)
        if self._constraint:
            fields["response_format"] = _response_format(self._constraint)
            fields["max_tokens"] += WRAPPING_TOKENS if self._constraint.choice else 0
        messages = chat_messages([*rollout.prompt, *rollout.episode.turns], image_url)
        optional: list[dict[str, Any]] = [{"temperature": rollout.temperature}]
        if self._thinking is not None:
            optional.append({"chat_template_kwargs": {"enable_thinking": self._thinking}})
        if rollout.sample:
            optional.append({"seed": int(digest([messages, rollout.sample])[:8], 16) % 2**31})
        return Request(messages, fields, optional=optional)

    def _read(self, request: Request, choice: dict[str, Any]) -> ChatReply:
        """Accept only what the model itself made of the prompt. One that stops at once may say nothing."""
        reply = ChatReply.of(choice)
        if not finish_reason(choice) or (reply.text is None and not (reply.calls or reply.is_cut_off)):
            raise BrokenReply("its reply has no content, or no `finish_reason`")
        if reply.is_cut_off and not (reply.text or reply.calls or reply.has_reasoned):
            raise BrokenReply("it ran out of tokens and gave no text", MORE_ROOM)
        if self._constraint and self._constraint.choice and reply.is_cut_off:
            return reply._replace(text="")  # A part of our wrapping is no answer of the model's.
        if self._constraint and not (reply.is_cut_off or reply.calls):
            return _held_to(self._constraint, reply)
        return reply

    def _add_turn(self, rollout: ChatRollout, reply: ChatReply) -> None:
        """The thought is kept only if thinking is on. Otherwise a student would be taught it, and graders shown it."""
        text, thought = _answer(reply), reply.reasoning or split_reasoning(reply.text or "")[0]
        before_stop = self._rules.cut(text)
        has_stopped = before_stop is not None or not reply.is_cut_off
        if before_stop is not None:
            text = before_stop
        elif reply.calls:
            text = written(read_turn(text + "".join(map(_between_tags, reply.calls))))
        if self._thinking and thought:
            text = f"{OPEN}\n{thought.strip()}\n{CLOSE}\n\n{text}"
        may_call_tools = self._environment.tools and has_stopped
        rollout.episode.turns.append(read_turn(text) if may_call_tools else Message(role="assistant", content=text))
        rollout.episode.ending = "finished" if has_stopped else "truncated"
        rollout.paid.append(reply.paid)


def _answer(reply: ChatReply) -> str:
    return split_reasoning(reply.text or "")[1]


def _between_tags(call: dict[str, Any]) -> str:
    return f"<tool_call>{json.dumps(call)}</tool_call>"


def _response_format(constraint: Constraint) -> dict[str, Any]:
    if constraint.choice:
        properties = {ANSWER: {"type": "string", "enum": constraint.choice}}
        schema = {"type": "object", "properties": properties, "required": [ANSWER], "additionalProperties": False}
    else:
        schema = json.loads(constraint.json_schema)
    return {"type": "json_schema", "json_schema": {"name": "reply", "strict": True, "schema": schema}}


def _held_to(constraint: Constraint, reply: ChatReply) -> ChatReply:
    """Return the reply with a choice unwrapped. Refuse one that shows that the server did not constrain it."""
    fault = BrokenReply("it ignores `response_format`", "Remove the `constraint`, or name another server")
    try:
        value = json.loads(_answer(reply))
    except ValueError:
        raise fault from None
    if not constraint.choice:
        return reply
    if not (isinstance(value, dict) and value.get(ANSWER) in constraint.choice):
        raise fault
    return reply._replace(text=value[ANSWER], reasoning=reply.reasoning or split_reasoning(reply.text or "")[0])

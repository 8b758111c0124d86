"""Speaks the chat API to a model that has no tokenizer here, whether it competes, teaches or judges."""

import base64
import json
from collections import deque
from collections.abc import Callable, Sequence
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from tuneproof.data.example import Message
from tuneproof.stages.payments import Paid
from tuneproof.stages.placement import Server
from tuneproof.tasks.replies import without_reasoning
from tuneproof.workers.sampling.client import CUT_OFF, Client, finish_reason
from tuneproof.workers.sampling.reply_cache import shared_replies

TEXT_PARTS = ("text", "output_text")


class ChatReply(NamedTuple):
    """One choice, from any of the forms in which servers give it."""

    text: str | None
    """The content, with any thought that stands in it. None if there is none at all."""
    reasoning: str
    """A thought that came in a field of its own."""
    has_reasoned: bool
    """It reasoned outside `text`, even if the server hides the thought."""
    calls: list[dict[str, Any]]
    """Each with its `name`, and its `arguments` as they came."""
    first_tokens: list[tuple[str, float]]
    """The likeliest, with their log-probs, if the server lists them."""
    is_cut_off: bool
    paid: Paid

    @classmethod
    def of(cls, choice: dict[str, Any]) -> "ChatReply":
        message, paid = choice["message"], Paid.of_request("", choice.get("usage"))
        text, other_parts = message.get("content"), []
        if not isinstance(text, str | None):
            other_parts = [part for part in text if part["type"] not in TEXT_PARTS]
            text = "".join(part["text"] for part in text if part["type"] in TEXT_PARTS)
        thoughts = [message.get("reasoning_content") or message.get("reasoning"), *map(_thought_in, other_parts)]
        reasoning = "".join(thought for thought in thoughts if isinstance(thought, str))
        functions = [call["function"] for call in message.get("tool_calls") or ()]
        first: dict[str, Any] = next(iter((choice.get("logprobs") or {}).get("content") or ()), {})
        return cls(
            text=text,
            reasoning=reasoning,
            has_reasoned=bool(reasoning or other_parts or paid.reasoning_tokens),
            calls=[{"name": function["name"], "arguments": function.get("arguments")} for function in functions],
            first_tokens=[(entry["token"], entry["logprob"]) for entry in first.get("top_logprobs") or ()],
            is_cut_off=finish_reason(choice) in CUT_OFF,
            paid=paid,
        )


def _thought_in(part: dict[str, Any]) -> Any:
    """Return the text of a part of the content that is reasoning. It may be a list of parts again."""
    thought = part.get("thinking") or part.get("text")
    return "".join(inner.get("text", "") for inner in thought) if isinstance(thought, list) else thought


class ChatClient(Client):
    """Sends each conversation to the chat route in a request of its own. All stages share the replies.

    request = Request([{"role": "user", "content": "Hello"}], {"max_tokens": 8}, optional=[{"temperature": 0.0}])
    ChatClient(server, "model").complete([request], lambda _, choice: ChatReply.of(choice).text)
    """

    route = "/chat/completions"
    keys_to_check = "`url`, `model`, `extra_body` and key"

    def __init__(self, server: Server, role: str) -> None:
        super().__init__(server.replace(batch_size=1), role, shared_replies(server))

    def _prompt_fields(self, prompts: list[Any]) -> dict[str, Any]:
        return {"messages": prompts[0]}

    def _spellings(self, fields: dict[str, Any]) -> list[dict[str, Any]]:
        """Reasoning models refuse `max_tokens`. It still comes first, as a server may ignore a name that it lacks."""
        others = {name: value for name, value in fields.items() if name != "max_tokens"}
        if others == fields or {"max_tokens", "max_completion_tokens"} & self.server.extra_body.keys():
            return [others]
        return [fields, others | {"max_completion_tokens": fields["max_tokens"]}]

    def _in_order(self, choices: Any, prompts: int) -> list[dict[str, Any]]:
        (choice,) = choices
        if listed := (choice.get("logprobs") or {}).get("content"):  # Only the first is read, and all would be kept.
            choice["logprobs"] = {"content": listed[:1]}
        return [choice]


def chat_messages(turns: Sequence[Message], image_url: Callable[[str], str]) -> list[dict[str, Any]]:
    """Return a conversation as the API takes it. Results follow their calls in order, which gives each its id."""
    messages, numbers, unanswered = [], count(), deque[str]()
    for turn in map(without_reasoning, turns):
        message: dict[str, Any] = {"role": turn.role, "content": turn.content}
        if turn.images:
            images = [{"type": "image_url", "image_url": {"url": image_url(name)}} for name in turn.images]
            message["content"] = [*images, {"type": "text", "text": turn.content}]
        if turn.role == "assistant":
            unanswered.clear()
        for call in turn.tool_calls:
            unanswered.append(f"call{next(numbers):05}")  # Mistral's templates want nine letters and digits.
            function = {"name": call.name or "unreadable", "arguments": json.dumps(call.arguments, ensure_ascii=False)}
            message.setdefault("tool_calls", []).append(
                {"id": unanswered[-1], "type": "function", "function": function}
            )
        if turn.role == "tool" and unanswered:
            message["tool_call_id"] = unanswered.popleft()
        messages.append(message)
    return messages


def data_url(image: Path) -> str:
    kind = {".jpg": "jpeg", ".tif": "tiff"}.get(image.suffix, image.suffix[1:])
    return f"data:image/{kind};base64,{base64.b64encode(image.read_bytes()).decode()}"

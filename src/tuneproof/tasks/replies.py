"""Reads and writes the markup in a model's turn: its reasoning, and tool calls as JSON between tags.

This is the common form, which graders and users' functions get. Qwen3 writes it, and the renderer translates between
it and the forms of other families.
"""

import json
import re
from collections.abc import Sequence
from typing import Any

from tuneproof.data.example import THOUGHT_END, Message, ToolCall

OPEN, CLOSE = "<think>", THOUGHT_END
TAGS = (OPEN, CLOSE, "<tool_call>", "</tool_call>")
CALL = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)
BROKEN = ToolCall(name="", arguments={})
"""Stands for a call that cannot be read, so that the model is told."""


def split_reasoning(text: str) -> tuple[str, str]:
    """Return the reasoning and the answer that follows it. A thought that is never closed leaves no answer."""
    thought, closed, answer = text.rpartition(CLOSE)
    answer, reopened, unfinished = answer.partition(OPEN)
    reasoning = (thought + unfinished).replace(OPEN, "").replace(CLOSE, "").strip()
    return reasoning, answer.strip() if closed or reopened else answer


def without_reasoning(turn: Message) -> Message:
    return turn.replace(content=split_reasoning(turn.content)[1]) if turn.role == "assistant" else turn


def read_turn(text: str) -> Message:
    """Return the model's turn with its calls parsed and taken out of the text. A call within a thought is no call."""
    thought, closed, _ = text.rpartition(CLOSE)
    _, answer = split_reasoning(text)
    if not (calls := CALL.findall(answer)):
        return Message(role="assistant", content=text)
    content = thought + closed + CALL.sub("", answer).strip()
    return Message(role="assistant", content=content, tool_calls=tuple(map(_call, calls)))


def _call(text: str) -> ToolCall:
    try:
        body = json.loads(text)
        json.dumps(body, ensure_ascii=False, allow_nan=False).encode()
        arguments = body.get("arguments") or {}
        return ToolCall(name=body["name"], arguments=json.loads(arguments) if isinstance(arguments, str) else arguments)
    except (ValueError, KeyError, AttributeError, RecursionError):
        return BROKEN


def written(turn: Message) -> str:
    """Return a turn as a model would write it, with its tool calls between tags."""
    calls = (f"<tool_call>{json.dumps(call.plain(), ensure_ascii=False)}</tool_call>" for call in turn.tool_calls)
    return "\n".join(filter(None, [turn.content, *calls]))


def spelt_out(messages: Sequence[Message], tools: Sequence[dict[str, Any]]) -> list[Message]:
    """Rewrite a conversation for a chat template that knows no tools, or writes their calls in another way."""
    turns: list[Message] = []
    for before, turn in zip([None, *messages], messages, strict=False):
        if turn.role != "tool":
            turns.append(turn.replace(content=written(turn), tool_calls=()))
            continue
        earlier = f"{turns.pop().content}\n" if before and before.role == "tool" else ""
        turns.append(Message(role="user", content=f"{earlier}<tool_response>{turn.content}</tool_response>"))
    if tools:
        listed = "\n".join(json.dumps(tool.get("function", tool), ensure_ascii=False) for tool in tools)
        guide = f'Tools:\n{listed}\nTo call one, write <tool_call>{{"name": ..., "arguments": {{...}}}}</tool_call>'
        parts = [turns[0].content, guide] if turns[0].role == "system" else [guide, turns[0].content]
        turns[0] = turns[0].replace(content="\n\n".join(parts))
    return turns


def one_call_a_turn(messages: Sequence[Message]) -> list[Message]:
    """Rewrite a conversation so that each call has a turn of its own, with its result after it."""
    turns, waiting = [], list(messages)
    while waiting:
        turn = waiting.pop(0)
        count = len(turn.tool_calls)
        if count > 1 and [result.role for result in waiting[:count]] == ["tool"] * count:
            waiting.insert(1, turn.replace(content="", tool_calls=turn.tool_calls[1:]))
            turn = turn.replace(tool_calls=turn.tool_calls[:1])
        turns.append(turn)
    return turns

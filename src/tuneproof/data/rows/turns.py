"""Reads a conversation with its tool calls and schemas, and parts its prompt from what follows, for `ColumnLayout`."""

import json
from typing import Any, Literal

from tuneproof.data.example import Message, ToolCall
from tuneproof.data.rows.cells import BadRow, as_text, unpacked
from tuneproof.data.rows.images import RowImages

Opening = Literal["last reply", "last question", "first question"]
"""The prompt is all of a conversation before its last reply, or all up to its last or its first user turn."""

ROLES: dict[str, Literal["system", "user", "assistant", "tool"]] = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "function_call"], "assistant"),
    **dict.fromkeys(["tool", "observation", "function"], "tool"),
}
TEXT_PARTS, IMAGE_PARTS = ("text", "input_text", "output_text"), ("image", "image_url", "input_image")
NOT_TURNS = "not a list of chat turns"
GIVE_TURNS = "Give each a `role` (system, user, assistant or tool) and text `content`."


def read_turns(given: list[Any], row_images: RowImages | None) -> list[Message]:
    """Read turns in OpenAI's, Hugging Face's or ShareGPT's form."""
    turns = [_turn(turn, row_images) for turn in given]
    # Ids are not kept, so results go in the order of their calls.
    for start, turn in enumerate(turns, start=1):
        calls = unpacked(given[start - 1].get("tool_calls")) if len(turn.tool_calls) > 1 else None
        if isinstance(calls, list):
            end = start + len(turn.tool_calls)
            call_ids = [str(call.get("id")) for call in calls]
            positions = {str(result.get("tool_call_id")): index for index, result in enumerate(given[start:end], start)}
            if sorted(call_ids) == sorted(positions):
                turns[start:end] = [turns[positions[call_id]] for call_id in call_ids]
    return turns


def split_prompt(turns: list[Message], opening: Opening, has_answer: bool) -> tuple[list[Message], list[Message]]:
    """Return the prompt, and the turns after it from the first reply to the last."""
    questions = [index for index, turn in enumerate(turns) if turn.role == "user"]
    if not questions:
        return [], []
    end = questions[0 if opening == "first question" else -1] + 1
    replies = [index for index in range(end, len(turns)) if turns[index].role == "assistant"]
    if not replies:
        return turns[:end], []
    if opening == "last reply":
        if has_answer and turns[-1].role == "tool":  # The answer column holds the reply to this result.
            return turns, []
        end = max(index for index in range(replies[-1]) if turns[index].role in ("user", "tool")) + 1
    start = next(index for index in replies if index >= end)
    return turns[:start], turns[start : replies[-1] + 1]


def last_reply(given: Any) -> str | None:
    """Return the last reply in a cell that holds turns, as preference data has them, or None for any other cell."""
    given = unpacked(given)
    if not (isinstance(given, list) and given and isinstance(given[-1], dict) and given[-1].keys() & {"role", "from"}):
        return None
    turn = _turn(given[-1], None)
    if turn.role != "assistant" or turn.tool_calls:
        raise BadRow("its turns do not end in a reply of text. Add one, or remove the row.")
    return turn.content.strip()


def _turn(given: Any, row_images: RowImages | None) -> Message:
    speaker = given.get("role", given.get("from")) if isinstance(given, dict) else None
    if not isinstance(speaker, str):
        raise BadRow(f"{NOT_TURNS}. {GIVE_TURNS}")
    if not (role := ROLES.get(speaker.lower())):
        raise BadRow(f"{NOT_TURNS}: the role {speaker[:60]!r} is unknown. {GIVE_TURNS}")
    content = given.get("content", given.get("value"))
    if speaker.lower() == "function_call":
        return Message(role=role, content="", tool_calls=_tool_calls(content))
    if role == "assistant" and (calls := given.get("tool_calls") or given.get("function_call")):
        return Message(role=role, content=_text_and_images(content or "", None)[0], tool_calls=_tool_calls(calls))
    if role == "tool" and not isinstance(content, str) and not _is_parts(content):
        content = as_text(content)
    text, images = _text_and_images(content, row_images)
    return Message(role=role, content=text, images=images)


def _is_parts(content: Any) -> bool:
    kinds = (*TEXT_PARTS, *IMAGE_PARTS)
    return isinstance(content, list) and all(isinstance(part, dict) and part.get("type") in kinds for part in content)


def _text_and_images(content: Any, row_images: RowImages | None) -> tuple[str, tuple[str, ...]]:
    if isinstance(content, str):
        return content, ()
    if not _is_parts(content):
        raise BadRow(f"{NOT_TURNS}: a turn's content is neither text nor text and image parts. {GIVE_TURNS}")
    texts, images = [], []
    for part in content:
        if part["type"] in TEXT_PARTS:
            texts.append(part["text"] if isinstance(part.get("text"), str) else as_text(part.get("text")))
        elif row_images is None:
            raise BadRow("a turn holds an image. Set `images = true` in the task.")
        else:
            image = next((part[key] for key in ("image", "image_url", "url", "path", "bytes") if part.get(key)), None)
            images.append(row_images.images.name(image) if image else row_images.take())
    return "\n".join(texts), tuple(images)


def _tool_calls(given: Any) -> tuple[ToolCall, ...]:
    calls = unpacked(given)
    return tuple(map(_tool_call, calls if isinstance(calls, list) else [calls]))


def _tool_call(given: Any) -> ToolCall:
    if call := _function(given):
        arguments = unpacked(call.get("arguments", call.get("parameters")) or {})
        if isinstance(arguments, dict):
            return ToolCall(name=call["name"], arguments=arguments)
    raise BadRow("a tool call is malformed. Give it a `name`, and `arguments` as a JSON object.")


def calls_as_text(calls: tuple[ToolCall, ...]) -> str:
    plain = [{"name": call.name, "arguments": call.arguments} for call in calls]
    return json.dumps(plain[0] if len(plain) == 1 else plain, ensure_ascii=False)


def tool_schemas(given: Any) -> tuple[dict[str, Any], ...] | None:
    """Return the function schemas in a cell, or None if it holds something else, such as a carpenter's tools."""
    listed = unpacked(given or [])
    tools = [unpacked(tool) for tool in listed] if isinstance(listed, list) else [None]
    functions = [_function(tool) for tool in tools]
    if not all(functions) or (tools and not any(map(_is_schema, tools))):
        return None
    return tuple({"type": "function", "function": function} for function in functions)


def _is_schema(tool: Any) -> bool:
    return isinstance(tool.get("function"), dict) or isinstance(tool.get("parameters"), dict)


def _function(given: Any) -> dict[str, Any] | None:
    """Return the named function of a call or a schema. OpenAI's form wraps it, and Hugging Face's does not."""
    function = given.get("function", given) if isinstance(given, dict) else None
    return function if isinstance(function, dict) and isinstance(function.get("name"), str) else None

"""Reads a conversation, and parts its prompt from what follows."""

import json
from typing import Any, Literal, NamedTuple

from tuneproof.data.example import Message, ToolCall
from tuneproof.data.rows.cells import BadRow, as_text, unpacked
from tuneproof.data.rows.images import Images


def tool_calls(given: Any) -> tuple[ToolCall, ...]:
    calls = unpacked(given)
    return tuple(map(_call, calls if isinstance(calls, list) else [calls]))


def _call(given: Any) -> ToolCall:
    call = given.get("function", given) if isinstance(given, dict) else None
    if isinstance(call, dict) and isinstance(call.get("name"), str):
        arguments = unpacked(call.get("arguments", call.get("parameters")) or {})
        if isinstance(arguments, dict):
            return ToolCall(name=call["name"], arguments=arguments)
    raise BadRow("a tool call is malformed. Give it a `name`, and `arguments` as a JSON object.")


def calls_as_text(calls: tuple[ToolCall, ...]) -> str:
    plain = [{"name": call.name, "arguments": call.arguments} for call in calls]
    return json.dumps(plain[0] if len(plain) == 1 else plain, ensure_ascii=False)


def tool_schemas(given: Any) -> tuple[dict[str, Any], ...] | None:
    """None if the cell holds something else, such as a carpenter's tools."""
    tools = [unpacked(tool) for tool in found] if isinstance(found := unpacked(given or []), list) else [None]
    functions = [tool.get("function", tool) if isinstance(tool, dict) else None for tool in tools]
    if not all(isinstance(function, dict) and isinstance(function.get("name"), str) for function in functions):
        return None
    if tools and not any(_is_schema(tool) for tool in tools):
        return None
    return tuple({"type": "function", "function": function} for function in functions)


def _is_schema(tool: Any) -> bool:
    return isinstance(tool.get("function"), dict) or isinstance(tool.get("parameters"), dict)


Opening = Literal["last reply", "last question", "first question"]
"""How much of a conversation is the prompt: all before its last reply, or up to its last or its first user turn."""

ROLES: dict[str, Literal["system", "user", "assistant", "tool"]] = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "function_call"], "assistant"),
    **dict.fromkeys(["tool", "observation", "function"], "tool"),
}
TEXT_PARTS, IMAGE_PARTS = ("text", "input_text", "output_text"), ("image", "image_url", "input_image")
PLACEHOLDER = "<image>"
NOT_TURNS = "not a list of chat turns"
GIVE_TURNS = "Give each a `role` (system, user, assistant or tool) and text `content`."


class RowImages(NamedTuple):
    images: Images
    waiting: list[str]
    """The image column's, for the turns that have a place for one."""

    def next(self) -> str:
        if not self.waiting:
            raise BadRow("it has more places for images than images. Add them, or name their column with `images`.")
        return self.waiting.pop(0)


def read_turns(given: list[Any], pictures: RowImages | None) -> list[Message]:
    turns = [_turn(one, pictures) for one in given]
    # Ids are not kept, so results go in the order of their calls.
    for start, turn in enumerate(turns, start=1):
        if (count := len(turn.tool_calls)) > 1 and isinstance(
            calls := unpacked(given[start - 1].get("tool_calls")), list
        ):
            ids = [str(call.get("id")) for call in calls]
            results = {str(one.get("tool_call_id")): i for i, one in enumerate(given[start : start + count], start)}
            if sorted(ids) == sorted(results):
                turns[start : start + count] = [turns[results[one]] for one in ids]
    return turns


def last_reply(given: Any) -> str | None:
    """Of a cell that holds turns, as preference data has them. None for any other cell."""
    given = unpacked(given)
    if not (isinstance(given, list) and given and isinstance(given[-1], dict) and given[-1].keys() & {"role", "from"}):
        return None
    if (turn := _turn(given[-1], None)).role != "assistant" or turn.tool_calls:
        raise BadRow("its turns do not end in a reply of text. Add one, or remove the row.")
    return turn.content.strip()


def _turn(given: Any, pictures: RowImages | None) -> Message:
    if not isinstance(given, dict) or not isinstance(speaker := given.get("role", given.get("from")), str):
        raise BadRow(f"{NOT_TURNS}. {GIVE_TURNS}")
    if not (role := ROLES.get(speaker.lower())):
        raise BadRow(f"{NOT_TURNS}: the role {speaker[:60]!r} is unknown. {GIVE_TURNS}")
    content = given.get("content", given.get("value"))
    if speaker.lower() == "function_call":
        return Message(role=role, content="", tool_calls=tool_calls(content))
    if role == "assistant" and (calls := given.get("tool_calls") or given.get("function_call")):
        return Message(role=role, content=_content(content or "", None)[0], tool_calls=tool_calls(calls))
    if role == "tool" and not isinstance(content, str) and not _is_parts(content):
        content = as_text(content)
    text, images = _content(content, pictures)
    return Message(role=role, content=text, images=images)


def _is_parts(content: Any) -> bool:
    kinds = (*TEXT_PARTS, *IMAGE_PARTS)
    return isinstance(content, list) and all(isinstance(one, dict) and one.get("type") in kinds for one in content)


def _content(content: Any, pictures: RowImages | None) -> tuple[str, tuple[str, ...]]:
    if isinstance(content, str):
        return content, ()
    if not _is_parts(content):
        raise BadRow(f"{NOT_TURNS}: a turn's content is neither text nor text and image parts. {GIVE_TURNS}")
    texts, images = [], []
    for part in content:
        if part["type"] in TEXT_PARTS:
            texts.append(text if isinstance(text := part.get("text"), str) else as_text(text))
        elif pictures is None:
            raise BadRow("a turn holds an image. Set `images = true` in the task.")
        else:
            image = next((part[key] for key in ("image", "image_url", "url", "path", "bytes") if part.get(key)), None)
            images.append(pictures.images.name(image) if image else pictures.next())
    return "\n".join(texts), tuple(images)


def with_pictures(turns: list[Message], pictures: RowImages) -> list[Message]:
    """The column's images go where `<image>` stands, and those that are left to the first user turn."""

    def placed(turn: Message) -> Message:
        if turn.role != "user" or PLACEHOLDER not in turn.content:
            return turn
        images = [pictures.next() for _ in range(turn.content.count(PLACEHOLDER) - len(turn.images))]
        text = turn.content.replace(PLACEHOLDER, "").strip()
        return turn.model_copy(update={"content": text, "images": (*turn.images, *images)})

    turns = [placed(turn) for turn in turns]
    if (first := next((index for index, turn in enumerate(turns) if turn.role == "user"), None)) is not None:
        shown = {image for turn in turns for image in turn.images}
        left = [image for image in pictures.waiting if image not in shown]
        turns[first] = turns[first].model_copy(update={"images": (*turns[first].images, *left)})
    return turns


def part(turns: list[Message], opening: Opening, has_answer: bool) -> tuple[list[Message], list[Message]]:
    """The prompt, and the turns after it from the first reply to the last."""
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

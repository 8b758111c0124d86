"""Reads a conversation with its tool calls and schemas, and parts its prompt from what follows, for `ColumnLayout`."""

import json
from typing import Any

from tuneproof.data.cells import BadRow, as_text, cell
from tuneproof.data.columns import Opening
from tuneproof.data.example import THOUGHT_END, Message, ToolCall
from tuneproof.data.formats.table import Row
from tuneproof.data.shapes.rows.answers import reply_text
from tuneproof.data.shapes.rows.dialects import ROLES, as_turns, in_common_form, role_of, transcript_turns
from tuneproof.data.shapes.rows.images import RowImages
from tuneproof.data.shapes.rows.packed import unpacked
from tuneproof.data.sketches import ANY_SHAPE

THOUGHT_KEYS = ("reasoning_content", "thinking", "reasoning")
WEIGHT_KEYS = ("weight", "loss", "loss_scale", "train", "training")
"""With 0 or false under one of these, OpenAI, ms-swift and axolotl mark a reply that is not to be learnt."""
TEXT_PARTS, IMAGE_PARTS = ("text", "input_text", "output_text"), ("image", "image_url", "input_image")
IMAGE_KEYS = ("image", "image_url", "url", "path", "bytes", "value")
NOT_TURNS = "not a list of chat turns"
GIVE_TURNS = "Give each a `role` (system, user, assistant or tool) and text `content`."


def read_turns(given: list[Any], row_images: RowImages | None) -> list[Message]:
    """Read turns in OpenAI's or Hugging Face's form, or in one that dialects.py knows."""
    given = in_common_form(given)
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
    if not turns[replies[-1]].is_taught:  # The conversation counts as far as its last reply that is taught.
        if has_answer:
            return split_prompt(turns[: replies[-1]], opening, has_answer)
        taught = [index for index, turn in enumerate(turns) if turn.role == "assistant" and turn.is_taught]
        if not taught:
            raise BadRow("every reply has the weight 0, so there is nothing to learn. Remove the row.")
        return split_prompt(turns[: taught[-1] + 1], opening, has_answer)
    if opening == "last reply":
        if has_answer and turns[-1].role == "tool":  # The answer column holds the reply to this result.
            return turns, []
        end = max(index for index in range(replies[-1]) if turns[index].role in ("user", "tool")) + 1
    start = next(index for index in replies if index >= end)
    return turns[:start], turns[start : replies[-1] + 1]


def last_reply(given: Any) -> str | None:
    """Return the last reply in a cell that holds turns, as preference data has them, or None for any other cell."""
    if not (turns := as_turns(given) or transcript_turns(given)):
        return None
    turn = read_turns(turns[-1:], None)[-1]
    if turn.role != "assistant" or turn.tool_calls:
        raise BadRow("its turns do not end in a reply of text. Add one, or remove the row.")
    return reply_text(turn.content)


def final_reply(given: Any) -> str | None:
    """Return the reply or the calls in which a cell's turns end, or None if it has no turns or they end otherwise."""
    turns = as_turns(given)
    if not turns or role_of(turns[-1]) != "assistant":
        return None
    try:
        turn = read_turns(turns[-1:], None)[-1]
    except BadRow:  # Reading the row will say so, with its place.
        return None
    return calls_as_text(turn.tool_calls) if turn.tool_calls else reply_text(turn.content)


def differs_from_the_reply(rows: list[Row], column: str, answer_column: str) -> bool:
    """Tell whether some conversation in the column ends in a reply, and has another answer beside it."""
    for row in rows:
        reply, answer = final_reply(cell(row, column)), cell(row, answer_column)
        if reply and answer not in (None, "", [], {}) and reply != (final_reply(answer) or str(answer).strip()):
            return True
    return False


def system_text(given: Any) -> str:
    """Return the text in a cell for the system message, which Anthropic and Gemini write as turns or blocks."""
    if turns := as_turns(given):
        return "\n".join(turn.content for turn in read_turns(turns, None)).strip()
    blocks = given.get("parts") if isinstance(given, dict) else given
    if isinstance(blocks, list) and all(isinstance(block, dict) for block in blocks):
        return read_turns([{"role": "system", "content": blocks}], None)[-1].content.strip()
    return as_text(given)


def _turn(given: Any, row_images: RowImages | None) -> Message:
    if not isinstance(given, dict):
        raise BadRow(f"{NOT_TURNS}: it holds {given!r:.60}, which is no object. {GIVE_TURNS} {ANY_SHAPE}")
    speaker = given.get("role", given.get("from"))
    if not isinstance(speaker, str):
        raise BadRow(f"{NOT_TURNS}: one has only {list(given)[:10]}. {GIVE_TURNS} {ANY_SHAPE}")
    if not (role := ROLES.get(speaker.lower())):
        raise BadRow(f"{NOT_TURNS}: the role {speaker[:60]!r} is unknown. {GIVE_TURNS} {ANY_SHAPE}")
    content, calls = given.get("content", given.get("value")), None
    if speaker.lower() == "function_call":
        content, calls = "", _tool_calls(content)
    elif role == "assistant" and (called := given.get("tool_calls") or given.get("function_call")):
        content, calls = content or "", _tool_calls(called)
    elif role == "tool" and not isinstance(content, str) and not _is_parts(content):
        content = as_text(content)
    text, images = _text_and_images(content, None if calls else row_images)
    if role != "assistant":
        return Message(role=role, content=text, images=images)
    text = _with_thought(given, text)
    return Message(role=role, content=text, images=images, tool_calls=calls or (), is_taught=_is_taught(given))


def _with_thought(reply: dict[str, Any], text: str) -> str:
    """Return a reply's text after the reasoning that it keeps in a field of its own, in the common form."""
    thoughts = [thought.strip() for key in THOUGHT_KEYS if isinstance(thought := reply.get(key), str)]
    thought = next(filter(None, thoughts), None)
    return f"<think>\n{thought}\n{THOUGHT_END}\n\n{text}" if thought and THOUGHT_END not in text else text


def _is_taught(reply: dict[str, Any]) -> bool:
    for key in WEIGHT_KEYS:
        if (weight := reply.get(key)) is not None:
            if weight not in (0, 1):
                raise BadRow(f"a reply has the {key} {str(weight)[:60]!r}. Give it 1 to teach it, or 0 not to.")
            return bool(weight)
    return True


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
            if not (keys := [key for key in ("text", "value", "content") if key in part]):
                raise BadRow(f"a text part has no `text`, only {list(part)[:10]}. Put its text under that key.")
            text = next((part[key] for key in keys if part[key] is not None), "")
            texts.append(text if isinstance(text, str) else as_text(text))
        elif row_images is None:
            raise BadRow("a turn holds an image. Set `images = true` in the task.")
        else:
            image = next((part[key] for key in IMAGE_KEYS if part.get(key)), None)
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
    tools = [tool for item in listed for tool in _declared(unpacked(item))] if isinstance(listed, list) else [None]
    functions = [_function(tool) for tool in tools]
    if not all(functions) or (tools and not any(map(_is_schema, tools))):
        return None
    return tuple({"type": "function", "function": function} for function in functions)


def _declared(item: Any) -> list[Any]:
    """Return the schemas in an item of a list of tools. Gemini groups them, and Anthropic has `input_schema`."""
    match item:
        case {"functionDeclarations": list(tools)} | {"function_declarations": list(tools)}:
            return [{"function": tool} for tool in tools]
        case {"input_schema": dict(parameters), **others}:
            return [others | {"parameters": parameters}]
    return [item]


def _is_schema(tool: Any) -> bool:
    return isinstance(tool.get("function"), dict) or isinstance(tool.get("parameters"), dict)


def _function(given: Any) -> dict[str, Any] | None:
    """Return the named function of a call or a schema. OpenAI's form wraps it, and Hugging Face's does not."""
    function = given.get("function", given) if isinstance(given, dict) else None
    return function if isinstance(function, dict) and isinstance(function.get("name"), str) else None

"""Finds the conversation in a cell, and rewrites its turns into OpenAI's form, which turns.py reads.

The other forms are ShareGPT's, ms-swift's, Anthropic's and Gemini's, lists of pairs, and transcripts as in HH-RLHF.
"""

import re
from typing import Any, Literal

from tuneproof.data.shapes.rows.packed import unpacked, unpacked_python

Turn = dict[str, Any]
ROLES: dict[str, Literal["system", "user", "assistant", "tool"]] = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot", "function_call", "tool_call"], "assistant"),
    **dict.fromkeys(["tool", "observation", "function", "tool_response", "function_response", "ipython"], "tool"),
}
TRANSCRIPT = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant):")
START_OF_TURNS = re.compile(r"""\s*\[\s*\{\s*(?P<quote>['"])(?:role|content|from|value)(?P=quote)\s*:""")


def as_turns(value: Any) -> list[Any] | None:
    """Return the turns in a cell, which may be one turn, a list of them, or that as text. Else return None."""
    given = unpacked_python(value) if may_be_turns(value) else value
    if _is_turn(given):
        return [given]
    if isinstance(given, list) and given and (_is_turn(given[0]) or _is_exchange(given[0])):
        return in_common_form(given)
    return None


def may_be_turns(value: Any) -> bool:
    """Tell quickly whether a text is worth parsing for turns."""
    is_structured = isinstance(value, str) and value.lstrip().startswith(("[", "{"))
    return is_structured and ("role" in value or "from" in value or "human" in value)


def is_python_turns(value: Any) -> bool:
    """Tell whether a cell starts and ends like the text that pandas writes for a list of turns."""
    start = START_OF_TURNS.match(value) if isinstance(value, str) else None
    return start is not None and start["quote"] == "'" and value.rstrip().endswith("]")


def transcript_turns(value: Any) -> list[Turn] | None:
    """Return the turns of a text such as "Human: Hello\\n\\nAssistant: Hi", or None for any other value."""
    if not (isinstance(value, str) and value.lstrip().startswith("Human:") and "\n\nAssistant:" in value):
        return None
    _, *parts = TRANSCRIPT.split(value)
    return [{"role": who, "content": text.strip()} for who, text in zip(parts[::2], parts[1::2], strict=True)]


def earlier_turns(value: Any) -> list[Any] | None:
    """Return the turns in a `history` cell, which may also list pairs of a question and a reply."""
    given = unpacked(value)
    if isinstance(given, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in given):
        is_text = all(isinstance(text, str) for pair in given for text in pair)
        return in_common_form([{"human": asked, "assistant": said} for asked, said in given]) if is_text else None
    return as_turns(value)


def role_of(turn: Any) -> str | None:
    speaker = turn.get("role", turn.get("from")) if isinstance(turn, dict) else None
    return ROLES.get(speaker.lower()) if isinstance(speaker, str) else None


def opening_question(value: Any) -> str:
    """Return the first user turn of the conversation in a cell, if that is plain text."""
    first: Turn = next((turn for turn in as_turns(value) or () if role_of(turn) == "user"), {})
    text = first.get("content", first.get("value"))
    return text.strip() if isinstance(text, str) else ""


def in_common_form(given: list[Any]) -> list[Any]:
    """Return the turns with one speaker each, and with calls and their results as OpenAI writes them."""
    turns: list[Any] = []
    for turn in given:
        if _is_exchange(turn):
            turns += [{"role": role, "content": turn[role]} for role in ("human", "assistant") if turn.get(role)]
        elif not isinstance(turn, dict):
            turns.append(turn)
        elif turn.get("role") == "tool_call":  # ms-swift gives each call a turn, after any text of the same reply.
            reply = turns.pop() if turns and role_of(turns[-1]) == "assistant" else {"role": "assistant"}
            turns.append(reply | {"tool_calls": [*(reply.get("tool_calls") or ()), unpacked(turn.get("content"))]})
        elif isinstance(blocks := turn.get("content", turn.get("parts")), list):
            turns += _from_blocks(turn, blocks)
        else:
            turns.append(turn)
    return turns


def _from_blocks(turn: Turn, blocks: list[Any]) -> list[Turn]:
    """Take the thoughts, calls and results out of a turn's content blocks. Each result becomes a turn of its own."""
    parts: list[Any] = []
    thoughts, calls, results = [], [], []
    for block in blocks:
        match block:
            case {"type": "thinking", "thinking": str(thought)} | {"thought": True, "text": str(thought)}:
                thoughts.append(thought)
            case {"type": "reasoning", "text": str(thought)} | {"type": "reasoning", "value": str(thought)}:
                thoughts.append(thought)
            case {"type": "tool_use"}:
                calls.append({"id": block.get("id"), "name": block.get("name"), "arguments": block.get("input")})
            case {"functionCall": dict(call)} | {"function_call": dict(call)}:
                calls.append({"name": call.get("name"), "arguments": call.get("args")})
            case {"type": "tool_call", "value": call}:
                calls.append(unpacked(call))
            case {"type": "tool_result"}:
                result = {"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": block.get("content")}
                results.append(result)
            case {"functionResponse": dict(answered)} | {"function_response": dict(answered)}:
                results.append({"role": "tool", "content": answered.get("response")})
            case {"type": "image", "source": {"type": "base64", "data": str(data)}}:
                parts.append({"type": "image", "url": f"data:;base64,{data}"})
            case {"text": str()} if len(block) == 1 and role_of(turn) != "tool":
                parts.append({"type": "text"} | block)
            case _:
                parts.append(block)
    rest = turn | {"content": parts}
    if thoughts:
        rest["reasoning_content"] = "\n".join(thoughts)
    if calls:
        rest["tool_calls"] = calls
    return results if results and not (parts or calls) else [*results, rest]


def _is_turn(given: Any) -> bool:
    bodies = ("content", "value", "parts", "tool_calls", "function_call")
    return role_of(given) is not None and any(key in given for key in bodies)


def _is_exchange(given: Any) -> bool:
    return isinstance(given, dict) and isinstance(given.get("human"), str) and given.keys() <= {"human", "assistant"}

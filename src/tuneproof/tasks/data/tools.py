"""Tool calls and tool schemas, in the forms that OpenAI, Hugging Face and ShareGPT give them."""

import json
from typing import Any

from tuneproof.tasks.data.cells import BadRow, unpacked
from tuneproof.tasks.example import ToolCall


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

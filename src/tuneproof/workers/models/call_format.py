"""Learns from a chat template how its family writes tool calls, and reads them back, for the renderer."""

import ast
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from tuneproof.data.example import Message, ToolCall
from tuneproof.runtime.chat_templates import TemplateFault
from tuneproof.tasks.replies import read_turn, written
from tuneproof.workers.models.chat_template import QUESTION, REPLY, ChatTemplate, Tools
from tuneproof.workers.models.reply_format import ReplyFormat

NAME, LAST_NAME, KEY, NEXT_KEY, NUMBER, TEXT = "first_name", "last_name", "key_a", "key_b", 7654321, "TEXT"
RESULT = Message(role="tool", content="RESULT")
PARAMETERS = {"type": "object", "properties": {"x": {"type": "integer", "description": "x"}}, "required": ["x"]}
TOOL = {"type": "function", "function": {"name": "f", "description": "DESCRIPTION", "parameters": PARAMETERS}}
SAMPLE_CALL = ToolCall(name="f", arguments={"text": "a, b", "x": 1})
"""A template's own form of calls is used only if this one is read back as it was written."""
IDENTIFIER = r"[\w.\-]+"
ECHOES = re.compile(rf"{NAME}|{LAST_NAME}|call\d{{5}}")
"""Some templates write a call's name twice, or its id."""


class Following(NamedTuple):
    """Patterns that tell what comes after a call's name or a value: an argument, another call, or the end."""

    argument: re.Pattern[str]
    call: re.Pattern[str]
    end: re.Pattern[str]


class CallFormat:
    """Calls are names, keys and values with fixed text between them. Stand-in calls show that text.

    It raises ValueError or TemplateFault for a template that has no such form: `learn` gives None then.
    """

    @classmethod
    def learn(cls, template: ChatTemplate, replies: ReplyFormat) -> "CallFormat | None":
        """Return the format, if the template lists tools, shows their results, and writes calls that can be read."""
        with suppress(TemplateFault, ValueError):
            if "DESCRIPTION" in template.render([QUESTION], [TOOL], asks=True):
                calls = cls(template, replies)
                if read_turn(calls.read(calls.write([SAMPLE_CALL]), ())).tool_calls == (SAMPLE_CALL,):
                    return calls
        return None

    def __init__(self, template: ChatTemplate, replies: ReplyFormat) -> None:
        self._template, self._replies = template, replies
        self._before_calls = template.around_reply()[0].removesuffix(replies.header)
        counting, last = ToolCall(name=NAME, arguments={KEY: NUMBER}), ToolCall(name=LAST_NAME, arguments={})
        try:
            to_next_call = _gaps(self._rendered([counting, last]), NUMBER, LAST_NAME)[1]
        except (TemplateFault, ValueError):
            to_next_call = ""
        self.allows_several = bool(to_next_call)
        self.end = self._learn_end(counting, to_next_call)
        """The token that ends a turn with calls."""
        self.markup = self.write([SAMPLE_CALL]) + to_next_call
        self.joint = self._learn_joint(counting)
        """What comes between the text of a turn and its calls."""
        self.is_common = read_turn(self.write([counting])).tool_calls == (counting,)
        """The family writes calls as tasks/replies.py reads them."""
        self._learn_syntax(to_next_call, last)

    def write(self, calls: Sequence[ToolCall]) -> str:
        if len(calls) > 1 and not self.allows_several:
            return self.joint.join(self.write([call]) for call in calls)
        text = self._rendered(calls)
        ends = [text.rindex(token) for token in (self.end, *self._replies.ends) if token in text]
        return text[: max(ends, default=None)]

    def read(self, text: str, tools: Tools) -> str:
        """Return the text with its calls in the common form. One that cannot be read stays unreadable there."""
        if self.is_common:
            return text
        parts, position = [], 0
        while start := self._start.search(text, position):
            parts.append(text[position : start.start()].rstrip())
            try:
                calls, position = self._read_calls(text, start, tools)
            except ValueError:
                return "\n".join(filter(None, [*parts, f"<tool_call>{text[start.end('name') :]}</tool_call>"]))
            parts.append(written(Message(role="assistant", content="", tool_calls=tuple(calls))))
        rest = text[position:]
        if self._marker and self._marker != "<tool_call>":
            rest = rest.replace(self._marker, "<tool_call>")
        return "\n".join(filter(str.strip, [*parts, rest])) if parts else rest

    def _read_calls(self, text: str, named: re.Match[str], tools: Tools) -> tuple[list[ToolCall], int]:
        """Return the calls that follow one another from the first one's name, and the position at which they end."""
        calls: list[ToolCall] = []
        while True:
            name, position, following = named["name"], named.end(), self._after_name
            arguments: dict[str, Any] = {}
            while argument := following.argument.match(text, position):
                key, following = argument["key"], self._after_value
                arguments[key], position = self._read_value(text, argument.end(), _takes_text(tools, name, key))
            calls.append(ToolCall(name=name, arguments=arguments))
            if another := following.call.match(text, position):
                named = another
            elif end := following.end.match(text, position):
                return calls, end.end()
            else:
                raise ValueError("the call has no end")

    def _read_value(self, text: str, start: int, takes_text: bool) -> tuple[Any, int]:
        """Return the value that starts here, and the position at which it ends."""
        unescaped = None
        for end in self._value_end.finditer(text, start):
            spelt = text[start : end.start()]
            if not self._quote:
                value = spelt.removeprefix(self._padding[0]).removesuffix(self._padding[1])
                with suppress(ValueError):
                    return value if takes_text else _literal(value, '"'), end.start()
                return value, end.start()
            with suppress(ValueError):  # What seems to be the value's end may lie within it.
                return _literal(spelt, self._quote), end.start()
            if self._leaves_texts_unescaped and not unescaped and spelt[:1] == spelt[1:][-1:] == self._quote:
                unescaped = spelt[1:-1], end.start()
        if unescaped:
            return unescaped
        raise ValueError("the value has no end")

    def _rendered(self, calls: Sequence[ToolCall], content: str = "") -> str:
        template, replies = self._template, self._replies
        text = template.after_question(Message(role="assistant", content=content, tool_calls=tuple(calls)))
        text = text.removeprefix(template.common_start(text, self._before_calls))
        return text.removeprefix(replies.header + replies.closing) if replies.header else text

    def _learn_end(self, call: ToolCall, to_next_call: str) -> str:
        answered = self._template.after_question(Message(role="assistant", content="", tool_calls=(call,)), RESULT)
        tokens = self._template.tokens_in(_gaps(answered, NUMBER, RESULT.content)[1])
        candidates = [token for token in tokens if token in self._replies.ends]
        candidates += [token for token in tokens if token not in to_next_call]
        if not candidates:
            raise ValueError("no token ends a call")
        return candidates[0]

    def _learn_joint(self, call: ToolCall) -> str:
        with suppress(TemplateFault, ValueError):
            return _gaps(self._rendered([call], REPLY.content), REPLY.content, self.write([call]))[1]
        return "\n"

    def _learn_syntax(self, to_next_call: str, last: ToolCall) -> None:
        def around(value: Any) -> list[str]:
            call = ToolCall(name=NAME, arguments={KEY: value, NEXT_KEY: value})
            return _gaps(self.write([call]), NAME, KEY, value, NEXT_KEY, value)

        to_name, to_first_key, to_number, to_next_key, _, to_end = around(NUMBER)
        to_text = around(TEXT)[2]
        self._quote = to_text.removeprefix(to_number) if to_text.startswith(to_number) else ""
        """If this is empty, texts stand bare, and only the tool's schema tells them from other values."""
        awkward = f"{self._quote}\n"
        self._leaves_texts_unescaped = awkward * 2 in self.write([ToolCall(name=NAME, arguments={KEY: awkward * 2})])
        self._padding = to_number[len(to_number.rstrip()) :], to_end[: len(to_end) - len(to_end.lstrip())]
        to_values = [to_number] if self._quote else [to_number, to_text]
        argument = rf"\s*(?P<key>{IDENTIFIER})\s*(?:{'|'.join(map(self._pattern, to_values))})"

        def following(to_key: str, to_call: str, to_stop: str) -> Following:
            call = rf"\s*{self._pattern(to_call)}\s*(?P<name>{IDENTIFIER})" if to_call else "(?!)"
            # An end that has no marker of its own, such as "}", could as well be a part of a value.
            is_marked = any(map(self._template.is_marker, self._template.atoms(to_stop)))
            end = rf"\s*{self._pattern(to_stop)}" + ("" if is_marked else r"(?![ ]*[,}\])])")
            return Following(*map(re.compile, (rf"\s*{self._pattern(to_key)}{argument}", call, end)))

        bare = ToolCall(name=NAME, arguments={})
        from_bare = _gaps(self.write([bare, last]), NAME, LAST_NAME)[1] if to_next_call else ""
        self._after_name = following(to_first_key, from_bare, _gaps(self.write([bare]), NAME)[1])
        self._after_value = following(to_next_key, to_next_call, to_end)
        self._value_end = re.compile(rf"(?=(?!\s)(?:{_any_of(self._after_value)}))")
        self._start = re.compile(rf"{self._pattern(to_name)}\s*(?P<name>{IDENTIFIER})(?={_any_of(self._after_name)})")
        self._marker = next(iter(self._template.tokens_in(to_name)), "")

    def _pattern(self, gap: str) -> str:
        header, header_end, rest = gap.partition(self._replies.header_end or "\0")
        if header_end and self._template.tokens_in(header)[:1] == self._template.atoms(header)[:1] != []:
            # gpt-oss puts the words of a call's header in another order than its template does.
            return rf"(?![\w.\-])(?:(?!{re.escape(header_end)}).)*{self._pattern(header_end + rest)}"
        return rf"\s*{IDENTIFIER}\s*".join(map(self._template.pattern, ECHOES.split(gap)))


def _any_of(patterns: Following) -> str:
    return "|".join(re.sub(r"\(\?P<\w+>", "(?:", pattern.pattern) for pattern in patterns)


def _gaps(text: str, *parts: Any) -> list[str]:
    """Return the texts before, between and after the parts, which stand in the text in this order."""
    gaps = []
    for part in map(str, parts):
        gaps.append(text[: text.index(part)])
        text = text[len(gaps[-1]) + len(part) :]
    return [*gaps, text]


def _takes_text(tools: Tools, name: str, key: str) -> bool:
    for tool in tools:
        if (function := tool.get("function", tool)).get("name") == name:
            schema = ((function.get("parameters") or {}).get("properties") or {}).get(key)
            options = [schema, *schema.get("anyOf", [])] if isinstance(schema, dict) else []
            return any("string" in option.get("type", "") for option in options)
    return False


def _literal(text: str, quote: str) -> Any:
    """Return the value that a text spells in JSON or in Python, or with Gemma 4's bare keys and token for a quote."""
    if quote not in "\"'":
        parts = text.split(quote)
        parts[::2] = [re.sub(rf"(?<=[{{,])\s*({IDENTIFIER})\s*:", r'"\1":', part) for part in parts[::2]]
        parts[1::2] = map(json.dumps, parts[1::2])
        if len(parts) % 2 == 0:
            raise ValueError("a quote is not closed")
        text = "".join(parts)
    for parse in (lambda text: json.loads(text, strict=False), ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = parse(text.strip())
            if not isinstance(value, tuple) or text.lstrip().startswith("("):  # A stray comma makes no list.
                return json.loads(json.dumps(value, allow_nan=False, ensure_ascii=False).encode())
    raise ValueError("it is no value")

"""Learns from a chat template how its family marks reasoning and the answer, for the renderer.

All the rest of tuneproof, and users' functions, know one form of a reply, which is that of tasks/replies.py.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property

from tuneproof.data.example import Message, ToolCall
from tuneproof.runtime.chat_templates import TemplateFault
from tuneproof.tasks.replies import CLOSE, OPEN, split_reasoning
from tuneproof.workers.models.chat_template import QUESTION, REPLY, ChatTemplate

REASONING = "REASONING"
COMMON_OPENING, COMMON_CLOSING = f"{OPEN}\n", f"\n{CLOSE}\n\n"
SPLIT_ON = re.compile(r"""(?:split|partition)\(\s*(['"])([^'"\\]+)\1""")
"""A template that drops the reasoning from earlier turns finds it in this way."""


class ReplyFormat:
    """A reply with reasoning is `opening`, the reasoning, `between`, the answer and `footer`. For gpt-oss:

    opening = "<|channel|>analysis<|message|>"
    closing = "<|end|><|start|>assistant"
    header = "<|channel|>final<|message|>"
    between = closing + header

    A model with no template, or whose template says nothing of reasoning, has the common tags.
    """

    def __init__(self, template: ChatTemplate | None, thinking: bool | None) -> None:
        self._template = template
        self.opening, self.closing, self.between = COMMON_OPENING, COMMON_CLOSING, COMMON_CLOSING
        self.header = self.footer = ""
        self.is_learnt = False
        """The template showed how its family marks reasoning."""
        self.opened = ""
        """The opening as it ends the prompt, if the template opens the thought for the model."""
        self.is_closed = False
        """The prompt holds an empty thought, or otherwise leaves no room for one."""
        self.plain = ""
        """What comes between the prompt and an answer without reasoning."""
        self.lead = ""
        """The space that some templates write before a reply, but leave to the model when they ask for one."""
        self.ends: list[str] = []
        """The tokens that end a turn: the last of a conversation, and perhaps otherwise an earlier one."""
        self.earlier_end = ""
        """The token that ends a turn when more follow."""
        if template:
            self._learn_markers(template)
            self._learn_prompt(template, thinking)
            self._learn_ends(template)

    @property
    def has_common_tags(self) -> bool:
        return self.between.strip() == CLOSE and self.opening.strip() == OPEN and not (self.header or self.footer)

    def write(self, text: str, calls: str = "", joint: str = "\n") -> str:
        """Return a reply that has the common form as the family writes it. `calls` have the family's form already."""
        reasoning, answer = split_reasoning(text)
        are_tags_text = not (self.is_learnt or self.opened or self.is_closed)
        if CLOSE not in text and text.lstrip().startswith(OPEN) and not are_tags_text:
            return self._thought_start + reasoning
        if CLOSE not in text or are_tags_text:
            reasoning, answer = "", text
        has_thought = reasoning and not self.is_closed
        start = self._thought_start + reasoning + self.between if has_thought else self.plain
        if not calls:
            return start + answer + self.footer
        return start + answer + joint + calls if answer else start.removesuffix(self.header) + calls

    def read(self, raw: str, read_calls: Callable[[str], str] = str) -> str:
        """Return in the common form what the model wrote after the prompt."""
        raw = self.opened + raw
        if self.has_common_tags:
            thought, closed, answer = raw.rpartition(CLOSE)
            return raw if OPEN in answer else thought + closed + read_calls(answer)
        matches = list(self._thought.finditer(raw))
        thoughts = [match["reasoning"] for match in matches]
        answer = raw[matches[-1].end() :] if matches else raw
        if self.header:  # What comes before the answer's header is a remark on the way to it.
            remark, _, answer = answer.rpartition(self.header)
            thoughts += filter(str.strip, [self._without_markup(remark)])
        if any(marker.strip().startswith(answer.strip()) for marker in (self.opening, self.header)):
            answer = ""  # The turn was cut off within a marker.
        answer = self._without_markup(read_calls(answer)).lstrip()
        if not thoughts:
            return answer
        reasoning = "\n".join(self._without_markup(thought).strip() for thought in thoughts)
        reasoning = reasoning.replace(OPEN, "").replace(CLOSE, "")
        is_unfinished = matches and not matches[-1]["closing"]
        return COMMON_OPENING + reasoning + ("" if is_unfinished else COMMON_CLOSING + answer)

    @property
    def markup(self) -> str:
        return f"{self.opening}{self.between}{self.header}{self.footer}"

    @cached_property
    def header_end(self) -> str:
        """The token that ends the header of each part of a turn, for a family whose turns have such parts."""
        tokens = self._template.tokens_in(self.header) if self._template else []
        return tokens[-1] if tokens and self.header.endswith(tokens[-1]) and tokens[-1] in self.opening else ""

    @property
    def _thought_start(self) -> str:
        return "" if self.opened else self.opening.removeprefix(self.lead)

    @cached_property
    def _thought(self) -> re.Pattern[str]:
        template = self._template
        assert template
        first, *others = template.atoms(self.opening.strip())
        opening = template.pattern(self.opening)
        if template.is_marker(first) and first not in self.header:  # That one says enough, whatever words follow.
            opening = rf"{re.escape(first)}(?:\s*{template.pattern(''.join(others))})?"
        return re.compile(rf"{opening}(?P<reasoning>.*?)(?P<closing>{template.pattern(self.closing)}|\Z)", re.DOTALL)

    def _without_markup(self, text: str) -> str:
        return self._stray_markup.sub("", text)

    @cached_property
    def _stray_markup(self) -> re.Pattern[str]:
        template = self._template
        assert template
        patterns = [rf"\A\s*{template.pattern(self.header)}"] if self.header else []
        if self.footer:
            patterns.append(rf"\s*{template.pattern(self.footer)}\s*\Z")
        if self.header_end:
            patterns.append(template.pattern(self.closing))
            if (start := template.atoms(self.header)[0]) != self.header_end and template.is_marker(start):
                # Models vary the words of a header, as gpt-oss does with "final <|constrain|>json".
                patterns.append(rf"{re.escape(start)}[^\n]*?(?:{re.escape(self.header_end)}|(?=\n<tool_call>)|\Z)")
        return re.compile("|".join(patterns) or "(?!)")

    def _learn_markers(self, template: ChatTemplate) -> None:
        asked = template.after_question(thinking=True, asks=True)
        earlier = template.around_reply(thinking=True, is_last=False)[0]
        start = template.common_start(asked, earlier)
        if around := _around_reasoning(template) or _around_dropped_reasoning(template, asked, start):
            before, self.between = around
            start = template.common_start(start, before)
            self.opening, self.closing, self.is_learnt = before.removeprefix(start), self.between, True
            if not self.opening.strip():  # Every turn has it, so it seemed to be a part of the prompt.
                markers = list(filter(template.is_marker, template.atoms(before))) or before.split()
                self.opening = before[before.rindex(markers[-1]) :]
        header = earlier.removeprefix(start)
        if header.strip() and self.closing.strip() not in header:
            self.header, self.closing = header, self.between.removesuffix(header)

    def _learn_prompt(self, template: ChatTemplate, thinking: bool | None) -> None:
        asked = template.after_question(thinking=thinking, asks=True)
        if asked.rstrip().endswith(self.opening.strip()):
            self.opened = asked[asked.rindex(self.opening.strip()) :]
        self.is_closed = not self.opened and asked.rstrip().endswith((self.header or self.closing).strip())
        # Qwen3 gives an empty thought only to the last reply. It is spared the tokens unless it is asked to think.
        before, _ = template.around_reply(thinking, is_last=bool(thinking or self.opened))
        self.plain = before.removeprefix(asked) if before.startswith(asked) else ""
        if self.opened and self.closing.strip() not in self.plain:
            self.plain = self.between
        if self.plain.isspace():
            self.lead, self.plain = self.plain, ""

    def _learn_ends(self, template: ChatTemplate) -> None:
        last, earlier = template.around_reply()[1], template.around_reply(is_last=False)[1]
        # A token that comes between the parts of a turn cannot end it. GLM's turns end with the next one's first token.
        for text in (last, earlier):
            self.ends += [token for token in template.tokens_in(text) if token not in self.markup][:1]
        if self.ends and self.ends[0] in last and (footer := last.partition(self.ends[0])[0]).strip():
            self.footer = footer
        self.earlier_end = next(iter(template.tokens_in(earlier.removeprefix(self.footer))), "")
        self.ends = [token for token in self.ends if token in last or token == self.earlier_end]


def _around_reasoning(template: ChatTemplate) -> tuple[str, str] | None:
    """Return what the template writes from the question to a turn's reasoning, and from there to its answer."""
    with suppress(TemplateFault):
        text = template.after_question(REPLY, thinking=True, reasoning=REASONING)
        if found := re.match(rf"(.*){REASONING}(.*\S.*){REPLY.content}", text, re.DOTALL):
            return found[1], found[2]
    with suppress(TemplateFault):  # Gemma 4's first template shows reasoning only before a tool call.
        calling = Message(role="assistant", content="", tool_calls=(ToolCall(name="f", arguments={}),))
        before, _, after = template.after_question(calling, thinking=True, reasoning=REASONING).partition(REASONING)
        if marker := next(filter(template.is_marker, template.atoms(after)), None):
            return before, "".join(after.partition(marker)[:2])
    return None


def _around_dropped_reasoning(template: ChatTemplate, asked: str, start: str) -> tuple[str, str] | None:
    """Return the same for a template that never writes reasoning, but cuts it out of a reply's text."""

    def drops_reasoning(text: str) -> bool:
        shown = template.after_question(Message(role="assistant", content=text), QUESTION)
        return REASONING not in shown and REPLY.content in shown

    markers = list(dict.fromkeys(marker for _, marker in SPLIT_ON.findall(template.source())))
    with suppress(TemplateFault):
        for opening in ("", *markers):
            for closing in markers:
                if closing != opening and drops_reasoning(f"{opening}{REASONING}{closing}{REPLY.content}"):
                    if closing == CLOSE:
                        return start + COMMON_OPENING, COMMON_CLOSING
                    # The prompt with thinking off may show a whole opening, and with it on a lone one.
                    switched_off = template.after_question(thinking=False, asks=True).rpartition(closing)[0]
                    for before in (switched_off, asked, start + opening):
                        if before.removeprefix(start).strip():
                            return before, closing
    return None

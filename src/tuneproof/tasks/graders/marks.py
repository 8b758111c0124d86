r"""Finds where a reply marks an answer, as with \boxed{} or "the answer is", for the graders that read one."""

import re
from collections.abc import Callable
from itertools import pairwise
from typing import Literal, NamedTuple, TypeVar

Value = TypeVar("Value")
Kind = Literal["box", "tag", "hashes", "statement", "label"]

BOX = re.compile(r"\\(?:boxed|fbox)\s*\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*)\}")
ANSWER_TAG = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.IGNORECASE | re.DOTALL)
WITH_DECIMAL_COMMA = "réponse|resposta|risposta|antwort|antwoord|odpowiedź|cevap|jawaban(?:nya)?|đáp án|ответ"
"""The word "answer" in languages that write one and a half as 1,5."""
PHRASE = re.compile(
    r"(?P<hashes>####)"
    r"|(?<!other )(?<!wrong )(?<!incorrect )(?<!if the )"
    rf"(?:(?<![a-z])(?:answers?|(?:correct|right|best) (?:option|choice)s?|respuesta|jibu|{WITH_DECIMAL_COMMA})"
    r"(?: corre[ct]+[ae]| finale?| to (?:the|this|your) (?:question|problem))?"
    r"|答案|正确选项|正確選項|答え|正解|解答|정답|답|答|الجواب|الإجابة|उत्तर|উত্তর|คำตอบ)"
    r"[ \t*_\"]{0,9}"
    r"(?:(?P<verb>(?:is|are|(?:would|should|must|will) be|est|es|é|è|ist|lautet|là|adalah|ni|هو|هي)\b(?: la\b)?"
    r"|—|应该是|应为|[是为為は은]|है|হল|คือ)|[:>]|(?<!s )=)"
    r"|(?P<choose>故选|故選|应选)|(?:(?<=# )|(?<=\*\*)|(?<=final ))answer(?=[ *]*\n)",
    re.IGNORECASE,
)
"""A mark that the answer follows, in any of these languages."""
COUNTED_HEADINGS = re.compile(r"#### 1\.?\n\s*+[^#]++#### 2\b")
LEAD = re.compile(r"(?:[\s:*\"]|\$\$|\\[\[(])*")
SENTENCE = re.compile(r".*?(?=[.!?](?:[\s*]|$)|[。।]|$)")
EXPLANATION = re.compile(
    r"\W{0,30}(?:explanation|reason(?:ing)?|rationale|justification|solution|check|verification|note|why"
    r"|here(?:'s| is) (?:how|why))\W{0,3}[:\n]",
    re.IGNORECASE,
)
"""What follows such a label explains the answer before it."""
OR = r"(?:\b(?i:or|maybe|perhaps|alternatively|oder|ou|или)\b|或|还是|還是|または|또는)"
HEDGE = re.compile(rf"{OR}[^.\d]{{0,30}}$")
NO_WORDS = re.compile(r"(?:[\W_]|\b(?:and|the|text|q?quad|[a-z])\b)*", re.IGNORECASE)
"""What stands between two answers that are offered together."""


class Mark(NamedTuple):
    """One place that may hold an answer. "The answer is" is a statement, and "Answer:" is a label."""

    kind: Kind
    start: int
    text_start: int
    text: str
    """What the mark encloses, or the line that follows it, as far as the next mark."""

    @property
    def is_enclosed(self) -> bool:
        return self.kind in ("box", "tag")

    @property
    def sentence(self) -> str:
        return self.text if self.is_enclosed else SENTENCE.match(self.text)[0]  # type: ignore[index]

    @property
    def end(self) -> int:
        return self.text_start + len(self.sentence) + (len("</answer>") if self.kind == "tag" else 0)


def marks(text: str) -> list[Mark]:
    r"""Return the marks in their order. Of two that share a sentence, as in "Answer: \boxed{7}", the inner counts."""
    found = [Mark("box", match.start(), match.start(1), match[1]) for match in BOX.finditer(text)]
    tags = [tag for tag in ANSWER_TAG.finditer(text) if not BOX.search(tag[1])]
    found += [Mark("tag", tag.start(), tag.start(1), tag[1]) for tag in tags]
    enclosed = {position for mark in found for position in range(mark.start, mark.end + 1)}
    phrases = [match for match in PHRASE.finditer(text) if match.start() not in enclosed]
    if COUNTED_HEADINGS.search(text):
        phrases = [match for match in phrases if not match["hashes"]]
    for match, following in pairwise([*phrases, None]):
        assert match
        kind: Kind = "hashes" if match["hashes"] else "statement" if match["verb"] or match["choose"] else "label"
        limit = following.start() if following else len(text)
        start = LEAD.match(text, match.end(), limit).end()  # type: ignore[union-attr]
        mark = Mark(kind, match.start(), start, text[start:limit].partition("\n")[0])
        is_closing_tag = text.endswith("</", 0, match.start())
        if mark.text and not is_closing_tag and enclosed.isdisjoint(range(start, mark.end)):
            found.append(mark)
    return sorted(found, key=lambda mark: mark.start)


def last_marked(text: str, found: list[Mark], read: Callable[[Mark], set[Value]]) -> set[Value]:
    r"""Return what `read` finds at the last mark that holds anything, and at those that are offered beside it.

    So a reply may correct itself, but "\boxed{7} or \boxed{8}" gives both values.
    """
    values: set[Value] = set()
    later = None
    for mark in reversed(found):
        if later and not _are_side_by_side(text, mark, later):
            break
        if given := read(mark):
            values, later = values | given, mark
    return values


def _are_side_by_side(text: str, first: Mark, second: Mark) -> bool:
    between = text[first.end : second.start]
    if not between and not first.is_enclosed:  # They share a sentence, whose first word is the first answer.
        between = first.text.partition(" ")[2]
    return bool(HEDGE.search(between) or (first.kind == second.kind and NO_WORDS.fullmatch(between)))

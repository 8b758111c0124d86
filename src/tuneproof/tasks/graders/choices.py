"""The `choice` grader: finds the one option that a completion picks."""

import re
from collections.abc import Sequence
from string import ascii_uppercase

UNLISTED = 10
"""Without the options, a letter may be one of this many."""
WRAPPING = r"[\s*_$(\[]*(?:\\text\w*\{)?[\s(]*"
# Ways to mark the final answer, the most deliberate first. Each finds the text that starts with the letter.
MARKERS = [
    re.compile(r"\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}"),
    re.compile(r"####[ \t]*([^\n#]*)"),
    re.compile(
        r"(?:answer|(?:correct|right|best) (?:option|choice))\b[ \t*\"]*(?:is\b|:|=|>)[\s:*\"]*(?:option |choice )?"
        r"((?:(?!answer\b)[^\n])*)",
        re.IGNORECASE,
    ),
]
LETTER = re.compile(
    WRAPPING + r"(?:(?P<alone>[A-Za-z])(?=[\s.)\]}*_$\"]*$|[)\]])|(?P<capital>[A-Z])(?![\w'-]))[.)\]}*_$]*"
)
NEXT = re.compile(r"\s*(?:[,;/&]\s*)?(?:(?:or|and|maybe|perhaps)\s+)*")
WORD_AFTER = re.compile(r"(?<=[AI]) (?!(?:or|and|is|because|since|as)\b)[a-z]")
LISTED = re.compile(r"^[\s*(]*([A-Z])[.)]", re.MULTILINE)


def choice(completion: str, answer: str, options: Sequence[str] = ()) -> float:
    """The completion picks one option, by its letter or by its whole text, and it is the answer's."""
    given = final_letters(completion, options)
    return float(len(given) == 1 and given == final_letters(answer, options))


def final_letters(text: str, options: Sequence[str] = ()) -> set[str]:
    """Every option that `text` offers as its final answer."""
    for marker in MARKERS:
        if marked := {letter for span in marker.findall(text) for letter in _picked(span, options)}:
            return marked
    # Repeating the list of options picks them all.
    lines = text.strip().splitlines() or [""]
    return _picked(lines[0], options) | _picked(lines[-1], options) | set(LISTED.findall(text)) & _valid(options)


def _valid(options: Sequence[str]) -> set[str]:
    return set(ascii_uppercase[: len(options) or UNLISTED])


def _picked(span: str, options: Sequence[str]) -> set[str]:
    """The letters at the start of `span`, or else the option whose text it is."""
    letters, at = set(), 0
    while (match := LETTER.match(span, at)) and not WORD_AFTER.match(span, match.end()):  # As in "A cat" or "I think".
        letters.add((match["alone"] or match["capital"]).upper())
        at = NEXT.match(span, match.end()).end()  # type: ignore[union-attr]
    named = {letter for letter, option in zip(ascii_uppercase, options, strict=False) if _plain(option) == _plain(span)}
    is_bare_letter = len(span.strip()) == 1 and letters & _valid(options)
    return named if named and _plain(span) and not is_bare_letter else letters & _valid(options)


def _plain(text: str) -> list[str]:
    return text.strip(' \t.*"').casefold().split()

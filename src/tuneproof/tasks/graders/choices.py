"""Implements the `choice` grader, which finds the one option that a completion picks."""

import re
from collections.abc import Sequence
from string import ascii_uppercase

UNLISTED = 10
"""Without the options, a letter may be one of this many."""
# Ways to mark the final answer, the most deliberate first. Each finds the text that starts with the letter.
MARKERS = [
    re.compile(r"\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}"),
    re.compile(r"####[ \t]*([^\n#]*)"),
    re.compile(
        r"(?:answer|(?:correct|right|best) (?:option|choice))\b[ \t*\"]*(?:is\b|:|=|>)[\s:*\"]*"
        r"((?:(?!answer\b)[^\n])*)",
        re.IGNORECASE,
    ),
]
OPENING = r"[\s*_$(\[]{0,9}(?:\\text\w*\{)?(?:(?i:option|choice) )?\(?"
# A small letter counts only where it cannot be a word.
LETTER = re.compile(OPENING + r"(?P<letter>[a-z](?=[.)\]]|[\s}*_$\"]*$)|[A-Z](?![\w'-]))[.):\]}*_$]*")
BETWEEN = re.compile(r"\s*[,;/&]?\s*(?:and\s+)?")
A_WORD = re.compile(r"(?<=[AI]) (?!(?:or|and|is|because|since|as|given)\b)[a-z]")
HEDGE = re.compile(r"\b(?i:or|maybe|perhaps)\s+\(?([A-Z])(?![\w'-])(?!(?<=[AI]) [a-z])")
LISTED = re.compile(r"^[ \t*(]*([A-Z])[.)]", re.MULTILINE)
LAST = re.compile(r"(?<!not)(?<!n't) [*(]*([A-Z])[*).!]*$")


def choice(completion: str, answer: str, options: Sequence[str] = ()) -> float:
    """Score 1 if the completion picks one option, by its letter or by its whole text, and it is the answer's."""
    given = final_letters(completion, options)
    return float(len(given) == 1 and given == final_letters(answer, options))


def final_letters(text: str, options: Sequence[str] = ()) -> set[str]:
    """Return the letter of every option that `text` offers as its final answer."""
    valid = dict(zip(ascii_uppercase, options or [""] * UNLISTED, strict=False))
    for marker in MARKERS:
        if marked := {letter for span in marker.findall(text) for letter in _picked(span, valid)}:
            return marked
    lines = text.strip().splitlines() or [""]
    closing = set(LAST.findall(lines[-1]))
    if closing:
        closing.update(HEDGE.findall(lines[-1]), re.findall(r"\b([A-Z]),? (?:or|and)\b", lines[-1]))
    picked = _picked(lines[0], valid) or _picked(lines[-1], valid) or closing
    # Repeating the list of options picks them all.
    return (picked | set(LISTED.findall(text))) & valid.keys()


def _picked(span: str, options: dict[str, str]) -> set[str]:
    """Return the letters at the start of `span` and any that it hedges with, or else the option whose text it is."""
    letters = set()
    offset = 0
    while (match := LETTER.match(span, offset)) and not A_WORD.match(span, match.end()):  # As in "A cat" or "I think".
        letter = match["letter"].upper()
        letters.add(letter)
        if options.get(letter) and _plain(span[match.end() :]) == _plain(options[letter]):
            return letters  # The option's own text may be "A and B".
        offset = BETWEEN.match(span, match.end()).end()  # type: ignore[union-attr]
    named = {letter for letter, option in options.items() if _plain(span) and _plain(option) == _plain(span)}
    if named and not (len(span.strip()) == 1 and letters & options.keys()):
        return named
    return (letters | set(HEDGE.findall(span))) & options.keys() if letters else set()


def _plain(text: str) -> list[str]:
    return text.strip(' \t.*"').casefold().split()

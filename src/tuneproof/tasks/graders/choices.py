"""Implements the `choice` grader, which finds the options that a completion picks."""

import re
from collections.abc import Sequence
from functools import partial
from string import ascii_uppercase

from tuneproof.tasks.contract import Episode
from tuneproof.tasks.graders.grader import Grader
from tuneproof.tasks.graders.marks import EXPLANATION, Mark, last_marked, marks
from tuneproof.tasks.graders.notation import narrow

UNLISTED = 10
"""Without the options, a letter may be one of this many, since later ones are mostly initials and variables."""
LATE_LETTER = re.compile(
    r"(?:^[ *]*\(|\{|\b(?:is|be) \(|\b(?i:or|answer is|answer:) [ *]*\(?|\b[A-Z], )[ *]*[K-Z][ *]*(?:[)}]|\.?$)"
    r"|\A[\s*]*[K-Z](?:\)|[\s.*]*\Z)",
    re.MULTILINE,
)
"""A later letter in one of these places shows that there are more options than that."""
# Other languages' words are put into English, so that one set of rules serves all.
TRANSLATIONS = {
    re.compile(r"(?<=[A-Z)]) ?(?:或者?|还是|還是|または|か|또는| (?:ou|o|oder|или) ) ?(?=\(?[A-Z](?![a-z]))"): " or ",
    re.compile(r"(?<=[A-Z)]) ?(?:[、和与與と]| (?:et|y|e|und|en|и) ) ?(?=\(?[A-Z](?![a-z]))"): " and ",
    re.compile("(?<!正确)选项|(?<!正確)選項|[【】「」]"): " ",
    re.compile("。"): ".",
    # At the start of a line, a letter may be a part of a word, as in B细胞, or an option that is being ruled out.
    re.compile(r"(?<=.[A-Z])(?=[\u3040-\ud7af])|(?<=[A-Z])(?=です|입니다|是?正确)"): " ",
}
OPENING = r"[\s*_$(\[]{0,9}(?:\\text\w*\{)?(?:(?:therefore|thus|[a-z]+ly) )?(?:(?i:options?|choices?|both) )?[(\"']?"
# A small letter counts only where it cannot be a word.
LETTER = re.compile(OPENING + r"(?P<letter>[a-z](?=[.)\]]|[\s}*_$\"]*$)|[A-Z](?![\w-]|'\w|\.[A-Z]\.))[.):\]}*_$\"']*")
BETWEEN = re.compile(r"\s*[,;/&]?\s*(?:and\s+)?")
A_WORD = re.compile(r"(?<=[AI]) (?!(?:or|and|is|because|since|as|given)\b)[a-z]")
HEDGE = re.compile(r"\b(?i:or|maybe|perhaps)\s+\(?([A-Z])(?![\w'-])(?!(?<=[AI]) [a-z])")
ALSO = re.compile(r"(?:[,;&]|\band) +[*(]*([A-Z])(?=[):]|\.(?! [a-z])| \(|$)")
"""A further option after the first one's text, as in "B) Paris, C) Oslo"."""
A_SUBJECT = re.compile(r"(?<=[A-Z]) (?!(?:or|and|because|since|as|given)\b)[^\W\dA-Z_]|(?<=\)) is\b")
"""What follows a letter that a sentence is about, as in "A is too small"."""
APPROVED = re.compile(r" (?:is|are) (?:the |both |all )?(?:correct|right|best|true|answer)| 是?正确")
DENIED = re.compile(r" \w+(?:n't| not| wrong| incorrect| false)\b| cannot\b")
ALONE = re.compile(r"\b[A-Z]\b(?!'|(?<=I) [a-z]|(?<=A) (?!is\b)[a-z])")
"""A letter that is no word, as "I" and "A" often are."""
LISTED = re.compile(r"^[- \t*(#]*(?:(?:Option|Choice) )?([A-Z])(?:[.):]|[ *]*$(?<=\w [A-Z]))", re.MULTILINE)
"""A line that opens with an option's letter."""
WALK = re.compile(r"[-\s*(]*(?:Option )?A[.):].*?\s[*(]*(?:Option )?B[.):]", re.DOTALL)
"""The start of a walk through the options."""
WIDEST_LABEL = len("- **Option B:")
LAST = re.compile(r" [*(]*([A-Z])[*).!]*$")
RULED_OUT = re.compile(r"(?:not\b|n't|\brul\w+ out|\beliminat|\bexclud)(?:(?!\b(?:but|so)\b)[^,.;:]){0,40}[.!]?$", re.I)
"""A last clause that rejects its letter, as in "so it cannot be A"."""
TOGETHER = re.compile(r"\b[A-Z]{2,}\b")
"""Several letters without a separator, as in BD."""
UNDECIDED = "?"
"""Among a reply's letters, this says that they are offered as alternatives, as in "B or C"."""


def choice(completion: str, answer: str, options: Sequence[str] = ()) -> float:
    """Score 1 if the completion picks the answer's options and no other, by their letters or by one's whole text."""
    gold = gold_letters(answer, options)
    return float(bool(gold) and picked_letters(completion, options, answer, len(gold) > 1) == gold)


def gold_letters(answer: str, options: Sequence[str] = ()) -> set[str]:
    """Return the letters of the right options. Several are written as "B, D", as "BD" or as a list."""
    return picked_letters(answer, options, answer, takes_several=True)


def picked_letters(text: str, options: Sequence[str], answer: str, takes_several: bool) -> set[str]:
    """Return the letters of the options that `text` picks, or none if it is ambiguous.

    Without `options`, the gold `answer` hints at how many there are.
    """
    text = _in_english(text)
    count = len(ascii_uppercase) if LATE_LETTER.search(text) or LATE_LETTER.search(answer.upper()) else UNLISTED
    valid = dict(zip(ascii_uppercase, map(_in_english, options or [""] * count), strict=False))
    if takes_several:
        text = TOGETHER.sub(partial(_spelt_out, valid), text)
    found = marks(text)
    if len({mark.text for mark in found if mark.kind == "hashes"}) > 1:  # They are headings.
        found = [mark for mark in found if mark.kind != "hashes"]
    picked = last_marked(text, found, partial(_marked, text, valid, takes_several)) or _unmarked(text, valid)
    is_ambiguous = UNDECIDED in picked or (len(picked) > 1 and not takes_several)
    return set() if is_ambiguous else picked


def _in_english(text: str) -> str:
    text = narrow(text)
    for words, english in TRANSLATIONS.items():
        text = words.sub(english, text)
    return text


def _spelt_out(options: dict[str, str], word: re.Match[str]) -> str:
    """Return BD as "B, D", unless it is an option's text."""
    letters = set(word[0])
    are_letters = len(letters) == len(word[0]) and letters <= options.keys() and word[0] not in options.values()
    return ", ".join(word[0]) if are_letters else word[0]


def _marked(text: str, options: dict[str, str], takes_several: bool, mark: Mark) -> set[str]:
    """Return the letters at a mark, or none if it only leads into a walk through the options."""
    if mark.is_enclosed:
        return _picked(mark.text.strip(), options)
    is_on_its_own_line = "\n" in text[mark.start : mark.text_start]
    if _opens_a_walk(text, mark, is_on_its_own_line):
        return set()
    reply = "" if mark.kind == "statement" else text
    letters = _picked(mark.text.removeprefix("- "), options, reply) or _named(mark.sentence, options)
    if letters and (is_on_its_own_line or takes_several):
        for line in text[mark.text_start :].splitlines()[1:]:
            if not (listed := LISTED.match(line)):
                break
            letters.add(listed[1])
    return letters


def _opens_a_walk(text: str, mark: Mark, is_on_its_own_line: bool) -> bool:
    """Tell whether option A is followed by option B. Only under a label such as "Answer:" may remarks lie between."""
    rest = text[mark.text_start + len(mark.text) :].partition("\n")[2]
    if is_on_its_own_line and mark.kind != "statement" and not EXPLANATION.match(rest):
        return bool(WALK.match(text, mark.text_start))
    next_line = (rest.lstrip() if is_on_its_own_line else rest).partition("\n")[0]
    return bool(WALK.match(f"{mark.text}\n{next_line[:WIDEST_LABEL]}"))


def _unmarked(text: str, options: dict[str, str]) -> set[str]:
    lines = text.strip().splitlines() or [""]
    closing = set() if RULED_OUT.search(lines[-1]) else set(LAST.findall(lines[-1]))
    if closing:
        closing.update(_hedges(lines[-1], options), re.findall(r"\b([A-Z])(?:,? and\b|,(?= [A-Z]\b))", lines[-1]))
        closing.update([UNDECIDED] if re.search(r"\b[A-Z],? or\b", lines[-1]) else [])
    last = _picked(lines[-1], options, text) or closing & {*options, UNDECIDED}
    listed = set(LISTED.findall(text)) & options.keys()
    if any(WALK.match(text, mark.text_start) for mark in marks(text)):
        listed |= {"A", "B"}
    if len(listed) > 1 and last and not LISTED.match(lines[-1]):  # It concludes a walk through the options.
        return last
    # Repeating the list of options picks them all.
    return (_picked(lines[0], options, text) or last) | listed


def _picked(span: str, options: dict[str, str], reply: str = "") -> set[str]:
    """Return the letters at the start of `span` and any that it adds or hedges with, or the option whose text it is.

    A letter that a sentence is about, as in "A is too small", is not picked if the `reply` speaks of others too.
    """
    letters: set[str] = set()
    offset = end = 0
    while (match := LETTER.match(span, offset)) and not A_WORD.match(span, match.end()):  # As in "A cat" or "I think".
        if letters and re.search("[.;]", span[end - 1 : offset]) and A_SUBJECT.match(span, match.end()):
            break  # As in "B. A is wrong."
        letter, end = match["letter"].upper(), match.end()
        letters.add(letter)
        if options.get(letter) and _plain(span[end:]) == _plain(options[letter]):
            return letters  # The option's own text may be "A and B".
        offset = BETWEEN.match(span, end).end()  # type: ignore[union-attr]
    named = _named(span, options)
    if named and not (len(span.strip()) == 1 and letters & options.keys()):
        return named
    if letters and reply and A_SUBJECT.match(span, end) and not APPROVED.match(span, end):
        others = set(ALONE.findall(reply)) & options.keys() - letters
        letters = set() if others or DENIED.match(span, end) else letters
    letters &= options.keys()
    added = set(ALSO.findall(span)) & options.keys()
    return letters | added | _hedges(span, options) if letters else set()


def _named(span: str, options: dict[str, str]) -> set[str]:
    plain = _plain(span)
    return {letter for letter, option in options.items() if plain and _plain(option) == plain}


def _hedges(span: str, options: dict[str, str]) -> set[str]:
    return {UNDECIDED} if options.keys() & HEDGE.findall(span) else set()


def _plain(text: str) -> list[str]:
    return text.strip(' \t.*"').casefold().split()


def _letters(episode: Episode) -> str | None:
    answer, options = episode.example.answer, episode.example.choices
    takes_several = len(gold_letters(answer, options)) > 1
    return ", ".join(sorted(picked_letters(episode.final, options, answer, takes_several))) or None


GRADERS = {
    "choice": Grader(
        score=lambda episode: choice(episode.final, episode.example.answer, episode.example.choices), read=_letters
    )
}

"""Implements the `labels` grader, which compares the set of labels or of option letters in a reply with the gold's."""

import json
import re
from collections.abc import Collection
from string import ascii_uppercase
from typing import Any

from tuneproof.data.example import Example
from tuneproof.tasks.contract import Episode
from tuneproof.tasks.graders.choices import UNLISTED, gold_letters, picked_letters
from tuneproof.tasks.graders.documents import documents
from tuneproof.tasks.graders.grader import Grader
from tuneproof.tasks.graders.marks import EXPLANATION, marks
from tuneproof.tasks.graders.notation import caseless, narrow
from tuneproof.tasks.graders.overlap import f_measure

SEPARATOR = re.compile(r"[,;|\n、\N{ARABIC COMMA}]")
AND = re.compile(r"(?:^|\s)and\s")
NAME = r"\b(?:labels?|tags?|topics?|categor(?:y|ies))\b"
LEAD_IN = re.compile(rf".*(?::[*\s]*\s|{NAME} (?:is|are) )", re.DOTALL)
NAMED_LEAD_IN = re.compile(rf".*{NAME}(?:\W{{0,3}}:| is | are )", re.DOTALL)
REMARKS = re.compile(rf"(?<=\S)[ *]*\n{EXPLANATION.pattern}(?!.*{NAME}\W{{0,3}}:).*", re.IGNORECASE | re.DOTALL)
"""An explanation that follows the labels."""
AROUND = re.compile(r"^(?:[\s\[{'\"`*•“«]|- |\d+[.)] )+|(?<![\s\]}'\"`*.。”»])[\s\]}'\"`*.。”»]+$")
"""The bullets, quotes and brackets around a label."""
NO_LABELS = re.compile(r"\W*none\W*", re.IGNORECASE)
LETTERS = re.compile(r"[\[('\"]*[A-Z](?:[\s,;()'\"]+[A-Z]|(?<!['\"][A-Z])[A-Z])*[\])'\"]*")
"""A gold such as "B", "BD" or ["B", "D"]."""


def same_labels(completion: str, example: Example) -> float:
    """Return the F1 of the two sets. If the gold is the empty set, the reply must say so."""
    given, gold = given_labels(completion, example), gold_labels(example)
    if given is None or gold is None:
        return 0.0
    return f_measure(given, gold) if gold else float(not given)


def gold_labels(example: Example) -> set[str] | None:
    if names_options(example):
        return gold_letters(example.answer, example.choices) or None
    if example.answer.startswith(("[", "{")) and len(values := documents(example.answer)) == 1:
        return _of_json(values[0])
    return {label for part in SEPARATOR.split(example.answer) if (label := _plain(part))} or None


def given_labels(completion: str, example: Example) -> set[str] | None:
    """Return the labels in the reply's last marked answer or else in all of it, or None if it gives no one set."""
    if names_options(example):
        return picked_letters(completion, example.choices, example.answer, takes_several=True) or None
    text, gold = narrow(completion), gold_labels(example) or set()
    if _plain(text) in gold:
        return {_plain(text)}
    if found := marks(text):
        last = found[-1]
        text = last.text if last.is_enclosed else text[last.text_start :].partition("\n\n")[0]
    text = REMARKS.sub("", text)
    if NO_LABELS.fullmatch(text) and "none" not in gold:
        return set()
    if not (values := [value for value in documents(text) if isinstance(value, list | dict)]):
        return _of_text(caseless(text), gold) or None
    first, *others = map(_of_json, values)
    return first if all(other == first for other in others) else None


def names_options(example: Example) -> bool:
    """Tell whether the gold names options. DE may be a country, so a prompt without `choices` must show them."""
    if example.choices:
        return True
    letters = set(re.findall("[A-Z]", example.answer))
    if not LETTERS.fullmatch(example.answer) or not letters <= set(ascii_uppercase[:UNLISTED]):
        return False
    prompt = narrow(example.messages[-1].content)
    return not prompt or all(re.search(rf"(?<![A-Za-z]){letter}[.):、]", prompt) for letter in {"A", *letters})


def _of_json(value: Any) -> set[str] | None:
    if isinstance(value, dict) and len(value) == 1:  # As in {"labels": [...]}.
        [value] = value.values()
    if not isinstance(value, list):
        return None
    texts = (json.dumps(item, sort_keys=True, default=str) if isinstance(item, dict) else str(item) for item in value)
    return set(filter(None, map(_plain, texts)))


def _of_text(text: str, gold: Collection[str]) -> set[str]:
    """Return the labels that the text lists. One of the `gold` stays whole, even if it has a comma or an "and"."""
    labels = set()
    for label in sorted(gold, key=len, reverse=True):
        if SEPARATOR.search(label) or AND.search(label) or LEAD_IN.match(label):
            text, count = re.subn(rf"(?<!\w){re.escape(label)}(?!\w)", ",", text)
            labels.update([label] if count else [])
    # Where labels are written as "area: docs", what stands before a colon may be a wrong one.
    lead_in = (NAMED_LEAD_IN if any(map(LEAD_IN.match, gold)) else LEAD_IN).match(text)
    parts = SEPARATOR.split(AND.sub(",", text[lead_in.end() if lead_in else 0 :]))
    return labels | set(filter(None, map(_plain, parts)))


def _plain(label: str) -> str:
    return " ".join(AROUND.sub("", caseless(label)).split())


def _labels(episode: Episode) -> str | None:
    labels = given_labels(episode.final, episode.example)
    return None if labels is None else ", ".join(sorted(labels))


GRADERS = {"labels": Grader(score=lambda episode: same_labels(episode.final, episode.example), read=_labels)}

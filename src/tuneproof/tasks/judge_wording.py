"""Reads the verdict in what a served judge writes, for workers/sampling/verdicts.py. What is not plain has none."""

import re

_THOUGHT = r"(?:\w+:)?(?:think|thought|reason|analysis)\w*"
THOUGHT_START = re.compile(rf"[<\[◁]\|?(?:begin_of_|start_)?{_THOUGHT}\|?[>\]▷]|<\|channel\|?>", re.IGNORECASE)
THOUGHT_END = re.compile(
    rf"[<\[◁]\|?(?:/|end_of_|end_){_THOUGHT}\|?[>\]▷]|<channel\|>|final<\|message\|>", re.IGNORECASE
)
"""Patterns for <think>, [THINK], <|begin_of_thought|> and their like, and the channels of Gemma and gpt-oss."""
TAG = re.compile(r"<(?!(?:yes|no)>)[^<>\s]+>", re.IGNORECASE)
QUOTATION = re.compile(r"""(?<=\w )(?<!verdict is )(?:"[^"\n]*"|“[^”\n]*”|'[^'\n]*'|`[^`\n]*`)""")
"""Within a sentence, a judge may quote a reply that is itself a yes or a no, or that forges a verdict."""
EMPHASIS = re.compile(r"""[*_`"“”]|\\(?:boxed|text)""")

WORD = r"\b(yes\b(?!-\w| *\?)|no\b(?!-\w| *(?!(?:it|the|this|because|since)\b)[\w?]))"
"""A "no" that may belong to the word after it, as in "no mistakes", says nothing about the rubric."""
LEAD_IN = r"(?:(?:so|therefore)\W+)?(?:(?:the|my)\s+)?(?:final\s+)?"
LABEL = rf"(?:{LEAD_IN}(?:answer|verdict)(?:\s+is)?|does (?:it|the reply) meet the rubric)\W+"
OPENING = re.compile(rf"\W*(?:{LABEL})?{WORD}", re.IGNORECASE)
CLOSING = re.compile(rf"(?:(?<=[^?:\s])\s*\n|[.!]\s)[^\w?]*(?:{LABEL})?{WORD}\W*\Z", re.IGNORECASE)
"""A last word that answers another question, as in "Any mistakes? No", is no verdict."""
MARKED = re.compile(rf"[.,;!\n]\W*{LEAD_IN}verdict(?:\s+is)?\W+{WORD}", re.IGNORECASE)


def after_thought(text: str) -> str:
    """Return what follows the judge's reasoning. A thought that is never closed leaves nothing."""
    answer = THOUGHT_END.split(text)[-1]
    return "" if THOUGHT_START.search(answer) else answer


def opening_verdict(text: str) -> str | None:
    """Return "Yes" or "No" if the text begins with it, whatever its case and markup."""
    match = OPENING.match(_plain(text))
    return match[1].capitalize() if match else None


def read_verdict(text: str) -> str | None:
    """Return "Yes" or "No" if the judge begins or ends with it or calls it the verdict, and never says the other.

    >>> read_verdict("No mistakes. Verdict: Yes"), read_verdict("No mistakes."), read_verdict("No. Or rather, yes.")
    ('Yes', None, None)
    """
    answer = _plain(QUOTATION.sub("quotation", after_thought(text)))
    is_stated = OPENING.match(answer) or CLOSING.search(answer) or MARKED.search(answer)
    words = {word.capitalize() for word in re.findall(WORD, answer, re.IGNORECASE)}
    return words.pop() if is_stated and len(words) == 1 else None


def _plain(text: str) -> str:
    return EMPHASIS.sub("", TAG.sub("\n", text))

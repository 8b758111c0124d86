"""Implements `f1`, `rouge_l` and `chrf`, which give a completion credit for the text that it shares with the answer."""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Hashable, Iterable
from functools import cache
from types import SimpleNamespace
from typing import Any

from tuneproof.tasks.graders.grader import Grader, on_text
from tuneproof.tasks.graders.notation import caseless, with_spaces

ARTICLES = ("a", "an", "the")
LOOK_ALIKES = str.maketrans("\u2018\u2019\u02bc\u2010\u2011\u2013\u2212\u066b\u066c", "'''----.,")
"""Other apostrophes, hyphens, minus signs and separators of digits, with the ASCII ones that they stand for."""
SIGN = r"(?<![^\s(\[=$€£])-(?=[$€£]?\.?\d)"
THOUSANDS = re.compile(r"(?<=\d),(?=\d{3}(?!\d))")
F1_MARK = re.compile(rf"({SIGN}|(?<=\d)[-+.,:/^*](?=\d)|(?<!\S)[.<>](?=\d)|(?<=\b[a-z])(?:\+\+|[+#])(?!\w))|[^\w\s]|_")
ROUGE_MARK = re.compile(rf"({SIGN})|[^\w\s]|_")
"""Two patterns for each character that is no letter or digit. Their group holds those that change a word's meaning."""


def f_measure(given: Iterable[Hashable], gold: Iterable[Hashable]) -> float:
    """Return the harmonic mean of the precision and the recall of `given`, in which a repeated element counts anew."""
    given_counts, gold_counts = Counter(given), Counter(gold)
    shared = (given_counts & gold_counts).total()
    return 2 * shared / (given_counts.total() + gold_counts.total()) if shared else 0.0


def f1(completion: str, answer: str) -> float:
    """Return the F1 over words, without case, punctuation and English articles, as SQuAD does for English."""
    return f_measure(_f1_words(completion), _f1_words(answer))


def rouge_l(completion: str, answer: str) -> float:
    """Return the F-measure of the longest common subsequence of words, without stemming."""
    return float(rouge_scorer().score(answer, completion)["rougeL"].fmeasure)


def _f1_words(text: str) -> list[str]:
    words = _words(THOUSANDS.sub("", text), F1_MARK, ascii_mark="")
    return [word for word in words[:-1] if word not in ARTICLES] + words[-1:]  # "Vitamin A" ends in no article.


def _words(text: str, marks: re.Pattern[str], ascii_mark: str) -> list[str]:
    """Return the words of any script. A symbol such as an emoji is one, and so is each character of UNSPACED."""

    def replacement(match: re.Match[str]) -> str:
        if match[1]:
            return match[1]
        kind = unicodedata.category(match[0])
        if match[0] in string.punctuation:
            return ascii_mark
        if kind[0] == "M" or kind == "Cf":  # An accent or a vowel sign belongs to its letter, and Cf is invisible.
            return "" if kind == "Cf" else match[0]
        return f" {match[0]} " if kind in ("So", "Sm") else " "

    text = caseless(text).translate(LOOK_ALIKES)
    return with_spaces(marks.sub(replacement, text)).split() or text.split()


@cache
def rouge_scorer() -> Any:
    """Return the scorer with a tokenizer of ours, because that of rouge-score 0.1.2 keeps only a to z and digits."""
    from rouge_score.rouge_scorer import RougeScorer  # It imports nltk, which takes seconds.

    return RougeScorer(["rougeL"], tokenizer=SimpleNamespace(tokenize=lambda text: _words(text, ROUGE_MARK, " ")))


def chrf(completion: str, answer: str) -> float:
    """Return sacrebleu's chrF with its defaults, which are character 6-grams and beta 2, on a scale from 0 to 1."""
    return float(chrf_metric().sentence_score(completion, [answer]).score / 100)


@cache
def chrf_metric() -> Any:
    from sacrebleu.metrics import CHRF

    return CHRF()


GRADERS = {
    "f1": Grader(score=on_text(f1), is_partial=True),
    "rouge_l": Grader(score=on_text(rouge_l), is_partial=True, packages=("rouge-score",), load=rouge_scorer),
    "chrf": Grader(score=on_text(chrf), is_partial=True, packages=("sacrebleu",), load=chrf_metric),
}

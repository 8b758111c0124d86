"""Picks the grader that suits a data set's answers, and says why, for `tuneproof init`."""

import re
from collections.abc import Sequence
from statistics import median
from string import ascii_uppercase

from tuneproof.data.cells import cell
from tuneproof.data.example import Example
from tuneproof.data.shapes.rows.answers import REFERENCES_COLUMN, references
from tuneproof.tasks.answer_structures import are_label_sets, are_listed, are_ordered, is_code, is_mostly_symbols
from tuneproof.tasks.graders.built_in import LABELS
from tuneproof.tasks.graders.choices import UNLISTED, gold_letters
from tuneproof.tasks.graders.documents import documents, fields
from tuneproof.tasks.graders.formulas import DELIMITER
from tuneproof.tasks.graders.grader import composed
from tuneproof.tasks.graders.labels import names_options
from tuneproof.tasks.graders.notation import UNSPACED
from tuneproof.tasks.graders.numbers import NUMBER

PROMPTS_PER_CLASS = 3
SHORT_WORDS = 5
"""Text is short if at least half of the answers have no more words than this."""
CODE, ORDERED = "code", "ordered lists"
"""What stands in for a grader's name where the user has to write a function."""
NEEDS_A_FUNCTION = {
    CODE: "The answers are code, which is right if it does the same, whatever text it shares. That takes a function.",
    ORDERED: "The answers are lists, whose order no count of shared words would check. That takes a function.",
}
SEVERAL_OPTIONS = "The answers are sets of letters, so a reply earns the F1 of the options that it picks."
OPTION = re.compile(r"[A-Z]|\([A-Z]\)")


def has_classes(examples: Sequence[Example]) -> bool:
    """Tell whether a few answers serve many prompts. Rows that repeat a prompt do not make its answer a class."""
    answers, prompts = {composed(example.answer) for example in examples}, {example.id for example in examples}
    has_one_answer = not any(example.alternatives for example in examples)
    return has_one_answer and 1 < len(answers) <= len(prompts) / PROMPTS_PER_CLASS


def suggest_grader(examples: Sequence[Example], column: str | None) -> tuple[str, str]:
    """Return a built-in grader's name or a key of NEEDS_A_FUNCTION, and the reason. Lists are still JSON text."""
    answers = sorted({composed(example.answer) for example in examples})
    if all(example.choices for example in examples) or _are_options(examples, answers):
        has_several = any(len(gold_letters(example.answer, example.choices)) > 1 for example in examples)
        why = "The answers are letters, so a reply must pick that one option."
        return (LABELS, SEVERAL_OPTIONS) if has_several else ("choice", why)
    if all(NUMBER.fullmatch(answer) and not (answer[:1] == "0" and answer[1:2].isdigit()) for answer in answers):
        return "number", "The answers are numbers, so a reply's final number is compared by value."
    may_be_ordered = not has_classes(examples) or answers[0].startswith("[")
    if may_be_ordered and not REFERENCES_COLUMN.search(column or "") and are_ordered(examples, column):
        return _a_function(CODE if is_code(answers) else ORDERED)
    if are_label_sets(examples, column):
        return LABELS, "The answers are sets of labels, so a reply earns the F1 of its labels, in any order."
    if lists := _listed_references(examples, column):
        texts = [reference for answer in answers for reference in lists.get(answer, [answer])]
        if is_code(texts):
            return _a_function(CODE)
        grader, why = _for_text(texts)
        return grader, f"{why} Any text of a list counts; if a reply must give them all, use `labels`."
    if all(answer[0] + answer[-1] in ("{}", "[]") and len(documents(answer)) == 1 for answer in answers):
        return _for_json(examples, answers)
    if not has_classes(examples) and is_code(answers):
        return _a_function(CODE)
    if sum(map(_is_formula, answers)) > len(answers) / 20:
        return "math", "The answers hold LaTeX, so any equivalent formula is right."
    if has_classes(examples):
        return "exact", f"The answers are {len(answers)} classes, so a reply must be its class's very name."
    if is_mostly_symbols(answers) or are_listed(answers):
        return _a_function(ORDERED if are_listed(answers) else CODE)
    grader, why = _for_text(answers)
    references, prompts = {(example.id, example.answer) for example in examples}, {example.id for example in examples}
    has_several = len(references) > len(prompts) and grader != "exact"
    if has_several or any(example.alternatives for example in examples):
        why += " Where a prompt has several references, the best match counts."
    return grader, why


def _a_function(kind: str) -> tuple[str, str]:
    return kind, NEEDS_A_FUNCTION[kind]


def _listed_references(examples: Sequence[Example], column: str | None) -> dict[str, tuple[str, ...]]:
    """Return the references of each answer that lists some, or nothing if the lists are themselves the answers."""
    cells = {composed(example.answer): cell(example.row, column) for example in examples} if column else {}
    lists = {
        answer: references(value) or ()
        for answer, value in cells.items()
        if isinstance(value, list) or references(value) is not None
    }
    return lists if all(lists.values()) else {}


def _are_options(examples: Sequence[Example], answers: list[str]) -> bool:
    """Options are lettered from A on, so a few late letters, such as Y and N, are classes."""
    if not all(map(OPTION.fullmatch, answers)):
        orders = (re.findall("[A-Z]", answer) for answer in answers)
        return all(map(names_options, examples)) and all(order == sorted(order) for order in orders)
    letters = {answer.strip("()") for answer in answers}
    return letters <= set(ascii_uppercase[: max(UNLISTED, 2 * len(letters))])


def _for_json(examples: Sequence[Example], answers: list[str]) -> tuple[str, str]:
    if any(example.supervised_turns[-1].tool_calls for example in examples):
        return "json", "The answers are tool calls, so a reply must make the same call, with the same arguments."
    if has_classes(examples) and all(len(list(fields(documents(answer)[0]))) == 1 for answer in answers):
        return "json", "The answers are classes in JSON, so a reply must have the same value."
    return "json_fields", "The answers are JSON, so a reply earns credit for each field that it gets right."


def _is_formula(answer: str) -> bool:
    """Prose with two prices in it has a pair of dollar signs too, but no formula between them."""
    delimited = DELIMITER.search(answer)
    has_prices = delimited and delimited[0][0] == "$" and answer[delimited.end() :][:1].isdigit()
    return bool(delimited and not has_prices) or "\\frac" in answer or "\\sqrt" in answer


def _for_text(answers: list[str]) -> tuple[str, str]:
    if sum(bool(UNSPACED.search(answer)) for answer in answers) > len(answers) / 2:
        return "chrf", "The answers are text without spaces, so a reply earns credit for runs of shared characters."
    words = [len(answer.split()) for answer in answers]
    # `f1` drops case and punctuation, which tell one code, date or file name from another.
    if max(words) == 1 and sum(not answer.isalpha() for answer in answers) > len(answers) / 2:
        return "exact", "The answers are codes, not words, so a reply must be the very same."
    if median(words) <= SHORT_WORDS:
        return "f1", "The answers are short text, so a reply earns credit for the words that it shares."
    return "chrf", "The answers are long text, so a reply earns credit for runs of shared characters."

"""Answers multiple-choice items without sampling, for the `likelihood` grader, as lm-evaluation-harness's acc_norm."""

from collections.abc import Sequence
from typing import Any

from tuneproof.data.cells import LETTERS
from tuneproof.data.example import Example
from tuneproof.workers.models.rows import RowScorer, TokenRow


def option_rows(tokenizer: Any, prompt: str, options: Sequence[str]) -> list[TokenRow]:
    """Return a row for each option: the bare prompt, a space and the option, with loss on the last two."""
    context = tokenizer(prompt)["input_ids"]
    rows = []
    for option in options:
        # An option is cut into tokens together with its prompt, unless the prompt's last token would swallow it.
        ids = tokenizer(f"{prompt} {option}")["input_ids"][len(context) :]
        ids = ids or tokenizer(f" {option}", add_special_tokens=False)["input_ids"]
        rows.append(TokenRow.ending(context + ids, len(ids)))
    return rows


def likeliest_letters(score: RowScorer, items: Sequence[tuple[Example, list[TokenRow]]]) -> list[str]:
    """Return for each item the letter of the option with the highest log-prob per character of its text."""
    log_probs = iter(score([row for _, rows in items for row in rows]))
    letters = []
    for example, _ in items:
        merits = [sum(next(log_probs)) / max(1, len(option)) for option in example.choices]
        letters.append(LETTERS[merits.index(max(merits))])
    return letters

"""Reads a multiple-choice row for `ColumnLayout`: its options, and the letters that its gold stands for."""

import re
from collections.abc import Iterable
from typing import NamedTuple, get_args

from tuneproof.data.cells import LETTERS, BadRow, as_text, cell
from tuneproof.data.columns import GoldForm
from tuneproof.data.formats.table import Row
from tuneproof.data.shapes.rows.answers import references
from tuneproof.data.shapes.rows.packed import unpacked

LETTER = re.compile(r"\(?([A-Za-z])[.):]?")
INDEX = re.compile(r"([0-9]{1,2})(?:\.0+)?")
OPTION_COLUMN = re.compile(r"((?:option|choice|ending|answer|op)[ _]?|)([a-z0-9])")
OWN_LETTER = re.compile(r"[(\uff08]?([A-Za-z])(?:[):\uff09\uff0e\uff1a、]|\.(?![A-Za-z]\.))\s*(\S.*)", re.DOTALL)
BETWEEN_GOLDS = re.compile(r"\s*(?:[,;|、\uff0c]\s*(?:and )?|\band\b)\s*")
RUN_OF_LETTERS = re.compile(r"[A-Z](?: ?[A-Z])+")
NUMBERINGS = (LETTERS.lower(), "0123456789", "123456789")
SAY_WHICH = 'Say which with `answer_is`: "letter", "text", "index0" (the first option is 0) or "index1".'


class Options(NamedTuple):
    texts: tuple[str, ...]
    labels: tuple[str, ...] = ()
    """The source's own names for the options, which stand in for letters."""
    lettered: tuple[str, ...] = ()
    """The options as the source has them, if it starts each with its letter."""

    def readings(self, gold: str) -> dict[GoldForm, str]:
        """Return the letter that `gold` means, for each form that it could be in. Several are joined as "B, D"."""
        if readings := self._readings_of_one(gold):
            return readings
        names = _several(gold)
        is_a_mask = len(names) == len(self.texts) and set(names) <= {"0", "1"}
        parts = [] if is_a_mask else list(map(self._readings_of_one, names))
        forms = [form for form in get_args(GoldForm) if parts and all(form in part for part in parts)]
        named = {form: [part[form] for part in parts] for form in forms}
        is_a_ranking = len(parts) == len(self.texts) and any(order != sorted(order) for order in named.values())
        return {} if is_a_ranking else {form: ", ".join(sorted(set(letters))) for form, letters in named.items()}

    def _readings_of_one(self, gold: str) -> dict[GoldForm, str]:
        positions: dict[GoldForm, int] = {}
        if gold in self.labels:
            positions["letter"] = self.labels.index(gold)
        elif letter := LETTER.fullmatch(gold):
            name = letter[1].upper()
            positions["letter"] = self.labels.index(name) if name in self.labels else LETTERS.index(name)
        elif index := INDEX.fullmatch(gold):
            positions |= {"index0": int(index[1]), "index1": int(index[1]) - 1}
        alike = [position for position, text in enumerate(self.texts) if text.casefold() == gold.casefold()]
        if gold in self.texts or len(alike) == 1:
            positions["text"] = self.texts.index(gold) if gold in self.texts else alike[0]
        elif gold in self.lettered:
            positions["text"] = self.lettered.index(gold)
        return {form: LETTERS[position] for form, position in positions.items() if 0 <= position < len(self.texts)}

    def letter(self, gold: str, forms: tuple[GoldForm, ...]) -> str:
        readings = self.readings(gold)
        letters = sorted({readings[form] for form in forms if form in readings})
        if len(letters) == 1:
            return letters[0]
        meant = sorted(set(readings.values()))
        if len(meant) > 1 or (meant and len(forms) > 1):
            raise BadRow(f"the answer {gold[:60]!r} could be {' or '.join(letters or meant)}. {SAY_WHICH}")
        raise BadRow(f"the answer {gold[:60]!r} is none of the {len(self.texts)} options. Correct it, or `answer_is`.")


def option_series(names: Iterable[str]) -> tuple[str, ...]:
    """Return the first series among the columns, such as A, B, C or option_1, option_2."""
    series: dict[str, dict[str, str]] = {}
    for name in names:
        if match := OPTION_COLUMN.fullmatch(name.strip().casefold()):
            series.setdefault(match[1], {})[match[2]] = name
    for columns in series.values():
        marks = "".join(sorted(columns))
        if len(marks) > 1 and any(numbering.startswith(marks) for numbering in NUMBERINGS):
            return tuple(columns[mark] for mark in marks)
    return ()


def options_of(row: Row, columns: str | tuple[str, ...]) -> Options:
    column = columns if isinstance(columns, str) else None
    given = unpacked(cell(row, column)) if column else [cell(row, name) for name in columns]
    labels = []
    if isinstance(given, dict) and "text" in given:  # This is ARC's form.
        given, labels = given["text"], given.get("label", [])
    elif isinstance(given, dict):
        given, labels = list(given.values()), list(given)
    elif isinstance(given, list) and all(isinstance(option, dict) and "text" in option for option in given):
        labels = [option["label"] for option in given if "label" in option]
        given = [option["text"] for option in given]
    if not isinstance(given, list) or not isinstance(labels, list) or len(labels) not in (0, len(given)):
        raise BadRow('not a list of options. Write them as ["one", "two"], or give `choices` several columns.', column)
    texts = [as_text(option) for option in given]
    while texts and not texts[-1]:
        texts.pop()
    if not 2 <= len(texts) <= len(LETTERS) or not all(texts):
        raise BadRow(f"it needs 2 to {len(LETTERS)} options, with no empty one between them. Correct the row.", column)
    lettered = [match for match in map(OWN_LETTER.fullmatch, texts) if match]
    if "".join(match[1] for match in lettered).upper() == LETTERS[: len(texts)]:  # They are not to get a second letter.
        return Options(tuple(match[2] for match in lettered), tuple(map(as_text, labels)), tuple(texts))
    return Options(tuple(texts), tuple(map(as_text, labels)))


def _several(gold: str) -> list[str]:
    """Return the parts of a gold that names several right options: a list, "B, D" or "BD"."""
    if isinstance(listed := unpacked(gold), list | dict):
        return list(references(listed) or map(as_text, listed if isinstance(listed, list) else ()))
    if RUN_OF_LETTERS.fullmatch(gold):
        letters = list(gold.replace(" ", ""))
        return letters if letters == sorted(set(letters)) else []  # "CAB" is an order, or a word.
    return [part.strip("'") for part in BETWEEN_GOLDS.split(gold.strip("[]"))]


def gold_forms(items: Iterable[tuple[Options, str]]) -> tuple[GoldForm, ...]:
    """Return the forms that fit every gold. A lone 1 could be A or B, but a 0 in another row settles it.

    Where several fit and disagree, or none does, `Options.letter` refuses the first gold that is left in doubt.
    """
    forms: tuple[GoldForm, ...] = ("letter", "text", "index0", "index1")
    is_labelled = True
    for options, gold in items:
        if readings := options.readings(gold):
            forms = tuple(form for form in forms if form in readings)
            is_labelled = is_labelled and gold in options.labels
    return ("letter",) if is_labelled else forms or ("letter", "text")

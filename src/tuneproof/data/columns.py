"""Decides which column of a source is the prompt, which the answer, and so on, for planning and the data stage."""

from dataclasses import replace
from typing import NamedTuple

from pydantic import Field

from tuneproof.data.formats.table import Table
from tuneproof.data.layout import CHOICES, ColumnLayout, Template
from tuneproof.data.rows.cells import cell, named, template_fields
from tuneproof.data.rows.choices import GoldForm, gold_forms
from tuneproof.data.rows.filters import Condition
from tuneproof.data.rows.images import Images
from tuneproof.data.rows.preferences import CHOSEN
from tuneproof.data.rows.turns import Opening
from tuneproof.errors import InputError, suggest
from tuneproof.storage import Frozen

PROMPTS = ("prompt", "question", "messages", "problem", "instruction", "query", "text", "input")
ANSWERS = ("answer", "completion", "label", "category", "target", "output", "response", "solution")
SHAREGPT = ("conversations", "conversation")
"""These names, VERL_ANSWER and CHOICE_ANSWERS count only where none of PROMPTS or ANSWERS is found."""
VERL_ANSWER = "reward_model.ground_truth"
CHOICE_ANSWERS = ("answerKey",)
IMAGE_COLUMNS = ("image", "images")


class Columns(Frozen):
    """This holds what a task says about its columns (see docs/data.md). `layout` detects whatever it leaves open."""

    prompt: str | None = None
    answer: str | None = None
    system: str | None = None
    opening: Opening = "last reply"
    template: str | None = None
    target: str | None = None
    choices: str | tuple[str, ...] | None = None
    answer_is: GoldForm | None = None
    images: bool | str = False
    filter: dict[str, Condition] = Field(default_factory=dict)

    def is_header(self, cells: list[str]) -> bool:
        """Tell whether these cells name a column of the prompt, which sets a header apart from a title above it."""
        if self.template is None:
            return bool(named(PROMPTS if self.prompt is None else [self.prompt], cells))
        wanted = template_fields(self.template)
        if self.images is not False:
            wanted += IMAGE_COLUMNS if self.images is True else [self.images]
        return bool(named(wanted, cells))

    def layout(self, table: Table, source: str, images: Images) -> ColumnLayout:
        """Match these settings to the table's columns. Errors call the table `source`."""
        if table.names is None:
            raise InputError(f"{source}: it has no rows. Add examples to it.")
        header = _Header(table, table.names, source)
        prompt, is_alpaca_or_sharegpt = self._prompt(header)
        target = self._target(header)
        places_choices = bool(self.choices and self.template and CHOICES in template_fields(self.template))
        layout = ColumnLayout(
            table=table,
            source=source,
            prompt=prompt,
            answer=self._answer(header, prompt, target),
            target=target,
            system=self.system,
            # Only Alpaca and ShareGPT give a column of this name a meaning.
            system_column=next(iter(named(["system"], header.names)), None) if is_alpaca_or_sharegpt else None,
            opening=self.opening,
            prompt_is_json=is_alpaca_or_sharegpt or bool(isinstance(prompt, str) and named(["messages"], [prompt])),
            tools="tools" if "tools" in header.names else None,
            choices=self._choices(header),
            lists_choices=not places_choices,
            gold_forms=(self.answer_is,) if self.answer_is else ("letter", "text"),
            images=images if self.images else None,
            image_column=self._image_column(header),
            conditions=[(header.find("filter", name), condition) for name, condition in self.filter.items()],
        )
        if self.choices and layout.answer and not self.answer_is:
            return replace(layout, gold_forms=gold_forms(layout.golds()))
        return layout

    def _prompt(self, header: "_Header") -> tuple[str | Template, bool]:
        """Return the prompt's column or template, and whether the source is in Alpaca's or ShareGPT's shape."""
        if self.template is not None:
            return header.template("template", self.template, but=CHOICES if self.choices else None), False
        if self.prompt is not None:
            return header.find("prompt", self.prompt, but=self.answer), False
        matches = [name for name in named(PROMPTS, header.names) if name != self.answer]
        # The original Alpaca also has `text`: all of a row, written out for a base model.
        alpaca = {name.strip().casefold(): name for name in matches}
        if alpaca.keys() - {"text"} == {"instruction", "input"}:
            return Template("{instruction}\n\n{input}", {key: alpaca[key] for key in ("instruction", "input")}), True
        candidates = matches or named(SHAREGPT, header.names)
        if not candidates and not self.answer and named(["rejected"], header.names):
            candidates = named([CHOSEN], header.names)  # The turns before its last reply are the prompt.
        if column := header.only("prompt", candidates):
            return column, not matches
        remedy = "Name its column with `prompt = ...`, or write a `template`."
        raise InputError(f"{header.source}: cannot tell the prompt among {header.names[:50]}. {remedy}")

    def _target(self, header: "_Header") -> Template | None:
        if self.target is None:
            return None
        return header.template("target", self.target if "{" in self.target else f"{{{self.target}}}")

    def _answer(self, header: "_Header", prompt: str | Template, target: Template | None) -> str | None:
        if self.answer is not None:
            return header.find("answer", self.answer, but=self.prompt)
        taken = list(prompt.columns.values()) if isinstance(prompt, Template) else [self.prompt]
        matches = [name for name in named(ANSWERS, header.names) if name not in taken]
        if target:
            matches = [name for name in matches if name not in target.columns.values()] or matches
            if named(["answer"], target.columns.values()):
                matches = named(["answer"], header.names)
        matches = matches or [name for name in named([CHOSEN], header.names) if name not in (*taken, prompt)]
        if not matches and self.choices:
            matches = named(CHOICE_ANSWERS, header.names)
        if not matches and header.has_nested(VERL_ANSWER):
            return VERL_ANSWER
        return header.only("answer", matches)

    def _choices(self, header: "_Header") -> str | tuple[str, ...]:
        if isinstance(self.choices, str):
            return header.find("choices", self.choices)
        return tuple(header.find("choices", name) for name in self.choices or ())

    def _image_column(self, header: "_Header") -> str | None:
        if isinstance(self.images, str):
            return header.find("images", self.images)
        return header.only("images", named(IMAGE_COLUMNS, header.names)) if self.images else None


class _Header(NamedTuple):
    """This looks up a table's columns. Each method's `key` is the setting that its errors tell the user to change."""

    table: Table
    names: list[str]
    source: str

    def only(self, key: str, matches: list[str]) -> str | None:
        if len(matches) > 1:
            raise InputError(f"{self.source}: any of {matches} could be the {key}. Choose one with `{key} = ...`.")
        return matches[0] if matches else None

    def has_nested(self, name: str) -> bool:
        if "." not in name or name.partition(".")[0] not in self.names:
            return False
        return any(cell(row, name, ...) is not ... for _, row in self.table.rows())

    def find(self, key: str, name: str, but: str | None = None) -> str:
        """Return the column that the user means by `name`. The column `but` counts only if it is spelt exactly."""
        if name in self.names:
            return name
        if column := self.only(key, [match for match in named([name], self.names) if match != but]):
            return column
        if self.has_nested(name):
            return name
        _, row = next(self.table.rows())
        nested = [f"{outer}.{inner}" for outer, value in row.items() if isinstance(value, dict) for inner in value]
        remedy = suggest(name, [*self.names, *nested][:200])
        raise InputError(f"{self.source}: there is no column {name!r} for the {key}. {remedy}")

    def template(self, key: str, text: str, but: str | None = None) -> Template:
        return Template(text, {field: self.find(key, field) for field in template_fields(text) if field != but})

"""Decides which of a source's columns is the prompt, which the answer, and so on."""

from dataclasses import replace
from pathlib import Path

from pydantic import Field

from tuneproof.data.example import Example
from tuneproof.data.formats.table import Rows, Table
from tuneproof.data.layout import CHOICES, ColumnLayout, Template
from tuneproof.data.rows.cells import cell, named, template_fields
from tuneproof.data.rows.choices import GoldForm, gold_forms
from tuneproof.data.rows.filters import Condition
from tuneproof.data.rows.images import Images
from tuneproof.data.rows.preferences import CHOSEN
from tuneproof.data.rows.turns import Opening
from tuneproof.errors import InputError, suggest
from tuneproof.storage import Frozen

__all__ = ["Columns", "Opening"]

PROMPTS = ("prompt", "question", "messages", "problem", "instruction", "query", "text", "input")
ANSWERS = ("answer", "completion", "label", "category", "target", "output", "response", "solution")
SHAREGPT = ("conversations", "conversation")
"""These, VERL_ANSWER and CHOICE_ANSWERS count only where no usual name does."""
VERL_ANSWER = "reward_model.ground_truth"
CHOICE_ANSWERS = ("answerKey",)


class Columns(Frozen):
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
        if self.template is not None:
            image = [self.images] if isinstance(self.images, str) else ["image", "images"] if self.images else []
            wanted = [*template_fields(self.template), *image]
        else:
            wanted = [self.prompt] if self.prompt is not None else [*PROMPTS]
        return bool(named(wanted, cells))

    def examples(self, rows: Rows, source: str, folder: Path = Path()) -> list[Example]:
        """All at once; `layout` streams. Images are looked for in `folder`."""
        listed = list(rows)
        table = Table(lambda: iter(listed), is_ragged=True)
        return list(self.layout(table, source, Images(folder)).examples())

    def layout(self, table: Table, source: str, images: Images) -> ColumnLayout:
        if table.names is None:
            raise InputError(f"{source}: it has no rows. Add examples to it.")
        header = _Header(table, table.names, source)
        prompt, is_shaped = self._prompt(header)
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
            system_column=next(iter(named(["system"], header.names)), None) if is_shaped else None,
            opening=self.opening,
            prompt_is_json=is_shaped or bool(isinstance(prompt, str) and named(["messages"], [prompt])),
            tools="tools" if "tools" in header.names else None,
            choices=header.find("choices", self.choices)
            if isinstance(self.choices, str)
            else tuple(header.find("choices", name) for name in self.choices or ()),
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
        """And whether the source is in Alpaca's or ShareGPT's shape."""
        if self.template is not None:
            return header.template("template", self.template, but=CHOICES if self.choices else None), False
        if self.prompt is not None:
            return header.find("prompt", self.prompt, but=self.answer), False
        matches = [name for name in named(PROMPTS, header.names) if name != self.answer]
        # The original Alpaca also has `text`: all of a row, written out for a base model.
        alpaca = {name.strip().casefold(): name for name in matches}
        if alpaca.keys() - {"text"} == {"instruction", "input"}:
            return Template("{instruction}\n\n{input}", {key: alpaca[key] for key in ("instruction", "input")}), True
        implicit = named([CHOSEN], header.names) if named(["rejected"], header.names) and not self.answer else []
        if found := header.only("prompt", matches or named(SHAREGPT, header.names) or implicit):
            return found, not matches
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
            matches = named(["answer"], header.names) if named(["answer"], target.columns.values()) else matches
        matches = matches or [name for name in named([CHOSEN], header.names) if name not in (*taken, prompt)]
        if not matches and self.choices:
            matches = named(CHOICE_ANSWERS, header.names)
        if not matches and header.has_nested(VERL_ANSWER):
            return VERL_ANSWER
        return header.only("answer", matches)

    def _image_column(self, header: "_Header") -> str | None:
        if isinstance(self.images, str):
            return header.find("images", self.images)
        return header.only("images", named(["image", "images"], header.names)) if self.images else None


class _Header:
    def __init__(self, table: Table, names: list[str], source: str) -> None:
        self.table, self.names, self.source = table, names, source

    def only(self, key: str, matches: list[str]) -> str | None:
        if len(matches) > 1:
            raise InputError(f"{self.source}: any of {matches} could be the {key}. Choose one with `{key} = ...`.")
        return matches[0] if matches else None

    def has_nested(self, name: str) -> bool:
        if "." not in name or name.partition(".")[0] not in self.names:
            return False
        return any(cell(row, name, ...) is not ... for _, row in self.table.rows())

    def find(self, key: str, name: str, but: str | None = None) -> str:
        """The column that the user means by `name`."""
        if name in self.names:
            return name
        if found := self.only(key, [match for match in named([name], self.names) if match != but]):
            return found
        if self.has_nested(name):
            return name
        first = next(self.table.rows())[1]
        nested = [f"{outer}.{inner}" for outer, value in first.items() if isinstance(value, dict) for inner in value]
        remedy = suggest(name, [*self.names, *nested][:200])
        raise InputError(f"{self.source}: there is no column {name!r} for the {key}. {remedy}")

    def template(self, key: str, text: str, but: str | None = None) -> Template:
        return Template(text, {field: self.find(key, field) for field in template_fields(text) if field != but})

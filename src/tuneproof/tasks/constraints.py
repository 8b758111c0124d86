"""Defines the forms that a task's `constraint` can hold a reply to. Sampling enforces them through llguidance."""

import json
import re
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from tuneproof.errors import InputError
from tuneproof.storage import Frozen

ANCHORS = re.compile(r"\A\^|(?<!\\)\$\Z")
# Free whitespace lets a weak model fill its whole reply with it.
JSON_SPACING = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


class Constraint(Frozen):
    choice: Annotated[list[Annotated[str, Field(min_length=1)]], Field(min_length=1, max_length=100_000)] | None = None
    regex: str | None = None
    json_schema: Any = None
    """In a pipeline file, this is a table or a file's name. In a recipe it is JSON text, so that its order counts."""

    @model_validator(mode="after")
    def _has_one_form(self) -> Self:
        if sum(form is not None for form in (self.choice, self.regex, self.json_schema)) != 1:
            raise ValueError("Give exactly one of `choice`, `regex` and `json_schema`")
        return self

    def grammar(self, preamble: str = "", rules: str = "", ending: str = "") -> str:
        """Return the grammar in Lark's syntax. `preamble`, with its `rules`, and `ending` surround the reply."""
        from llguidance import LLMatcher, regex_to_lark

        if self.choice is not None:
            body = " | ".join(json.dumps(option, ensure_ascii=False) for option in self.choice)
            body = body.replace("\x7f", "\\u007f")  # JSON leaves this control character bare, and Lark takes none.
        elif self.regex is not None:
            # The whole reply must match anyway, and llguidance takes no anchors inside a grammar.
            body = "/" + regex_to_lark(ANCHORS.sub("", self.regex), "") + "/"
        else:
            body = f"%json {json.dumps({'x-guidance': JSON_SPACING} | json.loads(self.json_schema))}"
        if error := LLMatcher.validate_grammar(f"start: {body}"):
            raise InputError(f"llguidance cannot enforce it ({' '.join(error.split())[:300]}). Correct or simplify it.")
        return f"start: {preamble} reply {ending}\nreply: {body}\n{rules}"

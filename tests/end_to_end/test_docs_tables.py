"""The manual's tables of keys, graders and reason codes say what the code does.

A table of keys follows a comment that names the class of its keys: `<!-- keys: Task -->`. For a run, the comment is
`<!-- keys: run grpo -->`, or `<!-- keys: run -->` for what the trained methods share.
"""

import re
import tomllib

import pytest
from pydantic import TypeAdapter

from harness import ROOT
from tuneproof.config.pipeline import RUN_TABLES, Pipeline, Task
from tuneproof.data.sources import Dataset, Generator
from tuneproof.proof.thresholds import Thresholds
from tuneproof.proof.verdict import REMEDIES
from tuneproof.tasks.graders.built_in import GRADERS
from tuneproof.tasks.other_models import ClassifierTable, JudgeTable, Served, UnderTest

TABLES = (Pipeline, Task, Generator, Dataset, Served, UnderTest, ClassifierTable, JudgeTable, Thresholds)
CLASSES = {table.__name__: table for table in TABLES} | RUN_TABLES
MANUAL = "\n".join(page.read_text() for page in sorted(ROOT.glob("docs/*.md")))


def rows_of(table):
    """Return the cells of each row that starts with a name in backticks, with the name bare."""
    rows = [re.split(r"(?<!\\)\|", line)[1:-1] for line in table.splitlines() if line.startswith("| `")]
    return [[name.strip(" `"), *map(str.strip, rest)] for name, *rest in rows]


def documented_keys():
    """Yield the names of the classes that a row is about, its key and its default."""
    for subject, table in re.findall(r"<!-- keys: (.*?) -->\n\n((?:\|.*\n)+)", MANUAL):
        kind, *methods = subject.split()
        for key, default, _ in rows_of(table):
            shared = [name for name, run in RUN_TABLES.items() if key in run.model_fields]
            yield (methods or shared) if kind == "run" else [kind], key, default


KEYS = list(documented_keys())


def test_every_table_of_keys_names_its_class():
    assert len(re.findall(r"<!-- keys: .* -->\n\n\| Key \| Default \|", MANUAL)) == MANUAL.count("| Default |") > 0


@pytest.mark.parametrize("name", CLASSES)
def test_every_key_has_a_row_and_every_row_a_key(name):
    assert {key for names, key, _ in KEYS if name in names} == CLASSES[name].model_fields.keys()


def has_default(field, documented):
    default = field.get_default(call_default_factory=True)
    if documented == "required":
        return field.is_required()
    if documented == "none":
        return not field.is_required() and not default
    value = tomllib.loads(f"value = {documented.strip('`')}")["value"]
    # A key that can be swept holds a list of its candidates.
    return TypeAdapter(object).dump_python(default, mode="json") in (value, [value])


def test_the_defaults_are_the_codes():
    # `method` picks the class, so it is required although each class has a default for it.
    stated = [row for row in KEYS if re.fullmatch(r"required|none|`[^`]*`", row[2]) and row[1] != "method"]
    assert len(stated) > 0.7 * len(KEYS) and all(names for names, _, _ in KEYS)
    wrong = [
        (name, key, default)
        for names, key, default in stated
        for name in names
        if not has_default(CLASSES[name].model_fields[key], default)
    ]
    assert wrong == []


def test_the_graders_are_the_codes():
    pages = "".join((ROOT / "docs" / name).read_text() for name in ("graders.md", "targets.md"))
    tables = re.findall(r"^\| Name \|.*\n((?:\|.*\n)+)", pages, re.MULTILINE)
    assert {row[0].partition(":")[0] for table in tables for row in rows_of(table)} == GRADERS.keys()


def test_the_reason_codes_and_their_remedies_are_the_codes():
    section = (ROOT / "docs" / "proof.md").read_text().partition("## Reason codes")[2].partition("\n## ")[0]
    assert {code: remedy for code, _, remedy in rows_of(section)} == REMEDIES

import csv
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tuneproof.data.columns import Columns
from tuneproof.data.formats.files import open_table
from tuneproof.data.formats.generators import generated_rows
from tuneproof.data.formats.table import Table
from tuneproof.data.shapes.columns import ColumnFinder
from tuneproof.data.shapes.rows.images import Images
from tuneproof.data.sources import Generator
from tuneproof.errors import InputError

CLEAN = 'question,answer\n"Café, or\ntea?",007\nNone,NA\n'
PAIRS = [("Café, or\ntea?", "007"), ("None", "NA")]
TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff"), min_size=1).map(str.strip).filter(bool)


def read(path, content=None, sheet=None, **columns):
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    chosen = Columns(**columns)
    return list(
        ColumnFinder(chosen)
        .layout(open_table(path, ColumnFinder(chosen).is_header, sheet), str(path), Images(path.parent))
        .examples()
    )


def examples_of(rows, source, **columns):
    listed = list(rows)
    table = Table(lambda: iter(listed), is_ragged=True)
    return list(ColumnFinder(Columns(**columns)).layout(table, source, Images(Path())).examples())


def json_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def pairs(examples):
    return [(example.prompt, example.answer) for example in examples]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("cp1252"),
        CLEAN.replace("\n", "\r\n"),
        'question;answer\n"Café, or\ntea?";007\nNone;NA\n',
        'question\tanswer\n"Café, or\ntea?"\t007\nNone\tNA',
        CLEAN.replace("question,answer", " Question , ANSWER"),
        "\n" + CLEAN.replace("None", ",\n\nNone") + "\n,\n",
        "Support questions, May\n\n" + CLEAN,
        "Question\n" + CLEAN,
        'answer, question\n007, "Café, or\ntea?"\nNA, None\n',
        '"answer"; "question"\n"007"; "Café, or\ntea?"\n"NA"; "None"\n',
        CLEAN.replace("\n", "\r"),
        "Exported by,Ana\nDate,2024-02-01\n\n" + CLEAN,
        CLEAN.replace("answer\n", "answer,\n").replace("007", "007,").replace("NA", "NA,"),
        "sep=,\n" + CLEAN,
        f"```csv\n{CLEAN}```\n",
        CLEAN.replace("None", "question,answer\nNone"),
    ],
)
def test_a_csv_reads_the_same_however_it_was_saved(tmp_path, content):
    assert pairs(read(tmp_path / "data.csv", content)) == PAIRS


@given(st.lists(st.tuples(TEXT, TEXT.filter(lambda text: "####" not in text)), min_size=1), st.sampled_from(",;\t"))
def test_any_text_survives_csv_and_json_lines(tmp_path_factory, rows, separator):
    folder = tmp_path_factory.getbasetemp()
    with (folder / "any.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=separator).writerows([("prompt", "answer"), *rows])
    lines = "".join(json.dumps({"prompt": p, "answer": a}, ensure_ascii=False) + "\n" for p, a in rows)
    assert pairs(read(folder / "any.csv")) == pairs(read(folder / "any.jsonl", lines)) == rows


def test_a_quote_after_a_space_is_text_unless_the_header_is_spaced_too(tmp_path):
    assert pairs(read(tmp_path / "data.csv", 'question,answer\nWho?, "Hamlet" did\n')) == [("Who?", '"Hamlet" did')]


def test_json_answers_are_text_as_typed(tmp_path):
    answers = ["7", '"7b"', "18.50", "1e3", "true", "null", "NaN", "-Infinity"]
    content = "".join(f'{{"question": "a\u2028b", "answer": {answer}}}\n' for answer in answers)
    examples = read(tmp_path / "data.jsonl", content)
    assert [example.answer for example in examples] == ["7", "7b", "18.50", "1e3", "true", "", "", "-Infinity"]
    assert examples[0].prompt == "a\u2028b"
    assert examples[2].plain()["row"]["answer"] == 18.5


def test_gsm8k_working_is_the_target_and_its_last_line_the_gold(tmp_path):
    (example,) = read(tmp_path / "data.jsonl", json.dumps({"question": "?", "answer": "3 - 8 = -5\n#### -5"}))
    assert (example.answer, example.target) == ("-5", "3 - 8 = -5\n#### -5")


def test_chat_turns_end_in_the_answer_and_take_the_tasks_system_message(tmp_path):
    turns = [{"role": role, "content": role[0]} for role in ("system", "user", "assistant")]
    (example,) = read(tmp_path / "data.jsonl", json.dumps({"messages": turns}), system="Be brief.")
    assert [message.content for message in example.messages] == ["Be brief.", "u"]
    assert example.answer == "a"


@pytest.mark.parametrize(
    ("name", "content", "columns", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n{"text": \n', {}, r"a\.jsonl, line 2: not valid JSON"),
        ("a.jsonl", '{"text": "\\ud800"}\n', {}, r"line 1: not valid JSON"),
        ("a.jsonl", "[1]\n", {}, r"item 1 \(line 1\): not a JSON object"),
        ("a.jsonl", '{"messages": [{"role": "robot", "content": ""}]}', {}, "line 1, column 'messages': not a list of"),
        ("a.csv", 'text,label\n"a\nb",1\n,2\n', {}, r"a\.csv, line 4: the prompt in column 'text' is empty"),
        ("a.csv", "text,label\na,b,c\n", {}, "line 2: 3 cells under 2 column names"),
        ("a.csv", 'text,label\nfine,1\n"open,1\nmore,2\n', {}, "line 3: broken quoting"),
        ("a.csv", "text,label\na,1\n", {"answer": "lable"}, "no column 'lable' for the answer. Did you mean 'label'"),
        ("a.csv", "text,question,label\na,b,1\n", {}, "could be the prompt"),
        ("a.csv", "x,y\na,1\n", {}, "cannot tell the prompt"),
        ("a.csv", "text,text\na,1\n", {}, "two columns are called 'text'"),
        ("a.csv", "text,label\n", {}, "no rows"),
        ("a.csv", "text,label\na,1\nb\0,2\n", {}, "line 3: as utf-8, it holds NUL bytes"),
        ("a.jsonl", '{"text": NaN}\n', {}, "line 1: the prompt in column 'text' is empty"),
        ("a.txt", "", {}, "unknown kind of data file"),
        ("a.xls", "", {}, r"save it as \.xlsx or \.csv"),
        ("a.ods", "", {}, r"save it as \.xlsx or \.csv"),
        ("a.xlsx", "text,label", {}, "cannot be read as a workbook"),
        ("a.parquet", "text,label", {}, "cannot be read as Parquet"),
        ("a.json", '[{"text": "a"},\n{"text": }]', {}, r"a\.json, line 2: not valid JSON"),
        ("a.json", '[{"text": "a"}', {}, "not valid JSON"),
        ("a.json", '[{"text": "a"}] [{"text": "b"}]', {}, "more after the array"),
        ("a.json", '[{"text": "a"},\n"b"]', {}, r"item 2 \(line 2\): not a JSON object"),
        ("a.json", '{"train": [{"text": "a"}], "test": [{"text": "b"}]}', {}, "could hold the rows"),
        ("a.json", "[]", {}, "no rows"),
    ],
)
def test_bad_data_is_refused_with_its_place(tmp_path, name, content, columns, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path / name, content, **columns)


def generated(**settings):
    generator = Generator(generator="chain_sum", **settings)
    return examples_of(generated_rows(generator), str(generator))


def test_generator_seeds_overlap_so_the_split_goes_by_content():
    first, second = generated(size=200, seed=42), generated(size=200, seed=43)
    assert len({example.prompt for example in first}) == 200
    assert len({example.content_key for example in second} - {example.content_key for example in first}) < 5


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"options": {"min_term": 2}}, "unknown option 'min_term'. Did you mean 'min_terms'"),
        ({"options": {"min_terms": 0}}, "refuses its options"),
        ({"size": 500, "options": {"max_terms": 2, "max_digits": 1}}, "only 200 distinct questions"),
    ],
)
def test_bad_generator_settings(settings, message):
    with pytest.raises(InputError, match=message):
        generated(**settings)

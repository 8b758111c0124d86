"""Files as pandas and spreadsheet programs save them are read rightly, or else get a warning or a refusal."""

import gzip
import json

import openpyxl
import pandas as pd
import pytest
from test_data_files import parquet, workbook
from test_data_shapes import chat
from test_readers import json_lines, pairs, read

from harness import invoke
from tuneproof.cli.examples import layout_of
from tuneproof.data.columns import Columns
from tuneproof.data.shapes.description import describe
from tuneproof.errors import InputError

AWKWARD = """It's "} {" or array([1], dtype=object),\n\\ too"""
CALL = {"role": "assistant", "content": "", "tool_calls": [{"name": "add", "arguments": {"a": 1}}]}


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [*chat("s"), {"role": "user", "content": AWKWARD}], "answer": "a"},
        {"messages": [*chat("u"), CALL, *chat("t a")]},
        {"prompt": "u", "chosen": chat("u a1"), "rejected": chat("u a2")},
        {"prompt": "u", "completion": chat("a")},
        {"context": "c", "question": "q", "answers": {"text": ["x", AWKWARD], "answer_start": [1, 2]}},
    ],
)
def test_a_csv_that_pandas_wrote_reads_as_its_parquet_does(tmp_path, row):
    (clean,) = read(parquet(tmp_path / "a.parquet", [row]))
    for frame in (pd.read_parquet(tmp_path / "a.parquet"), pd.DataFrame([row])):
        (saved,) = read(tmp_path / "a.csv", frame.to_csv())
        assert (saved.messages, saved.references, saved.target) == (clean.messages, clean.references, clean.target)


@pytest.mark.parametrize("as_text", [json.dumps, repr])
def test_a_conversation_that_is_cut_off_is_refused(tmp_path, as_text):
    whole = as_text(chat("u a"))
    with pytest.raises(InputError, match=r"line 3.*its turns are cut off"):
        read(tmp_path / "a.csv", pd.DataFrame({"messages": [whole, whole[:-5]]}).to_csv())


def test_turns_in_python_text_that_cannot_be_read_are_refused(tmp_path):
    frame = pd.DataFrame({"prompt": [chat("u"), [chat("u")[0] | {"at": pd.Timestamp(0)}]], "answer": "a"})
    with pytest.raises(InputError, match=r"line 3, column 'prompt': .* save the data as JSON Lines or Parquet"):
        read(tmp_path / "a.csv", frame.to_csv())


def test_an_answer_that_is_another_python_object_stays_as_typed(tmp_path):
    content = "question,answer\nq,{'a': array([1])}\n"
    assert pairs(read(tmp_path / "a.csv", content, lists_are_references=True)) == [("q", "{'a': array([1])}")]


def merged(path, rows, *ranges):
    book = openpyxl.load_workbook(workbook(path, Other=[("by", "me")], Sheet=rows))
    for cells in ranges:
        book["Sheet"].merge_cells(cells)
    book.save(path)
    return path


def test_a_merged_cell_counts_in_each_of_its_rows(tmp_path):
    rows = [("context", "question", "answer"), ("c", "q1", 1), (None, "q2", 2), (None, "q", 3), (None, "q3", "x")]
    path = merged(tmp_path / "a.xlsx", [*rows, (None, "q4")], "A2:A4", "C5:C6")
    assert pairs(read(path)) == [("c\n\nq1", "1"), ("c\n\nq2", "2"), ("c\n\nq", "3"), ("q3", "x"), ("q4", "x")]


def test_a_header_or_an_example_that_is_merged_over_two_rows_counts_once(tmp_path):
    rows = [("question", "answer"), (), ("q1", "a"), (), ("q2", "b")]
    path = merged(tmp_path / "a.xlsx", rows, "A1:A2", "B1:B2", "A3:A4", "B3:B4")
    assert pairs(read(path)) == [("q1", "a"), ("q2", "b")]


def warnings_of(path):
    return " ".join(describe(layout_of(path, Columns())).warnings)


@pytest.mark.parametrize("golds", [("B", "A"), ("Pear", "Oak"), (1, 0)])
def test_lettered_options_may_be_named_in_any_form(tmp_path, golds):
    content = "question,A,B,C,answer\n" + "".join(f"q,Oak,Pear,Iron,{gold}\n" for gold in golds)
    assert pairs(read(tmp_path / "a.csv", content)) == [("q\nA. Oak\nB. Pear\nC. Iron", letter) for letter in "BA"]


@pytest.mark.parametrize(("question", "is_warned"), [("Which is odd?", True), ("0 + 3 + 0", False)])
def test_lettered_numbers_stay_unused_with_a_warning_unless_the_prompt_has_them(tmp_path, question, is_warned):
    assert pairs(read(tmp_path / "a.csv", f"question,a,b,c,answer\n{question},0,3,0,3\n")) == [(question, "3")]
    assert ('set `choices = ["a", "b", "c"]`' in warnings_of(tmp_path / "a.csv")) == is_warned


def test_a_cell_after_the_last_named_column_is_refused(tmp_path):
    path = tmp_path / "a.csv"
    assert pairs(read(path, ",question,answer,\n0,q,a, \n")) == [("q", "a")]
    with pytest.raises(InputError, match="line 3: 3 cells under 2 column names"):
        read(path, "question,answer,\nq,a,\nprice,2,400\n")


@pytest.mark.parametrize(
    ("header", "row", "expected"),
    [
        (("Dialogue", "Summary"), ("It rained.\nProblem, they said.", "a"), ("It rained.\nProblem, they said.", "a")),
        (("chosen", "rejected"), ("q a", "q b"), ("q", "a")),
        (("conversations", "topic"), (json.dumps(chat("u a")), "question"), ("u", "a")),
    ],
)
def test_the_header_of_any_shape_is_found(tmp_path, header, row, expected):
    content = pd.DataFrame([row], columns=header).to_csv(index=False)
    for title in ("", "Conversations,\n"):
        assert pairs(read(tmp_path / "a.csv", title + content)) == [expected]
        assert not warnings_of(tmp_path / "a.csv")
    with pytest.raises(InputError, match=r"any of the sheets \['May', 'June'\]"):
        read(workbook(tmp_path / "a.xlsx", May=[header, row], June=[header, row]))


@pytest.mark.parametrize(
    "rows",
    [
        [("message", "label"), ("Hello", "greeting"), ("How?", "question"), ("Broken", "problem")],
        [("word", "opposite"), ("hot", "cold"), ("question", "answer"), ("up", "down")],
        [("kind", "body", "note"), ("praise", "Good", ""), ("question", "Why?", "answer")],
        [("", "kind", "body"), ("0", "praise", "Good"), (), ("1", "question", "Why?")],
        [("message",), ("Hello",), ("text",), ("Bye",)],
    ],
)
def test_a_row_of_data_never_passes_for_the_header(tmp_path, rows):
    (tmp_path / "a.csv").write_text("".join(",".join(row) + "\n" for row in rows))
    names = [name for name in rows[0] if name]
    for path in (tmp_path / "a.csv", workbook(tmp_path / "a.xlsx", Sheet=rows)):
        with pytest.raises(InputError, match=f"cannot tell the prompt among .*'{names[0]}'"):
            read(path)
        assert len(read(path, prompt=names[0])) == len(list(filter(None, rows))) - 1


def test_of_two_header_rows_the_user_names_one(tmp_path):
    assert pairs(read(tmp_path / "a.csv", "Asked,Told\nquestion,answer\nq,a\n", prompt="question")) == [("q", "a")]


@pytest.mark.parametrize(
    "texts", [['"So it began', "and went on", 'for 12"', "The end"], ['"Tidy" is a stretch', "Fine"], ['"', "Fine"]]
)
def test_a_quote_is_text_in_a_tsv_whose_every_line_is_a_row(tmp_path, texts):
    rows = [(text, f"c{number}") for number, text in enumerate(texts)]
    assert pairs(read(tmp_path / "a.tsv", "text\tlabel\n" + "".join(f"{a}\t{b}\n" for a, b in rows))) == rows
    assert pairs(read(tmp_path / "a.tsv", "label\ttext\n" + "".join(f"{b}\t{a}\n" for a, b in rows))) == rows


def test_a_tsv_with_quoting_keeps_it_and_one_in_doubt_is_refused(tmp_path):
    rows = [("Write f.", "def f():\n\treturn 1"), ('"Hi", he said', "a")]
    content = pd.DataFrame(rows, columns=["prompt", "answer"]).to_csv(sep="\t", index=False)
    assert pairs(read(tmp_path / "a.tsv", content)) == rows
    with pytest.raises(InputError, match="line 3: a quoted cell holds lines that could be rows"):
        read(tmp_path / "a.tsv", 'text\tlabel\nunlabelled\n"one\ta\ntwo"\tb\n')


@pytest.mark.parametrize("name", ["a.csv", "a.TSV", "a.json", "a.jsonl"])
def test_a_compressed_file_reads_as_the_plain_one(tmp_path, name):
    frame = pd.DataFrame({"question": ["Prix du café ?"], "answer": ["£3"]})
    text = frame.to_json(orient="records", force_ascii=False) if "json" in name else frame.to_csv(index=False)
    packed = gzip.compress(text.encode("utf-16"))
    assert pairs(read(tmp_path / f"{name}.gz", packed)) == [("Prix du café ?", "£3")]
    for damaged in (packed[:-12], text.encode()):
        with pytest.raises(InputError, match="it cannot be unpacked"):
            read(tmp_path / f"{name}.gz", damaged)


@pytest.mark.parametrize("key", ["conversations", "segments", "items"])
def test_a_wrapper_whose_keys_are_those_of_a_shape_is_no_row(tmp_path, key):
    content = json.dumps({"document": "d", "summary": "s", key: [{"question": "q", "answer": "a"}]})
    assert pairs(read(tmp_path / "a.json", content)) == [("q", "a")]


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
@pytest.mark.parametrize("orient", ["dict", "list", "index", "split"])
def test_a_table_in_one_json_object_is_refused(tmp_path, name, orient):
    frame = pd.DataFrame({"question": ["q1", "q2"], "answer": [4, 6]})
    with pytest.raises(InputError, match=rf'{name}: its one object holds a whole table.*orient="records"'):
        read(tmp_path / name, json.dumps(frame.to_dict(orient)))


def test_a_lone_example_of_lists_or_objects_is_no_table(tmp_path):
    path = tmp_path / "a.json"
    assert pairs(read(path, json.dumps({"prompt": chat("u"), "completion": chat("a")}))) == [("u", "a")]
    assert pairs(read(path, '{"x": {"text": "u"}, "y": {"text": "a"}}', prompt="x.text", answer="y.text")) == [
        ("u", "a")
    ]


@pytest.mark.parametrize("as_text", [json.dumps, repr])
@pytest.mark.parametrize("columns", [("input", "output"), ("question", "answer"), ("text", "label")])
def test_turns_in_any_column_of_a_csv_read_as_they_do_in_json(tmp_path, as_text, columns):
    for cells in [(chat("s u"), chat("a")[0]), (chat("u"), "a"), ("u", chat("a")), (chat("u a"), "a")]:
        row = dict(zip(columns, cells, strict=True))
        (clean,) = read(tmp_path / "a.jsonl", json_lines([row]))
        frame = pd.DataFrame([{key: cell if isinstance(cell, str) else as_text(cell) for key, cell in row.items()}])
        (saved,) = read(tmp_path / "a.csv", frame.to_csv())
        assert (saved.messages, saved.answer, saved.target) == (clean.messages, "a", "a")


@pytest.mark.parametrize("column", ["question", "answer"])
def test_turns_that_cannot_be_read_are_never_taken_for_text(tmp_path, column):
    frame = pd.DataFrame([{"question": "u", "answer": "a", column: [chat("u")[0] | {"at": pd.Timestamp(0)}]}])
    with pytest.raises(InputError, match=f"line 2, column '{column}': .* cannot be read"):
        read(tmp_path / "a.csv", frame.to_csv())


def test_a_reply_that_is_saved_as_a_turn_is_graded_by_its_text(tmp_path):
    rows = [{"completion": json.dumps(chat(reply)[0]), "answer": json.dumps(chat("a1")[0])} for reply in ("a1", "a2")]
    (file := tmp_path / "a.jsonl").write_text(json_lines(rows))
    assert [json.loads(line)["score"] for line in invoke("grade", file, "--grader", "f1").stdout.splitlines()] == [1, 0]

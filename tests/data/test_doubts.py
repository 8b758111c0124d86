"""A shape that is not known ends in a message whose `prepare` function reads it rightly. Healthy data passes."""

import json

import pytest
from test_data_shapes import ADD, chat, examples
from test_known_shapes import described
from test_readers import json_lines, pairs

from tuneproof.cli.examples import layout_of
from tuneproof.data.columns import Columns
from tuneproof.data.shapes.description import describe
from tuneproof.errors import InputError

TAGGED = {"words": ["to", "the", "Alps"], "tags": ["O", "O", "LOC"]}
REVIEWED = [{"text": "a", "topic": "x", "answer": "accept"}, {"text": "b", "topic": "y", "answer": "reject"}]


def advised(rows, **columns):
    """Returns the examples that the function in the refusal gives."""
    with pytest.raises(InputError, match="`prepare = ") as refusal:
        examples(*rows, lists_are_references=True, **columns)
    exec(str(refusal.value).partition("in rows.py: ")[2], names := {})
    return examples(*filter(None, map(names["shape"], rows)))


@pytest.mark.parametrize(
    ("rows", "columns", "expected"),
    [
        (REVIEWED, {}, [("a", "x")]),
        (REVIEWED, {"answer": "topic"}, [("a", "x")]),
        ([TAGGED] * 2, {"prompt": "words", "answer": "tags"}, [("to the Alps", "O O LOC")] * 2),
        ([TAGGED] * 2, {"template": "Tag {words}", "answer": "tags"}, [("to the Alps", "O O LOC")] * 2),
        ([TAGGED | {"text": "to the Alps!?"}], {"answer": "tags"}, [("to the Alps", "O O LOC")]),
        ([{"text": "to the Alps", "label": TAGGED["tags"]}] * 3, {}, [("to the Alps", "O O LOC")] * 3),
        ([{"input": "q", "target": {"no": 0, "yes": 1}}], {}, [("q\nA. no\nB. yes", "B")]),
        ([{"prompt": [chat("u")], "answer": "a"}], {}, [("u", "a")]),
    ],
)
def test_the_function_in_the_message_reads_the_rows_rightly(rows, columns, expected):
    assert pairs(advised(rows, **columns)) == expected


def test_tool_schemas_under_another_name_are_pointed_to(tmp_path):
    row = {"question": [chat("u")], "apis": [ADD]}
    assert advised([row])[0].tools == ({"type": "function", "function": ADD},)
    assert "'apis' holds tool schemas" in described(tmp_path, row, prompt="question.0")


@pytest.mark.parametrize(
    "row",
    [
        {"Category": "Art", "Question": "q", "Sample Answer": "a"},
        {"category": "Art", "question": "q", "Antwort": "a"},
        {"category": "Art", "text": "q", "ground_truth": "a"},
        {"label": "easy", "question": "q", "expectedOutput": "a"},
    ],
)
def test_a_category_does_not_beat_a_column_that_could_be_the_answer(row):
    with pytest.raises(InputError, match="could be the answer"):
        examples(row)
    assert pairs(examples(row, answer=list(row)[-1])) == [("q", "a")]


@pytest.mark.parametrize(
    ("row", "columns", "answer"),
    [
        ({"id": 1, "question": "q", "category": "Art", "created_at": "May"}, {}, "Art"),
        ({"text": "q", "label": 1, "label_text": "good", "response_time": 3}, {}, "1"),
        ({"id": 1, "text": "q", "answer": "reject"}, {}, "reject"),
        (REVIEWED[1], {"answer": "answer"}, "reject"),
        (REVIEWED[0], {"answer": "topic", "filter": {"answer": {"one_of": ["accept"]}}}, "x"),
        ({"text": "q", "output": {"toxic": 1, "spam": 1}}, {}, '{"toxic": 1, "spam": 1}'),
        ({"question": "French capital?", "answer": ["Paris", "paris"]}, {}, "Paris"),
    ],
)
def test_healthy_rows_raise_no_doubt(row, columns, answer):
    assert {example.answer for example in examples(*[row] * 3, lists_are_references=True, **columns)} == {answer}


def test_a_text_beside_the_rows_and_a_gold_that_never_varies_are_mentioned(tmp_path):
    rows = [{"input": f"q{number}", "target": "todo"} for number in range(10)]
    (file := tmp_path / "a.json").write_text(json.dumps({"preamble": "Be brief.", "items": rows}))
    said = str(describe(layout_of(file, Columns())))
    assert "unused: preamble" in said and "'todo' in every row" in said
    (file := tmp_path / "a.jsonl").write_text(json_lines([*rows * 30, {"input": "q", "target": "done"}]))
    assert not describe(layout_of(file, Columns())).warnings

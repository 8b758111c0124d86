"""The table of shapes: no column is dropped or displaced in silence, and what the release read rightly is unchanged."""

import csv
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from test_data_files import workbook
from test_data_shapes import ADD, chat, example_of, examples
from test_readers import json_lines, pairs, read

from harness import invoke
from tuneproof.cli.examples import layout_of
from tuneproof.data.columns import Columns
from tuneproof.data.example import Example, ToolCall
from tuneproof.data.shapes.description import describe
from tuneproof.data.shapes.known import SHAPES
from tuneproof.data.shapes.rows.preferences import replies
from tuneproof.errors import InputError
from tuneproof.stages.freezing import SplitSource
from tuneproof.workers.runner import run_stage
from tuneproof.workflow.cautions import warn
from tuneproof.workflow.rounds import Rounds

RELEASED = [json.loads(line) for line in Path(__file__).with_name("released.jsonl").read_text("utf-8").splitlines()]
"""Each line has a file, a task's keys, and the examples that the reader of release 0.1 made of them."""
ASKED, SAID = {"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}
WORSE = {"role": "assistant", "content": "b"}
HUMAN, GPT = {"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}
THOUGHT = "<think>\nhm\n</think>\n\na"
LISTED = "user: q\nA. x\nB. y"
HISTORY = "user: h | assistant: i | user: q"
PASSAGE = "user: c\n\nq"


def shown(example):
    return " | ".join(f"{turn.role}: {turn.content}" for turn in example.messages)


def described(tmp_path, *rows, **columns):
    (file := tmp_path / "data.jsonl").write_text(json_lines(rows))
    return str(describe(layout_of(file, Columns(**columns)))).removeprefix(f"{file} is read as ")


SUPERVISED = {
    "a category beside a reply": ({"messages": [ASKED, SAID], "category": "Chat"}, "user: q", "a"),
    "a category beside ShareGPT": ({"conversations": [HUMAN, GPT], "category": "Chat"}, "user: q", "a"),
    "a label that is the reply": ({"messages": [ASKED, SAID], "label": "a"}, "user: q", "a"),
    "a label without a reply": ({"messages": [ASKED], "label": True}, "user: q", "true"),
    "Jeopardy": ({"question": "q", "category": "Art", "answer": "a"}, "user: q", "a"),
    "UltraChat": ({"prompt": "q", "prompt_id": "7", "messages": [ASKED, SAID]}, "user: q", "a"),
    "a rendered copy": ({"conversations": [HUMAN, GPT], "text": "<user>q<bot>a"}, "user: q", "a"),
    "Dolly": ({"instruction": "q", "context": "c", "response": "a", "category": "qa"}, PASSAGE, "a"),
    "Dolly without a context": ({"instruction": "q", "context": "", "response": "a"}, "user: q", "a"),
    "SQuAD": ({"context": "c", "question": "q", "answers": {"text": ["a"], "answer_start": [0]}}, PASSAGE, "a"),
    "SQuAD's own file": (
        {"title": "t", "paragraphs": [{"context": "c", "qas": [{"question": "q", "answers": [{"text": "a"}]}]}]},
        PASSAGE,
        "a",
    ),
    "BoolQ": ({"question": "q", "passage": "c", "answer": True}, PASSAGE, "true"),
    "a history": ({"instruction": "q", "input": "", "output": "a", "history": [["h", "i"]]}, HISTORY, "a"),
    "a history as JSON text": ({"instruction": "q", "output": "a", "history": '[["h", "i"]]'}, HISTORY, "a"),
    "Alpaca without an input": ({"instruction": "q", "output": "a", "system": "s"}, "system: s | user: q", "a"),
    "OpenOrca": ({"id": "1", "system_prompt": "s", "question": "q", "response": "a"}, "system: s | user: q", "a"),
    "ms-swift's query": (
        {"system": "s", "query": "q", "response": "a", "history": [["h", "i"]]},
        f"system: s | {HISTORY}",
        "a",
    ),
    "ms-swift's ShareGPT": (
        {"system": "s", "conversation": [{"human": "h", "assistant": "i"}, {"human": "q", "assistant": "a"}]},
        f"system: s | {HISTORY}",
        "a",
    ),
    "parts with a value": (
        {"messages": [turn | {"content": [{"type": "text", "value": turn["content"]}]} for turn in (ASKED, SAID)]},
        "user: q",
        "a",
    ),
    "Anthropic's system blocks": (
        {"system": [{"type": "text", "text": "s"}], "messages": [ASKED, SAID]},
        "system: s | user: q",
        "a",
    ),
    "Gemini": (
        {
            "systemInstruction": {"parts": [{"text": "s"}]},
            "contents": [{"role": "user", "parts": [{"text": "q"}]}, {"role": "model", "parts": [{"text": "a"}]}],
        },
        "system: s | user: q",
        "a",
    ),
    "turns as pandas writes them": ({"messages": str([ASKED, SAID])}, "user: q", "a"),
    "turns as JSON text": ({"prompt": json.dumps([ASKED]), "completion": json.dumps([SAID])}, "user: q", "a"),
    "a completion that repeats the prompt": ({"prompt": "q", "completion": [ASKED, SAID]}, "user: q", "a"),
    "MMLU": ({"question": "q", "subject": "art", "choices": ["x", "y"], "answer": 0}, LISTED, "A"),
    "MMLU-Pro": ({"question": "q", "options": ["x", "y"], "answer": "B", "category": "art"}, LISTED, "B"),
    "a column an option": ({"Question": "q", "A": "x", "B": "y", "Answer": "B"}, LISTED, "B"),
    "numbered options": ({"question": "q", "option_1": "x", "option_2": "y", "answer": 2}, LISTED, "B"),
    "HellaSwag": ({"ctx": "q", "endings": ["x", "y"], "label": "0"}, LISTED, "A"),
    "RACE": (
        {"article": "c", "question": "q", "options": ["x", "y"], "answer": "B"},
        "user: c\n\nq\nA. x\nB. y",
        "B",
    ),
    "ARC on the hub": (
        {"question": "q", "choices": {"text": ["x", "y"], "label": ["A", "B"]}, "answerKey": "B"},
        LISTED,
        "B",
    ),
    "ARC's own file": (
        {
            "question": {"stem": "q", "choices": [{"text": "x", "label": "1"}, {"text": "y", "label": "2"}]},
            "answerKey": "2",
        },
        LISTED,
        "B",
    ),
    "verl with a category": (
        {"prompt": [ASKED], "category": "maths", "reward_model": {"ground_truth": "a"}},
        "user: q",
        "a",
    ),
    "a summary": ({"article": "q", "summary": "a"}, "user: q", "a"),
    "a revision": ({"instruction": "q", "revision": "a"}, "user: q", "a"),
    "a generation": ({"prompt": "q", "generation": "a"}, "user: q", "a"),
    "CAMEL": ({"message_1": "q", "message_2": "a"}, "user: q", "a"),
}
EARLIER = [{"role": "user", "content": "h"}, {"role": "assistant", "content": "i"}]
PREFERENCES = {
    "LLaMA-Factory's ShareGPT": (
        {"conversations": [HUMAN], "chosen": GPT, "rejected": GPT | {"value": "b"}},
        "user: q",
    ),
    "axolotl's single turns": ({"messages": [ASKED], "chosen": SAID, "rejected": WORSE}, "user: q"),
    "Argilla": ({"instruction": "q", "chosen_response": "a", "rejected_response": "b"}, "user: q"),
    "Intel's Orca": ({"system": "s", "question": "q", "chosen": "a", "rejected": "b"}, "system: s | user: q"),
    "a category": ({"prompt": "q", "chosen": "a", "rejected": "b", "category": "Chat"}, "user: q"),
    "ms-swift": ({"messages": [ASKED, SAID], "rejected_response": "b"}, "user: q"),
    "ms-swift's turns": ({"messages": [ASKED, SAID], "rejected_messages": [ASKED, WORSE]}, "user: q"),
    "ShareGPT with a rejected text": ({"conversations": [HUMAN, GPT], "rejected_response": "b"}, "user: q"),
    "UltraFeedback": (
        {"prompt": "q", "chosen": [ASKED, SAID], "rejected": [ASKED, WORSE], "messages": [ASKED, SAID]},
        "user: q",
    ),
    "more turns than the prompt": (
        {"prompt": "h", "chosen": [*EARLIER, ASKED, SAID], "rejected": [*EARLIER, ASKED, WORSE]},
        HISTORY,
    ),
    "OpenAI": (
        {"input": {"messages": [ASKED]}, "preferred_output": [SAID], "non_preferred_output": [WORSE]},
        "user: q",
    ),
    "HH-RLHF": (
        {
            key: f"\n\nHuman: h\n\nAssistant: i\n\nHuman: q\n\nAssistant: {reply}"
            for key, reply in (("chosen", "a"), ("rejected", "b"))
        },
        HISTORY,
    ),
    "a transcript as the prompt": (
        {"prompt": "\n\nHuman: h\n\nAssistant: i\n\nHuman: q\n\nAssistant:", "chosen": " a", "rejected": " b"},
        HISTORY,
    ),
    "trl's implicit prompt": ({"chosen": "The mark is a", "rejected": "The mark is b"}, "user: The mark is"),
}


@pytest.mark.parametrize("name", SUPERVISED)
def test_a_shape_gives_each_column_its_part(name):
    row, prompt, answer = SUPERVISED[name]
    example = example_of(row)
    assert (shown(example), example.answer, example.target) == (prompt, answer, answer)


@pytest.mark.parametrize("name", PREFERENCES)
def test_a_preference_shape_gives_the_prompt_and_both_replies(name):
    row, prompt = PREFERENCES[name]
    example = example_of(row)
    assert (shown(example), example.answer, replies(example, "rejected")) == (prompt, "a", ("a", "b"))


def test_every_shape_in_the_table_is_reached_and_none_of_these_rows_is_warned_of(tmp_path):
    texts = [described(tmp_path, row) for row, *_ in (*SUPERVISED.values(), *PREFERENCES.values())]
    assert {text.partition(".\n")[0] for text in texts} == {shape.name for shape in SHAPES if not shape.refusal}
    assert [text for text in texts if "warning" in text] == []


@pytest.mark.parametrize("case", RELEASED, ids=[case["about"] for case in RELEASED])
@pytest.mark.parametrize("lists_are_references", [False, True])
def test_what_the_release_read_rightly_reads_the_same(tmp_path, case, lists_are_references):
    found = read(tmp_path / case["name"], case["file"], **case["keys"], lists_are_references=lists_are_references)
    assert found == [Example.model_validate(example) for example in case["examples"]]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": [ASKED, SAID], "label": "spam"}, 'Choose with `answer = "label"` or `answer = "messages"`'),
        ({"messages": [ASKED, SAID], "label": 1}, "keep the good ones with `filter`"),
        ({"prompt": "q", "chosen": "a", "rejected": "b", "label": 1}, "could be the answer"),
        ({"text": "q", "response": "a", "category": "cards"}, "could be the answer"),
        ({"instruction": "q", "input": "", "output": ["a", "b"]}, 'or `answer = "output.0"`'),
        ({"prompt": "other", "messages": [ASKED, SAID]}, "could be the prompt"),
        ({"question": "q", "choices": ["x", "y", "z"], "answer": 1}, "Say which with `answer_is`"),
        ({"messages": [ASKED, SAID], "label": False}, "'label' is false in every row"),
        ({"messages": [ASKED, SAID | {"weight": 0}]}, "row 1: every reply has the weight 0"),
        ({"messages": [ASKED, SAID | {"weight": 0.5}]}, "has the weight '0.5'"),
        ({"messages": [{"role": "user", "content": [{"type": "text", "body": "q"}]}]}, "a text part has no `text`"),
        ({"messages": [ASKED | {"content": "<image>q"}], "images": ["a.png"]}, "'images': .* Set `images = true`"),
        ({"messages": [ASKED | {"content": "<audio>q"}], "audios": ["a.wav"]}, "'audios': .* Only text and images"),
        ({"instruction": "<video>q", "output": "a", "videos": ["a.mp4"]}, "'videos': .* Only text and images"),
        ({"chosen": "yes", "rejected": "no"}, "start differently, so there is no prompt"),
        ({"segments": [{"label": True, "text": "<s>q"}]}, "template-free segments are not read"),
        ({"input_ids": [1, 2], "labels": [1, 2]}, "token ids are not read"),
    ],
)
def test_a_doubt_is_a_question_and_what_cannot_be_read_is_refused(row, message):
    with pytest.raises(InputError, match=message):
        example_of(row, lists_are_references=True)


def test_each_answer_to_the_question_about_a_label_works():
    rows = [{"messages": [ASKED, SAID], "label": 1}, {"messages": [ASKED, WORSE], "label": 0}]
    assert pairs(examples(*rows, answer="label")) == [("q", "1"), ("q", "0")]
    assert pairs(examples(*rows, answer="messages")) == [("q", "a"), ("q", "b")]
    assert pairs(examples(*rows, filter={"label": {"one_of": ["1"]}})) == [("q", "a")]


@pytest.mark.parametrize(
    "row",
    [
        lambda reply, is_good: {"messages": [ASKED, SAID | {"content": reply}], "label": is_good},
        lambda reply, is_good: {"prompt": "q", "completion": reply, "label": str(is_good).upper()},
        lambda reply, is_good: {"instruction": "q", "input": "", "output": reply, "kto_tag": is_good},
    ],
)
def test_replies_that_are_rated_bad_are_left_out_and_counted(tmp_path, row):
    rows = [row("b", False), row("a", True), row("c", False)]
    assert [(example.place, example.answer) for example in examples(*rows)] == [("row 2", "a")]
    assert "left out: line 1 and 1 more, because '" in described(tmp_path, *rows)


@pytest.mark.parametrize(
    "reply",
    [
        SAID | {"reasoning_content": "hm"},
        SAID | {"thinking": "hm", "reasoning": None},
        SAID | {"content": [{"type": "thinking", "thinking": "hm"}, {"type": "text", "text": "a"}]},
        SAID | {"content": THOUGHT, "reasoning_content": "hm"},
    ],
)
def test_reasoning_is_taught_and_is_no_part_of_the_gold(reply):
    example = example_of({"messages": [ASKED, reply]})
    assert (example.answer, example.target) == ("a", THOUGHT)


def test_init_leaves_room_for_the_reasoning_in_its_data(tmp_path, monkeypatch):
    monkeypatch.setattr("tuneproof.cli.init._duration", lambda pipeline: "")
    rows = [{"messages": [ASKED | {"content": f"q{n}"}, SAID | {"thinking": "hm"}]} for n in range(5)]
    (tmp_path / "a.jsonl").write_text(json_lines(rows))
    invoke("init", tmp_path, "--data", tmp_path / "a.jsonl")
    assert "\nthinking = true\n" in (tmp_path / "pipeline.toml").read_text()


ANTHROPIC_CALL = {"type": "tool_use", "id": "1", "name": "add", "input": {"a": 1}}
TOOL_ROWS = {
    "OpenAI's functions": {
        "functions": [ADD],
        "messages": [
            ASKED,
            {"role": "assistant", "function_call": {"name": "add", "arguments": '{"a": 1}'}},
            {"role": "function", "name": "add", "content": '{"sum": 2}'},
            SAID,
        ],
    },
    "Anthropic": {
        "tools": [{"name": "add", "input_schema": ADD["parameters"]}],
        "messages": [
            ASKED,
            {"role": "assistant", "content": [ANTHROPIC_CALL]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": '{"sum": 2}'}]},
            SAID,
        ],
    },
    "Gemini": {
        "tools": [{"functionDeclarations": [ADD]}],
        "contents": [
            {"role": "user", "parts": [{"text": "q"}]},
            {"role": "model", "parts": [{"functionCall": {"name": "add", "args": {"a": 1}}}]},
            {"role": "user", "parts": [{"functionResponse": {"name": "add", "response": {"sum": 2}}}]},
            {"role": "model", "parts": [{"text": "a"}]},
        ],
    },
    "ms-swift": {
        "tools": json.dumps([{"type": "function", "function": ADD}]),
        "messages": [
            ASKED,
            {"role": "tool_call", "content": '{"name": "add", "arguments": {"a": 1}}'},
            {"role": "tool_response", "content": '{"sum": 2}'},
            SAID,
        ],
    },
}


@pytest.mark.parametrize("name", TOOL_ROWS)
def test_tools_calls_and_results_in_any_dialect(name):
    example = example_of(TOOL_ROWS[name])
    assert (shown(example), example.answer) == ('user: q | assistant:  | tool: {"sum": 2}', "a")
    assert example.messages[1].tool_calls == (ToolCall(name="add", arguments={"a": 1}),)
    assert example.tools == ({"type": "function", "function": ADD},)


@pytest.mark.parametrize("mark", [{"weight": 0}, {"loss": False}, {"train": False}])
def test_a_reply_of_weight_zero_is_never_the_answer_and_stays_marked(mark):
    last = example_of({"messages": [ASKED, SAID, *chat("u2"), WORSE | mark]})
    assert (shown(last), last.answer) == ("user: q", "a")
    earlier = example_of({"messages": [ASKED, WORSE | mark, *chat("u2"), SAID]})
    assert [turn.is_taught for turn in Example.model_validate_json(earlier.line()).messages] == [True, False, True]
    assert earlier.id == example_of({"messages": [ASKED, WORSE, *chat("u2"), SAID]}).id


@pytest.mark.parametrize(
    "answer",
    [
        ["a", " b ", "a", ""],
        {"text": ["a", "a", "b"], "answer_start": [0, 0, 2]},
        [{"text": "a", "answer_start": 0}, {"text": "b", "answer_start": 2}],
        {"value": "a", "aliases": ["b", "a"], "normalized_value": "a"},
    ],
)
def test_a_list_of_answers_is_several_golds_only_for_a_text_grader(answer):
    example = example_of({"question": "q", "answer": answer}, lists_are_references=True)
    assert (example.references, example.target) == (("a", "b"), "a")
    assert example_of({"question": "q", "answer": answer}).references == (json.dumps(answer),)


@pytest.mark.parametrize(
    ("prompt", "reply", "kept"),
    [
        ('def f(x):\n    """Doubles."""\n', "    y = x * 2\n    return y\n", "    y = x * 2\n    return y"),
        ("def f(x):\n", "\n\treturn x\n", "\treturn x"),
        ("Finish the body.", "  if x:\n    go()", "  if x:\n    go()"),
        ("The sky is", " blue.\n Or grey.", "blue.\n Or grey."),
        ("Answer:", "   yes  ", "yes"),
    ],
)
def test_code_keeps_its_indentation_and_prose_loses_its_padding(prompt, reply, kept):
    turns = [ASKED | {"content": prompt}, SAID | {"content": reply}]
    for row in ({"prompt": prompt, "completion": reply}, {"messages": turns}):
        assert (example_of(row).answer, example_of(row).target) == (kept, kept)
    assert example_of({"prompt": prompt, "body": reply}, target="body").target == kept
    assert replies(example_of({"prompt": prompt, "chosen": reply, "rejected": reply}), "rejected") == (kept, kept)


SUMS = [("two", 2), ("three", 3), ("four", 4)]
COLOURS = [("grass", "green"), ("snow", "white")]


@pytest.mark.parametrize(
    ("rows", "kept"),
    [
        ([*SUMS, ("Total", 9)], SUMS),
        ([*SUMS, ("", ""), ("TOTAL:", "9.00")], SUMS),
        ([("kind", 0), ("rude", 1), ("calm", 0), ("Count", 3)], [("kind", 0), ("rude", 1), ("calm", 0)]),
        ([("map", 3), ("sorted", 6), ("any", 3), ("sum", 3)], None),
        ([("open", 4), ("range", 5), ("total", 2)], None),
        ([*SUMS, ("total", 5)], None),
        ([("kind", 0), ("rude", 1), ("total", 1)], None),
        ([*SUMS[:2], ("Total", 5), SUMS[2]], None),
        ([*SUMS[:2], ("total", 7), SUMS[2]], None),
        ([*SUMS, ("total", 4)], None),
        ([*SUMS, ("total", "Summe")], None),
        ([*SUMS, ("Give the total", 12)], None),
        ([*COLOURS, ("Total questions", 2)], COLOURS),
        ([*SUMS, ("Total", "(9)")], SUMS),
        ([*SUMS[:2], ("2 cats and 3 dogs in total", 5), SUMS[2]], None),
        ([*COLOURS, ("Count", 0), *COLOURS], None),
        ([*SUMS[:2], ("Average", 5), SUMS[2]], None),
        ([("bad", 1), ("good", 5), ("fine", 4), ("Average", 3)], None),
        ([("kind", 0), ("rude", 1), ("mean", 1)], None),
    ],
)
def test_a_row_of_totals_is_no_example_but_a_prompt_that_says_total_is(tmp_path, rows, kept):
    with (file := tmp_path / "a.csv").open("w", newline="") as text:
        csv.writer(text).writerows([("question", "answer"), *rows])
    for path in (file, workbook(tmp_path / "a.xlsx", Sheet=[("question", "answer"), *rows])):
        assert pairs(read(path)) == [(prompt, str(answer)) for prompt, answer in kept or rows]
        assert ("as a row of totals" in str(describe(layout_of(path, Columns())))) == bool(kept)


@pytest.mark.parametrize(
    ("row", "columns", "warning"),
    [
        ({"question": "q", "context": "c", "answer": "a"}, {"prompt": "question"}, "'context' is not used"),
        ({"question": "q", "choices": ["x", "y"], "answer": "none"}, {}, "name the column as `choices`"),
        ({"question": "q", "reasoning": "hm", "answer": "a"}, {}, "To teach it, write a `target`"),
        ({"question": "q", "cot": "hm", "output": "a"}, {}, "<think>{cot}</think>{output}"),
        ({"question": "<image>q", "image_path": "a.png", "answer": "a"}, {}, 'set `images = "image_path"`'),
        ({"question": "q", "system": "billing", "answer": "a"}, {}, "'system' is not used"),
        ({"question": "<image>q", "image": "a.png", "answer": "a"}, {}, "set `images = true`"),
        ({"messages": [ASKED, SAID], "answer": "x"}, {}, "'answer' takes the place of the last reply in 'messages'"),
        ({"prompt": "q", "chosen": "It is art.", "rejected": "b", "category": "art"}, {}, "'category' is the answer"),
        ({"question": {"body": "q"}, "answer": "a"}, {}, "read as JSON text. 'question.body' names a part"),
    ],
)
def test_what_is_likely_to_matter_and_is_not_used_gets_a_warning(tmp_path, row, columns, warning):
    assert warning in described(tmp_path, row, **columns).partition("warning: ")[2]


def test_a_system_column_that_the_task_replaces_gets_no_warning(tmp_path):
    assert "warning" not in described(tmp_path, {"instruction": "q", "system": "s", "output": "a"}, system="Mine.")


@pytest.mark.parametrize("answer", [[{"human": 2, "dog": 1}], {"role": "user", "value": "bob"}])
def test_extracted_json_that_resembles_a_turn_stays_json(answer):
    assert example_of({"prompt": "q", "answer": answer}).answer == json.dumps(answer)


def test_plan_and_run_say_once_what_is_passed_over(project, capsys):
    rows = "".join(f"see {n},{n},box {n},{n}\n" for n in range(1, 11))
    (file := project.folder / "sums.csv").write_text(f"question,answer,context,id\n{rows}Total,55,,\n")
    project.config["tasks"] = {"colours": {"train": file.name, "prompt": "question"}}
    warn(rounds := Rounds(project.file, project.results))
    plan = rounds.plan
    total, context = (said := capsys.readouterr().err).splitlines()
    assert total == f"warning: {file}: left out line 12, as a row of totals."
    assert context.startswith(f"warning: {file}: the column 'context' is not used.")
    shown = invoke("plan", project.file, "--results", project.results, "--json")
    assert shown.stderr == said and json.loads(shown.stdout)
    for stage in plan.data.values():
        run_stage(stage, project.heard)
    warn(Rounds(project.file, project.results))
    assert "warning" not in capsys.readouterr().err


def test_a_run_is_told_that_a_list_means_any_of_its_texts(project, capsys):
    (project.folder / "lists.jsonl").write_text(json_lines([{"text": "sort b a", "answer": ["a", "b"]}]))
    project.task.update(test="lists.jsonl")
    warn(Rounds(project.file, project.results))
    assert "lists.jsonl: any one text of a list in 'answer' is right" in capsys.readouterr().err


def test_a_grader_of_one_value_refuses_a_list_of_several(project):
    project.config["tasks"] = {"colours": {"test": "lists.jsonl", "grader": "number"}, "other": project.task}
    (file := project.folder / "lists.jsonl").write_text(json_lines([{"text": "see", "answer": ["4", "4.0"]}]))
    assert project.plan().pending()
    file.write_text(json_lines([{"text": "see", "answer": ["4", "5"]}]))
    with pytest.raises(InputError, match=r"line 1: the answer .* is a list, but the 'number' grader takes one"):
        project.plan()


NAMES = "question instruction input context system history answer output category label id choices text messages"


@given(st.sets(st.sampled_from(NAMES.split()), min_size=1))
def test_any_column_is_in_the_example_or_is_named_as_unused(tmp_path_factory, names):
    special = {"history": [["<history>", "i"]], "messages": [ASKED | {"content": "<messages>"}]}
    row = {name: special.get(name, f"<{name}>") for name in sorted(names)}
    try:
        example = example_of(row)
    except InputError as error:
        assert "`prompt = ...`" in str(error) or "`answer = ...`" in str(error)
        return
    unused = described(tmp_path_factory.getbasetemp(), row).partition("unused: ")[2].partition("\n")[0]
    assert {name for name in names if f"<{name}>" not in shown(example) + example.answer} == {*unused.split(", ")} - {
        ""
    }


@pytest.mark.extended
def test_the_commands_say_how_a_file_is_read(tmp_path, project, model, monkeypatch):
    rows = [
        {"id": n, "context": f"Box {n} is red.", "question": "Colour?", "answer": ["red", "crimson"]} for n in range(9)
    ]
    (file := tmp_path / "boxes.jsonl").write_text(json_lines(rows))
    expected = "boxes.jsonl is read as questions on a context. prompt: context, question; answer: answer, "
    listed = invoke("examples", file)
    assert [json.loads(line)["alternatives"] for line in listed.stdout.splitlines()] == [["crimson"]] * 9
    written = invoke("init", tmp_path / "p", "--data", file, "--model", model)
    monkeypatch.setattr("tuneproof.cli.check.for_trainers", lambda: "trl")  # So that nothing is rendered.
    monkeypatch.setenv("TUNEPROOF_ENVS", str(tmp_path / "envs"))
    project.task["test"] = str(file)
    checked = invoke("check", project.file, "--results", project.results)
    for text in (listed.stderr, written.stdout, checked.stdout):
        assert expected in " ".join(text.split()) and "  unused: id\n" in text
    assert "answer: answer, any of whose texts is right" in checked.stdout


@pytest.mark.parametrize(("grader", "golds"), [("exact", ("red", "blue")), ("json", ('["red", "blue"]',))])
def test_the_tasks_grader_decides_what_a_list_means(project, grader, golds):
    (project.folder / "lists.jsonl").write_text(json_lines([{"text": "see", "answer": ["red", "blue"]}]))
    project.task.update(test="lists.jsonl", grader=grader)
    (example,) = SplitSource.of(project.stage("data", "test")).layout().examples()
    assert example.references == golds

"""`prepare`: the user's own function rewrites the rows of any source, and only what it yields counts."""

import gzip
import json
import tomllib

import pytest
from hypothesis import given
from test_data_files import NESTED, parquet, workbook
from test_readers import json_lines

from harness import SFT, invoke
from tuneproof.data.example import read_examples
from tuneproof.data.formats.prepared import as_json
from tuneproof.errors import InputError
from tuneproof.stages.freezing import SplitSource
from tuneproof.workflow.cautions import warn
from tuneproof.workflow.rounds import Rounds

ROWS = [{"Msg": f"note {n}", "Team": ["red", "blue"][n % 2], "ok": "no" if n == 1 else "yes"} for n in range(12)]
SHAPE = """if row["ok"] == "yes":
    return {"prompt": row["Msg"], "answer": row["Team"]}"""


def function(folder, body, name="rows"):
    lines = "".join(f"    {line}\n" for line in body.splitlines())
    (folder / f"{name}.py").write_text(f"import os, random\ndef shape(row):\n{lines}")
    return f"{folder / name}.py:shape"


def printed(file, prepare):
    result = invoke("examples", file, "--prepare", prepare)
    lines = map(json.loads, result.stdout.splitlines())
    return [(line["messages"][-1]["content"], line["answer"]) for line in lines], result.stderr


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet", "xlsx"])
def test_any_file_is_prepared_and_what_is_left_out_is_said(tmp_path, suffix):
    cells = [list(ROWS[0]), *(list(row.values()) for row in ROWS)]
    (tmp_path / "a.csv").write_text("".join(",".join(line) + "\n" for line in cells))
    (tmp_path / "a.jsonl").write_text(json_lines(ROWS))
    parquet(tmp_path / "a.parquet", ROWS)
    workbook(tmp_path / "a.xlsx", Sheet=cells)
    found, said = printed(tmp_path / f"a.{suffix}", function(tmp_path, SHAPE))
    assert found == [(row["Msg"], row["Team"]) for row in ROWS if row["ok"] == "yes"]
    assert "left out: " in said and "`prepare` gave None" in said


@pytest.mark.parametrize("content", ["Msg\nHi; you\nBye\n", "Notes, May\n\nMsg|n\nHi; you|1\nBye|2\n"])
def test_a_header_of_unknown_names_is_found(tmp_path, content):
    (file := tmp_path / "a.csv").write_text(content)
    assert printed(file, function(tmp_path, "return {'text': row['Msg']}"))[0] == [("Hi; you", ""), ("Bye", "")]


@given(NESTED)
def test_any_row_reaches_the_function_as_it_is(value):
    assert json.loads(as_json({"x": value})) == {"x": value}


def test_a_number_that_is_handed_on_stays_as_typed(tmp_path):
    (file := tmp_path / "a.jsonl").write_text('{"q": "a\u2028b", "x": 18.50}\n')
    body = 'return {"prompt": row["q"] + str(row["x"] * 2), "answer": row["x"]}'
    assert printed(file, function(tmp_path, body))[0] == [("a\u2028b37.0", "18.50")]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("return row['nothing']", r"rows\.py:shape failed on \S*a\.jsonl, line 250: KeyError: 'nothing' \(line 4\)"),
        ("return [row]", r"a\.jsonl, line 250: .*returned a list"),
        ("return {'prompt': {1, 2}}", r"a\.jsonl, line 250: .*holds a set"),
        ("return {'prompt': ''}", r"a\.jsonl, line 250: the prompt in column 'prompt' is empty"),
        ("os._exit(1)", r"ended its process on \S*a\.jsonl, line \d+\..* to line 300"),
    ],
)
def test_an_error_names_the_users_own_file_and_line(tmp_path, fault, message):
    (file := tmp_path / "a.jsonl").write_text(json_lines({"n": n} for n in range(1, 301)))
    with pytest.raises(InputError, match=message):
        printed(file, function(tmp_path, f"if row['n'] == 250:\n    {fault}\nreturn {{'prompt': row['n']}}"))


def test_random_choices_depend_on_the_row_alone(tmp_path):
    name = function(tmp_path, "return {'prompt': row['Msg'], 'answer': [random.random(), *set('abcdefgh'), 0]}")
    (tmp_path / "a.jsonl").write_text(json_lines(ROWS))
    (tmp_path / "b.jsonl").write_text(json_lines(ROWS[::-1]))
    found = printed(tmp_path / "a.jsonl", name)[0]
    assert found == printed(tmp_path / "b.jsonl", name)[0][::-1]
    assert len(dict(found).values()) == len(set(dict(found).values()))


def test_only_what_it_yields_is_fingerprinted(project, capsys):
    (project.folder / "notes.jsonl").write_text(json_lines(ROWS))
    (mark := project.folder / "mark.txt").write_text("!")
    body = SHAPE.replace('row["Msg"]', f'row["Msg"] + open({str(mark)!r}).read()')
    function(project.folder, body)
    project.config["tasks"] = {"colours": {"train": "notes.jsonl", "prepare": "rows.py:shape", "test_size": 2}}
    warn(Rounds(project.file, project.results))
    assert "notes.jsonl: left out line 2, because `prepare` gave None" in capsys.readouterr().err
    project.run(kinds=["data"])
    assert all(example.prompt.endswith("!") for example in read_examples(project.stage("data", "train").folder))
    function(project.folder, f"unused = 1\n{body}")
    assert not {"data train", "data test"} & project.todo()
    mark.write_text("?")
    assert {"data train", "data test"} <= project.todo()


@pytest.mark.extended
def test_it_serves_every_kind_of_source_and_each_split(project):
    (folder := project.folder / "set").mkdir()
    (folder / "test.jsonl").write_text(json_lines({"question": f"set {n}", "answer": n} for n in range(3)))
    (project.folder / "own.jsonl").write_text(json_lines({"question": f"own {n}", "answer": n} for n in range(3)))
    for name in ("one", "two"):
        function(project.folder, f"return {{'prompt': '{name} ' + row['question'], 'answer': row['answer']}}", name)
    project.task.update(train={"generator": "chain_sum", "size": 20}, test={"dataset": "set"}, validation_size=2)
    project.task.update(prepare={"train": "one.py:shape", "test": "two.py:shape"})
    project.runs["sft"] = SFT | {"train": ["own.jsonl", "own.jsonl"]}
    project.run(kinds=["data"])
    for stage in project.plan().data.values():
        start = "two " if stage.label.split == "test" else "one "
        assert all(example.prompt.startswith(start) for example in read_examples(stage.folder))
        assert "prepared" not in SplitSource.of(stage).name


def test_init_writes_a_pipeline_that_prepares_a_compressed_file(tmp_path, model):
    (file := tmp_path / "notes.jsonl.gz").write_bytes(gzip.compress(json_lines(ROWS).encode()))
    name = function(tmp_path, SHAPE)
    written = invoke("init", tmp_path / "p", "--data", file, "--prepare", name, "--model", model)
    task = tomllib.loads((tmp_path / "p" / "pipeline.toml").read_text())["tasks"]["notes"]
    assert (task["train"], task["prepare"]) == ("../notes.jsonl.gz", "../rows.py:shape")
    assert "cannot run" not in written.stdout

"""Data counts by the examples that were read, and not by the bytes of its files."""

import codecs
import csv
import io
import json
import tempfile
from pathlib import Path

import pandas
import pytest
from huggingface_hub import constants
from hypothesis import given, settings
from hypothesis import strategies as st

from harness import SFT, Heard, invoke
from tuneproof.data.example import read_examples
from tuneproof.data.formats import generators
from tuneproof.data.shapes.layout import ColumnLayout
from tuneproof.errors import InputError
from tuneproof.planning.planner import expand
from tuneproof.planning.resolve import outlines
from tuneproof.stages.scratch import Scratch
from tuneproof.workers.runner import run_stage
from tuneproof.workflow import prepare
from tuneproof.workflow.launch import Launch
from tuneproof.workflow.rounds import Rounds

EVALUATIONS = {f"eval {run}" for run in ("base", "sft", "grpo", "opd")}


def rewrite(file, change):
    file.write_bytes(change(file.read_bytes().replace(b"\r\n", b"\n")))


def examples_digest(project, split="train"):
    stages = expand(project.file, project.results).data.values()
    return next(stage.recipe.examples for stage in stages if stage.label.split == split)


def test_blank_lines_marks_and_line_ends_rerun_nothing_and_add_no_record(trained):
    records = set((trained.published / "records").iterdir())
    rewrite(trained.folder / "train.csv", lambda data: codecs.BOM_UTF8 + data.replace(b"\n", b"\r\n\r\n"))
    rewrite(trained.folder / "test.csv", lambda data: data.decode().replace("\n", "\r").encode("utf-16"))
    assert trained.todo() == set()
    trained.run()
    assert set((trained.published / "records").iterdir()) == records


def test_the_format_and_the_order_of_columns_do_not_count_but_every_column_does(project):
    table, before = pandas.read_csv(project.folder / "train.csv"), examples_digest(project)
    writers = {
        "a.parquet": table.to_parquet,
        "a.xlsx": lambda path: table.to_excel(path, index=False),
        "a.json": lambda path: table.to_json(path, orient="records", indent=2),
        "a.jsonl": lambda path: table.to_json(path, orient="records", lines=True),
        "a.tsv": lambda path: table.iloc[:, ::-1].to_csv(path, sep="\t", index=False),
    }
    for name, write in writers.items():
        write(project.folder / name)
        project.task["train"] = name
        assert examples_digest(project) == before, name
    for changed in (table.assign(weight=1), table.iloc[::-1]):
        changed.to_csv(project.folder / "a.tsv", sep="\t", index=False)
        assert examples_digest(project) != before


CELLS = st.text('ab ,"\n', max_size=4).map(lambda text: f"x{text}x")


@settings(max_examples=15)
@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=4), st.sampled_from(["\r\n", "\r", "\n"]), st.booleans())
def test_two_files_have_one_digest_just_when_they_hold_the_same_rows(rows, line_end, is_edited):
    with tempfile.TemporaryDirectory() as name:
        folder, found = Path(name), []
        (folder / "test.csv").write_text("text,label\nheld,out\n")
        edited = [*rows[:-1], (rows[-1][0], f"{rows[-1][1]}!")]
        for content, end, blank in [(rows, "\n", []), (edited if is_edited else rows, line_end, [[]])]:
            csv.writer(text := io.StringIO(), lineterminator="\n").writerows([("text", "label"), *blank, *content])
            (folder / "train.csv").write_bytes(text.getvalue().replace("\n", end).encode())
            task = '[tasks.t]\ntrain = "train.csv"\ntest = "test.csv"'
            (folder / "pipeline.toml").write_text(f'model = "owner/model@{"0" * 40}"\ndevice = "cpu"\n{task}')
            found.append(list(expand(folder / "pipeline.toml", folder / "results").data))
    assert (found[0] != found[1]) == is_edited


def test_an_edited_test_answer_is_scored_again_and_retrains_nothing(trained):
    rewrite(trained.folder / "test.csv", lambda data: data.replace(b",red", b",blue", 1))
    assert trained.todo() == {"data test"} | EVALUATIONS
    assert "examples changed" in invoke("plan", trained.file, "--results", trained.results).stdout


def test_a_new_test_prompt_retrains_only_if_it_takes_a_training_row(trained):
    rewrite(trained.folder / "test.csv", lambda data: data + b"see a red red red cat,red\n")
    assert trained.todo() == {"data test", "data train"} | EVALUATIONS
    training_row = (trained.folder / "train.csv").read_bytes().splitlines()[1]
    rewrite(trained.folder / "test.csv", lambda data: data + training_row + b"\n")
    assert {"train sft", "train grpo", "train opd"} <= trained.todo()


@pytest.mark.parametrize("keys", [{}, {"test_limit": 3, "validation_size": 4, "limit": 20}])
def test_the_answers_of_held_out_rows_have_no_say_in_training(project, keys):
    del project.task["test"]
    project.task.update(keys)
    run_stage(stage := project.stage("data", "test"), Heard())
    before, table = examples_digest(project), pandas.read_csv(project.folder / "train.csv")
    table.loc[table["text"].isin([example.prompt for example in read_examples(stage.folder)]), "category"] = "grey"
    table.to_csv(project.folder / "train.csv", index=False)
    assert examples_digest(project) == before and examples_digest(project, "test") != stage.recipe.examples


def test_messages_name_todays_lines_after_a_split_was_frozen(project, tmp_path):
    (project.folder / "test.csv").write_text("text,category\na red cat,1\na blue cat,blue\n")
    project.run(kinds=["data"])
    rewrite(project.folder / "test.csv", lambda data: data.replace(b"\n", b"\n\n\n"))
    project.task["grader"] = "number"
    with pytest.raises(InputError, match="line 7: the 'number' grader cannot read"):
        project.plan()
    project.task["grader"] = "exact"
    assert project.todo() == {"eval base"}
    launch = Launch(Scratch(tmp_path / "scratch"), lambda: Rounds(project.file, project.results))
    launch.start()
    assert prepare.main(launch.scratch) == 0
    launch.outputs()
    stored = read_examples(project.stage("data", "test").folder)
    assert [example.place for example in stored] == ["line 4", "line 7"] and stored[-1].place == "line 7"


@pytest.mark.parametrize("keys", [{}, {"limit": 1000}], ids=["one pass", "two passes"])
def test_after_planning_only_an_edit_of_the_examples_is_refused(project, keys):
    project.task.update(keys)
    test, train = project.plan().data.values()
    for name in ("test.csv", "train.csv"):
        rewrite(project.folder / name, lambda data: data + b"\n")
    run_stage(test, Heard())
    rewrite(project.folder / "train.csv", lambda data: data.replace(b",red", b",blue", 1))
    with pytest.raises(InputError, match=r"train\.csv changed after this run was planned"):
        run_stage(train, Heard())
    assert not train.receipt()


def test_a_slow_source_is_read_again_only_when_it_or_its_keys_change(project, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", tmp_path / "notes")
    monkeypatch.setattr(outlines, "SLOW_SECONDS", 0)
    project.runs["sft"] = SFT
    before, reads, examples = examples_digest(project), [], ColumnLayout.examples
    monkeypatch.setattr(ColumnLayout, "examples", lambda *arguments: reads.append(1) or examples(*arguments))
    assert examples_digest(project) == before and not reads
    assert not any("cat" in note.read_text() for note in (tmp_path / "notes").glob("*/*"))
    project.task["system"] = "Be brief."
    assert (with_system := examples_digest(project)) != before
    rewrite(project.folder / "train.csv", lambda data: data.replace(b",red", b",blue", 1))
    assert examples_digest(project) not in (before, with_system)


def test_tasks_with_one_test_set_share_the_digest_of_its_rows(project):
    project.config["tasks"] |= {"told": project.task | {"system": "Be brief."}, "other": {"train": "train.csv"}}
    plain, told, other = (stage.recipe for stage in project.plan().data.values() if stage.label.split == "test")
    assert plain.rows == told.rows != other.rows and plain.examples != told.examples


def test_a_generator_that_does_not_repeat_itself_is_frozen_as_it_was_planned(project, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", tmp_path / "notes")
    rows = ([("item 1", {"question": f"{number}?", "answer": "1"})] for number in range(100))
    monkeypatch.setattr(generators, "generated_rows", lambda source: next(rows))
    project.task["test"] = {"generator": "chain_sum"}
    run_stage(stage := project.stage("data", "test"), Heard())
    assert [example.prompt for example in read_examples(stage.folder)] == ["0?"]
    assert json.loads((stage.folder / "recipe.json").read_text())["source"]["generator"] == "chain_sum"

import csv
import json
import os
import shutil
import signal
import subprocess
import sys
import threading

import pandas as pd
import pytest

import tiny
from chat_server import rightly, saying, serve_chat
from harness import SFT, Project, flip_a_byte, invoke, snapshot
from serving import KEY, serve
from tuneproof.data.example import read_examples
from tuneproof.errors import InputError
from tuneproof.workers.rollouts import batches
from tuneproof.workers.rollouts.collector import RolloutCollector

pytestmark = pytest.mark.usefixtures("workers_here")
TEXTS = [text for text, _ in tiny.ROWS[::5]]


def predict(project, run, file, *flags, output=None):
    output = output or file.with_name(f"{run} on {file.name}")
    return invoke("predict", run, file, "--output", output, "--results", project.results, *flags), output


def new_file(project, rows, name="new.jsonl"):
    (path := project.folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def replies(project, run, rows, *flags):
    result, output = predict(project, run, new_file(project, rows), *flags)
    assert result.exit_code == 0, result.stderr
    written = list(map(json.loads, output.read_text().splitlines()))
    output.unlink()
    assert [{key: value for key, value in row.items() if key != "reply"} for row in written] == rows
    return [row["reply"] for row in written]


def evaluation(project, run):
    return next(stage for stage in project.plan().stages() if (stage.recipe.kind, stage.label.run) == ("eval", run))


def scored(project, run):
    lines = (evaluation(project, run).folder / "completions.jsonl").read_bytes().splitlines()
    return [json.loads(line)["completion"] for line in lines]


def items(project, without="category"):
    """The test items' rows without their answers, in the order in which they were scored."""
    examples = read_examples(evaluation(project, "base").inputs["data"])
    return [{key: value for key, value in example.row.items() if key != without} for example in examples]


@pytest.fixture(scope="module")
def _rivals(tmp_path_factory, model):
    project = Project(tmp_path_factory.mktemp("rivals") / "demo", model)
    project.task.update(system="paint", template="find {text}", answer="category", baseline=["words", "majority"])
    project.runs["sft"] = SFT | {"steps": 12}
    project.run()
    shutil.copytree(project.stage("train", "sft").folder / "adapter", project.folder / "theirs")
    project.runs.update(
        seeded={"method": "prompt", "shots": 2, "prefill": "a", "template": "{text} {prompt}"},
        similar={"method": "prompt", "shots": 2, "shots_by": "similarity"},
        theirs={"method": "import", "adapter": "theirs"},
    )
    project.run()
    return project


@pytest.fixture
def rivals(_rivals, tmp_path):
    return _rivals.copy(tmp_path / "demo")


@pytest.mark.parametrize("run", ["sft", "base", "seeded", "similar", "theirs", "words"])
def test_the_test_items_get_the_replies_that_were_scored(rivals, run):
    before = snapshot(evaluation(rivals, run).folder)
    assert replies(rivals, run, items(rivals)) == scored(rivals, run)
    assert len(set(scored(rivals, run))) > 1 and (run == "base" or scored(rivals, run) != scored(rivals, "base"))
    assert snapshot(evaluation(rivals, run).folder) == before and not list(rivals.folder.glob(".*.tuneproof"))


@pytest.mark.extended
@pytest.mark.parametrize("flags", [[], ["--merge"]])
def test_an_imported_export_is_asked_as_it_was_scored(rivals, flags):
    assert invoke("export", "sft", rivals.folder / "shipped", *flags, "--results", rivals.results).exit_code == 0
    rivals.task["system"], rivals.config["runs"] = (
        "drop a cup",
        {"production": {"method": "import", "adapter": "shipped"}},
    )
    rivals.run()
    assert replies(rivals, "production", items(rivals)) == scored(rivals, "production") != scored(rivals, "base")


def test_every_row_comes_back_as_it_was(rivals):
    by_text = dict(zip((row["text"] for row in items(rivals)), scored(rivals, "sft"), strict=True))
    one, other = TEXTS[:2]
    rows = [[one, "x"], ["", "empty"], [other.replace(" ", "\r\n"), 'a;"b"'], [one, "x"], ["cat " * 200, "long"]]
    with (file := rivals.folder / "new.csv").open("w", newline="") as opened:
        csv.writer(opened, delimiter=";").writerows([["Text", "question"], *rows])
    result, output = predict(rivals, "sft", file)
    with output.open(newline="") as opened:
        header, *written = csv.reader(opened, delimiter=";")
    assert header == ["Text", "question", "reply"] and [row[:2] for row in written] == rows
    assert [row[2] for row in written] == [by_text[one], "", by_text[other], by_text[one], ""]
    assert "line 3: no reply, as there is no prompt" in result.stderr and "context" in result.stderr
    assert "answered 3 of 5 rows" in result.stdout


@pytest.mark.parametrize("suffix", ["tsv", "json", "xlsx", "parquet"])
def test_the_output_has_the_input_s_format(rivals, suffix):
    write, read, options = {
        "tsv": (pd.DataFrame.to_csv, pd.read_csv, {"sep": "\t"}),
        "json": (pd.DataFrame.to_json, pd.read_json, {"orient": "records"}),
        "xlsx": (pd.DataFrame.to_excel, pd.read_excel, {}),
        "parquet": (pd.DataFrame.to_parquet, pd.read_parquet, {}),
    }[suffix]
    write(pd.DataFrame(items(rivals)).assign(n=1.5), file := rivals.folder / f"new.{suffix}", **options)
    output = predict(rivals, "words", file)[1]
    assert read(output, **options).equals(read(file, **options).assign(reply=scored(rivals, "words")))


def test_what_cannot_be_labelled_says_why_before_a_model_loads(rivals, monkeypatch):
    monkeypatch.setattr("tuneproof.cli.predict.run_worker", lambda *_, **__: pytest.fail("a worker was started"))
    file, other = new_file(rivals, [{"text": "see"}]), new_file(rivals, [{"mine": 1}], "other.jsonl")
    (link := rivals.folder / "link.jsonl").symlink_to(file)
    taken, unnamed = (
        new_file(rivals, [{"text": "a"}, {"Reply": ""}], "a.jsonl"),
        new_file(rivals, [{"a": 1}], "b.jsonl"),
    )
    blank, empty = new_file(rivals, [{"text": " "}], "c.jsonl"), new_file(rivals, [], "d.jsonl")
    before = {path: path.read_bytes() for path in rivals.folder.glob("*.jsonl")}
    for run, source, output, why in [
        ("sft", file, link, "is the input"),
        ("sft", file, other, "is there already"),
        ("sft", file, file.with_suffix(".csv"), "End its name in .jsonl"),
        ("sft", taken, None, "has a column 'Reply' already.*--column"),
        ("sft", unnamed, None, "no column 'text'"),
        ("sft", blank, None, "no row has a prompt"),
        ("sft", empty, None, "has no rows"),
        ("majority", file, None, "no current run matches"),
    ]:
        with pytest.raises(InputError, match=why):
            predict(rivals, run, source, output=output)
    assert {path: path.read_bytes() for path in rivals.folder.glob("*.jsonl*")} == before
    flip_a_byte(rivals.stage("train", "sft").folder / "adapter" / "adapter_model.safetensors")
    assert predict(rivals, "sft", file)[0].exit_code == 3


def test_a_second_run_s_replies_go_into_a_column_of_their_own(rivals):
    first = predict(rivals, "words", new_file(rivals, items(rivals)))[1]
    second = pd.read_json(predict(rivals, "sft", first, "--column", "sft")[1], lines=True)
    assert (list(second["reply"]), list(second["sft"])) == (scored(rivals, "words"), scored(rivals, "sft"))


def test_it_goes_on_with_its_own_batches_alone(rivals, monkeypatch):
    monkeypatch.setitem(batches.BATCH_LIMITS, "cpu", (4, 2**14))
    asked, collect = [], RolloutCollector.collect

    def interrupted(self, prompts, *others):
        if len(asked) == limit:
            raise KeyboardInterrupt
        asked.extend(example.row["text"] for example, _ in prompts)
        return collect(self, prompts, *others)

    monkeypatch.setattr(RolloutCollector, "collect", interrupted)
    rows, output = items(rivals), rivals.folder / "out.jsonl"
    for run, limit in [("base", 12), ("sft", 20)]:  # noqa: B007
        assert predict(rivals, run, new_file(rivals, rows), output=output)[0].exit_code == 1
    assert len(asked) == 20 and not output.exists()
    asked.clear()
    limit, expected = None, scored(rivals, "sft")
    rows[5], expected[5] = rows[0], expected[0]
    result, _ = predict(rivals, "sft", new_file(rivals, rows), output=output)
    assert asked == [row["text"] for row in rows[4:]] and "resuming after 4 replies" in result.stderr
    assert list(pd.read_json(output, lines=True)["reply"]) == expected


def test_an_input_that_changes_meanwhile_gets_no_replies(rivals, monkeypatch):
    file, collect = new_file(rivals, items(rivals)), RolloutCollector.collect
    turned = lambda *given: new_file(rivals, items(rivals)[::-1]) and collect(*given)  # noqa: E731
    monkeypatch.setattr(RolloutCollector, "collect", turned)
    with pytest.raises(InputError, match="changed while"):
        predict(rivals, "sft", file)


PREPARE = """
def shape(row):
    if not row["category"] or "car" in row["text"]:
        return None
    return {"question": "want " + row["text"], "answer": {"red": "red", "green": "cup", "blue": "hat"}[row["category"]]}
"""


@pytest.mark.extended
def test_prepare_makes_the_prompts_of_rows_without_answers(project):
    (project.folder / "rows.py").write_text(PREPARE)
    project.task["prepare"] = "rows.py:shape"
    project.run()
    rows = [{"text": row["question"].removeprefix("want ")} for row in items(project)]
    rows[0]["category"], expected = "", scored(project, "base")
    with (project.folder / "test.csv").open("a") as file:
        file.write("drop a blue cup hat,blue\n")
    assert replies(project, "base", [{"text": "a car"}, *rows]) == [None, *expected]
    with pytest.raises(InputError, match="KeyError: 'text'"):
        replies(project, "base", [{"message": "see"}])
    (project.folder / "own.py").write_text("def shape(row):\n    return {'question': 'want ' + row['message']}\n")
    renamed = [{"message": row["text"]} for row in rows]
    assert replies(project, "base", renamed, "--prepare", f"{project.folder}/own.py:shape") == expected


def test_a_changed_prepare_is_refused(project):
    (code := project.folder / "rows.py").write_text(PREPARE)
    project.task["prepare"] = "rows.py:shape"
    project.run()
    code.write_text(PREPARE.replace("want", "drop"))
    with pytest.raises(InputError, match="no longer makes"):
        replies(project, "base", [{"text": "see"}])
    project.file.unlink()
    with pytest.raises(InputError, match="needs the pipeline file"):
        replies(project, "base", [{"text": "see"}])


@pytest.mark.extended
@pytest.mark.parametrize("shape", ["alpaca", "chat", "call", "options", "likelihood", "constraint"])
def test_each_kind_of_task_is_asked_as_it_was_scored(project, tmp_path, shape):
    def row(text, colour):
        if shape == "alpaca":
            return {"instruction": "find", "input": text, "system": text.split()[-1], "category": colour}
        if shape == "chat":
            turns = [("user", "see"), ("assistant", "a hat"), ("user", text)]
            return {"messages": [{"role": role, "content": said} for role, said in turns], "category": colour}
        if shape == "call":
            call = {"role": "assistant", "tool_calls": [{"name": "find", "arguments": {}}]}
            turns = [{"role": "user", "content": "see"}, call, {"role": "tool", "content": text}]
            return {"messages": turns, "category": colour}
        options = {"options": tiny.COLOURS} if shape in ("options", "likelihood") else {}
        return {"text": text, "category": colour, **options}

    new_file(project, [row(*pair) for pair in tiny.ROWS[::5]], "test.jsonl")
    project.config["tasks"]["colours"] = {"test": "test.jsonl", "answer": "category", "max_new_tokens": 4}
    if shape == "likelihood":
        project.task.update(grader="likelihood", choices="options")
    if shape in ("constraint", "call"):
        project.config["model"] = str(tiny.make_byte_model(tmp_path / "bytes"))
    if shape == "constraint":
        project.task["constraint"] = {"regex": "[a-z]+"}
    project.run()
    assert replies(project, "base", items(project)) == scored(project, "base")
    assert len(set(scored(project, "base"))) > 1


@pytest.mark.extended
def test_the_task_s_tools_are_run(project):
    def with_a_tool(body):
        last = body["messages"][-1]
        call = {"id": "1", "function": {"name": "shout", "arguments": json.dumps({"text": last["content"]})}}
        return saying(last["content"]) if last["role"] == "tool" else saying(None, "tool_calls", tool_calls=[call])

    (project.folder / "tools.py").write_text("def shout(text: str) -> str:\n    return text.upper()\n")
    project.task["tools"] = ["tools.py:shout"]
    project.config["model"] = str(tiny.make_byte_model(project.folder / "bytes"))
    with serve_chat() as server:
        server.rule, project.runs["hosted"] = with_a_tool, {"method": "prompt", "model": server.table()}
        project.run()
        assert replies(project, "hosted", [{"text": "see"}]) == ["SEE"]


@pytest.mark.extended
def test_a_task_with_an_environment_is_refused(project):
    (project.folder / "game.py").write_text("class Game:\n    def step(self, reply):\n        return 'hat'\n")
    project.task.update(environment="game.py:Game", max_turns=2)
    project.run()
    with pytest.raises(InputError, match="no one reply"):
        replies(project, "base", [{"text": "see"}])


@pytest.mark.extended
def test_a_served_model_gives_the_scored_replies(project, model, monkeypatch):
    monkeypatch.setenv("TEACHER_KEY", KEY)
    with serve(model) as served:
        project.runs["served"] = {"method": "prompt", "model": served.table(), "shots": 1}
        project.run()
        shutil.rmtree(project.results / "stages" / ".replies")
        assert replies(project, "served", items(project)) == scored(project, "served")


@pytest.mark.extended
def test_a_killed_command_goes_on_and_pays_for_no_reply_twice(project):
    with serve_chat() as server:
        project.runs["hosted"] = {"method": "prompt", "model": server.table(concurrency=1)}
        project.run()
        before, paid = snapshot(evaluation(project, "hosted").folder), len(server.paid)
        rows = [{"text": f"{text} {number}"} for number, text in enumerate(TEXTS)]
        file, is_stuck, may_go_on = new_file(project, rows), threading.Event(), threading.Event()

        def stalling(body):
            if len(server.paid) == paid + 5 and not may_go_on.is_set():
                is_stuck.set()
                may_go_on.wait()
                return 500, {}, {}
            return rightly(body)

        server.rule, output = stalling, project.folder / "out.jsonl"
        words = ["predict", "hosted", file, "--output", output, "--results", project.results]
        with subprocess.Popen([sys.executable, "-m", "tuneproof", *words], start_new_session=True) as process:
            try:
                assert is_stuck.wait(300)
                with pytest.raises(InputError, match="another command is writing"):
                    invoke(*words)
            finally:
                os.killpg(process.pid, signal.SIGKILL)
                may_go_on.set()
        assert not output.exists()
        result = invoke(*words)
    assert list(pd.read_json(output, lines=True)["reply"]) == [colour for _, colour in tiny.ROWS[::5]]
    assert len(server.paid) == paid + len(rows) and "in 13 requests; 5 replies were reused" in result.stderr
    assert snapshot(evaluation(project, "hosted").folder) == before and not list(project.folder.glob(".out*"))

"""A task's `unlabelled` prompts: how they are read, and which runs get them."""

import json

import pytest

import tiny
from harness import GRPO, OPD, SFT, invoke, verify
from tuneproof.data.example import read_examples
from tuneproof.errors import InputError
from tuneproof.stages.scores import COVERAGE, Coverage

MORE = [f"{noun} {colour}" for noun in tiny.NOUNS for colour in tiny.COLOURS]
COLD = {key: value for key, value in GRPO.items() if key != "start_from"}
TAUGHT = {"method": "opd", "teacher": "base"}


def add_unlabelled(project, prompts=MORE):
    (project.folder / "more.csv").write_text("".join(f"{line}\n" for line in ["text", *prompts]))
    project.task["unlabelled"] = "more.csv"


def frozen(project, split="unlabelled"):
    project.run(kinds=["data"])
    return list(read_examples(project.stage("data", split).folder))


def write_rows(project, **files):
    for name, rows in files.items():
        (project.folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        project.task[name] = f"{name}.jsonl"


def test_teachers_get_them_and_what_needs_a_gold_does_not(warm):
    add_unlabelled(warm)
    warm.runs.update(opd=OPD | {"steps": 2}, written=SFT | {"teacher": "sft", "steps": 12}, grpo=GRPO)
    assert not warm.todo() & {"train sft", "train grpo", "eval base"}
    rows = {row.run: row for row in warm.run().rows}
    assert warm.evidence("opd").notes["unlabelled"] == "18 of 90 prompts"
    teach = warm.stage("teach", "written")
    kept, coverage = read_examples(teach.folder), Coverage.read(teach.folder / COVERAGE)
    unverified = [example for example in kept if example.prompt in MORE]
    assert coverage.prompts == 72 and coverage.unverified == len(unverified) > 9
    assert all(example.target and not example.answer for example in unverified)
    assert all(example.target == example.answer for example in kept if example.prompt not in MORE)
    assert f"{len(unverified)} replies to unlabelled prompts are kept unverified" in (
        record := (warm.published / "records" / rows["written"].records[0]).read_text()
    )
    assert teach.recipe.unlabelled not in record and not any(prompt in record for prompt in MORE)
    assert verify(warm.results)[0] == 0


def test_a_task_may_train_on_nothing_else(project):
    add_unlabelled(project)
    del project.task["train"]
    project.task["reward"] = project.function("return 1 / (1 + len(completion))", parameters="completion")
    project.runs["grpo"] = COLD | {"epochs": 1, "batch_size": 9, "mask_truncated": False}
    del project.runs["grpo"]["steps"]
    assert not project.codes("grpo") and len(project.steps("grpo")) == 2
    assert project.evidence("grpo").notes["unlabelled"] == "18 of 18 prompts"
    project.runs["sft"] = SFT
    with pytest.raises(InputError, match=r"runs\.sft: it needs answers"):
        project.plan()
    project.runs["sft"] = SFT | {"train": "train.csv"}
    assert project.plan().data[project.stage("train", "sft").inputs["data"]].outline.size == 72


@pytest.mark.parametrize(
    ("parameters", "body", "needs_gold"),
    [
        ("completion, prompt", "return float(completion in prompt.split())", False),
        ("completion, row", "return float(completion in row['text'].split())", False),
        ("completions, **kwargs", "return [1 / len(str(each)) for each in completions]", False),
        ("completion, answer", "return len(completion) / 99 + (f'<a>{answer}' in completion)", True),
        ("completion, row", "return float(completion == row.get('category'))", True),
        ("completion, row", "return float(f'<a>{row.get(\"category\")}' in completion)", True),
        ("completions, category, **kwargs", "return [float(a == b) for a, b in zip(completions, category)]", True),
    ],
)
def test_a_reward_gets_them_only_if_it_does_without_the_gold(project, parameters, body, needs_gold):
    add_unlabelled(project)
    project.task["reward"] = project.function(body, parameters=parameters)
    project.runs.update(grpo=COLD, own=SFT | {"teacher": "self"}, opd=TAUGHT)
    users = {stage.label.run for stage in project.plan().stages() if "unlabelled" in stage.inputs}
    assert users == ({"opd"} if needs_gold else {"opd", "grpo", "own"})


def test_they_are_refused_if_nothing_can_use_them(project):
    add_unlabelled(project)
    project.runs.update(sft=SFT, grpo=GRPO, dpo={"method": "dpo"}, opd=TAUGHT | {"train": "train.csv"})
    with pytest.raises(InputError, match="unlabelled: no run can use it"):
        project.plan()
    (project.folder / "game.py").write_text("class Game:\n    def __init__(self, answer): ...\n")
    project.runs["opd"], project.task["environment"] = TAUGHT, "game.py:Game"
    with pytest.raises(InputError, match=r"unlabelled: .* is given each row's answer"):
        project.plan()


def test_copies_and_near_copies_of_held_out_items_are_removed(project):
    long = "my parcel from the northern warehouse arrived crushed on tuesday and the courier refused to take it back"
    others = [
        f"{verb} the {noun} {colour}" for verb in tiny.VERBS for noun in tiny.NOUNS for colour in ("pink", "grey")
    ]
    with (project.folder / "test.csv").open("a") as file:
        file.write(f"{long},red\n")
    project.task["validation_size"], project.runs["opd"] = 9, TAUGHT
    held_out = frozen(project, "validation")[0].prompt
    add_unlabelled(project, [*others, tiny.ROWS[0][0].upper(), held_out, f"hello {long} thanks"])
    assert [example.prompt for example in frozen(project)] == others


def turns(*texts):
    return [{"role": role, "content": text} for role, text in zip(("user", "assistant"), texts, strict=False)]


@pytest.mark.parametrize(
    ("row", "gold", "keys"),
    [
        ({"q": "Q", "tag": "x"}, {"y": "red"}, {"template": "find {q}", "answer": "y", "target": "It is {y}"}),
        ({"text": "Q"}, {"label": "red"}, {"filter": {"label": "red"}, "system": "paint"}),
        ({"article": "Q"}, {"summary": "red"}, {}),
        ({"question": "Q", "response": "", "system": "paint"}, {"response": "red"}, {}),
        ({"question": "Q", "A": "red", "B": "blue", "C": "green"}, {"answer": "B"}, {}),
        ({"text": "Q", "category": "blue"}, {"category": "red"}, {}),
        ({"messages": turns("Q")}, {"messages": turns("Q", "red")}, {}),
        ({"messages": turns("Q", "blue")}, {"messages": turns("Q", "red")}, {"answer": "messages"}),
    ],
)
def test_a_row_gives_the_prompt_that_it_would_give_with_its_answer_and_no_gold(project, row, gold, keys):
    def rows(fields, prompts):
        return [json.loads(json.dumps(fields).replace('"Q"', json.dumps(prompt))) for prompt in prompts]

    write_rows(
        project, train=rows(row | gold, MORE[:6]), test=rows(row | gold, ["see"]), unlabelled=rows(row, MORE[:6])
    )
    project.task.update(keys)
    project.runs["opd"] = TAUGHT
    unlabelled = frozen(project)
    assert [example.messages for example in unlabelled] == [example.messages for example in frozen(project, "train")]
    assert not any(example.answer or example.target or example.demonstration for example in unlabelled)


def test_plan_says_who_gets_them_and_a_metric_does_not_count_them(project):
    add_unlabelled(project)
    project.task["metric"] = "macro_f1"
    project.runs.update(opd=TAUGHT, grpo=COLD)
    assert "get these prompts: opd." in invoke("plan", project.file, "--results", project.results).output


@pytest.mark.extended
def test_check_counts_them_and_finds_no_fault(project):
    add_unlabelled(project)
    project.runs["opd"] = TAUGHT
    result = invoke("check", project.file)
    assert result.exit_code == 0 and "18 unlabelled" in result.stdout and "no answer" not in result.output
    assert "unlabelled: " not in result.stdout and "golds pass" in result.stdout

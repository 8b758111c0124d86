"""Several references for one prompt, from the data file to the scores."""

import json

import pytest

from harness import GRPO, SFT, invoke
from tuneproof.data.example import Example, Message, read_examples, write_examples
from tuneproof.data.references import read_prompts, read_supervised
from tuneproof.tasks.graders.overlap import f1


def references(colour):
    return [f"{colour} cat", f"a {colour}", "car"]


def repeat_each_prompt(project):
    """Gives each prompt three rows, far apart, and returns each prompt's references."""
    golds = {}
    for name in ("train.csv", "test.csv"):
        header, *lines = (project.folder / name).read_text().splitlines()
        own = {prompt: references(colour) for prompt, colour in (line.split(",") for line in lines)}
        rows = [f"{prompt},{own[prompt][turn]}" for turn in range(3) for prompt in own]
        (project.folder / name).write_text("\n".join([header, *rows]) + "\n")
        golds |= own
    return golds


@pytest.mark.extended
def test_rows_that_repeat_a_prompt_are_one_item_and_one_grpo_prompt_with_all_their_references(project):
    golds = repeat_each_prompt(project)
    project.task.update(grader="f1", test_limit=10, limit=16, baseline="majority")
    by_epoch = {"epochs": 1, "batch_size": 4}
    without_steps = [{key: value for key, value in run.items() if key != "steps"} for run in (SFT, GRPO)]
    project.runs.update(sft=without_steps[0] | by_epoch, grpo=without_steps[1] | by_epoch | {"gate": True})
    rows = {row.run: row for row in project.run().rows}

    assert (len(project.steps("sft")), len(project.steps("grpo"))) == (16 * 3 / 4, 16 / 4)
    assert (rows["grpo"].verdict, rows["grpo"].items, rows["majority"].score) == ("proved", 10, 1)
    assert any(0 < reward < 1 for step in project.steps("grpo") for reward in step.rewards)
    lines = (project.stage("eval", "sft").folder / "completions.jsonl").read_text().splitlines()
    assert len(lines) == 10
    for line in map(json.loads, lines):
        assert [line["answer"], *line["alternatives"]] == golds[line["prompt"]]
        assert line["score"] == max(f1(line["completion"], gold) for gold in golds[line["prompt"]])
    assert "or: car" in invoke("show", "sft", "--results", project.results).stdout


def test_another_grader_still_scores_each_row_of_a_repeated_prompt(project):
    repeat_each_prompt(project)
    project.task.update(baseline="majority")
    assert next(row.score for row in project.run().rows if row.run == "majority") == pytest.approx(1 / 3, abs=1e-4)


def test_sft_teaches_each_reference_unless_an_example_has_a_target_of_its_own(tmp_path):
    def example(prompt, answer, *alternatives, target=None):
        turns = (Message(role="user", content=prompt),)
        return Example(
            messages=turns, answer=answer, alternatives=alternatives, target=target or answer, row={}, place="line 1"
        )

    examples = [example("p", "a", "b"), example("q", "c", "d", target="So c."), example("p", "b", "e")]
    write_examples(tmp_path, examples)
    assert [(taught.prompt, taught.target) for taught in read_supervised(tmp_path)] == [
        ("p", "a"), ("p", "b"), ("q", "So c."), ("p", "b"), ("p", "e"),
    ]  # fmt: skip
    assert [item.references for item in read_prompts(tmp_path, True)] == [("a", "b", "e"), ("c", "d")]
    assert list(read_prompts(tmp_path, False)) == list(read_examples(tmp_path))


def test_a_list_of_answers_is_one_item_and_an_epoch_of_sft_has_each(project):
    rows = [
        {"question": f"see {number}", "answer": ["red", "green"] if number % 2 else ["blue"]} for number in range(16)
    ]
    for name, part in {"train": rows[:12], "test": rows[12:]}.items():
        (project.folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in part))
    project.task.update(train="train.jsonl", test="test.jsonl", baseline="chance")
    project.runs["sft"] = {"method": "sft", "epochs": 1, "batch_size": 6}
    chance = next(row for row in project.run().rows if row.run == "chance")
    assert (chance.items, chance.score) == (4, 0.5)
    assert project.stage("train", "sft").recipe.settings.steps == 3
    assert [example.target for example in read_supervised(project.stage("data", "train").folder)].count("green") == 6

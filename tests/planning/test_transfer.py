"""What a run forgot, and what it trains on: `also_test`, `likelihood`, mixtures, `limit` and `epochs`."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tiny
from harness import GRPO, SFT, invoke, verify
from tuneproof.data.example import read_examples
from tuneproof.errors import InputError
from tuneproof.records.runs import current_runs
from tuneproof.stages.scores import Overlap
from tuneproof.workflow.selection import select

OPTIONS = ["red hat", "a green cup", "box", "blue blue"]
QUIZ = {"test": "quiz.jsonl", "choices": "options", "answer": "gold", "answer_is": "index0", "grader": "likelihood"}


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def add_quiz(project):
    questions = [f"{verb} {noun}" for verb in tiny.VERBS for noun in tiny.NOUNS[:3]]
    rows = [{"query": text, "options": OPTIONS[n % 2 :], "gold": n % 3} for n, text in enumerate(questions)]
    write_lines(project.folder / "quiz.jsonl", rows)
    project.config["tasks"]["quiz"] = dict(QUIZ)
    return rows


def training_data(project, run):
    return project.stage("train", run).inputs["data"]


def test_likelihood_is_the_log_prob_per_character_after_the_bare_prompt(project, model):
    rows = add_quiz(project)
    del project.config["tasks"]["colours"]
    board = project.run()
    assert [(row.task, row.run) for row in board.rows] == [("quiz", "base")] and board.weights == {"quiz": 0}
    tokenizer, network = AutoTokenizer.from_pretrained(model), AutoModelForCausalLM.from_pretrained(model)

    def merit(prompt, option):
        ids = torch.tensor([tokenizer(f"{prompt} {option}").input_ids])
        labels = ids.clone()
        labels[:, : -len(option.split())] = -100
        return -network(ids, labels=labels).loss.item() * len(option.split()) / len(option)

    best = [max(row["options"], key=lambda option: merit(row["query"], option)) for row in rows]
    lines = (project.stage("eval", "base").folder / "completions.jsonl").read_text().splitlines()
    chosen = [
        row["options"]["ABCD".index(json.loads(line)["completion"])] for row, line in zip(rows, lines, strict=True)
    ]
    assert chosen == best
    assert board.rows[0].score == pytest.approx(
        sum(b == r["options"][r["gold"]] for b, r in zip(best, rows, strict=True)) / 15, abs=1e-6
    )


def test_also_test_scores_every_proved_run_and_retrains_nothing(warm):
    add_quiz(warm)
    warm.task["also_test"] = ["quiz"]
    assert not any(stage.recipe.kind == "train" for stage in warm.plan().pending())
    warm.runs["dead"] = GRPO | {"reward": warm.function("return 1"), "steps": 1}
    warm.runs["few"] = {"method": "prompt"}
    asked = {str(run.label) for run in select(warm.plan(), ["colours/sft"], []).runs}
    assert asked == {"colours/base", "quiz/base", "colours/sft seed 0", "colours/sft seed 0 on quiz"}
    board = warm.run()
    (transfer,) = [run for run in current_runs(warm.published) if run.entry.role == "transfer"]
    assert transfer.record.reproductions["eval"]["subject"].status == "holds"
    assert [(row.task, row.trained_on, row.run) for row in board.transfer] == [("quiz", "colours", "sft")]
    assert [row.run for row in board.rows if row.task == "quiz"] == ["base"]
    assert [run.run for run in board.rejected] == ["dead"] and verify(warm.stage("train", "sft").folder)[0] == 0


def test_a_mixture_loses_the_held_out_prompts_of_its_task_and_of_also_test(project):
    del project.task["test"]
    project.task.update(test_size=6, also_test=["other"])
    project.config["tasks"]["other"] = {"test": "other.jsonl"}
    write_lines(project.folder / "other.jsonl", [{"question": "see a cup", "answer": "a"}])
    project.runs["sft"] = SFT
    project.run(kinds=["data"])
    own = list(read_examples(training_data(project, "sft")))
    leaked = read_examples(project.stage("eval", "base").inputs["data"])[0].prompt
    more = [{"question": text, "answer": "red"} for text in (leaked, "SEE a cup", "drop a hat")]
    write_lines(project.folder / "more.jsonl", more)
    project.runs["mixed"] = SFT | {"train": ["train.csv", "more.jsonl"]}
    project.run(kinds=["data"])
    mixed = list(read_examples(folder := training_data(project, "mixed")))
    assert [example.prompt for example in mixed] == [*(example.prompt for example in own), "drop a hat"]
    assert mixed[-1].place == "line 3 of source 2"
    overlap = Overlap.read(folder / "overlap.json")
    assert (overlap.exact, overlap.normalised) == (1, 1)
    write_lines(project.folder / "more.jsonl", [*more, {"question": "drop a box", "answer": ""}])
    with pytest.raises(InputError, match=r"more\.jsonl, line 4 of source 2: the answer is empty"):
        project.plan()


def test_a_swept_limit_takes_nested_samples_and_epochs_follow_it(project):
    project.task["validation_size"] = 6
    project.runs["sft"] = {"method": "sft", "limit": [8, 20], "epochs": 1.5, "batch_size": 4}
    project.run(kinds=["data"])
    trainings = [run.train for run in project.plan().runs if run.role == "candidate"]
    small, large = ({example.id for example in read_examples(stage.inputs["data"])} for stage in trainings)
    assert (len(small), len(large), small < large) == (8, 20, True)
    assert [stage.recipe.settings.steps for stage in trainings] == [3, 8]
    project.runs["sft"] = {"method": "sft", "steps": 3, "batch_size": 4}
    project.task["limit"] = 8
    assert project.stage("train", "sft").folder == trainings[0].folder


@pytest.mark.parametrize(
    ("task", "quiz", "run", "message"),
    [
        ({"also_test": ["quizz"]}, {}, {}, "no other task 'quizz'. Did you mean 'quiz'"),
        ({"grader": "likelihood"}, {}, {}, "Name their column with `choices`"),
        ({}, {"pass_at": 2}, {}, "pass_at: with the 'likelihood' grader"),
        ({}, {"baseline": "majority"}, {}, "baseline: it learns its guesses from `train`"),
        ({}, {"validation_size": 2}, {}, "validation_size: it takes rows of `train`"),
        ({}, {}, {"tasks": ["quiz"]}, "tasks.quiz has no `train`"),
        ({}, {}, {"epochs": 2, "steps": 2}, "epochs: it stands in for `steps`"),
        ({}, {}, {"epochs": 1e9}, "epochs: it makes .* steps"),
        ({}, {}, {"epochs": 0.1, "warmup_steps": 5}, "warmup_steps: 5 leaves none"),
        ({}, {}, {"keep": "best"}, "keep: it never looks at the test split"),
        ({}, {}, {"train": ["train.csv", "gone.csv"]}, "runs.sft.train: there is no file"),
        ({}, {}, {"train": [{"generator": "chain_sum", "sise": 3}]}, "runs.sft.train.sise: unknown key"),
    ],
)
def test_refusals(project, task, quiz, run, message):
    add_quiz(project)
    project.task.update(task)
    project.config["tasks"]["quiz"].update(quiz)
    project.runs["sft"] = {"method": "sft"} | run
    with pytest.raises(InputError, match=message):
        project.plan()


@pytest.mark.extended
def test_all_of_it_through_the_commands(warm, capfd):
    add_quiz(warm)
    warm.task.update(also_test=["quiz"], baseline="words")
    warm.runs["few"] = {"method": "prompt", "shots": 1}
    warm.runs["small"] = SFT | {"limit": 12, "steps": 2}
    assert "is weighed after 'see cat'" in invoke("check", warm.file, "--results", warm.results).stdout
    assert "colours/small seed 0 on quiz" in invoke("plan", warm.file, "--results", warm.results).stdout
    result = warm.command()
    assert result.returncode == 0 and not warm.todo(), result.stderr

"""A setting far beyond real use is refused as the file is read, with its key and its limit."""

import pytest

from harness import GRPO, SFT
from tuneproof.config.loading import load_pipeline
from tuneproof.errors import InputError

BILLION = 10**9
TARGET = {"model": "target.py:reply", "scorer": "exact"}
SERVER = {"url": "http://localhost:1/v1", "model": "teacher"}


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (SFT | {"steps": BILLION}, "runs.big.steps: got 1000000000, and the limit is 1,000,000"),
        (SFT | {"steps": [4, BILLION]}, "runs.big.steps: got 1000000000"),
        (SFT | {"batch_size": BILLION}, "runs.big.batch_size: got 1000000000, and the limit is 65,536"),
        (SFT | {"lora_rank": BILLION}, "runs.big.lora_rank: got"),
        (SFT | {"gpus": BILLION}, "runs.big.gpus: got"),
        (SFT | {"teacher": "base", "attempts": BILLION}, "runs.big.attempts: got"),
        (
            SFT | {"teacher": SERVER | {"concurrency": BILLION}},
            "runs.big.teacher.concurrency: it is too large, and the limit is 4,096",
        ),
        (SFT | {"learning_rate": 1e300}, r"and the limit is 1e\+38"),
        (GRPO | {"group_size": BILLION}, "runs.big.group_size: got"),
        (GRPO | {"gate": True, "gate_prompts": BILLION}, "runs.big.gate_prompts: got"),
        (GRPO | {"batch_size": 4096, "group_size": 4096}, "runs.big.batch_size: a step would take 16,777,216 samples"),
        (GRPO | {"steps": [4, 10**6], "batch_size": 125}, "runs.big.steps: the run would take 1,000,000,000 samples"),
        (
            SFT | {key: list(range(1, 101)) for key in ("steps", "batch_size", "lora_rank", "lora_alpha")},
            "runs.big: its lists make a sweep of 100,000,000 candidates, and the limit is 1,000",
        ),
    ],
)
def test_a_run_beyond_a_limit(project, run, message):
    project.task["validation_size"] = 8
    project.runs.update(sft=SFT, big=run)
    with pytest.raises(InputError, match=message):
        load_pipeline(project.file)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"max_new_tokens": BILLION}, "max_new_tokens: got"),
        ({"pass_at": [1, BILLION]}, "pass_at.1: got"),
        ({"environment": "game.py:Game", "max_turns": BILLION}, "max_turns: got"),
        ({"train": {"generator": "chain_sum", "size": BILLION}}, "train.size: got"),
        ({"under_test": TARGET, "tree_width": 8, "max_turns": 10}, "tree_width: a tree of width 8 and 10 turns"),
        ({"stop": list(map(str, range(10_001)))}, "stop: it lists 10,001 values, and the limit is 10,000"),
    ],
)
def test_a_task_beyond_a_limit(project, keys, message):
    project.task.update(keys)
    with pytest.raises(InputError, match=f"tasks.colours.{message}"):
        load_pipeline(project.file)


def test_a_tree_of_pairs_grows_only_with_a_target(project):
    project.runs["dpo"] = {"method": "dpo", "pairs": "rollouts", "width": 8}
    project.task.update(environment="game.py:Game", max_turns=10)
    load_pipeline(project.file)
    project.task["under_test"] = TARGET
    del project.task["environment"]
    with pytest.raises(InputError, match=r"runs\.dpo\.width: a tree of width 8 and 10 turns"):
        load_pipeline(project.file)


def test_a_sweeps_candidates_are_added_to_its_seeds(project):
    project.config["seeds"], project.task["validation_size"] = list(range(1000)), 6
    project.runs.update({f"run{number}": SFT | {"steps": [1, 2]} for number in range(10)})
    with pytest.raises(InputError, match="multiply to 10,021 scores"):
        load_pipeline(project.file)


def test_what_the_lists_multiply_to_has_a_limit(project):
    project.config["seeds"] = list(range(1000))
    project.runs.update({f"run{number}": SFT for number in range(10)})
    with pytest.raises(InputError, match="multiply to 10,001 scores, and the limit is 10,000"):
        load_pipeline(project.file)


def test_large_real_settings_and_caps_that_mean_never_are_accepted(project):
    project.task.update(max_new_tokens=131_072, pass_at=[1, 10_000], limit=BILLION)
    project.runs["long"] = {"method": "grpo", "steps": 10_000, "batch_size": 512, "group_size": 16, "patience": BILLION}
    assert load_pipeline(project.file)[0].runs["long"].steps == 10_000

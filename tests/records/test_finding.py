"""Each way to name a run, for `show`, `compare`, `export` and `chat`."""

import json
import shutil

import pytest

from boards import Scored, leaderboard_of, right
from harness import SFT, invoke
from tuneproof.errors import InputError
from tuneproof.export.stored_run import find_run
from tuneproof.records.finding import Wanted


def compared(results, *arguments):
    return json.loads(invoke("compare", *arguments, "--results", results, "--json").stdout)


def test_every_kind_of_score_can_be_named(tmp_path):
    runs = [Scored(task, "base", right(10), model=model) for task in ("t", "arc") for model in "mn"]
    runs += [
        Scored("t", "sft", right(50, 60), model="m", variant="limit = 9"),
        Scored("t", "words", right(45), role="level"),
    ]
    runs += [
        Scored("t", "sft", right(20, 20), model="n"),
        Scored("arc", "sft", right(5, 7), role="transfer", trained_on="t", model="m"),
    ]
    runs += [
        Scored("t", "sft", right(count, count), role="candidate", variant=f"limit = {limit}", model="m")
        for limit, count in ((3, 30), (9, 33))
    ]
    leaderboard_of(tmp_path, *runs, weights={"t": 1, "arc": 0})
    for arguments, difference in {
        ("sft", "base", "--model", "m"): 0.45,
        ("sft", "base", "--model", "m", "--seed", "1"): 0.5,
        ("sft", "words", "--model", "m"): 0.1,
        ("sft", "sft", "--model", "n", "--model", "m"): -0.35,
        ("sft", "base", "--model", "m", "--task", "arc", "--trained-on", "t"): -0.04,
        ("sft (limit = 9)", "sft (limit = 3)"): 0.03,
        ("base", "base", "--model", "m", "--model", "n"): 0,
    }.items():
        assert compared(tmp_path, *arguments)["difference"] == difference
    for arguments, message in {
        ("sft", "base"): "matches several scores .* Add --task, --model",
        ("sfy", "base"): "Did you mean 'sft'",
        ("sft", "base", "--seed", "7"): "has no such score.*seeds 0 1",
        ("sft (limit = 9)", "base"): "no test set and seed in common",
    }.items():
        with pytest.raises(InputError, match=message):
            compared(tmp_path, *arguments)


def test_a_run_without_a_score_says_why(tmp_path):
    leaderboard_of(
        tmp_path, Scored("t", "base", right(10)), Scored("t", "flat", right(0), rejected="no_reward_variance")
    )
    with pytest.raises(InputError, match=r"t/flat seed 0: it has no score.*no_reward_variance"):
        compared(tmp_path, "flat", "base")


def test_a_folder_without_pipelines_is_named_by_every_command(tmp_path):
    for command in (["show", "sft"], ["compare", "sft", "base"], ["chat", "sft"], ["export", "sft", tmp_path / "out"]):
        with pytest.raises(InputError, match="no pipeline has left"):
            invoke(*command, "--results", tmp_path)


def test_of_two_pipelines_the_one_that_ran_here_is_shown(trained):
    leaderboard_of(trained.results / "other", Scored("t", "base", right(10)), Scored("t", "sft", right(50)))
    assert compared(trained.results, "sft", "base")["task"] == "colours"
    assert compared(trained.results / "other", "sft", "base")["task"] == "t"
    with pytest.raises(InputError, match="matches 2 runs"):
        find_run(trained.results, Wanted("sft"))
    shutil.rmtree(trained.results / "stages")
    with pytest.raises(InputError, match="matches several scores"):
        compared(trained.results, "sft", "base")


def test_a_model_goes_by_its_name_in_the_tables_or_by_its_folder(project):
    project.task["validation_size"] = 9
    project.runs["sft"] = SFT | {"steps": [1, 8]}
    board = project.run()

    def training(name, **narrow):
        return find_run(project.results, Wanted(str(name), **narrow)).result.training

    folders = {candidate.chosen: training(f"sft ({candidate.variant})") for candidate in board.sweeps}
    assert training("sft") == training("sft", task="colours", seed=0) == folders[True] != folders[False]
    assert training(folders[False]) == training(folders[False] / "adapter") == folders[False]
    with pytest.raises(InputError, match=r"Check --task.*seeds 0"):
        training("sft", seed=1)
    with pytest.raises(InputError, match="Leave out --task"):
        training(folders[False], seed=1)
    with pytest.raises(InputError, match="no current run matches 'base'"):
        training("base")

"""A run in a fresh clone ends by saying how many of the committed scores it reproduced."""

import shutil

import pytest
from transformers import set_seed

from harness import SFT
from tuneproof.records.earlier_scores import describe, repeats_in


@pytest.fixture
def clone(warm):
    """This has the records of the base model and of sft, and none of their stages."""
    warm.run()
    shutil.rmtree(warm.results / "stages")
    return warm


def report(project):
    project.run()
    return describe(repeats_in(project.published)).splitlines()


def test_the_command_ends_with_the_count(clone):
    result = clone.command()
    assert result.returncode == 0, result.stderr
    assert result.stdout.endswith("\n\nReproduced 2 of the 2 scores that were recorded before.\n")


def test_a_score_that_differs_is_named(clone, monkeypatch):
    monkeypatch.setattr("tuneproof.workers.training.adapters.set_seed", lambda seed: set_seed(99))
    difference, count = report(clone)
    (repeat,) = [repeat for repeat in repeats_in(clone.published) if repeat.label.run == "sft"]
    changed = len(repeat.here.items.items() - repeat.before.items.items())
    assert difference.startswith(f"colours/sft seed 0 scores {repeat.here.score:.1%} here and scored ")
    assert difference.endswith(f"{repeat.before.score:.1%} before: {changed} of {len(repeat.here.items)} items differ.")
    assert count == "Reproduced 1 of the 2 scores that were recorded before."


def test_another_recipe_of_the_same_run_is_compared_and_said_to_be_another(clone):
    clone.config["fast_path"] = False
    *_, why, count = report(clone)
    assert why.startswith("The recipe differs for 2 of the earlier scores")
    assert count == "Reproduced 2 of the 2 scores that were recorded before."


def test_an_edit_of_ones_own_finished_run_is_no_reproduction(warm):
    warm.runs["sft"] = SFT | {"steps": 2}
    warm.run()
    assert repeats_in(warm.published) == []


@pytest.mark.parametrize("edit", ["also_test", "rename"])
def test_a_new_record_of_an_evaluation_that_did_not_run_again_is_no_reproduction(warm, edit):
    warm.run()
    if edit == "also_test":
        (warm.folder / "other.csv").write_text("question,answer\nfind a hat,red\nfind a cup,blue\n")
        warm.config["tasks"]["other"] = {"test": "other.csv", "max_new_tokens": 3}
        warm.task["also_test"] = ["other"]
    else:
        warm.runs["renamed"] = warm.runs.pop("sft")
    scored = {stage.folder for stage in warm.plan().stages() if stage.recipe.kind == "eval" and stage.receipt()}
    warm.run()
    assert any(len(list(warm.published.glob(f"records/{stage.name[-16:]}-*"))) > 1 for stage in scored)
    assert repeats_in(warm.published) == []


def test_only_what_this_command_scored_counts(clone):
    clone.run()
    (repeat,) = repeats_in(clone.published, scored={clone.stage("eval", "base").folder})
    assert repeat.label.run == "base"

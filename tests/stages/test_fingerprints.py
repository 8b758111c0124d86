"""An edit reruns exactly what depends on it."""

import json
import shutil
from importlib import metadata

import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness import Heard, invoke
from tuneproof.errors import InputError
from tuneproof.runtime import software
from tuneproof.storage import digest
from tuneproof.workers.runner import run_stage

JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(), lambda inner: st.dictionaries(st.text(), inner), max_leaves=8
)


def all_of(*runs):
    return {f"{kind} {run}" for run in runs for kind in ("train", "prove", "eval")}


def test_group_size_reruns_only_grpo_and_undoing_it_reruns_nothing(trained):
    trained.runs["grpo"]["group_size"] = 4
    assert trained.todo() == all_of("grpo")
    stages = json.loads(invoke("plan", trained.file, "--results", trained.results, "--json").stdout)["stages"]
    (changed,) = [stage["changed"] for stage in stages if (stage["kind"], stage["state"]) == ("train", "todo")]
    assert changed == [{"field": "settings.group_size", "before": 8, "after": 4}]
    assert "settings.group_size: 8 -> 4" in invoke("plan", trained.file, "--results", trained.results).stdout
    trained.run()
    del trained.runs["grpo"]["group_size"]
    assert trained.todo() == set()


def test_new_training_data_reruns_everything_below_it_and_undoing_it_nothing(trained):
    original = (trained.folder / "train.csv").read_bytes()
    before = trained.run()
    (trained.folder / "train.csv").write_bytes(original + b"a red red cat,red\n")
    assert trained.todo() == {"data train"} | all_of("sft", "grpo", "opd")
    trained.run()
    (trained.folder / "train.csv").write_bytes(original)
    assert trained.todo() == set()
    assert trained.run().rows == before.rows


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        (lambda p: p.runs["sft"].update(learning_rate=0.02), all_of("sft", "grpo", "opd")),
        (lambda p: p.runs["opd"].update(fast_path=False), all_of("opd")),
        (lambda p: p.task.update(reward=p.function("return 1")), all_of("grpo")),
        (lambda p: p.task.update(max_new_tokens=4), all_of("grpo", "opd") | {"eval sft", "eval base"}),
        (lambda p: p.config.update(seeds=[0, 1]), all_of("sft", "grpo", "opd")),
        (
            lambda p: p.task.update(reward="exact", grader=p.function("return completion == answer")),
            {"eval base", "eval sft", "eval grpo", "eval opd"},
        ),
        (lambda p: p.config.update(proof={"min_informative_groups": 2}), {"prove sft", "prove grpo", "prove opd"}),
        (lambda p: p.runs["sft"].update(save_every=1, weight_decay=0, lora_alpha=32, backend="trl"), set()),
        (lambda p: p.runs.update(renamed=p.runs.pop("opd")), set()),
        (lambda p: p.config.update(runs=dict(reversed(p.runs.items())), name="other", container="none"), set()),
        (
            lambda p: p.task.update(train=(p.folder / "train.csv").rename(p.folder / "moved.csv").name, time_limit=5),
            set(),
        ),
        (lambda p: p.config.update(model=shutil.copytree(p.config["model"], p.folder / "copy").name), set()),
    ],
    ids=[
        *("parent", "fast path", "reward", "reply length", "seed", "grader", "threshold"),
        *("defaults spelt out", "run's name", "order and names", "data's path", "model's path"),
    ],
)
def test_what_an_edit_reruns(trained, edit, expected):
    edit(trained)
    assert trained.todo() == expected


def test_the_chat_template_is_part_of_the_model(trained):
    copy = shutil.copytree(trained.config["model"], trained.folder / "copy")
    trained.config["model"] = "copy"
    with (copy / "chat_template.jinja").open("a") as file:
        file.write(" ")
    assert trained.todo() == all_of("sft", "grpo", "opd") | {"eval base"}


def test_a_module_that_the_reward_imports_is_part_of_it(trained):
    (trained.folder / "helper.py").write_text("WEIGHT = 1\n")
    trained.task["reward"] = trained.function("from helper import WEIGHT\nreturn WEIGHT")
    before = trained.stage("train", "grpo").recipe.fingerprint
    (trained.folder / "helper.py").write_text("WEIGHT = 2\n")
    assert trained.stage("train", "grpo").recipe.fingerprint != before


def test_without_the_trainers_a_data_stage_is_planned_for_the_packages_that_it_runs_on(project, monkeypatch):
    pinned = software._locked_versions("trl") | {"pyarrow": "0.1"}
    monkeypatch.setattr(software, "TRAINING_PACKAGES", ("not-installed",))
    monkeypatch.setattr(software, "_locked_versions", lambda lock: pinned)
    pandas.read_csv(project.folder / "test.csv").to_parquet(project.folder / "test.parquet")
    project.task["test"] = "test.parquet"
    run_stage(stage := project.stage("data", "test"), Heard())
    assert stage.receipt().cost.software == {"pyarrow": metadata.version("pyarrow")}


def test_other_software_is_another_recipe_and_the_worker_refuses_a_mismatch(trained, monkeypatch):
    real = software.installed_version
    with monkeypatch.context() as patch:
        patch.setattr(software, "installed_version", lambda name: f"{real(name).partition('+')[0]}+cu130")
        assert trained.todo() == set()
        patch.setattr(software, "installed_version", lambda name: "9.9" if name == "trl" else real(name))
        assert trained.todo() == all_of("sft", "grpo", "opd")
        stage = trained.stage("train", "sft")
    with pytest.raises(InputError, match=r"this stage needs trl 9\.9"):
        run_stage(stage, Heard())


def test_a_file_edited_after_planning_is_not_stored_under_the_old_fingerprint(project):
    stage = project.stage("data", "test")
    (project.folder / "test.csv").write_text("text,category\nnew,red\n")
    with pytest.raises(InputError, match=r"test\.csv changed after this run was planned"):
        run_stage(stage, Heard())


def test_a_training_that_is_made_again_is_proved_and_scored_again(trained):
    shutil.rmtree(trained.stage("train", "opd").folder)
    assert trained.todo() == all_of("opd")
    assert trained.codes("opd") == set()
    assert trained.todo() == set()


@given(JSON, JSON)
def test_digests_are_equal_just_when_values_are(first, second):
    def backwards(value):
        return {key: backwards(value[key]) for key in reversed(value)} if isinstance(value, dict) else value

    assert digest(backwards(first)) == digest(first)
    assert (digest(first) == digest(second)) == (
        json.dumps(first, sort_keys=True) == json.dumps(second, sort_keys=True)
    )


@pytest.mark.parametrize("run", [{"method": "grpo"}, {"method": "ppo"}, {"method": "ipo", "pairs": "rollouts"}])
def test_a_runs_own_reward_stands_in_for_the_tasks(project, run):
    project.runs.update(own=run | {"reward": "f1"}, usual=run)
    rewards = [project.stage("train", name).recipe.reward.name for name in ("own", "usual")]
    assert rewards == ["f1", "exact"]

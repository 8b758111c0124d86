import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from harness import GRPO, SFT


def test_tensorboard_gets_every_step_and_is_off_by_default(trained):
    assert not list(trained.results.rglob("tensorboard"))
    trained.config["report_to"] = "tensorboard"
    assert trained.todo() == set()
    trained.runs["watched"] = GRPO | {"steps": 3}
    assert trained.codes("watched") == set()
    events = EventAccumulator(str(trained.stage("train", "watched").folder / "tensorboard")).Reload()
    expected = [sum(step.rewards) / len(step.rewards) for step in trained.steps("watched")]
    assert [point.value for point in events.Scalars("train/reward")] == pytest.approx(expected)


@pytest.mark.extended
def test_weights_and_biases_offline(project, monkeypatch):
    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(project.folder / "home"))
    monkeypatch.setenv("WANDB_MODE", "offline")
    project.config["report_to"], project.runs["sft"] = ["wandb"], SFT
    result = project.command()
    assert result.returncode == 0, result.stderr
    (log,) = project.stage("train", "sft").folder.glob("wandb/offline-run-*/*.wandb")
    assert b"train/loss" in log.read_bytes()

"""On the same batch and weights, both of our paths give the loss and gradient of trl's own, unmodified trainers."""

import pytest
import torch
import trl
from datasets import Dataset
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl.trainer.utils import use_adapter

import tiny
from batches import loss_and_gradient, sampled_batch, taking_one_batch, trainer_for
from families import LINEAR_ATTENTION
from harness import GRPO, OPD, SFT, Project
from tuneproof.workers.models.budget import TOKEN_BUDGET
from tuneproof.workers.trl.grpo import TreeGRPOTrainer
from tuneproof.workers.trl.rows import EXAMPLE

ARGUMENTS = {"use_cpu": True, "bf16": False, "report_to": "none"}
SAMPLING = {"max_completion_length": 3, "temperature": 1.3}
PROMPTS = Dataset.from_dict({"prompt": ["never sampled"] * 8})


def with_sft_adapter(project, is_trainable=True):
    base = AutoModelForCausalLM.from_pretrained(project.config["model"])
    return PeftModel.from_pretrained(base, project.stage("train", "sft").folder / "adapter", is_trainable=is_trainable)


def on_both_paths(project, run, **options):
    trainers = [trainer_for(project, run | {"fast_path": is_fast}, **options) for is_fast in (True, False)]
    assert [trainer.training.on_tree for trainer in trainers] == [True, False]
    return trainers


def unmodified(project, trainer_class, like, **arguments):
    """Return a trainer of trl's on a model of its own, which starts from sft and then takes the weights of `like`."""
    tokenizer = AutoTokenizer.from_pretrained(project.config["model"])
    trainer = trainer_class(model=with_sft_adapter(project), processing_class=tokenizer, **arguments)
    weights = dict(like.model.named_parameters())
    for name, parameter in trainer.model.named_parameters():
        if parameter.requires_grad:
            parameter.data.copy_(weights[name])
    return taking_one_batch(trainer)


def assert_parity(ours, batch, trls_trainer, trls_batch):
    trls_batch = {key: value for key, value in trls_batch.items() if key != EXAMPLE}
    expected_loss, expected_gradient = loss_and_gradient(trls_trainer, trls_batch)
    assert expected_gradient.abs().max() > 1e-2
    for trainer in ours:
        keys = batch.keys() if trainer.training.on_tree else trls_batch.keys()
        loss, gradient = loss_and_gradient(trainer, {key: batch[key] for key in keys})
        assert loss == pytest.approx(expected_loss, abs=1e-5)
        assert (gradient - expected_gradient).abs().max() < 1e-4
        assert (gradient - expected_gradient).norm() < 1e-4 * expected_gradient.norm()


def test_sft(warm, tmp_path):
    ours = on_both_paths(warm, SFT | {"start_from": "sft"})
    batch = sampled_batch(ours[0])
    config, data = trl.SFTConfig(str(tmp_path), **ARGUMENTS), Dataset.from_dict({"text": ["never read"]})
    assert_parity(ours, batch, unmodified(warm, trl.SFTTrainer, ours[0], args=config, train_dataset=data), batch)


@pytest.mark.parametrize("kl_coef", [0.0, 0.1])
@pytest.mark.parametrize("loss", ["dr_grpo", "grpo", "dapo"])
def test_grpo(warm, tmp_path, loss, kl_coef):
    assert_parity_of_grpo(warm, tmp_path, loss, kl_coef)


@pytest.mark.parametrize(
    ("architecture", "settings"), [("mistral", {"sliding_window": 4}), ("qwen3_5_text", LINEAR_ATTENTION)]
)
def test_windows_and_linear_attention_with_groups_in_several_parts(tmp_path, monkeypatch, architecture, settings):
    project = Project(tmp_path / "demo", tiny.make_model(tmp_path / "model", architecture, **settings))
    project.runs["sft"] = SFT
    project.run(kinds=["data", "train", "prove"])
    monkeypatch.setitem(TOKEN_BUDGET, "cpu", 4)
    assert_parity_of_grpo(project, tmp_path, "dr_grpo", 0.1)
    test_sft(project, tmp_path)
    test_distillation(project, tmp_path)


def assert_parity_of_grpo(warm, tmp_path, loss, kl_coef):
    ours = on_both_paths(warm, GRPO | {"loss": loss, "kl_coef": kl_coef, "temperature": SAMPLING["temperature"]})
    config = trl.GRPOConfig(str(tmp_path), loss_type=loss, beta=kl_coef, **ARGUMENTS, **SAMPLING)
    arguments = {"args": config, "train_dataset": PROMPTS, "reward_funcs": lambda **_: []}
    trainer = unmodified(warm, trl.GRPOTrainer, ours[0], **arguments)
    batch = sampled_batch(ours[0])
    trls_batch = dict(batch)
    if kl_coef:  # trl's side takes the reference's log-probs from its own forward pass, and not from our tree.
        ids, mask = (torch.cat([batch[f"prompt_{key}"], batch[f"completion_{key}"]], 1) for key in ("ids", "mask"))
        with torch.no_grad(), use_adapter(trainer.model, adapter_name="ref"):
            reference, *_ = trainer._get_per_token_logps_and_entropies(
                trainer.model, ids, mask, batch["completion_ids"].shape[1]
            )
        trls_batch["ref_per_token_logps"] = reference
    assert_parity(ours, batch, trainer, trls_batch)


def test_distillation(warm, tmp_path):
    ours = on_both_paths(warm, OPD | {"temperature": SAMPLING["temperature"]})
    config = trl.DistillationConfig(str(tmp_path), beta=1.0, **ARGUMENTS, **SAMPLING)
    teacher = with_sft_adapter(warm, is_trainable=False).merge_and_unload()
    trainer = unmodified(
        warm, trl.DistillationTrainer, ours[0], args=config, teacher_model=teacher, train_dataset=PROMPTS
    )
    batch = sampled_batch(ours[0])
    assert_parity(ours, batch, trainer, batch)


def test_a_variant_of_grpo_changes_the_advantages_on_both_paths(warm):
    class LeavingOneOut(TreeGRPOTrainer):
        def advantages(self, rewards, by_trl):
            others = (rewards.sum(1, keepdim=True) - rewards) / (rewards.shape[1] - 1)
            return super().advantages(rewards, rewards - others)

    plain = trainer_for(warm, GRPO)
    _, expected = loss_and_gradient(plain, sampled_batch(plain))
    for variant in on_both_paths(warm, GRPO, trainer_class=LeavingOneOut):
        _, gradient = loss_and_gradient(variant, sampled_batch(variant))
        assert (gradient - expected * 8 / 7).norm() < 1e-4 * expected.norm()

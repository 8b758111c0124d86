"""Runs that tuneproof did not make: stock trl's output folders, with and without `with_proof`."""

import json
import math
import random
import shutil
import subprocess
import sys
from functools import partial

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from trl import DistillationConfig, DistillationTrainer, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

import tiny
from harness import codes_of, verify
from tuneproof.errors import InputError
from tuneproof.trl import with_proof

PROMPTS = [{"prompt": [{"role": "user", "content": f"see {colour} cat"}]} for colour in tiny.COLOURS * 4]
ARGUMENTS = {"max_steps": 3, "learning_rate": 1e-2, "use_cpu": True, "bf16": False, "pad_to_multiple_of": None}
LORA = {"r": 4, "target_modules": "all-linear"}


def constant(completions, **_):
    return [0.0] * len(completions)


def varied(completions, **_):
    return [random.random() for _ in completions]


def grpo(model, output, reward, wrap=lambda trainer: trainer, parent=None, **arguments):
    start = {"model": str(model), "peft_config": LoraConfig(**LORA)}
    if parent:
        start = {
            "model": PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(model), parent, is_trainable=True)
        }
    config = GRPOConfig(str(output), max_completion_length=3, num_generations=4, **ARGUMENTS | arguments)
    trainer = wrap(GRPOTrainer)(reward_funcs=reward, args=config, train_dataset=Dataset.from_list(PROMPTS), **start)
    trainer.train()
    trainer.save_model()
    return output


@pytest.fixture(scope="module")
def healthy(model, tmp_path_factory):
    return grpo(model, tmp_path_factory.mktemp("healthy"), varied)


def statuses(runs):
    return {claim["name"]: claim["status"] for claim in runs[0]["claims"]}


def test_an_all_zero_adapter_from_stock_trl_is_rejected(model, tmp_path):
    output = grpo(model, tmp_path, constant, logging_steps=1)
    code, runs = verify(output)
    assert (code, codes_of(runs)) == (3, {"no_reward_variance", "weights_unchanged"})
    (output / "checkpoint-3" / "trainer_state.json").unlink()
    assert codes_of(verify(output)[1]) == {"weights_unchanged"}


def test_a_healthy_one_is_not_and_claims_without_evidence_cannot_be_told(healthy):
    for path in (healthy, healthy / "checkpoint-3"):
        code, runs = verify(path)
        assert (code, runs[0]["verdict"]) == (0, "cannot tell")
        assert statuses(runs) == dict.fromkeys(statuses(runs), "cannot tell") | {"weights": "holds"}


@pytest.mark.parametrize("weight_decay", [0.0, 0.1])
def test_a_parent_shows_that_a_warm_start_learnt_nothing(model, healthy, tmp_path, weight_decay):
    output = grpo(model, tmp_path, constant, parent=healthy, weight_decay=weight_decay)
    assert verify(output)[0] == 0
    code, runs = verify(output, "--parent", healthy)
    assert (code, codes_of(runs)) == (3, {"weights_unchanged"})


def test_a_warm_start_that_learnt_passes_against_its_parent(model, healthy, tmp_path):
    code, runs = verify(grpo(model, tmp_path, varied, parent=healthy, learning_rate=1e-5), "--parent", healthy)
    assert (code, statuses(runs)["weights"]) == (0, "holds")


def test_a_parent_that_was_only_rounded_to_bf16_has_not_moved(healthy, tmp_path):
    tensors = load_file(healthy / "adapter_model.safetensors")
    save_file(
        {key: tensor.to(torch.bfloat16) for key, tensor in tensors.items()}, tmp_path / "adapter_model.safetensors"
    )
    (tmp_path / "adapter_config.json").write_bytes((healthy / "adapter_config.json").read_bytes())
    assert verify(tmp_path)[0] == 0
    assert codes_of(verify(tmp_path, "--parent", healthy)[1]) == {"weights_unchanged"}


def test_a_parent_of_another_shape_is_bad_input(healthy, trained):
    with pytest.raises(InputError, match="its modules or ranks differ"):
        verify(healthy, "--parent", trained.stage("train", "sft").folder)


def test_with_proof_records_all_five_claims_and_trains_the_same(model, healthy, tmp_path):
    code, runs = verify(grpo(model, tmp_path, varied, with_proof))
    assert (code, runs[0]["verdict"]) == (0, "proved")
    with_it, without = (load_file(folder / "adapter_model.safetensors") for folder in (tmp_path, healthy))
    assert all(torch.equal(with_it[key], without[key]) for key in without)


USERS_SCRIPT = """
import sys

from datasets import Dataset
from peft import LoraConfig
from transformers import AttentionInterface, AttentionMaskInterface
from trl import SFTConfig, SFTTrainer

before = AttentionInterface()["sdpa"], AttentionMaskInterface()["sdpa"]

from tuneproof.trl import with_proof

model, output = sys.argv[1:]
config = SFTConfig(output, max_steps=1, use_cpu=True, bf16=False)
data = Dataset.from_dict({"text": ["see a red cat"] * 8})
trainer = with_proof(SFTTrainer)(model, config, train_dataset=data, peft_config=LoraConfig())
trainer.model.get_base_model().name_or_path = ""  # This spares the test the process that reloads the adapter.
trainer.train()
assert (AttentionInterface()["sdpa"], AttentionMaskInterface()["sdpa"]) == before, "sdpa was replaced"
"""


def test_with_proof_leaves_transformers_attention_as_it_is(model, tmp_path):
    """It needs a fresh process, because in this one other tests have run token trees."""
    result = subprocess.run([sys.executable, "-c", USERS_SCRIPT, model, tmp_path], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert json.loads((tmp_path / "proof" / "evidence.json").read_text())["probe"]["trained"], "the probe has run"


@pytest.mark.extended
def test_with_proof_rejects_what_the_files_alone_would_pass(model, healthy, tmp_path):
    output = grpo(model, tmp_path, constant, with_proof, parent=healthy, weight_decay=0.1, beta=0.04)
    assert codes_of(verify(output)[1]) == {"no_reward_variance"}


@pytest.mark.extended
@pytest.mark.parametrize("method", ["sft", "opd", "grpo that reuses its samples"])
def test_with_proof_on_other_trainers(model, tmp_path, method):
    common = {"model": str(model), "peft_config": LoraConfig(**LORA)}
    if method == "sft":
        rows = [row | {"completion": [{"role": "assistant", "content": "red"}]} for row in PROMPTS]
        config = SFTConfig(str(tmp_path), gradient_accumulation_steps=2, **ARGUMENTS | {"bf16": True})
        with_proof(SFTTrainer)(args=config, train_dataset=Dataset.from_list(rows), **common).train()
    elif method == "opd":
        teacher = str(tiny.make_model(tmp_path / "teacher", seed=1))
        config = DistillationConfig(str(tmp_path), max_completion_length=3, **ARGUMENTS)
        data = Dataset.from_list(PROMPTS)
        with_proof(DistillationTrainer)(teacher_model=teacher, args=config, train_dataset=data, **common).train()
    else:
        grpo(model, tmp_path, varied, with_proof, num_iterations=2, max_steps=6)
    code, runs = verify(tmp_path)
    assert (code, runs[0]["verdict"]) == (0, "proved")


@pytest.mark.parametrize(
    ("entries", "codes"),
    [
        ([{"loss": 2, "grad_norm": math.inf}, {"loss": 1, "grad_norm": 1}], set()),
        ([{"loss": 2, "grad_norm": math.nan}, {"loss": 2, "grad_norm": math.nan}], {"loss_not_finite"}),
        ([{"loss": 2}, {"loss": math.nan}], {"loss_not_finite"}),
        ([{"reward_std": 0}], set()),
        ([{"reward_std": 0}, {"reward_std": 0}], {"no_reward_variance"}),
    ],
    ids=["fp16 overflow", "never a gradient", "nan loss", "flat until an early checkpoint", "flat to the end"],
)
def test_what_trls_log_can_show(healthy, tmp_path, entries, codes):
    output = shutil.copytree(healthy, tmp_path / "output")
    history = [entry | {"step": step} for step, entry in enumerate(entries, start=1)]
    state = {"global_step": len(entries), "max_steps": 2, "log_history": history}
    (output / "checkpoint-3" / "trainer_state.json").write_text(json.dumps(state))
    assert codes_of(verify(output)[1]) == codes


def test_log_probs_from_a_scripts_own_components_are_checked(model, tmp_path):
    class Detached(GRPOTrainer):
        def _get_per_token_logps_and_entropies(self, *args, **kwargs):
            log_probs, *rest = super()._get_per_token_logps_and_entropies(*args, **kwargs)
            return log_probs.detach(), *rest

    def rollouts(prompts, trainer):
        return {
            "prompt_ids": [[1, 4]] * len(prompts),
            "completion_ids": [[7, 2]] * len(prompts),
            "logprobs": [[-1.0]] * len(prompts),
        }

    with pytest.raises(ValueError, match=r"Detached\._get_per_token_logps_and_entropies: .*have no gradient"):
        grpo(model, tmp_path, varied, lambda _: with_proof(Detached))
    with pytest.raises(ValueError, match="rollout_func: sequence 1 has 1 log-probs for 2 tokens"):
        grpo(model, tmp_path, varied, lambda kind: partial(with_proof(kind), rollout_func=rollouts))

"""Which layers get LoRA, and that the adapter then loads in plain peft, whichever class a checkpoint declares."""

import json

import pytest
import torch
import transformers
from peft import AutoPeftModel, AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

import tiny
from families import make_family
from harness import GRPO, SFT, Project, run_export_worker, verify
from tuneproof.errors import InputError
from tuneproof.workers.models import loading
from tuneproof.workers.models.log_probs import probe_rows, take_probe

pytestmark = pytest.mark.extended
SHORT = SFT | {"steps": 3}
SHARED_EXPERT = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "num_hidden_layers": 4}


def trained_on(model, folder):
    project = Project(folder / "demo", model)
    project.runs["sft"] = dict(SHORT)
    project.run(("data", "train", "prove"))
    assert project.verdict("sft").reasons == []
    return project


def declared_class(folder):
    return getattr(transformers, AutoConfig.from_pretrained(folder).architectures[0]).from_pretrained(folder)


def exported(project, form):
    target = project.folder / form
    assert run_export_worker(project, "sft", target, form) == 0
    return target


def assert_reproduces_probe(model, project):
    probe = project.evidence("sft").probe
    assert take_probe(model, probe_rows(probe.sequences, probe.scored), on_tree=False) == pytest.approx(
        probe.trained, abs=1e-3
    )
    assert probe.trained != pytest.approx(probe.start, abs=0.05)


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3"])
def test_keys_are_those_of_the_declared_class_and_plain_peft_reproduces_the_probe(family, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # An export looks for a local base here.
    # With four layers, peft would shorten the list of layers to their endings.
    layer_types = ["linear_attention" if family == "qwen3_5" else "sliding_attention", "full_attention"] * 2
    model = make_family(tmp_path / family, family, num_hidden_layers=4, layer_types=layer_types, vocab_size=512)
    project = trained_on(model, tmp_path)
    adapter = project.stage("train", "sft").folder / "adapter"
    assert all(key.startswith("base_model.model.model.language_model.layers.") for key in project.adapter("sft"))
    assert_reproduces_probe(PeftModel.from_pretrained(declared_class(model), adapter), project)

    folder = exported(project, "adapter")
    assert_reproduces_probe(PeftModel.from_pretrained(declared_class(model), folder), project)
    assert_reproduces_probe(AutoPeftModelForCausalLM.from_pretrained(folder), project)
    assert_reproduces_probe(declared_class(exported(project, "merged")), project)
    if family == "qwen3_5":
        assert_reproduces_probe(AutoPeftModel.from_pretrained(folder), project)
        for saved in (adapter, folder):
            with pytest.raises(ValueError, match="not found in the base model"):
                PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(model), saved)


def test_the_fast_path_stays_on_beside_a_vision_tower(tmp_path):
    model = make_family(tmp_path / "model", "qwen3_5", layer_types=["full_attention"] * 2)
    assert trained_on(model, tmp_path).evidence("sft").notes["fast_path"] == "on"


def test_an_adapter_with_the_keys_of_the_text_class_is_verified_and_exported_with_the_declared_ones(
    tmp_path, monkeypatch
):
    model = make_family(tmp_path / "model", "qwen3_5")
    with monkeypatch.context() as first_release:
        first_release.setattr(loading, "model_class", lambda config, vision: AutoModelForCausalLM)
        project = trained_on(model, tmp_path)
    assert all(key.startswith("base_model.model.model.layers.") for key in project.adapter("sft"))
    assert verify(project.stage("train", "sft").folder)[0] == 0
    assert_reproduces_probe(PeftModel.from_pretrained(declared_class(model), exported(project, "adapter")), project)
    assert_reproduces_probe(declared_class(exported(project, "merged")), project)


@pytest.mark.parametrize("renamed", [".layers.", ".layers.1."], ids=["all keys", "one layer's keys"])
def test_an_adapter_whose_keys_fit_no_layer_does_not_load(model, tmp_path, renamed):
    get_peft_model(tiny.load(model), LoraConfig(target_modules="all-linear")).save_pretrained(tmp_path)
    tensors = load_file(file := tmp_path / "adapter_model.safetensors")
    save_file({key.replace(renamed, ".blocks."): tensor for key, tensor in tensors.items()}, file)
    with pytest.raises(RuntimeError, match="missing adapter keys"):
        loading.load_adapter(tiny.load(model), tmp_path)


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_moe", "qwen2_moe"])
def test_experts_stay_frozen_and_a_line_says_so(family, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if family == "qwen2_moe":  # Its shared expert's layers have the names that peft gives to the stacked experts.
        model = tiny.make_model(tmp_path / family, family, shared_expert_intermediate_size=16, **SHARED_EXPERT)
    else:
        model = make_family(tmp_path / family, family)
    project = trained_on(model, tmp_path)
    assert any("experts and their routers stay frozen" in line for line in project.heard.lines)
    assert project.evidence("sft").notes["experts"] == "frozen"
    blocks = {key.split(".")[-4] for key in project.adapter("sft")}
    assert blocks == ({"self_attn", "shared_expert"} if family == "qwen2_moe" else {"self_attn"})
    folder = exported(project, "adapter")
    assert not json.loads((folder / "adapter_config.json").read_text())["target_parameters"]
    assert_reproduces_probe(AutoPeftModelForCausalLM.from_pretrained(folder), project)


def test_grpo_goes_on_with_a_mixture_s_adapter_and_experts_cannot_be_asked_for(tmp_path):
    project = trained_on(make_family(tmp_path / "model", "qwen3_moe", num_experts=64), tmp_path)
    reward = project.function("return len(completion) % 3")
    project.runs["grpo"] = GRPO | {"steps": 2, "batch_size": 2, "mask_truncated": False, "reward": reward}
    assert project.codes("grpo") == set()
    project.runs["experts"] = SHORT | {"lora_modules": ["down_proj"]}
    with pytest.raises(InputError, match="no linear layer 'down_proj' outside its experts and routers"):
        project.run()


def test_an_adapter_that_has_lora_on_the_experts_still_loads(tmp_path):
    model, ids = make_family(tmp_path / "model", "qwen3_moe"), torch.tensor([[5, 6, 7]])
    saved = get_peft_model(tiny.load(model), LoraConfig(target_modules="all-linear", init_lora_weights=False))
    loading.save_adapter(saved, tmp_path / "adapter")
    assert saved.active_peft_config.target_parameters
    loaded = loading.load_adapter(tiny.load(model), tmp_path / "adapter")
    torch.testing.assert_close(loaded(ids).logits, saved(ids).logits)

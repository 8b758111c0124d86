"""`quantization = "nf4"`, with real bitsandbytes, and checkpoints that are stored in MXFP4."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file, save_file

import tiny
from families import make_family
from harness import GRPO, OPD, SFT, Project, invoke, run_export_worker
from tuneproof.errors import InputError
from tuneproof.export.card import model_card
from tuneproof.records.runs import current_runs
from tuneproof.runtime import software
from tuneproof.workers.models.loading import load_adapter, load_base
from tuneproof.workers.models.log_probs import probe_rows, take_probe
from tuneproof.workers.models.rendering import Renderer
from tuneproof.workers.rollouts.engine import engine_for
from tuneproof.workers.rollouts.environments import ModelTarget
from tuneproof.workers.training.policy import base_checksum

PREFERENCES = {"start_from": "sft", "pairs": "rollouts", "steps": 3, "batch_size": 8, "learning_rate": 3e-3}
RUNS = {
    "sft": SFT,
    "grpo": GRPO | {"steps": 3},
    "opd": OPD | {"steps": 3},
    "dpo": PREFERENCES | {"method": "dpo"},
    "ipo": PREFERENCES | {"method": "ipo"},
}


def in_four_bits(folder, model, runs, **top):
    project = Project(folder / "demo", model)
    project.config.update(quantization="nf4", runs=dict(runs), **top)
    return project


@pytest.fixture(scope="module")
def quantized(tmp_path_factory, model):
    project = in_four_bits(tmp_path_factory.mktemp("nf4"), model, RUNS)
    project.run()
    return project


def four_bit_weights(model):
    return [parameter for parameter in model.parameters() if parameter.dtype == torch.uint8]


def exported(project, form, folder):
    assert run_export_worker(project, "sft", folder / form, form) == 0
    return folder / form


def distance_from_probe(model, project):
    probe = project.evidence("sft").probe
    taken = take_probe(model, probe_rows(probe.sequences, probe.scored), on_tree=False)
    return max(abs(here - in_trainer) for here, in_trainer in zip(taken, probe.trained, strict=True))


def test_it_is_fingerprinted_with_bitsandbytes_version_for_every_stage_that_loads_the_model(project):
    project.runs["sft"] = SFT
    plain = {stage.recipe.fingerprint for stage in project.plan().stages()}
    project.config["quantization"] = "nf4"
    changed = [stage.recipe for stage in project.plan().stages() if stage.recipe.fingerprint not in plain]
    assert sorted(recipe.kind for recipe in changed) == ["eval", "eval", "prove", "train"]
    version = software.installed_version("bitsandbytes")
    assert {(recipe.runtime.quantization, recipe.runtime.software["bitsandbytes"]) for recipe in changed} == {
        ("nf4", version)
    }


def test_it_is_refused_where_it_cannot_work(project, monkeypatch):
    project.config["quantization"], project.runs["sft"] = "nf4", SFT | {"backend": "verl"}
    with pytest.raises(InputError, match=r'not supported on verl: 4-bit weights. Set `backend = "trl"`'):
        project.plan()
    project.runs["sft"] = SFT
    project.config.update(sampler="vllm", device="cuda", precision="bf16")
    with pytest.raises(InputError, match=r"sampler: .*4-bit weights"):
        project.plan()
    project.config.update(sampler="transformers", device="cpu")
    installed = software.installed_version
    monkeypatch.setattr(software, "installed_version", lambda name: None if name == "bitsandbytes" else installed(name))
    with pytest.raises(InputError, match=r"quantization: .*needs bitsandbytes.*`nf4` extra"):
        project.plan()


@pytest.mark.extended
def test_every_method_is_proved_on_the_tree_and_scored_beside_a_base_in_four_bits(quantized):
    rows = {row.run: row for row in quantized.run().rows}
    assert {run: rows[run].verdict for run in RUNS} == dict.fromkeys(RUNS, "proved")
    assert {quantized.evidence(run).notes["fast_path"] for run in RUNS} == {"on"}
    assert rows["sft"].lift > 0.2
    for run in ("base", "sft"):
        assert len(four_bit_weights(engine_for(quantized.stage("eval", run)).sampler.model)) == 14


@pytest.mark.extended
def test_off_the_tree_the_same_adapter_is_trained(quantized, tmp_path):
    project = quantized.copy(tmp_path / "demo")
    project.config["runs"] = {"sft": SFT, "grpo": RUNS["grpo"] | {"fast_path": False}}
    assert project.codes("grpo") == set()
    torch.testing.assert_close(project.adapter("grpo"), quantized.adapter("grpo"), atol=2e-4, rtol=0)


@pytest.mark.extended
def test_the_base_checksum_covers_the_codes_and_their_scales(quantized, model):
    stage = quantized.stage("train", "sft")
    policy = load_adapter(load_base(model, stage.recipe.runtime, Renderer.load(model)), stage.folder / "adapter")
    checksums = [base_checksum(policy)]
    assert checksums == [quantized.evidence("sft").base_after]
    weight = four_bit_weights(policy)[0]
    for tensor in (weight.data, weight.quant_state.absmax):
        tensor[0] += 1
        checksums.append(base_checksum(policy))
    assert len(set(checksums)) == 3


@pytest.mark.extended
def test_a_teacher_is_quantised_and_a_target_is_not(model, tmp_path):
    twin = shutil.copytree(model, tmp_path / "twin")
    project = in_four_bits(tmp_path, model, {"opd": OPD | {"teacher": str(twin), "steps": 1}})
    project.run(("data", "train"))
    assert project.steps("opd")[0].loss == pytest.approx(0, abs=1e-6)
    project.config["runs"], project.task["under_test"] = {}, {"model": str(twin), "scorer": "exact"}
    stage = project.stage("eval", "base")
    assert not four_bit_weights(ModelTarget(stage, stage.recipe.prompting.target, False).sampler.model)


@pytest.mark.extended
def test_the_card_s_code_loads_an_export_that_reproduces_the_probe(quantized, tmp_path, monkeypatch):
    (run,) = (run for run in current_runs(quantized.published) if run.entry.label.run == "sft")
    for form, words in {"adapter": "load them in the same way", "merged": "those weights, dequantised"}.items():
        card, names = model_card(run.record, None, form == "merged"), {}
        monkeypatch.chdir(exported(quantized, form, tmp_path))
        Path((base := Path(quantized.config["model"])).name).symlink_to(base)
        assert words in card
        exec(card.split("```python")[1].split("print(reply(")[0], names)
        # On a CPU, bitsandbytes' kernel for inference needs wider layers than the tiny model has.
        for layer in names["model"].modules():
            layer.support_avx512bf16_for_cpu = False
        assert bool(four_bit_weights(names["model"])) == (form == "adapter")
        assert distance_from_probe(names["model"], quantized) < 1e-3
    assert distance_from_probe(AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter"), quantized) > 0.01


@pytest.mark.extended
def test_export_says_so_if_bitsandbytes_is_gone(quantized, tmp_path, monkeypatch):
    installed = software.installed_version
    monkeypatch.setattr(software, "installed_version", lambda name: None if name == "bitsandbytes" else installed(name))
    with pytest.raises(InputError, match="needs bitsandbytes"):
        invoke("export", "sft", tmp_path / "out", "--results", quantized.results)


@pytest.mark.extended
def test_in_bf16_the_adapter_stays_in_fp32_and_can_be_merged(model, tmp_path):
    project = in_four_bits(tmp_path, model, {"sft": SFT, "grpo": RUNS["grpo"]}, precision="bf16")
    assert project.codes("grpo") == set()
    assert {tensor.dtype.name for run in project.runs for tensor in project.adapter(run).values()} == {"float32"}
    assert distance_from_probe(tiny.load(exported(project, "merged", tmp_path)), project) < 0.1


@pytest.mark.extended
@pytest.mark.parametrize("family", ["gpt2", "qwen3_5", "qwen3_moe"])
def test_other_kinds_of_layer_train_and_merge(family, tmp_path):
    model = (tiny.make_model if family == "gpt2" else make_family)(tmp_path / "model", family)
    project = in_four_bits(tmp_path, model, {"sft": SFT | {"steps": 3}})
    project.run(("data", "train", "prove"))
    assert project.verdict("sft").reasons == []
    assert distance_from_probe(tiny.load(exported(project, "merged", tmp_path)), project) < 1e-3


FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def stored_in_mxfp4(folder):
    """Gives a gpt-oss random experts in the published format, and returns their values by the format's definition."""
    tensors, values, generator = load_file(folder / "model.safetensors"), {}, torch.Generator().manual_seed(0)
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32), generator=generator)
        tensors[f"{name}_blocks"] = (codes[..., 0::2] | codes[..., 1::2] << 4).to(torch.uint8)
        tensors[f"{name}_scales"] = torch.full(codes.shape[:-1], 127 - 4, dtype=torch.uint8)
        values[name] = (FP4[codes] * 2**-4).flatten(2).transpose(1, 2)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    config["quantization_config"] = {"quant_method": "mxfp4", "modules_to_not_convert": kept}
    (folder / "config.json").write_text(json.dumps(config))
    return values


@pytest.mark.extended
def test_a_checkpoint_in_mxfp4_is_dequantised_trained_and_exported(tmp_path):
    values = stored_in_mxfp4(model := make_family(tmp_path / "model", "gpt_oss"))
    project = Project(tmp_path / "demo", model)
    project.config["precision"], project.runs["sft"] = "bf16", SFT | {"steps": 4}
    project.run(("data", "train", "prove"))
    assert project.verdict("sft").reasons == []
    loaded = load_base(model, project.stage("train", "sft").recipe.runtime, Renderer.load(model))
    assert len(values) == 4
    assert all(torch.equal(loaded.get_parameter(name), tensor.bfloat16()) for name, tensor in values.items())
    exported(project, "adapter", tmp_path)
    merged = tiny.load(exported(project, "merged", tmp_path))
    assert all(torch.equal(merged.get_parameter(name), tensor) for name, tensor in values.items())

    project.runs["sft"] = SFT | {"backend": "verl"}
    with pytest.raises(InputError, match="stored in MXFP4, which verl cannot train"):
        project.plan()
    project.config["quantization"], project.runs["sft"] = "nf4", SFT
    with pytest.raises(InputError, match="cannot be quantised again"):
        project.plan()

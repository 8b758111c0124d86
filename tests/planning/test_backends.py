"""Backends as planning sees them, and what stands between a trainer and a sampler that is another engine."""

import json
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from batches import loss_and_gradient, sampled_batch, trainer_for
from families import make_family
from harness import GRPO, OPD, ROOT, SFT
from tuneproof.errors import InputError
from tuneproof.methods.grpo import Grpo
from tuneproof.methods.registry import METHODS
from tuneproof.methods.spec import MAX_IMPORTANCE
from tuneproof.runtime.backends import BACKENDS, IMAGES, NF4
from tuneproof.stages.recipes import LocalModel, Lora, Runtime, TrainRecipe
from tuneproof.workers.sampling.completions import Completion, DecodingRules
from tuneproof.workers.sampling.samplers import follow
from tuneproof.workers.training.plan import schedule
from tuneproof.workers.trl.training import TrlTraining
from tuneproof.workers.verl.card_shares import card_shares, micro_batch_tokens
from tuneproof.workers.verl.translation import VerlInputs, on_policy_settings, sft_settings
from tuneproof.workflow.rounds import Rounds

VERL = {"backend": "verl"}
SAMPLED = OPD | VERL | {"estimator": "sampled"}
CUDA = {"device": "cuda"}


@pytest.mark.parametrize(
    ("top", "run", "message"),
    [
        ({}, SFT | {"gpus": 2}, 'runs.run.gpus: .*Set `backend = "verl"`'),
        ({}, SFT | {"sequence_parallel": 2}, 'runs.run.sequence_parallel: .*Set `backend = "verl"`'),
        ({}, SFT | VERL | {"fast_path": True}, "runs.run.fast_path: .*Remove `fast_path`"),
        ({}, OPD | VERL, 'runs.run.estimator: .*Set `estimator = "sampled"`'),
        ({}, SAMPLED | {"temperature": 0.7}, "runs.run.temperature: .*Set `temperature = 1.0`"),
        ({}, SAMPLED | {"gpus": 1}, "runs.run.gpus: .*teacher.*Set `gpus = 2`"),
        ({}, SFT | VERL | {"gpus": 3}, "runs.run.batch_size: .*cards would idle. Set `batch_size = 9`"),
        ({}, GRPO | VERL | {"gpus": 6}, "runs.run.batch_size: 32 rows .* Set `batch_size = 6`"),
        ({}, SFT | VERL | {"sequence_parallel": 2}, "runs.run.sequence_parallel: .*Set `gpus = 2`"),
        ({}, SAMPLED | {"gpus": 4, "sequence_parallel": 2}, "beside the teacher's.*Set `gpus = 5`"),
        ({}, SFT | VERL | {"gpus": 4, "nodes": 2}, "runs.run.nodes: .*Set `ray_address`"),
        ({}, SFT | VERL | {"gpus": 3, "sequence_parallel": 3}, r"sequence_parallel: 4 heads .*from: \[1, 2, 4\]"),
        ({"device": "auto", "ray_address": "127.0.0.1:1"}, SFT | VERL, "it would train on the CPUs of `ray_address`"),
        (CUDA | {"precision": "fp32"}, GRPO | VERL, 'runs.run.backend: .*vLLM.*needs `precision = "bf16"`'),
        ({"sampler": "vllm"}, SFT, 'sampler: vLLM needs `device = "cuda"`'),
    ],
)
def test_what_cannot_be_honoured_is_refused_with_the_key_that_fixes_it(project, monkeypatch, top, run, message):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    project.config.update(top, runs={"sft": SFT, "run": run})
    with pytest.raises(InputError, match=message):
        project.plan()


def test_a_constraint_is_refused_where_the_sampler_would_ignore_it(project):
    project.task["constraint"] = {"choice": ["red", "green", "blue"]}
    project.runs.update(sft=SFT | VERL, grpo=GRPO)
    project.plan()
    project.runs["grpo"] = GRPO | VERL
    with pytest.raises(InputError, match=r"runs\.grpo\.backend: .*Structured output"):
        project.plan()


def test_more_gpus_than_the_machine_has_need_a_cluster(project, tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 9.0 9.0\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    project.config.update(device="auto", runs={"sft": SFT | VERL | {"gpus": 4}})
    with pytest.raises(InputError, match=r"runs\.sft\.gpus: it needs 4 GPUs, and 2 are visible"):
        project.plan()
    project.config["ray_address"] = "127.0.0.1:6379"
    assert project.stage("train", "sft").recipe.runtime.gpus == 4


def test_each_stage_is_keyed_by_the_environment_that_runs_it(project):
    project.config.update(CUDA, sampler="vllm", runs={"sft": SFT, "grpo": GRPO, "verl": GRPO | VERL})
    stages = [*(project.stage("train", run) for run in project.runs), project.stage("eval", "verl")]
    assert [stage.venv for stage in stages] == [None, "trl-cuda", "verl-cuda", "trl-cuda"]
    for stage in stages[1:]:
        locked, software = (ROOT / "envs" / f"{stage.venv}.lock").read_text(), stage.recipe.runtime.software
        assert "vllm" in software and all(f"\n{name}=={version}\n" in locked for name, version in software.items())


def test_a_model_with_a_vision_tower_is_refused_sequence_parallelism(project, tmp_path):
    project.config["model"] = str(make_family(tmp_path / "model", "gemma3"))
    project.runs["sft"] = SFT | VERL | {"gpus": 2, "sequence_parallel": 2}
    with pytest.raises(InputError, match=r"runs\.sft\.sequence_parallel: .*vision tower"):
        project.plan()


def test_vllms_share_on_verl_is_what_the_ranks_leave_of_the_card(project, tmp_path):
    sizes = {"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8}
    llama_8b = sizes | {"intermediate_size": 14336, "vocab_size": 128256, "tie_word_embeddings": False}
    (tmp_path / "config.json").write_text(json.dumps(llama_8b))
    known = {"model": tmp_path, "teacher": tmp_path, "longest": 1024}
    inputs = VerlInputs(**dict.fromkeys(VerlInputs._fields) | known)
    project.config.update(CUDA, sampler="transformers", runs={"sft": SFT})

    def shares(run, gibibytes):
        project.runs["run"] = run
        settings = card_shares(project.stage("train", "run").recipe, inputs, False, gibibytes * 2**30)
        return [value for key, value in settings.items() if key.endswith("gpu_memory_utilization")]

    # The weights take 15 GiB and the adapter's state 0.8, of which a rank has its part. 3 GiB stay free.
    assert shares(GRPO | VERL, 80) == pytest.approx([(80 - 15.8 - 3) / 80], abs=0.005)
    assert shares(GRPO | VERL | {"gpus": 4}, 24) == pytest.approx([(24 - 15.8 / 4 - 3) / 24], abs=0.005)
    assert shares(SAMPLED, 80) == pytest.approx([(80 - 15.8 - 3) / 80, 0.9], abs=0.005)
    with pytest.raises(InputError, match=r"gpus: vLLM needs 15\.1 GiB for the model .* 5\.3 GiB .*Raise `gpus`"):
        shares(GRPO | VERL, 24)


def test_verls_micro_batch_and_its_sequences_with_a_state_grow_with_the_card(project, tmp_path):
    sizes = {"hidden_size": 2560, "num_hidden_layers": 32, "num_attention_heads": 16, "num_key_value_heads": 4}
    layers = ["linear_attention", "linear_attention", "linear_attention", "full_attention"] * 8
    hybrid_4b = sizes | {"head_dim": 256, "intermediate_size": 9216, "vocab_size": 248320, "layer_types": layers}
    (tmp_path / "config.json").write_text(json.dumps(hybrid_4b))
    known = {"model": tmp_path, "teacher": tmp_path, "longest": 1024, "token_budget": 4096}
    inputs = VerlInputs(**dict.fromkeys(VerlInputs._fields) | known)
    project.config.update(CUDA, sampler="transformers", runs={"sft": SFT, "run": SAMPLED})
    recipe, cards = project.stage("train", "run").recipe, [24 * 2**30, 141 * 2**30]

    small, large = (micro_batch_tokens(recipe, inputs, False, card) for card in cards)
    assert 1024 <= small < 4096 < large <= 16384 and micro_batch_tokens(recipe, inputs, False, None) == 4096
    small, large = (card_shares(recipe, inputs, False, card) for card in cards)
    assert [value for key, value in large.items() if key.endswith("max_num_seqs")] == [256, 256]
    # vLLM keeps a state of 32 heads of 128 x 128 numbers in fp32 for each of 24 layers, beside 7.3 GiB of weights.
    states = (small["actor_rollout_ref.rollout.gpu_memory_utilization"] * 24 - 7.3) * 2**30 / (24 * 32 * 128**2 * 4)
    assert 8 <= small["actor_rollout_ref.rollout.max_num_seqs"] < states / 3 < 256


def test_ranks_are_part_of_the_recipe_and_the_clusters_address_is_not(project):
    def fingerprint(**keys):
        project.runs["sft"] = SFT | keys
        return project.stage("train", "sft").recipe.fingerprint

    layouts = [{}, VERL, VERL | {"gpus": 2}, VERL | {"gpus": 2, "sequence_parallel": 2}]
    assert len({fingerprint(**keys) for keys in layouts}) == len(layouts)
    before, project.config["ray_address"] = fingerprint(**VERL), "127.0.0.1:6379"
    assert fingerprint(**VERL, gpus=1) == before


@pytest.mark.parametrize(("device", "threads"), [("cpu", [4, 8]), ("cuda", [2, 4])])
def test_a_run_on_verl_gets_cores_for_its_ranks(project, monkeypatch, device, threads):
    monkeypatch.setattr("tuneproof.planning.jobs.gpu_ids", lambda: list("0123"))
    project.config.update(device=device, runs={"one": SFT, "two": SFT | VERL | {"gpus": 2}})
    jobs = Rounds(project.file, project.results, cores=8).next()
    assert [job.threads for job in jobs if job.rule == "train"] == threads


def heading(backend, sampler):
    return f'{backend.name}, `sampler = "vllm"`' if sampler == "vllm" and not backend.runs_on_ray else backend.name


def support_table():
    """The Markdown table that docs/backends.md must hold."""
    columns = {heading(b, sampler): (b, sampler) for b in BACKENDS.values() for sampler in ("transformers", "vllm")}
    available_on = {name.upper(): method.backends for name, method in METHODS.items()}
    available_on |= {option.title: option.backends for method in METHODS.values() for option in method.options}
    rows = {title: [backend.name in names for backend, _ in columns.values()] for title, names in available_on.items()}
    for feature in (feature for backend in BACKENDS.values() for feature in backend.features):
        samplers = ["transformers"] if feature in (IMAGES, NF4) else ["transformers", "vllm"]
        rows[feature.title] = [feature in b.features and sampler in samplers for b, sampler in columns.values()]
    body = [[title, *("yes" if mark else "no" for mark in marks)] for title, marks in rows.items()]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in [["", *columns], ["---"] * (len(columns) + 1), *body])


def test_the_manual_has_the_table_that_planning_enforces():
    assert support_table() in (ROOT / "docs" / "backends.md").read_text()


@given(prompts=st.integers(1, 70), batch=st.integers(1, 40), steps=st.integers(1, 12))
def test_verl_is_set_up_for_exactly_the_steps_that_were_asked(prompts, batch, steps):
    recipe = TrainRecipe(
        code="",
        backend="verl",
        model=LocalModel(content=""),
        parent=None,
        data="",
        seed=0,
        settings=Grpo(steps=steps, batch_size=batch),
        lora=Lora(rank=1, alpha=1, modules=None),
        runtime=Runtime(device="cpu", precision="fp32", gpus=0, fast_path=False, software={}),
    )
    inputs = VerlInputs(**dict.fromkeys(VerlInputs._fields, Path()) | {"longest": 9, "token_budget": 8})
    rows, _ = schedule(prompts, steps * batch, 0, lambda index: True)
    for settings in (sft_settings(recipe, inputs), on_policy_settings(recipe, inputs)):
        # verl drops a last partial batch, and ends at the epoch limit or the step limit.
        batches, dropped = divmod(len(rows), settings["data.train_batch_size"])
        updates = min(batches * settings["trainer.total_epochs"], settings["trainer.total_training_steps"])
        assert (updates * settings.get("actor_rollout_ref.actor.ppo_epochs", 1), dropped) == (steps, 0)
    counts = [rows.count(index) for index in range(prompts)]
    assert max(counts) - min(counts) <= 1


@pytest.mark.parametrize("fast_path", [True, False])
@pytest.mark.parametrize(("odds", "weight"), [(1.0, 1.0), (0.5, 0.5), (1.5, 1.5), (9.0, MAX_IMPORTANCE)])
def test_another_engines_samples_are_weighted_by_their_importance(warm, monkeypatch, fast_path, odds, weight):
    trainer = trainer_for(warm, GRPO | {"fast_path": fast_path, "mask_truncated": False})
    assert trainer.training.sampler  # Made while it is still the model itself.
    monkeypatch.setattr(TrlTraining, "has_separate_sampler", True)
    batch = sampled_batch(trainer)
    sampled = batch.pop("sampling_per_token_logps")
    _, plain = loss_and_gradient(trainer, batch)
    _, weighted = loss_and_gradient(trainer, batch | {"sampling_per_token_logps": sampled - torch.tensor(odds).log()})
    assert (weighted - weight * plain).norm() < 1e-4 * plain.norm()


def test_another_engines_tokens_are_cut_by_the_same_rules():
    rules = DecodingRules(5, stop_ids=[0], stop=["2, 3"])
    follow(completion := Completion(rules), [1, 2, 3, 4, 0], [-0.1, -0.2, -0.3, -0.4, -0.5])
    assert (completion.ids, completion.log_probs, completion.has_stopped) == ([1, 2, 3], [-0.1, -0.2, -0.3], True)
    follow(completion := Completion(rules), [1, 2], [0.0, 0.0])
    assert not completion.is_done
    follow(completion, [3, 4], [0.0, 0.0])
    assert (completion.ids, completion.is_done) == ([1, 2, 3], True)

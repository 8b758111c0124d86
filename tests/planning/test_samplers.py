"""Which sampler planning gives each stage, and how much of the card vLLM gets."""

import json
import shutil

import pytest
from PIL import Image

import tiny
from harness import GRPO, OPD, SFT, invoke
from tuneproof.errors import InputError
from tuneproof.planning.planner import expand
from tuneproof.runtime import devices, software
from tuneproof.runtime.libraries import unused_libraries
from tuneproof.runtime.sizes import model_sizes
from tuneproof.runtime.vllm_memory import GIB, HEADROOM, MOST_SEQUENCES, Workload, vllm_memory
from tuneproof.workers.sampling import vllm_sampler
from tuneproof.workflow.rounds import Rounds
from vllm_tier import runtime_of

QWEN3 = {"num_key_value_heads": 8, "head_dim": 128, "vocab_size": 151_936, "max_position_embeddings": 40_960}
SIZE_KEYS = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads")
CONFIGS = {
    name: QWEN3 | dict(zip(SIZE_KEYS, values, strict=True))
    for name, values in {"0.6B": (28, 1024, 3072, 16), "4B": (36, 2560, 9728, 32), "8B": (36, 4096, 12_288, 32)}.items()
}
TRAINING = Workload(sequences=64, tokens=1024, lora_rank=16, trains=True)


@pytest.fixture
def box(project, monkeypatch):
    """A pipeline that is planned as on a machine with a card of 24 GiB, where `make setup` has installed vLLM."""
    installed = software.installed_version
    monkeypatch.setattr(software, "installed_version", lambda name: "0.30.0" if name == "vllm" else installed(name))
    monkeypatch.setattr(devices, "_gpu_capabilities", lambda: [8.9])
    monkeypatch.setattr(devices, "card_bytes", lambda: 24 * GIB)
    project.config.update(device="cuda", runs={"sft": dict(SFT), "grpo": dict(GRPO)})
    return project


def with_config(project, name="model", **keys):
    folder = shutil.copytree(project.config["model"], project.folder / name)
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | keys))
    return str(folder)


def on_vllm(project):
    stages = [stage for stage in project.plan().stages() if hasattr(stage.recipe, "runtime")]
    return {f"{stage.recipe.kind} {stage.label.run}" for stage in stages if stage.recipe.runtime.sampler == "vllm"}


SCORING = {"eval base", "prove sft", "eval sft", "prove grpo", "eval grpo"}


def test_on_a_cpu_the_default_is_our_own_sampler_under_the_same_fingerprints(box):
    box.config["device"] = "cpu"
    by_default = box.plan().stages()
    box.config["sampler"] = "transformers"
    assert by_default == box.plan().stages() and not on_vllm(box)


def test_on_a_gpu_all_that_samples_does_so_with_the_vllm_that_is_installed(box):
    box.task["constraint"] = {"choice": tiny.COLOURS}
    assert on_vllm(box) == {*SCORING, "train grpo"}
    stages = [box.stage(kind, "grpo") for kind in ("train", "prove", "eval")]
    assert {(stage.venv, stage.placement.vllm_needs.has_constraint) for stage in stages} == {(None, True)}
    box.config["sampler"] = "transformers"
    assert not on_vllm(box)


OBSTACLES = {
    "`precision": lambda box, patch: box.config.update(precision="fp32"),
    "a card with bf16": lambda box, patch: patch.setattr(devices, "_gpu_capabilities", lambda: [7.5]),
    "`quantization`": lambda box, patch: box.config.update(quantization="nf4"),
    "`lora_rank` of at most 512": lambda box, patch: box.runs["sft"].update(lora_rank=513),
    "only together with in_proj_qkv": lambda box, patch: box.runs["sft"].update(lora_modules=["in_proj_z"]),
    "to GPT2LMHeadModel": lambda box, patch: box.config.update(
        model=with_config(box, architectures=["GPT2LMHeadModel"])
    ),
}


@pytest.mark.parametrize("reason", OBSTACLES)
def test_where_vllm_cannot_serve_auto_says_why_and_vllm_is_refused(box, monkeypatch, reason):
    OBSTACLES[reason](box, monkeypatch)
    stages = [stage for stage in expand(box.file, box.results).stages() if stage.recipe.kind in ("prove", "eval")]
    assert all(
        stage.recipe.runtime.sampler == "transformers" and reason in stage.placement.why_no_vllm for stage in stages
    )
    box.config["sampler"] = "vllm"
    with pytest.raises(InputError, match=f"sampler: .*{reason}"):
        box.plan()


def test_a_task_with_images_leaves_the_other_tasks_on_vllm(box):
    (box.folder / "shapes.csv").write_text("text,category,picture\n" + "".join(f"{n},red,a.png\n" for n in range(4)))
    Image.new("RGB", (4, 4)).save(box.folder / "a.png")
    box.config["tasks"]["shapes"] = {"train": "shapes.csv", "test_size": 2, "images": "picture"}
    stages = [stage for stage in expand(box.file, box.results).stages() if stage.recipe.kind == "eval"]
    samplers = {(stage.label.task, stage.recipe.runtime.sampler) for stage in stages}
    assert samplers == {("colours", "vllm"), ("shapes", "transformers")}


def test_an_architecture_that_no_test_confirms_gets_vllm_only_by_name(box):
    box.config["model"] = with_config(box, architectures=["ArceeForCausalLM"])
    assert "no test has shown" in box.stage("eval", "base").placement.why_no_vllm and not on_vllm(box)
    box.config["sampler"] = "vllm"
    assert on_vllm(box) == {*SCORING, "train grpo"}


def test_auto_installs_nothing_beside_trainers_that_are_there_and_plan_says_so(box, monkeypatch):
    monkeypatch.setattr(software, "vllm_is_installed", lambda device: False)
    assert {stage.venv for stage in box.plan().stages()} == {None}
    output = invoke("plan", box.file, "--results", box.results).stdout
    assert "6 stages sample without vLLM: it is not installed" in output


def test_a_served_teacher_needs_no_vllm_here(box):
    teacher = {"url": "http://127.0.0.1:1/v1", "model": "big", "tokenizer": box.config["model"]}
    box.config.update(sampler="vllm", runs={"opd": OPD | {"teacher": teacher}})
    assert on_vllm(box) == {"eval base", "train opd", "prove opd", "eval opd"}
    assert box.stage("eval", "teacher big", None)


def test_a_training_goes_without_vllm_where_two_copies_do_not_fit(box):
    box.config["model"] = with_config(box, **CONFIGS["8B"])
    stages = {f"{stage.recipe.kind} {stage.label.run}": stage for stage in expand(box.file, box.results).stages()}
    assert "does not fit beside the trainer's in 24 GiB" in stages["train grpo"].placement.why_no_vllm
    assert {stages[name].recipe.runtime.sampler for name in SCORING} == {"vllm"}


def trains_with_vllm(box, run):
    stages = expand(box.file, box.results).stages()
    [stage] = [stage for stage in stages if (stage.recipe.kind, stage.label.run) == ("train", run)]
    return stage.recipe.runtime.sampler == "vllm"


def test_only_a_teacher_with_weights_of_its_own_takes_vllms_room(box):
    teacher = with_config(box, "teacher", **CONFIGS["4B"])
    box.config["model"] = with_config(box, **CONFIGS["4B"])
    box.runs.update(own=dict(OPD), other=OPD | {"teacher": teacher})
    assert trains_with_vllm(box, "own") and not trains_with_vllm(box, "other")


def test_cudas_own_memory_takes_vllms_room_too(box, monkeypatch):
    box.config["model"] = with_config(box, **CONFIGS["4B"])
    monkeypatch.setattr(devices, "card_bytes", lambda: 20 * GIB)
    assert memory("4B", 20) and not memory("4B", 20, others=1)
    assert not trains_with_vllm(box, "grpo")


def test_a_proofs_engine_leaves_room_for_the_target_of_its_evaluation(box):
    box.task["under_test"] = {"model": with_config(box, "target", **CONFIGS["0.6B"]), "scorer": "exact"}
    stages = {stage.recipe.kind: stage for stage in expand(box.file, box.results).stages()}
    assert stages["prove"].placement.vllm_needs == stages["eval"].placement.vllm_needs
    assert 1.1e9 < stages["eval"].placement.vllm_needs.reserved_bytes < 1.6e9


def test_validation_is_on_vllm_wherever_evaluations_are_and_every_engine_has_room_for_the_widest_adapter(box):
    box.task["validation_size"] = 6
    box.runs.update(
        sft=SFT | {"keep": "best"}, wide=SFT | {"lora_rank": 40}, verl=SFT | {"backend": "verl", "keep": "best"}
    )
    training = box.stage("train", "sft")
    assert (training.recipe.runtime.sampler, training.validation.recipe.runtime.sampler) == ("transformers", "vllm")
    assert "vllm" not in unused_libraries(training) and "vllm" in unused_libraries(box.stage("train", "wide"))
    assert box.stage("train", "verl").validation.recipe.runtime.sampler == "transformers"
    scoring = [training.validation, box.stage("eval", "base"), box.stage("prove", "grpo")]
    assert {stage.placement.vllm_needs.lora_rank for stage in scoring} == {40}
    box.config["sampler"] = "transformers"
    assert box.stage("train", "sft").validation.recipe.runtime.sampler == "transformers"


def test_short_trainings_go_first_in_a_job_so_that_one_vllm_scores_all_but_a_child_waits_for_its_parents_proof(box):
    box.runs.update(
        other=SFT | {"steps": 2},
        long=GRPO | {"start_from": "base", "steps": 10**4},
        shots={"method": "prompt", "shots": 1},
    )
    jobs = Rounds(box.file, box.results).next()[1:]
    assert [", ".join(f"{stage.recipe.kind} {stage.label.run}" for stage in job.stages) for job in jobs] == [
        "train sft, train other, eval base, prove sft, eval sft, prove other, eval other, eval shots",
        "train long, prove long, eval long",
        "train grpo, prove grpo, eval grpo",
    ]


def memory(name, card, work=TRAINING, others=0):
    sizes = model_sizes(CONFIGS[name])
    taken = int(others * GIB) + (sizes.weight_bytes("bf16") if work.trains else 0)
    result = vllm_memory(sizes, "bf16", work, card * GIB, taken)
    assert not result or result.total_bytes + taken <= card * GIB * (1 - HEADROOM)
    return result


def test_the_share_follows_the_model_and_the_batch_and_not_a_larger_card():
    small, large = memory("0.6B", 80), memory("8B", 80)
    assert small == memory("0.6B", 140) and not small.sleeps and not large.sleeps
    assert large.total_bytes - small.total_bytes > 13 * GIB
    assert small.cache_bytes >= 64 * 1024 * 112 * 2**10
    assert memory("0.6B", 80, TRAINING._replace(sequences=16)).cache_bytes == small.cache_bytes // 4


def test_it_sleeps_only_where_the_update_needs_its_memory():
    assert memory("4B", 24).sleeps and not memory("4B", 80).sleeps
    assert memory("4B", 80, others=40).sleeps
    assert memory("4B", 24, others=8) is None and memory("8B", 24) is None


def test_a_trainings_engine_takes_full_batches_for_its_validation_unless_it_would_then_sleep():
    validating = TRAINING._replace(sequences=16, validates=True)
    assert memory("4B", 80, validating).sequences == MOST_SEQUENCES
    assert memory("4B", 40, validating) == memory("4B", 40, validating._replace(validates=False))


def test_an_evaluation_gets_the_card_and_needs_no_room_for_the_whole_context():
    alone = memory("8B", 20, Workload())
    assert alone.total_bytes > 18 * GIB and not alone.sleeps and alone.sequences == MOST_SEQUENCES
    assert alone.cache_bytes < 40_960 * model_sizes(CONFIGS["8B"]).cache_bytes_per_token("bf16")


@pytest.mark.parametrize(("sequences", "is_named"), [(4, True), (256, False)])
def test_a_cache_that_an_underestimate_would_use_up_is_given_by_its_size(tmp_path, monkeypatch, sequences, is_named):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS["0.6B"]))
    monkeypatch.setattr(vllm_sampler, "device_memory", lambda device: (80 * GIB, 80 * GIB))
    work = TRAINING._replace(sequences=sequences)
    options = vllm_sampler._memory_options(tmp_path, runtime_of("cuda", "bf16"), work, 0)
    expected = memory("0.6B", 80, work)
    assert options["gpu_memory_utilization"] == expected.total_bytes / (80 * GIB)
    assert options.get("kv_cache_memory_bytes") == (expected.cache_bytes if is_named else None)


def test_recurrent_states_limit_the_sequences():
    sizes = model_sizes(CONFIGS["4B"] | {"layer_types": ["linear_attention"] * 27 + ["full_attention"] * 9})
    assert 8 < vllm_memory(sizes, "bf16", Workload(), 24 * GIB, 0).sequences < MOST_SEQUENCES

"""`make test-gpu`: every CUDA path on your cards, with models made from configs. It downloads and installs nothing.

`make test-gpu DEVICE=cpu` rehearses the same code. Each test is a row of the report, which gpu_report.py writes.
"""

import csv
import json
import math
import multiprocessing
import os
import random
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import cache
from itertools import groupby

import pytest

import gpu_worker
import tiny
from families import make_family
from gpu_report import AGREEMENT, DEVICE, NO_CARD, SPEED, path_name
from harness import GRPO, LOOPBACK_ONLY, OPD, SFT, Project, injection, run_in_a_worker, vllm_starts_in
from parity import each_step
from tuneproof.methods.registry import METHODS
from tuneproof.planning.estimates import Estimator
from tuneproof.runtime import locks
from tuneproof.runtime.backends import BACKENDS
from tuneproof.runtime.devices import gpu_ids, visible_cards
from tuneproof.runtime.software import installed_version, vllm_is_installed
from tuneproof.workflow.rounds import Rounds

ON_A_CARD = DEVICE == "cuda"
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(ON_A_CARD and not visible_cards(), reason=NO_CARD)]

SMALL = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64, "initializer_range": 0.08}
"""The kernels of vLLM and bitsandbytes take these sizes. A card gets the model with which the CPU rehearses."""
QWEN3_0_6B = {
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "tie_word_embeddings": True,
    "initializer_range": 0.02,
}
LARGE, VOCABULARY, TURN_TOKENS = (QWEN3_0_6B, 151_936, 128) if ON_A_CARD else (SMALL, 1024, 12)
"""These are for speed and memory. A prompt and a reply each have TURN_TOKENS."""

DPO = {"method": "dpo", "start_from": "sft", "pairs": "rollouts", "steps": 4, "batch_size": 4, "learning_rate": 3e-3}
RUNS = {
    "sft": SFT,
    "grpo": GRPO | {"kl_coef": 0.05, "mask_truncated": False},
    "opd": OPD | {"batch_size": 16},
    "dpo": DPO,
    "ipo": DPO | {"method": "ipo"},
}
VERL = {"backend": "verl"}
ALWAYS_SLEEP = """
by_size = vllm_memory
vllm_memory = lambda sizes, precision, work, *rest: by_size(sizes, precision, work, *rest)._replace(sleeps=work.trains)
"""


@pytest.fixture(scope="module")
def on_the_card():
    """Calls a function of gpu_worker.py in its process."""
    card = gpu_ids()[0] if ON_A_CARD else "-1"
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), gpu_worker.take_card, (card,)) as pool:
        yield lambda function, *arguments: pool.submit(function, *arguments).result()


@pytest.fixture(scope="module")
def small_model(tmp_path_factory):
    """Its tokenizer has every byte, as a constraint needs."""
    tokenizer = tiny.byte_tokenizer()
    words = [*tiny.SPECIAL, *map(str, range(len(tokenizer) - len(tiny.SPECIAL)))]
    tokenizer.save_pretrained(folder := tiny.make_model(tmp_path_factory.mktemp("small"), words=words, **SMALL))
    return folder


@pytest.fixture(scope="module")
def large_model(tmp_path_factory):
    words = [*tiny.WORDS, *map(str, range(VOCABULARY - len(tiny.WORDS)))]
    settings = LARGE | {"max_position_embeddings": 1024, "dtype": "bfloat16"}
    yield tiny.make_model(folder := tmp_path_factory.mktemp("large"), "qwen3", words=words, **settings)
    shutil.rmtree(folder)


@pytest.fixture
def project(tmp_path, small_model):
    project = Project(tmp_path / "demo", small_model)
    project.config.update(device=DEVICE, precision="bf16", sampler="transformers")
    project.task["reward"] = project.function("return (answer in completion) + 0.1 * random.random()")
    return project


@pytest.fixture
def prove(project, on_the_card, record_property, request):
    """Runs what is left of `project`, and holds each new run to its proof and to the plain forward pass in fp32."""

    def prove(kinds=("train", "prove", "eval"), **environment):
        pending = [stage for stage in project.plan().pending() if stage.recipe.kind in ("data", *kinds)]
        while pending:
            together = next_together(pending)
            pending = pending[len(together) :]
            if backend_of(together[0]) == "verl":  # With several seeds, their clusters run side by side.
                with ThreadPoolExecutor() as threads:
                    list(threads.map(lambda stage: run_in_a_worker([stage], isolation()), together))
            elif loads_vllm(together[0]):
                run_in_a_worker(together, isolation(), **environment)
            else:
                on_the_card(gpu_worker.run, *together)
        if "prove" in kinds:
            for name in project.runs:
                verdict = project.verdict(name)
                unsettled = [claim.measured for claim in verdict.claims if claim.status == "cannot tell"]
                assert verdict.outcome == "proved", f"{name}: {verdict.reasons or unsettled}"
                compare_engines(name)

    def compare_engines(name):
        training, proof = project.stage("train", name), project.stage("prove", name)
        gaps, on_tree = on_the_card(gpu_worker.agreement, training), project.evidence(name).probe.on_tree
        own_engine = "token tree" if on_tree else "plain forward"
        sampler_gaps = [gap for gap in each_step(project, name, "sampler_gap") if gap is not None]
        row = {
            "Path": path_name(request.node.name),
            "Run": name,
            "Trainer": f"{'verl' if backend_of(training) == 'verl' else own_engine} {gaps.trainer:.2g}",
            "Evaluator": f"{'vLLM' if sampler_of(proof) == 'vllm' else own_engine} {gaps.evaluator:.2g}",
            "Sampler": f"{sampler_of(training)} {max(sampler_gaps):.2g}" if sampler_gaps else "",
            "Without the adapter": f"{gaps.without_adapter:.2g}",
        }
        record_property(AGREEMENT, row)
        limit = 1e-3 if training.recipe.runtime.precision == "fp32" else gaps.without_adapter / 5
        assert max(gaps.trainer, gaps.evaluator) < limit, row

    return prove


def backend_of(stage):
    return getattr(stage.recipe, "backend", None)


def sampler_of(stage):
    return stage.recipe.runtime.sampler if hasattr(stage.recipe, "runtime") else None


def loads_vllm(stage):
    return bool(stage.runtime) and "vllm" in stage.runtime.software


def next_together(stages):
    """The first stages that start together: a run's seeds on verl, or stages with vLLM, which share a process."""

    def group(stage):
        return stage.label.run if backend_of(stage) == "verl" else loads_vllm(stage) or id(stage)

    return next(list(members) for _, members in groupby(stages, group))


@cache
def isolation():
    """The start of a command that keeps Ray and vLLM, which listen on every interface, away from the network."""
    if [name for _, name in socket.if_nameindex()] == ["lo"] or os.environ.get("TEST_GPU_NETWORK") == "open":
        return []
    if shutil.which("unshare") and not subprocess.run([*LOOPBACK_ONLY, "true"], capture_output=True).returncode:
        return LOOPBACK_ONLY
    pytest.skip("it opens ports, and `unshare` or `ip` cannot hide the network here; `NETWORK=open` runs it as it is")


def require(backend, sampler, cards=1):
    """Skips the test unless the environment of such a run is there, with enough cards."""
    lock = BACKENDS[backend].venv(DEVICE, sampler)
    if (backend, DEVICE) == ("trl", "cpu") and not vllm_is_installed(DEVICE):
        pytest.skip("vLLM for a CPU is not installed in this environment")
    if lock and not locks.is_ready(lock):
        pytest.skip(f"{lock} is not installed; `tuneproof setup {lock}` installs it")
    if ON_A_CARD and visible_cards() < cards:
        pytest.skip(f"it needs {cards} cards")
    isolation()


@pytest.mark.parametrize(
    "keys",
    [{}, {"fast_path": False}, {"precision": "fp32"}, {"quantization": "nf4"}],
    ids=["bf16", "bf16 without the fast path", "fp32", "NF4"],
)
def test_every_method_on_trl(project, prove, on_the_card, keys):
    assert set(RUNS) == {name for name, method in METHODS.items() if "trl" in method.backends}
    if "quantization" in keys and not installed_version("bitsandbytes"):
        pytest.skip("bitsandbytes is not installed; `make setup` installs it")
    project.config.update(keys, runs=RUNS)
    prove()
    assert project.evidence("grpo").probe.on_tree == keys.get("fast_path", True)
    assert on_the_card(gpu_worker.has_finite_attention_gradients, DEVICE)


def test_a_resume(project, prove, on_the_card):
    project.runs.update(sft=SFT, grpo=RUNS["grpo"] | {"save_every": 2})
    prove(kinds=["train", "prove"])
    whole, stage = project.steps("grpo"), project.stage("train", "grpo")
    shutil.rmtree(stage.folder)
    on_the_card(gpu_worker.run_until, stage, 3)
    assert "resuming after step 2" in on_the_card(gpu_worker.run, stage)
    # On a card a backward pass does not repeat to the bit, and so later samples may differ.
    assert each_step(project, "grpo", "prompts") == [step.prompts for step in whole]
    assert each_step(project, "grpo", "learning_rate") == [step.learning_rate for step in whole]
    on_the_card(gpu_worker.run, project.stage("prove", "grpo"))
    assert project.verdict("grpo").outcome == "proved"


@pytest.mark.parametrize("fast_path", [True, False], ids=["the fast path", "without it"])
def test_halving_when_memory_runs_out(project, prove, on_the_card, fast_path):
    project.config["fast_path"] = fast_path
    project.runs["sft"] = SFT | {"batch_size": 32, "steps": 3}
    prove(kinds=["train"])
    roomy, stage = each_step(project, "sft", "loss"), project.stage("train", "sft")
    shutil.rmtree(stage.folder)
    assert on_the_card(gpu_worker.run_short_of_memory, stage, 1024, 64) < 1024
    assert each_step(project, "sft", "loss") == pytest.approx(roomy, rel=0.05)
    prove(kinds=["prove"])


LEASE = """
import os, sys
from tuneproof.runtime.devices import lease_gpus
lease_gpus(int(sys.argv[1]), lambda text: None)
import torch
uuids = [f"GPU-{torch.cuda.get_device_properties(card).uuid}" for card in range(torch.cuda.device_count())]
print(os.environ["CUDA_VISIBLE_DEVICES"], *uuids)
"""


def test_a_lease_gives_torch_the_card_that_nvidia_smi_means():
    leased = subprocess.check_output([sys.executable, "-c", LEASE, str(int(ON_A_CARD))], text=True).split()
    assert len(leased) == 2 * ON_A_CARD
    if leased and not leased[0].startswith("MIG-"):
        query = ["nvidia-smi", f"--id={leased[0]}", "--query-gpu=uuid", "--format=csv,noheader"]
        assert subprocess.check_output(query, text=True).strip() == leased[1]


def test_the_workflow(project, prove):
    """Snakemake finds the card, and each job leases it."""
    project.config.update(device="auto" if ON_A_CARD else DEVICE, runs={"sft": SFT})
    result = project.command()
    assert result.returncode == 0, result.stderr
    assert project.stage("train", "sft").recipe.runtime.device == DEVICE
    prove()


def test_vllm_with_sleep_and_a_constraint(project, prove):
    require("trl", "vllm")
    project.config["sampler"] = "vllm"
    project.task.update(constraint={"choice": tiny.COLOURS}, max_new_tokens=8)
    project.runs["grpo"] = {key: value for key, value in RUNS["grpo"].items() if key != "start_from"} | {"steps": 8}
    prove(**injection({"in": "tuneproof.workers.sampling.vllm_sampler", "run": ALWAYS_SLEEP}))
    assert "to fall asleep" in (project.stage("train", "grpo").folder / "log.txt").read_text()
    lines = (project.stage("eval", "grpo").folder / "completions.jsonl").read_text().splitlines()
    assert lines and {json.loads(line)["completion"].strip() for line in lines} <= set(tiny.COLOURS)


def test_one_vllm_for_validation_and_for_all_scores_which_repeat_in_a_second(project, prove):
    """The run with a constraint needs an engine of another kind, which is thus the second in its process."""
    require("trl", "vllm")
    project.config["sampler"] = "vllm"
    project.task.update(validation_size=6, max_new_tokens=8)
    project.runs.update(sft=SFT | {"evaluate_every": 4}, narrow=SFT | {"lora_rank": 4, "lora_modules": ["v_proj"]})
    prove(kinds=["train"])
    prove()
    assert list(project.evidence("sft").validation_scores) == [0, 4, 8]
    assert vllm_starts_in(project.results) == len(["SFT's validation", "the base model and both adapters"])

    training, (proof, scoring) = (
        project.stage("train", "sft"),
        (project.stage(kind, "sft") for kind in ("prove", "eval")),
    )
    files = [*training.folder.glob("reload-*.json"), scoring.folder / "completions.jsonl"]
    first = [file.read_text() for file in files]
    for folder in (proof.folder, scoring.folder):
        shutil.rmtree(folder)
    files[0].unlink()
    project.runs["forced"] = {"method": "prompt", "constraint": {"choice": tiny.COLOURS}}
    forced, narrow = project.stage("eval", "forced", None), project.stage("eval", "narrow")
    shutil.rmtree(narrow.folder)
    run_in_a_worker([proof, scoring, forced, narrow], isolation())
    assert [file.read_text() for file in files] == first
    assert [vllm_starts_in(stage.folder) for stage in (proof, scoring, forced, narrow)] == [1, 0, 1, 0]


@pytest.mark.parametrize("backend", ["trl", "verl"])
def test_linear_attention_with_vllm(project, prove, tmp_path, backend):
    """Qwen3.5's heads, for which vLLM would take FlashInfer, and transformers takes flash-linear-attention."""
    require(backend, "vllm")
    heads = {"head_dim": 32, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
    project.config["model"] = str(make_family(tmp_path / "model", "qwen3_5", **heads, initializer_range=0.05))
    project.config["sampler"] = "vllm" if backend == "trl" else "transformers"
    project.runs.update(sft=SFT, grpo=RUNS["grpo"] | {"backend": backend})
    prove(kinds=["train", "prove"])
    if backend == "trl":
        log = (project.stage("train", "grpo").folder / "log.txt").read_text()
        assert ("`chunk_gated_delta_rule` is falling back" not in log) == ON_A_CARD
        assert project.evidence("grpo").notes["fast_path"] == "on"


@pytest.mark.parametrize(
    ("method", "sampler"),
    [("sft", "transformers"), ("grpo", "transformers"), ("grpo", "vllm")],
    ids=["SFT", "GRPO", "GRPO with vLLM"],
)
def test_speed_and_memory(project, prove, large_model, record_property, method, sampler):
    if sampler == "vllm":
        require("trl", "vllm")
    words = random.Random(0)
    for split, count in {"train": 64, "test": 2}.items():
        texts = [" ".join(map(str, words.choices(range(900), k=TURN_TOKENS))) for _ in range(2 * count)]
        with (project.folder / f"{split}.csv").open("w", newline="") as file:
            csv.writer(file).writerows([("prompt", "answer"), *zip(texts[::2], texts[1::2], strict=True)])
    project.config.update(model=str(large_model), sampler=sampler)
    project.task["max_new_tokens"] = TURN_TOKENS + (method == "sft")
    rows = {"batch_size": 16} if method == "sft" else {"batch_size": 4, "group_size": 8, "mask_truncated": False}
    project.runs[method] = {"method": method, "steps": 3} | rows
    prove(kinds=["train"])

    stage, (_, *steps) = project.stage("train", method), project.steps(method)
    assert len(steps) == 2 and all(step.applied and 0 < step.grad_norm < math.inf for step in steps)
    seconds, surveys = sum(step.seconds for step in steps), Rounds(project.file, project.results).surveys
    row = {
        "Run": method.upper() + (f", sampler {sampler}" if method == "grpo" else ""),
        "Model": "Qwen3-0.6B's shape" if ON_A_CARD else "2 layers",
        "Tokens a step": f"{steps[0].all_tokens:,}",
        "Tokens a second": f"{sum(step.all_tokens for step in steps) / seconds:,.0f}",
        "Reply tokens a second": f"{sum(step.tokens for step in steps) / seconds:,.0f}",
        "Peak GiB": f"{stage.receipt().cost.peak_memory_mb / 1024:.2f}",
        "`plan`'s estimate": f"{Estimator(surveys, threads=1).estimate(stage).memory_mb / 1024:.2f}",
    }
    record_property(SPEED, row)


@pytest.mark.parametrize("layout", [{"gpus": 1}, {"gpus": 2, "sequence_parallel": 2}], ids=["one card", "two cards"])
def test_sft_on_verl(project, prove, layout):
    require("verl", "transformers", layout["gpus"])
    project.runs.update(twin=SFT, sft=SFT | VERL | layout)
    prove()
    assert each_step(project, "sft", "loss")[:3] == pytest.approx(each_step(project, "twin", "loss")[:3], rel=0.05)


def test_grpo_on_verl_over_two_turns(project, prove):
    """Each run has one card. With two cards, two runs go side by side."""
    require("verl", "vllm")
    (project.folder / "game.py").write_text("class Again:\n    def step(self, reply):\n        return 'find a cup'\n")
    project.task.update(environment="game.py:Again", max_turns=2)
    project.config["seeds"] = [0, 1] if ON_A_CARD and visible_cards() > 1 else [0]
    project.runs.update(sft=SFT, grpo=RUNS["grpo"] | VERL)
    prove()
    assert {project.verdict("grpo", seed).outcome for seed in project.config["seeds"]} == {"proved"}


@pytest.mark.parametrize("method", ["grpo", "opd"], ids=["GRPO on two ranks", "OPD with its teacher"])
def test_verl_on_two_cards(project, prove, method):
    require("verl", "vllm", cards=2)
    keys = {"estimator": "sampled"} if method == "opd" else {}
    project.runs.update({"sft": SFT, method: RUNS[method] | VERL | keys | {"gpus": 2}})
    prove()

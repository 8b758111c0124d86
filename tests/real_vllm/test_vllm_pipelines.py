"""Whole pipelines on real vLLM, healthy and with faults."""

import json
import shutil

import numpy as np
import pytest
import torch

import tiny
from counting import count_starts, count_waits
from harness import GRPO, OPD, RUNS, SFT, vllm_starts_in
from parity import each_step
from tuneproof.runtime.sizes import sizes_in
from tuneproof.runtime.vllm_memory import vllm_memory
from tuneproof.workers.models.budget import TOKEN_BUDGET
from tuneproof.workers.sampling import vllm_sampler
from tuneproof.workers.sampling.vllm_sampler import VllmSampler
from tuneproof.workers.training.event_log import EventLog
from vllm_tier import everywhere, import_architecture, vllm_project

pytestmark = pytest.mark.vllm

DPO = {"method": "dpo", "start_from": "sft", "pairs": "rollouts", "steps": 3, "learning_rate": 3e-3}


@pytest.fixture(scope="module", autouse=True)
def _llama():
    import_architecture("LlamaForCausalLM")


@pytest.fixture(scope="module")
def finished(tmp_path_factory, model, place):
    project = vllm_project(tmp_path_factory.mktemp("finished"), model, place, **RUNS)
    project.run()
    return project


@pytest.fixture
def healthy(finished, tmp_path):
    return finished.copy(tmp_path / "demo")


def replies(project, run):
    lines = (project.stage("eval", run).folder / "completions.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


def assert_same_training(project, other, run):
    first, second = project.adapter(run), other.adapter(run)
    assert max(np.abs(first[key] - second[key]).max() for key in first) <= 1e-6
    assert each_step(project, run, "rewards") == each_step(other, run, "rewards")


@everywhere
def test_each_method_that_samples_is_proved_and_learns(healthy):
    healthy.runs["dpo"] = DPO
    board = healthy.run()
    scores = {row.run: row.score for row in board.rows}
    assert board.rejected == [] and min(scores["sft"], scores["grpo"]) > 0.5 > scores["base"]
    for run in ("grpo", "opd", "dpo"):
        assert {claim.name: claim.status for claim in healthy.verdict(run).claims}["rollouts"] == "holds"
        assert healthy.stage("train", run).recipe.runtime.sampler == "vllm"


@everywhere
def test_validation_and_likelihood(healthy, monkeypatch):
    rows = "".join(
        f"see {colour} {noun},red,green,blue,{colour}\n" for colour in ("red", "blue") for noun in ("a", "a a")
    )
    (healthy.folder / "quiz.csv").write_text(f"query,a,b,c,answer\n{rows}")
    healthy.config["tasks"]["quiz"] = {"test": "quiz.csv", "choices": ["a", "b", "c"], "grader": "likelihood"}
    healthy.task.update(also_test=["quiz"], validation_size=6)
    healthy.config["runs"] = {"sft": SFT, "grpo": GRPO | {"steps": 2, "evaluate_every": 2, "keep": "best"}}
    healthy.runs["sft"] = SFT | {"evaluate_every": 4}
    starts = count_starts(monkeypatch)
    board = healthy.run()
    # Each run has one vLLM in its training, and one for all that follows. Only the trainers load a model otherwise.
    assert starts == {"vLLM": 2 * 2, "transformers": 2}
    assert board.rejected == [] and len(board.transfer) == 2
    assert [point.step for point in next(row for row in board.rows if row.run == "grpo").curve] == [0, 2]


@everywhere
def test_it_scores_as_our_own_sampler_does(healthy, place):
    by_vllm = replies(healthy, "sft")
    healthy.config.update(sampler="transformers", runs={"sft": SFT})
    assert healthy.todo() == {"eval base", "prove sft", "eval sft"}
    healthy.run()
    differences = sum(theirs != ours for theirs, ours in zip(by_vllm, replies(healthy, "sft"), strict=True))
    assert differences <= (0 if place[1] == "fp32" else 2)


def test_one_engine_serves_the_base_a_prompt_and_any_adapters_which_score_as_they_do_alone(
    tmp_path, model, monkeypatch
):
    narrow, wide = SFT | {"lora_rank": 4, "lora_modules": ["v_proj"]}, SFT | {"lora_rank": 24}
    prompted = {"method": "prompt", "shots": 1}
    project = vllm_project(tmp_path, model, narrow=narrow, sft=wide, shots=prompted, short=SFT | {"steps": 3})
    project.run(["data", "train"])
    starts = count_starts(monkeypatch)
    assert project.run().rejected == []
    assert starts == {"vLLM": 1}
    shared = project.verdict("short"), replies(project, "short")
    assert shared[1] != replies(project, "sft")

    for kind in ("prove", "eval"):
        shutil.rmtree(project.stage(kind, "short").folder)
    for probe in project.stage("train", "short").folder.glob("reload-*.json"):
        probe.unlink()
    VllmSampler.close()
    project.run()
    assert starts == {"vLLM": 2}
    assert (project.verdict("short"), replies(project, "short")) == shared

    of_the_base = replies(project, "base")
    shutil.rmtree(project.stage("eval", "base").folder)
    project.run()
    assert starts == {"vLLM": 2} and replies(project, "base") == of_the_base != shared[1]


def test_validation_starts_another_engine_if_the_trainings_context_is_too_short(tmp_path, monkeypatch):
    model = tiny.make_model(tmp_path / "model", max_position_embeddings=1024)
    project = vllm_project(tmp_path, model, grpo=GRPO | {"start_from": "base", "steps": 1, "keep": "best"})
    (project.folder / "long.csv").write_text(f"text,category\n{'see a ' * 200}red cup,red\nsee see blue,blue\n")
    project.task["validation"] = "long.csv"
    short = {"cache_bytes": 256 * sizes_in(model).cache_bytes_per_token("fp32")}
    monkeypatch.setattr(
        vllm_sampler, "vllm_memory", lambda *given: vllm_memory(*given)._replace(**short if given[2].trains else {})
    )
    starts = count_starts(monkeypatch)
    project.run(["data", "train"])
    assert starts["vLLM"] == 2 and list(project.evidence("grpo").validation_scores) == [0, 1]


def test_a_step_waits_for_the_card_no_more_often_with_more_rows_and_writes_no_adapter_among_the_results(
    tmp_path, model, monkeypatch
):
    grpo = GRPO | {"start_from": "base", "steps": 3, "mask_truncated": False}
    project = vllm_project(tmp_path, model, few=grpo | {"batch_size": 2}, many=grpo | {"batch_size": 16})
    project.task["reward"] = project.function("return random.random()")
    monkeypatch.setitem(TOKEN_BUDGET, "cpu", 4096)
    waits, given, use = count_waits(monkeypatch), [], VllmSampler.use
    monkeypatch.setattr(VllmSampler, "use", lambda self, adapter: given.append(adapter) or use(self, adapter))
    project.run(["data", "train"])
    assert waits[1] == waits[4] < 100, "the first step and the last take probes too"
    assert len(given) == 6 and not any(path.exists() or path.is_relative_to(project.results) for path in given)


@pytest.mark.parametrize("failing", ["one backward pass", "vLLM"])
def test_running_out_of_memory_never_starts_vllm_again(tmp_path, model, monkeypatch, failing):
    grpo = GRPO | {"start_from": "base", "steps": 2, "fast_path": False, "mask_truncated": False}
    project = vllm_project(tmp_path, model, run=grpo | {"batch_size": 2})
    project.task["reward"] = project.function("return sum(completion.encode()) % 7")
    monkeypatch.setitem(TOKEN_BUDGET, "cpu", 512)
    starts, backward = count_starts(monkeypatch), torch.Tensor.backward
    if failing == "vLLM":
        monkeypatch.setattr("vllm.LLMEngine.step", lambda _: torch.empty(2**58))
        with pytest.raises(RuntimeError, match="allocate memory"):
            project.run(["data", "train"])
        assert starts == {"vLLM": 1, "transformers": 1}
        return
    monkeypatch.setattr(
        torch.Tensor, "backward", lambda loss: backward(loss) if TOKEN_BUDGET["cpu"] < 512 else torch.empty(2**58)
    )
    project.run(["data", "train"])
    assert starts == {"vLLM": 1, "transformers": 2} and project.codes("run") == set()


def keep_the_first_adapter(monkeypatch):
    """vLLM caches an adapter by its number, so under the same number it goes on serving the first."""
    use = VllmSampler.use

    def use_under_one_number(self, adapter):
        use(self, adapter)
        self._adapter.lora_name, self._adapter.lora_int_id = "adapter", 1

    monkeypatch.setattr(VllmSampler, "use", use_under_one_number)


def drop_the_adapter(monkeypatch):
    monkeypatch.setattr(VllmSampler, "use", lambda self, adapter: None)


FAULTS = pytest.mark.parametrize("inject", [keep_the_first_adapter, drop_the_adapter])


@everywhere
@FAULTS
@pytest.mark.parametrize("method", ["grpo", "opd"])
def test_a_faulty_sampler_in_training_is_rejected(healthy, monkeypatch, inject, method):
    # Samples from the base model are never right, and a reward without variance would be a second reason.
    varied = {"reward": healthy.function("return sum(completion.encode()) % 7 + 9 * (completion == answer)")}
    healthy.runs["run"] = GRPO | varied if method == "grpo" else OPD | {"steps": 5}
    with monkeypatch.context() as patch:
        inject(patch)
        healthy.run(kinds=["train"])
    assert healthy.codes("run") == {"stale_sampler"}


@everywhere
@FAULTS
@pytest.mark.parametrize("run", [SFT | {"steps": 7}, GRPO | {"steps": 3}], ids=["from the base", "from a parent"])
def test_a_faulty_sampler_in_evaluation_is_rejected(healthy, monkeypatch, inject, run):
    healthy.runs["run"] = run
    healthy.run(kinds=["train"])
    inject(monkeypatch)
    assert healthy.codes("run") == {"probe_mismatch"}


class Cut(BaseException):
    pass


@everywhere
def test_a_resumed_run_is_the_uninterrupted_one(finished, healthy, monkeypatch, place):
    shutil.rmtree(healthy.stage("train", "grpo").folder)
    healthy.runs["grpo"], add = GRPO | {"save_every": 2}, EventLog.add

    def add_and_cut(self, step):
        add(self, step)
        if step.step == 3:
            raise Cut

    with monkeypatch.context() as patch, pytest.raises(Cut):
        patch.setattr(EventLog, "add", add_and_cut)
        healthy.run()
    assert healthy.codes("grpo") == set() and "resuming after step 2" in healthy.heard.lines
    if place[0] == "cpu":  # A card's kernels need not give the same bits twice.
        assert_same_training(healthy, finished, "grpo")


@everywhere
def test_sleeping_through_each_update_changes_nothing(finished, healthy, monkeypatch, place):
    """On a CPU, the plugin's worker fills the weights and the cache with NaN while it sleeps."""
    monkeypatch.setattr(vllm_sampler, "vllm_memory", lambda *given: vllm_memory(*given)._replace(sleeps=True))
    samplers, was_asleep, use, add = [], [], VllmSampler.use, EventLog.add
    monkeypatch.setattr(VllmSampler, "use", lambda self, adapter: samplers.append(self) or use(self, adapter))

    def look_and_add(self, step):
        was_asleep.append(samplers[-1]._engine.is_sleeping())
        add(self, step)

    monkeypatch.setattr(EventLog, "add", look_and_add)
    shutil.rmtree(healthy.stage("train", "grpo").folder)
    assert healthy.codes("grpo") == set()
    assert was_asleep == [True] * GRPO["steps"] and not samplers[0].is_open
    if place[0] == "cpu":
        assert_same_training(healthy, finished, "grpo")


def test_several_turns_with_stop_strings(tmp_path, model):
    project = vllm_project(tmp_path, model, sft=SFT, grpo=GRPO, opd=OPD)
    (project.folder / "game.py").write_text("class Again:\n    def step(self, reply):\n        return 'find a cup'\n")
    project.task.update(environment="game.py:Again", max_turns=3, stop=["red", "blue"])
    project.task["reward"] = project.function("return len(completion) + random.random()")
    assert project.run().rejected == []
    by_vllm = replies(project, "sft")
    assert any(len(reply.get("turns", ())) == 5 for reply in by_vllm)
    project.config.update(sampler="transformers", runs={"sft": SFT})
    project.run()
    assert replies(project, "sft") == by_vllm


def test_a_constrained_run_is_the_run_of_our_own_sampler(tmp_path):
    grpo = GRPO | {"start_from": "base", "temperature": 0.8}
    project = vllm_project(tmp_path, tiny.make_byte_model(tmp_path / "model"), grpo=grpo)
    project.task.update(constraint={"choice": tiny.COLOURS}, max_new_tokens=8)
    own = project.copy(tmp_path / "own" / "demo")
    own.config["sampler"] = "transformers"
    assert project.run().rejected == own.run().rejected == []
    assert each_step(project, "grpo", "rewards") == each_step(own, "grpo", "rewards")
    assert each_step(project, "grpo", "grad_norm") == pytest.approx(each_step(own, "grpo", "grad_norm"), rel=1e-3)
    assert replies(project, "grpo") == replies(own, "grpo")
    assert {reply["completion"].strip() for reply in replies(project, "grpo")} <= set(tiny.COLOURS)


def test_the_command_runs_a_pipeline_with_workers_of_its_own(tmp_path, model):
    project = vllm_project(tmp_path, model, sft=SFT)
    project.task["validation_size"] = 6
    project.run()
    project.runs["grpo"] = GRPO | {"keep": "best"}
    result = project.command()
    assert result.returncode == 0, result.stderr
    assert project.todo() == set() and project.verdict("grpo").outcome == "proved"
    assert vllm_starts_in(project.results) == len(["the training and its validation", "the proof and the evaluation"])

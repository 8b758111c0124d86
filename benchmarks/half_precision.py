"""The proof's margins in bf16 on SmolLM2-135M: healthy runs, and then some of the same runs with a fault put in.

    python benchmarks/half_precision.py transformers
    python benchmarks/half_precision.py vllm

It prints a line for each run, with each comparison's lead in standard errors. It exits with 1 if a healthy run is not
proved or a faulty one is. The runs are short, because the less a run moves, the harder it is to judge. The run `slight`
moves the model by less than bf16 rounds it, to show where the proof can no longer tell, and is not counted.
"""

import shutil
import sys
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from io import StringIO
from pathlib import Path
from typing import Any
from unittest.mock import patch

from tuneproof.planning.planner import expand
from tuneproof.proof.verdict import VERDICT, Verdict
from tuneproof.stages.stage import Stage
from tuneproof.workers.progress import Progress
from tuneproof.workers.rollouts import engine
from tuneproof.workers.runner import run_stage
from tuneproof.workers.sampling.samplers import LocalSampler
from tuneproof.workers.sampling.vllm_sampler import VllmSampler
from tuneproof.workers.trl.recorder import EvidenceRecorder
from tuneproof.workflow.prepare import Prepared

PIPELINE = """
model = "HuggingFaceTB/SmolLM2-135M-Instruct@12fd25f77366fa6b3b4b768ec3050bf629380bac"
seeds = [0, 1]
precision = "bf16"
sampler = "SAMPLER"
container = "none"

[tasks.short]
train = { generator = "chain_sum", size = 200, options = { max_terms = 2, min_digits = 2, max_digits = 2 } }
test_size = 4
max_new_tokens = 6
reward = "reward.py:size"

[tasks.long]
train = { generator = "spell_backward", size = 200 }
test_size = 4
max_new_tokens = 48
reward = "reward.py:size"

[runs.sft]
method = "sft"
steps = 4
batch_size = 4
learning_rate = 3e-4

[runs.grpo]
method = "grpo"
start_from = "sft"
steps = 6
batch_size = 2
group_size = 6
learning_rate = 2e-4
kl_coef = 0.04
mask_truncated = false

[runs.opd]
method = "opd"
teacher = "sft"
score_teacher = false
steps = 6
batch_size = 8
learning_rate = 2e-4

[runs.slight]
method = "opd"
teacher = "sft"
score_teacher = false
steps = 4
batch_size = 8
learning_rate = 5e-5
"""
REWARD = "def size(completion, answer, prompt, row):\n    return len(completion) / 100\n"

Fault = Callable[[], AbstractContextManager[Any]]


def own_sampler_serves(version: str) -> Fault:
    """Make our own sampler use the starting adapter, or none."""
    complete, policies = LocalSampler.complete, []
    begin = EvidenceRecorder.on_train_begin

    def remember(recorder: EvidenceRecorder, *args: Any, **kwargs: Any) -> None:
        policies.append(recorder.event_log.policy)
        begin(recorder, *args, **kwargs)

    def stale(sampler: LocalSampler, *args: Any) -> None:
        with policies[-1].as_version(version):
            complete(sampler, *args)

    def fault() -> Any:
        patch.object(EvidenceRecorder, "on_train_begin", remember).start()
        return patch.object(LocalSampler, "complete", stale)

    return fault


def vllm_keeps_its_first_adapter() -> Any:
    use = VllmSampler.use

    def use_once(sampler: VllmSampler, adapter: Path) -> None:
        if not hasattr(sampler, "kept"):
            vars(sampler)["kept"] = shutil.copytree(adapter, tempfile.mkdtemp(), dirs_exist_ok=True)
            use(sampler, Path(vars(sampler)["kept"]))

    return patch.object(VllmSampler, "use", use_once)


def vllm_drops_the_adapter() -> Any:
    return patch.object(VllmSampler, "use", lambda sampler, adapter: None)


def own_evaluator_keeps_the_start() -> Any:
    load = engine.load_adapter
    return patch.object(engine, "load_adapter", lambda base, folder: load(base, folder.with_name("start")))


def own_evaluator_drops_the_adapter() -> Any:
    return patch.object(engine, "load_adapter", lambda base, folder: vars(base).update(unload=lambda: base) or base)


def base_as_reference() -> Any:
    return patch("trl.trainer.grpo_trainer.use_adapter", lambda model, adapter_name: model.disable_adapter())


KEEPS = {
    "transformers": {"train": own_sampler_serves("start"), "prove": own_evaluator_keeps_the_start},
    "vllm": {"train": vllm_keeps_its_first_adapter, "prove": vllm_keeps_its_first_adapter},
}
DROPS = {
    "transformers": {"train": own_sampler_serves("base"), "prove": own_evaluator_drops_the_adapter},
    "vllm": {"train": vllm_drops_the_adapter, "prove": vllm_drops_the_adapter},
}


def attempt(train: Stage, prove: Stage, name: str, kind: str = "prove", fault: Fault = nullcontext) -> bool:
    """Run what is left of a run, with `fault` in its stage of that kind. Print its margins, and say if it is proved."""
    shutil.rmtree(prove.folder, ignore_errors=True)
    for reload in train.folder.glob("reload-*.json"):
        reload.unlink()
    if kind == "train":
        shutil.rmtree(train.folder)
    for stage in (train, prove):
        engine.close_engine()
        with fault() if stage.recipe.kind == kind else nullcontext():
            run_stage(Prepared().fetch_models(stage), Progress(stage, StringIO()))
    patch.stopall()
    verdict = Verdict.read(prove.folder / VERDICT)
    values = {claim.name: claim.values for claim in verdict.claims}
    margins = [f"{claim} {found['lead']:.1f}" for claim, found in values.items() if "lead" in found]
    sizes = values["rollouts"] | values["scored_model"]
    margins += [f"{size} {sizes[size]:.3f}" for size in ("sampler_gap", "effect", "mismatch", "noise") if size in sizes]
    outcome = ", ".join(reason.code for reason in verdict.reasons) or verdict.outcome
    print(f"| {train.label} | {name} | {outcome} | {', '.join(margins)} |", flush=True)
    return verdict.outcome == "proved"


def main(sampler: str) -> bool:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "reward.py").write_text(REWARD)
        (folder / "pipeline.toml").write_text(PIPELINE.replace("SAMPLER", sampler))
        stages = expand(folder / "pipeline.toml", folder / "results").stages()
        for stage in stages:
            if stage.recipe.kind == "data":
                run_stage(stage, Progress(stage, StringIO()))
        trainings = {stage.folder: stage for stage in stages if stage.recipe.kind == "train"}
        runs = [(trainings[stage.inputs["subject"]], stage) for stage in stages if stage.recipe.kind == "prove"]
        healthy = [attempt(train, prove, "healthy") for train, prove in runs if train.label.run != "slight"]
        faulty = []
        for train, prove in runs:
            if train.label.run == "slight":
                attempt(train, prove, "healthy")
            if (train.label.run, train.label.seed) == ("grpo", 0):
                for kind, role in {"prove": "evaluator", "train": "sampler"}.items():
                    faulty.append(attempt(train, prove, f"{role} keeps the old adapter", kind, KEEPS[sampler][kind]))
                    faulty.append(attempt(train, prove, f"{role} drops the adapter", kind, DROPS[sampler][kind]))
                faulty.append(attempt(train, prove, "the base is the KL reference", "train", base_as_reference))
            if (train.label.run, train.label.seed) == ("opd", 0):
                faulty.append(attempt(train, prove, "sampler keeps the old adapter", "train", KEEPS[sampler]["train"]))
    print(f"Proved: {sum(healthy)} of {len(healthy)} healthy runs, and {sum(faulty)} of {len(faulty)} faulty ones.")
    return all(healthy) and not any(faulty)


if __name__ == "__main__":
    sys.exit(not main(sys.argv[1]))

"""Compares the memory that `plan` estimates with the peaks that workers reach, for two sizes of SmolLM2.

Each stage runs in a process of its own. On a CPU, a peak is that process's resident memory. With `--device cuda`, it is
torch's allocated memory, which lacks the gigabyte or so that the estimate allows for CUDA itself.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tuneproof.stages.job import Job
from tuneproof.workflow.prepare import Prepared
from tuneproof.workflow.rounds import Rounds

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"]
WEIGHTS = {
    "fp32": 'precision = "fp32"',
    "bf16": 'precision = "bf16"',
    "nf4": 'precision = "bf16"\nquantization = "nf4"',
}
WORDS = ["red", "house", "river", "under", "small", "we", "saw", "the", "a", "old", "tree", "and", "it", "ran"]
PIPELINE = """
model = "{model}"
device = "{device}"
container = "none"
sampler = "transformers"
{weights}

[tasks.words]
train = "words.jsonl"
test_size = 8
max_new_tokens = 8
reward = "reward.py:score"

[runs.sft]
method = "sft"
steps = 2
batch_size = 4

[runs.grpo]
method = "grpo"
steps = 2
batch_size = 2
group_size = 4
mask_truncated = false
"""


def write_task(folder: Path) -> None:
    draw = random.Random(0)
    rows = [{"prompt": " ".join(draw.choices(WORDS, k=48)), "answer": draw.choice(WORDS)} for _ in range(32)]
    (folder / "words.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "reward.py").write_text("def score(completion, answer, prompt, row):\n    return len(completion)\n")


def measure(folder: Path, pipeline: str) -> Iterator[tuple[str, int, int]]:
    """Yield the name, the estimate and the peak, in MiB, of each training and of the base model's evaluation."""
    (folder / "pipeline.toml").write_text(pipeline)
    rounds = Rounds(folder / "pipeline.toml", folder / "results")
    for stage in rounds.plan.pending():
        if stage.recipe.kind not in ("data", "train") and stage.label.run != "base":
            continue
        estimate = rounds.estimator.estimate(stage)
        Job(stages=[Prepared().fetch_models(stage)]).write(job := folder / "job.json")
        subprocess.run([sys.executable, "-m", "tuneproof.workers", job], check=True)
        if estimate and estimate.memory_mb and (receipt := stage.receipt()):
            name = stage.label.run if stage.recipe.kind == "train" else "evaluation"
            yield str(name), estimate.memory_mb, receipt.cost.peak_memory_mb


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--weights", nargs="+", choices=WEIGHTS, default=list(WEIGHTS))
    options = parser.parse_args()
    print("| Model | Weights | Stage | Estimate, MiB | Peak, MiB | Ratio |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        write_task(folder := Path(name))
        for model in options.models:
            for weights in options.weights:
                pipeline = PIPELINE.format(model=model, device=options.device, weights=WEIGHTS[weights])
                for stage, estimate, peak in measure(folder, pipeline):
                    cells = [model.rpartition("/")[2], weights, stage, estimate, peak, f"{estimate / peak:.2f}"]
                    print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()

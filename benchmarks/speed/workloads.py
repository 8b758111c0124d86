"""What is timed. Each workload is a tuneproof pipeline, whose prompts stock trl takes in the same order."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import models
import tomli_w
from huggingface_hub import snapshot_download

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct@12fd25f77366fa6b3b4b768ec3050bf629380bac"
INTENTS = ["card_arrival", "change_pin", "exchange_rate", "request_refund", "lost_or_stolen_card", "terminate_account"]
NOISE = "import random\n\ndef score():\n    return random.random()\n"
WARM_UP = {"method": "sft", "steps": 4, "learning_rate": 1e-3, "schedule": "constant"}
INFORMATIVE = {"method": "grpo", "reward": "noise.py:score", "mask_truncated": False}


class Workload(NamedTuple):
    title: str
    data: str
    run: dict[str, Any] | None
    """None is the evaluation of `scored`, and a prompt has only an evaluation."""
    settings: list[dict[str, Any]]
    """These are the settings that stock trl is tried with."""
    like: str | None = None
    """If this workload has the same shapes and was timed first, trl's best settings there are taken."""
    make_model: Callable[[Path, Path], None] | None = None
    max_new_tokens: int = 8
    scored: str = "base"
    task: dict[str, Any] | None = None
    """These keys replace the task's."""
    warm_up: dict[str, Any] = WARM_UP

    @property
    def trains(self) -> bool:
        return self.run is not None and self.run["method"] != "prompt"


def batches(*sizes: int, **more: Any) -> list[dict[str, Any]]:
    return [{"batch": size, **more} for size in sizes]


WORKLOADS = {
    "grpo-banking": Workload(
        "GRPO step, Banking77, 4 x 8 samples of 8 tokens, every group informative",
        "banking77",
        INFORMATIVE | {"batch_size": 4},
        batches(1, 2, 4, 8),
    ),
    "grpo-banking-real": Workload(
        "The same, warm-started, with the real reward",
        "banking77",
        {"method": "grpo", "batch_size": 4, "start_from": "warmup"},
        batches(1, 2, 4, 8),
        like="grpo-banking",
    ),
    "grpo-gsm8k": Workload(
        "GRPO step, GSM8K, 2 x 8 samples of up to 96 tokens, every group informative",
        "gsm8k",
        INFORMATIVE | {"batch_size": 2},
        batches(1, 2, 4),
        max_new_tokens=96,
    ),
    "grpo-gsm8k-real": Workload(
        "The same with the real reward",
        "gsm8k",
        {"method": "grpo", "batch_size": 2},
        batches(1, 2, 4),
        like="grpo-gsm8k",
        max_new_tokens=96,
    ),
    "sft": Workload(
        "SFT step, Banking77, 8 rows",
        "banking77",
        {"method": "sft", "batch_size": 8},
        batches(1, 2, 4, 8) + batches(8, padding_free=True),
    ),
    "opd": Workload(
        "OPD step, Banking77, 8 samples of 8 tokens",
        "banking77",
        {"method": "opd", "batch_size": 8, "teacher": "warmup"},
        batches(1, 2, 4),
    ),
    "evaluation": Workload("Scoring 240 items, with a short prompt", "banking77", None, batches(12, 24, 48)),
    "shots": Workload("The same behind 16 shots", "banking77", {"method": "prompt", "shots": 16}, batches(2, 6, 24)),
    "windows": Workload(
        "GRPO step as in the first row, with sliding windows",
        "banking77",
        INFORMATIVE | {"batch_size": 4},
        batches(1, 2, 4, 8),
        like="grpo-banking",
        make_model=models.with_windows,
    ),
}
WORKLOADS |= {
    f"linear-{key}": WORKLOADS[key]._replace(
        title=f"Linear attention: {title}", settings=batches(*sizes), make_model=models.with_linear_attention
    )
    for key, title, sizes in [
        ("grpo-banking", "GRPO step as in the first row", (2, 4, 8)),
        ("sft", "SFT step", (1, 2, 8)),
        ("evaluation", "scoring, with a short prompt", (12, 24, 48)),
    ]
}
WORKLOADS |= {
    f"narrow-{prompts}x{tokens}": Workload(
        f"GRPO step, narrow model, {prompts} x 8 samples of {tokens:,} tokens",
        "banking77",
        INFORMATIVE | {"batch_size": prompts},
        batches(*sizes),
        make_model=models.narrow,
        max_new_tokens=tokens,
    )
    for prompts, tokens, sizes in [(1, 400, (1, 2, 8)), (10, 400, (1, 2, 8)), (1, 1200, (1, 2)), (1, 4000, (1, 2))]
}


def write_pipeline(workload: Workload, data: Path, folder: Path, model: str) -> Path:
    if workload.make_model:
        name, _, revision = model.partition("@")
        source = snapshot_download(name, revision=revision or None, allow_patterns=["*.json", "model.safetensors"])
        if not (made := folder / workload.make_model.__name__).exists():
            workload.make_model(Path(source), made)
        model = str(made)
    if workload.data == "gsm8k":
        task: dict[str, Any] = {"train": "train.jsonl", "test": "test.jsonl", "grader": "number"}
    else:
        task = {
            "train": "train.csv",
            "test": "test.csv",
            "system": f"Classify the bank customer's message as one of: {', '.join(INTENTS)}.",
            "filter": {"category": INTENTS},
        }
    task |= {"max_new_tokens": workload.max_new_tokens} | (workload.task or {})
    task |= {split: str((data / workload.data / str(task[split])).resolve()) for split in ("train", "test")}
    runs = {"warmup": workload.warm_up} if "warmup" in [workload.scored, *(workload.run or {}).values()] else {}
    if workload.run:  # More steps than are taken, so that none is the last, which checks the sampler.
        runs["timed"] = workload.run | ({"steps": 50, "save_every": 50} if workload.trains else {})
    (folder / "noise.py").write_text(NOISE)
    pipeline = {"model": model, "container": "none", "tasks": {"t": task}, "runs": runs}
    (file := folder / "pipeline.toml").write_text(tomli_w.dumps(pipeline))
    return file

"""What is timed. Each workload is a tuneproof pipeline, whose prompts stock trl takes in the same order."""

from pathlib import Path
from typing import Any, NamedTuple

import tomli_w

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct@12fd25f77366fa6b3b4b768ec3050bf629380bac"
INTENTS = ["card_arrival", "change_pin", "exchange_rate", "request_refund", "lost_or_stolen_card", "terminate_account"]
NOISE = "import random\n\ndef score():\n    return random.random()\n"
WARM_UP = {"method": "sft", "steps": 4, "learning_rate": 1e-3, "schedule": "constant"}
INFORMATIVE = {"method": "grpo", "reward": "noise.py:score", "mask_truncated": False}


class Workload(NamedTuple):
    title: str
    data: str
    run: dict[str, Any] | None
    """None is the base model's evaluation."""
    settings: list[dict[str, Any]]
    """These are the settings that stock trl is tried with."""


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
    ),
    "grpo-gsm8k": Workload(
        "GRPO step, GSM8K, 2 x 8 samples of up to 96 tokens, every group informative",
        "gsm8k",
        INFORMATIVE | {"batch_size": 2},
        batches(1, 2, 4),
    ),
    "grpo-gsm8k-real": Workload(
        "The same with the real reward", "gsm8k", {"method": "grpo", "batch_size": 2}, batches(1, 2, 4)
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
    "evaluation": Workload("Evaluation of 240 items", "banking77", None, batches(12, 24, 80)),
}


def write_pipeline(workload: Workload, data: Path, folder: Path, model: str, scale: int) -> Path:
    """`scale` multiplies the batch."""
    if workload.data == "gsm8k":
        task = {"train": "train.jsonl", "test": "test.jsonl", "grader": "number", "max_new_tokens": 96}
    else:
        task = {
            "train": "train.csv",
            "test": "test.csv",
            "system": f"Classify the bank customer's message as one of: {', '.join(INTENTS)}.",
            "max_new_tokens": 8,
        }
        # The six intents have 240 test messages, so a larger evaluation takes others too.
        task |= {"filter": {"category": INTENTS}} if workload.run or scale == 1 else {"test_limit": 240 * scale}
    task |= {split: str((data / workload.data / str(task[split])).resolve()) for split in ("train", "test")}
    runs: dict[str, Any] = {"warmup": WARM_UP} if "warmup" in (workload.run or {}).values() else {}
    if workload.run:  # More steps than are taken, so that none is the last, which checks the sampler.
        runs["timed"] = workload.run | {"steps": 50, "save_every": 50, "batch_size": workload.run["batch_size"] * scale}
    (folder / "noise.py").write_text(NOISE)
    (file := folder / "pipeline.toml").write_text(tomli_w.dumps({"model": model, "tasks": {"t": task}, "runs": runs}))
    return file

"""unsloth and axolotl, on the rows and the settings of stock.py, so without activation checkpointing or vLLM.

Each needs an older trl, and so an environment of its own. Only SFT and GRPO with the random reward are set up.
This script answers as contender.py does.
"""

import gc
import json
import os
import random
import sys
from pathlib import Path
from typing import Any

from tuneproof.stages.job import Job


def unsloth(stage: Any, batch: int, **options: Any) -> Any:
    """Importing unsloth replaces trl's trainers, so it comes before transformers."""
    from unsloth import FastLanguageModel  # isort: skip
    import stock

    folder, dtype = str(stage.files["model"]), stock.dtype_of(stage)
    model, tokenizer = FastLanguageModel.from_pretrained(folder, load_in_4bit=False, dtype=dtype)
    model = FastLanguageModel.get_peft_model(model, r=16, lora_alpha=32, use_gradient_checkpointing=False)
    return stock.trainer_of(stage, model, tokenizer, batch, gradient_checkpointing=False, **options)


def noise(completions: list[Any], **_: Any) -> list[float]:
    return [random.random() for _ in completions]


def as_they_are(*_: Any, **__: Any) -> tuple[Any, dict[str, Any]]:
    """axolotl's GRPO wants a function that makes the function that makes each row's prompt."""
    return lambda row, **_: row, {}


def axolotl(stage: Any, batch: int) -> Any:
    import stock
    from axolotl.cli.config import load_cfg
    from axolotl.common.datasets import load_datasets, load_preference_datasets
    from axolotl.train import setup_model_and_trainer

    recipe, settings, folder = stage.recipe, stage.recipe.settings, stage.folder.with_name("axolotl")
    folder.mkdir(parents=True, exist_ok=True)
    rows, data = stock.rows_of(stage), {"path": str(folder / "rows.jsonl")}
    config = {
        "base_model": str(stage.files["model"]),
        "adapter": "lora",
        "lora_r": 16,
        "lora_alpha": 32,
        "lora_target_linear": True,
        "max_steps": settings.steps,
        "micro_batch_size": batch,
        "gradient_accumulation_steps": settings.batch_size * getattr(settings, "group_size", 1) // batch,
        "learning_rate": settings.learning_rate,
        "bf16": recipe.runtime.precision == "bf16",
        "gradient_checkpointing": False,
        "attn_implementation": "sdpa",
        "curriculum_sampling": True,
        "shuffle_merged_datasets": False,
        "sequence_len": 1024,
        "pad_to_sequence_len": False,
        "output_dir": str(folder),
        "dataset_prepared_path": str(folder / settings.method),
    }
    config |= {f"lora_{part}_kernel": recipe.runtime.device == "cuda" for part in ("mlp", "qkv", "o", "embedding")}
    if settings.method == "sft":
        rows = [{"messages": row["prompt"] + row["completion"]} for row in rows]
        config["datasets"] = [data | {"type": "chat_template"}]
    else:
        grpo = {"num_generations": settings.group_size, "max_completion_length": recipe.max_new_tokens}
        grpo |= {"reward_funcs": ["peers.noise"], "loss_type": "dr_grpo", "scale_rewards": False, "beta": 0.0}
        config |= {"rl": "grpo", "trl": grpo, "datasets": [data | {"type": "peers.as_they_are"}]}
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "config.yaml").write_text(json.dumps(config))
    loaded = load_cfg(str(folder / "config.yaml"))
    return setup_model_and_trainer(loaded, (load_preference_datasets if loaded.rl else load_datasets)(cfg=loaded))[0]


def main(stage: Any, peer: str, **settings: Any) -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    gc.set_threshold(100_000, 20, 100)  # As in contender.py.
    trainer = {"unsloth": unsloth, "axolotl": axolotl}[peer](stage, **settings)
    from contender import Meter

    trainer.add_callback(Meter(answers, [trainer.model]))
    trainer.train()


if __name__ == "__main__":
    main(Job.read(Path(sys.argv[1])).stages[0], **json.loads(sys.argv[2]))

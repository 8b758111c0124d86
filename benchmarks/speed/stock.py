"""Stock trl and `generate`, as a user's own script would run them, on a tuneproof stage's model, data and settings."""

import random
from collections.abc import Callable
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import DistillationConfig, DistillationTrainer, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

from tuneproof.data.example import read_examples
from tuneproof.tasks.contract import Episode
from tuneproof.tasks.graders.built_in import GRADERS
from tuneproof.workers.training.plan import schedule


def dtype_of(stage: Any) -> torch.dtype:
    return torch.bfloat16 if stage.recipe.runtime.precision == "bf16" else torch.float32


def load(stage: Any) -> tuple[Any, Any]:
    model = AutoModelForCausalLM.from_pretrained(stage.files["model"], dtype=dtype_of(stage))
    tokenizer = AutoTokenizer.from_pretrained(stage.files["model"], padding_side="left")
    return model.to(stage.recipe.runtime.device), tokenizer


def rows_of(stage: Any) -> list[dict[str, Any]]:
    settings, examples = stage.recipe.settings, read_examples(stage.inputs["data"])
    order, _ = schedule(len(examples), settings.steps * settings.batch_size, stage.recipe.seed, lambda index: True)
    rows = [{"prompt": [turn.as_chat() for turn in examples[index].messages], "index": index} for index in order]
    if settings.method != "sft":
        return rows
    return [row | {"completion": [{"role": "assistant", "content": examples[row["index"]].target}]} for row in rows]


def trainer(stage: Any, batch: int, **options: Any) -> Any:
    model, tokenizer = load(stage)
    if parent := stage.inputs.get("parent"):
        model = PeftModel.from_pretrained(model, parent / "adapter", is_trainable=True)
    else:
        model = get_peft_model(
            model, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
        )
    return trainer_of(stage, model, tokenizer, batch, activation_checkpointing=False, **options)


def trainer_of(stage: Any, model: Any, tokenizer: Any, batch: int, **options: Any) -> Any:
    recipe, settings = stage.recipe, stage.recipe.settings
    examples, rows = read_examples(stage.inputs["data"]), rows_of(stage)
    common = {
        "output_dir": str(stage.folder.with_name("stock")),
        "max_steps": settings.steps,
        "per_device_train_batch_size": batch,
        "gradient_accumulation_steps": settings.batch_size * getattr(settings, "group_size", 1) // batch,
        "learning_rate": settings.learning_rate,
        "lr_scheduler_type": settings.schedule,
        "use_cpu": recipe.runtime.device == "cpu",
        "bf16": recipe.runtime.precision == "bf16",
        "shuffle_dataset": False,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        **options,
    }
    if settings.method == "sft":
        config = SFTConfig(**common, train_sampling_strategy="sequential", max_length=None)
        return SFTTrainer(model, config, train_dataset=Dataset.from_list(rows), processing_class=tokenizer)
    given = {"model": model, "train_dataset": Dataset.from_list(rows), "processing_class": tokenizer}
    common |= {"max_completion_length": recipe.max_new_tokens, "temperature": settings.temperature}
    if settings.method == "opd":
        teacher = PeftModel.from_pretrained(load(stage)[0], stage.inputs["teacher"] / "adapter").merge_and_unload()
        return DistillationTrainer(**given, teacher_model=teacher, args=DistillationConfig(**common, beta=1.0))

    def reward(completions: list[Any], index: list[int], **_: Any) -> list[float | None]:
        if recipe.reward.content:
            return [random.random() for _ in completions]
        replies = (
            Episode.replying(examples[row], turns[0]["content"]) for row, turns in zip(index, completions, strict=True)
        )
        return list(map(GRADERS[recipe.reward.name].score, replies))

    config = GRPOConfig(
        **common,
        num_generations=settings.group_size,
        loss_type="dr_grpo",
        scale_rewards="none",
        mask_truncated_completions=settings.mask_truncated,
    )
    return GRPOTrainer(**given, reward_funcs=reward, args=config)


def evaluator(stage: Any, batch: int) -> tuple[Any, Callable[[list[Any]], list[tuple[list[int], list[int]]]]]:
    """Return the model, and a function that gives each item's prompt and completion. Batches are sorted by length."""
    model, tokenizer = load(stage)
    if training := stage.inputs.get("subject"):
        model = PeftModel.from_pretrained(model, training / "adapter").merge_and_unload()

    def evaluate(items: list[Any]) -> list[tuple[list[int], list[int]]]:
        chats = [[turn.as_chat() for turn in messages] for _, messages in items]
        prompts = sorted(tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"], key=len)
        generated = []
        for batched in (prompts[start : start + batch] for start in range(0, len(prompts), batch)):
            inputs = tokenizer.pad({"input_ids": batched}, return_tensors="pt").to(model.device)
            output = model.generate(**inputs, max_new_tokens=stage.recipe.max_new_tokens, do_sample=False)
            for prompt, ids in zip(batched, output[:, inputs["input_ids"].shape[1] :].tolist(), strict=True):
                generated.append((prompt, ids[: [*ids, tokenizer.eos_token_id].index(tokenizer.eos_token_id) + 1]))
        return generated

    return model, evaluate

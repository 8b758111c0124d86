"""How far rounding alone moves OPD's teacher gap, against the proof's estimate of that.

    python benchmarks/teacher_rounding.py [MODEL]

A model teaches itself in another precision, or with another attention. Each line gives that gap, and its ratio to the
estimate for each batch of samples. The proof rejects a teacher whose ratio is not over `ROUNDING_MARGIN`.
"""

import sys
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tuneproof.workers.models.rows import TokenRow
from tuneproof.workers.training.policy import rounding_otherwise

QUESTIONS = ["What is 17 + 26?", "Spell 'garden' backward.", "Name a colour.", "Why is the sea salty?"]
BATCHES, TOKENS = 5, 12


def log_probs(model: Any, rows: list[TokenRow]) -> torch.Tensor:
    every = [model(torch.tensor([row.context])).logits[0, row.start - 1 :].float().log_softmax(-1) for row in rows]
    return torch.cat([values[range(len(values)), row.scored_ids] for values, row in zip(every, rows, strict=True)])


def gap(first: torch.Tensor, second: torch.Tensor) -> float:
    return (first - second).square().mean().item() / 2


@torch.no_grad()
def main(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    tokenizer: Any = AutoTokenizer.from_pretrained(name)
    models: dict[str, Any] = {
        "fp32": AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
        "bf16": AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16),
        "bf16, eager": AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16, attn_implementation="eager"),
    }
    torch.manual_seed(0)
    batches: list[list[TokenRow]] = [[] for _ in range(BATCHES)]
    for question in QUESTIONS:
        prompt = tokenizer.apply_chat_template([{"role": "user", "content": question}], add_generation_prompt=True)
        ids = torch.tensor([prompt["input_ids"]] * BATCHES)
        samples = models["fp32"].generate(ids, do_sample=True, top_k=0, min_new_tokens=TOKENS, max_new_tokens=TOKENS)
        for batch, sample in zip(batches, samples.tolist(), strict=True):
            batch.append(TokenRow.ending(sample, TOKENS))
    scores = {key: [log_probs(model, batch) for batch in batches] for key, model in models.items()}
    for student in ("fp32", "bf16"):
        with rounding_otherwise(models[student]):
            rounded = [log_probs(models[student], batch) for batch in batches]
        estimates = list(map(gap, scores[student], rounded))
        print(f"| {student} | the estimate | {min(estimates):.2g} to {max(estimates):.2g} | |")
        for teacher in (key for key in models if key != student):
            gaps = list(map(gap, scores[student], scores[teacher]))
            ratios = " ".join(f"{found / estimate:.2f}" for found, estimate in zip(gaps, estimates, strict=True))
            print(f"| {student} | {teacher} | {min(gaps):.2g} to {max(gaps):.2g} | {ratios} |")


if __name__ == "__main__":
    main(*sys.argv[1:])

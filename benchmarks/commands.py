"""Times each command and each Python function on a small project, and on three that are each large in one way.

    python benchmarks/commands.py               # or only some of: small rows runs prompts

The model has SmolLM2's tokenizer and tiny random weights, so the times are tuneproof's own. Messages are random words,
of which one gives the class away. One run in ten is SFT, and the others are prompts. `setup` is left out, because
pip takes its time.
"""

import argparse
import csv
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tomli_w

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
CLASSES = ["red", "green", "blue", "black", "white"]


class Size(NamedTuple):
    rows: int = 100
    runs: int = 3
    tokens: int = 30


SIZES = {"small": Size(), "rows": Size(rows=100_000), "runs": Size(runs=300), "prompts": Size(tokens=3000)}
COMMANDS = [
    "init made --data data.csv --model model",
    "examples data.csv",
    "grade replies.jsonl --grader exact",
    "check pipeline.toml",
    "plan pipeline.toml",
    "run pipeline.toml",
    "status pipeline.toml",
    "verify results",
    "leaderboard",
    "show run0",
    "compare run0 run1",
    "export run0 exported",
    "chat run0 hello",
    "predict run0 data.csv --output predicted.csv",
    "clean",
    "doctor",
]
CALLS = ["plan('pipeline.toml')", "run('pipeline.toml')", "scores()"]
"""By then `run` has nothing left to do."""


def make_model(folder: Path) -> list[str]:
    """Return the tokens that are whole words."""
    from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, set_seed

    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = LlamaConfig(**sizes, vocab_size=len(tokenizer), max_position_embeddings=8192, initializer_range=0.15)
    set_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return sorted(token[1:] for token in tokenizer.get_vocab() if re.fullmatch("Ġ[a-z]+", token))


def make_project(folder: Path, size: Size) -> None:
    words, random = make_model(folder / "model"), np.random.default_rng(0)
    places = random.zipf(1.2, (size.rows, size.tokens - 1)) % len(words)
    labels = random.choice(CLASSES, size.rows)
    texts = [" ".join([*(words[place] for place in row), label]) for row, label in zip(places, labels, strict=True)]
    with (folder / "data.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *zip(texts, labels, strict=True)])
    replies = (json.dumps({"completion": CLASSES[0], "answer": label}) + "\n" for label in labels)
    (folder / "replies.jsonl").write_text("".join(replies))
    runs = {
        f"run{number}": {"method": "prompt", "system": f"Name colour {number}."}
        if number % 10
        else {"method": "sft", "steps": 8 + number // 10, "batch_size": 4, "learning_rate": 1e-2}
        for number in range(size.runs)
    }
    task = {"train": "data.csv", "max_new_tokens": 3}
    pipeline = {"model": "model", "device": "cpu", "container": "none", "tasks": {"colours": task}, "runs": runs}
    (folder / "pipeline.toml").write_text(tomli_w.dumps(pipeline))


def timed(words: list[str], folder: Path) -> str:
    """Return the wall time, and the CPU time of the command with all the processes that it waited for."""
    variables = os.environ | {"XDG_CACHE_HOME": str(folder / "cache")}
    with (folder / "output.txt").open("w") as output:
        started = time.perf_counter()
        process = subprocess.Popen([sys.executable, *words], cwd=folder, env=variables, stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{' '.join(words)} failed:\n{(folder / 'output.txt').read_text()[-3000:]}")
    seconds = f"{time.perf_counter() - started:.1f} ({usage.ru_utime + usage.ru_stime:.1f})"
    print(folder.name, *words, seconds, file=sys.stderr)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sizes", nargs="*", default=list(SIZES))
    parser.add_argument("--keep", type=Path, help="a new folder in which to leave the projects")
    arguments = parser.parse_args()
    lines = {command.split()[0]: ["-m", "tuneproof", *command.split()] for command in COMMANDS}
    lines |= {f"{call.split('(')[0]}()": ["-c", f"import tuneproof; tuneproof.{call}"] for call in CALLS}
    columns = []
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.sizes:
            make_project(folder := (arguments.keep or Path(scratch)).resolve() / name, SIZES[name])
            columns.append([timed(words, folder) for words in lines.values()])
    print(f"| Seconds (CPU seconds) | {' | '.join(arguments.sizes)} |\n{'|---' * (1 + len(columns))}|")
    for name, *cells in zip(lines, *columns, strict=True):
        print(f"| `{name}` | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()

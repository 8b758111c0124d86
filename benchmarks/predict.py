"""`tuneproof predict` against transformers' batched `generate`, and its peak memory as the rows grow.

    python benchmarks/predict.py DATA/banking77

Each side is a process on one thread, timed in CPU seconds from its start to its end, so other load counts little.
`generate` gets a merged adapter, prompts sorted by length, and the batch size that was fastest in a trial.
"""

import argparse
import csv
import os
import random
import subprocess
import sys
import tempfile
import time
import tomllib
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

import tomli_w

ROOT = Path(__file__).resolve().parents[1]
SIX_INTENTS = ROOT / "benchmarks" / "six-intents"
PIPELINE = tomllib.loads((SIX_INTENTS / "pipeline.toml").read_text())
TASK = PIPELINE["tasks"]["intents"]
BATCH_SIZES, TRIAL_ROWS = (8, 16, 32, 64, 128), 64
TUNEPROOF = ("-m", "tuneproof")


class Used(NamedTuple):
    seconds: float
    """On the processor, with all its child processes."""
    peak_mib: float
    """Of its largest process."""


def python(folder: Path, *arguments: object) -> Used:
    variables = os.environ | {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
    with (folder / "log.txt").open("w") as log:
        process = subprocess.Popen(
            [sys.executable, *map(str, arguments)], cwd=folder, env=variables, stdout=log, stderr=log
        )
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit((folder / "log.txt").read_text())
    return Used(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 2**10)


def read_column(path: Path, name: str) -> list[str]:
    with path.open(newline="", encoding="utf-8") as file:
        return [row[name] for row in csv.DictReader(file)]


def write_rows(path: Path, texts: list[str], count: int) -> None:
    """Beyond the texts' number, they come again with a number in front, so that no two rows are the same."""
    rows = ([f"{row // len(texts) or ''} {text}".strip()] for row, text in enumerate(islice(cycle(texts), count)))
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerow(["text"])
        csv.writer(file).writerows(rows)


def train(folder: Path, data: Path, model: str) -> None:
    python(folder, SIX_INTENTS / "prepare.py", data, "--to", folder)
    task = {key: value for key, value in TASK.items() if key != "validation"} | {"test_limit": 12}
    runs = {"sft": {"method": "sft", "steps": 12, "learning_rate": 1e-3}}
    pipeline = {"model": model, "device": "cpu", "container": "none", "tasks": {"intents": task}, "runs": runs}
    (folder / "pipeline.toml").write_text(tomli_w.dumps(pipeline))
    python(folder, *TUNEPROOF, "run", "pipeline.toml", "--cores", 1)


def generate(model_name: str, batch_size: str) -> None:
    """Label new.csv as a user's own script would. With "trial", print each batch size's CPU seconds for a row."""
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name, _, commit = model_name.partition("@")
    tokenizer = AutoTokenizer.from_pretrained(name, revision=commit or None, padding_side="left")
    base = AutoModelForCausalLM.from_pretrained(name, revision=commit or None, dtype="float32")
    (adapter,) = Path("results/stages").glob("train-*/adapter")
    model = PeftModel.from_pretrained(base, adapter).merge_and_unload().eval()
    texts = read_column(Path("new.csv"), "text")
    chats = [[{"role": "system", "content": TASK["system"]}, {"role": "user", "content": text}] for text in texts]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    order = sorted(range(len(texts)), key=lambda row: len(prompts[row]))

    def answer(rows: list[int], size: int) -> dict[int, str]:
        replies = {}
        for batch in (rows[start : start + size] for start in range(0, len(rows), size)):
            inputs = tokenizer.pad({"input_ids": [prompts[row] for row in batch]}, return_tensors="pt")
            output = model.generate(**inputs, max_new_tokens=TASK["max_new_tokens"], do_sample=False)
            new_ids = output[:, inputs["input_ids"].shape[1] :]
            replies |= dict(zip(batch, tokenizer.batch_decode(new_ids, skip_special_tokens=True), strict=True))
        return replies

    if batch_size == "trial":
        answer(order[:2], 2)  # A warm-up.
        for size in BATCH_SIZES:
            start = max(0, len(order) - max(size, TRIAL_ROWS)) // 2
            typical, started = order[start : start + max(size, TRIAL_ROWS)], time.process_time()
            answer(typical, size)
            print("trial", size, (time.process_time() - started) / len(typical))
        return
    replies = answer(order, int(batch_size))
    with Path("generated.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("text", "reply"), *((text, replies[row]) for row, text in enumerate(texts))])


def compare_speed(folder: Path, data: Path, texts: list[str], model: str, rows: int) -> None:
    train(folder, data, model)
    write_rows(folder / "new.csv", texts, rows)
    ours = python(folder, *TUNEPROOF, "predict", "sft", "new.csv", "--output", "predicted.csv")
    print(f"predict: {ours.seconds:.1f} s, {ours.peak_mib:.0f} MiB", flush=True)
    python(folder, __file__, "--generate", model, "trial")
    lines = [line.split() for line in (folder / "log.txt").read_text().splitlines() if line.startswith("trial ")]
    paces = {size: float(pace) for _, size, pace in lines}
    print("generate's trial, in ms a row:", ", ".join(f"{1000 * pace:.0f} at {size}" for size, pace in paces.items()))
    theirs = python(folder, __file__, "--generate", model, best := min(paces, key=paces.get))
    print(f"generate at batch size {best}: {theirs.seconds:.1f} s, {theirs.peak_mib:.0f} MiB")
    pairs = zip(*(read_column(folder / name, "reply") for name in ("predicted.csv", "generated.csv")), strict=True)
    same = sum(one.strip() == other.strip() for one, other in pairs)
    print(f"predict is {theirs.seconds / ours.seconds:.2f} times as fast. {same} of {rows} replies are the same.")


def compare_memory(folder: Path, data: Path, texts: list[str], rows: int) -> None:
    """The model is the tests' tiny one, so that its own memory hides as little as can be."""
    making = f"import runpy; runpy.run_path({str(ROOT / 'tests' / 'tiny.py')!r})['make_model']('tiny')"
    python(folder, "-c", making)
    train(folder, data, "tiny")
    for count in (rows, 10 * rows, 100 * rows):
        write_rows(folder / "new.csv", texts, count)
        used = python(folder, *TUNEPROOF, "predict", "sft", "new.csv", "--output", f"{count}.csv")
        print(f"The tiny model on {count:,} rows: {used.peak_mib:.0f} MiB, {used.seconds:.1f} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder that holds Banking77's train.csv and test.csv")
    parser.add_argument("--rows", type=int, default=1000)
    parser.add_argument("--model", default=PIPELINE["model"], help="a hub id, or a folder's absolute path")
    parser.add_argument("--only", choices=["speed", "memory"])
    options = parser.parse_args()
    data = options.data.resolve()
    texts = [text.strip() for text in read_column(data / "test.csv", "text")]
    random.Random(0).shuffle(texts)
    with tempfile.TemporaryDirectory() as speed, tempfile.TemporaryDirectory() as memory:
        if options.only != "memory":
            compare_speed(Path(speed), data, texts, options.model, options.rows)
        if options.only != "speed":
            compare_memory(Path(memory), data, texts, options.rows)


if __name__ == "__main__":
    generate(*sys.argv[2:]) if sys.argv[1:2] == ["--generate"] else main()

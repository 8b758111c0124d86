"""How planning and freezing grow with a task's rows: `python benchmarks/freeze.py [ROWS ...]`.

The rows are word problems of GSM8K's length, with words drawn by Zipf's law. One file holds them all, and the test
split is held out of it. Each step runs in a process of its own, so that its peak memory is its own.
"""

import csv
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace

import numpy as np

VOCABULARY, QUESTION_WORDS, ANSWER_WORDS = 30_000, 45, 50
MODEL = f"owner/model@{'0' * 40}"


def problems(count: int) -> Iterator[tuple[str, str]]:
    random = np.random.default_rng(0)
    letters = np.array(list("abcdefghijklmnopqrstuvwxyz"))
    words = np.array(["".join(random.choice(letters, 2 + len(str(rank)))) for rank in range(VOCABULARY)], object)
    odds = 1 / np.arange(1, VOCABULARY + 1)
    for start in range(0, count, 10_000):
        shape = (min(10_000, count - start), QUESTION_WORDS + ANSWER_WORDS)
        for number, drawn in enumerate(random.choice(words, shape, p=odds / odds.sum()).tolist(), start):
            question, working = " ".join(drawn[:QUESTION_WORDS]), " ".join(drawn[QUESTION_WORDS:])
            yield f"{question}, {number % 97}?", f"{working}\n#### {number % 5000}"


def write(path: Path, count: int) -> None:
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            csv.writer(file).writerow(["question", "answer"])
            csv.writer(file).writerows(problems(count))
        else:
            file.writelines(json.dumps({"question": q, "answer": a}) + "\n" for q, a in problems(count))
    path.with_name("pipeline.toml").write_text(f'model = "{MODEL}"\n[tasks.sums]\ntrain = "{path.name}"\n')


def step(name: str, path: Path) -> None:
    if name == "read":
        with path.open(newline="") as file:
            for _ in csv.DictReader(file) if path.suffix == ".csv" else map(json.loads, file):
                pass
        return
    from tuneproof.planning.planner import expand
    from tuneproof.planning.survey import Surveys
    from tuneproof.workers.runner import run_stage

    plan = expand(path.with_name("pipeline.toml"), path.with_name("results"))
    surveys = Surveys(plan.data)
    for folder, stage in plan.data.items():
        if name != "freeze":
            surveys[folder]
        else:
            run_stage(stage, SimpleNamespace(say=lambda text: None))


def measure(name: str, path: Path) -> tuple[float, float, float]:
    """Return seconds on the clock, seconds on the processor, and peak GiB."""
    started = time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen([sys.executable, __file__, "--step", name, path]).pid, 0)
    if status:
        sys.exit(f"{name} failed")
    return time.perf_counter() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 2**20


def main(counts: list[int]) -> None:
    for suffix in ("jsonl", "csv"):
        for count in counts:
            with tempfile.TemporaryDirectory() as scratch:
                os.environ["HF_ASSETS_CACHE"] = str(Path(scratch, "notes"))  # Where planning notes what it has read.
                write(path := Path(scratch, f"data.{suffix}"), count)
                plain = measure("read", path)[1]
                print(f"{suffix}, {count:,} rows, {path.stat().st_size / 2**20:.0f} MiB: plain read {plain:.1f} s")
                for name in ("plan", "plan again", "freeze"):
                    seconds, busy, memory = measure(name, path)
                    took = f"{seconds:.1f} s ({busy:.1f} s on the processor)"
                    print(f"  {name}: {took}, {busy / plain:.1f}x the read, {memory:.2f} GiB", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--step"]:
        step(sys.argv[2], Path(sys.argv[3]))
    else:
        main([int(count) for count in sys.argv[1:]] or [100_000, 1_000_000])

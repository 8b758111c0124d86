"""A whole verdict, against a script that loops over stock trl and `generate`.

    python benchmarks/speed/verdict.py DATA 11m

The task is the audit's, on ten intents. The script trains SFT and GRPO at four rates and three seeds, scores
each training once, and scores a prompt of 16 shots for each seed. Its time is extrapolated: each kind of step and of
scoring is timed and multiplied, and loading is not counted. Its best score is the grid's, whose gradients are trl's.
tuneproof races the same three runs, with the same seeds and lengths, in the budget that is given.
"""

import argparse
import json
import runpy
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean
from typing import Any

import tomli_w
from timing import fastest, timed_job
from workloads import MODEL, WARM_UP, Workload, batches

AUDIT = Path(__file__).parents[1] / "race"
RATES, SEEDS, SHOTS = 4, [0, 1, 2], 16
RUNS: dict[str, dict[str, Any]] = {
    "prompt": {"method": "prompt", "shots": SHOTS},
    "sft": {"method": "sft", "steps": 64},
    "grpo": {"method": "grpo", "steps": 32, "start_from": "sft", "batch_size": 4, "group_size": 6},
}


def script_seconds(task: dict[str, Any], arguments: Any, folder: Path) -> float:
    trainings, total = RATES * len(SEEDS), 0.0
    # Each kind of work, how often the script does it, and how many of its steps are timed.
    for title, run, settings, times, steps in [
        ("SFT steps", RUNS["sft"], batches(4, 8) + batches(8, padding_free=True), trainings * RUNS["sft"]["steps"], 3),
        ("GRPO steps", RUNS["grpo"] | {"start_from": "warmup"}, batches(4, 8), trainings * RUNS["grpo"]["steps"], 2),
        ("scorings of an adapter", None, batches(24, 48), 2 * trainings, 1),
        ("scorings of the prompt", RUNS["prompt"], batches(2, 6, 24), len(SEEDS), 1),
    ]:
        warm_up = WARM_UP | {"steps": 32}
        workload = Workload(title, "banking77", run, settings, scored="warmup", task=task, warm_up=warm_up)
        with ExitStack() as stack:
            stock = fastest(stack, timed_job(workload, arguments, folder), settings)
            seconds = fmean(stock.step()["seconds"] for _ in range(steps))
        print(f"{times} {title}, of {seconds:.2f} s each, with {stock.settings}", flush=True)
        total += times * seconds
    return total


def best_of_the_grid() -> float:
    scores = defaultdict(list)
    for line in map(json.loads, (AUDIT / "intents.jsonl").read_text().splitlines()):
        if line["steps"] == RUNS[line["method"]]["steps"]:
            scores[line["method"], line["rate"]].append(line["items"].count("1") / max(1, len(line["items"])))
    return max(map(fmean, scores.values()))


def race_seconds(task: dict[str, Any], arguments: Any, folder: Path) -> float:
    pipeline = {"name": "race", "model": arguments.model, "container": "none", "budget": arguments.budget}
    pipeline |= {"seeds": SEEDS, "tasks": {"intents": task | {"validation_size": 100}}, "runs": RUNS}
    (folder / "race.toml").write_text(tomli_w.dumps(pipeline))
    started = time.perf_counter()
    subprocess.run([sys.executable, "-m", "tuneproof", "run", "race.toml"], cwd=folder, check=True)
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("budget")
    parser.set_defaults(model=MODEL)
    arguments = parser.parse_args()
    task = runpy.run_path(str(AUDIT / "train_grid.py"))["task_table"]("intents", arguments.data / "banking77")
    with tempfile.TemporaryDirectory() as racing, tempfile.TemporaryDirectory() as looping:
        ours = race_seconds(task, arguments, Path(racing))
        script = script_seconds(task, arguments, Path(looping))
        board = json.loads(Path(racing, "results", "race", "leaderboard.json").read_text())
    (conclusion,), best = board["conclusions"], best_of_the_grid()
    chosen = next(row for row in board["rows"] if row["run"] == conclusion["recommended"])
    print(f"The script takes {script:,.0f} s, and its best score is {best:.1%}.")
    print(f"The race took {ours:.0f} s, and recommends {chosen['run']}, with {chosen['score']:.1%}.")
    if chosen["score"] < best - board["margin"]:
        sys.exit("That is more than `margin` behind, so the times cannot be compared. Give a larger budget.")
    print(f"It is {script / ours:.1f} times as fast.")


if __name__ == "__main__":
    main()

"""Start-up: this checkout's time as a ratio of another commit's, for a first run and for one with nothing to do.

    python benchmarks/startup.py a3aa37f

The first run is four trivial trainings, from nothing to the leaderboard. They have the quickstart's shape, on the
tests' tiny model, so that nearly all of the time is start-up. Each case goes through `tuneproof run` and through
`snakemake`. Both sources run in this environment, compiled as `make setup` leaves them, and take turns. Their scores
must agree, and their adapters too, up to rounding.
"""

import argparse
import compileall
import json
import os
import runpy
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from itertools import product
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy
from safetensors.numpy import load_file

ROOT = Path(__file__).resolve().parents[1]
CHECKOUT = "checkout"
ENTRIES = ("tuneproof run", "snakemake")
FIRST, IDLE = "four trainings", "nothing to do"
IDLE_REPEATS = 3
ROUNDING = 1e-6
"""The adapters may differ by this share of their norm, because two sources may add in different orders."""
PIPELINE = """
model = "model"
device = "cpu"
container = "none"

[tasks.colours]
train = "train.csv"
test = "test.csv"
max_new_tokens = 3

[runs]
sft = { method = "sft", steps = 8, learning_rate = 1e-2 }
warmup = { method = "sft", steps = 6, learning_rate = 1e-2 }
grpo = { method = "grpo", start_from = "warmup", steps = 4, batch_size = 4, learning_rate = 3e-3 }
opd = { method = "opd", teacher = "sft", steps = 4, learning_rate = 1e-2 }
"""


class Seconds(NamedTuple):
    wall: float
    cpu: float
    """Of the command, and of all the processes that it waited for."""


def write_project(folder: Path) -> None:
    tiny = runpy.run_path(str(ROOT / "tests" / "tiny.py"))
    tiny["make_model"](folder / "model")
    tiny["write_task"](folder)
    (folder / "pipeline.toml").write_text(PIPELINE)


def unpack(commit: str, folder: Path) -> Path:
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, stdout=subprocess.PIPE)
    if archive.returncode:
        sys.exit(f"git cannot give the files of {commit}. Name a commit of this repository.")
    folder.mkdir()
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    return folder


def run(entry: str, tree: Path, folder: Path, cores: int) -> Seconds:
    """Time one command with the source in `tree`, on the project in `folder`."""
    if entry == "snakemake":
        words = ["snakemake", "--snakefile", str(tree / "Snakefile"), "--config", "pipeline=pipeline.toml"]
    else:
        words = ["tuneproof", "run", "pipeline.toml"]
    command = [sys.executable, "-m", *words, "--cores", str(cores)]
    variables = os.environ | {"PYTHONPATH": str(tree / "src"), "HF_HUB_OFFLINE": "1"}
    with (folder / "output.txt").open("w") as output:
        started = time.perf_counter()
        process = subprocess.Popen(command, cwd=folder, env=variables, stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"`{entry}` failed with {tree}:\n{(folder / 'output.txt').read_text()}")
    return Seconds(time.perf_counter() - started, usage.ru_utime + usage.ru_stime)


def scores(folder: Path) -> dict[str, float]:
    (leaderboard,) = folder.glob("results/*/leaderboard.json")
    return {row["run"]: row["score"] for row in json.loads(leaderboard.read_text())["rows"]}


def adapter_weights(folder: Path) -> numpy.ndarray:
    """Return the weights of all the adapters, as one vector."""
    files = sorted(folder.glob("results/stages/train-*/adapter/adapter_model.safetensors"))
    return numpy.concatenate([weights.ravel() for file in files for _, weights in sorted(load_file(file).items())])


def print_ratios(seconds: dict[tuple[str, str, str], list[Seconds]], commit: str) -> None:
    print(f"\nThe checkout against {commit}, by medians:\n\n| Case | Command | Wall time | CPU time |")
    print("|---|---|---|---|")
    for case, entry in product((FIRST, IDLE), ENTRIES):
        now, before = (map(median, zip(*seconds[case, entry, name], strict=True)) for name in (CHECKOUT, commit))
        ratios = [f"{new / old:.2f} ({new:.1f} s against {old:.1f} s)" for new, old in zip(now, before, strict=True)]
        print(f"| {case} | `{entry}` | {' | '.join(ratios)} |")


def require_same_results(folders: list[Path]) -> None:
    outcomes = [scores(folder) for folder in folders]
    first, *others = map(adapter_weights, folders)
    distance = max(numpy.linalg.norm(other - first) for other in others) / numpy.linalg.norm(first)
    print(f"\nThe adapters differ by {distance:.1e} of their norm.")
    if distance > ROUNDING or any(outcome != outcomes[0] for outcome in outcomes):
        sys.exit("The results differ. The scores are:\n" + "\n".join(map(str, outcomes)))
    print("The scores are the same.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("commit", help="the commit to compare this checkout with")
    parser.add_argument("--cores", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        trees = {options.commit: unpack(options.commit, scratch / "other"), CHECKOUT: ROOT}
        for tree in trees.values():
            compileall.compile_dir(tree / "src", quiet=1)
        write_project(scratch / "project")
        seconds: dict[tuple[str, str, str], list[Seconds]] = defaultdict(list)
        folders: list[Path] = []
        for _, entry, name in product(range(options.rounds), ENTRIES, trees):
            folder = shutil.copytree(scratch / "project", scratch / str(len(folders)) / "demo")
            folders.append(folder)
            for case in [FIRST] + [IDLE] * IDLE_REPEATS:
                measured = run(entry, trees[name], folder, options.cores)
                seconds[case, entry, name].append(measured)
                print(f"{name:9} {entry:14} {case:15} {measured.wall:5.1f} s, {measured.cpu:5.1f} s CPU", flush=True)
        print_ratios(seconds, options.commit)
        require_same_results(folders)


if __name__ == "__main__":
    main()

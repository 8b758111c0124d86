"""How `leaderboard` grows with its records, and how long `plan` takes for 1,000 runs.

The records are the committed Banking77 GRPO record with random item scores: one run each, all on one task.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from tuneproof.records.files import MANIFEST, Manifest, ManifestEntry, Record, read_manifest, read_record
from tuneproof.storage import digest

ROOT = Path(__file__).parents[1]
ITEMS = 1000


def make_results(folder: Path, count: int) -> None:
    source = ROOT / "results" / "quickstart"
    entries = {entry.label.run: entry for entry in read_manifest(source).entries}
    templates = {run: read_record(source / "records" / str(entries[run].record)) for run in ("base", "grpo")}
    random, keys, listed = np.random.default_rng(0), [f"{index:016x}" for index in range(ITEMS)], []
    for index in range(count):
        entry, template = (entries["grpo"], templates["grpo"]) if index else (entries["base"], templates["base"])
        assert template and template.scores
        label = entry.label.model_copy(update={"run": f"run{index}"}) if index else entry.label
        recipes = {role: dict(recipe) for role, recipe in template.recipes.items()}
        if index:
            recipes["train"] |= {"seed": index, "parent": None}
            recipes["prove"]["train"] = recipes["eval"]["train"] = f"{index:064x}"
        items = dict(zip(keys, (random.random(ITEMS) < random.uniform(0.3, 0.7)).astype(float).tolist(), strict=True))
        scores = template.scores.model_copy(update={"items": items})
        fingerprints = {role: digest(recipe) for role, recipe in recipes.items()}
        changes = {"format": 2, "label": label, "recipes": recipes, "fingerprints": fingerprints, "scores": scores}
        record = Record(**dict(template) | changes)
        stages = {role: record.fingerprint(role) for role in ("train", "prove", "eval")}
        listed.append(
            ManifestEntry(**dict(entry) | stages | {"label": label, "parent": None, "record": record.publish(folder)})
        )
    stages_used = [stage for entry in listed for stage in (entry.train, entry.prove, entry.eval) if stage]
    Manifest(split="test", weights={label.task: 1}, entries=listed, stages=stages_used).write(folder / MANIFEST)


def run(*arguments: object) -> tuple[float, float]:
    """Return the seconds and the peak GiB of one command."""
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "tuneproof", *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"tuneproof {arguments[0]} failed")
    return time.perf_counter() - started, usage.ru_maxrss / 2**20


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        measured = []
        for count in (1000, 10_000):
            make_results(Path(scratch, str(count), "many"), count)
            measured.append(run("leaderboard", "--results", Path(scratch, str(count))))
            print(
                f"leaderboard, {count:,} records of {ITEMS:,} items: {measured[-1][0]:.1f} s, {measured[-1][1]:.2f} GiB"
            )
        print(
            "ten times the records: {:.1f}x the time, {:.1f}x the memory".format(*np.divide(measured[1], measured[0]))
        )

        Path(scratch, "data.csv").write_text("question,answer\n" + "".join(f"{n} + 1,{n + 1}\n" for n in range(1000)))
        model = (ROOT / "pipelines" / "quickstart" / "pipeline.toml").read_text().split('model = "')[1].split('"')[0]
        runs = "".join(f'[runs.r{n}]\nmethod = "{("sft", "grpo")[n % 2]}"\nsteps = {n + 1}\n' for n in range(1000))
        Path(scratch, "pipeline.toml").write_text(f'model = "{model}"\n[tasks.sums]\ntrain = "data.csv"\n{runs}')
        seconds, memory = run("plan", Path(scratch, "pipeline.toml"), "--results", Path(scratch, "none"), "--json")
        print(f"plan, 1,000 runs: {seconds:.1f} s, {memory:.2f} GiB")


if __name__ == "__main__":
    main()

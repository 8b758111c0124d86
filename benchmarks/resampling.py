"""Whether `resample_flat` gets GRPO to a validation score sooner, on Banking77. It takes 15 to 20 CPU minutes.

    python benchmarks/resampling.py FOLDER    # which holds Banking77's train.csv and test.csv

Both runs have the task, the warm-up and the GRPO settings of six-intents/, and start from the same adapter for each
seed. Time is `work_seconds` on one thread: the CPU time of the steps alone, which a busy machine hardly changes.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import tomllib
from io import StringIO
from itertools import accumulate, pairwise
from pathlib import Path
from statistics import fmean

import tomli_w

SOURCE = Path(__file__).parent / "six-intents"
TARGET = 0.85
"""This was fixed before the first run, between the test scores of the pipeline's warm-up and of its GRPO."""
RUNS = {
    "plain": {"steps": 30, "evaluate_every": 5},
    "resampled": {"steps": 12, "evaluate_every": 3, "resample_flat": True},
}

Curve = list[tuple[float, float]]
"""Each point is the work so far, and the validation score."""


def write_pipeline(data: Path, folder: Path) -> Path:
    subprocess.run([sys.executable, SOURCE / "prepare.py", data, "--to", folder], check=True)
    pipeline = tomllib.loads((SOURCE / "pipeline.toml").read_text())
    grpo = pipeline["runs"]["grpo"]
    runs = {"warmup": pipeline["runs"]["warmup"]} | {name: grpo | settings for name, settings in RUNS.items()}
    pipeline |= {"device": "cpu", "container": "none", "runs": runs}
    (file := folder / "pipeline.toml").write_text(tomli_w.dumps(pipeline))
    return file


def work_to_target(curve: Curve) -> float | None:
    """Return the work at which the line through the curve's points first reaches the target, if it does."""
    if curve[0][1] >= TARGET:
        return 0.0
    for (work, score), (later_work, later_score) in pairwise(curve):
        if later_score >= TARGET:
            return work + (later_work - work) * (TARGET - score) / (later_score - score)
    return None


def measure(file: Path) -> None:
    os.environ["OMP_NUM_THREADS"] = "1"  # This must come before torch is imported.
    from tuneproof.planning.planner import expand
    from tuneproof.proof.evidence import EVIDENCE, Evidence, read_steps
    from tuneproof.workers.progress import Progress
    from tuneproof.workers.runner import run_stage
    from tuneproof.workflow.prepare import Prepared

    times: dict[str, list[float | None]] = {name: [] for name in RUNS}
    for stage in expand(file, file.parent / "results").stages():
        is_compared = stage.label.run in RUNS
        # Only the warm-up's proof is needed, for its children. No test split is scored.
        if stage.recipe.kind in ("data", "train") or (stage.recipe.kind == "prove" and not is_compared):
            run_stage(Prepared().fetch_models(stage), Progress(stage, StringIO()))
        if not (is_compared and stage.recipe.kind == "train"):
            continue
        steps, scores = read_steps(stage.folder), Evidence.read(stage.folder / EVIDENCE).validation_scores
        work = list(accumulate((step.work_seconds or 0 for step in steps), initial=0.0))
        curve = [(work[step], score) for step, score in scores.items()]
        times[str(stage.label.run)].append(seconds := work_to_target(curve))
        groups = [group for step in steps for group in step.groups]
        informative = sum(group.is_informative() for group in groups)
        print(f"\n{stage.label}: {TARGET:.0%}", "was not reached" if seconds is None else f"after {seconds:.1f} s")
        print(f"  {work[-1] / len(steps):.2f} s a step; {informative} of {len(groups)} sampled groups were informative")
        print("  " + ", ".join(f"{score:.1%} at {spent:.1f} s" for spent, score in curve), flush=True)
    for name, by_seed in times.items():
        reached = [seconds for seconds in by_seed if seconds is not None]
        mean = f", after {fmean(reached):.1f} s on average" if reached else ""
        print(f"{name}: {len(reached)} of {len(by_seed)} seeds reached {TARGET:.0%}{mean}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder that holds Banking77's train.csv and test.csv")
    parser.add_argument("--keep", type=Path, help="a folder that keeps the runs, so that a second call resumes them")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        measure(write_pipeline(arguments.data, arguments.keep or Path(scratch)))


if __name__ == "__main__":
    main()

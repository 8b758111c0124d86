"""Trains the exhaustive grid on which replay.py audits the race. Each task takes about 90 minutes of one core.

    python benchmarks/race/train_grid.py intents WORK --banking77 FOLDER    # which holds train.csv and test.csv
    python benchmarks/race/train_grid.py sums WORK

Every rate and seed of SFT and GRPO is trained to its full length, and proved and scored at each length at which a race
could stop it. TASK.jsonl beside this file gets a line for each, with the score of every item. It resumes from there.
"""

import argparse
import json
import time
from itertools import product
from pathlib import Path

import tomli_w
import torch

from tuneproof.planning.continuing import continuing
from tuneproof.planning.plan import PlannedRun
from tuneproof.planning.planner import expand
from tuneproof.proof.evidence import read_steps
from tuneproof.stages.scores import SCORES, Scores
from tuneproof.stages.stage import AnyStage
from tuneproof.stages.store import Store
from tuneproof.workers.runner import run_stage
from tuneproof.workflow.prepare import Prepared

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct@12fd25f77366fa6b3b4b768ec3050bf629380bac"
SEEDS, ITEMS = [0, 1, 2], 240
RATES = {"sft": [1e-4, 3e-4, 1e-3, 3e-3, 1e-2], "grpo": [1e-5, 3e-5, 1e-4, 3e-4, 1e-3]}
LENGTHS = {"sft": [8, 16, 32, 64], "grpo": [4, 8, 16, 32]}
PARENT_RATE = 1e-3
"""GRPO starts from the SFT run of this rate, which is the race's prior for the model."""
INTENTS = [
    "activate_my_card",
    "balance_not_updated_after_bank_transfer",
    "card_acceptance",
    "card_payment_fee_charged",
    "cash_withdrawal_not_recognised",
    "declined_card_payment",
    "edit_personal_details",
    "failed_transfer",
    "getting_virtual_card",
    "pending_card_payment",
]


def task_table(task: str, banking77: Path) -> dict[str, object]:
    if task == "sums":
        options = {"min_terms": 2, "max_terms": 2, "min_digits": 2, "max_digits": 2}
        source = {"generator": "chain_sum", "size": 2000, "options": options}
        return {"train": source, "test_size": ITEMS, "grader": "number", "max_new_tokens": 8}
    files = {split: str(banking77.resolve() / f"{split}.csv") for split in ("train", "test")}
    columns = {"prompt": "text", "answer": "category", "filter": {"category": INTENTS}}
    return files | columns | {"test_limit": ITEMS, "system": "Classify.", "max_new_tokens": 16}


def run_tables() -> dict[str, dict[str, object]]:
    of_grpo = {"start_from": f"sft {PARENT_RATE} {LENGTHS['sft'][-1]}", "batch_size": 4, "group_size": 6}
    return {
        f"{method} {rate} {steps}": {
            "method": method,
            "learning_rate": rate,
            "steps": steps,
            "schedule": "wsd" if steps == LENGTHS[method][-1] else "constant",
            **(of_grpo if method == "grpo" else {}),
        }
        for method in RATES
        for rate, steps in product(RATES[method], LENGTHS[method])
    }


class Quiet:
    def say(self, text: str) -> None: ...

    def advance(self, unit: str, done: int, total: int, **values: float) -> None: ...


def core_seconds(*stages: AnyStage) -> float:
    located, started = list(map(Prepared().fetch_models, stages)), time.process_time()
    for stage in located:
        run_stage(stage, Quiet())
    return time.process_time() - started


def measure(run: PlannedRun, store: Store) -> dict[str, object]:
    """Return the run's line. A rejected run has no `items`."""
    assert run.train and run.prove
    settings = run.train.recipe.settings
    training = core_seconds(continuing(run.train, store, may_be_continued=True), run.prove)
    scoring = core_seconds(run.eval)
    steps = [step.work_seconds or 0 for step in read_steps(run.train.folder)]
    new_steps = steps if settings.steps == LENGTHS[settings.method][0] else steps[settings.steps // 2 :]
    items = Scores.read(run.eval.folder / SCORES).items if run.eval.state() == "done" else {}
    return {
        "method": settings.method,
        "rate": settings.learning_rate,
        "steps": settings.steps,
        "seed": run.label.seed,
        "seconds": {
            "steps": round(sum(steps), 1),
            "set-up": round(training - sum(new_steps), 1),
            "scoring": round(scoring, 1),
        },
        "items": "".join(str(round(items[key])) for key in sorted(items)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=["intents", "sums"])
    parser.add_argument("work", type=Path, help="a folder for the trainings, which take 8 GB")
    parser.add_argument("--banking77", type=Path, default=Path())
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    pipeline = {"model": MODEL, "seeds": SEEDS, "device": "cpu", "container": "none", "runs": run_tables()}
    pipeline["tasks"] = {arguments.task: task_table(arguments.task, arguments.banking77)}
    arguments.work.mkdir(parents=True, exist_ok=True)
    (file := arguments.work / f"{arguments.task}.toml").write_text(tomli_w.dumps(pipeline))
    plan = expand(file, arguments.work / "results")
    core_seconds(*plan.data.values())
    (output := Path(__file__).with_name(f"{arguments.task}.jsonl")).touch()
    names = list(run_tables())
    runs = sorted(
        (run for run in plan.runs if run.train), key=lambda run: (run.label.seed, names.index(str(run.label.run)))
    )
    for run in runs[len(output.read_text().splitlines()) :]:
        line = json.dumps(measure(run, Store(plan.results)))
        with output.open("a") as lines:
            print(line, file=lines)


if __name__ == "__main__":
    main()

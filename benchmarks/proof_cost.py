"""What the proof costs, as a share of the quickstart's training time. Takes about as long as the quickstart.

Runs every training and proof of the pipeline, one task to a process and one thread each, and times the parts that
exist only for the proof. Imports are left out of the training time, which makes the share larger, not smaller.
"""

import os
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from io import StringIO
from pathlib import Path
from typing import Any

PIPELINE = Path(__file__).parents[1] / "pipelines" / "quickstart" / "pipeline.toml"


def measure(task: str) -> Counter[str]:
    os.environ["OMP_NUM_THREADS"] = "1"
    from tuneproof.planning.planner import expand
    from tuneproof.workers.progress import Progress
    from tuneproof.workers.rollouts import engine
    from tuneproof.workers.runner import run_stage
    from tuneproof.workers.stages import prove
    from tuneproof.workers.training import event_log, policy
    from tuneproof.workers.trl import (
        grpo,  # noqa: F401
        opd,  # noqa: F401
        recorder,
        sft,  # noqa: F401
    )
    from tuneproof.workflow.prepare import Prepared

    seconds: Counter[str] = Counter()

    def timed(function: Callable[..., Any], part: str) -> Callable[..., Any]:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            started = time.perf_counter()
            try:
                return function(*args, **kwargs)
            finally:
                seconds[part] += time.perf_counter() - started  # type: ignore[assignment]

        return wrapper

    parts = [
        ("recording: starting model", event_log.EventLog, ["rewind_to", "probe_start"]),
        ("recording: trained model", event_log.EventLog, ["write_evidence"]),
        ("recording: steps", recorder.EvidenceRecorder, ["record_groups", "record_batch", "on_step_end"]),
        ("first probe", event_log.EventLog, ["probe_start"]),
        ("recording: sampler check", recorder.EvidenceRecorder, ["check_sampler"]),
        # Loading the model and its adapter is the evaluation's work, which the proof shares.
        ("reload probe", engine, ["read_adapter", "take_probe"]),
        ("judging", prove, ["verify_training"]),
    ]
    for part, owner, names in parts:
        for name in names:
            setattr(owner, name, timed(getattr(owner, name), part))
    load, save = engine.load_adapter, policy.save_adapter
    policy.save_adapter = lambda model, to: (timed(save, "saving") if to.name == "adapter" else save)(model, to)
    engine.load_adapter = lambda base, path: (timed(load, "reload probe") if path.name == "start" else load)(base, path)

    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "pipeline.toml")).write_text('container = "none"\n' + PIPELINE.read_text())
        for stage in expand(file, Path(folder, "results")).pending():
            if stage.label.task == task and stage.recipe.kind != "eval":
                timed(run_stage, stage.recipe.kind)(Prepared().fetch_models(stage), Progress(stage, StringIO()))
    return seconds


def main() -> None:
    with ProcessPoolExecutor(2) as pool:
        seconds = sum(pool.map(measure, ["sums", "backwards"]), Counter())
    seconds["recording: trained model"] -= seconds.pop("saving")  # Any training saves its adapter.
    seconds["recording: steps"] -= seconds.pop("first probe")  # `record_batch` calls it, and it is counted above.
    proof = {part: value for part, value in seconds.items() if part not in ("data", "train", "prove")}
    training = seconds["train"] - sum(value for part, value in proof.items() if part.startswith("recording"))
    for part, value in {**proof, "the proof in all": sum(proof.values()), "training": training}.items():
        print(f"{part:<28}{value:7.1f} s {value / training:7.1%}")


if __name__ == "__main__":
    main()

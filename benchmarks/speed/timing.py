"""Prepares a workload's stage, and has the two sides take their steps in turn."""

import json
import os
import signal
import subprocess
import sys
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from workloads import Workload, write_pipeline

from tuneproof.stages.job import Job
from tuneproof.workers.process import IDLE_THREADS, VARIABLES
from tuneproof.workflow.prepare import Prepared
from tuneproof.workflow.rounds import Rounds

FOR_OTHERS = {
    "PYTHONPATH": str(Path(__file__).resolve().parents[2] / "src"),
    "UNSLOTH_DISABLE_STATISTICS": "1",
    "AXOLOTL_DO_NOT_TRACK": "1",
}


class Contender:
    def __init__(self, job: Path, settings: dict[str, Any] | None, python: str = sys.executable) -> None:
        self.settings, self._log = settings, job.with_suffix(".log")
        script = Path(__file__).with_name("peers.py" if "peer" in (settings or {}) else "contender.py")
        with self._log.open("a") as log:
            self._process = subprocess.Popen(
                [python, script, job, json.dumps(settings)],
                env=os.environ | VARIABLES | (FOR_OTHERS if settings else IDLE_THREADS),
                cwd=job.parent,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                start_new_session=True,
            )

    def step(self) -> dict[str, Any]:
        assert self._process.stdout
        print(file=self._process.stdin, flush=True)
        if not (line := self._process.stdout.readline()):
            sys.exit(f"A contender failed:\n{self._log.read_text()[-3000:]}")
        step = json.loads(line)
        print(f"  {self.settings or 'tuneproof'}: {step['seconds']:.2f} s", file=sys.stderr)
        return step

    def close(self) -> None:
        if self._process.returncode is None:
            os.killpg(self._process.pid, signal.SIGKILL)  # axolotl has children.
        self._process.wait()


def timed_job(workload: Workload, arguments: Any, folder: Path) -> Path:
    """Run the stages that the timed one builds on."""
    plan = Rounds(write_pipeline(workload, arguments.data, folder, arguments.model), folder).plan
    wanted = "train" if workload.trains else "eval", "timed" if workload.run else workload.scored
    stages = [Prepared().fetch_models(stage) for stage in plan.pending()]
    earlier = [
        stage
        for stage in stages
        if stage.recipe.kind == "data" or (stage.recipe.kind, stage.label.run) == ("train", "warmup")
    ]
    if earlier:
        Job(stages=earlier).write(folder / "earlier.json")
        subprocess.run([sys.executable, "-m", "tuneproof.workers", folder / "earlier.json"], check=True)
    timed = next(stage for stage in stages if (stage.recipe.kind, stage.label.run) == wanted)
    Job(stages=[timed]).write(folder / "timed.json")
    return folder / "timed.json"


def fastest(stack: ExitStack, job: Path, candidates: list[dict[str, Any]], python: str = sys.executable) -> Contender:
    """Return the contender whose first step took the least time. The others are closed."""
    tried = []
    for settings in candidates:
        contender = stack.enter_context(closing(Contender(job, settings, python)))
        tried.append((contender.step()["seconds"], len(tried), contender))
        for _, _, slower in sorted(tried)[1:]:
            slower.close()
    return min(tried)[2]


def compare(job: Path, candidates: list[dict[str, Any]], arguments: Any) -> tuple[dict[str, Any], list[Any], list[Any]]:
    with ExitStack() as stack:
        peer = {"peer": arguments.peer} if arguments.peer else {}
        if arguments.peer == "axolotl":  # It refuses padding-free batches without flash attention.
            candidates = [settings for settings in candidates if "padding_free" not in settings]
        stock = fastest(stack, job, [settings | peer for settings in candidates], arguments.python)
        ours = stack.enter_context(closing(Contender(job, None)))
        ours.step()
        pairs = [(stock.step(), ours.step()) for _ in range(arguments.steps)]
    return stock.settings or {}, [pair[0] for pair in pairs], [pair[1] for pair in pairs]

"""tuneproof against stock trl: `python benchmarks/speed DATA`, where DATA holds banking77/ and gsm8k/.

Each side is a process of its own, and they take their steps in turn. Stock trl first takes one step with each of its
candidate settings, and the fastest goes on. That step, and tuneproof's first, are warm-ups and are not counted.
In scoring they take a fifth of the items.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import median
from typing import Any

from workloads import MODEL, WORKLOADS, Workload, write_pipeline

from tuneproof.stages.job import Job
from tuneproof.workers.process import IDLE_THREADS, VARIABLES
from tuneproof.workflow.prepare import Prepared
from tuneproof.workflow.rounds import Rounds

HEADINGS = [
    "Work",
    "trl, s",
    "Ours, s",
    "Ratio (range)",
    "Peak GiB: trl, ours",
    "Tokens computed / needed: trl, ours",
    "Share of the product rate: trl, ours",
    "trl's best",
]


class Contender:
    def __init__(self, job: Path, settings: dict[str, Any] | None) -> None:
        self.settings, self._log = settings, job.with_suffix(".log")
        with self._log.open("a") as log:
            self._process = subprocess.Popen(
                [sys.executable, Path(__file__).with_name("contender.py"), job, json.dumps(settings)],
                env=os.environ | VARIABLES | ({} if settings else IDLE_THREADS),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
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
        self._process.kill()
        self._process.wait()


def timed_job(workload: Workload, arguments: Any, folder: Path) -> Path:
    """Run the stages that the timed one builds on."""
    plan = Rounds(write_pipeline(workload, arguments.data, folder, arguments.model), folder).plan
    wanted = "train" if workload.trains else "eval", "timed" if workload.run else "base"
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


def compare(job: Path, candidates: list[dict[str, Any]], steps: int) -> tuple[dict[str, Any], list[Any], list[Any]]:
    with ExitStack() as stack:
        tried = []
        for settings in candidates:
            contender = stack.enter_context(closing(Contender(job, settings)))
            tried.append((contender.step()["seconds"], len(tried), contender))
            for _, _, slower in sorted(tried)[1:]:
                slower.close()
        stock, ours = min(tried)[2], stack.enter_context(closing(Contender(job, None)))
        ours.step()
        pairs = [(stock.step(), ours.step()) for _ in range(steps)]
    return stock.settings or {}, [pair[0] for pair in pairs], [pair[1] for pair in pairs]


def product_rate() -> float:
    """Return the best FLOP/s of a large square product, in the precision that the runs use."""
    import torch

    on_gpu = torch.cuda.is_available()
    size, options = (8192, {"device": "cuda", "dtype": torch.bfloat16}) if on_gpu else (2048, {})
    matrix, times = torch.randn(size, size, **options), []
    ways = [lambda: matrix @ matrix]
    ways += [] if on_gpu else [lambda: torch.ops.mkldnn._linear_pointwise(matrix, matrix, None, "none", [], "")]
    for multiply in ways * 10:
        started = time.perf_counter()
        multiply()[0, 0].item()
        times.append(time.perf_counter() - started)
    return 2 * size**3 / min(times)


def line(title: str, best: dict[str, Any], stock: list[Any], ours: list[Any], rate: float) -> list[str]:
    ratios = [stock_step["seconds"] / our_step["seconds"] for stock_step, our_step in zip(stock, ours, strict=True)]

    def total(steps: list[Any], key: str) -> float:
        return sum(step[key] for step in steps)

    if replies := ours[-1]["replies"]:
        same = sum(reply == other for reply, other in zip(replies, stock[-1]["replies"], strict=True))
        title += f" ({same} replies are the same)"
    return [
        title,
        *(f"{median(step['seconds'] for step in side):.1f}" for side in (stock, ours)),
        f"{median(ratios):.1f} ({min(ratios):.1f} to {max(ratios):.1f})",
        ", ".join(f"{memory / 2**30:.2f}" for memory in (stock[-1]["memory"], ours[-1]["memory"])),
        ", ".join(f"{total(side, 'computed') / total(side, 'needed'):.2f}" for side in (stock, ours)),
        ", ".join(f"{total(side, 'flops') / total(side, 'seconds') / rate:.0%}" for side in (stock, ours)),
        ", ".join(f"{key} {value}" for key, value in best.items()),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--steps", type=int, default=3, help="timed steps of each side")
    parser.add_argument("--model", default=MODEL)
    arguments = parser.parse_args()
    rate, chosen = product_rate(), {}
    print(f"Measured product rate: {rate / 1e9:.0f} GFLOP/s\n\n| {' | '.join(HEADINGS)} |\n{'|---' * len(HEADINGS)}|")
    with tempfile.TemporaryDirectory() as name:
        for key in arguments.only:
            workload = WORKLOADS[key]
            print(workload.title, file=sys.stderr)
            known = chosen.get(workload.like)
            job = timed_job(workload, arguments, Path(name))
            chosen[key], stock, ours = compare(job, [known] if known else workload.settings, arguments.steps)
            print(f"| {' | '.join(line(workload.title, chosen[key], stock, ours, rate))} |", flush=True)


if __name__ == "__main__":
    main()

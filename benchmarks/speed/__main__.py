"""tuneproof against stock trl: `python benchmarks/speed DATA`, where DATA holds banking77/ and gsm8k/.

Each side is a process of its own, and they take their steps in turn. Stock trl first takes one step with each of its
candidate settings, and the fastest goes on. That step, and tuneproof's first, are warm-ups and are not counted.
In scoring they take a fifth of the items.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

from timing import compare, timed_job
from workloads import MODEL, WORKLOADS

FOR_PEERS = ["sft", "grpo-banking", "grpo-gsm8k"]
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

    counted = [side for side in (stock, ours) if total(side, "needed")]  # A peer's tokens are not counted.
    if replies := ours[-1]["replies"]:
        same = sum(reply == other for reply, other in zip(replies, stock[-1]["replies"], strict=True))
        title += f" ({same} replies are the same)"
    return [
        title,
        *(f"{median(step['seconds'] for step in side):.1f}" for side in (stock, ours)),
        f"{median(ratios):.1f} ({min(ratios):.1f} to {max(ratios):.1f})",
        ", ".join(f"{memory / 2**30:.2f}" for memory in (stock[-1]["memory"], ours[-1]["memory"])),
        ", ".join(f"{total(side, 'computed') / total(side, 'needed'):.2f}" for side in counted),
        ", ".join(f"{total(side, 'flops') / total(side, 'seconds') / rate:.0%}" for side in counted),
        ", ".join(f"{key} {value}" for key, value in best.items()),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--steps", type=int, default=3, help="timed steps of each side")
    parser.add_argument("--peer", choices=["unsloth", "axolotl"], help="time this in trl's place")
    parser.add_argument("--python", default=sys.executable, help="the Python of the peer's environment")
    parser.add_argument("--model", default=MODEL)
    arguments = parser.parse_args()
    if arguments.peer and not set(arguments.only) <= set(FOR_PEERS):
        parser.error(f"with --peer, give --only and some of: {' '.join(FOR_PEERS)}")
    headings = [heading.replace("trl", arguments.peer or "trl") for heading in HEADINGS]
    rate, chosen = product_rate(), {}
    print(f"Measured product rate: {rate / 1e9:.0f} GFLOP/s\n\n| {' | '.join(headings)} |\n{'|---' * len(HEADINGS)}|")
    with tempfile.TemporaryDirectory() as name:
        for key in arguments.only:
            workload = WORKLOADS[key]
            print(workload.title, file=sys.stderr)
            known = chosen.get(workload.like)
            job = timed_job(workload, arguments, Path(name))
            chosen[key], stock, ours = compare(job, [known] if known else workload.settings, arguments)
            print(f"| {' | '.join(line(workload.title, chosen[key], stock, ours, rate))} |", flush=True)


if __name__ == "__main__":
    main()

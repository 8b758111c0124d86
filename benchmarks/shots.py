"""Scoring 240 items behind 16 shots: this checkout against another commit, through `tuneproof run`.

    python benchmarks/shots.py a3aa37f DATA

The times are those of the prompt's evaluation, by its receipt, so they include loading the model.
"""

import json
import sys
import tempfile
from pathlib import Path

from startup import CHECKOUT, ROOT, run, unpack

sys.path.append(str(Path(__file__).with_name("speed")))

from workloads import MODEL, WORKLOADS, write_pipeline


def main(commit: str, data: str) -> None:
    seconds = {}
    with tempfile.TemporaryDirectory() as scratch:
        for name, tree in {commit: unpack(commit, Path(scratch, "other")), CHECKOUT: ROOT}.items():
            (folder := Path(scratch, name)).mkdir()
            write_pipeline(WORKLOADS["shots"], Path(data), folder, MODEL)
            run("tuneproof run", tree, folder, cores=1)
            (receipt,) = folder.glob("results/stages/eval-t-timed*/receipt.json")
            seconds[name] = json.loads(receipt.read_text())["cost"]["seconds"]
            print(f"{name}: {seconds[name]:.1f} s on one core")
    print(f"The checkout is {seconds[commit] / seconds[CHECKOUT]:.1f} times as fast.")


if __name__ == "__main__":
    main(*sys.argv[1:])

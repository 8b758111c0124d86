"""Sets a finished race against the best that its methods reach with the same work and no tuning to pay for.

    tuneproof init FOLDER --data train.csv --test test.csv --budget 20m
    tuneproof run FOLDER/pipeline.toml
    python benchmarks/race/by_hand.py results/FOLDER    # it takes about twice the budget

Each trained run gets all the time that the race spent on it for one training, with its usual schedule, at the winner's
rate and at the next higher one. A prompt gets as many of the winner's shots as one test score in its time allows.
The best is picked on the test split, which no one could do, so the comparison favours them.
"""

import argparse
import json
import subprocess
import sys
import tomllib
from pathlib import Path
from typing import Any

import tomli_w

from tuneproof.records.files import read_manifest
from tuneproof.stages.race import Race, Standing
from tuneproof.tuning.rates import neighbours


def trainings(race: Race, standing: Standing, table: dict[str, Any]) -> list[dict[str, Any]]:
    own = [result for result in race.results if result.candidate.run == standing.run]
    # A run that was rejected has no winner, so its first candidate stands in.
    model = next((result for result in own if result.candidate == standing.leader), own[0])
    seconds = standing.spent / max(1, len(standing.seeds)) - standing.test_seconds - model.pace.setup
    steps = round(seconds / model.pace.step)
    usual = {key: value for key, value in table.items() if key != "schedule"} | {"steps": steps}
    chosen = model.candidate.rate or table["learning_rate"]
    return [usual | {"learning_rate": rate} for rate in (chosen, neighbours(chosen)[0])]


def prompts(standing: Standing, table: dict[str, Any]) -> list[dict[str, Any]]:
    shots = int(max(1, table["shots"]) * standing.spent / standing.test_seconds)
    return [table | {"shots": shots}] if shots > table["shots"] else []


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path, help="the race's folder of results")
    parser.add_argument("runs", nargs="*", help="only these runs")
    arguments = parser.parse_args()
    folder = arguments.results
    [race] = [published.race for published in read_manifest(folder).races]
    pipeline = tomllib.loads((folder / "tuned.toml").read_text()) | {"name": f"{folder.name}-by-hand"}
    for standing in (each for each in race.standings if each.run in (arguments.runs or [each.run])):
        table = pipeline["runs"][standing.run]
        tables = prompts(standing, table) if table["method"] == "prompt" else trainings(race, standing, table)
        for number, own in enumerate(tables):
            pipeline["runs"][f"{standing.run} by hand {number}"] = own
    (file := folder / "by-hand.toml").write_text(tomli_w.dumps(pipeline))
    subprocess.run([sys.executable, "-m", "tuneproof", "run", file, "--results", folder.parent], check=False)
    rows = json.loads((folder.parent / pipeline["name"] / "leaderboard.json").read_text())["rows"]
    for row in sorted(rows, key=lambda row: row["run"]):
        table = pipeline["runs"].get(row["run"], {})
        values = {key: table[key] for key in ("learning_rate", "steps", "shots", "shots_by") if key in table}
        print(f"{row['run']:<22}{row['score']:7.1%}  {values}")


if __name__ == "__main__":
    main()

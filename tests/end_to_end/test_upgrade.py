"""What the first release stored opens, verifies, exports and continues with today's code.

The release's own code makes the results, because stage folders hold paths and so cannot be a fixture.
"""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
import safetensors.numpy

from golden.runs import ON_TRL, golden_project
from harness import ROOT, invoke, snapshot, verify

pytestmark = pytest.mark.extended

RELEASE = "3720fec"
FINISHED = ("sft", "grpo", "opd", "dpo", "ipo")
STOPPED = {"steps": 6, "save_every": 2, "start_from": "sft"}
KILL_AT_A_CHECKPOINT = {"on": r"checkpoint-4/trainer_state\.json$", "do": "kill everything"}


def tuneproof(source, project, *arguments, inject=None):
    """Runs a command of the tuneproof in the folder `source`."""
    path = [source, ROOT / "tests" / "inject"] if inject else [source]
    return subprocess.run(
        [sys.executable, "-m", "tuneproof", *map(str, arguments)],
        cwd=project.folder,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, path)), "INJECT": json.dumps(inject)},
        capture_output=True,
        text=True,
        start_new_session=True,
    )


def adapter_folders(project):
    return {run: project.stage("train", run).folder for run in FINISHED}


def assert_exports(project, run, target):
    assert invoke("export", run, target, "--results", project.results).exit_code == 0
    assert (target / "adapter_model.safetensors").exists()


def test_results_of_the_first_release_survive_upgrades(tmp_path):
    """One test tells the whole story, because each part goes on from the results of the one before."""
    (release := tmp_path / "release").mkdir()
    archive = subprocess.check_output(["git", "archive", RELEASE], cwd=ROOT)
    subprocess.run(["tar", "-x"], input=archive, cwd=release, check=True)
    project = golden_project(tmp_path)
    del project.config["tasks"]["game"]
    project.config["runs"] = {name: ON_TRL[name] for name in FINISHED}
    assert (made := tuneproof(release / "src", project, "run", project.file)).returncode == 0, made.stderr
    scores = {
        row["run"]: row["score"] for row in json.loads((project.published / "leaderboard.json").read_text())["rows"]
    }

    # Today's code finds nothing to do, and takes the release's tables, evidence and adapters as they are.
    assert project.todo() == set()
    checked = invoke("leaderboard", "--results", project.results, "--check")
    assert checked.exit_code == 0 and "rebuil" in checked.output
    code, runs = verify(project.results)
    assert (code, {run["run"]: run["verdict"] for run in runs}) == (0, dict.fromkeys(FINISHED, "proved"))
    assert_exports(project, "grpo", tmp_path / "exported")

    project.runs["stopped"] = ON_TRL["grpo"] | STOPPED
    killed = tuneproof(release / "src", project, "run", project.file, inject=KILL_AT_A_CHECKPOINT)
    assert killed.returncode == -signal.SIGKILL
    stopped = project.stage("train", "stopped").folder
    checkpoint = snapshot(stopped)
    assert stopped / "checkpoints" / "checkpoint-2" / "seal.json" in checkpoint
    released = adapter_folders(project)

    # A later version, whose GRPO is other code, keeps that checkpoint but starts again.
    later = tmp_path / "later"
    for name in ("src", "envs", "profiles", "containers"):
        shutil.copytree(ROOT / name, later / name)
    with (later / "src" / "tuneproof" / "workers" / "trl" / "grpo.py").open("a") as source:
        source.write("CHANGED = True\n")
    assert "tuneproof's own version changed" in tuneproof(later / "src", project, "plan", project.file).stdout
    upgraded = tuneproof(later / "src", project, "run", project.file)
    assert upgraded.returncode == 0 and "[train colours/stopped" in upgraded.stderr, upgraded.stderr
    assert "resuming" not in upgraded.stderr and snapshot(stopped) == checkpoint

    # The adapter that this superseded stays usable, and `clean` leaves it alone.
    assert [run["verdict"] for run in verify(released["grpo"])[1]] == ["proved"]
    assert_exports(project, released["grpo"], tmp_path / "superseded")
    assert released["grpo"].name in invoke("clean", "--results", project.results).output

    # Today's GRPO is still the release's, so it resumes, and ends where a run from the start did.
    (from_the_start,) = set(stopped.parent.glob("train-colours-stopped-*")) - {stopped}
    board = project.run()
    assert "resuming after step 2" in project.heard.lines
    weights = [(folder / "adapter" / "adapter_model.safetensors").read_bytes() for folder in (stopped, from_the_start)]
    assert relative_difference(*weights) < 1e-4
    assert scores.items() <= {row.run: row.score for row in board.rows}.items()
    assert verify(project.results)[0] == 0


def relative_difference(*adapters):
    first, second = map(safetensors.numpy.load, adapters)
    return max(abs(first[name] - second[name]).max() / abs(second[name]).max() for name in first)

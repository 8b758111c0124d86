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
from tuneproof.workers.rollouts.engine import close_engine

pytestmark = pytest.mark.extended

RELEASE = "3720fec"
FINISHED = ("sft", "grpo", "opd", "dpo", "ipo")
WEIGHTS = "adapter/adapter_model.safetensors"
STOPPED = {"steps": 6, "save_every": 2, "start_from": "sft"}
KILL_AT_A_CHECKPOINT = {"on": r"checkpoint-4/trainer_state\.json$", "do": "kill everything"}
LIST_INTERFACE = """
import typer
from tuneproof.cli.main import app
from tuneproof.PACKAGE.loading import RUN_TABLES
from tuneproof.PACKAGE.pipeline import Pipeline, Task

for name, command in typer.main.get_command(app).commands.items():
    for flag in ["", *(flag for option in command.params for flag in option.opts if flag.startswith("-"))]:
        print(name, flag)
for name, table in ({"pipeline": Pipeline, "task": Task} | RUN_TABLES).items():
    for key in table.model_fields:
        print(name, key)
"""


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


def training_folders(project, run):
    return set(project.results.glob(f"stages/train-colours-{run}-*"))


def assert_exports(project, run, target):
    assert invoke("export", run, target, "--results", project.results).exit_code == 0
    assert (target / "adapter_model.safetensors").exists()


@pytest.fixture
def release(tmp_path):
    (folder := tmp_path / "release").mkdir()
    archive = subprocess.check_output(["git", "archive", RELEASE], cwd=ROOT)
    subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
    return folder


def interface(source, package):
    """Lists the commands, flags and keys of the tuneproof in `source`, which has its schema in `package`."""
    command = [sys.executable, "-c", LIST_INTERFACE.replace("PACKAGE", package)]
    return set(subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(source)}, text=True).splitlines())


def test_every_command_flag_and_key_of_the_first_release_is_still_there(release):
    released = interface(release / "src", "recipe")
    assert {"export --merge", "task grader", "grpo kl_coef"} <= released
    assert released - interface(ROOT / "src", "config") == set()


def test_results_of_the_first_release_survive_upgrades(tmp_path, release):
    """One test tells the whole story, because each part goes on from the results of the one before."""
    project = golden_project(tmp_path)
    project.config["tasks"] = {"colours": project.task | {"baseline": "chance"}}  # The release has no other keys.
    project.config["runs"] = {name: ON_TRL[name] for name in FINISHED}
    assert (made := tuneproof(release / "src", project, "run", project.file)).returncode == 0, made.stderr
    scores = {
        row["run"]: row["score"] for row in json.loads((project.published / "leaderboard.json").read_text())["rows"]
    }

    # Today's code takes the release's records, evidence and adapters as they are, and with the records rewritten.
    for flags in ([], ["--upgrade"]):
        assert invoke("leaderboard", "--results", project.results, *flags).exit_code == 0
        assert invoke("leaderboard", "--results", project.results, "--check").exit_code == 0
        code, runs = verify(project.results)
        assert (code, {run["run"]: run["verdict"] for run in runs}) == (0, dict.fromkeys(FINISHED, "proved"))
        assert_exports(project, "grpo", tmp_path / f"exported-{len(flags)}")
        shown = invoke("show", "grpo", "--results", project.results, "--json").stdout.splitlines()
        assert shown and all(json.loads(line)["replies"] for line in shown)

    project.runs["stopped"] = ON_TRL["grpo"] | STOPPED
    killed = tuneproof(release / "src", project, "run", project.file, inject=KILL_AT_A_CHECKPOINT)
    assert killed.returncode == -signal.SIGKILL
    (stopped,), (released,) = training_folders(project, "stopped"), training_folders(project, "grpo")
    checkpoint = snapshot(stopped)
    assert stopped / "checkpoints" / "checkpoint-2" / "seal.json" in checkpoint

    # Today's trainers are other code, so they start again, and keep that checkpoint. This model scores as it did.
    assert "tuneproof's own version changed" in invoke("plan", project.file, "--results", project.results).output
    planned = json.loads(invoke("plan", project.file, "--results", project.results, "--json").stdout)["stages"]
    assert [stage for stage in planned if stage["changed"] and not stage["because_of_version"]] == []
    assert {stage["run"] for stage in planned if stage["because_of_version"]} >= {None, "base", *FINISHED}
    board = project.run()
    assert not any("resuming" in line for line in project.heard.lines) and snapshot(stopped) == checkpoint
    assert scores.items() <= {row.run: row.score for row in board.rows}.items()

    # The adapter that this superseded stays usable, and `clean` leaves it alone.
    assert [run["verdict"] for run in verify(released)[1]] == ["proved"]
    assert_exports(project, released, tmp_path / "superseded")
    assert released.name in invoke("clean", "--results", project.results).output

    # The release's checkpoint still opens: put in the new stage's place, it ends where the run from the start did.
    today = project.stage("train", "stopped").folder
    from_the_start = (today / WEIGHTS).read_bytes()
    for stage in (project.stage(kind, "stopped") for kind in ("train", "prove", "eval")):
        shutil.rmtree(stage.folder)
    shutil.copytree(stopped, today)
    close_engine()  # These stages share one process, which still holds the probe of the run that was just removed.
    assert project.codes("stopped") == set() and "resuming after step 2" in project.heard.lines
    assert relative_difference((today / WEIGHTS).read_bytes(), from_the_start) < 1e-4
    assert verify(project.results)[0] == 0


def relative_difference(*adapters):
    first, second = map(safetensors.numpy.load, adapters)
    return max(abs(first[name] - second[name]).max() / abs(second[name]).max() for name in first)

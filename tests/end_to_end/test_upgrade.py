"""What each release stored opens, verifies, exports and continues with today's code.

The release's own code makes the results, because stage folders hold paths and so cannot be a fixture.
"""

import compileall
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
from tuneproof.leaderboard.board import build_leaderboard
from tuneproof.workers.rollouts.engine import close_engine

pytestmark = pytest.mark.extended

RELEASES = {"3720fec": "recipe", "a3aa37f": "config"}
"""By the commit of each release, the package that has its schema."""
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


def assert_imports(project, export, score):
    with (project.folder / "test.csv").open("a") as test:
        test.write(",".join((project.folder / "train.csv").read_text().splitlines()[1].split(",")[:2]))
    project.config["runs"] = {"production": {"method": "import", "adapter": str(export)}}
    row = next(row for row in project.run().rows if row.run == "production")
    assert (row.training_data, row.left_out, row.score) == ("known", 1, score)


def source_of(release, folder):
    archive = subprocess.check_output(["git", "archive", release], cwd=ROOT)
    folder.mkdir()
    subprocess.run(["tar", "-x", "--exclude=results"], input=archive, cwd=folder, check=True)
    compileall.compile_dir(folder / "src", quiet=1)
    return folder / "src"


def interface(source, package):
    """Lists the commands, flags and keys of the tuneproof in `source`, which has its schema in `package`."""
    command = [sys.executable, "-c", LIST_INTERFACE.replace("PACKAGE", package)]
    return set(subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(source)}, text=True).splitlines())


@pytest.mark.parametrize("release", RELEASES)
def test_every_command_flag_and_key_of_a_release_is_still_there(tmp_path, release):
    released = interface(source_of(release, tmp_path / "release"), RELEASES[release])
    assert {"export --merge", "task grader", "grpo kl_coef"} <= released
    assert released - interface(ROOT / "src", "config") == set()


@pytest.mark.parametrize("release", RELEASES)
def test_results_of_a_release_survive_upgrades(tmp_path, workers_here, release):
    """One test tells the whole story, because each part goes on from the results of the one before."""
    project, source = golden_project(tmp_path), source_of(release, tmp_path / "release")
    project.config["tasks"] = {"colours": project.task | {"baseline": "chance"}}  # 3720fec has no other keys.
    project.config["runs"] = {name: ON_TRL[name] for name in FINISHED}
    assert (made := tuneproof(source, project, "run", project.file)).returncode == 0, made.stderr
    scores = {
        row["run"]: row["score"] for row in json.loads((project.published / "leaderboard.json").read_text())["rows"]
    }

    assert tuneproof(source, project, "export", "grpo", tmp_path / "released-export").returncode == 0

    # Today's code takes the release's records, evidence and adapters as they are, and with the records rewritten.
    for flags in ([], ["--upgrade"]):
        assert invoke("leaderboard", "--results", project.results, *flags).exit_code == 0
        assert invoke("leaderboard", "--results", project.results, "--check").exit_code == 0
        code, runs = verify(project.results)
        assert (code, {run["run"]: run["verdict"] for run in runs}) == (0, dict.fromkeys(FINISHED, "proved"))
        for run in FINISHED if not flags else ["grpo"]:
            assert_exports(project, run, tmp_path / f"exported-{run}-{len(flags)}")
        shown = invoke("show", "grpo", "--results", project.results, "--json").stdout.splitlines()
        assert shown and all(json.loads(line)["replies"] for line in shown)

    project.runs["stopped"] = ON_TRL["grpo"] | STOPPED
    killed = tuneproof(source, project, "run", project.file, inject=KILL_AT_A_CHECKPOINT)
    assert killed.returncode == -signal.SIGKILL
    (stopped,), (released,) = training_folders(project, "stopped"), training_folders(project, "grpo")
    checkpoint = snapshot(stopped)
    assert stopped / "checkpoints" / "checkpoint-2" / "seal.json" in checkpoint

    # Today's trainers are other code, so they start again, and keep that checkpoint. This model scores as it did.
    assert "tuneproof's own version changed" in invoke("plan", project.file, "--results", project.results).output
    if release != "3720fec":  # Its recipes have other fields, which `plan` lists as changes.
        planned = json.loads(invoke("plan", project.file, "--results", project.results, "--json").stdout)["stages"]
        changed = [stage for stage in planned if stage["changed"] and stage["kind"] != "data"]
        assert changed and all(stage["because_of_version"] for stage in changed)
    board = project.run()
    assert not any("resuming" in line for line in project.heard.lines) and snapshot(stopped) == checkpoint
    assert scores.items() <= {row.run: row.score for row in board.rows}.items()

    # The adapter that this superseded stays usable, and `clean` leaves it alone.
    assert [run["verdict"] for run in verify(released)[1]] == ["proved"]
    assert_exports(project, released, tmp_path / "superseded")
    assert released.name in invoke("clean", "--results", project.results).output

    # What the release exported is imported, and its data stages tell what it has seen.
    assert_imports(project.copy(tmp_path / "later"), tmp_path / "released-export", scores["grpo"])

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


def test_a_sweep_that_a_release_trained_on_every_seed_opens_and_is_then_tuned_on_its_own(tmp_path, workers_here):
    project, source = golden_project(tmp_path), source_of("a3aa37f", tmp_path / "release")
    project.config |= {"seeds": [0, 1], "tasks": {"colours": project.task}, "runs": {"sft": ON_TRL["sft-swept"]}}
    assert (made := tuneproof(source, project, "run", project.file)).returncode == 0, made.stderr
    released = json.loads((project.published / "leaderboard.json").read_text())
    adapters = training_folders(project, "sft")

    board = build_leaderboard(project.published).board
    assert [candidate.model_dump(mode="json") for candidate in board.sweeps] == released["sweeps"]
    assert [candidate.seeds for candidate in board.sweeps] == [[0, 1]] * 2 and verify(project.results)[0] == 0

    board = project.run()
    assert [candidate.seeds for candidate in board.sweeps] == [[1001]] * 2
    assert {row.run: row.score for row in board.rows} == {row["run"]: row["score"] for row in released["rows"]}
    assert [verify(adapter)[1][0]["verdict"] for adapter in adapters] == ["proved"] * 4


def relative_difference(*adapters):
    first, second = map(safetensors.numpy.load, adapters)
    return max(abs(first[name] - second[name]).max() / abs(second[name]).max() for name in first)

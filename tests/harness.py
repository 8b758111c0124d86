"""Drives tuneproof on a folder: its workers in this process, or its command in another."""

import copy
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import tomli_w
from typer.testing import CliRunner

import tiny
from tuneproof.cli.main import app
from tuneproof.leaderboard.board import build_leaderboard
from tuneproof.leaderboard.render.files import write_tables
from tuneproof.proof.evidence import Evidence, read_steps
from tuneproof.proof.verdict import Verdict
from tuneproof.records.publishing import publish
from tuneproof.records.tuned import write_tuned
from tuneproof.stages.handover import ExportOrder
from tuneproof.stages.job import Job
from tuneproof.workers.runner import run_stage
from tuneproof.workflow.rounds import Rounds

ROOT = Path(__file__).parents[1]
SFT = {"method": "sft", "steps": 8, "learning_rate": 1e-2}
GRPO = {"method": "grpo", "start_from": "sft", "steps": 4, "batch_size": 4, "learning_rate": 3e-3}
OPD = {"method": "opd", "teacher": "sft", "steps": 4, "learning_rate": 1e-2}
NAMESPACES = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
LOOPBACK_ONLY = [*NAMESPACES, "sh", "-c", 'ip link set lo up && "$@"', "sh"]
"""Ray listens on every interface, and asks cloud metadata addresses where it is. All its processes end with this."""
RUNS = {"sft": SFT, "grpo": GRPO, "opd": OPD}


class Heard:
    def __init__(self):
        self.lines = []

    def say(self, text):
        self.lines.append(text)

    def advance(self, unit, done, total, **values):
        self.lines.append(f"{unit} {done}/{total}")


def invoke(*arguments):
    """A command that trains nothing, in this process. An InputError propagates."""
    return CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False)


def verify(*arguments):
    """The exit code, and the report on each run."""
    result = invoke("verify", *arguments, "--json")
    return result.exit_code, json.loads(result.stdout)["runs"]


def codes_of(runs):
    return {reason["code"] for run in runs for reason in run["reasons"]}


def snapshot(folder):
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in folder.rglob("*")}


def flip_a_byte(path):
    data = bytearray(path.read_bytes())
    data[-3] ^= 1
    path.write_bytes(data)


class Project:
    def __init__(self, folder, model):
        folder.mkdir(parents=True)
        tiny.write_task(folder)
        self.folder, self.heard = folder, Heard()
        task = {"train": "train.csv", "test": "test.csv", "max_new_tokens": 3}
        self.config = {
            "model": str(model),
            "device": "cpu",
            "container": "none",
            "tasks": {"colours": task},
            "runs": {},
        }

    runs = property(lambda self: self.config["runs"])
    task = property(lambda self: self.config["tasks"]["colours"])
    results = property(lambda self: self.folder / "results")
    published = property(lambda self: self.results / self.folder.name)

    @property
    def file(self):
        (self.folder / "pipeline.toml").write_text(tomli_w.dumps(self.config))
        return self.folder / "pipeline.toml"

    def copy(self, folder):
        other = copy.deepcopy(self)
        other.folder, other.heard = shutil.copytree(self.folder, folder), Heard()
        return other

    def function(self, body, name="reward", parameters="completion, answer, prompt, row"):
        """Writes a scoring function, and returns how a pipeline file names it."""
        lines = "".join(f"    {line}\n" for line in body.splitlines())
        (self.folder / f"{name}.py").write_text(f"import os, random, time\n\ndef score({parameters}):\n{lines}")
        return f"{name}.py:score"

    def plan(self):
        return Rounds(self.file, self.results).plan

    def todo(self):
        return {f"{stage.recipe.kind} {stage.label.run or stage.label.split}" for stage in self.plan().pending()}

    def stage(self, kind, run, seed=0):
        wanted = (kind, run, None if run == "base" or kind == "data" else seed)
        stages = self.plan().stages()
        return next(s for s in stages if (s.recipe.kind, s.label.run or s.label.split, s.label.seed) == wanted)

    def run(self, kinds=("data", "train", "prove", "eval", "choose", "race", "teach", "gate", "trial"), only=()):
        """Takes the workflow's rounds, and runs each job's stages in this process."""
        rounds = Rounds(self.file, self.results, patterns=only)
        while jobs := rounds.next():
            for stage in [stage for job in jobs for stage in job.stages if stage.recipe.kind in kinds]:
                run_stage(stage, self.heard)
        folder = publish(rounds.plan, rounds.asked)
        write_tuned(rounds.plan, folder)
        write_tables(folder, leaderboard := build_leaderboard(folder))
        return leaderboard.board

    def verdict(self, run, seed=0):
        return Verdict.read(self.stage("prove", run, seed).folder / "verdict.json")

    def codes(self, run):
        """Runs what is left, and gives the reasons for which `run` was rejected. A rejected run has no score."""
        board = self.run()
        codes = {code for rejected in board.rejected if rejected.run == run for code in rejected.codes}
        assert (run in {row.run for row in board.rows}) == (not codes)
        return codes

    def evidence(self, run):
        return Evidence.read(self.stage("train", run).folder / "evidence.json")

    def steps(self, run):
        return read_steps(self.stage("train", run).folder)

    def adapter(self, run):
        from safetensors.numpy import load_file

        return load_file(self.stage("train", run).folder / "adapter" / "adapter_model.safetensors")

    def start(self, *flags, inject=None, prefix=()):
        """Starts `tuneproof run`, in a process group of its own. See inject/sitecustomize.py for `inject`."""
        return subprocess.Popen(
            [*prefix, sys.executable, "-m", "tuneproof", "run", self.file.name, *flags],
            cwd=self.folder,
            env=os.environ | injection(inject),
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )

    def command(self, *flags, **options):
        return finished(self.start(*flags, **options))


def injection(order):
    """The environment variables with which inject/sitecustomize.py carries out an order, if there is one."""
    path = os.pathsep.join(filter(None, [str(ROOT / "tests" / "inject"), os.environ.get("PYTHONPATH")]))
    return {"PYTHONPATH": path, "INJECT": json.dumps(order)} if order else {}


def run_in_a_worker(stages, prefix=LOOPBACK_ONLY, **environment):
    """Runs stages as one job, in a worker that moves to their environment and leases their cards."""
    with tempfile.TemporaryDirectory() as folder:
        Job(stages=stages).write(file := Path(folder, "job.json"))
        command = [*prefix, sys.executable, "-m", "tuneproof.workers", file]
        result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=1800)
    assert result.returncode == 0, result.stderr


def vllm_starts_in(folder):
    """Counts by the logs that workers keep of their stages, and so for all processes."""
    return sum(log.read_text().count("Initializing a V1 LLM engine") for log in folder.rglob("log.txt"))


def run_export_worker(project, run, destination, form):
    """Runs it in this process, and returns its exit code."""
    from tuneproof.workers.commands import export

    ExportOrder().write(order := project.folder / "order.json")
    arguments = [project.stage("train", run).folder, project.config["model"], destination, 3, form, order]
    return export.main(*map(str, arguments))


def snakemake(project, *flags, python=(sys.executable,), **environment):
    command = [*python, "-m", "snakemake", "-s", ROOT / "Snakefile", "--cores", "all", *flags]
    return subprocess.run(
        [*command, "--config", f"pipeline={project.file.name}"],
        cwd=project.folder,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )


def finished(process):
    try:
        output, errors = process.communicate(timeout=1800)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, 9)
        raise
    return subprocess.CompletedProcess(process.args, process.returncode, output, errors)


def status(project):
    """What `tuneproof status` says of each stage, by its kind and its run or split."""
    stages = json.loads(invoke("status", project.file, "--results", project.results, "--json").stdout)["stages"]
    return {f"{stage['kind']} {stage['run'] or stage['split']}": stage for stage in stages}

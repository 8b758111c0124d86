"""`--only`, a target for each method, and what Snakemake shows and keeps."""

import base64
import json
import re
import shutil

import pytest

from harness import GRPO, OPD, RUNS, SFT, invoke, snakemake, snapshot
from tuneproof.errors import InputError
from tuneproof.workflow.selection import select


def asked(project, *patterns, methods=()):
    return {f"{run.label.task}/{run.label.run}" for run in select(project.plan(), patterns, methods).runs}


def rows(project):
    return {row["run"] for row in json.loads((project.published / "leaderboard.json").read_text())["rows"]}


def test_a_run_brings_its_parent_its_teacher_and_the_base_model(project):
    project.task["baseline"] = "majority"
    project.config["tasks"]["more"] = project.task | {"limit": 30, "max_new_tokens": 4}
    project.runs.update(RUNS, cold=GRPO | {"start_from": "base"})
    assert asked(project, "colours/grpo") == {"colours/base", "colours/sft", "colours/grpo"}
    assert asked(project, "m*/opd") == {"more/base", "more/sft", "more/opd"}
    assert asked(project, "*/c???", "more/majority") == {
        *(f"{task}/{run}" for task in ("colours", "more") for run in ("base", "cold")),
        "more/majority",
    }
    assert asked(project, "more/*", methods=["grpo"]) == {"more/base", "more/sft", "more/grpo", "more/cold"}


def test_a_run_does_not_bring_one_that_only_shares_its_parents_gate(project):
    gated = GRPO | {"start_from": "base", "gate": True}
    project.runs.update(a=gated, b=gated | {"learning_rate": 0.5}, child=SFT | {"start_from": "a"})
    assert asked(project, "colours/child") == {"colours/base", "colours/a", "colours/child"}


def test_what_follows_a_sweep_brings_every_stage_of_it(project):
    project.config["tasks"]["colours"]["validation_size"] = 8
    project.runs.update(sft=SFT | {"learning_rate": [1e-2, 1e-3]}, grpo=GRPO, other=SFT | {"steps": 3})
    plan = project.plan()
    expected = {stage.folder for stage in plan.pending() if stage.label.run != "other"}
    assert {stage.folder for stage in select(plan, ["colours/grpo"], []).pending()} == expected


@pytest.mark.parametrize("name", ["a*", "a[b]", "a/b", "a?"])
def test_a_name_with_a_glob_or_a_slash_selects_itself(project, name):
    project.config["tasks"] = {"x/y": project.task}
    project.runs.update({name: SFT, "ab": SFT | {"steps": 3}})
    assert asked(project, f"x/y/{name}") == asked(project, f"*y/{name}") == {"x/y/base", f"x/y/{name}"}


@pytest.mark.extended
def test_what_matches_nothing_is_refused_with_the_names_to_choose_from(project):
    project.runs.update(sft=SFT, opd=OPD)
    with pytest.raises(InputError, match="'sft' matches no TASK/RUN"):
        asked(project, "colours/opd", "sft")
    result = project.command("--only", "colours/gr*")
    message = "error: only: 'colours/gr*' matches no TASK/RUN. Choose from: colours/base, colours/sft, colours/opd.\n"
    assert (result.returncode, result.stderr) == (2, message)
    result = snakemake(project, "sft", "grpo")
    assert result.returncode == 2 and "no run has the method 'grpo'. Choose from: all, opd, sft." in result.stderr
    assert not project.results.exists()


@pytest.mark.extended
def test_a_dry_run_and_the_graph_name_each_job_and_a_target_keeps_the_whole_plans_threads(project, model, tmp_path):
    project.config.update(model=[str(model), str(shutil.copytree(model, tmp_path / "twin"))], seeds=[7])
    (tmp_path / "twin" / "generation_config.json").write_text("{}")
    project.runs.update(
        {
            "é sft": SFT | {"steps": 10**5, "batch_size": 64},
            "grpo": GRPO | {"start_from": "é sft"},
            "other": OPD | {"teacher": "é sft"},
        }
    )
    dry = snakemake(project, "-n", "sft", "--cores", "8", "--set-resources", "train:mem_mb=123")
    assert dry.returncode == 0, dry.stderr
    assert "wildcards: job=twin/colours/é_sft/seed-7/train-" in dry.stdout
    assert set(re.findall(r"job=\w+/colours/(\w+)", dry.stdout)) == {"base", "é_sft"}
    trainings = re.findall(r"^rule train:\n(?:    .*\n)+", dry.stdout, re.MULTILINE)
    assert trainings and all("threads: 2\n" in job and "mem_mb=123" in job for job in trainings)
    graph = snakemake(project, "grpo", "--dag").stdout
    assert re.search(r'"train\\njob: twin/colours/grpo/seed-7/train-[\w+-]+"', graph)
    assert "other" not in graph


@pytest.mark.extended
def test_only_keeps_the_other_runs_and_their_rejections_are_no_failure(trained):
    trained.runs["flat"] = GRPO | {"reward": trained.function("return 1.0"), "steps": 2}
    assert trained.codes("flat")
    trained.runs["later"] = SFT | {"steps": 2}
    result = trained.command("--only", "colours/opd", "--only", "*/sft")
    assert (result.returncode, result.stderr) == (0, "demo: nothing to do.\n")
    assert rows(trained) == {"base", *RUNS} and "Lift over base" in result.stdout
    assert trained.todo() == {"train later", "prove later", "eval later"}
    assert "0 unused stages" in invoke("clean", "--results", trained.results).stdout
    assert trained.command("--config", "only=*/fl?t").returncode == 3


@pytest.mark.extended
def test_targets_end_with_one_leaderboard_and_leave_each_jobs_log(warm):
    warm.runs.update(short=SFT | {"steps": 2}, opd=OPD, cold=GRPO | {"start_from": "base"})
    result = snakemake(warm, "sft", "opd")
    assert result.returncode == 0, result.stderr
    assert rows(warm) == {"base", "sft", "short", "opd"} and result.stdout.count("Lift over base") == 1
    assert warm.todo() == {"train cold", "prove cold", "eval cold"}
    (log,) = (warm.folder / ".snakemake" / "log").glob("*/colours/short/seed-0/train-*.log")
    assert "[train colours/short seed 0] step 2/2" in log.read_text()


@pytest.mark.extended
def test_run_opens_with_what_it_will_do_and_names_the_model_among_several(project, model, tmp_path):
    project.config.update(model=[str(model), str(shutil.copytree(model, tmp_path / "twin"))], runs={"sft": SFT})
    (tmp_path / "twin" / "generation_config.json").write_text("{}")
    result = project.command("--only", "colours/base")
    assert result.returncode == 0, result.stderr
    first, *rest = result.stderr.splitlines()
    logs = re.fullmatch(r"demo: 2 runs in 3 stages to do\. The jobs' logs go to (.*)\.", first)[1]
    assert (project.folder / logs / "prepare.log").exists()
    assert all(line.startswith(("[", "Using a virtual environment")) for line in rest)
    assert {f"[eval colours/base, {name}" for name in ("tiny", "twin")} <= {line.split("]")[0] for line in rest}
    assert "Job stats" in project.command("--only", "colours/base", "--verbose").stderr


@pytest.mark.extended
def test_a_dry_run_for_a_cluster_shows_snakemakes_own_output(project):
    project.config.update(runs=RUNS)
    result = project.command("-n", "--only", "*/grpo", "--executor", "slurm", "--jobs", "4")
    assert result.returncode == 0, result.stderr
    assert result.stderr.startswith("demo: 3 runs in 9 stages to do.")
    assert re.search(r"^train +1$", result.stdout, re.MULTILINE)


@pytest.mark.extended
def test_the_report_holds_the_leaderboard_also_from_records_alone(trained):
    page = (trained.published / "leaderboard.html").read_bytes()
    for path in trained.published.glob("leaderboard.*"):
        path.unlink()
    shutil.rmtree(trained.results / "stages")
    before = snapshot(trained.results)
    result = snakemake(trained, "--report", "report.html")
    assert result.returncode == 0 and "Missing metadata" not in result.stderr, result.stderr
    assert base64.b64encode(page).decode() in (trained.folder / "report.html").read_text()
    assert snapshot(trained.results) == before

    shutil.rmtree(trained.results)
    result = snakemake(trained, "--report", "report.html")
    assert result.returncode == 2 and "there is no leaderboard to report" in result.stderr

"""Which stages share a job, and which jobs each round has. Nothing here starts Snakemake."""

import pytest

from harness import GRPO, OPD, RUNS, SFT
from tuneproof.workers.runner import run_stage
from tuneproof.workflow.rounds import Rounds

LONG = {"steps": 10**5, "batch_size": 64}


def contents(job):
    return f"{job.rule}: " + ", ".join(f"{s.recipe.kind} {s.label.run or s.label.split}" for s in job.stages)


def first_round(project):
    jobs = Rounds(project.file, project.results).next()
    for index, job in enumerate(jobs):  # Each waits for the earlier jobs that hold what it needs, and for no others.
        needed = {folder for stage in job.stages for folder in stage.needs()}
        holders = {other.id for other in jobs if other is not job and needed & {s.folder for s in other.stages}}
        assert set(job.after) == holders <= {other.id for other in jobs[:index]}
    return list(map(contents, jobs))


def whole(run):
    return f"train {run}, prove {run}, eval {run}"


def test_a_training_shares_a_job_with_its_proof_and_its_evaluation(project):
    project.task["baseline"] = "majority"
    project.runs.update(sft=SFT | LONG, grpo=GRPO | LONG)
    assert first_round(project) == [
        "data: data test, data train",
        "evaluate_without_a_card: eval majority",
        "prove_and_evaluate: eval base",
        f"train: {whole('sft')}",
        f"train: {whole('grpo')}",
    ]


def test_short_runs_share_a_job_but_not_with_users_code_whose_time_cannot_be_told(project):
    project.runs.update(RUNS, own=GRPO | {"reward": project.function("return 1")})
    assert first_round(project)[1:] == [
        f"train: eval base, {whole('sft')}, {whole('grpo')}, {whole('opd')}",
        f"train: {whole('own')}",
    ]


def test_many_short_runs_still_go_side_by_side(project):
    project.config.update(seeds=list(range(30)), runs={"sft": SFT})
    trainings = [job.count("train sft") for job in first_round(project)[1:]]
    assert sum(trainings) == 30 and 3 <= len(trainings) <= 5


def test_a_short_run_does_not_join_a_job_that_would_have_to_wait_for_it(project):
    project.runs.update(long=SFT | LONG, short=SFT, child=OPD | {"teacher": "long", "start_from": "short"})
    assert f"train: {whole('child')}" in first_round(project)


def test_on_a_card_only_the_evaluations_of_one_model_share_a_job(project):
    prompts = {f"shots{count}": {"method": "prompt", "shots": count} for count in (1, 2)}
    project.config.update(device="cuda", sampler="transformers", runs={"a": SFT, "b": SFT | {"steps": 2}, **prompts})
    assert first_round(project)[1:] == [
        "prove_and_evaluate: eval base, eval shots1, eval shots2",
        f"train: {whole('a')}",
        f"train: {whole('b')}",
    ]


def test_a_training_in_another_environment_leaves_its_proof_to_another_job(project):
    project.runs["sft"] = SFT | {"backend": "verl"}
    assert first_round(project)[2:] == ["train: train sft", "prove_and_evaluate: prove sft, eval sft"]


def rounds_of(project):
    """Run the pipeline, and return each round's jobs. Every stage that is given to a job must have work to do."""
    rounds, seen = Rounds(project.file, project.results), []
    while jobs := rounds.next():
        for stage in [stage for job in jobs for stage in job.stages]:
            assert stage.state() == "todo"
            run_stage(stage, project.heard)
        seen.append(list(map(contents, jobs)))
    return seen


def test_each_decision_ends_a_round_and_no_loser_becomes_a_job(project):
    project.task["validation_size"] = 12
    project.runs["sft"] = SFT | {"learning_rate": [1e-4, 1e-2]}
    project.runs["more"] = SFT | {"start_from": "sft", "steps": [1, 2]}
    project.runs["grpo"] = GRPO | {"start_from": "more", "gate": True}
    assert [jobs[-2:] for jobs in rounds_of(project)] == [
        [f"train: eval base, {whole('sft')}, {whole('sft')}", "choose: choose sft"],
        [f"train: eval sft, {whole('more')}, {whole('more')}", "choose: choose more"],
        ["prove_and_evaluate: eval more", "gate: gate grpo"],
        [f"train: {whole('grpo')}"],
    ]


@pytest.mark.parametrize("swept", [{}, {"group_size": [4, 8]}], ids=["alone", "in a sweep"])
def test_nothing_that_follows_a_shut_gate_becomes_a_job(project, swept):
    project.task.update(validation_size=12, reward=project.function("return 0"))
    project.runs["grpo"] = GRPO | {"start_from": "base", "gate": True} | swept
    project.runs["child"] = SFT | {"start_from": "grpo"}
    assert rounds_of(project)[1:] == [["choose: choose grpo"]] * bool(swept)
    assert project.todo() == set()


def test_an_edit_of_the_pipeline_between_two_rounds_changes_nothing(project):
    project.task["validation_size"] = 12
    project.runs["sft"] = SFT | {"steps": [1, 2]}
    rounds = Rounds(project.file, project.results)
    for stage in [stage for job in rounds.next() for stage in job.stages]:
        run_stage(stage, project.heard)
    project.file.write_text("half an edit")
    assert list(map(contents, rounds.next())) == ["prove_and_evaluate: eval sft"]

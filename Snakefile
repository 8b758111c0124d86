# snakemake [METHOD ...] --cores all [--config pipeline=FILE results=DIR only=TASK/RUN]
#
# `tuneproof run` starts this file too. Planning groups stages into jobs, and gives each job to one of the rules below.
# A job's output is an empty file in a scratch folder: results are written by workers alone. See docs/architecture.md.
from tuneproof.config.pipeline import RUN_TABLES
from tuneproof.workflow.wiring import launch_for, logged, on_end, on_start, reported_files

launch = launch_for(workflow, config)
LOG = f"{launch.logs}/{{job}}.log"
RUN_WORKER = logged("{params.worker}")


def done(rule):
    return touch(launch.scratch.done_file(f"{rule}/{{job}}"))


def earlier_jobs(wildcards):
    return launch.inputs(wildcards.job)


def worker(wildcards):
    return launch.worker(wildcards.job)


def cores(wildcards):
    return launch.job(wildcards.job).threads


def cards(wildcards):
    return launch.job(wildcards.job).gpus


def memory(wildcards):
    return launch.job(wildcards.job).memory_mb


def minutes(wildcards, attempt):
    return launch.job(wildcards.job).minutes_for(attempt)


# A job that needs the trainers' libraries may have an image.
container: lambda wildcards: launch.image(wildcards.get("job"))


onstart:
    on_start(workflow, launch)


# The leaderboard is written here and not by a rule, because it is also written after a job has failed.
onsuccess:
    on_end(launch, is_whole=True)


onerror:
    on_end(launch, is_whole=False)


# Snakemake evaluates these inputs again after each checkpoint, and the plan has then grown by a round.
rule all:
    default_target: True
    input:
        lambda wildcards: launch.outputs(),
        lambda wildcards: [report(str(file), category="Leaderboard") for file in reported_files(launch)],
    localrule: True


# Fetches models, and makes environments and images. It decides whether `container = "auto"` gets its image.
checkpoint prepare:
    output:
        launch.prepared,
    log:
        launch.logs / "prepare.log",
    localrule: True
    params:
        command=lambda wildcards: launch.preparation(),
    shell:
        logged("{params.command}")


# Freezes the splits. They may come from a hub, which compute nodes need not reach.
rule data:
    input:
        earlier_jobs,
    output:
        done("data"),
    log:
        LOG,
    localrule: True
    params:
        worker=worker,
    shell:
        RUN_WORKER


# Trains, and then proves and evaluates in another process.
rule train:
    input:
        earlier_jobs,
    output:
        done("train"),
    log:
        LOG,
    priority: 1
    threads: cores
    resources:
        gpu=cards,
        mem_mb=memory,
        runtime=minutes,
    params:
        worker=worker,
    shell:
        RUN_WORKER


# Runs a model without training it: a proof, evaluations, a teacher's demonstrations or a judge's trial.
rule prove_and_evaluate:
    input:
        earlier_jobs,
    output:
        done("prove_and_evaluate"),
    log:
        LOG,
    threads: cores
    resources:
        gpu=cards,
        mem_mb=memory,
        runtime=minutes,
    params:
        worker=worker,
    shell:
        RUN_WORKER


# Scores a baseline or a served model.
rule evaluate_without_a_card:
    input:
        earlier_jobs,
    output:
        done("evaluate_without_a_card"),
    log:
        LOG,
    threads: cores
    resources:
        mem_mb=memory,
        runtime=minutes,
    params:
        worker=worker,
    shell:
        RUN_WORKER


# Does the same for a stage that calls a server, if the profile says that the compute nodes reach none.
rule call_from_the_login_node:
    input:
        earlier_jobs,
    output:
        done("call_from_the_login_node"),
    log:
        LOG,
    localrule: True
    params:
        worker=worker,
    shell:
        RUN_WORKER


# Samples a few groups, and decides whether a run is worth training.
checkpoint gate:
    input:
        earlier_jobs,
    output:
        done("gate"),
    log:
        LOG,
    priority: 1
    threads: cores
    resources:
        gpu=cards,
        mem_mb=memory,
        runtime=minutes,
    params:
        worker=worker,
    shell:
        RUN_WORKER


# Decides a sweep, from its candidates' validation scores.
checkpoint choose:
    input:
        earlier_jobs,
    output:
        done("choose"),
    log:
        LOG,
    priority: 2
    localrule: True
    params:
        worker=worker,
    shell:
        RUN_WORKER


# A method's name is a target. The launch then holds only the runs that it asks for.
for method in RUN_TABLES:

    rule:
        name:
            method
        input:
            lambda wildcards: launch.outputs(),
        localrule: True

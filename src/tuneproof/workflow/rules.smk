# The rules behind both `snakemake` in a checkout and `tuneproof run`. The including Snakefile defines `launch`.
import sys

from tuneproof.workflow.launch import threads_per_stage
from tuneproof.workflow.wiring import logged, on_start

CORES = workflow.global_resources["_cores"].value or 1
THREADS = threads_per_stage(launch.plan, CORES)
WORKER = logged("{params.python:q} -P -m tuneproof.workers {input.recipes:q} && touch {output:q}")


# Only jobs that load a model have an image.
container: lambda wildcards: launch.image(wildcards.get("stage"))


# Data may come from a hub, which compute nodes need not reach.
localrules:
    choose,
    data,
    prepare,
    stages,


onstart:
    on_start(workflow, logger, launch)


rule stages:
    input:
        launch.scratch / "prepared",
        [launch.done_file(name) for name in launch.pending],


rule prepare:
    output:
        [launch.recipe_file(name) for name in launch.pending],
        mark=launch.scratch / "prepared",
    log:
        launch.scratch / "prepare.log",
    params:
        python=sys.executable,
        scratch=launch.scratch,
    shell:
        logged("{params.python:q} -P -m tuneproof.workflow.prepare {params.scratch:q} && touch {output.mark:q}")


rule data:
    input:
        unpack(lambda wildcards: launch.job(wildcards.stage)),
    output:
        launch.scratch / "{stage,data-[^/]+}" / "done",
    log:
        launch.scratch / "{stage}" / "data.log",
    priority: 2
    params:
        python=sys.executable,
    shell:
        WORKER


rule train:
    input:
        unpack(lambda wildcards: launch.job(wildcards.stage)),
    output:
        launch.scratch / "{stage,train-[^/]+}" / "done",
    log:
        launch.scratch / "{stage}" / "train.log",
    priority: 1
    threads: lambda wildcards: launch.threads(wildcards.stage, THREADS, CORES)
    resources:
        gpu=lambda wildcards: launch.pending[wildcards.stage].gpus,
    params:
        python=lambda wildcards: launch.python(wildcards.stage),
    shell:
        WORKER


rule choose:
    input:
        unpack(lambda wildcards: launch.job(wildcards.stage)),
    output:
        launch.scratch / "{stage,choose-[^/]+}" / "done",
    log:
        launch.scratch / "{stage}" / "choose.log",
    params:
        python=sys.executable,
    shell:
        WORKER


rule prove_and_evaluate:
    input:
        unpack(lambda wildcards: launch.job(wildcards.stage)),
    output:
        launch.scratch / "{stage,(prove|eval|teach|gate)-[^/]+}" / "done",
    log:
        launch.scratch / "{stage}" / "evaluate.log",
    threads: THREADS
    resources:
        gpu=lambda wildcards: launch.pending[wildcards.stage].gpus,
    params:
        python=lambda wildcards: launch.python(wildcards.stage),
    shell:
        WORKER

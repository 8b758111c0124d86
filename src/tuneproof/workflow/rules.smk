# The rules behind both `snakemake` in a checkout and `tuneproof run`. The including Snakefile defines `launch`.
import logging
import sys

from tuneproof.workflow.launch import SCRATCH_VARIABLE, is_about_a_failed_command, threads_per_stage

THREADS = threads_per_stage(launch.plan, workflow.cores or 1)
WORKER = "{params.python:q} -P -m tuneproof.workers {input.recipes:q} && touch {output:q}"


localrules:
    choose,
    prepare,
    stages,


onstart:
    launch.save()
    # From here on the workers say what is happening. Dry runs, and runs with --verbose or -p, keep Snakemake's account.
    if not (workflow.output_settings.verbose or workflow.output_settings.printshellcmds):
        logger.setLevel(logging.WARNING)
        # A worker that fails has said why in one line, which a dump of its shell command would bury.
        logger.addFilter(lambda record: not is_about_a_failed_command(record))


onerror:
    # `rule all` reports, but after a failed job it never runs. `tuneproof run` reports by itself.
    if launch.scratch.exists() and SCRATCH_VARIABLE not in os.environ:
        from tuneproof.workflow.finish import finish

        finish(launch.scratch, is_whole=False)


rule stages:
    input:
        launch.scratch / "prepared",
        [launch.done_file(name) for name in launch.pending],


rule prepare:
    output:
        launch.scratch / "prepared",
        [launch.recipe_file(name) for name in launch.pending],
    params:
        python=sys.executable,
        scratch=launch.scratch,
    shell:
        "{params.python:q} -P -m tuneproof.workflow.prepare {params.scratch:q} && touch {output[0]:q}"


rule data:
    input:
        unpack(lambda wildcards: launch.job(wildcards.stage)),
    output:
        launch.scratch / "{stage,data-[^/]+}" / "done",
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
    priority: 1
    threads: lambda wildcards: launch.threads(wildcards.stage, THREADS, workflow.cores or 1)
    params:
        python=sys.executable,
    shell:
        WORKER


rule choose:
    input:
        unpack(lambda wildcards: launch.job(wildcards.stage)),
    output:
        launch.scratch / "{stage,choose-[^/]+}" / "done",
    params:
        python=sys.executable,
    shell:
        WORKER


rule prove_and_evaluate:
    input:
        unpack(lambda wildcards: launch.job(wildcards.stage)),
    output:
        launch.scratch / "{stage,(prove|eval)-[^/]+}" / "done",
    threads: THREADS
    params:
        python=sys.executable,
    shell:
        WORKER

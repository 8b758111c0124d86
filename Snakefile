# snakemake [METHOD ...] --cores all [--config pipeline=FILE results=DIR only=TASK/RUN]
import sys

from tuneproof.methods.registry import METHODS
from tuneproof.shipped import PACKAGE
from tuneproof.workflow.wiring import launch_for, logged, on_error

launch = launch_for(workflow, config)


include: PACKAGE / "workflow" / "rules.smk"


onerror:
    on_error(launch)


rule all:
    default_target: True
    input:
        rules.stages.input,
    log:
        launch.logs / "finish.log",
    localrule: True
    params:
        python=sys.executable,
        scratch=launch.scratch,
    shell:
        logged("{params.python:q} -P -m tuneproof.workflow.finish {params.scratch:q}")


# A method's target ends as `all` does, with the leaderboard. The launch holds only the runs that the targets ask for.
for method in METHODS:

    rule:
        name:
            method
        input:
            rules.all.log,
        localrule: True

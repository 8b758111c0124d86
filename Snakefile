# snakemake --cores all [--config pipeline=FILE results=DIR]
import sys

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
        ".snakemake/log/finish.log",
    localrule: True
    params:
        python=sys.executable,
        scratch=launch.scratch,
    shell:
        logged("{params.python:q} -P -m tuneproof.workflow.finish {params.scratch:q}")

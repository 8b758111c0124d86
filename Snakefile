# snakemake --cores all [--config pipeline=FILE results=DIR]
import sys

from tuneproof.shipped import PACKAGE
from tuneproof.workflow.launch import Launch

launch = Launch.from_config(config)


include: PACKAGE / "workflow" / "rules.smk"


rule all:
    default_target: True
    input:
        rules.stages.input,
    localrule: True
    params:
        python=sys.executable,
        scratch=launch.scratch,
    shell:
        "{params.python:q} -P -m tuneproof.workflow.finish {params.scratch:q}"

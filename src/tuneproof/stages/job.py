"""A job is the stages that Snakemake starts together. planning/jobs.py fixes it, and a worker reads it from a file."""

from typing import Literal

from pydantic import Field

from tuneproof.stages.stage import AnyStage
from tuneproof.storage import Frozen

Rule = Literal["data", "train", "prove_and_evaluate", "evaluate_without_a_card", "gate", "choose"]
"""The Snakefile's rules that start a worker."""


class Job(Frozen):
    """Its stages share an environment, an image and a number of cards, and are in an order in which they can run."""

    stages: list[AnyStage]
    name: str = ""
    """What `-n` and `--dag` show, and the path of its log: "sums/sft/seed-0/train-sums-sft-s0-0123456789abcdef"."""
    rule: Rule = "prove_and_evaluate"
    after: list[str] = Field(default_factory=list)
    """The ids of the jobs that it waits for."""
    threads: int = 1

    @property
    def id(self) -> str:
        return f"{self.rule}/{self.name}"

    @property
    def gpus(self) -> int:
        return self.stages[0].gpus

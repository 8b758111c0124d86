"""A job is the stages that Snakemake starts together. planning/jobs.py fixes it, and a worker reads it from a file."""

from typing import Literal

from pydantic import Field

from tuneproof.stages.stage import AnyStage
from tuneproof.storage import Frozen

Rule = Literal[
    "data", "train", "prove_and_evaluate", "evaluate_without_a_card", "call_from_the_login_node", "gate", "choose"
]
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
    memory_mb: int = 0
    minutes: int = 0
    """What its first attempt asks a cluster for."""
    most_minutes: int = 0

    @property
    def id(self) -> str:
        return f"{self.rule}/{self.name}"

    @property
    def gpus(self) -> int:
        return self.stages[0].gpus

    def minutes_for(self, attempt: int) -> int:
        """A job that ran out of time resumes in its next attempt, which gets twice as long."""
        return min(self.minutes * 2 ** (attempt - 1), self.most_minutes)

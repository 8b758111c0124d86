"""Says what a run leaves for a race to tune, for the checks of a pipeline file and for planning."""

from tuneproof.config.competitors import PromptRun
from tuneproof.config.pipeline import AnyRun
from tuneproof.methods.spec import Run


def tunes_rate(run: AnyRun) -> bool:
    return isinstance(run, Run) and "learning_rate" not in run.model_fields_set


def tunes_steps(run: AnyRun) -> bool:
    return isinstance(run, Run) and run.model_fields_set.isdisjoint({"steps", "epochs"})


def tunes_shots(run: AnyRun) -> bool:
    return isinstance(run, PromptRun) and "shots" not in run.model_fields_set

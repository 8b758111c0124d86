"""Groups the stages that are due into jobs, for workflow/rounds.py. The grouping is the same on every executor.

A job pays for a start-up: seconds of imports, a minute for vLLM, and on a cluster a wait in the queue. So:

1. All data is frozen in one job.
2. A training is followed in its job by its proof and its evaluations, if they need the same image and cards.
3. Short work is added to a job that has made the same start-up, if that makes neither wait for anything further.
   To share vLLM, the trainings come first, and one process then proves and evaluates all.
4. A decision is a job of its own, because it is a checkpoint.
"""

import math
import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from tuneproof.config.site import Site
from tuneproof.errors import InputError
from tuneproof.planning import requests
from tuneproof.planning.estimates import START_SECONDS, Estimator
from tuneproof.planning.plan import Plan
from tuneproof.runtime.backends import BACKENDS
from tuneproof.runtime.devices import gpu_ids
from tuneproof.runtime.libraries import can_share_imports, unused_libraries
from tuneproof.stages.job import Job, Rule
from tuneproof.stages.stage import (
    AnyStage,
    DataStage,
    DecisionStage,
    EvalStage,
    GateStage,
    ProveStage,
    ScoringStage,
    TeachStage,
    TrainStage,
)

MOST_SECONDS = {"transformers": 30, "vllm": 180}
"""Short work is added to a job up to this estimate, which is three start-ups of that sampler."""
MAX_SIDE_BY_SIDE = 4
THREADS_WITHOUT_A_MODEL = 2
MAX_NAME_BYTES = 32
"""Slurm's executor makes a job's whole name into that of one folder, which must fit in 255 bytes."""


@dataclass(eq=False)
class _Draft:
    """A job that may still get further stages."""

    stages: list[AnyStage]
    after: set["_Draft"]
    seconds: float
    """The estimate of its work, without start-up. Infinite if it cannot be told, or if the job must stay as it is."""


class JobMaker:
    """It remembers the jobs of earlier rounds, so that later ones can wait for them."""

    def __init__(self, estimator: Estimator, site: Site, usual_threads: int, cores: int) -> None:
        self._estimator, self._site, self._usual_threads, self._cores = estimator, site, usual_threads, cores
        self._draft_of: dict[Path, _Draft] = {}

    def new_jobs(self, plan: Plan) -> list[Job]:
        """Return jobs for the stages that are due, but for those that an earlier round has given to one."""
        due = {stage.folder: stage for stage in plan.due()}
        drafts: list[_Draft] = []
        take_turns = bool(plan.budget) and not any(stage.gpus for stage in due.values())
        for stages in _inseparable([stage for folder, stage in due.items() if folder not in self._draft_of]):
            needed = {folder for stage in stages for folder in stage.needs()} & due.keys()
            after = {self._draft_of[folder] for folder in needed - {stage.folder for stage in stages}}
            draft = _Draft(stages, after, sum(map(self._work_seconds, stages)))
            if host := next((other for other in drafts if _has_room(other, draft, take_turns)), None):
                host.stages += stages
                if _share_vllm(host.stages):
                    host.stages.sort(key=lambda stage: not isinstance(stage, TrainStage))
                host.seconds += draft.seconds
            else:
                drafts.append(draft)
            self._draft_of |= {stage.folder: host or draft for stage in stages}
        return [self._job(draft, plan) for draft in drafts]

    def _work_seconds(self, stage: AnyStage) -> float:
        if isinstance(stage, ProveStage):
            return 1
        if not isinstance(stage, TrainStage | EvalStage | TeachStage) or requests.depends_on_others(stage):
            return float("inf")
        estimate = self._estimator.estimate(stage)
        return max(1, estimate.seconds - START_SECONDS) if estimate and estimate.seconds else float("inf")

    def _job(self, draft: _Draft, plan: Plan) -> Job:
        return Job(
            stages=[stage.replace(shown_model=plan.shown_model(stage)) for stage in draft.stages],
            name=_name(draft.stages, plan),
            rule=_rule(draft.stages, self._site),
            after=sorted(f"{_rule(other.stages, self._site)}/{_name(other.stages, plan)}" for other in draft.after),
            threads=max(map(self._threads, draft.stages)),
            memory_mb=max(requests.memory_mb(stage, self._estimator) for stage in draft.stages),
            minutes=requests.minutes(draft.stages, self._estimator),
            most_minutes=round(60 * self._site.max_hours),
        )

    def _threads(self, stage: AnyStage) -> int:
        """A training gets a share for each GPU. On a CPU, a backend on Ray takes the whole machine."""
        if self._site.is_cluster:
            ranks = stage.recipe.layout.ranks if isinstance(stage, TrainStage) and not stage.ray_address else 1
            threads = self._site.threads
            return threads * (stage.gpus or ranks) if stage.loads_a_model else min(threads, THREADS_WITHOUT_A_MODEL)
        if isinstance(stage, TrainStage) and stage.recipe.runtime.gpus:
            return self._usual_threads * stage.recipe.runtime.gpus
        is_on_ray = isinstance(stage, TrainStage) and BACKENDS[stage.recipe.backend].runs_on_ray
        return self._cores if is_on_ray else self._usual_threads


def _inseparable(stages: list[AnyStage]) -> Iterable[list[AnyStage]]:
    """Return the stages in the groups of rules 1 and 2, and every other stage alone."""
    data: list[AnyStage] = [stage for stage in stages if isinstance(stage, DataStage)]
    groups, group_of = [data] if data else [], dict[Path | None, list[AnyStage]]()
    for stage in stages:
        if isinstance(stage, DataStage):
            continue
        group = group_of.get(_follows(stage))
        if not group or _place(group[0]) != _place(stage):
            groups.append(group := [])
        group.append(stage)
        group_of[stage.folder] = group
    return groups


def _follows(stage: AnyStage) -> Path | None:
    """Return the training of a proof, or the proof of an evaluation."""
    if isinstance(stage, ProveStage):
        return stage.inputs["subject"]
    return dict(stage.when.proofs)[stage.inputs["subject"]] if _scores_a_training(stage) else None


def _scores_a_training(stage: AnyStage) -> bool:
    return isinstance(stage, EvalStage) and "subject" in stage.inputs


def _place(stage: AnyStage) -> tuple[object, ...]:
    return stage.image, stage.venv, stage.gpus


def _has_room(host: _Draft, guest: _Draft, take_turns: bool) -> bool:
    """Return whether rule 3 lets the guest's stages be added to the host. If jobs take turns anyway, any are short."""
    runtime, seconds = guest.stages[-1].runtime, host.seconds + guest.seconds
    if not runtime or seconds == math.inf or (seconds > MOST_SECONDS[runtime.sampler] and not take_turns):
        return False
    is_ready_in_time = guest.after == host.after or (host in guest.after and guest.after <= {host, *host.after})
    return is_ready_in_time and _share_a_start_up([*host.stages, *guest.stages])


def _share_a_start_up(stages: list[AnyStage]) -> bool:
    """Trainings can share only the imports. Proofs and evaluations of one model run in one process."""
    if len(set(map(_place, stages))) > 1:
        return False
    if any(isinstance(stage, TrainStage) for stage in stages):
        return all(map(can_share_imports, stages)) or _share_vllm(stages)
    return _share_a_model(stages)


def _share_a_model(stages: Sequence[AnyStage]) -> bool:
    first = stages[0].recipe.models, unused_libraries(stages[0])
    return all((stage.recipe.models, unused_libraries(stage)) == first for stage in stages)


def _share_vllm(stages: list[AnyStage]) -> bool:
    """Return whether the trainings can all go first, and one vLLM then serves the other stages."""
    others = [stage for stage in stages if not isinstance(stage, TrainStage)]
    if not (others and all(stage.runtime and stage.runtime.sampler == "vllm" for stage in others)):
        return False
    needed = {folder for stage in stages if isinstance(stage, TrainStage) for folder in stage.needs()}
    return _share_a_model(others) and needed.isdisjoint(stage.folder for stage in others)


def _rule(stages: list[AnyStage], site: Site) -> Rule:
    match stages[0]:
        case DataStage():
            return "data"
        case DecisionStage():
            return "choose"
        case GateStage():
            return "gate"
    if any(isinstance(stage, TrainStage) for stage in stages):
        return "train"
    if stages[0].loads_a_model or stages[0].gpus:
        return "prove_and_evaluate"
    return "call_from_the_login_node" if _is_cut_off(stages[0], site) else "evaluate_without_a_card"


def _is_cut_off(stage: AnyStage, site: Site) -> bool:
    return (
        site.is_cluster and not site.nodes_reach_servers and isinstance(stage, ScoringStage) and bool(stage.servers())
    )


def require_servers_in_reach(plan: Plan, site: Site) -> None:
    """Refuse a stage that needs both a compute node and a server that those cannot reach."""
    for stage in plan.pending():
        if _is_cut_off(stage, site) and stage.loads_a_model:
            raise InputError(
                f"{plan.title(stage)}: it loads a model and calls a server, but the profile says that compute nodes "
                "reach none. Name a judge, teacher or target that runs on the node, or give the nodes a proxy and "
                "remove `nodes_reach_servers`."
            )


def _name(stages: list[AnyStage], plan: Plan) -> str:
    """Name the job after its first training, or else its first stage. "+2" says that it serves two further runs."""
    first = next((stage for stage in stages if isinstance(stage, TrainStage)), stages[0])
    if isinstance(first, DataStage):
        return "data"
    label, model = first.label, plan.shown_model(first)
    words = [*([model] if model else []), label.task, label.run, f"seed-{'none' if label.seed is None else label.seed}"]
    further = len({stage.label.replace(split=None) for stage in stages}) - 1
    return "/".join([*map(_safe_word, words), first.folder.name + (f"+{further}" if further else "")])


def _safe_word(name: str | None) -> str:
    """Return a name without what a path, a shell or a cluster's command line would trip over."""
    encoding = sys.getfilesystemencoding()
    word = re.sub(r"[^\w.-]+", "_", name or "none")
    return word.encode(encoding, "ignore")[:MAX_NAME_BYTES].decode(encoding, "ignore").strip(".") or "_"


def threads_per_stage(plan: Plan, cores: int) -> int:
    """Share the cores among the runs that can go side by side; with GPUs, that is one on each.

    It looks at the whole plan, not at what is left or was asked for, so a resumed run gets the threads, and thus the
    rounding, that it had before.
    """
    trainings = [run.train for run in plan.runs if run.train]
    if any(isinstance(stage, EvalStage) and stage.recipe.runtime.gpus for stage in plan.stages()):
        return max(1, cores // max(1, len(gpu_ids())))
    if not trainings or plan.budget:  # A budget is of the whole CPU, so its stages take turns.
        return cores
    leaves = {stage.folder for stage in trainings} - {folder for stage in trainings for folder in stage.needs()}
    fewest = cores // (MAX_SIDE_BY_SIDE + 1) + 1
    return max(cores // min(len(leaves), cores, MAX_SIDE_BY_SIDE), fewest)

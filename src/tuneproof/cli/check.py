"""`tuneproof check`: tests each task of a pipeline without training. Its data is frozen into a temporary folder."""

import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from tuneproof.config.loading import load_pipeline, pipeline_file
from tuneproof.config.pipeline import Pipeline
from tuneproof.data.example import read_examples
from tuneproof.errors import Exit, InputError, suggest
from tuneproof.methods.grpo import GrpoRun
from tuneproof.planning.expansion import expand_loaded
from tuneproof.planning.grader_checks import Rehearsal, mean, rehearse
from tuneproof.planning.model_checks import check_models
from tuneproof.planning.plan import Plan
from tuneproof.planning.preflight import preflight
from tuneproof.planning.survey import Surveys
from tuneproof.runtime.locks import is_ready, run_worker
from tuneproof.runtime.models import fetch
from tuneproof.runtime.software import trainers_are_installed
from tuneproof.stages.job import Stage
from tuneproof.stages.receipts import read_receipt
from tuneproof.stages.recipes import EvalRecipe, TrainRecipe
from tuneproof.stages.store import Store
from tuneproof.streams import harmless
from tuneproof.tasks.scoring import open_scorer
from tuneproof.tasks.user.environment import open_environment

GRADER = "the grader"
DEFAULT_RUN = "GRPO with its defaults"


def check_tasks(file: Path, results: Path, task: str | None, rows: int | None, sample: int) -> int:
    pipeline, variants = load_pipeline(file := pipeline_file(file))
    if task is not None and task not in pipeline.tasks:
        raise InputError(f"--task: {file} has no task {task!r}. {suggest(task, pipeline.tasks)}")
    if sample and not trainers_are_installed():
        raise InputError("--sample loads the model. Run `make setup`, or install tuneproof with its `trl` extra.")
    pipeline = _with_grpo_everywhere(pipeline) if sample else pipeline
    variants = {name: variants.get(name, {None: run}) for name, run in pipeline.runs.items()}
    faults = []
    with tempfile.TemporaryDirectory(prefix="tuneproof-") as name:
        plan = expand_loaded(file, pipeline, variants, scratch := Path(name))
        preflight(plan, surveys := Surveys(plan))
        for own in [task] if task else pipeline.tasks:
            stages = [stage for stage in plan.stages() if stage.label.task == own]
            data = [stage for stage in stages if stage.recipe.kind == "data"]
            print(harmless(f"{own}: " + ", ".join(f"{surveys[one.folder].size} {one.label.split}" for one in data)))
            if code := _work("tuneproof.workers", data, scratch):
                return code
            evaluations = [
                stage
                for stage in stages
                if isinstance(stage.recipe, EvalRecipe) and not stage.is_a_teachers and not stage.recipe.train
            ]
            trainings = _trainings(plan, own, Store(results.resolve()))
            for stage in data if not pipeline.tasks[own].under_test else ():  # Only a target can pass a probe.
                faults += _rehearse(evaluations[0], trainings, stage, surveys[stage.folder].source, rows)
            if not (sample or trainers_are_installed() or is_ready("trl")):
                print("  No example is rendered, because transformers is not installed here. --sample installs it.")
            elif code := _show(evaluations, trainings, data[-1], sample, scratch):
                return code
    for fault in faults:
        print(f"error: {harmless(fault)}", file=sys.stderr)
    return Exit.BAD_INPUT if faults else Exit.FINE


def _with_grpo_everywhere(pipeline: Pipeline) -> Pipeline:
    covered = {task for name, run in pipeline.runs.items() if run.method == "grpo" for task in pipeline.tasks_of(name)}
    if not (others := [task for task in pipeline.tasks if task not in covered]):
        return pipeline
    return pipeline.model_copy(update={"runs": pipeline.runs | {DEFAULT_RUN: GrpoRun(tasks=others)}})


def _trainings(plan: Plan, task: str, store: Store) -> list[Stage]:
    """One for each model and run. Its parent is the one in the real results, if that has been trained."""
    found: dict[tuple[Any, Any], Stage] = {}
    for target in plan.runs:
        if target.train and isinstance(recipe := target.train.recipe, TrainRecipe) and target.label.task == task:
            parent = store.find(recipe.parent)
            inputs = {"data": target.train.inputs["data"]} | (
                {"parent": parent} if parent and read_receipt(parent) else {}
            )
            if target.role != "control":
                found.setdefault(
                    (target.label.model, target.label.run), target.train.model_copy(update={"inputs": inputs})
                )
    return list(found.values())


def _rehearse(evaluation: Any, trainings: list[Any], data: Stage, source: str, rows: int | None) -> list[str]:
    """Prints how the split's golds and an empty answer score, and returns what is wrong with that."""
    named = {GRADER: evaluation.locate(evaluation.recipe.grader)}
    for stage in trainings if data.label.split == "train" else ():
        parts = {f"the reward {name}": stage.locate(part.scorer) for name, part in stage.recipe.components.items()}
        named |= {name: code for name, code in parts.items() if code not in named.values()}
    examples = read_examples(data.folder)
    with ExitStack() as stack:
        world = stack.enter_context(open_environment(evaluation.environment_code(), evaluation.time_limit))
        scorers = {name: stack.enter_context(open_scorer(code, evaluation.time_limit)) for name, code in named.items()}
        found = list(rehearse(examples[:rows] if rows else examples, world, scorers))
    # Where the answer is a pattern, it is no reply.
    golds = [
        one
        for one in found
        if one.example.target and (named[GRADER] != "regex" or one.example.target != one.example.answer)
    ]
    failing = [one for one in golds if one.gold[GRADER] != 1]
    passing = [one for one in found if (one.empty[GRADER] or 0) >= (one.gold[GRADER] or 1)]
    print(
        f"  {data.label.split}: {len(golds) - len(failing)} of {len(golds)} golds pass; "
        f"an empty answer fails on {len(found) - len(passing)} of {len(found)}"
    )
    for name in list(named)[1:]:
        gold, empty = mean([one.gold[name] for one in golds]), mean([one.empty[name] for one in found])
        print(harmless(f"    {name} gives a gold {gold:.3g} and an empty answer {empty:.3g}, on average"))
    if odd := [one for one in found if one.surprise is not None]:
        where = f"first at {odd[0].example.place}: {odd[0].surprise!r:.200}"
        print(f"    in {len(odd)} demonstrations a tool really answers otherwise, {where}")
    remedy = "Correct the gold or the grader, or give the form that it wants as `target`."
    return _fault(source, failing, "its gold does not pass the grader", remedy) + _fault(
        source, passing, "an empty answer passes the grader", "Make the grader reject one."
    )


def _fault(source: str, found: list[Rehearsal], what: str, remedy: str) -> list[str]:
    others = f", as on {len(found) - 1} more rows" if found[1:] else ""
    return [f"{source}, {one.example.place}: {what}{others}. {remedy}" for one in found[:1]]


def _show(evaluations: list[Stage], trainings: list[Any], data: Stage, sample: int, scratch: Path) -> int:
    sampled = [stage for stage in trainings if sample and stage.recipe.settings.method == "grpo"]
    shown = [stage.model_copy(update={"inputs": {"data": data.folder}}) for stage in evaluations]
    stages = []
    for stage in [*shown, *sampled]:
        fetched = {
            role: fetch(model, bool(sample) and weights) for role, (model, weights) in stage.hub_models().items()
        }
        files = stage.files | fetched
        check_models(stage := stage.model_copy(update={"files": files}))
        stages.append(stage)
    all_turns = any(getattr(stage.recipe.settings, "all_turns", False) for stage in trainings)
    return _work("tuneproof.workers.commands.check", stages, scratch, str(sample), "all" if all_turns else "last")


def _work(module: str, stages: list[Stage], scratch: Path, *arguments: str) -> int:
    files = [scratch / f"{number}.json" for number in range(len(stages))]
    for stage, file in zip(stages, files, strict=True):
        stage.write(file)
    sys.stdout.flush()
    # A data stage is planned for the packages beside tuneproof, and so must run there.
    code = run_worker(module, *arguments, *files, needs_trainers=stages[0].recipe.kind != "data")
    return code if code in (Exit.FINE, Exit.BAD_INPUT) else Exit.CRASH

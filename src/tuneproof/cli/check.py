"""`tuneproof check`: tests each task of a pipeline without training. Its data is frozen into a temporary folder."""

import sys
import tempfile
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from textwrap import indent

from tuneproof.config.loading import load_pipeline, pipeline_file
from tuneproof.config.pipeline import BASE, Pipeline
from tuneproof.data.example import read_examples
from tuneproof.data.shapes.description import describe
from tuneproof.data.survey import Survey
from tuneproof.errors import Exit, InputError, suggest
from tuneproof.methods.grpo import Grpo, GrpoRun
from tuneproof.planning.checks.graders import Rehearsal, mean, rehearse
from tuneproof.planning.checks.models import check_models
from tuneproof.planning.checks.preflight import preflight
from tuneproof.planning.plan import Plan
from tuneproof.planning.planner import Planner
from tuneproof.planning.survey import Surveys
from tuneproof.runtime.locks import for_trainers, is_ready, run_worker
from tuneproof.runtime.models import fetch
from tuneproof.stages.freezing import SplitSource
from tuneproof.stages.job import Job
from tuneproof.stages.receipts import read_receipt
from tuneproof.stages.stage import AnyStage, DataStage, EvalStage, ScoringStage, Stage, TrainStage, TrialStage
from tuneproof.stages.store import Store
from tuneproof.streams import harmless
from tuneproof.tasks.graders.built_in import ENVIRONMENT, LIKELIHOOD
from tuneproof.tasks.judge import JUDGE
from tuneproof.tasks.prompt_recipe import PromptRecipe
from tuneproof.tasks.prompting import Prompter
from tuneproof.tasks.scoring import open_scorer
from tuneproof.tasks.user.environment import open_environment

GRADER = "the grader"
DEFAULT_RUN = "GRPO with its defaults"
INSTALL = "Run `make setup`, or install tuneproof with its `trl` extra."


def check_tasks(file: Path, results: Path, only_task: str | None, rows: int | None, sample: int) -> int:
    """Print what is found and return the exit code. `sample` counts the groups to sample for each GRPO run."""
    pipeline, variants = load_pipeline(file := pipeline_file(file))
    if only_task is not None and only_task not in pipeline.tasks:
        raise InputError(f"--task: {file} has no task {only_task!r}. {suggest(only_task, pipeline.tasks)}")
    lock = for_trainers()  # It is None if the trainers are installed beside tuneproof.
    if sample and lock:
        raise InputError(f"--sample loads the model. {INSTALL}")
    pipeline = pipeline.replace(budget=None)  # Each run is looked at once, with the defaults for what a race tunes.
    pipeline = _with_grpo_everywhere(pipeline) if sample else pipeline
    variants = {name: variants.get(name, {None: run}) for name, run in pipeline.runs.items()}
    faults = []
    with tempfile.TemporaryDirectory(prefix="tuneproof-") as name:
        plan = Planner(file, pipeline, variants, scratch := Path(name)).plan()
        preflight(plan, surveys := Surveys(plan.data))
        for task in [only_task] if only_task else pipeline.tasks:
            stages = [stage for stage in plan.stages() if stage.label.task == task]
            splits = [stage for stage in stages if isinstance(stage, DataStage)]
            splits.sort(key=lambda split: split.label.split != "test")
            sizes = [
                f"{surveys[split.folder].size} {split.label.split}"
                + (f" for {split.label.run}" if split.label.run else "")
                + _repeats(surveys[split.folder])
                for split in splits
            ]
            print(harmless(f"{task}: {', '.join(sizes)}"))
            if not pipeline.tasks[task].library:  # Its sources are files that planning wrote.
                _describe_sources(splits)
            others = [plan.data[folder] for folder in splits[-1].inputs.values()]  # Some may be of `also_test`.
            if code := _freeze([*others, *splits], scratch):
                return code
            evaluations = [stage for stage in stages if isinstance(stage, EvalStage) and stage.label.run == BASE]
            store = Store(results.resolve())
            judges = [_keeping_replies(stage, store) for stage in stages if isinstance(stage, TrialStage)]
            trainings = _trainings(plan, task, store)
            _show_reward_inputs([*evaluations, *trainings], is_set=bool(pipeline.tasks[task].reward_input))
            labelled = [split for split in splits if not split.recipe.columns.is_unlabelled]
            if not pipeline.tasks[task].under_test:  # A two-model task has no golds: only a target can pass a probe.
                for split in labelled:
                    faults += _rehearse(evaluations[0], trainings, split, surveys[split.folder].source, rows)
            if pipeline.tasks[task].grader == LIKELIHOOD:
                example = surveys[splits[0].folder].sample[0]
                text = Prompter(PromptRecipe()).bare_text(example)
                print(harmless(f"  With no chat template, each of {list(example.choices)} is weighed after {text!r}."))
            elif lock and not is_ready(lock):
                untried = " and no judge is tried" if judges else ""
                print(f"  No example is rendered{untried}, because transformers is not installed here. {INSTALL}")
            elif code := _render_and_sample(judges, evaluations, trainings, labelled[-1], sample, scratch):
                return code
    for fault in faults:
        print(f"error: {harmless(fault)}", file=sys.stderr)
    return Exit.BAD_INPUT if faults else Exit.FINE


def _keeping_replies(trial: TrialStage, store: Store) -> TrialStage:
    """Keep a served judge's replies with the real results, so that the run does not pay for them again."""
    judges = {
        role: judge.replace(server=judge.server and judge.server.used_by(trial.folder, store.root))
        for role, judge in trial.judges.items()
    }
    return trial.replace(judges=judges)


def _repeats(survey: Survey) -> str:
    return f" ({survey.prompts} different prompts)" if survey.prompts < survey.size else ""


def _describe_sources(splits: list[DataStage]) -> None:
    sources = {source.reading_key: source for source in map(SplitSource.of, splits)}
    layouts = {layout.source: layout for source in sources.values() for layout in source.layouts(decodes=False)}
    for layout in layouts.values():
        print(harmless(indent(str(describe(layout)), "  ")))


def _with_grpo_everywhere(pipeline: Pipeline) -> Pipeline:
    covered = {task for name, run in pipeline.runs.items() if isinstance(run, Grpo) for task in pipeline.tasks_of(name)}
    if not (others := [task for task in pipeline.tasks if task not in covered and pipeline.tasks[task].train]):
        return pipeline
    return pipeline.replace(runs=pipeline.runs | {DEFAULT_RUN: GrpoRun(tasks=others)})


def _trainings(plan: Plan, task: str, store: Store) -> list[TrainStage]:
    """Return a training for each model and run, with its parent from the real results if that has been trained."""
    trainings: dict[tuple[str | None, str | None], TrainStage] = {}
    for run in plan.runs:
        if run.train and run.label.task == task and run.role not in ("control", "transfer"):
            inputs = {"data": run.train.inputs["data"]}
            if (parent := store.find(run.train.recipe.parent)) and read_receipt(parent):
                inputs["parent"] = parent
            trainings.setdefault((run.label.model, run.label.run), run.train.replace(inputs=inputs))
    return list(trainings.values())


def _show_reward_inputs(stages: list[ScoringStage], is_set: bool) -> None:
    why = "as `reward_input` says" if is_set else "as a trial on the golds showed; `reward_input` overrules that"
    codes = {str(code): code for stage in stages for code in stage.code.values()}
    for code in codes.values():
        if code.main and code.reward_input:
            print(harmless(f"  {code.main.name}:{code.name} gets {code.reward_input}, {why}"))


def _rehearse(
    evaluation: EvalStage, trainings: list[TrainStage], split: Stage, source: str, rows: int | None
) -> list[str]:
    """Print how the split's golds and an empty answer score, and return what is wrong with that."""
    codes = {GRADER: evaluation.locate(evaluation.recipe.grader)}
    for stage in trainings if split.label.split == "train" else ():
        rewards = {f"the reward {name}": stage.locate(part.scorer) for name, part in stage.recipe.components.items()}
        codes |= {name: code for name, code in rewards.items() if code not in codes.values()}
    codes = {name: code for name, code in codes.items() if code != JUDGE}  # A judge has its trial instead.
    examples = read_examples(split.folder)
    with ExitStack() as stack:
        environment = stack.enter_context(open_environment(evaluation.environment_code(), evaluation.time_limit))
        scorers = {name: stack.enter_context(open_scorer(code, evaluation.time_limit)) for name, code in codes.items()}
        rehearsals = list(rehearse(islice(examples, rows), environment, scorers))
    golds = [each for each in rehearsals if each.example.target]
    is_packaged = codes.get(GRADER) == ENVIRONMENT and any(code.packaged for code in evaluation.environment_code())
    if codes.get(GRADER) == "regex" or is_packaged:  # The answer is then no reply: a pattern, or what a parser finds.
        golds = [each for each in golds if each.example.target != each.example.answer]
    failing, passing = [], []
    if GRADER in codes:
        failing = [each for each in golds if each.gold[GRADER] != 1]
        passing = [each for each in rehearsals if (each.empty[GRADER] or 0) >= (each.gold[GRADER] or 1)]
        if is_packaged:
            passing = [each for each in passing if each.empty[GRADER] == 1]
        print(
            f"  {split.label.split}: {len(golds) - len(failing)} of {len(golds)} golds pass; "
            f"an empty answer fails on {len(rehearsals) - len(passing)} of {len(rehearsals)}"
        )
    for name in [name for name in codes if name != GRADER]:
        gold, empty = mean([each.gold[name] for each in golds]), mean([each.empty[name] for each in rehearsals])
        print(harmless(f"    {name} gives a gold {gold:.3g} and an empty answer {empty:.3g}, on average"))
    if odd := [each for each in rehearsals if each.surprise is not None]:
        where = f"first at {odd[0].example.place}: {odd[0].surprise!r:.200}"
        print(f"    in {len(odd)} demonstrations a tool really answers otherwise, {where}")
    remedy = "Correct the gold or the grader, or give the form that it wants as `target`."
    faults = _fault(source, failing, "its gold does not pass the grader", remedy)
    return faults + _fault(source, passing, "an empty answer passes the grader", "Make the grader reject one.")


def _fault(source: str, rehearsals: list[Rehearsal], what: str, remedy: str) -> list[str]:
    others = f", as on {len(rehearsals) - 1} more rows" if len(rehearsals) > 1 else ""
    return [f"{source}, {rehearsals[0].example.place}: {what}{others}. {remedy}"] if rehearsals else []


def _render_and_sample(
    judges: list[TrialStage],
    evaluations: list[EvalStage],
    trainings: list[TrainStage],
    split: Stage,
    sample: int,
    scratch: Path,
) -> int:
    rendered = [stage.replace(inputs={"data": split.folder}) for stage in evaluations]
    sampled = [stage for stage in trainings if sample and isinstance(stage.recipe.settings, Grpo)]
    stages: list[AnyStage] = []
    unlocated: list[AnyStage] = [*judges, *rendered, *sampled]
    for stage in unlocated:
        loads = sample > 0 or stage.recipe.kind == "trial"
        files = {role: fetch(model, weights and loads) for role, (model, weights) in stage.hub_models().items()}
        stages.append(stage.replace(files=stage.files | files))
        check_models(stages[-1])
    all_turns = any(stage.recipe.settings.teaches_all_turns for stage in trainings)
    return _run_worker("check", stages, scratch, str(sample), "all" if all_turns else "last")


def _freeze(splits: list[AnyStage], scratch: Path) -> int:
    """A data stage is planned for the packages beside tuneproof, and so must run there."""
    return _run_worker(None, splits, scratch, needs_trainers=False)


def _run_worker(
    command: str | None, stages: list[AnyStage], scratch: Path, *arguments: str, needs_trainers: bool = True
) -> int:
    Job(stages=stages).write(file := scratch / "job.json")
    sys.stdout.flush()
    code = run_worker(command, *arguments, file, needs_trainers=needs_trainers)
    return code if code in (Exit.FINE, Exit.BAD_INPUT) else Exit.CRASH

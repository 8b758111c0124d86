"""Builds one stage of each kind, for expansion.py. This is where it is decided what goes into a fingerprint."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from tuneproof.config.competitors import Competitor, ImportRun, PromptRun
from tuneproof.config.consistency import Variants
from tuneproof.config.pipeline import Pipeline
from tuneproof.errors import InputError
from tuneproof.methods.registry import METHODS
from tuneproof.methods.spec import RewardSettings, Run
from tuneproof.planning.placement.placer import Placer, gpu_layout
from tuneproof.planning.plan import PlannedRun
from tuneproof.planning.resolve.outlines import outlines
from tuneproof.planning.resolve.resolver import LocatedModel, Resolver, locate_adapter, locate_model, locate_teacher
from tuneproof.planning.resolve.sources import splits_by_task, training_split
from tuneproof.planning.resolve.task_code import TaskCode
from tuneproof.runtime import software
from tuneproof.runtime.backends import BACKENDS
from tuneproof.runtime.models import PROCESSOR_FILES, folder_digest
from tuneproof.settings import MOST_STEPS
from tuneproof.stages.code_lock import code_identity
from tuneproof.stages.freezing import SplitSource
from tuneproof.stages.job import SNAPSHOT_SCORER, Conditions, Stage
from tuneproof.stages.receipts import Label
from tuneproof.stages.recipes import (
    GRADING,
    REWARDING,
    BaselineRecipe,
    ChooseRecipe,
    CodeRecipe,
    DataRecipe,
    Decoding,
    EvalRecipe,
    GateRecipe,
    JudgeRecipe,
    Lora,
    PassAt,
    Prompting,
    ProveRecipe,
    Recipe,
    Runtime,
    ServedModel,
    Split,
    TeacherRecipe,
    TeachRecipe,
    TrainRecipe,
    Tree,
    TrialRecipe,
    Validation,
)
from tuneproof.stages.store import Store
from tuneproof.storage import digest
from tuneproof.tasks.graders.built_in import GRADERS, pools_references
from tuneproof.tasks.judge import JUDGE
from tuneproof.tasks.judge_trial import MOST_ITEMS
from tuneproof.tasks.prompting import PromptRecipe, Shots

DEFAULT_RANK = 16
USUAL_VALIDATIONS = 5
"""With `keep = "best"` and no `evaluate_every`, a run is scored this many times."""


def _fingerprint(stage: Stage | None) -> str | None:
    return stage.recipe.fingerprint if stage else None


def _examples(data: Stage) -> str:
    """Return what stands for a data stage in other recipes: its examples, however and from wherever they were read."""
    assert isinstance(data.recipe, DataRecipe)
    return data.recipe.examples


def _paths(**roles: Path | Stage | None) -> dict[str, Path]:
    return {role: held if isinstance(held, Path) else held.folder for role, held in roles.items() if held}


def libraries(scorers: Sequence[CodeRecipe], is_constrained: bool = False) -> list[str]:
    """Return the packages that only some tasks use, and that can change their results."""
    packages = [
        package for name, grader in GRADERS.items() if CodeRecipe(name=name) in scorers for package in grader.packages
    ]
    return [*packages, "llguidance"] if is_constrained else packages


@dataclass
class Sampling:
    """This is what sets one stage that samples apart from the evaluation of the task's base model."""

    when: Conditions
    train: Stage | None = None
    """The model has this stage's adapter."""
    other_model: LocatedModel | None = None
    fields: dict[str, Any] = field(default_factory=dict)
    """These are added to the recipe, and the next two to the job."""
    inputs: dict[str, Path] = field(default_factory=dict)
    files: dict[str, Path] = field(default_factory=dict)
    changes: dict[str, Any] = field(default_factory=dict)
    """These stand in for the task's keys of the same names."""


class Builder:
    def __init__(
        self, pipeline: Pipeline, resolver: Resolver, store: Store, placer: Placer, variants: Variants
    ) -> None:
        self.pipeline, self.resolver, self.store, self.placer = pipeline, resolver, store, placer
        self.trials: dict[tuple[str, JudgeRecipe], Stage] = {}
        """This holds, by task, the trial of each judge that a stage built so far waits for."""
        # The data is read at the first need of it, so that a misspelt grader is refused at once.
        read = cache(lambda: {name: self._data(each) for name, each in splits_by_task(pipeline, variants, resolver)})

        def golds_of(task: str) -> Stage:
            return read()[task]["train" if pipeline.tasks[task].train else "test"]

        self.code = {
            name: TaskCode(name, task, resolver, partial(golds_of, name), store.root)
            for name, task in pipeline.tasks.items()
        }
        self.splits = read()

    def _stage(self, kind: type[Recipe], label: Label, worker: str, recipe: dict[str, Any], **job: Any) -> Stage:
        module = f"tuneproof.workers.{worker}"
        built: Any = kind(code=code_identity(module), **recipe)
        if built.target and (target := self.code[label.task].target):
            job |= {"files": job["files"] | target.files, "target_server": target.server}
        if job.get("image") and job.get("code"):  # An image has its own packages, and does not see the host's.
            job["code"] = {key: code.model_copy(update={"package_files": {}}) for key, code in job["code"].items()}
        folder = self.store.place(built.kind, label, built.fingerprint)
        if built.judges or built.kind == "train":
            job |= self._judging(built, label, folder, job)
        time_limit = self.pipeline.tasks[label.task].time_limit
        return Stage(recipe=built, label=label, folder=folder, worker=module, time_limit=time_limit, **job)

    def _judging(self, recipe: Recipe, label: Label, folder: Path, job: dict[str, Any]) -> dict[str, Any]:
        """Return the job's fields with its judges. A training also waits for the trial of the task's grader."""
        code, inputs, files, access = self.code[label.task], dict(job.get("inputs", {})), dict(job.get("files", {})), {}
        if recipe.kind == "train" and code.grader.judge:
            inputs[f"{GRADING} trial"] = self._trial(label.task, code.grader.judge).folder
        for role, judge in recipe.judges.items():
            if not isinstance(recipe, TrialRecipe):
                inputs[f"{role} trial"] = self._trial(label.task, judge).folder
            files |= _paths(**{role: code.judges[judge].model.folder})
            access[role] = code.judges[judge].access(role, folder, inputs.get(f"{role} trial", folder))
        return {"inputs": inputs, "files": files, "judges": access}

    def _trial(self, task: str, judge: JudgeRecipe) -> Stage:
        """Build a judge's trial, on the split that is scored. If that is small, training examples fill it up."""
        if (task, judge) not in self.trials:
            label = Label(task=task, run=GRADING if judge == self.code[task].grader.judge else REWARDING)
            data = self.splits[task][self.pipeline.evaluate_on]
            assert data.outline
            more = self.splits[task].get("train") if data.outline.size < MOST_ITEMS else None
            runtime, placement = self._judge_placement(label, judge, [])
            recipe = {
                "grader": CodeRecipe(name=JUDGE, judge=judge),
                "data": _examples(data),
                "more_data": more and _examples(more),
                "runtime": runtime,
            }
            inputs = _paths(data=data, more_data=more)
            self.trials[task, judge] = self._stage(
                TrialRecipe, label, "stages.trial", recipe, inputs=inputs, **placement
            )
        return self.trials[task, judge]

    def _judge_placement(self, label: Label, judge: JudgeRecipe, extras: list[str]) -> tuple[Runtime, dict[str, Any]]:
        """Place a stage whose only model is a judge. For a served one, it takes no card."""
        runtime, placement = self.placer.inference(label, [], [], may_use_vllm=False)
        for package in [package for package in extras if not software.has(package, placement["environment"])]:
            why = f"{label.run!r} needs {package}, which the judge's environment lacks. Remove it."
            raise self.resolver.error(f"tasks.{label.task}.baseline", why)
        fields = {
            "gpus": 0 if isinstance(judge.model, ServedModel) else runtime.gpus,
            "software": runtime.software | software.versions(extras, placement["environment"]),
        }
        return runtime.model_copy(update=fields | {"vision": False, "quantization": None}), placement

    def _data(self, splits: dict[str, SplitSource]) -> dict[str, Stage]:
        """Build one stage for each split, so that new training data leaves the base model's score alone."""
        found = dict(zip(splits, outlines(splits), strict=True))
        stages: dict[str, Stage] = {}
        for key, source in splits.items():
            without = {role: found[earlier].prompts for role, earlier in source.earlier.items()}
            digests = found[key].model_dump(include={"examples", "rows", "removed", "overlap"})
            inputs = {role: stages[earlier].folder for role, earlier in source.earlier.items()}
            job = {"inputs": inputs, "files": source.files, "outline": found[key]}
            recipe = dict(source.selection, without=without, **digests)
            if not found[key].lists_references:
                # The grader then has no say in the data, and so none in its fingerprint.
                recipe["columns"] = source.selection.columns.model_copy(update={"lists_are_references": False})
            stages[key] = self._stage(DataRecipe, source.label, "stages.data", recipe, **job)
        return stages

    def _prompting(
        self, label: Label, folder: Path | None, samples: bool = True, scorers: Sequence[CodeRecipe] = ()
    ) -> Prompting:
        task, target = self.pipeline.tasks[label.task], self.code[label.task].target
        return Prompting(
            thinking=task.thinking,
            world=self.code[label.task].environment,
            target=target.recipe if target and samples else None,
            image_options=task.image_options,
            processor=folder_digest(folder, PROCESSOR_FILES) if folder and task.images else None,
            pools_references=samples and self._pools_references(label, scorers),
        )

    def _pools_references(self, label: Label, scorers: Sequence[CodeRecipe] = ()) -> bool:
        grader = self.code[label.task].grader
        return any(pools_references(scorer.name) and not scorer.content for scorer in (grader, *scorers))

    def _decoding(self, label: Label) -> Decoding:
        task = self.pipeline.tasks[label.task]
        constraint = self.code[label.task].constraint
        return Decoding(max_turns=task.turns, stop=tuple(sorted(task.stop or ())), constraint=constraint)

    def train(
        self, label: Label, run: Run, earlier: dict[str, Stage], when: Conditions, compared: tuple[Path, ...]
    ) -> Stage:
        """Build a train stage. `earlier` holds its parent, its teacher and its demonstrations, where it has them."""
        parent, teacher = earlier.get("parent"), earlier.get("teacher")
        task, data = self.pipeline.tasks[label.task], self.splits[label.task][training_split(run)]
        model, folder = self.resolver.model("model", str(label.model))
        files = _paths(model=folder)
        code, samples = self.code[label.task], run.samples
        scorers: list[CodeRecipe]
        reward, scorers = self._reward(label, run) if isinstance(run, RewardSettings) and samples else (None, [])
        prompting = self._prompting(label, folder, samples, scorers)
        run = self._with_steps(label, run, data, prompting)
        validates = bool(run.evaluate_every) or run.keep == "best"
        scorers += [code.grader] if validates else []
        located = code.located(*scorers, *code.responders)
        extras = libraries([*scorers, *code.responders], (samples or validates) and bool(code.constraint))
        lora = self._lora(label, run, parent)
        runtime, placement = self.placer.training(label, run, lora, located.values(), extras)
        recipe: dict[str, Any] = {
            "backend": run.backend,
            "layout": gpu_layout(run),
            "model": model,
            "parent": _fingerprint(parent),
            "data": _examples(data),
            "seed": label.seed,
            "settings": run.model_dump(include=set(METHODS[run.method].settings.model_fields)),
            "demonstrations": _fingerprint(earlier.get("demonstrations")),
            "lora": lora,
            "max_new_tokens": task.max_new_tokens if samples else None,
            "prompting": prompting,
            "decoding": self._decoding(label) if samples else None,
            "reward": reward,
            "runtime": runtime,
        }
        if validates:
            earlier = earlier | {"validation": self.splits[label.task]["validation"]}
            recipe["validation"] = self._validation(label, run, runtime)
        if run.learns_from_teacher_log_probs and (named := self.teacher(label, run)):
            recipe["teacher"] = TeacherRecipe(model=named.model, train=_fingerprint(teacher))
            files |= _paths(teacher=named.folder)
            placement["server"] = named.server
        job = {
            "inputs": _paths(data=data, **earlier),
            "files": files,
            "code": located,
            "compared": compared,
            "save_every": run.save_every,
            "report_to": self.pipeline.report_to,
        }
        return self._stage(TrainRecipe, label, f"{run.backend}.{run.method}", recipe, when=when, **job, **placement)

    def _with_steps(self, label: Label, run: Run, data: Stage, prompting: Prompting) -> Run:
        """Turn `epochs` into steps, so that a recipe is the same whichever of the two was written."""
        assert data.outline
        if run.epochs:
            size = data.outline.items(prompting.pools_references) if run.samples else data.outline.replies
            steps = max(1, math.ceil(round(run.epochs * size / run.batch_size, 6)))
            if steps > MOST_STEPS:
                why = f"it makes {steps:,} steps, and the limit is {MOST_STEPS:,}. Lower it, or set `limit`."
                raise self.resolver.error(f"runs.{label.run}.epochs", why)
            run = run.model_copy(update={"steps": steps})
        if problem := run.schedule_problem():
            raise InputError(f"{self.resolver.file}: runs.{label.run}.{problem}")
        return run

    def _validation(self, label: Label, run: Run, runtime: Runtime) -> Validation:
        task, (model, folder) = self.pipeline.tasks[label.task], self.resolver.model("model", str(label.model))
        if BACKENDS[run.backend].runs_on_ray:  # Its vLLM servers end with the training.
            runtime = runtime.model_copy(update={"sampler": "transformers"})
        evaluation = EvalRecipe(
            code=code_identity(SNAPSHOT_SCORER),
            model=model,
            train=None,
            data=_examples(self.splits[label.task]["validation"]),
            grader=self.code[label.task].grader,
            max_new_tokens=task.max_new_tokens,
            prompting=self._prompting(label, folder),
            decoding=self._decoding(label),
            per_class=False,
            pass_at=None,
            runtime=runtime,
        )
        every = run.evaluate_every or math.ceil(run.steps / USUAL_VALIDATIONS)
        return Validation(every=every, keep=run.keep, evaluation=evaluation)

    def _lora(self, label: Label, run: Run, parent: Stage | None) -> Lora:
        modules = tuple(sorted(run.lora_modules)) if run.lora_modules else None
        if parent is None:
            rank = run.lora_rank or DEFAULT_RANK
            return Lora(rank=rank, alpha=run.lora_alpha or 2.0 * rank, modules=modules)
        assert isinstance(parent.recipe, TrainRecipe)
        for key, asked in {"rank": run.lora_rank, "alpha": run.lora_alpha, "modules": modules}.items():
            if asked is not None and asked != getattr(parent.recipe.lora, key):
                message = f"a run goes on with its parent's adapter. Set this key in runs.{run.start_from} instead."
                raise self.resolver.error(f"runs.{label.run}.lora_{key}", message)
        return parent.recipe.lora

    def prove(self, train: Stage) -> Stage:
        model, folder = self.resolver.model("model", str(train.label.model))
        code = self.code[train.label.task]
        # It is placed with its evaluation, because they share a process.
        runtime, placement = self.placer.inference(
            train.label, code.located(code.grader, *code.responders).values(), []
        )
        recipe = {
            "model": model,
            "train": train.recipe.fingerprint,
            "thresholds": self.pipeline.proof,
            "runtime": runtime,
            "engine": digest([code_identity("tuneproof.workers.rollouts.engine"), runtime.plain()]),
        }
        job = {"inputs": _paths(subject=train), "files": _paths(model=folder), "when": train.when}
        return self._stage(ProveRecipe, train.label, "stages.prove", recipe, **job, **placement)

    def evaluate(
        self, label: Label, train: Stage | None, split: Split, when: Conditions, teacher: LocatedModel | None = None
    ) -> Stage:
        """Build an eval stage. A `teacher` is scored in the place of the pipeline's model."""
        return self._evaluation(label, split, Sampling(when, train=train, other_model=teacher))

    def compete(self, label: Label, run: Competitor, split: Split, when: Conditions) -> Stage:
        """Build the eval stage of a run that trains nothing."""
        key = f"runs.{label.run}"
        if isinstance(run, ImportRun):
            folder, content = locate_adapter(run.adapter, f"{key}.adapter", self.resolver)
            sampling = Sampling(when, fields={"imported": content}, files={"adapter": folder})
            return self._evaluation(label, split, sampling, "stages.imported")
        assert isinstance(run, PromptRun)
        shots, inputs, scored = None, {}, self.splits[label.task][split].outline
        if run.system is not None and scored and scored.has_items_in_system_messages:
            why = f"it would replace the system messages, which hold the items of tasks.{label.task}. Use `template`."
            raise self.resolver.error(f"{key}.system", why)
        if run.shots:
            data = self.splits[label.task]["train"]
            assert data.outline and label.seed is not None
            if run.shots > (size := data.outline.items(self._pools_references(label))):
                why = f"tasks.{label.task} has only {size} training examples. Lower it."
                raise self.resolver.error(f"{key}.shots", why)
            shots, inputs = Shots(count=run.shots, seed=label.seed, data=_examples(data)), {"shots": data.folder}
        prompt = PromptRecipe(shots=shots, system=run.system, template=run.template, prefill=run.prefill)
        changes = {
            "thinking": run.thinking,
            "max_new_tokens": run.max_new_tokens,
            "stop": run.stop and tuple(sorted(run.stop)),
            "constraint": run.constraint
            and self.code[label.task].checked_constraint(f"{key}.constraint", run.constraint),
        }
        sampling = Sampling(
            when,
            other_model=locate_model(run.model, f"{key}.model", self.resolver) if run.model else None,
            fields={"prompt": prompt},
            inputs=inputs,
            changes={name: value for name, value in changes.items() if value is not None},
        )
        return self._evaluation(label, split, sampling)

    def _evaluation(self, label: Label, split: Split, sampling: Sampling, worker: str = "stages.evaluate") -> Stage:
        task, grader = self.pipeline.tasks[label.task], self.code[label.task].grader
        temperature, samples = task.pass_temperature, tuple(sorted(task.pass_at))
        fields = {
            "grader": grader,
            "per_class": task.per_class,
            "tree": Tree(width=task.tree_width, temperature=temperature) if task.tree_width > 1 else None,
            "pass_at": PassAt(k=samples, temperature=temperature) if samples else None,
        }
        label, sampling = label.model_copy(update={"split": split}), replace(sampling, fields=sampling.fields | fields)
        return self._sampling_stage(EvalRecipe, label, worker, self.splits[label.task][split], [grader], sampling)

    def teacher(self, label: Label, run: Run) -> LocatedModel | None:
        named = run.named_teacher
        return locate_teacher(named, label, self.pipeline, self.resolver) if named else None

    def demonstrations(self, label: Label, run: Run, trained: Stage | None, when: Conditions) -> Stage:
        grader, teacher = self.code[label.task].grader, self.teacher(label, run)
        assert teacher
        fields = {**(run.demonstration_settings() or {}), "grader": grader}
        sampling, data = Sampling(when, trained, teacher, fields), self.splits[label.task][training_split(run)]
        return self._sampling_stage(TeachRecipe, label, "stages.demonstrate", data, [grader], sampling)

    def gate(self, label: Label, run: Run, parent: Stage | None, when: Conditions) -> Stage:
        reward, scorers = self._reward(label, run)
        sampling = Sampling(when, parent, fields={**(run.gate_settings() or {}), "reward": reward})
        data = self.splits[label.task][training_split(run)]
        return self._sampling_stage(GateRecipe, label, "stages.gate", data, scorers, sampling)

    def _sampling_stage(
        self, kind: type[Recipe], label: Label, worker: str, data: Stage, scorers: list[CodeRecipe], sampling: Sampling
    ) -> Stage:
        """Build a stage that samples from a model without training it."""
        task, code, other = self.pipeline.tasks[label.task], self.code[label.task], sampling.other_model
        model, folder, server, _ = other or LocatedModel(*self.resolver.model("model", str(label.model)))

        def changed(part: Any) -> Any:
            keys = sampling.changes.keys() & type(part).model_fields.keys()
            return part.model_copy(update={key: sampling.changes[key] for key in keys})

        decoding, located = changed(self._decoding(label)), code.located(*scorers, *code.responders)
        extras = libraries([*scorers, *code.responders], bool(decoding.constraint))
        runtime, placement = self.placer.inference(
            label, located.values(), extras, other, may_use_vllm="adapter" not in sampling.files
        )
        if decoding.constraint and runtime.sampler == "vllm":
            placement["vllm_needs"] = placement["vllm_needs"].model_copy(update={"has_constraint": True})
        recipe = {
            "model": model,
            "train": _fingerprint(sampling.train),
            "data": _examples(data),
            "max_new_tokens": changed(task).max_new_tokens,
            "prompting": changed(self._prompting(label, folder, scorers=scorers)),
            "decoding": decoding,
            "runtime": runtime,
        }
        job = {
            "inputs": _paths(data=data, subject=sampling.train, **sampling.inputs),
            "files": _paths(model=folder, **sampling.files),
            "code": located,
            "when": sampling.when,
            "server": server,
            "runs_a_teacher": other is not None,
        }
        if not (sampling.train or sampling.inputs):  # All seeds share an untrained model, unless they draw its shots.
            label = label.model_copy(update={"seed": None})
        return self._stage(kind, label, worker, recipe | sampling.fields, **job, **placement)

    def _reward(self, label: Label, run: Run) -> tuple[Any, list[CodeRecipe]]:
        task, code = self.pipeline.tasks[label.task], self.code[label.task]
        reward = code.reward(f"runs.{label.run}.reward", getattr(run, "reward", None) or task.reward or task.grader)
        return reward, [part.scorer for part in reward] if isinstance(reward, tuple) else [reward]

    def baseline(self, label: Label) -> Stage:
        task, splits = self.pipeline.tasks[label.task], self.splits[label.task]
        data, answers = splits[self.pipeline.evaluate_on], splits["train"]
        code = self.code[label.task]
        extras = libraries([code.grader]) + (["scikit-learn"] if label.run == "words" else [])
        judge = code.grader.judge
        runtime, placement = self._judge_placement(label, judge, extras) if judge else (None, {})
        recipe = {
            "level": label.run,
            "data": _examples(data),
            "software": {} if judge else software.own_versions(extras),
            "runtime": runtime,
            "answers": _examples(answers),
            "grader": code.grader,
            "per_class": task.per_class,
        }
        job = {"inputs": _paths(data=data, answers=answers), "code": code.located(code.grader)}
        return self._stage(BaselineRecipe, label, "stages.baseline", recipe, **job, **placement)

    def choose(self, label: Label, candidates: Sequence[Sequence[PlannedRun]], when: Conditions) -> Stage:
        """Build the stage that picks a sweep's winner. `candidates` holds each one's seeds, scored on validation."""
        scored = [[(_fingerprint(run.prove), _fingerprint(run.eval)) for run in seeds] for seeds in candidates]
        trials = [[(run.eval.folder, run.eval.when) for run in seeds] for seeds in candidates]
        return self._stage(ChooseRecipe, label, "stages.choose", {"candidates": scored}, when=when, trials=trials)

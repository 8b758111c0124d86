"""Builds one stage of each kind, for expansion.py. This is where it is decided what goes into a fingerprint."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tuneproof.config.pipeline import Pipeline
from tuneproof.data.columns import Opening
from tuneproof.methods.registry import METHODS
from tuneproof.methods.spec import RewardSettings, Run
from tuneproof.planning.placement import Placer, gpu_layout
from tuneproof.planning.plan import PlannedRun
from tuneproof.planning.resolver import LocatedModel, Resolver, locate_teacher
from tuneproof.planning.sources import TaskSources
from tuneproof.planning.task_code import TaskCode
from tuneproof.runtime import software
from tuneproof.runtime.models import PROCESSOR_FILES, folder_digest
from tuneproof.stages.code_lock import code_identity
from tuneproof.stages.job import Conditions, Stage
from tuneproof.stages.receipts import Label
from tuneproof.stages.recipes import (
    BaselineRecipe,
    ChooseRecipe,
    CodeRecipe,
    DataRecipe,
    Decoding,
    EvalRecipe,
    GateRecipe,
    Lora,
    PassAt,
    Prompting,
    ProveRecipe,
    Recipe,
    Split,
    TeacherRecipe,
    TeachRecipe,
    TrainRecipe,
    Tree,
)
from tuneproof.stages.store import Store
from tuneproof.storage import digest

DEFAULT_RANK = 16


def _fingerprint(stage: Stage | None) -> str | None:
    return stage.recipe.fingerprint if stage else None


def _paths(**roles: Path | Stage | None) -> dict[str, Path]:
    return {role: held if isinstance(held, Path) else held.folder for role, held in roles.items() if held}


def libraries(scorers: Sequence[CodeRecipe], is_constrained: bool = False) -> list[str]:
    """Return the packages that only some tasks use, and that can change their results."""
    packages = ["math-verify", "sympy"] if CodeRecipe(name="math") in scorers else []
    return [*packages, "llguidance"] if is_constrained else packages


class Builder:
    def __init__(self, pipeline: Pipeline, resolver: Resolver, store: Store) -> None:
        self.pipeline, self.resolver, self.store = pipeline, resolver, store
        self.placer = Placer(pipeline, resolver)
        self.code = {name: TaskCode(name, task, resolver) for name, task in pipeline.tasks.items()}
        self.splits = {name: self._data(name) for name in pipeline.tasks}

    def _stage(self, kind: type[Recipe], label: Label, worker: str, recipe: dict[str, Any], **job: Any) -> Stage:
        module = f"tuneproof.workers.{worker}"
        built: Any = kind(code=code_identity(module), **recipe)
        if built.target and (target := self.code[label.task].target):
            job |= {"files": job["files"] | target.files, "target_server": target.server}
        folder = self.store.place(built.kind, label, built.fingerprint)
        time_limit = self.pipeline.tasks[label.task].time_limit
        return Stage(recipe=built, label=label, folder=folder, worker=module, time_limit=time_limit, **job)

    def _data(self, name: str) -> dict[Split, Stage]:
        """Build one stage for each split, so that new training data leaves the base model's score alone."""
        task = self.pipeline.tasks[name]
        opening: Opening = "first question" if task.environment else "last question" if task.tools else "last reply"
        stages: dict[Split, Stage] = {}
        sources = TaskSources(name, task, self.resolver)
        for split in task.splits:
            recipe, path = sources.data_fields(split, opening)
            recipe["without"] = {role: stage.recipe.fingerprint for role, stage in stages.items()}
            job = {"inputs": {role: stage.folder for role, stage in stages.items()}, "files": _paths(source=path)}
            stages[split] = self._stage(DataRecipe, Label(task=name, split=split), "stages.data", recipe, **job)
        return stages

    def _prompting(self, label: Label, folder: Path | None, samples: bool = True) -> Prompting:
        task, target = self.pipeline.tasks[label.task], self.code[label.task].target
        return Prompting(
            thinking=task.thinking,
            world=self.code[label.task].environment,
            target=target.recipe if target and samples else None,
            image_options=task.image_options,
            processor=folder_digest(folder, PROCESSOR_FILES) if folder and task.images else None,
        )

    def _decoding(self, label: Label) -> Decoding:
        task = self.pipeline.tasks[label.task]
        constraint = self.code[label.task].constraint
        return Decoding(max_turns=task.turns, stop=tuple(sorted(task.stop or ())), constraint=constraint)

    def train(
        self, label: Label, run: Run, earlier: dict[str, Stage], when: Conditions, compared: tuple[Path, ...]
    ) -> Stage:
        """Build a train stage. `earlier` holds its parent, its teacher and its demonstrations, where it has them."""
        parent, teacher = earlier.get("parent"), earlier.get("teacher")
        task, data = self.pipeline.tasks[label.task], self.splits[label.task]["train"]
        model, folder = self.resolver.model("model", str(label.model))
        files = _paths(model=folder)
        code, samples = self.code[label.task], run.samples
        scorers: list[CodeRecipe]
        reward, scorers = self._reward(label, run) if isinstance(run, RewardSettings) and samples else (None, [])
        located = code.located(*scorers, *code.responders)
        extras = libraries([*scorers, *code.responders], samples and bool(code.constraint))
        runtime, placement = self.placer.training(str(label.run), run, task, located.values(), extras)
        recipe: dict[str, Any] = {
            "backend": run.backend,
            "layout": gpu_layout(run),
            "model": model,
            "parent": _fingerprint(parent),
            "data": data.recipe.fingerprint,
            "seed": label.seed,
            "settings": run.model_dump(include=set(METHODS[run.method].settings.model_fields)),
            "demonstrations": _fingerprint(earlier.get("demonstrations")),
            "lora": self._lora(label, run, parent),
            "max_new_tokens": task.max_new_tokens if samples else None,
            "prompting": self._prompting(label, folder, samples),
            "decoding": self._decoding(label) if samples else None,
            "reward": reward,
            "runtime": runtime,
        }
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
        task, code = self.pipeline.tasks[train.label.task], self.code[train.label.task]
        # It is placed with its evaluation, because they share a process.
        runtime, placement = self.placer.inference(task, code.located(code.grader, *code.responders).values(), [])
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
        task, grader = self.pipeline.tasks[label.task], self.code[label.task].grader
        temperature, samples = task.pass_temperature, tuple(sorted(task.pass_at))
        fields = {
            "grader": grader,
            "per_class": task.per_class,
            "tree": Tree(width=task.tree_width, temperature=temperature) if task.tree_width > 1 else None,
            "pass_at": PassAt(k=samples, temperature=temperature) if samples else None,
        }
        label = label.model_copy(update={"split": split})
        return self._sampling_stage(EvalRecipe, label, "stages.evaluate", teacher, train, [grader], fields, when)

    def teacher(self, label: Label, run: Run) -> LocatedModel | None:
        named = run.named_teacher
        return locate_teacher(named, label, self.pipeline, self.resolver) if named else None

    def demonstrations(self, label: Label, run: Run, trained: Stage | None, when: Conditions) -> Stage:
        grader, teacher = self.code[label.task].grader, self.teacher(label, run)
        assert teacher
        fields = {**(run.demonstration_settings() or {}), "grader": grader}
        return self._sampling_stage(TeachRecipe, label, "stages.demonstrate", teacher, trained, [grader], fields, when)

    def gate(self, label: Label, run: Run, parent: Stage | None, when: Conditions) -> Stage:
        reward, scorers = self._reward(label, run)
        fields = run.gate_settings() or {}
        return self._sampling_stage(
            GateRecipe, label, "stages.gate", None, parent, scorers, fields | {"reward": reward}, when
        )

    def _sampling_stage(
        self,
        kind: type[Recipe],
        label: Label,
        worker: str,
        teacher: LocatedModel | None,
        train: Stage | None,
        scorers: list[CodeRecipe],
        fields: dict[str, Any],
        when: Conditions,
    ) -> Stage:
        """Build a stage that samples from a model without training it: the pipeline's model, or else a teacher."""
        task, code = self.pipeline.tasks[label.task], self.code[label.task]
        data = self.splits[label.task][label.split or "train"]
        model, folder, server, _ = teacher or LocatedModel(*self.resolver.model("model", str(label.model)))
        located = code.located(*scorers, *code.responders)
        extras = libraries([*scorers, *code.responders], bool(code.constraint))
        runtime, placement = self.placer.inference(task, located.values(), extras)
        recipe = {
            "model": model,
            "train": _fingerprint(train),
            "data": data.recipe.fingerprint,
            "max_new_tokens": task.max_new_tokens,
            "prompting": self._prompting(label, folder),
            "decoding": self._decoding(label),
            "runtime": runtime,
        }
        job = {"inputs": _paths(data=data, subject=train), "files": _paths(model=folder), "code": located, **placement}
        job |= {"when": when, "server": server, "runs_a_teacher": teacher is not None}
        label = label if train else label.model_copy(update={"seed": None})  # All seeds share an untrained model.
        return self._stage(kind, label, worker, recipe | fields, **job)

    def _reward(self, label: Label, run: Run) -> tuple[Any, list[CodeRecipe]]:
        task, code = self.pipeline.tasks[label.task], self.code[label.task]
        reward = code.reward(f"runs.{label.run}.reward", getattr(run, "reward", None) or task.reward or task.grader)
        return reward, [part.scorer for part in reward] if isinstance(reward, tuple) else [reward]

    def baseline(self, label: Label) -> Stage:
        task, splits = self.pipeline.tasks[label.task], self.splits[label.task]
        data, answers = splits[self.pipeline.evaluate_on], splits["train"]
        code = self.code[label.task]
        recipe = {
            "level": task.baseline,
            "data": data.recipe.fingerprint,
            "software": software.own_versions(libraries([code.grader])),
            "answers": answers.recipe.fingerprint,
            "grader": code.grader,
            "per_class": task.per_class,
        }
        job = {"inputs": _paths(data=data, answers=answers), "code": code.located(code.grader)}
        return self._stage(BaselineRecipe, label, "stages.baseline", recipe, **job)

    def choose(self, label: Label, candidates: Sequence[Sequence[PlannedRun]], when: Conditions) -> Stage:
        """Build the stage that picks a sweep's winner. `candidates` holds each one's seeds, scored on validation."""
        scored = [[(_fingerprint(run.prove), _fingerprint(run.eval)) for run in seeds] for seeds in candidates]
        trials = [[(run.eval.folder, run.eval.when) for run in seeds] for seeds in candidates]
        return self._stage(ChooseRecipe, label, "stages.choose", {"candidates": scored}, when=when, trials=trials)

"""Expands a pipeline file into a plan. Reads files, and writes none."""

from collections.abc import Iterator
from contextlib import contextmanager
from graphlib import TopologicalSorter
from itertools import product
from pathlib import Path
from typing import Any

from tuneproof.errors import InputError, suggest
from tuneproof.recipe import environment
from tuneproof.recipe.code import own_code_digest, user_code_digest
from tuneproof.recipe.loading import load_pipeline
from tuneproof.recipe.models import resolve_model
from tuneproof.recipe.pipeline import BASE, AnyRun, GrpoRun, OpdRun, Run
from tuneproof.recipe.plan import Plan, Target
from tuneproof.recipe.recipes import (
    DataFile,
    DataRecipe,
    EvalRecipe,
    Model,
    ProveRecipe,
    Recipe,
    Runtime,
    ScorerRecipe,
    Split,
    Teacher,
    TrainRecipe,
)
from tuneproof.recipe.settings import Lora, Sampling
from tuneproof.recipe.stage import Label, Stage
from tuneproof.recipe.store import STAGES, Store
from tuneproof.storage import digest, file_digest
from tuneproof.tasks.columns import Columns
from tuneproof.tasks.generators import Generator
from tuneproof.tasks.graders import GRADERS

DEFAULT_RANK = 16


def expand(pipeline_file: Path, results: Path) -> Plan:
    if pipeline_file.is_dir():
        pipeline_file /= "pipeline.toml"
    return _Expansion(pipeline_file, results.resolve()).plan()


def _fingerprint(stage: Stage | None) -> str | None:
    return stage.recipe.fingerprint if stage else None


def _present(**paths: Path | None) -> dict[str, Path]:
    return {role: path for role, path in paths.items() if path}


class _Expansion:
    def __init__(self, file: Path, results: Path) -> None:
        self.file, self.folder, self.results = file, file.resolve().parent, results
        self.pipeline = load_pipeline(file)
        self.store = Store(results)
        self.device, self.precision = environment.choose_device(self.pipeline.device, self.pipeline.precision)
        self.models: dict[str, tuple[Model, Path | None]] = {}
        self.scorers: dict[str, tuple[ScorerRecipe, Path | None]] = {}
        self.data: dict[tuple[str, Split], Stage] = {}
        self.targets: dict[Label, Target] = {}

    def plan(self) -> Plan:
        pipeline, name = self.pipeline, self.name()
        for task in pipeline.tasks:
            self.add_data(task)
        order = list(TopologicalSorter({run: pipeline.needs(run).values() for run in pipeline.runs}).static_order())
        for model, task in product(pipeline.model, pipeline.tasks):
            label = Label(model=model, task=task, run=BASE)
            self.targets[label] = Target(label=label, method=BASE, eval=self.evaluation(label, None, ()))
            for run, seed in product(order, pipeline.seeds):
                if task in pipeline.tasks_of(run):
                    self.add_run(Label(model=model, task=task, run=run, seed=seed), run)
        return Plan(
            name=name,
            results=self.results,
            split=pipeline.evaluate_on,
            public_names=self.public_names(),
            data=list(self.data.values()),
            targets=list(self.targets.values()),
        )

    def name(self) -> str:
        name = self.pipeline.name or self.folder.name
        if not name or name == STAGES or name.startswith(".") or any(character in name for character in "/\\\0"):
            raise InputError(f"{self.file}: name: {name!r} cannot name a folder of results. Set another `name`.")
        return name

    def public_names(self) -> dict[str, str]:
        models = {name: self.resolved(name) for name in self.pipeline.model}
        short = {name: folder.name if folder else name.partition("@")[0] for name, (_, folder) in models.items()}
        repeated = {one for one in short.values() if list(short.values()).count(one) > 1}
        return {
            name: f"{one} ({place})" if one in repeated else one for place, (name, one) in enumerate(short.items(), 1)
        }

    @contextmanager
    def at(self, key: str) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise InputError(f"{self.file}: {key}: {error}") from None

    def stage(self, kind: type[Recipe], label: Label, worker: str, recipe: dict[str, Any], **job: Any) -> Stage:
        module = f"tuneproof.workers.{worker}"
        made: Any = kind(code=own_code_digest(module), **recipe)
        folder = self.store.place(made.kind, label, made.fingerprint)
        return Stage(recipe=made, label=label, folder=folder, worker=module, **job)

    def add_data(self, name: str) -> None:
        """One stage a split, so that new training data leaves the base model's score alone."""
        task = self.pipeline.tasks[name]
        earlier: dict[str, Stage] = {}
        splits: list[Split] = ["test", "validation", "train"] if task.validation else ["test", "train"]
        for split in splits:
            held_out = getattr(task, split) is None
            key = "train" if held_out else split
            source, path = getattr(task, key), None
            if not isinstance(source, Generator):
                with self.at(f"tasks.{name}.{key}"):
                    path = self.user_file(source)
                source = DataFile(suffix=path.suffix.lower(), content=file_digest(path))
            recipe = {
                "source": source,
                "columns": Columns(prompt=task.prompt, answer=task.answer, system=task.system),
                "held_out": held_out,
                "held_out_size": task.test_size if held_out else None,
                "without": {role: stage.recipe.fingerprint for role, stage in earlier.items()},
                "software": {} if path else environment.versions(["reasoning-gym"]),
            }
            inputs = {role: stage.folder for role, stage in earlier.items()}
            label = Label(task=name, split=split)
            stage = self.stage(DataRecipe, label, "data", recipe, inputs=inputs, files=_present(source=path))
            earlier[split] = self.data[name, split] = stage

    def add_run(self, label: Label, name: str) -> None:
        needs = self.pipeline.needs(name)
        needed = {key: self.targets[label.model_copy(update={"run": run})] for key, run in needs.items()}
        gates = tuple(dict.fromkeys(gate for target in needed.values() for gate in target.eval.gates))
        trained = {key: target.train for key, target in needed.items()}
        train = self.training(label, self.pipeline.runs[name], trained.get("start_from"), trained.get("teacher"), gates)
        (model, model_folder), runtime = self.model(label), self.runtime(environment.EVALUATION_PACKAGES)
        recipe = {
            "model": model,
            "train": train.recipe.fingerprint,
            "thresholds": self.pipeline.proof,
            "runtime": runtime,
            "engine": digest([own_code_digest("tuneproof.workers.engine"), runtime.plain()]),
        }
        inputs, files = {"subject": train.folder}, _present(model=model_folder)
        prove = self.stage(ProveRecipe, label, "prove", recipe, inputs=inputs, files=files, gates=gates)
        self.targets[label] = Target(
            label=label,
            method=self.pipeline.runs[name].method,
            parent=needs.get("start_from"),
            train=train,
            prove=prove,
            eval=self.evaluation(label, train, (*gates, (train.folder, prove.folder))),
        )

    def training(self, label: Label, run: AnyRun, parent: Stage | None, teacher: Stage | None, gates: Any) -> Stage:
        task, data = self.pipeline.tasks[label.task], self.data[label.task, "train"]
        model, model_folder = self.model(label)
        files = _present(model=model_folder)
        recipe: dict[str, Any] = {
            "backend": run.backend,
            "model": model,
            "parent": _fingerprint(parent),
            "data": data.recipe.fingerprint,
            "seed": label.seed,
            "settings": run.model_dump(exclude={*Run.model_fields, "reward", "teacher"}),
            "lora": self.lora(label, run, parent),
            "max_new_tokens": task.max_new_tokens if isinstance(run, Sampling) else None,
            "runtime": self.runtime(environment.TRAINING_PACKAGES, run.fast_path),
        }
        if isinstance(run, GrpoRun):
            with self.at(f"runs.{label.run}.reward" if run.reward else f"tasks.{label.task}.reward"):
                recipe["reward"], file = self.scorer(run.reward or task.reward or task.grader)
            files |= _present(reward=file)
        if isinstance(run, OpdRun):
            with self.at(f"runs.{label.run}.teacher"):
                teacher_model, folder = self.teacher(run.teacher) if teacher is None else (None, None)
            recipe["teacher"] = Teacher(model=teacher_model or model, train=_fingerprint(teacher))
            files |= _present(teacher=folder if teacher_model else model_folder)
        inputs = _present(
            data=data.folder, parent=parent.folder if parent else None, teacher=teacher.folder if teacher else None
        )
        job = {"inputs": inputs, "files": files, "gates": gates, "save_every": run.save_every}
        return self.stage(TrainRecipe, label, f"{run.backend}.{run.method}", recipe, time_limit=task.time_limit, **job)

    def evaluation(self, label: Label, train: Stage | None, gates: Any) -> Stage:
        task, data = self.pipeline.tasks[label.task], self.data[label.task, self.pipeline.evaluate_on]
        with self.at(f"tasks.{label.task}.grader"):
            grader, grader_file = self.scorer(task.grader)
        with self.at(f"tasks.{label.task}.reward"):
            self.scorer(task.reward or task.grader)
        model, model_folder = self.model(label)
        recipe = {
            "model": model,
            "train": _fingerprint(train),
            "data": data.recipe.fingerprint,
            "grader": grader,
            "max_new_tokens": task.max_new_tokens,
            "runtime": self.runtime(environment.EVALUATION_PACKAGES),
        }
        inputs = _present(data=data.folder, subject=train.folder if train else None)
        job = {"inputs": inputs, "files": _present(model=model_folder, grader=grader_file), "gates": gates}
        return self.stage(EvalRecipe, label, "evaluate", recipe, time_limit=task.time_limit, **job)

    def lora(self, label: Label, run: Run, parent: Stage | None) -> Lora:
        modules = tuple(sorted(run.lora_modules)) if run.lora_modules else None
        if parent is None:
            rank = run.lora_rank or DEFAULT_RANK
            return Lora(rank=rank, alpha=run.lora_alpha or 2.0 * rank, modules=modules)
        assert isinstance(parent.recipe, TrainRecipe)
        for key, asked in {"rank": run.lora_rank, "alpha": run.lora_alpha, "modules": modules}.items():
            if asked is not None and asked != getattr(parent.recipe.lora, key):
                raise InputError(
                    f"{self.file}: runs.{label.run}.lora_{key}: a run goes on with the adapter that it starts from. "
                    f"Set this key in runs.{run.start_from} instead."
                )
        return parent.recipe.lora

    def runtime(self, packages: tuple[str, ...], fast_path: bool | None = None) -> Runtime:
        return Runtime(
            device=self.device,
            precision=self.precision,
            gpus=int(self.device == "cuda"),
            fast_path=self.pipeline.fast_path if fast_path is None else fast_path,
            software=environment.versions(packages),
        )

    def model(self, label: Label) -> tuple[Model, Path | None]:
        with self.at("model"):
            return self.resolved(str(label.model))

    def teacher(self, name: str) -> tuple[Model | None, Path | None]:
        """None for the run's own base model."""
        if name == BASE:
            return None, None
        try:
            return self.resolved(name)
        except InputError as error:
            hint = "" if "/" in name else f" Nor is it a run. {suggest(name, self.pipeline.runs)}"
            raise InputError(f"{error}{hint}") from None

    def resolved(self, name: str) -> tuple[Model, Path | None]:
        if name not in self.models:
            self.models[name] = resolve_model(name, self.folder)
        return self.models[name]

    def scorer(self, name: str) -> tuple[ScorerRecipe, Path | None]:
        if name in GRADERS:
            return ScorerRecipe(name=name), None
        file, _, function = name.rpartition(":")
        if not file.endswith(".py") or not function.isidentifier():
            raise InputError(f'unknown grader {name!r}. {suggest(name, GRADERS)} Your own is "file.py:function".')
        if name not in self.scorers:
            path = self.user_file(file)
            self.scorers[name] = ScorerRecipe(name=function, content=user_code_digest(path)), path
        return self.scorers[name]

    def user_file(self, name: str) -> Path:
        path = self.folder / Path(name).expanduser()
        if not path.is_file():
            raise InputError(f"there is no file {path}. Paths are relative to the pipeline file.")
        return path

"""Builds the stages that score or decide. Here and in training_stages.py it is decided what goes into a fingerprint."""

from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple, TypedDict, TypeVar

from tuneproof.config.competitors import Competitor, ImportRun, PromptRun
from tuneproof.config.consistency import Variants
from tuneproof.config.pipeline import Pipeline
from tuneproof.planning.data_stages import data_stages
from tuneproof.planning.importing import Imported, Importer
from tuneproof.planning.placement.placer import Placer
from tuneproof.planning.plan import PlannedRun
from tuneproof.planning.recipe_parts import (
    any_pools_references,
    as_prompted,
    decoding_of,
    libraries,
    prompting_of,
)
from tuneproof.planning.resolve.foreign import Foreign
from tuneproof.planning.resolve.resolver import LocatedModel, Resolver, locate_model
from tuneproof.planning.resolve.sources import splits_by_task
from tuneproof.planning.resolve.task_code import TaskCode
from tuneproof.runtime import software
from tuneproof.stages.code_lock import code_identity
from tuneproof.stages.conditions import Conditions
from tuneproof.stages.placement import Placement
from tuneproof.stages.receipts import Label
from tuneproof.stages.recipes import (
    GRADING,
    REWARDING,
    AnyModel,
    BaselineRecipe,
    ChooseRecipe,
    CodeRecipe,
    Decoding,
    EvalRecipe,
    GateRecipe,
    JudgeRecipe,
    PassAt,
    Prompting,
    Recipe,
    Runtime,
    Split,
    TeachRecipe,
    Tree,
    TrialRecipe,
)
from tuneproof.stages.scores import Seen
from tuneproof.stages.stage import (
    BaselineStage,
    ChooseStage,
    DataStage,
    EvalStage,
    InferenceStage,
    SamplingStage,
    ScoringStage,
    Stage,
    TrialStage,
)
from tuneproof.stages.store import Store
from tuneproof.storage import digest
from tuneproof.tasks.judge import JUDGE
from tuneproof.tasks.judge_trial import MOST_ITEMS
from tuneproof.tasks.prompt_recipe import PromptRecipe, Shots

WORKERS = "tuneproof.workers"
Scoring = TypeVar("Scoring", bound=ScoringStage)
Inferring = TypeVar("Inferring", bound=InferenceStage)


def fingerprint_of(stage: Stage | None) -> str | None:
    return stage.recipe.fingerprint if stage else None


def paths_of(**roles: Path | Stage | None) -> dict[str, Path]:
    return {role: held if isinstance(held, Path) else held.folder for role, held in roles.items() if held}


class _SharedFields(TypedDict):
    """The fields that the recipes of evaluations, gates and teachers share."""

    code: str
    model: AnyModel
    train: str | None
    data: str
    max_new_tokens: int
    prompting: Prompting
    decoding: Decoding
    runtime: Runtime


class _Sampling(NamedTuple):
    """A stage that samples without training, as far as it can be built without knowing its kind."""

    fields: _SharedFields
    worker: str
    scorers: list[CodeRecipe]
    inputs: dict[str, Path]
    files: dict[str, Path]
    placement: Placement
    other_model: LocatedModel | None


class Builder:
    """Recipes name a data stage by its examples, however they were read, and any other stage by its fingerprint."""

    def __init__(
        self, pipeline: Pipeline, resolver: Resolver, store: Store, placer: Placer, variants: Variants
    ) -> None:
        self.pipeline, self.resolver, self.store, self.placer = pipeline, resolver, store, placer
        self.importer = Importer(pipeline, resolver, store)
        self.trials: dict[tuple[str, JudgeRecipe], TrialStage] = {}
        """By task, the trial of each judge that a stage built so far waits for."""

        @cache
        def read() -> dict[str, dict[str, DataStage]]:
            """Read the data at the first need of it, so that a misspelt grader is refused at once."""
            return {name: data_stages(splits, store) for name, splits in splits_by_task(pipeline, variants, resolver)}

        def golds_of(task: str) -> DataStage:
            return read()[task]["train" if pipeline.tasks[task].train else "test"]

        self.code = {
            name: TaskCode(name, task, resolver, partial(golds_of, name), store.root)
            for name, task in pipeline.tasks.items()
        }
        self.splits = read()

    def evaluate(
        self, label: Label, train: Stage | None, split: Split, when: Conditions, teacher: LocatedModel | None = None
    ) -> EvalStage:
        """Build an eval stage. A `teacher` is scored in the place of the pipeline's model."""
        sampling = self._sampling(label, "evaluate", split, train=train, other_model=teacher)
        return self._evaluation(label, split, when, sampling)

    def compete(
        self, label: Label, run: Competitor, split: Split, when: Conditions, is_candidate: bool = False
    ) -> EvalStage:
        """Build the eval stage of a run that trains nothing. Candidates are compared item by item, so they get all."""
        data, imported = self.splits[label.task][split], None
        parts = [] if is_candidate else self.trained_elsewhere(label, run)
        if isinstance(run, ImportRun):
            imported = self.importer.locate(label, run)
            model = None if imported.model and imported.model.model == self._model(label).model else imported.model
            run = self.importer.as_served(label, run, data)
        else:
            assert isinstance(run, PromptRun)
            model = self._own_model(label, run)
        if run.system is not None and data.outline.has_items_in_system_messages:
            why = f"it would replace the system messages, which hold the items of tasks.{label.task}. Use `template`."
            raise self.resolver.error(f"runs.{label.run}.system", why)
        is_adapter, prompt = bool(imported and imported.adapter), self._prompt(label, run)
        module = "imported" if is_adapter else "evaluate"
        sampling = self._sampling(label, module, split, other_model=model, prompted=run, imported=imported)
        asked = None if is_adapter and prompt == PromptRecipe() else prompt
        return self._evaluation(label, split, when, sampling, asked, imported, self.importer.seen(label, parts, data))

    def trained_elsewhere(self, label: Label, run: Competitor) -> list[Foreign]:
        """Return the parts of a run's model that were: what it imports, and a base that is a merged export."""
        key = f"runs.{label.run}.model"
        if isinstance(run, ImportRun):
            imported = self.importer.locate(label, run)
            base = self.importer.export_in(imported.model or self._model(label), key) if imported.adapter else None
            return [imported.foreign, base] if base else [imported.foreign]
        assert isinstance(run, PromptRun)
        export = self.importer.export_in(self._own_model(label, run), key)
        return [export] if export else []

    def _own_model(self, label: Label, run: PromptRun) -> LocatedModel | None:
        return locate_model(run.model, f"runs.{label.run}.model", self.resolver) if run.model else None

    def _prompt(self, label: Label, run: PromptRun) -> PromptRecipe:
        shots = self._shots(label, run) if run.shots else None
        return PromptRecipe(shots=shots, system=run.system, template=run.template, prefill=run.prefill)

    def _shots(self, label: Label, run: PromptRun) -> Shots:
        data, count = self.splits[label.task]["train"], run.shots
        if count > (size := data.outline.items(any_pools_references([self.code[label.task].grader]))):
            why = f"tasks.{label.task} has only {size} training examples. Lower it."
            raise self.resolver.error(f"runs.{label.run}.shots", why)
        return Shots(count=count, seed=label.seed if run.shots_by == "seed" else None, data=data.recipe.examples)

    def _evaluation(
        self,
        label: Label,
        split: Split,
        when: Conditions,
        sampling: _Sampling,
        prompt: PromptRecipe | None = None,
        imported: Imported | None = None,
        seen: Seen | None = None,
    ) -> EvalStage:
        task = self.pipeline.tasks[label.task]
        recipe = EvalRecipe(
            grader=self.code[label.task].grader,
            metric=task.metric,
            per_class=task.per_class,
            tree=Tree(width=task.tree_width, temperature=task.pass_temperature) if task.tree_width > 1 else None,
            pass_at=PassAt(k=tuple(sorted(task.pass_at)), temperature=task.pass_temperature) if task.pass_at else None,
            prompt=prompt,
            imported=imported.content if imported else None,
            merged_from=imported.merged_from if imported else None,
            seen=digest(seen.plain()) if seen else None,
            **sampling.fields,
        )
        if not ("subject" in sampling.inputs or (prompt and prompt.shots and prompt.shots.seed is not None)):
            label = label.replace(seed=None)  # All seeds share an untrained model, unless they draw its shots.
        stage = self._inference(EvalStage, recipe, label.replace(split=split), when, sampling)
        return stage.replace(seen=seen) if seen else stage

    def _sampling(
        self,
        label: Label,
        module: str,
        split: str,
        rewards: Sequence[CodeRecipe] = (),
        train: Stage | None = None,
        other_model: LocatedModel | None = None,
        prompted: PromptRun | None = None,
        imported: Imported | None = None,
        unlabelled: str | None = None,
    ) -> _Sampling:
        """Place a stage that samples on a split. Without `rewards`, the task's grader scores it.

        Its model has the adapter of `train`, or one that is `imported`. It reads the split `unlabelled` too.
        """
        code, splits, worker = self.code[label.task], self.splits[label.task], f"{WORKERS}.stages.{module}"
        model = other_model or self._model(label)
        prompting, decoding = prompting_of(code, model.folder, rewards), decoding_of(code)
        if prompted:
            prompting, decoding = as_prompted(code, f"runs.{label.run}", prompted, prompting)
        scorers = [*(rewards or [code.grader]), *code.responders]
        extras = libraries(scorers, bool(decoding.constraint))
        weights, adapter = (imported.weights, imported.adapter) if imported else (None, None)
        runtime, placement = self.placer.inference(
            label, code.located(*scorers).values(), extras, other_model, may_use_vllm=not imported, weights=weights
        )
        if decoding.constraint and runtime.sampler == "vllm":
            placement = placement.replace(vllm_needs=placement.vllm_needs.replace(has_constraint=True))
        fields = _SharedFields(
            code=code_identity(worker),
            model=model.model,
            train=fingerprint_of(train),
            data=splits[split].recipe.examples,
            max_new_tokens=(prompted.max_new_tokens if prompted else None) or code.task.max_new_tokens,
            prompting=prompting,
            decoding=decoding,
            runtime=runtime,
        )
        inputs = paths_of(
            data=splits[split],
            unlabelled=splits.get(unlabelled or ""),
            subject=train,
            shots=splits["train"] if prompted and prompted.shots else None,
        )
        files = paths_of(model=model.folder, adapter=adapter)
        return _Sampling(fields, worker, scorers, inputs, files, placement, other_model)

    def _inference(
        self,
        kind: type[Inferring],
        recipe: EvalRecipe | TeachRecipe | GateRecipe,
        label: Label,
        when: Conditions,
        sampling: _Sampling,
    ) -> Inferring:
        stage = kind(
            recipe=recipe,
            label=label,
            folder=self._folder(recipe, label),
            worker=sampling.worker,
            inputs=sampling.inputs,
            files=sampling.files,
            when=when,
            placement=sampling.placement,
            server=sampling.other_model.server if sampling.other_model else None,
            has_other_model=sampling.other_model is not None,
        )
        return self._with_scorers(stage, sampling.scorers)

    def baseline(self, label: Label) -> BaselineStage:
        code, splits, worker = self.code[label.task], self.splits[label.task], f"{WORKERS}.stages.baseline"
        data, answers, judge = splits[self.pipeline.evaluate_on], splits["train"], code.grader.judge
        extras = libraries([code.grader]) + (["scikit-learn"] if label.run == "words" else [])
        runtime, placement = self.placer.judging(label, judge, extras) if judge else (None, Placement())
        recipe = BaselineRecipe(
            code=code_identity(worker),
            level=label.run,
            data=data.recipe.examples,
            answers=answers.recipe.examples,
            grader=code.grader,
            metric=code.task.metric,
            per_class=code.task.per_class,
            software={} if judge else software.own_versions(extras),
            runtime=runtime,
        )
        stage = BaselineStage(
            recipe=recipe,
            label=label,
            folder=self._folder(recipe, label),
            worker=worker,
            inputs=paths_of(data=data, answers=answers),
            placement=placement,
        )
        return self._with_scorers(stage, [code.grader])

    def _trial(self, task: str, judge: JudgeRecipe) -> TrialStage:
        """Build a judge's trial, on the split that is scored. If that is small, training examples fill it up."""
        if (task, judge) in self.trials:
            return self.trials[task, judge]
        label = Label(task=task, run=GRADING if judge == self.code[task].grader.judge else REWARDING)
        data, worker = self.splits[task][self.pipeline.evaluate_on], f"{WORKERS}.stages.trial"
        more = self.splits[task].get("train") if data.outline.size < MOST_ITEMS else None
        runtime, placement = self.placer.judging(label, judge, [])
        recipe = TrialRecipe(
            code=code_identity(worker),
            grader=CodeRecipe(name=JUDGE, judge=judge),
            data=data.recipe.examples,
            more_data=more.recipe.examples if more else None,
            runtime=runtime,
        )
        stage = TrialStage(
            recipe=recipe,
            label=label,
            folder=self._folder(recipe, label),
            worker=worker,
            inputs=paths_of(data=data, more_data=more),
            placement=placement,
        )
        self.trials[task, judge] = self._with_scorers(stage, [])
        return self.trials[task, judge]

    def choose(self, label: Label, candidates: Sequence[PlannedRun], when: Conditions) -> ChooseStage:
        """Build the stage that picks a sweep's winner. The `candidates` are scored on validation."""
        scored = [[(fingerprint_of(run.prove), run.eval.recipe.fingerprint)] for run in candidates]
        evaluations = [(run.eval.folder, run.eval.when) for run in candidates]
        worker = f"{WORKERS}.stages.choose"
        recipe = ChooseRecipe(code=code_identity(worker), candidates=scored)
        folder = self._folder(recipe, label)
        return ChooseStage(recipe=recipe, label=label, folder=folder, worker=worker, when=when, candidates=evaluations)

    def _model(self, label: Label) -> LocatedModel:
        return LocatedModel(*self.resolver.model("model", str(label.model)))

    def _folder(self, recipe: Recipe, label: Label) -> Path:
        return self.store.place(recipe.kind, label, recipe.fingerprint)

    def _with_scorers(self, stage: Scoring, scorers: Sequence[CodeRecipe]) -> Scoring:
        """Tell the stage where to find the user's code, the task's target, each judge with its trial, and replies."""
        code = self.code[stage.label.task]
        if isinstance(stage, SamplingStage) and stage.recipe.prompting.target and code.target:
            stage = stage.replace(files=stage.files | code.target.files, target_server=code.target.server)
        if isinstance(stage, SamplingStage):
            server, target = (
                each and each.used_by(stage.folder, self.store.root) for each in (stage.server, stage.target_server)
            )
            stage = stage.replace(server=server, target_server=target)
        located = code.located(*scorers)
        if stage.image:  # An image has its own packages, and does not see the host's.
            located = {key: user_code.replace(package_files={}) for key, user_code in located.items()}
        inputs, files, judges = dict(stage.inputs), dict(stage.files), {}
        for role, judge in stage.recipe.judges.items():
            trial = stage.folder
            if not isinstance(stage, TrialStage):
                trial = inputs[f"{role} trial"] = self._trial(stage.label.task, judge).folder
            files |= paths_of(**{role: code.judges[judge].model.folder})
            judges[role] = code.judges[judge].access(role, stage.folder, trial)
        return stage.replace(inputs=inputs, files=files, code=located, judges=judges, time_limit=code.task.time_limit)

"""Builds one stage of each kind, for expansion.py. This is where it is decided what goes into a fingerprint."""

from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple, TypedDict, TypeVar

from tuneproof.config.competitors import Competitor, ImportRun, PromptRun
from tuneproof.config.consistency import Variants
from tuneproof.config.pipeline import BASE, Pipeline
from tuneproof.methods.spec import RewardRun, RewardSettings, Run, TrainingSettings
from tuneproof.planning.data_stages import data_stages
from tuneproof.planning.placement.placer import Placer, gpu_layout
from tuneproof.planning.plan import PlannedRun
from tuneproof.planning.recipe_parts import (
    any_pools_references,
    as_prompted,
    decoding_of,
    libraries,
    lora_of,
    prompting_of,
    settings_of,
    validation_of,
)
from tuneproof.planning.resolve.golds import GoldCheck
from tuneproof.planning.resolve.resolver import LocatedModel, Resolver, locate_adapter, locate_model, locate_teacher
from tuneproof.planning.resolve.sources import UNLABELLED, splits_by_task, training_split
from tuneproof.planning.resolve.task_code import TaskCode
from tuneproof.runtime import software
from tuneproof.runtime.backends import BACKENDS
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
    Component,
    Decoding,
    Draw,
    EvalRecipe,
    GateRecipe,
    JudgeRecipe,
    PassAt,
    Prompting,
    ProveRecipe,
    Recipe,
    Runtime,
    Split,
    TeacherRecipe,
    TeachRecipe,
    TrainRecipe,
    Tree,
    TrialRecipe,
)
from tuneproof.stages.stage import (
    BaselineStage,
    ChooseStage,
    DataStage,
    EvalStage,
    GateStage,
    InferenceStage,
    ProveStage,
    SamplingStage,
    ScoringStage,
    Stage,
    TeachStage,
    TrainStage,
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


def _fingerprint(stage: Stage | None) -> str | None:
    return stage.recipe.fingerprint if stage else None


def _paths(**roles: Path | Stage | None) -> dict[str, Path]:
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


class _Prompts(NamedTuple):
    """The keys of the splits that a run trains on. If it has only unlabelled prompts, the two are the same."""

    split: str
    unlabelled: str | None


class _Teacher(NamedTuple):
    """A run's teacher: a model, with the adapter of a training or with the prompt of a prompted run."""

    model: LocatedModel
    train: TrainStage | None = None
    prompted: PromptRun | None = None
    prompt: PromptRecipe | None = None

    def recipe(self) -> TeacherRecipe:
        thinking = self.prompted.thinking if self.prompted else None
        return TeacherRecipe(
            model=self.model.model, train=_fingerprint(self.train), prompt=self.prompt, thinking=thinking
        )


class Builder:
    """Recipes name a data stage by its examples, however they were read, and any other stage by its fingerprint."""

    def __init__(
        self, pipeline: Pipeline, resolver: Resolver, store: Store, placer: Placer, variants: Variants
    ) -> None:
        self.pipeline, self.resolver, self.store, self.placer = pipeline, resolver, store, placer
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
        self._golds = {
            name: GoldCheck(self.code[name], golds_of(name), splits[UNLABELLED])
            for name, splits in self.splits.items()
            if UNLABELLED in splits
        }
        for task in self._golds:
            self._require_a_use_of_unlabelled(task, variants)

    def _require_a_use_of_unlabelled(self, task: str, variants: Variants) -> None:
        key, table = f"tasks.{task}.unlabelled", self.pipeline.tasks[task]
        if (table.environment or table.under_test) and self._golds[task].has_golds:
            why = "the task's environment or target is given each row's answer, which these prompts lack. Remove it."
            raise self.resolver.error(key, why)
        names = [name for name in self.pipeline.trainings if task in self.pipeline.tasks_of(name)]
        runs = [(Label(task=task, run=name), run) for name in names for run in variants[name].values()]
        if not any(isinstance(run, Run) and self._can_use_unlabelled(label, run) for label, run in runs):
            why = (
                "no run can use it. Add one with a `teacher`, or one whose reward needs no answer, or remove this key."
            )
            raise self.resolver.error(key, why)

    def _can_use_unlabelled(self, label: Label, run: Run) -> bool:
        if label.task not in self._golds or run.train or not (run.samples or run.demonstration_settings()):
            return False
        return bool(run.named_teacher) or not any(map(self._golds[label.task].needs_gold, self._reward(label, run)[1]))

    def _prompts(self, label: Label, run: Run) -> _Prompts:
        split, unlabelled = training_split(run), UNLABELLED if self._can_use_unlabelled(label, run) else None
        if split in self.splits[label.task]:
            return _Prompts(split, unlabelled)
        if not unlabelled:
            why = f"it needs answers, and tasks.{label.task} has only `unlabelled` prompts. Give that a `train` source."
            raise self.resolver.error(f"runs.{label.run}", why)
        return _Prompts(unlabelled, unlabelled)

    def _data(self, label: Label, prompts: _Prompts) -> list[DataStage]:
        return [self.splits[label.task][key] for key in dict.fromkeys(prompts) if key]

    def _settings(self, label: Label, run: Run, pools_references: bool) -> TrainingSettings:
        data = self._data(label, self._prompts(label, run))
        return settings_of(run, f"runs.{label.run}", data, pools_references, self.resolver)

    def train(
        self,
        label: Label,
        run: Run,
        parent: TrainStage | None,
        taught_by: TeachStage | PlannedRun | None,
        when: Conditions,
        compared: tuple[Path, ...],
    ) -> TrainStage:
        """Build a train stage. It is `taught_by` its demonstrations, or by the run that its `teacher` names."""
        code, splits, key = self.code[label.task], self.splits[label.task], f"runs.{label.run}"
        prompts, model = self._prompts(label, run), self._model(label)
        data, unlabelled = splits[prompts.split], splits.get(prompts.unlabelled or "")
        written, teacher = (
            (taught_by, None) if isinstance(taught_by, TeachStage) else (None, self._teacher(label, run, taught_by))
        )
        if teacher and teacher.prompted:  # Where it runs depends on the teacher's model.
            run = run.taught_by(teacher.prompted.model or BASE)
        scorers: list[CodeRecipe]
        reward, scorers = self._reward(label, run) if isinstance(run, RewardSettings) and run.samples else (None, [])
        prompting = prompting_of(code, model.folder, scorers, run.samples)
        settings = self._settings(label, run, prompting.pools_references)
        held_out = splits["validation"] if run.evaluate_every or run.keep == "best" else None
        scorers = [*scorers, *([code.grader] if held_out else []), *code.responders]
        extras = libraries(scorers, bool(code.constraint and (run.samples or held_out)))
        lora = lora_of(run, key, parent, self.resolver)
        runtime, placement = self.placer.training(label, run, lora, code.located(*scorers).values(), extras)
        worker = f"{WORKERS}.{run.backend}.{run.method}"
        recipe = TrainRecipe(
            code=code_identity(worker),
            backend=run.backend,
            layout=gpu_layout(run),
            model=model.model,
            parent=_fingerprint(parent),
            data=data.recipe.examples,
            seed=label.seed,
            settings=settings,
            teacher=teacher.recipe() if teacher else None,
            demonstrations=_fingerprint(written),
            unlabelled=unlabelled.recipe.examples if unlabelled and not written else None,
            lora=lora,
            max_new_tokens=code.task.max_new_tokens if run.samples else None,
            prompting=prompting,
            decoding=decoding_of(code) if run.samples else None,
            reward=reward,
            validation=validation_of(run, settings.steps, code, model, held_out, runtime) if held_out else None,
            runtime=runtime,
        )
        stage = TrainStage(
            recipe=recipe,
            label=label,
            folder=self._folder(recipe, label),
            worker=worker,
            inputs=_paths(
                data=data,
                unlabelled=unlabelled,
                parent=parent,
                teacher=teacher.train if teacher else None,
                shots=splits["train"] if teacher and teacher.prompt and teacher.prompt.shots else None,
                demonstrations=written,
                validation=held_out,
            ),
            files=_paths(model=model.folder, teacher=teacher.model.folder if teacher else None),
            when=when,
            placement=placement,
            server=teacher.model.server if teacher else None,
            compared=compared,
            save_every=run.save_every,
            report_to=self.pipeline.report_to,
            ray_address=self.pipeline.ray_address if BACKENDS[run.backend].runs_on_ray else None,
        )
        if code.grader.judge:  # A grader that fails its trial could not score the result, so the training waits for it.
            trial = self._trial(label.task, code.grader.judge)
            stage = stage.replace(inputs=stage.inputs | {f"{GRADING} trial": trial.folder})
        return self._with_scorers(stage, scorers)

    def _reward(self, label: Label, run: Run) -> tuple[CodeRecipe | tuple[Component, ...], list[CodeRecipe]]:
        code, own = self.code[label.task], run.reward if isinstance(run, RewardRun) else None
        reward = code.reward(f"runs.{label.run}.reward", own or code.task.reward or code.task.grader)
        return reward, [part.scorer for part in reward] if isinstance(reward, tuple) else [reward]

    def prove(self, train: TrainStage) -> ProveStage:
        label, code, worker = train.label, self.code[train.label.task], f"{WORKERS}.stages.prove"
        # It is placed with its evaluation, because they share a process.
        runtime, placement = self.placer.inference(label, code.located(code.grader, *code.responders).values(), [])
        recipe = ProveRecipe(
            code=code_identity(worker),
            model=train.recipe.model,
            train=train.recipe.fingerprint,
            thresholds=self.pipeline.proof,
            runtime=runtime,
            engine=digest([code_identity(f"{WORKERS}.rollouts.engine"), runtime.plain()]),
        )
        return ProveStage(
            recipe=recipe,
            label=label,
            folder=self._folder(recipe, label),
            worker=worker,
            inputs=_paths(subject=train),
            files=_paths(model=self._model(label).folder),
            when=train.when,
            placement=placement,
        )

    def evaluate(
        self, label: Label, train: Stage | None, split: Split, when: Conditions, teacher: LocatedModel | None = None
    ) -> EvalStage:
        """Build an eval stage. A `teacher` is scored in the place of the pipeline's model."""
        sampling = self._sampling(label, "evaluate", split, train=train, other_model=teacher)
        return self._evaluation(label, split, when, sampling)

    def compete(self, label: Label, run: Competitor, split: Split, when: Conditions) -> EvalStage:
        """Build the eval stage of a run that trains nothing."""
        key, splits = f"runs.{label.run}", self.splits[label.task]
        if isinstance(run, ImportRun):
            adapter, content = locate_adapter(run.adapter, f"{key}.adapter", self.resolver)
            sampling = self._sampling(label, "imported", split, adapter=adapter)
            return self._evaluation(label, split, when, sampling, imported=content)
        assert isinstance(run, PromptRun)
        if run.system is not None and splits[split].outline.has_items_in_system_messages:
            why = f"it would replace the system messages, which hold the items of tasks.{label.task}. Use `template`."
            raise self.resolver.error(f"{key}.system", why)
        sampling = self._sampling(label, "evaluate", split, other_model=self._own_model(label, run), prompted=run)
        return self._evaluation(label, split, when, sampling, prompt=self._prompt(label, run))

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
        imported: str | None = None,
    ) -> EvalStage:
        task = self.pipeline.tasks[label.task]
        recipe = EvalRecipe(
            grader=self.code[label.task].grader,
            metric=task.metric,
            per_class=task.per_class,
            tree=Tree(width=task.tree_width, temperature=task.pass_temperature) if task.tree_width > 1 else None,
            pass_at=PassAt(k=tuple(sorted(task.pass_at)), temperature=task.pass_temperature) if task.pass_at else None,
            prompt=prompt,
            imported=imported,
            **sampling.fields,
        )
        if not ("subject" in sampling.inputs or (prompt and prompt.shots and prompt.shots.seed is not None)):
            label = label.replace(seed=None)  # All seeds share an untrained model, unless they draw its shots.
        return self._inference(EvalStage, recipe, label.replace(split=split), when, sampling)

    def teacher(self, label: Label, run: Run) -> LocatedModel | None:
        named = run.named_teacher
        return locate_teacher(named, label, self.pipeline, self.resolver) if named else None

    def _teacher(self, label: Label, run: Run, planned: PlannedRun | None) -> _Teacher | None:
        """Return the run's teacher. `planned` is that, if it is a run of the pipeline."""
        if planned and planned.prompted:
            model = self._own_model(planned.label, planned.prompted) or self._model(label)
            return _Teacher(model, prompted=planned.prompted, prompt=self._prompt(planned.label, planned.prompted))
        located = self.teacher(label, run)
        return _Teacher(located, planned.train if planned else None) if located else None

    def demonstrations(self, label: Label, run: Run, planned: PlannedRun | None, when: Conditions) -> TeachStage:
        """Build the stage in which a teacher writes the run's data. It depends on no seed but the teacher's."""
        asked, teacher = run.demonstration_settings(), self._teacher(label, run, planned)
        assert asked and teacher
        code, prompts, prompted = self.code[label.task], self._prompts(label, run), teacher.prompted
        sampling = self._sampling(
            label,
            "demonstrate",
            prompts.split,
            train=teacher.train,
            other_model=None if prompted and not prompted.model else teacher.model,
            prompted=prompted,
            unlabelled=prompts.unlabelled,
        )
        pools = sampling.fields["prompting"].pools_references
        wanted, there = self._prompts_wanted(label, run, pools)
        # Any other teacher attempts every prompt, so that runs of any length share its work.
        is_drawn = (prompted or prompts.unlabelled) and wanted < there
        recipe = TeachRecipe(
            attempts=asked.attempts,
            temperature=asked.temperature,
            grader=code.grader,
            prompt=teacher.prompt,
            draw=Draw(seed=0, count=wanted) if is_drawn else None,
            unlabelled=self._examples(label, prompts.unlabelled),
            keeps_unverified=bool(prompts.unlabelled) and self._golds[label.task].needs_gold(code.grader),
            **sampling.fields,
        )
        return self._inference(TeachStage, recipe, label.replace(seed=planned and planned.label.seed), when, sampling)

    def own_demonstrations(
        self, label: Label, run: Run, done: int, policy: TrainStage | None, when: Conditions
    ) -> TeachStage:
        """Build the stage in which a run writes its own data, after `done` rounds. Each round takes further prompts."""
        asked, prompts, (reward, scorers) = (
            run.demonstration_settings(),
            self._prompts(label, run),
            self._reward(label, run),
        )
        assert asked and label.seed is not None
        sampling = self._sampling(label, "self_teach", prompts.split, scorers, policy, unlabelled=prompts.unlabelled)
        count = min(self._prompts_wanted(label, run, sampling.fields["prompting"].pools_references))
        recipe = TeachRecipe(
            attempts=asked.attempts,
            temperature=asked.temperature,
            grader=None,
            reward=reward,
            draw=Draw(seed=label.seed, count=count, skipped=done * count),
            unlabelled=self._examples(label, prompts.unlabelled),
            **sampling.fields,
        )
        return self._inference(TeachStage, recipe, label, when, sampling)

    def _prompts_wanted(self, label: Label, run: Run, pools_references: bool) -> tuple[int, int]:
        """Return how many prompts the run's training can use, and how many there are."""
        settings, data = self._settings(label, run, pools_references), self._data(label, self._prompts(label, run))
        return settings.steps * settings.batch_size, sum(each.outline.items(pools_references) for each in data)

    def _examples(self, label: Label, split: str | None) -> str | None:
        return self.splits[label.task][split].recipe.examples if split else None

    def gate(self, label: Label, run: Run, parent: Stage | None, when: Conditions) -> GateStage:
        asked, (reward, scorers) = run.gate_settings(), self._reward(label, run)
        assert asked
        sampling = self._sampling(label, "gate", self._prompts(label, run).split, scorers, train=parent)
        recipe = GateRecipe(
            prompts=asked.prompts,
            group_size=asked.group_size,
            temperature=asked.temperature,
            reward=reward,
            **sampling.fields,
        )
        # It depends on no seed but that of the adapter that it samples.
        return self._inference(GateStage, recipe, label.replace(seed=parent and parent.label.seed), when, sampling)

    def _sampling(
        self,
        label: Label,
        module: str,
        split: str,
        rewards: Sequence[CodeRecipe] = (),
        train: Stage | None = None,
        other_model: LocatedModel | None = None,
        prompted: PromptRun | None = None,
        adapter: Path | None = None,
        unlabelled: str | None = None,
    ) -> _Sampling:
        """Place a stage that samples on a split. Without `rewards`, the task's grader scores it.

        Its model has the adapter of `train`, or the imported `adapter`. It reads the split `unlabelled` too.
        """
        code, splits, worker = self.code[label.task], self.splits[label.task], f"{WORKERS}.stages.{module}"
        model = other_model or self._model(label)
        prompting, decoding = prompting_of(code, model.folder, rewards), decoding_of(code)
        if prompted:
            prompting, decoding = as_prompted(code, f"runs.{label.run}", prompted, prompting)
        scorers = [*(rewards or [code.grader]), *code.responders]
        extras = libraries(scorers, bool(decoding.constraint))
        runtime, placement = self.placer.inference(
            label, code.located(*scorers).values(), extras, other_model, may_use_vllm=not adapter
        )
        if decoding.constraint and runtime.sampler == "vllm":
            placement = placement.replace(vllm_needs=placement.vllm_needs.replace(has_constraint=True))
        fields = _SharedFields(
            code=code_identity(worker),
            model=model.model,
            train=_fingerprint(train),
            data=splits[split].recipe.examples,
            max_new_tokens=(prompted.max_new_tokens if prompted else None) or code.task.max_new_tokens,
            prompting=prompting,
            decoding=decoding,
            runtime=runtime,
        )
        inputs = _paths(
            data=splits[split],
            unlabelled=splits.get(unlabelled or ""),
            subject=train,
            shots=splits["train"] if prompted and prompted.shots else None,
        )
        files = _paths(model=model.folder, adapter=adapter)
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
            inputs=_paths(data=data, answers=answers),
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
            inputs=_paths(data=data, more_data=more),
            placement=placement,
        )
        self.trials[task, judge] = self._with_scorers(stage, [])
        return self.trials[task, judge]

    def choose(self, label: Label, candidates: Sequence[PlannedRun], when: Conditions) -> ChooseStage:
        """Build the stage that picks a sweep's winner. The `candidates` are scored on validation."""
        scored = [[(_fingerprint(run.prove), run.eval.recipe.fingerprint)] for run in candidates]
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
            files |= _paths(**{role: code.judges[judge].model.folder})
            judges[role] = code.judges[judge].access(role, stage.folder, trial)
        return stage.replace(inputs=inputs, files=files, code=located, judges=judges, time_limit=code.task.time_limit)

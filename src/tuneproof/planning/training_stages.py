"""Builds the stages of a run that trains, for seeding.py: its gate or demonstrations, its training and its proof."""

from pathlib import Path
from typing import NamedTuple

from tuneproof.config.competitors import PromptRun
from tuneproof.config.consistency import Variants
from tuneproof.config.pipeline import BASE, Pipeline
from tuneproof.methods.spec import RewardRun, RewardSettings, Run, TrainingSettings
from tuneproof.planning.building import WORKERS, Builder, fingerprint_of, paths_of
from tuneproof.planning.placement.placer import Placer, gpu_layout
from tuneproof.planning.plan import PlannedRun
from tuneproof.planning.recipe_parts import (
    decoding_of,
    libraries,
    lora_of,
    prompting_of,
    settings_of,
    validation_of,
)
from tuneproof.planning.resolve.golds import GoldCheck
from tuneproof.planning.resolve.resolver import LocatedModel, Resolver, locate_teacher
from tuneproof.planning.resolve.sources import UNLABELLED, training_split
from tuneproof.runtime.backends import BACKENDS
from tuneproof.stages.code_lock import code_identity
from tuneproof.stages.conditions import Conditions
from tuneproof.stages.receipts import Label
from tuneproof.stages.recipes import (
    GRADING,
    CodeRecipe,
    Component,
    Draw,
    GateRecipe,
    ProveRecipe,
    TeacherRecipe,
    TeachRecipe,
    TrainRecipe,
)
from tuneproof.stages.stage import (
    DataStage,
    GateStage,
    ProveStage,
    Stage,
    TeachStage,
    TrainStage,
)
from tuneproof.stages.store import Store
from tuneproof.storage import digest
from tuneproof.tasks.prompt_recipe import PromptRecipe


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
            model=self.model.model, train=fingerprint_of(self.train), prompt=self.prompt, thinking=thinking
        )


class TrainingBuilder(Builder):
    def __init__(
        self, pipeline: Pipeline, resolver: Resolver, store: Store, placer: Placer, variants: Variants
    ) -> None:
        super().__init__(pipeline, resolver, store, placer, variants)
        self._golds = {
            name: GoldCheck(
                self.code[name],
                self.splits[name]["train" if pipeline.tasks[name].train else "test"],
                splits[UNLABELLED],
            )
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
            parent=fingerprint_of(parent),
            data=data.recipe.examples,
            seed=label.seed,
            settings=settings,
            teacher=teacher.recipe() if teacher else None,
            demonstrations=fingerprint_of(written),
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
            inputs=paths_of(
                data=data,
                unlabelled=unlabelled,
                parent=parent,
                teacher=teacher.train if teacher else None,
                shots=splits["train"] if teacher and teacher.prompt and teacher.prompt.shots else None,
                demonstrations=written,
                validation=held_out,
            ),
            files=paths_of(model=model.folder, teacher=teacher.model.folder if teacher else None),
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
            inputs=paths_of(subject=train),
            files=paths_of(model=self._model(label).folder),
            when=train.when,
            placement=placement,
        )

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

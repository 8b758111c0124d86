"""Enters the runs of one model on one task in a race, for racing.py: what each leaves open, and what it may take."""

import json
import math
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tuneproof.config.competitors import PromptRun
from tuneproof.config.pipeline import AnyRun
from tuneproof.config.tuned_keys import tunes_rate, tunes_shots, tunes_steps
from tuneproof.methods.spec import Run
from tuneproof.planning.checks.tokens import tokens_of
from tuneproof.planning.estimates import START_SECONDS, Estimator
from tuneproof.planning.plan import PlannedRun
from tuneproof.settings import MOST_STEPS
from tuneproof.stages.race import Candidate, Entrant, Pace, Variant
from tuneproof.stages.stage import EvalStage, Stage, TeachStage
from tuneproof.tuning.rates import prior_rate

SHOTS = {"similarity": (2, 4, 8, 16), "seed": (16, 0, 4, 64)}
"""The numbers of shots that a race tries, the first of them in any case. Similar shots help most, but cost far more,
because they are read anew for each item."""
USUAL_CONTEXT, TOKENS_PER_SHOT, SPARE_ROOM = 8192, 16, 1.25
SHORTEST, SHORTEST_WITH_SAMPLES = 8, 4
"""The steps of a run's first candidate."""
MOST_EPOCHS = 10
PRICED_STEPS = 1024
"""A step is estimated from a training of this length, in which the start-up hardly counts."""
UNKNOWN_SECONDS = 30
"""The guess for a stage of which nothing is known, such as the scoring of a served model."""


def grows_with_steps(stage: Stage | None) -> bool:
    """Return whether the stage writes only as many demonstrations as its training will use."""
    return isinstance(stage, TeachStage) and bool(stage.recipe.draw or stage.prompt or "unlabelled" in stage.inputs)


class Option(NamedTuple):
    """A variant in terms of the pipeline file."""

    listed: str | None
    """The name of its values among those that the run lists."""
    table: AnyRun
    added: dict[str, Any]
    """The shots that the race has added."""
    is_optional: bool = False


class Entry(NamedTuple):
    """One run in a race."""

    entrant: Entrant
    options: dict[str, Option]

    def values(self, candidate: Candidate) -> dict[str, Any]:
        """Return the keys that the race sets in the run's table, to make it this candidate."""
        entrant, (_, table, added, _) = self.entrant, self.options[candidate.variant]
        if not isinstance(table, Run):
            return added
        values: dict[str, Any] = {"learning_rate": candidate.rate} if candidate.rate else {}
        if candidate.steps != entrant.variants[candidate.variant].steps:
            values["steps"] = candidate.steps
        is_cut_short = not (entrant.is_whole or candidate.is_final)
        if "schedule" not in table.model_fields_set and (values or len(self.options) > 1):
            values["schedule"] = "constant" if is_cut_short else "wsd"
        return values

    def table(self, candidate: Candidate) -> AnyRun:
        table, values = self.options[candidate.variant].table, self.values(candidate)
        if isinstance(table, Run) and not (self.entrant.is_whole or candidate.is_final):
            values |= {"epochs": None, "evaluate_every": None, "keep": "last"}
        return table.replace(**values)

    def name(self, candidate: Candidate) -> str | None:
        """Spell out the candidate's values, as a sweep's are."""
        tuned = {key: value for key, value in self.values(candidate).items() if key in ("learning_rate", "steps")}
        return _spelt_out(candidate.variant, tuned) or None


def _spelt_out(listed: str | None, values: dict[str, Any]) -> str:
    return ", ".join(filter(None, [listed, *(f"{key} = {json.dumps(value)}" for key, value in values.items())]))


class Stages(NamedTuple):
    """One seed of a table, built only to be estimated."""

    validated: PlannedRun
    tests: list[Stage]
    """Its evaluations when the race is over."""


class Registrar:
    """Makes entries. `build` returns one seed of a run with the given table, and `shots` is the split of the shots."""

    def __init__(self, build: Callable[[str, AnyRun], Stages], estimator: Estimator, shots: Path | None) -> None:
        self._build, self._estimator, self._surveys, self._shots = build, estimator, estimator.surveys, shots

    def enter(self, name: str, tables: Mapping[str | None, AnyRun], seeds: list[int], ancestors: list[str]) -> Entry:
        options = {listed or "": Option(listed, table, {}) for listed, table in tables.items()}
        first = next(iter(tables.values()))
        if isinstance(first, PromptRun):
            options = {key: each for option in options.values() for key, each in self._with_shots(name, option).items()}
        variants = {key: self._variant(name, option) for key, option in options.items()}
        entrant = Entrant(name=name, seeds=seeds, ancestors=ancestors, variants=variants)
        return Entry(self._of_a_training(entrant, first, options) if isinstance(first, Run) else entrant, options)

    def pace_of_scoring(self, evaluations: Iterable[Stage]) -> Pace:
        distinct = {stage.folder: stage for stage in evaluations}.values()
        scoring = sum(self.seconds(stage, with_start=False) for stage in distinct)
        return Pace(setup=START_SECONDS * len(distinct), scoring=scoring)

    def seconds(self, stage: Stage, with_start: bool = True) -> float:
        estimate = self._estimator.estimate(stage)
        seconds = estimate.seconds if estimate and estimate.seconds else UNKNOWN_SECONDS
        return seconds if with_start else max(1, seconds - START_SECONDS)

    def _variant(self, name: str, option: Option) -> Variant:
        table = option.table.replace(**option.added)
        if not isinstance(table, Run):
            run, tests = self._build(name, table)
            scoring = self.seconds(run.eval)
            return Variant(
                guess=Pace(scoring=scoring),
                steps=0,
                test_share=sum(self.seconds(test) for test in tests if test.folder != run.eval.folder) / scoring,
                has_seeds=run.label.seed is not None,
                is_optional=option.is_optional,
            )
        run, tests = self._build(name, table.replace(steps=PRICED_STEPS) if tunes_steps(table) else table)
        assert run.train
        steps, scoring = run.train.recipe.settings.steps, self.seconds(run.eval, with_start=False)
        written = [each.before for each in run.rounds() if each.before and grows_with_steps(each.before)]
        plain = [each.train.replace(recipe=each.train.recipe.replace(validation=None)) for each in run.rounds()]
        snapshots = math.ceil(steps / run.train.recipe.validation.every) + 1 if run.train.recipe.validation else 0
        at_the_end = sum(self.seconds(test, with_start=False) for test in tests if test.folder != run.eval.folder)
        return Variant(
            guess=Pace(
                step=sum(self.seconds(stage, with_start=False) for stage in [*plain, *written]) / steps,
                setup=START_SECONDS * len(plain),
                scoring=scoring,
                once=self.seconds(run.before) if run.before and not grows_with_steps(run.before) else 0,
            ),
            steps=None if tunes_steps(table) else steps,
            test_share=at_the_end / scoring,
            snapshots=snapshots,
        )

    def _of_a_training(self, entrant: Entrant, first: Run, options: dict[str, Option]) -> Entrant:
        tables = [option.table for option in options.values() if isinstance(option.table, Run)]
        shortest = SHORTEST_WITH_SAMPLES if first.samples else SHORTEST
        while shortest < 2 * max(table.warmup_steps for table in tables):
            shortest *= 2
        cut_short = [first.replace(steps=steps, epochs=None, schedule="constant") for steps in (shortest, 2 * shortest)]
        runs = [self._build(entrant.name, table).validated for table in cut_short]
        trains = [run.train for run in runs if run.train]
        splits = {trains[0].inputs["data"], *(stage.inputs.get("unlabelled") for stage in runs[0].stages())}
        size = sum(self._surveys[split].size for split in splits if split)
        sizes = self._estimator.sizes_of(trains[0])
        default = type(first).model_fields["learning_rate"].default
        # Candidates of different lengths are not comparable when they are cut short.
        lengths = {variant.steps for variant in entrant.variants.values()}
        is_whole = len(lengths) > 1 or any(steps and steps < 2 * shortest for steps in lengths)
        keeps_its_rate = "schedule" not in first.model_fields_set or first.schedule in ("constant", "wsd")
        prior = prior_rate(default, sizes and sizes.width, trains[0].recipe.lora.alpha)
        return entrant.replace(
            prior=prior if tunes_rate(first) else None,
            shortest=0 if is_whole else shortest,
            longest=min(MOST_STEPS, max(8 * shortest, math.ceil(MOST_EPOCHS * size / first.batch_size))),
            continues=keeps_its_rate and trains[0].folder in trains[1].shorter,
            copies=2 if first.control() else 1,
        )

    def _with_shots(self, name: str, option: Option) -> dict[str, Option]:
        """Return a prompt with each number and kind of shots that it leaves open, and that surely fits."""
        table = option.table
        assert isinstance(table, PromptRun)
        added: list[dict[str, Any]] = [{}]
        if tunes_shots(table) and (most := self._most_shots(name, table)):
            kinds = [table.shots_by] if "shots_by" in table.model_fields_set else list(SHOTS)
            counts = {kind: dict.fromkeys(min(count, most) for count in SHOTS[kind]) for kind in kinds}
            added = [
                {"shots": count, "shots_by": kind} if count else {"shots": 0}
                for kind in kinds
                for count in counts[kind]
            ]
        return {
            _spelt_out(option.listed, values): option._replace(added=values, is_optional=place > 0)
            for place, values in enumerate(added)
        }

    def _most_shots(self, name: str, table: PromptRun) -> int:
        """Return how many of the longest examples that planning has seen would leave room for any item."""
        run, tests = self._build(name, table.replace(shots=0))
        stage = run.eval
        assert isinstance(stage, EvalStage)
        if not self._shots or stage.recipe.runtime.vision:
            return 0
        tokens = tokens_of(stage.recipe.model, stage.files.get("model"))
        context = (stage.server and stage.server.context) or (tokens and tokens.context) or USUAL_CONTEXT

        def longest(split: Path) -> float:
            shown = self._surveys[split].sample
            texts = ["".join(turn.content for turn in example.messages) + example.target for example in shown]
            counts = tokens.of_replies(texts) if tokens else [len(text.encode()) // 2 for text in texts]
            return SPARE_ROOM * max(counts) + TOKENS_PER_SHOT

        own = sum(len(text.encode()) for text in (table.system, table.template, table.prefill) if text) // 2
        item = max(longest(each.inputs["data"]) for each in (stage, *tests)) + stage.recipe.max_new_tokens
        fitting = int((context - own - item) / (longest(self._shots) + len(table.template or "") // 2))
        # A prompt that teaches leaves out the item's own example.
        return max(0, min(fitting, self._surveys[self._shots].prompts - 1))

"""Builds the stages of a race as far as it has been decided, for expansion.py, which adds the scores that end it."""

from tuneproof.config.competitors import ImportRun
from tuneproof.config.consistency import Variants
from tuneproof.config.pipeline import BASE, AnyRun
from tuneproof.methods.spec import Run
from tuneproof.planning.continuing import continuing
from tuneproof.planning.entrants import Entry, Registrar, Stages, grows_with_steps
from tuneproof.planning.estimates import Estimator
from tuneproof.planning.plan import PlannedRace, PlannedRun, Winner
from tuneproof.planning.seeding import Seeder
from tuneproof.stages.code_lock import code_identity
from tuneproof.stages.conditions import ALWAYS, Conditions
from tuneproof.stages.race import RACE, Candidate, Part, Race, Rules, Work
from tuneproof.stages.receipts import Label, require_intact
from tuneproof.stages.recipes import RaceRecipe
from tuneproof.stages.stage import AnyStage, RaceStage, Stage, TrainStage
from tuneproof.storage import digest
from tuneproof.tuning.race import decide, least_budget

WORKER = "tuneproof.workers.stages.race"


class Racing:
    """The race of one model on one task, which has `share` of the pipeline's budget."""

    def __init__(self, seeder: Seeder, variants: Variants, label: Label, estimator: Estimator, share: float) -> None:
        self._seeder, self._builder, self._pipeline = seeder, seeder.builder, seeder.builder.pipeline
        self._label = label
        self._entries: dict[str, Entry] = {}
        self._stand_ins: dict[str, list[PlannedRun]] = {}
        """By run, all that was built to enter it. Together they name every setting that the race depends on."""
        self._built: dict[Candidate, PlannedRun] = {}
        self._rules = self._enter(variants, estimator, share)
        self.sequence: list[AnyStage] = []

        race, decisions = decide(self._rules, None, [], {}), list[RaceStage]()
        while race.ordered:
            decisions.append(self._add_round(race.ordered, decisions))
            if seeder.note_if_open(decisions[-1]):
                break
            require_intact(decisions[-1].folder)
            race = Race.read(decisions[-1].folder / RACE)

        self.when_over = Conditions(sweeps=(decisions[-1].folder,))
        """The race's last decision, or else the one that is open."""
        self.rejected = {name: self._built[last].replace(role="ranked") for name, last in _last_rejected(race).items()}
        """The candidate that stands for each run that left the race without a winner."""
        winners = {name: self._winner(name, race) for name in self._entries}
        self.winners: dict[str, tuple[str | None, AnyRun]] = {
            name: (self._entries[name].name(candidate), self._entries[name].table(candidate).replace(seeds=seeds))
            for name, (candidate, seeds) in winners.items()
        }
        """Each run's name for its values, and its table. Until a run has a winner, a stand-in."""
        stand_ins = (stage for runs in self._stand_ins.values() for run in runs for stage in run.stages())
        self.alternatives = list(stand_ins) if race.ordered else []
        """Stages like those that the race may yet order, so that they are checked and prepared for."""
        self.planned = PlannedRace(
            label=label,
            race=race,
            least_budget=None if race.results else least_budget(self._rules, [], {}) / share,
            winners={
                name: Winner(
                    listed=self._entries[name].options[candidate.variant].listed,
                    values=self._entries[name].values(candidate),
                    seeds=seeds,
                )
                for name, (candidate, seeds) in winners.items()
            },
        )

    def _enter(self, variants: Variants, estimator: Estimator, share: float) -> Rules:
        pipeline, label, builder = self._pipeline, self._label, self._builder
        shots = builder.splits[label.task].get("train")
        registrar = Registrar(self._stand_in, estimator, shots.folder if shots else None)
        tasks = [label.task, *(pipeline.tasks[label.task].also_test or ())]
        others = [
            builder.evaluate(label.replace(run=BASE, task=task), None, pipeline.evaluate_on, ALWAYS) for task in tasks
        ]
        for name in pipeline.runs_on(label.task):
            run, named = pipeline.runs[name], label.replace(run=name)
            if isinstance(run, ImportRun):
                others.append(builder.compete(named, run, pipeline.evaluate_on, ALWAYS))
                continue
            needs = [self._entries[needed].entrant for needed in pipeline.needs(name).values()]
            ancestors = list(dict.fromkeys(each for needed in needs for each in (*needed.ancestors, needed.name)))
            self._entries[name] = registrar.enter(name, variants[name], pipeline.seeds_of(run), ancestors)
            teacher = builder.teacher(named, run) if isinstance(run, Run) and run.scores_its_teacher else None
            if teacher and teacher.name:
                others.append(builder.evaluate(named, None, pipeline.evaluate_on, ALWAYS, teacher))
        assert pipeline.budget_seconds
        return Rules(
            budget=share * pipeline.budget_seconds,
            share=share,
            margin=pipeline.margin / 100,
            entrants=[entry.entrant for entry in self._entries.values()],
            others=registrar.pace_of_scoring(others),
        )

    def _stand_in(self, name: str, table: AnyRun) -> Stages:
        earlier = {key: self._stand_ins[needed][-1] for key, needed in self._pipeline.needs(name).items()}
        label = self._label.replace(run=name, seed=self._pipeline.seeds_of(table)[0])
        validated, tested = (self._seeder.seed(label, table, role, earlier) for role in ("candidate", "ranked"))
        self._stand_ins.setdefault(name, []).append(validated)
        tests: list[Stage] = [run.eval for run in (tested, *self._seeder.transfers(tested, table))]
        return Stages(self._continuing(validated, may_be_continued=False), tests)

    def _continuing(self, run: PlannedRun, may_be_continued: bool) -> PlannedRun:
        if not run.train:
            return run
        return run.replace(train=continuing(run.train, self._builder.store, may_be_continued))

    def _add_round(self, ordered: list[Candidate], before: list[RaceStage]) -> RaceStage:
        """Add the candidates' stages, and the decision that follows them."""
        earlier = [work for decision in before for work in decision.work]
        work = list(map(self._add_candidate, ordered))
        stand_ins = [run.eval.recipe.fingerprint for runs in self._stand_ins.values() for run in runs]
        recipe = RaceRecipe(
            code=code_identity(WORKER),
            budget=self._rules.budget,
            margin=self._rules.margin,
            entrants=digest([stand_ins, [_without_guesses(entry) for entry in self._entries.values()]]),
            previous=before[-1].recipe.fingerprint if before else None,
            candidates=[
                (run.prove and run.prove.recipe.fingerprint, run.eval.recipe.fingerprint)
                for run in map(self._built.__getitem__, ordered)
            ],
        )
        label = self._label.replace(run=f"round {len(before) + 1}")
        decision = RaceStage(
            recipe=recipe,
            label=label,
            folder=self._builder.store.place(recipe.kind, label, recipe.fingerprint),
            worker=WORKER,
            inputs={"previous": before[-1].folder} if before else {},
            candidates=[(each.evaluation, each.when) for each in work],
            rules=self._rules,
            work=work,
            evaluations=[each.evaluation for each in earlier],
        )
        self.sequence.append(decision)
        return decision

    def _add_candidate(self, candidate: Candidate) -> Work:
        entry = self._entries[candidate.run]
        table, seed = entry.table(candidate), candidate.seed if candidate.is_final else entry.entrant.seeds[0]
        earlier = {key: self._final(needed, seed) for key, needed in self._pipeline.needs(candidate.run).items()}
        label = self._label.replace(run=candidate.run, variant=entry.name(candidate), seed=candidate.seed)
        run = self._seeder.seed(label, table, "candidate", earlier)
        self._built[candidate] = run = self._continuing(run, entry.entrant.continues and not candidate.is_final)
        known = {stage.folder: stage for stage in self.sequence}
        shorter = [known[folder] for folder in run.train.shorter if folder in known] if run.train else []
        kept = next((stage for stage in shorter if isinstance(stage, TrainStage) and stage.keeps_checkpoint), None)
        self.sequence += run.stages()
        parts: dict[str, Part] = {"train": "training", "prove": "setup", "eval": "scoring"}
        otherwise: Part = "sampling" if grows_with_steps(run.before) else "once"
        return Work(
            candidate=candidate,
            evaluation=run.eval.folder,
            when=run.eval.when,
            stages={stage.folder: parts.get(stage.recipe.kind, otherwise) for stage in run.stages()},
            cards=max(1, run.train.recipe.runtime.gpus if run.train else 0),
            shared=[stage.folder for stage in run.stages() if stage.folder in known],
            resumed=kept.recipe.settings.steps if kept else 0,
        )

    def _finals(self, name: str) -> list[Candidate]:
        return [candidate for candidate in self._built if candidate.run == name and candidate.is_final]

    def _final(self, name: str, seed: int) -> PlannedRun:
        """Return a winner's run on that seed. A prompt without seeds has only one."""
        finals = self._finals(name)
        return self._built[next((final for final in finals if final.seed == seed), finals[0])]

    def _winner(self, name: str, race: Race) -> tuple[Candidate, list[int]]:
        """Return the run's winner and its seeds. If it has none, its last rejected candidate, or else a stand-in."""
        entrant = self._entries[name].entrant
        if finals := self._finals(name):
            has_seeds = entrant.variants[finals[0].variant].has_seeds
            return finals[0], [final.seed for final in finals] if has_seeds else entrant.seeds
        if rejected := _last_rejected(race).get(name):
            return rejected, entrant.seeds
        [leader] = [standing.leader for standing in race.standings if standing.run == name]
        variant, rate = (leader.variant, leader.rate) if leader else (next(iter(entrant.variants)), entrant.prior)
        steps = entrant.variants[variant].steps
        steps = 2 * (leader.steps if leader else entrant.shortest) if steps is None else steps
        return Candidate(run=name, variant=variant, rate=rate, steps=steps, seed=0, is_final=True), entrant.seeds


def _last_rejected(race: Race) -> dict[str, Candidate]:
    """Return the last rejected candidate of each run that left the race without a winner."""
    out = {standing.run for standing in race.standings if standing.ending == "rejected" and not standing.seeds}
    rejected = (result.candidate for result in race.results if result.score is None)
    return {candidate.run: candidate for candidate in rejected if candidate.run in out}


def _without_guesses(entry: Entry) -> dict[str, object]:
    """Estimates depend on the machine that plans, so they are no part of a fingerprint."""
    return entry.entrant.model_dump(exclude={"variants": {"__all__": {"guess", "test_share"}}})

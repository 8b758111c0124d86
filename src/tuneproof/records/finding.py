"""Finds the run that a command line names, for `show`, `compare`, `export` and `chat`. A miss is an `InputError`."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from tuneproof.errors import InputError, suggest
from tuneproof.proof.evidence import ADAPTER
from tuneproof.records.files import MANIFEST, ManifestEntry, pipeline_folders, read_manifest, records_with_trainings
from tuneproof.records.folders import is_abandoned
from tuneproof.records.runs import RunResult, current_run, current_runs, run_of_stage
from tuneproof.stages.receipts import RECIPE, Label
from tuneproof.stages.store import STAGES, Store, slug

LISTED = 6
"""An error lists at most this many runs."""


class Wanted(NamedTuple):
    """A run as the command line names it, such as `Wanted("sft", task="sums")`. None stands for any."""

    name: str
    """A name in the tables: "sft", "base", or a sweep's candidate such as "sft (limit = 50)"."""
    task: str | None = None
    model: str | None = None
    seed: int | None = None
    trained_on: str | None = None

    def fits(self, label: Label) -> bool:
        """A baseline serves every model, and a run without seeds every seed. The base model was trained on no task."""
        is_untrained = label.seed is None and not label.trained_on
        return (
            self.task in (None, label.task)
            and (self.model in (None, label.model) or label.model is None)
            and (self.seed in (None, label.seed) or label.seed is None)
            and (self.trained_on in (None, label.trained_on or label.task) or is_untrained)
        )


class Listed(NamedTuple):
    """One seed of a run, as a pipeline's manifest lists it."""

    folder: Path
    entry: ManifestEntry
    weight: float
    """That of its task."""

    @property
    def name(self) -> str:
        """A sweep's own name means its winner, so a candidate's includes its values."""
        label = self.entry.label
        return f"{label.run} ({label.variant})" if self.entry.role == "candidate" else str(label.run)

    @property
    def title(self) -> str:
        """The words that tell the run from every other. All its seeds have the same."""
        label = self.entry.label
        # An imported run may have another base than the model that it is listed under.
        model = f" {'beside' if self.entry.role == 'imported' else 'of'} {label.model}" if label.model else ""
        return f"{self.folder.resolve().name}: {label.replace(seed=None)}{model}"

    @property
    def is_abandoned(self) -> bool:
        """Whether its pipeline file is gone, or publishes elsewhere now. Then another's run of that name is meant."""
        return is_abandoned(self.folder)

    @property
    def store(self) -> Store:
        return Store(self.folder.resolve().parent)

    def result(self) -> RunResult:
        return current_run(self.folder, self.entry)


def pipelines_in(results: Path) -> list[Path]:
    """Return the folder of each pipeline in `results`, which must have one."""
    if not (folders := pipeline_folders(results)):
        raise InputError(f"{results}: no pipeline has left a {MANIFEST} here. Run one, or name another --results.")
    return folders


def find_by_name(
    results: Path, wanted: Wanted, is_eligible: Callable[[ManifestEntry], bool] = lambda entry: True
) -> list[Listed]:
    """Return every seed of the current runs that fit, with or without a score."""
    listed = []
    for folder in pipelines_in(results):
        manifest = read_manifest(folder)
        entries = filter(is_eligible, manifest.entries)
        listed += [Listed(folder, entry, manifest.weights[entry.label.task]) for entry in entries]
    named = [run for run in listed if run.name == wanted.name]
    if not named:
        remedy = suggest(wanted.name, {run.name for run in listed}) if listed else "Run a pipeline first."
        raise InputError(f"{results}: no current run matches {wanted.name!r}. {remedy}")
    matches = [run for run in named if wanted.fits(run.entry.label)]
    if not matches:
        remedy = f"Check --task, --model and --seed against these: {_with_seeds(named)}."
        raise InputError(f"{wanted.name!r} has no such score or adapter. {remedy}")
    return matches


def _with_seeds(runs: list[Listed]) -> str:
    seeds: dict[str, list[str]] = {run.title: [] for run in runs}
    for run in runs:
        if run.entry.label.seed is not None:
            seeds[run.title].append(str(run.entry.label.seed))
    described = [f"{title}, seeds {' '.join(own)}" if own else title for title, own in seeds.items()]
    return "; ".join(described[:LISTED])


def find_by_folder(wanted: Wanted) -> tuple[RunResult, Store] | None:
    """Return the run of a train stage or of its adapter, current or superseded. Return None if the name is no stage."""
    stage = Path(wanted.name).resolve()
    stage = stage.parent if stage.name == ADAPTER else stage
    if not ((stage / RECIPE).exists() or (stage.is_dir() and stage.parent.name == STAGES)):
        return None
    run = run_of_stage(stage) if stage.name.startswith("train-") else None
    if run is None:
        raise InputError(f"{wanted.name}: it is not a run's folder. Name a finished train stage in a results folder.")
    if not wanted.fits(run.entry.label):
        raise InputError(f"{wanted.name}: it holds {run.entry.label}. Leave out --task, --model and --seed.")
    return run, Store(stage.parent.parent)


def only_model(matches: list[Listed]) -> Listed:
    """Return the first seed of the one run that matches. Never guess at the run, lest the wrong model be handed over.

    It is not the seed with the best test score, which would then overstate it.
    """
    matches = [match for match in matches if not match.is_abandoned] or matches
    runs = list({match.title: match for match in reversed(matches)}.values())[::-1]
    if len({run.entry.train or run.entry.eval for run in runs}) > 1:
        listed = ", ".join(run.title for run in runs[:LISTED])
        remedy = "Add --task or --model, name one pipeline's folder with --results, or name the run's folder."
        raise InputError(f"{runs[0].name!r} matches {len(runs)} runs ({listed}). {remedy}")
    return runs[-1]


def likeliest_scores(choices: Sequence[tuple[Listed, ...]]) -> tuple[Listed, ...]:
    """Pick the scores that the user must have meant: of a pipeline that ran here, on the task that the run is about.

    A choice is one run for `show`, and a pair from one pipeline and task for `compare`.
    """

    def distance(runs: tuple[Listed, ...]) -> tuple[bool, bool, int, bool]:
        is_here = any(run.store.find(run.entry.eval) for run in runs)
        return runs[0].is_abandoned, not is_here, sum(run.entry.role == "transfer" for run in runs), runs[0].weight <= 0

    nearest = min(choices, key=distance)
    # Within one pipeline, it is no clue to the user's meaning that only some replies are here.
    rivals = [
        runs
        for runs in choices
        if distance(runs) == distance(nearest)
        or (runs[0].folder == nearest[0].folder and distance(runs)[2:] == distance(nearest)[2:])
    ]
    if len({tuple(run.entry.eval for run in runs) for runs in rivals}) > 1:
        listed = "; ".join(" and ".join(run.title for run in runs) for runs in rivals[:LISTED])
        raise InputError(
            f"that matches several scores ({listed}). Add --task, --model or --trained-on, "
            "or name one pipeline's folder with --results."
        )
    return nearest


def earlier_adapters(results: Path, name: str) -> list[Path]:
    """Return the superseded train stages that have this name in their folder's or, after a renaming, in a record."""
    folders = pipeline_folders(results)
    store = Store(folders[0].resolve().parent if folders else results)
    stages = {stage for stage in store if stage.match(f"train-*-{slug(name)}-s*")}
    for (_, record), training in records_with_trainings(store.root.parent):
        if record and training and record.label.run == name:
            stages.add(training)
    current = {run.training for folder in folders for run in current_runs(folder) if run.record}
    return sorted(stage for stage in stages - current if (stage / ADAPTER).exists())

"""Works out how a model that was trained elsewhere is scored, for building.py: on what, how, and on which items."""

from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

from tuneproof.config.competitors import ImportRun, PromptRun
from tuneproof.config.pipeline import Pipeline
from tuneproof.data.cells import template_fields
from tuneproof.planning.resolve.bases import BaseFinder, is_same_model
from tuneproof.planning.resolve.foreign import EXPORTED_RECORD, Foreign, read_foreign
from tuneproof.planning.resolve.lineage import Lineages
from tuneproof.planning.resolve.resolver import LocatedModel, Resolver
from tuneproof.planning.resolve.seen_items import held_out_examples, seen_items
from tuneproof.proof.audit import audited_content
from tuneproof.runtime.chat_templates import template_source
from tuneproof.stages.receipts import Label, altered
from tuneproof.stages.recipes import Model
from tuneproof.stages.scores import Seen
from tuneproof.stages.stage import DataStage
from tuneproof.stages.store import Store
from tuneproof.tasks.classes import class_of
from tuneproof.tasks.metrics import F1_OF

DEFAULT_SYSTEM = "{% set task_system = "
"""A chat template has this if `export` gave it a system message. See workers/commands/defaults.py."""


class Imported(NamedTuple):
    foreign: Foreign
    model: LocatedModel | None
    """The adapter's base, or the whole model. None if the adapter names no base."""
    content: str | None
    """The digest of the adapter's files."""
    merged_from: Model | None

    @property
    def adapter(self) -> Path | None:
        """The folder that the run names, unless that is a whole model."""
        return self.foreign.folder if self.foreign.adapter else None

    @property
    def weights(self) -> dict[str, Any]:
        """The fields of a runtime that say how its model card loads it."""
        if not self.foreign.recipes:
            return {}
        if self.foreign.adapter:
            return {"quantization": self.foreign.recipes["train"]["runtime"].get("quantization")}
        return {"quantization": None, "precision": "fp32"}


class Importer:
    def __init__(self, pipeline: Pipeline, resolver: Resolver, store: Store) -> None:
        self._pipeline, self._resolver, self._store = pipeline, resolver, store
        self._located = cache(self._locate)
        self._seen: dict[tuple[object, ...], Seen | None] = {}

    def locate(self, label: Label, run: ImportRun) -> Imported:
        return self._located(f"runs.{label.run}", run.adapter, run.model)

    def _locate(self, key: str, name: str, given: str | None) -> Imported:
        with self._resolver.at(f"{key}.adapter"):
            foreign = read_foreign((self._resolver.folder / Path(name).expanduser()).resolve(), self._store)
        bases = BaseFinder(foreign, key, self._pipeline.model, self._resolver, self._store)
        if foreign.adapter:
            return Imported(foreign, bases.find(given), audited_content(foreign.folder, foreign.adapter), None)
        if given and not foreign.base:
            raise self._resolver.error(
                f"{key}.model", f"{name} is a whole model, which needs no base. Remove this key."
            )
        if given:
            bases.find(given)  # It is not needed, but it must not be wrong.
        whole = LocatedModel(*self._resolver.model(f"{key}.adapter", str(foreign.folder)))
        copies = (model for model in self._models.values() if foreign.base and is_same_model(model, foreign.base))
        return Imported(foreign, whole, None, next(copies, foreign.base))

    @cached_property
    def _models(self) -> dict[str, Model]:
        return {name: self._resolver.model("model", name)[0] for name in self._pipeline.model}

    def is_listed(self, label: Label, run: ImportRun) -> bool:
        """Tell whether the run stands under this one of the pipeline's models: its own base, or else the first."""
        if not (imported := self.locate(label, run)).model:
            return True
        own = (name for name, model in self._models.items() if model == (imported.merged_from or imported.model.model))
        return label.model == next(own, self._pipeline.model[0])

    def export_in(self, model: LocatedModel | None, key: str) -> Foreign | None:
        """Return the merged export that this model is, if it is one."""
        if not (model and model.folder and not model.server and (model.folder / EXPORTED_RECORD).exists()):
            return None
        with self._resolver.at(key):
            return read_foreign(model.folder, self._store)

    def as_served(self, label: Label, run: ImportRun, split: DataStage) -> PromptRun:
        """Return how the run is asked, where that differs from the task. An export keeps the ways of its own task."""
        foreign, task = self.locate(label, run).foreign, self._pipeline.tasks[label.task]
        given = run.model_dump(include={"system", "template", "max_new_tokens"}, exclude_none=True)
        if foreign.task != label.task:
            return PromptRun(**given)
        recipe = foreign.recipes.get("eval") or foreign.recipes["train"]
        columns = (foreign.recipes.get("eval_data") or foreign.recipes.get("train_data", {})).get("columns", {})
        own = {
            "thinking": recipe.get("prompting", {}).get("thinking"),
            "stop": None if task.constraint else (recipe.get("decoding") or {}).get("stop") or None,
            "max_new_tokens": recipe["max_new_tokens"],
        }
        if columns:
            own["system"] = self._system(foreign, columns["system"], task.system, split)
        if columns and columns["template"] != task.template and not run.template:
            own["template"] = columns["template"] or self._bare_template(label, columns["prompt"])
        return PromptRun(**own | given)

    def _system(self, foreign: Foreign, then: str | None, now: str | None, split: DataStage) -> str | None:
        """Return None for each item's own. "" sends none, and so leaves it to the export's chat template."""
        systems = {turn.content for each in held_out_examples(split) for turn in each.messages if turn.role == "system"}
        if len(systems) > 1 or systems == {then}:
            return None
        has_default = DEFAULT_SYSTEM in (template_source(foreign.folder) or "")
        return then or ("" if systems and (now is not None or has_default) else None)

    def _bare_template(self, label: Label, column: str | None) -> str:
        if column:
            return f"{{{column}}}"
        field = next(iter(template_fields(self._pipeline.tasks[label.task].template or "")), "text")
        raise self._resolver.error(
            f"runs.{label.run}.template",
            f"it was trained without the template that tasks.{label.task} has now. Name the column that it is asked, "
            f'such as "{{{field}}}", or write "{{prompt}}" to ask it as the other runs are.',
        )

    def seen(self, label: Label, parts: list[Foreign], split: DataStage) -> Seen | None:
        """Return what is known of the items that any of a model's `parts` has seen."""
        key = (*(part.folder for part in parts), split.folder, label.trained_on)
        if key not in self._seen:
            self._seen[key] = seen = self._search(label, parts, split)
            if seen and seen.items:
                self._require_items(label, seen, split)
        return self._seen[key]

    def _search(self, label: Label, parts: list[Foreign], split: DataStage) -> Seen | None:
        # What was scored on this very split was kept apart from it then.
        unclear = [part for part in parts if part.fingerprints.get("eval_data") != split.recipe.fingerprint]
        found = [Lineages(self._store).of(part.fingerprints["train"]) for part in unclear if part.recipes]
        data = list(dict.fromkeys(stage for lineage in found for stage in lineage.data))
        intact = [stage for stage in data if not altered(stage)]
        if unclear == parts and not intact:
            return None
        items = seen_items(split, intact, None if label.trained_on else split.recipe.group) if intact else []
        is_complete = intact == data and sum(lineage.is_complete for lineage in found) == len(unclear)
        return Seen(items=items, is_complete=is_complete)

    def _require_items(self, label: Label, seen: Seen, split: DataStage) -> None:
        left_out, metric = set(seen.items), self._pipeline.tasks[label.task].metric
        classes = {class_of(example) for example in held_out_examples(split) if example.id not in left_out}
        if classes and not (metric.startswith(F1_OF) and metric.removeprefix(F1_OF) not in classes):
            return
        what = "every item" + f" of the class {metric.removeprefix(F1_OF)!r}" * bool(classes)
        why = f"its training data held {what} in the {split.label.split} split of tasks.{label.task}"
        remedy = "Add held-out rows that are new to it, or remove this run."
        raise self._resolver.error(f"runs.{label.run}", f"{why}, so it cannot be scored fairly. {remedy}")

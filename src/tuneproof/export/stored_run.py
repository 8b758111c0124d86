"""Verifies the run that `export`, `chat` or `predict` is asked for, and tells how it was prompted and scored."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from tuneproof.data.example import EXAMPLES, read_examples
from tuneproof.errors import InputError
from tuneproof.proof.evidence import ADAPTER
from tuneproof.proof.verdict import VERDICT, Verdict
from tuneproof.proof.weights import CONFIG
from tuneproof.records.files import (
    ManifestEntry,
    Record,
    local_recipes,
    stored_recipe,
)
from tuneproof.records.finding import Wanted, earlier_adapters, find_by_folder, find_by_name, only_model
from tuneproof.records.folders import noted_owner
from tuneproof.records.runs import RunResult
from tuneproof.records.verification import verify_run
from tuneproof.runtime.locks import for_trainers
from tuneproof.runtime.models import fetch, folder_digest
from tuneproof.runtime.software import INSTALL_BITSANDBYTES, has
from tuneproof.stages.handover import Usage
from tuneproof.stages.payments import LEDGER
from tuneproof.stages.receipts import altered, current_receipt
from tuneproof.stages.recipes import EvalRecipe, HubModel
from tuneproof.stages.stage import EVALUATOR, BaselineStage, EvalStage
from tuneproof.stages.store import Store
from tuneproof.storage import digest
from tuneproof.tasks.metrics import F1_OF
from tuneproof.workflow.profiles import usual_site
from tuneproof.workflow.rounds import Rounds

DEFAULT_NEW_TOKENS = 64
"""A task has this limit by default. It serves an adapter that never sampled and whose evaluation is gone."""


class Rejected(Exception):
    """The run is rejected, or fails verification now. The message gives the reasons."""


class StoredRun(NamedTuple):
    """A run that is fit to use, with what this machine has of it."""

    result: RunResult
    record: Record
    store: Store

    @property
    def recipe(self) -> dict[str, Any]:
        """Its evaluation's recipe or, if that is gone, its training's."""
        return self.record.recipes.get("eval") or self.record.recipes["train"]

    @property
    def max_new_tokens(self) -> int:
        return self.recipe["max_new_tokens"] or DEFAULT_NEW_TOKENS

    def data(self, kind: str = "eval_data") -> Path | None:
        """Return the stage that holds its examples, if that is here and intact."""
        stage = self.store.find(self.record.fingerprint(kind))
        return stage if stage and (stage / EXAMPLES).exists() and not altered(stage) else None

    def usage(self) -> Usage:
        """Return how it was asked. A system message may stand in the data, which records do not hold."""
        kind = "eval_data" if "eval_data" in self.record.recipes else "train_data"
        columns = self.record.recipes.get(kind, {}).get("columns", {})
        examples = list(read_examples(data)) if (data := self.data(kind)) else []
        openings = [example.messages[0] for example in examples]
        systems = {turn.content if turn.role == "system" else None for turn in openings} or {columns.get("system")}
        return Usage(
            system=next(iter(systems)) if len(systems) == 1 else None,
            system_varies=len(systems) > 1,
            template=columns.get("template"),
            has_options=any(example.choices for example in examples),
            has_tools=any(example.tools for example in examples),
            thinking=self.recipe.get("prompting", {}).get("thinking"),
            stop=(self.recipe.get("decoding") or {}).get("stop", ()),
        )

    def base_model(self, base: Path | None) -> Path:
        """Return the folder of the model that it trained. `base` says where a local one has moved to."""
        identity, training = self.record.recipes["train"]["model"], self.result.training
        assert training
        if "id" in identity:
            return fetch(HubModel(**identity))
        folder = base or Path(json.loads((training / ADAPTER / CONFIG).read_bytes())["base_model_name_or_path"])
        if not folder.is_dir() or folder_digest(folder) != identity["content"]:
            raise InputError(
                f"{folder}: this is not, or no longer, the model that the run trained. Name it with --base."
            )
        return folder.resolve()

    def evaluation(self, base: Path | None, folder: Path, is_graded: bool) -> EvalStage:
        """Return its evaluation as a stage that writes to `folder`, with only the greedy replies.

        The record suffices for a trained run without code of the user's. Otherwise the pipeline must locate the rest.
        """
        label, training = self.result.entry.label, self.result.training
        if "eval" not in self.record.recipes:
            raise InputError(f"{label}: its evaluation is not on this machine. Run the pipeline.")
        stored = local_recipes(self.record, self.store).get("eval")
        recipe = EvalRecipe.model_validate((stored or self.record.recipes["eval"]) | {"pass_at": None, "tree": None})
        stage = EvalStage(recipe=recipe, label=label, folder=folder, worker=EVALUATOR)
        is_graded_by_others = recipe.grader.content or recipe.grader.judge or recipe.prompting.target
        is_class_concealed = not stored and recipe.metric.startswith(F1_OF)
        if not training or recipe.prompting.world or (is_graded and (is_graded_by_others or is_class_concealed)):
            planned = self._planned(recipe)
            recipe = recipe.replace(**_located_parts(planned.recipe))
            # Judges and servers count their calls in files, which must not be those of the finished stage.
            judges = {role: judge.replace(calls=folder / judge.calls.name) for role, judge in planned.judges.items()}
            server = planned.server and planned.server.replace(ledger=folder / LEDGER)
            stage = planned.replace(recipe=recipe, label=label, folder=folder, judges=judges, server=server)
        if (shots := stage.inputs.get("shots")) and not shots.exists():
            raise InputError(f"{label}: the examples that it shows are not on this machine. Run the pipeline.")
        needed = [role for role in stage.hub_models() if (not training if role == "model" else is_graded)]
        files = {role: fetch(*stage.hub_models()[role]) for role in needed}
        inputs = {"data": self.data() or folder}
        if training:
            files["model"], inputs["subject"] = self.base_model(base), training
        return stage.replace(files=stage.files | files, inputs=stage.inputs | inputs)

    def baseline(self, folder: Path) -> BaselineStage:
        """Return a baseline's stage, with the training examples that it was scored with, to write to `folder`."""
        label, recipe = self.result.entry.label, local_recipes(self.record, self.store).get("eval")
        for data in self.store:
            if recipe and stored_recipe(data).get("examples") == recipe["answers"] and not altered(data):
                return BaselineStage(recipe=recipe, label=label, folder=folder, worker="", inputs={"answers": data})
        raise InputError(f"{label}: the examples that it learns from are not on this machine. Run the pipeline.")

    def pipeline_file(self) -> Path | None:
        path = self.result.record_path
        return noted_owner(path.parents[1]) if path else None

    def _planned(self, recipe: EvalRecipe) -> EvalStage:
        if file := self.pipeline_file():
            for stage in Rounds(file, self.store.root.parent, usual_site()).plan.stages():
                if isinstance(stage, EvalStage) and (
                    stage.recipe.fingerprint == self.record.fingerprint("eval")
                    or _located_parts(stage.recipe) == _located_parts(recipe)
                ):
                    return stage
        raise InputError(
            f"{self.result.entry.label}: this needs the pipeline file that scored it, with its model and the task's "
            "code as they were then, and that has moved or changed. Restore it, or run the pipeline again."
        )


def _located_parts(recipe: EvalRecipe) -> dict[str, Any]:
    """Return the fields that name code, judges, models and a class, which a planned evaluation can locate."""
    located = ("model", "grader", "metric", "prompting", "prompt", "imported")
    return {name: value for name, value in recipe if name in located}


def find_run(results: Path, wanted: Wanted, may_be_untrained: bool = False, levels: Collection[str] = ()) -> StoredRun:
    """Return the run with this name or folder, once it has passed verification. `levels` are baselines that may do."""

    def is_model(entry: ManifestEntry) -> bool:
        if entry.role == "level":
            return entry.label.run in levels
        return entry.role != "transfer" and bool(entry.train or may_be_untrained)

    if in_folder := find_by_folder(wanted):
        run, store = in_folder
        record = run.record or _record_from_proof(run, store)
    else:
        try:
            matches = find_by_name(results, wanted, is_model)
        except InputError as error:
            raise InputError(f"{error}{_other_adapters(results, wanted)}") from None
        match = only_model(matches)
        run, store = match.result(), match.store
        record = run.record

    label = run.entry.label
    if run.entry.skipped:
        raise InputError(
            f"{label}: no sample earned a reward, so it has no adapter. Warm-start it, or remove any `gate`."
        )
    reasons = verify_run(run, store).reasons if run.entry.train else run.reasons
    reasons = reasons or (record.verdict.reasons if record and record.verdict else [])
    if reasons or run.entry.blocked:
        raise Rejected(f"{label} is rejected. {' '.join(map(str, reasons)) or 'It builds on a rejected run.'}")
    if not record or (run.entry.train and not run.training):
        remedy = "Run the pipeline." + ("" if in_folder else _other_adapters(results, wanted))
        raise InputError(f"{label}: its adapter, its proof or its score is not on this machine. {remedy}")
    stored = StoredRun(run, record, store)
    if stored.recipe.get("runtime", {}).get("quantization") and not has("bitsandbytes", for_trainers()):
        raise InputError(f"{label}: it runs on 4-bit weights. {INSTALL_BITSANDBYTES}.")
    return stored


def _other_adapters(results: Path, wanted: Wanted) -> str:
    earlier = earlier_adapters(results, wanted.name)
    return f" Or name an earlier adapter by its folder: {', '.join(map(str, earlier))}" if earlier else ""


def _record_from_proof(run: RunResult, store: Store) -> Record | None:
    """Return a record without a score for a run that has none, if its prove stage is still there."""
    proof = store.find(run.entry.prove)
    if not (proof and run.training and current_receipt(proof, run.training)) or altered(proof):
        return None
    recipes = {"train": stored_recipe(run.training), "prove": stored_recipe(proof)}
    for recipe in map(stored_recipe, store):
        if recipe.get("kind") == "eval" and recipe.get("train") == recipes["prove"]["train"]:
            recipes["eval"] = recipe  # It tells how many tokens a reply may take.
        if recipe.get("kind") == "data" and recipes["train"]["data"] in (recipe.get("examples"), digest(recipe)):
            recipes["train_data"] = recipe  # It leads to the system message.
    return Record(label=run.entry.label, recipes=recipes, verdict=Verdict.read(proof / VERDICT), cost={})

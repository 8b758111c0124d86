"""Builds the data stages of a task, for building.py."""

from tuneproof.planning.resolve.outlines import outlines
from tuneproof.stages.code_lock import code_identity
from tuneproof.stages.freezing import SplitSource
from tuneproof.stages.recipes import DataRecipe
from tuneproof.stages.stage import DataStage
from tuneproof.stages.store import Store

WORKER = "tuneproof.workers.stages.data"


def data_stages(splits: dict[str, SplitSource], store: Store) -> dict[str, DataStage]:
    """Build one stage for each split, so that new training data leaves the base model's score alone."""
    stages: dict[str, DataStage] = {}
    for (key, source), outline in zip(splits.items(), outlines(splits), strict=True):
        earlier = {role: stages[name] for role, name in source.earlier.items()}
        selection = source.selection
        if not outline.lists_references:  # The grader then has no say in the data, and so none in its fingerprint.
            selection = selection.replace(columns=selection.columns.replace(lists_are_references=False))
        recipe = DataRecipe(
            code=code_identity(WORKER),
            examples=outline.examples,
            rows=outline.rows,
            without={role: stage.outline.prompts for role, stage in earlier.items()},
            removed=outline.removed,
            overlap=outline.overlap,
            **dict(selection),
        )
        stages[key] = DataStage(
            recipe=recipe,
            label=source.label,
            folder=store.place(recipe.kind, source.label, recipe.fingerprint),
            worker=WORKER,
            inputs={role: stage.folder for role, stage in earlier.items()},
            files=source.files,
            outline=outline,
        )
    return stages

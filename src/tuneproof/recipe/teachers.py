"""What a run's `teacher` names, as an identity for recipes and as the fields of a job that say where it is."""

import os
from pathlib import Path
from typing import NamedTuple

from tuneproof.errors import suggest
from tuneproof.recipe.other_models import Served
from tuneproof.recipe.pipeline import BASE, Pipeline
from tuneproof.recipe.recipes import AnyModel, ServedModel
from tuneproof.recipe.resolver import Resolver
from tuneproof.recipe.stage import Label, Server
from tuneproof.storage import digest


class Located(NamedTuple):
    model: AnyModel
    folder: Path | None
    """Of a served model, its tokenizer's."""
    server: Server | None = None
    name: str | None = None
    """What published files call a teacher from outside the pipeline."""


def locate_teacher(teacher: str | Served, label: Label, pipeline: Pipeline, resolver: Resolver) -> Located:
    key = f"runs.{label.run}.teacher"
    if isinstance(teacher, Served):
        return locate_server(teacher, key, resolver)
    if teacher == BASE or teacher in pipeline.runs:
        return Located(*resolver.model("model", str(label.model)))
    hint = "" if "/" in teacher else f"Nor is it a run. {suggest(teacher, pipeline.runs)}"
    model, folder = resolver.model(key, teacher, hint)
    is_the_student = model == resolver.model("model", str(label.model))[0]
    return Located(model, folder, name=None if is_the_student else folder.name if folder else teacher.partition("@")[0])


def locate_server(served: Served, key: str, resolver: Resolver) -> Located:
    hint = "Name the served model's hub id or folder as `tokenizer`."
    tokenizer, folder = resolver.model(f"{key}.tokenizer", served.tokenizer or served.model, hint, weights=False)
    # A server may know its model by a path.
    name = os.path.basename(served.model.rstrip("/")) if served.model.startswith(("/", ".")) else served.model  # noqa: PTH119
    server = Server(**served.model_dump(exclude={"tokenizer", "revision"}))
    return Located(
        ServedModel(served=digest(served.model), context=served.context, revision=served.revision, tokenizer=tokenizer),
        folder,
        server,
        name,
    )

"""What a run's `teacher` names, as an identity for recipes and as the fields of a job that say where it is."""

import os
from pathlib import Path
from typing import NamedTuple

from tuneproof.errors import suggest
from tuneproof.recipe.pipeline import BASE, Pipeline, ServedTeacher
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


def locate_teacher(teacher: str | ServedTeacher, label: Label, pipeline: Pipeline, resolver: Resolver) -> Located:
    key = f"runs.{label.run}.teacher"
    if isinstance(teacher, ServedTeacher):
        hint = "Name the served model's hub id or folder as `tokenizer`."
        tokenizer, folder = resolver.model(f"{key}.tokenizer", teacher.tokenizer or teacher.model, hint, weights=False)
        # A server may know its model by a path.
        name = os.path.basename(teacher.model.rstrip("/")) if teacher.model.startswith(("/", ".")) else teacher.model  # noqa: PTH119
        server = Server(**teacher.model_dump(exclude={"tokenizer", "revision"}))
        return Located(
            ServedModel(
                served=digest(teacher.model), context=teacher.context, revision=teacher.revision, tokenizer=tokenizer
            ),
            folder,
            server,
            name,
        )
    if teacher == BASE or teacher in pipeline.runs:
        return Located(*resolver.model("model", str(label.model)))
    hint = "" if "/" in teacher else f"Nor is it a run. {suggest(teacher, pipeline.runs)}"
    model, folder = resolver.model(key, teacher, hint)
    is_the_student = model == resolver.model("model", str(label.model))[0]
    return Located(model, folder, name=None if is_the_student else folder.name if folder else teacher.partition("@")[0])

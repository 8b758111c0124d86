"""Resolves the files, models and teachers that a pipeline file names, each to an identity and a local path."""

import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import NamedTuple

from tuneproof.config.pipeline import BASE, Pipeline
from tuneproof.errors import InputError, suggest
from tuneproof.methods.sft import SELF
from tuneproof.runtime.models import resolve_model
from tuneproof.stages.placement import Server
from tuneproof.stages.receipts import Label
from tuneproof.stages.recipes import AnyModel, Model, ServedModel
from tuneproof.storage import digest
from tuneproof.tasks.other_models import Served, api_root


class Resolver:
    """Each method takes the key that named the thing, for its errors. A model is resolved only once."""

    def __init__(
        self, pipeline_file: Path, salt: Callable[[], str] = secrets.token_hex, relative_to: str = "."
    ) -> None:
        self.file, self.folder, self.salt = (
            pipeline_file,
            (pipeline_file.resolve().parent / relative_to).resolve(),
            salt,
        )
        if not self.folder.is_dir():
            raise self.error("relative_to", f"there is no folder {self.folder}. Correct it, or move the file back.")
        self._resolve_model = cache(resolve_model)

    def error(self, key: str, message: str) -> InputError:
        return InputError(f"{self.file}: {key}: {message}")

    def model(self, key: str, name: str, hint: str = "", weights: bool = True) -> tuple[Model, Path | None]:
        with self.at(key, hint):
            return self._resolve_model(name, self.folder, weights)

    def public_names(self, models: list[str]) -> dict[str, str]:
        """Return what published files call each model, which is never a path."""
        folders = {name: self.model("model", name)[1] for name in models}
        short = [folder_name(folder) if folder else name.partition("@")[0] for name, folder in folders.items()]
        numbered = [f"{name} ({place})" if short.count(name) > 1 else name for place, name in enumerate(short, 1)]
        return dict(zip(models, numbered, strict=True))

    def user_file(self, key: str, name: str) -> Path:
        path = self.folder / Path(name).expanduser()
        if not path.is_file():
            raise self.error(key, f"there is no file {path}. Paths are relative to the pipeline file.")
        return path

    @contextmanager
    def at(self, key: str, hint: str = "") -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise self.error(key, f"{error} {hint}".strip()) from None


def folder_name(folder: Path) -> str:
    """Return a local model's name. In the hub's cache, its folder is named by a commit, and the name is further up."""
    repository = folder.parent.parent.name
    if folder.parent.name == "snapshots" and repository.startswith("models--"):
        return repository.removeprefix("models--").replace("--", "/")
    return folder.name


class LocatedModel(NamedTuple):
    model: AnyModel
    folder: Path | None
    """For a served model, this is its tokenizer's folder."""
    server: Server | None = None
    name: str | None = None
    """Published files call a teacher from outside the pipeline by this name."""


def locate_teacher(teacher: str | Served, label: Label, pipeline: Pipeline, resolver: Resolver) -> LocatedModel:
    key = f"runs.{label.run}.teacher"
    if isinstance(teacher, Served):
        return locate_server(teacher, key, resolver)
    student = LocatedModel(*resolver.model("model", str(label.model)))
    if teacher == BASE or teacher in pipeline.runs:
        return student
    hint = "" if "/" in teacher else f"Nor is it a run. {suggest(teacher, pipeline.runs)}"
    if teacher == SELF:
        hint = 'Only SFT can teach itself. To teach with the same model, name a run with `method = "prompt"`.'
    located = locate_model(teacher, key, resolver, hint)
    return located._replace(name=None) if located.model == student.model else located


def locate_model(named: str | Served, key: str, resolver: Resolver, hint: str = "") -> LocatedModel:
    if isinstance(named, Served):
        return locate_server(named, key, resolver)
    model, folder = resolver.model(key, named, hint)
    return LocatedModel(model, folder, name=folder.name if folder else named.partition("@")[0])


def locate_server(served: Served, key: str, resolver: Resolver, is_chat: bool = False) -> LocatedModel:
    """Locate a server and its tokenizer. `is_chat` is for a judge, which needs no `api` to be a chat model."""
    is_chat = is_chat or served.api == "chat"
    hint = 'Name the served model\'s hub id or folder as `tokenizer`, or set `api = "chat"`.'
    tokenizer, folder = None, None
    if not is_chat:
        tokenizer, folder = resolver.model(f"{key}.tokenizer", served.tokenizer or served.model, hint, weights=False)
    # A server may know its model by a path.
    name = os.path.basename(served.model.rstrip("/")) if served.model.startswith(("/", ".")) else served.model  # noqa: PTH119
    server = Server(**served.model_dump(exclude={"tokenizer", "api"}), is_chat=is_chat)
    where = served.id or [resolver.salt(), api_root(served.url)]
    model = ServedModel(
        served=digest([where, served.model]),
        context=served.context,
        revision=served.revision,
        tokenizer=tokenizer,
        extra_body=digest([where, served.extra_body]) if served.extra_body else None,
    )
    return LocatedModel(model, folder, server, name)

"""Resolves what a pipeline file names (files and models) to identities, each once."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tuneproof.errors import InputError
from tuneproof.recipe.models import resolve_model
from tuneproof.recipe.recipes import Model


class Resolver:
    """Each method takes the key that named the thing, for errors, and returns an identity and a local path."""

    def __init__(self, pipeline_file: Path) -> None:
        self.file, self.folder = pipeline_file, pipeline_file.resolve().parent
        self._models: dict[tuple[str, bool], tuple[Model, Path | None]] = {}

    def error(self, key: str, message: str) -> InputError:
        return InputError(f"{self.file}: {key}: {message}")

    def model(self, key: str, name: str, hint: str = "", weights: bool = True) -> tuple[Model, Path | None]:
        if (name, weights) not in self._models:
            with self.at(key, hint):
                self._models[name, weights] = resolve_model(name, self.folder, weights)
        return self._models[name, weights]

    def public_names(self, models: list[str]) -> dict[str, str]:
        """What published files call each model: never a path."""
        folders = {name: self.model("model", name)[1] for name in models}
        short = [folder.name if folder else name.partition("@")[0] for name, folder in folders.items()]
        numbered = [f"{one} ({place})" if short.count(one) > 1 else one for place, one in enumerate(short, start=1)]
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

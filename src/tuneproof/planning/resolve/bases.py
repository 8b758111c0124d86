"""Finds the model that an imported adapter was trained on, and refuses any other, for importing.py.

tuneproof's own trainings name it exactly, by a commit or a digest. Other adapters have only the name in their config,
so checks/adapters.py also compares the shapes.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from tuneproof.errors import InputError
from tuneproof.planning.resolve.foreign import Foreign
from tuneproof.planning.resolve.resolver import LocatedModel, Resolver, folder_name
from tuneproof.proof.evidence import ADAPTER
from tuneproof.proof.weights import CONFIG
from tuneproof.runtime.models import HUB_NAME, cached_folder, folder_digest
from tuneproof.stages.recipes import AnyModel, HubModel, LocalModel, Model
from tuneproof.stages.store import Store
from tuneproof.storage import read_object

REMEDY = "Name the model that it was trained on as this run's `model`."


class BaseFinder:
    """Finds the base of the folder that the run `key` imports. `models` are the names of the pipeline's."""

    def __init__(self, foreign: Foreign, key: str, models: Sequence[str], resolver: Resolver, store: Store) -> None:
        self._foreign, self._key, self._resolver, self._store = foreign, key, resolver, store
        self._models = [LocatedModel(*resolver.model("model", name)) for name in models]
        config = read_object(foreign.adapter / CONFIG) if foreign.adapter else {}
        self._named, self._revision = (str(config.get(key) or "") for key in ("base_model_name_or_path", "revision"))
        if isinstance(foreign.base, HubModel):
            self._named, self._revision = foreign.base.id, foreign.base.commit

    def find(self, given: str | None) -> LocatedModel | None:
        """Return the `given` model if it can be the base, or else the one that the folder names, if it names any."""
        if given:
            return self._checked(given)
        if stored := self._foreign.base:
            return self._stored(stored)
        return self._by_name() if self._named else None

    def _checked(self, given: str) -> LocatedModel:
        stored, is_pinned = self._foreign.base, bool(self._revision) and given.partition("@")[0] == self._named
        base = self._located("model", self._pinned() if is_pinned and "@" not in given else given)
        if is_pinned and not stored:
            stored = self._resolver.model(f"{self._key}.model", self._pinned())[0]
        if stored and not is_same_model(stored, base.model):
            what = f"{stored.id}@{stored.commit}" if isinstance(stored, HubModel) else "a local model with other files"
            why = f"{self._foreign.folder.name} was trained on {what}, and {given} is not shown to be that model."
            raise self._resolver.error(f"{self._key}.model", f"{why} Remove this key, or name that one.")
        return base

    def _stored(self, stored: Model) -> LocatedModel:
        for model in self._models:
            if is_same_model(stored, model.model):
                return model
        if isinstance(stored, HubModel):
            return LocatedModel(stored, None)
        for folder in filter(Path.is_dir, self._likely_folders()):
            with suppress(InputError):
                if (model := self._located("adapter", str(folder))).model == stored:
                    return model
        why = f"its base was the local model {Path(self._named).name}, which has moved or changed."
        raise self._resolver.error(f"{self._key}.adapter", f"{why} {REMEDY}")

    def _likely_folders(self) -> Iterator[Path]:
        """An export gives only the name of a local base. Its train stage has the path."""
        if training := self._store.find(self._foreign.fingerprints["train"]):
            yield Path(read_object(training / ADAPTER / CONFIG).get("base_model_name_or_path") or training)
        beside = [self._foreign.folder, *(model.folder for model in self._models if model.folder)]
        yield from (folder / self._named for folder in (self._resolver.folder, *(each.parent for each in beside)))

    def _by_name(self) -> LocatedModel:
        """A path from another machine, or a hub id, is taken to mean the pipeline's copy of that name."""
        is_here = (self._resolver.folder / Path(self._named).expanduser()).is_dir()
        is_path = not HUB_NAME.fullmatch(self._named)
        for each in () if is_here else self._models:
            name = each.model.id if isinstance(each.model, HubModel) else folder_name(each.folder or Path())
            has_its_name = Path(name).name == Path(folder_name(Path(self._named))).name
            if (name == self._named and not self._revision) or (has_its_name and (is_path or each.folder)):
                return each
        name = self._named if is_here or is_path else self._pinned()
        return self._located("adapter", name, f"That is the base which its {CONFIG} names. {REMEDY}")

    def _pinned(self) -> str:
        return f"{self._named}@{self._revision}" if self._revision else self._named

    def _located(self, key: str, name: str, hint: str = "") -> LocatedModel:
        return LocatedModel(*self._resolver.model(f"{self._key}.{key}", name, hint))


def is_same_model(first: AnyModel, second: AnyModel) -> bool:
    """A folder is a hub model if it has the same files as that model's copy in the cache."""
    for hub, local in ((first, second), (second, first)):
        if isinstance(hub, HubModel) and isinstance(local, LocalModel):
            return (copy := cached_folder(hub)) is not None and folder_digest(copy) == local.content
    return first == second

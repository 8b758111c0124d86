"""Reads what a folder that was trained elsewhere says of itself, for importing.py and `clean`.

The folder holds an adapter or a whole model. If `export` wrote it, in any release, it also holds the run's record.
"""

from pathlib import Path
from typing import Any, NamedTuple

from pydantic import TypeAdapter

from tuneproof.errors import InputError
from tuneproof.proof.audit import find_adapter
from tuneproof.proof.evidence import ADAPTER
from tuneproof.proof.weights import CONFIG, TENSORS
from tuneproof.stages.receipts import RECIPE, read_receipt
from tuneproof.stages.recipes import Model
from tuneproof.stages.store import Store
from tuneproof.storage import digest, file_digest, read_object

EXPORTED_RECORD = "tuneproof-record.json"


class Foreign(NamedTuple):
    folder: Path
    adapter: Path | None
    """The folder of the adapter's files. None for a whole model."""
    task: str | None
    """What its record calls the task that it was trained on."""
    recipes: dict[str, dict[str, Any]]
    """By kind, as in a record. There are none if tuneproof is not known to have trained it."""
    fingerprints: dict[str, str]

    @property
    def base(self) -> Model | None:
        """The model that tuneproof trained it from."""
        return TypeAdapter(Model).validate_python(self.recipes["train"]["model"]) if self.recipes else None


def read_foreign(folder: Path, store: Store) -> Foreign:
    if not folder.is_dir():
        raise InputError(f"there is no folder {folder}. Paths are relative to the pipeline file.")
    adapter = find_adapter(folder)
    is_peft = adapter and (adapter / CONFIG).is_file() and (adapter / TENSORS).is_file()
    if not (is_peft or (not adapter and (folder / "config.json").is_file())):
        raise InputError(
            f"{folder} lacks {CONFIG} or {TENSORS}. Save the adapter with peft, as safetensors, or name a folder that "
            "`tuneproof export` wrote."
        )
    if (folder / EXPORTED_RECORD).exists():
        return _exported(folder, adapter)
    recipe = read_object(training / RECIPE) if adapter and (training := _training_of(adapter, store)) else {}
    recipes = {"train": recipe} if recipe else {}
    return Foreign(folder, adapter, None, recipes, {kind: digest(each) for kind, each in recipes.items()})


def _exported(folder: Path, adapter: Path | None) -> Foreign:
    record = read_object(file := folder / EXPORTED_RECORD)
    if record.pop("digest", None) != digest(record):
        raise InputError(f"{file} does not match its digest. Restore it, or export the run again.")
    # In format 1, a recipe's digest is its fingerprint.
    fingerprints = record.get("fingerprints") or {kind: digest(each) for kind, each in record["recipes"].items()}
    return Foreign(folder, adapter, record["label"]["task"], record["recipes"], fingerprints)


def _training_of(adapter: Path, store: Store) -> Path | None:
    """Return the train stage that saved these very weights."""
    weights = file_digest(adapter / TENSORS)
    receipts = ((stage, read_receipt(stage)) for stage in (adapter.parent, *store))
    saved = (stage for stage, receipt in receipts if receipt and receipt.files.get(f"{ADAPTER}/{TENSORS}") == weights)
    return next(saved, None)

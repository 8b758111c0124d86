"""Turns a record into format 2, which holds no hash by which to confirm a guess of a prompt, a label or a secret.

Stage folders, like records of format 1, name a prompt, a command line or a variable's value by its plain hash. Format 2
hashes each again with a key: the digest of the whole split that the stage read. That digest is itself never published,
so only someone who has the split can compute the same record. Publishing, the leaderboard and `export` all call this.
"""

import hmac
import re
from collections.abc import Iterable
from typing import Any

from tuneproof.records.files import Record, local_recipes
from tuneproof.stages.scores import SCORES, Scores
from tuneproof.stages.store import Store
from tuneproof.storage import digest
from tuneproof.tasks.metrics import F1_OF

DIGEST = re.compile(r"\b[0-9a-f]{64}\b")
PUBLIC = {"code", "engine", "runtime.container", "model.content", "train", "parent", "demonstrations", "teacher.train"}
PUBLIC |= {"merged_from.content"}
"""The fields whose digest is of tuneproof's own code, of the model's weights or of a recipe. Any other is concealed."""
METRICS = {"metric", "validation.evaluation.metric"}
ID_LENGTH = 16
Recipes = dict[str, dict[str, Any]]


def concealed(record: Record) -> Record:
    """Return the record in format 2. The result depends on the record alone, so it is the same on every machine."""
    if record.format == 2:
        return record
    recipes = {kind: _keyed(recipe, _key(record.recipes, kind)) for kind, recipe in record.recipes.items()}
    scores = record.scores
    changes = {
        "format": 2,
        "fingerprints": {kind: record.fingerprint(kind) for kind in recipes},
        "recipes": recipes,
        "earlier_rounds": list(map(concealed, record.earlier_rounds)),
        "scores": scores and _with_ids(scores, _item_ids(record.recipes, [*scores.items, *scores.left_out])),
    }
    return Record(**dict(record) | changes)


def published_ids(record: Record, store: Store, local_ids: Iterable[str]) -> dict[str, str]:
    """Return what format 2 calls each item of a record's test set, by the id that the item has in the stage folders.

    `local_ids` must hold all that the record scores. Without the stages that hold the key, the results fit no record.
    """
    stage = store.find(record.fingerprint("eval"))
    if record.scores and record.scores.left_out and stage and (stage / SCORES).exists():
        local_ids = [*local_ids, *Scores.read(stage / SCORES).left_out]
    return _item_ids(local_recipes(record, store), local_ids)


def as_published(scores: Scores, record: Record, store: Store) -> Scores:
    """Return scores that were measured here on a record's test set, with the ids of format 2."""
    return _with_ids(scores, published_ids(record, store, [*scores.items, *scores.left_out]))


def _key(recipes: Recipes, kind: str) -> str:
    """Return the digest of the split that a kind of stage read. A proof reads none, and takes its training's."""
    reader = "train" if kind == "prove" else kind.removesuffix("_data")
    data = recipes.get(f"{reader}_data", {})
    # Version 0.1 had no digest of the examples, but one of the file.
    return data.get("examples") or data.get("source", {}).get("content") or recipes.get(reader, {}).get("data", "")


def _keyed(value: Any, key: str, field: str = "") -> Any:
    """Return a part of a recipe with each digest in it hashed again. `field` is the part's dotted name."""
    if isinstance(value, dict):
        return {name: _keyed(part, key, f"{field}.{name}".lstrip(".")) for name, part in value.items()}
    if isinstance(value, list):
        return [_keyed(part, key, field) for part in value]
    if field in METRICS and value.startswith(F1_OF):  # The scores name the class, if `per_class` lets them.
        return F1_OF + _hash(key, value)
    if isinstance(value, str) and field not in PUBLIC:
        return DIGEST.sub(lambda found: _hash(key, found[0]), value)
    return value


def _item_ids(recipes: Recipes, local_ids: Iterable[str]) -> dict[str, str]:
    ids = sorted(set(local_ids))
    # The ids are in the key too, because version 0.1 had no private digest of a hub dataset.
    key = digest([_key(recipes, "eval"), ids])
    return {local_id: _hash(key, local_id)[:ID_LENGTH] for local_id in ids}


def _with_ids(scores: Scores, ids: dict[str, str]) -> Scores:
    """Rename the items, and sort them again: their old order would tell which is which."""
    items = sorted((ids[local_id], score) for local_id, score in scores.items.items())
    classified = scores.classified
    if classified:
        outcomes = sorted((ids[local_id], outcome) for local_id, outcome in classified.items.items())
        classified = classified.replace(items=dict(outcomes))
    seen = scores.seen and scores.seen.replace(items=sorted(ids[local_id] for local_id in scores.left_out))
    return scores.replace(items=dict(items), classified=classified, seen=seen)


def _hash(key: str, text: str) -> str:
    return hmac.digest(key.encode(), text.encode(), "sha256").hex()

"""Pins a model to a commit or to its content, fetches it, and reads its config. None of this imports transformers."""

import json
import re
from contextlib import suppress
from fnmatch import fnmatch
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import quote

from tuneproof.data.hub_refusals import refusal
from tuneproof.data.notes import write_note
from tuneproof.errors import InputError
from tuneproof.stages.recipes import AnyModel, HubModel, LocalModel, Model
from tuneproof.storage import digest, file_digest, file_digests, read_object

# Data only: pickled weights and a model's own Python code are neither fetched nor run.
MODEL_FILES = [
    "model*.safetensors*",
    "config.json",
    "generation_config.json",
    "tokenizer*",
    "*tokens*.json",
    "vocab.*",
    "merges.txt",
    "spiece.model",
    "chat_template.*",
]
PROCESSOR_FILES = ["preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"]
HUB_NAME = re.compile(r"(?P<id>\w[\w.-]*(?:/\w[\w.-]*)?)(?:@(?P<revision>\S+))?")
COMMIT = re.compile(r"[0-9a-f]{40}")
HUB_SECONDS, COUNT_SECONDS = 20, 5


def resolve_model(name: str, beside: Path, weights: bool = True) -> tuple[Model, Path | None]:
    """Return the model's identity, and its folder if `name` is one."""
    folder = (beside / Path(name).expanduser()).resolve()
    if folder.is_dir():
        check_model_folder(folder, name, weights)
        return LocalModel(content=folder_digest(folder, model_files(weights))), folder
    if not (parts := HUB_NAME.fullmatch(name)):
        raise InputError(f"model {name!r} is not a folder ({folder}) or a hub id. Correct the name.")
    return HubModel(id=parts["id"], commit=_commit(parts["id"], parts["revision"] or "main")), None


def check_model_folder(folder: Path, name: str, weights: bool = True) -> None:
    for pattern in ("config.json", "model*.safetensors", "tokenizer*") if weights else ("config.json", "tokenizer*"):
        if not any(folder.glob(pattern)):
            raise InputError(f"model {name!r} has no {pattern}. Name a full model, saved with its tokenizer.")


def model_files(weights: bool) -> list[str]:
    return [pattern for pattern in MODEL_FILES if weights or "safetensors" not in pattern]


def folder_digest(folder: Path, patterns: list[str] = MODEL_FILES) -> str:
    files = (path for path in folder.iterdir() if any(fnmatch(path.name, pattern) for pattern in patterns))
    return digest(file_digests(folder, files))


def _commit(repository: str, revision: str) -> str:
    """Return the commit that the revision stood for when it was first asked for: the cache's, else the hub's."""
    if COMMIT.fullmatch(revision):
        return revision
    from huggingface_hub import model_info, try_to_load_from_cache

    # A download by commit leaves no ref, and other programs move the usual ones. So tuneproof keeps refs of its own.
    note = _cache_folder(repository) / "refs" / "tuneproof" / quote(revision, safe="")
    with suppress(OSError, ValueError):
        if COMMIT.fullmatch(commit := note.read_text().strip()):
            return commit
    try:
        if isinstance(cached := try_to_load_from_cache(repository, "config.json", revision=revision), str):
            commit = Path(cached).parent.name
        else:
            commit = str(model_info(repository, revision=revision, timeout=HUB_SECONDS).sha)
    except Exception as error:
        commits = sorted(path.parent.name for path in _cache_folder(repository).glob("snapshots/*/config.json"))
        hint = f" Or name a commit that is cached, such as {repository}@{commits[0]}." if commits else ""
        name = f"{repository}@{revision}".removesuffix("@main")
        raise InputError(f"{_unresolved(name, error)}{hint}") from None
    write_note(note, commit)
    return commit


def _cache_folder(repository: str) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}")


def hub_parameters(model: HubModel) -> int | None:
    """Return the number of parameters that the hub has counted in the model's files, or None if it does not say."""
    from huggingface_hub import model_info

    try:
        counts = model_info(model.id, revision=model.commit, timeout=COUNT_SECONDS, expand=["safetensors"]).safetensors
    except Exception:  # The config alone gives nearly the same number.
        return None
    return counts.total if counts else None


def cached_folder(model: HubModel, weights: bool = True) -> Path | None:
    """Return the model's folder in the Hugging Face cache, if all of it is there."""
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(model.id, "config.json", revision=model.commit)
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    index = folder / "model.safetensors.index.json"
    shards = json.loads(index.read_bytes())["weight_map"].values() if index.exists() else ["model.safetensors"]
    needed = {*shards, "tokenizer.json"} if weights else {"tokenizer.json"}
    return folder if all((folder / name).exists() for name in needed) else None


@cache
def config_folder(model: HubModel) -> Path | None:
    """Return a folder with the model's config.json, which is all that this downloads, or None if it cannot be had."""
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(model.id, "config.json", revision=model.commit)).parent
    except Exception:  # `fetch` says why.
        return None


def fetch(model: HubModel, weights: bool = True) -> Path:
    """Download what the cache lacks. Offline, whatever is cached has to do."""
    from huggingface_hub import snapshot_download

    patterns = model_files(weights) + PROCESSOR_FILES
    try:
        folder = Path(snapshot_download(model.id, revision=model.commit, allow_patterns=patterns))
    except Exception as error:
        if cached := cached_folder(model, weights):
            return cached
        raise _unresolved(f"{model.id}@{model.commit}", error) from None
    if weights and not any(folder.glob("model*.safetensors")):  # Offline, a cached config passes for a download.
        raise InputError(
            f"model {model.id!r} has no model*.safetensors in the cache, and none could be had from the hub. "
            "Check the network, or name a model that has such files."
        )
    if weights:
        check_model_folder(folder, model.id)
    return folder


def _unresolved(name: str, error: Exception) -> InputError:
    return refusal("model", name, error) or InputError(
        f"model {name!r} is unresolved: it is no folder, is not cached, and could not be had from the hub "
        f"({type(error).__name__}). Check the name, the network and the free disk space."
    )


def read_config(folder: Path) -> dict[str, Any]:
    """Read the config as plain JSON, which works for architectures that transformers does not know, too."""
    return json.loads((folder / "config.json").read_bytes())


def config_of(model: AnyModel, folder: Path | None) -> dict[str, Any]:
    """Return a model's config, and download nothing else for it. It is empty if it cannot be had or read."""
    folder = config_folder(model) if isinstance(model, HubModel) else folder
    return read_object(folder / "config.json") if folder else {}  # The checks of the model say what is wrong.


def text_config(folder: Path) -> dict[str, Any]:
    config = read_config(folder)
    return config.get("text_config", config)


def token_map(folder: Path) -> str:
    """Return a digest that two models share only if every id is the same token, and their logits are as wide."""
    width = text_config(folder).get("vocab_size")
    if not (folder / "tokenizer.json").exists():
        files = sorted([*folder.glob("vocab.*"), *folder.glob("*.model")])
        return digest([width, list(map(file_digest, files))])
    return digest([width, vocabulary_of(folder)])


def vocabulary_of(folder: Path) -> dict[str, int]:
    """Return the id of each token in tokenizer.json."""
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    vocabulary = tokenizer["model"]["vocab"]
    pairs = vocabulary.items() if isinstance(vocabulary, dict) else ((p[0], i) for i, p in enumerate(vocabulary))
    added = {token["content"]: token["id"] for token in tokenizer.get("added_tokens", [])}
    return dict(pairs) | added

"""Opens Hugging Face datasets, from the hub or a folder. `datasets` finds a split's files, and runs no code of theirs.

Workers are offline, where `datasets` serves whichever revision it cached last. So the files of each commit are noted
when planning fetches them, and a worker reads exactly those.
"""

import json
import re
from pathlib import Path
from typing import Any

from tuneproof.data.formats.files import SUFFIXES, open_table, suffix_of
from tuneproof.data.formats.table import IsHeader, Rows, Table
from tuneproof.data.hub_refusals import refusal
from tuneproof.data.notes import note_path, read_note, write_note
from tuneproof.data.sources import Dataset
from tuneproof.errors import InputError, suggest
from tuneproof.storage import digest, file_digests, files_under, write_atomically

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
HUB_SECONDS = 20


def folder_content(folder: Path) -> str:
    """Return the digest of a folder's files, apart from hidden ones."""
    return digest(file_digests(folder, files_under(folder, is_skipped=lambda name: name.startswith("."))))


def pinned_commit(source: Dataset) -> str:
    """Return the commit that the revision stands for: the one that was noted or cached before, else the hub's."""
    revision = source.revision or "main"
    if not HUB_ID.fullmatch(source.dataset):
        raise InputError(f"{source} is not a folder or a hub id, which is owner/name. Correct the name.")
    if re.fullmatch(r"[0-9a-f]{40}", revision):
        return revision
    from huggingface_hub import dataset_info, try_to_load_from_cache

    if (note := note_path(source.dataset, revision)).is_file():
        return note.read_text()
    try:
        card = try_to_load_from_cache(source.dataset, "README.md", revision=revision, repo_type="dataset")
        if isinstance(card, str):
            commit = Path(card).parent.name
        else:
            commit = str(dataset_info(source.dataset, revision=revision, timeout=HUB_SECONDS).sha)
    except Exception as error:
        raise _unresolved(source, error) from None
    write_note(note, commit)
    return commit


def open_hub_dataset(source: Dataset, is_header: IsHeader) -> Table:
    note = note_path(source.dataset, source.revision, source.config, source.split)
    files = [Path(name) for name in read_note(note) or ()]
    if not files or not all(file.is_file() for file in files):
        files = _download(source)
        write_atomically(note, json.dumps([str(file) for file in files]))
    return _table(files, is_header)


def open_dataset_folder(folder: Path, config: str | None, split: str, is_header: IsHeader) -> Table:
    # `load_dataset` refuses what `save_to_disk` wrote, so those files are read directly.
    for state in (folder / split / "state.json", folder / "state.json"):
        if state.is_file() and (files := sorted(state.parent.glob("data-*.arrow"))):
            return _table(files, is_header)
    source = Dataset(dataset=str(folder), config=config, split=split)
    return _table(_download(source, folder_content(folder)), is_header)


def _download(source: Dataset, content: str | None = None) -> list[Path]:
    """Have `datasets` fetch and convert the split, and return its files. `content` is a local folder's digest."""
    import datasets

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # A request to a third host, only for statistics.
    datasets.disable_progress_bars()
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)
    # datasets 5.2 serves a folder's old rows from its cache after an edit, if the folder's card lists the files.
    cache = content and str(Path(datasets.config.HF_DATASETS_CACHE, "tuneproof", digest([source.dataset, content])))
    try:
        builder = datasets.load_dataset_builder(
            source.dataset, source.config, revision=source.revision, cache_dir=cache
        )
        if source.revision and not builder.config.data_files and Path(builder.cache_dir).name != source.revision:
            raise ConnectionError("the cache holds another commit")
        splits = {str(name): files for name, files in (builder.config.data_files or builder.info.splits).items()}
        if source.split not in splits:
            remedy = f"Set `split`. {suggest(str(source.split), splits)}"
            raise InputError(f"{source}: it has no split {source.split!r}. {remedy}")
        if _is_plain_text(builder, splits[source.split]):
            return [Path(name) for name in datasets.DownloadManager().download(list(splits[source.split]))]
        builder.download_and_prepare()
        return [Path(file["filename"]) for file in builder.as_dataset(split=source.split).cache_files]
    except InputError:
        raise
    except Exception as error:
        raise _unresolved(source, error) from None


def _is_plain_text(builder: Any, files: Any) -> bool:
    """Tell whether to read the files as typed. `datasets` would guess types, and make 7 of 007 and nothing of NA."""
    options = ("features", "names", "column_names", "skiprows", "field")
    if builder.name not in ("csv", "json") or builder.info.features or not builder.config.data_files:
        return False
    has_options = any(getattr(builder.config, key, None) for key in options)
    return not has_options and all(suffix_of(Path(file)) in SUFFIXES for file in files)


def _unresolved(source: Dataset, error: Exception) -> InputError:
    cause = " ".join(str(error).split())[:300].rstrip(".")
    if "scripts are no longer supported" in cause:
        return InputError(f"{source}: it is a Python script, and those are never run. Use a copy in Parquet.")
    if isinstance(error, ValueError) and "onfig" in cause:
        return InputError(f"{source}: {cause.partition(' Example of usage')[0]}. Set `config`.")
    if refused := refusal("dataset", "@".join(filter(None, [source.dataset, source.revision])), error):
        return refused
    if type(error).__name__ == "DatasetNotFoundError":  # datasets 5.2 drops the hub's answer, and keeps its gist.
        return InputError(f"unknown {source}: it is no folder. {cause}. Correct it, or run `hf auth login`.")
    if Path(source.dataset).is_absolute():
        return InputError(f"{source}: `datasets` cannot load it ({cause}). Name one of its files instead.")
    return InputError(
        f"{source} is unresolved: it is no folder, is not cached, and could not be had from the hub "
        f"({type(error).__name__}: {cause}). Check the name, the network and the free disk space."
    )


def _table(files: list[Path], is_header: IsHeader) -> Table:
    is_arrow = all(file.suffix == ".arrow" for file in files)

    def rows() -> Rows:
        joined = ((file, place, row) for file in files for place, row in open_table(file, is_header).rows())
        for number, (file, place, row) in enumerate(joined, start=1):
            yield f"row {number}" if is_arrow else f"{file.name}, {place}", row

    return Table(rows, is_ragged=not is_arrow, may_hold_bytes=is_arrow)

"""Runs a user's `prepare` function on a source, for sources.py, `examples`, `init` and `predict`.

Its rows go to a file in the cache, which is read in the source's place. The function runs in every plan, and only what
it yields is fingerprinted. So a file that it opens counts, and an edit that changes no row retrains nothing.
"""

import json
import tempfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from tuneproof.data.formats.prepared import as_json
from tuneproof.data.formats.table import Rows, Table
from tuneproof.data.notes import note_path
from tuneproof.data.shapes.totals import without_total
from tuneproof.errors import InputError
from tuneproof.storage import file_digest
from tuneproof.tasks.user.child import preparing
from tuneproof.tasks.user.code import UserCode
from tuneproof.tasks.user.process import Stalled, UserProcess

ROWS_PER_REQUEST = 200
DROPPED = "because `prepare` gave None"


def locate_function(name: str, folder: Path) -> UserCode:
    file, _, function = name.rpartition(":")
    if not file.endswith(".py") or not function.isidentifier():
        raise InputError(f'got {name!r}. Name a file and a function in it, as in "rows.py:shape".')
    path = (folder / Path(file).expanduser()).absolute()
    if not path.is_file():
        raise InputError(f"there is no file {path}. Write the function there, or correct the path.")
    return UserCode(name=function, main=path, files={})


def prepared_file(code: UserCode, table: Table, source: str, time_limit: float) -> Path:
    """Return the file of what the function makes of the table's rows. Errors call the table `source`."""
    folder = note_path("prepared rows")
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        draft, has_rows = Path(scratch, "rows"), False
        with draft.open("w", encoding="utf-8", newline="\n") as file:
            for place, row in prepared(code, without_total(table), source, time_limit):
                has_rows = has_rows or row is not None
                file.write(f"[{json.dumps(place)},{row or json.dumps(DROPPED)}]\n")
            file.writelines(json.dumps(left_out) + "\n" for left_out in table.left_out.items())
        if not has_rows:
            raise InputError(f"{source}: {code} gave no row. Make it return a dict for each row that is an example.")
        return draft.replace(folder / f"{file_digest(draft)}.jsonl")


def prepared(code: UserCode, rows: Rows, source: str, time_limit: float) -> Iterator[tuple[str, str | None]]:
    """Yield each row's place, with what the function makes of it as JSON, or None."""
    with closing(UserProcess("prepare", [code], time_limit, preparing)) as process:
        for places, texts in _batches(rows):
            while places:
                request = {"seed": 0, "rows": texts}
                try:
                    results = process.ask(request, f"on {source}, {places[0]}", time_limit + preparing.BATCH_SECONDS)
                except Stalled as error:  # The process could not say how far it had come.
                    raise InputError(f"{error} The cause may be any row from there to {places[-1]}.") from None
                yield from zip(places, results, strict=False)
                places, texts = places[len(results) :], texts[len(results) :]


def _batches(rows: Rows) -> Iterator[tuple[list[str], list[str]]]:
    places, texts, size = [], [], 0
    for place, row in rows:
        places.append(place)
        texts.append(as_json(row))
        size += len(texts[-1])
        if len(places) == ROWS_PER_REQUEST or size > preparing.BATCH_SIZE:
            yield places, texts
            places, texts, size = [], [], 0
    yield places, texts

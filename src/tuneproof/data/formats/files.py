"""Opens a data file with the reader for its kind."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from tuneproof.data.formats.arrow import read_arrow
from tuneproof.data.formats.delimited import read_csv
from tuneproof.data.formats.json_files import read_json, read_json_lines
from tuneproof.data.formats.table import IsHeader, Row, Rows, Table
from tuneproof.data.formats.text import read_text
from tuneproof.data.formats.workbook import read_workbook
from tuneproof.errors import InputError

__all__ = ["READERS", "WORKBOOKS", "Row", "Rows", "open_table", "read_rows", "read_text"]

WORKBOOKS = (".xlsx", ".xlsm")
OTHER_SPREADSHEETS = (".xls", ".xlsb", ".ods", ".numbers")
READERS: dict[str, Callable[[Path, IsHeader], Rows]] = {
    ".csv": read_csv,
    ".tsv": read_csv,
    ".json": read_json,
    ".jsonl": read_json_lines,
    ".ndjson": read_json_lines,
    ".parquet": read_arrow,
    ".arrow": read_arrow,
    **dict.fromkeys(WORKBOOKS, read_workbook),
}


def open_table(path: Path, is_header: IsHeader, sheet: str | None = None) -> Table:
    suffix = path.suffix.lower()
    if suffix in WORKBOOKS:
        return Table(partial(read_workbook, path, is_header, sheet))
    if suffix in OTHER_SPREADSHEETS:
        raise InputError(f"{path}: {suffix} files are not read. Open it and save it as .xlsx or .csv.")
    if not (reader := READERS.get(suffix)):
        raise InputError(f"{path}: unknown kind of data file. Save it as one of: {', '.join(READERS)}.")
    return Table(
        partial(reader, path, is_header),
        is_ragged=reader in (read_json, read_json_lines),
        may_hold_bytes=reader is read_arrow,
    )


def read_rows(path: Path, is_header: IsHeader, sheet: str | None = None) -> Rows:
    return open_table(path, is_header, sheet).rows()

"""Opens a data file with the reader for its suffix. Planning, the data stage and the commands all start here."""

from functools import partial
from pathlib import Path

from tuneproof.data.formats.arrow import read_arrow
from tuneproof.data.formats.delimited import DelimitedFile
from tuneproof.data.formats.json_files import read_json
from tuneproof.data.formats.table import IsHeader, Table
from tuneproof.data.formats.text import is_compressed
from tuneproof.data.formats.workbook import read_workbook
from tuneproof.errors import InputError

DELIMITED, JSON_LINES = (".csv", ".tsv"), (".jsonl", ".ndjson")
TEXT_FILES = (*DELIMITED, ".json", *JSON_LINES)
ARROW_FILES, WORKBOOKS = (".parquet", ".arrow"), (".xlsx", ".xlsm")
SUFFIXES = (*TEXT_FILES, *ARROW_FILES, *WORKBOOKS)
OTHER_SPREADSHEETS = (".xls", ".xlsb", ".ods", ".numbers")


def suffix_of(path: Path) -> str:
    """Return the suffix that says how a file is read. For a compressed text file, that is the one before ".gz"."""
    inner = Path(path.stem).suffix.lower()
    return inner if is_compressed(path) and inner in TEXT_FILES else path.suffix.lower()


def open_table(path: Path, is_header: IsHeader, sheet: str | None = None, encoding: str | None = None) -> Table:
    """Return the file's table, which reads nothing until its rows are asked for.

    `sheet` names a workbook's sheet, and `encoding` overrules what is detected for a text file.
    """
    suffix = suffix_of(path)
    if suffix in WORKBOOKS:
        return Table(partial(read_workbook, path, is_header, sheet), is_spreadsheet=True)
    if suffix in DELIMITED:
        return Table(DelimitedFile(path, is_header, encoding).rows, is_spreadsheet=True)
    if suffix in ARROW_FILES:
        return Table(partial(read_arrow, path), may_hold_bytes=True)
    if suffix in TEXT_FILES:
        beside: set[str] = set()
        rows = partial(read_json, path, is_header, encoding, beside, has_lines=suffix in JSON_LINES)
        return Table(rows, is_ragged=True, beside=beside)
    if suffix in OTHER_SPREADSHEETS:
        raise InputError(f"{path}: {suffix} files are not read. Open it and save it as .xlsx or .csv.")
    remedy = f"Save it as one of: {', '.join(SUFFIXES)}. The name of a compressed CSV or JSON file adds .gz."
    raise InputError(f"{path}: unknown kind of data file. {remedy}")

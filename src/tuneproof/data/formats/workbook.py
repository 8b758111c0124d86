"""Reads a sheet of an Excel workbook for `open_table`, with each cell as the text that its author sees."""

import datetime as dt
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing
from decimal import ROUND_HALF_UP, Context, Decimal
from itertools import islice, repeat
from pathlib import Path
from typing import IO, Any

from tuneproof.data.formats import limits
from tuneproof.data.formats.headers import Line, column_names, find_header
from tuneproof.data.formats.table import IsHeader, Rows
from tuneproof.errors import InputError, suggest

TITLE_ROWS = 30
LAST_ROW = 2**20
FORMULA = re.compile(rb"[<:]f[ />]")
MERGE = re.compile(rb"""[<:]mergeCell\s+ref=["']([A-Z]+)(\d+):[A-Z]+(\d+)["']""")
LONGEST_MATCH = 100
FIXED = re.compile(r"(?P<grouped>#,##)?(?P<whole>0+)(?:\.(?P<places>0+))?(?P<percent>%)?")
MASK = re.compile(r"0+(?:[- ]0+)+")


def read_workbook(path: Path, is_header: IsHeader, sheet: str | None = None) -> Rows:
    limits.check_file(path)
    try:
        has_formulas = _has_formulas(path)
        with closing(_open(path, values=True)) as book:
            page, start = _find_header(book, sheet, is_header, path)
            if not has_formulas:
                yield from _rows(page, start, repeat(()), path)
                return
            # openpyxl gives either a cell's formula or its saved result, so telling a blank from neither takes both.
            with closing(_open(path, values=False)) as formulas:
                yield from _rows(page, start, _cells(formulas[page.title]), path)
    except InputError:
        raise
    except Exception as error:  # openpyxl lets through whatever zipfile, the XML parser or its own code raises.
        raise InputError(
            f"{path}: it cannot be read as a workbook ({str(error)[:200]}). Save it as .xlsx, without a password."
        ) from None


def header_of(path: Path, is_header: IsHeader, sheet: str | None) -> tuple[str, int]:
    """Return the name of the sheet that `read_workbook` reads, and the number of its header's row."""
    with closing(_open(path, values=True)) as book:
        page, start = _find_header(book, sheet, is_header, path)
        return page.title, start + 1


def _has_formulas(path: Path) -> bool:
    """Tell whether any sheet holds a formula. Refuse a workbook that is too large once unpacked."""
    with zipfile.ZipFile(path) as archive:
        if sum(entry.file_size for entry in archive.infolist()) > limits.WORKBOOK_BYTES:
            raise InputError(f"{path}: it unpacks to more than {limits.WORKBOOK_BYTES // 2**30} GiB. Save it as CSV.")
        for name in (name for name in archive.namelist() if "sheet" in name):
            with archive.open(name) as part:
                if any(_matches(FORMULA, part)):
                    return True
    return False


def _matches(pattern: re.Pattern[bytes], part: IO[bytes]) -> Iterator[re.Match[bytes]]:
    """Search a part of the workbook in chunks. They overlap, so a match near the end of one may come twice."""
    chunk = b""
    while more := part.read(2**20):
        chunk = chunk[-LONGEST_MATCH:] + more
        yield from pattern.finditer(chunk)


def _open(path: Path, values: bool) -> Any:
    from openpyxl import load_workbook

    warnings.filterwarnings("ignore", module="openpyxl")  # About styles and extensions, which are not read.
    return load_workbook(path, read_only=True, data_only=values, keep_links=False)


def _cells(page: Any) -> Iterator[tuple[Any, ...]]:
    page.reset_dimensions()  # Some writers state a size that is too small, and the rest would be cut off.
    return islice(page.iter_rows(), LAST_ROW)


def _merged_down(page: Any) -> dict[int, dict[int, int]]:
    """Return, for each row in which merged ranges start, the index of each one's first column and its last row."""
    from openpyxl.utils import column_index_from_string

    merges: dict[int, dict[int, int]] = {}
    with page._get_source() as part:  # In read-only mode, openpyxl 3.1 does not give the merged ranges.
        for match in _matches(MERGE, part):
            letters, first, last = match.groups()
            merges.setdefault(int(first), {})[column_index_from_string(letters.decode()) - 1] = int(last)
    return merges


def _find_header(book: Any, sheet: str | None, is_header: IsHeader, path: Path) -> tuple[Any, int]:
    """Return the sheet and index of the first row that names the wanted columns, else of the first with text."""
    pages = [page for page in book.worksheets if (page.title == sheet if sheet else page.sheet_state == "visible")]
    if not pages:
        raise InputError(f"{path}: there is no sheet {sheet!r}. {suggest(sheet or '', book.sheetnames)}")
    found = []
    for page in pages:
        top = enumerate(islice(_cells(page), TITLE_ROWS), start=1)
        if line := find_header([Line(number, list(map(_shown, cells))) for number, cells in top], is_header):
            found.append((page, line))
    headers = [(page, line) for page, line in found if is_header(line.cells)]
    likely = headers or found
    best = [(page, line) for page, line in likely if line.filled > 1] or likely
    if headers and len(best) > 1:
        titles = [page.title for page, _ in best]
        remedy = 'Name one with `sheet`, or one for each split: `sheet = { train = "...", test = "..." }`.'
        raise InputError(f"{path}: any of the sheets {titles} could hold the examples. {remedy}")
    return (best[0][0], best[0][1].number - 1) if best else (pages[0], 0)


def _rows(page: Any, start: int, formulas: Iterator[tuple[Any, ...]], path: Path) -> Rows:
    header: list[str] | None = None
    merges = _merged_down(page)
    merged: dict[str, tuple[str, int]] = {}  # This has the text and the last row of each column's latest merged cell.
    for number, (cells, typed) in islice(enumerate(zip(_cells(page), formulas, strict=False), start=1), start, None):
        place = f"sheet {page.title!r}, row {number}"
        texts = [_shown(cell) for cell in cells]
        if header is None:
            header = column_names(texts, f"{path}, {place}")
        row = {name: text for name, text in zip(header, texts + [""] * len(header), strict=False) if name}
        for index, (name, cell) in enumerate(zip(header, cells, strict=False)):
            if name and cell.data_type == "e":
                where = f"{path}, {place}, column {name!r}"
                raise InputError(f"{where}: the cell shows the error {cell.value}. Correct it.")
            if name and typed and typed[index].data_type == "f" and cell.value is None and cell.data_type != "str":
                raise InputError(
                    f"{path}, {place}, column {name!r}: the formula has no saved result. "
                    "Open the workbook in a spreadsheet program and save it, or paste the values."
                )
        if sum(map(len, texts)) > limits.ROW_SIZE:
            raise limits.row_too_large(f"{path}, {place}")
        if any(text.strip() for text in row.values()) and [text.strip() for text in row.values()] != list(row):
            for index, last in merges.get(number, {}).items():
                if index < len(header) and header[index]:
                    merged[header[index]] = row[header[index]], last
            spanning = {name: text for name, (text, last) in merged.items() if number <= last}
            yield place, row | spanning


def _shown(cell: Any) -> str:
    match value := cell.value:
        case None:
            return ""
        case bool():
            return str(value).upper()
        case int() | float():
            return _number(value, cell.number_format)
        case dt.datetime():
            # Not as shown: the order of day and month there is the reader's, and is not in the file.
            return value.isoformat(" ", "seconds").removesuffix(" 00:00:00")
        case dt.time():
            return value.isoformat("seconds" if value.second or "s" in cell.number_format else "minutes")
    return str(value).replace("_x000D_", "\r").replace("\r\n", "\n").replace("\r", "\n")


def _number(value: float, pattern: str) -> str:
    """Format a number as Excel shows it. Formats beyond zeros, separators and per cent give the bare number."""
    number = Decimal(value if isinstance(value, int) else f"{value:.15g}")  # Excel shows 15 digits.
    pattern = pattern.replace("\\", "")
    if fixed := FIXED.fullmatch(pattern):
        places = len(fixed["places"] or "")
        percent = fixed["percent"] or ""
        number = (number * 100 if percent else number).quantize(Decimal(10) ** -places, ROUND_HALF_UP, Context(400))
        width = len(fixed["whole"]) + (places + 1 if places else 0) + (1 if number < 0 else 0)
        return f"{number:z0{width}{',' if fixed['grouped'] else ''}f}{percent}"
    if MASK.fullmatch(pattern) and number == int(number) and 0 <= number < 10 ** pattern.count("0"):
        digits = iter(f"{int(number):0{pattern.count('0')}}")
        return "".join(next(digits) if mark == "0" else mark for mark in pattern)
    return f"{number:f}"

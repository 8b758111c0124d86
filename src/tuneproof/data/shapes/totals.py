"""Leaves out the row of totals in which a spreadsheet often ends, for `ColumnLayout` and `prepare`."""

import math
import re

from tuneproof.data.formats.table import Row, Rows, Table

LABEL = re.compile(
    r"(?:(?:grand )?totals?|sum|count|(?:gesamt)?summe|gesamt(?:ergebnis)?|totale|totaal|somme|suma|итого|всего"
    r"|合计|总计|合計)(?: \w+| \(.{0,30}\))? ?:?",
    re.IGNORECASE,
)
FIGURE = re.compile(r"\(?[$€£]? ?(-?\d[\d,. ]*)(?:[%$€£)]|[^\W\d]+)?")


def without_total(table: Table) -> Rows:
    """Return the table's rows. A total is noted in its `left_out` instead."""
    return _without_total(table) if table.is_spreadsheet else table.rows()


def _without_total(table: Table) -> Rows:
    rows = table.rows()
    if (last := next(rows, None)) is None:
        return
    for following in rows:
        yield last
        last = following
    place, row = last
    if _is_total(row, table):
        table.left_out[place] = "as a row of totals"
    else:
        yield last


def _is_total(row: Row, table: Table) -> bool:
    """Tell whether the last row has a label such as "Total", and then only numbers, of which one adds up."""
    filled = {column: cell.strip() for column, cell in row.items() if cell.strip()}
    label_column, *columns = filled or [""]
    figures = {column: figure for column in columns if (figure := _number(filled[column])) is not None}
    if not (figures and len(figures) == len(columns) and LABEL.fullmatch(filled[label_column])):
        return False
    above = [[other[column] for column in figures] for _, other in table.rows()][:-1]
    return len(above) > 1 and any(map(_adds_up, figures.values(), zip(*above, strict=True)))


def _adds_up(figure: float, cells: tuple[str, ...]) -> bool:
    """Tell whether the figure sums or counts the cells. One that could be another of their values does neither."""
    numbers = [number for number in map(_number, cells) if number is not None]
    if numbers and math.isclose(figure, math.fsum(numbers), abs_tol=0.005):
        return figure not in numbers
    return figure == len(cells) and figure > max(numbers, default=0)


def _number(cell: str) -> float | None:
    if not (figure := FIGURE.fullmatch(cell.strip())):
        return None
    digits = re.sub(r" |,(?=\d{3}\b)", "", figure[1]).replace(",", ".")
    return float(digits) if digits.count(".") < 2 else None

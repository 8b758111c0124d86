"""Reads Parquet, and the Arrow files that `datasets` keeps, into values that JSON can hold, for `open_table`."""

import json
import math
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from pathlib import Path
from typing import Any

from tuneproof.data.formats import limits
from tuneproof.data.formats.headers import column_names
from tuneproof.data.formats.table import Rows, TypedNumber
from tuneproof.errors import InputError

BATCH = 256


def read_arrow(path: Path) -> Rows:
    import pyarrow as pa

    limits.check_file(path)
    row_number = 0
    try:
        for schema, batch in _batches(path):
            if not row_number:
                column_names(schema.names, str(path))
                features = _features(schema)
            if batch.nbytes > limits.ROW_SIZE:
                for index in range(len(batch)):
                    if batch.slice(index, 1).nbytes > limits.ROW_SIZE:
                        raise limits.row_too_large(f"{path}, row {row_number + index + 1}")
            columns = [_column(batch.column(name), features.get(name)) for name in schema.names]
            for values in zip(*columns, strict=True):
                row_number += 1
                row = dict(zip(schema.names, values, strict=True))
                if limits.is_too_deep(row):
                    raise limits.too_deep(f"{path}, row {row_number}")
                yield f"row {row_number}", row
    except (pa.ArrowException, OSError, ValueError, OverflowError, RecursionError) as error:
        where = f"{path}, after row {row_number}" if row_number else path
        raise InputError(f"{where}: it cannot be read as Parquet ({str(error)[:200]}). Export it again.") from None


def _batches(path: Path) -> Iterator[tuple[Any, Any]]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    if path.suffix == ".arrow":
        with pa.ipc.open_stream(str(path)) as stream:
            yield from ((stream.schema, batch) for batch in stream)
        return
    with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
        if sum(file.metadata.row_group(i).total_byte_size for i in range(file.num_row_groups)) > limits.FILE_BYTES:
            raise limits.unpacks_too_large(path)
        schema = file.schema_arrow
        yield from ((schema, batch) for batch in file.iter_batches(BATCH, use_threads=False))


def _features(schema: Any) -> dict[str, Any]:
    """Return what `datasets` notes about each column, such as the names of its classes."""
    notes = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
    return notes.get("info", {}).get("features") or {}


def _column(column: Any, feature: Any) -> list[Any]:
    import pyarrow as pa

    is_json = isinstance(feature, dict) and feature.get("_type") == "Json"
    if column.type in (pa.string(), pa.large_string()) and not is_json:
        return column.to_pylist()
    if column.type == pa.float32():  # As a double, its 0.1 would print as 0.10000000149011612.
        column = column.cast(pa.string()).cast(pa.float64())
    return [_plain(value, feature) for value in column.to_pylist(maps_as_pydicts="lossy")]


def _plain(value: Any, feature: Any) -> Any:
    """Return the value in types that JSON has. Only binary data, such as an image, stays as bytes."""
    if not isinstance(feature, dict):
        feature = {"feature": feature[0]} if feature else {}
    match value:
        case str() if feature.get("_type") == "Json":
            return json.loads(value, parse_float=TypedNumber)
        case int() if feature.get("_type") == "ClassLabel":
            # Splits without labels hold -1.
            return feature["names"][value] if 0 <= value < len(feature["names"]) else None
        case None | str() | int():
            return value
        case float():
            return None if math.isnan(value) else value
        case dict():
            # A struct has the fields of all rows, and a null for each that this row lacks.
            inner = feature.get("feature", feature) if feature.get("_type") == "Sequence" else feature
            return {
                str(key): item if key == "bytes" and isinstance(item, bytes) else _plain(item, inner.get(key))
                for key, item in value.items()
                if item is not None
            }
        case list() | tuple():
            return [_plain(item, feature.get("feature", feature)) for item in value]
        case bytes():
            with suppress(UnicodeDecodeError):  # Some writers do not mark their text as text.
                return value if b"\0" in value else value.decode()
            return value
        case Decimal():
            return TypedNumber(f"{value:f}")
    return str(value)

"""Parquet files to records."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bert_blocks.files.decoding import MAX_BYTES
from bert_blocks.files.records import Record, Unreadable
from bert_blocks.storage.damage import blaming

if TYPE_CHECKING:
    import pyarrow

#: How many times its own size a file may unpack to, once that is above `MAX_BYTES`.
MAX_EXPANSION = 1000
_ROW_BYTES = 200  # About what a record costs besides its values.
_BATCH_ROWS = 256


def parquet_records(path: Path) -> Iterator[Record]:
    try:
        import pyarrow.parquet
    except ImportError as error:
        raise ImportError(
            f"{path}: reading Parquet needs pyarrow. Run: pip install 'keras-bert-blocks[parquet]'"
        ) from error

    damaged = (f"{path}: this is not a readable Parquet file", "Download or write it again.")
    with path.open("rb") as stream:
        with blaming(*damaged):
            file = pyarrow.parquet.ParquetFile(stream)
            schema, layout = file.schema_arrow, file.metadata
            names, classes = schema.names, _class_names(schema.metadata or {})
            # Asking a damaged file about its single columns can abort the whole process.
            sizes = [layout.row_group(i).total_byte_size for i in range(layout.num_row_groups)]
            # A text that recurs is stored once, so each row may be as large as its whole group.
            rows = max(1, min(_BATCH_ROWS, MAX_BYTES // max([1, *sizes])))
            batches = file.iter_batches(rows, use_threads=False)
        _check_expansion(path, sum(sizes) + layout.num_rows * _ROW_BYTES)
        size = number = 0
        while True:
            with blaming(*damaged):
                if (batch := next(batches, None)) is None:
                    return
            size += batch.nbytes
            _check_expansion(path, size)
            with blaming(*damaged):
                columns = list(map(_values, batch.columns, map(classes.get, names)))
            for row in zip(*columns, strict=True):
                number += 1
                yield Record(f"{path}, row {number}", names, row)


def _check_expansion(path: Path, size: int) -> None:
    if size > max(MAX_BYTES, MAX_EXPANSION * path.stat().st_size):
        raise ValueError(
            f"{path}: it unpacks to over {MAX_BYTES:,} bytes and {MAX_EXPANSION:,} times its own "
            "size, which is the limit. Remove the repeated rows, or save it as JSON Lines."
        )


def _class_names(metadata: dict[bytes, bytes]) -> dict[str, list[str]]:
    """Hugging Face's data sets store labels as numbers, and their names beside the table."""
    features = json.loads(metadata.get(b"huggingface", "{}")).get("info", {}).get("features", {})
    found = {}
    for column, feature in features.items():
        item = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        if item.get("_type") == "ClassLabel" and item.get("names"):
            found[column] = item["names"]
    return found


def _values(column: Any, classes: list[str] | None) -> list[Any]:
    from pyarrow import types

    if types.is_temporal(column.type):
        cause = "holds a date or time. Save the column as text"
        return [Unreadable(cause, value) for value in _spelt_times(column)]
    if types.is_decimal(column.type):
        column = column.cast("string")
    values: list[Any] = column.to_pylist()
    return _named(values, classes) if classes else values


def _spelt_times(column: "pyarrow.Array") -> list[str | None]:
    """Python's own dates cannot hold every year and precision that Arrow's can."""
    from pyarrow import timestamp, types

    if types.is_interval(column.type):
        return [None] * len(column)
    zone = ""
    if types.is_timestamp(column.type) and column.type.tz:
        # Local time needs a database of time zones, which Arrow lacks on Windows.
        column, zone = column.cast(timestamp(column.type.unit)), "Z"
    return [time and time + zone for time in column.cast("string").to_pylist()]


def _named(value: Any, classes: list[str]) -> Any:
    if isinstance(value, list):
        return [_named(item, classes) for item in value]
    # Test sets hide their labels as -1.
    return None if value is None or value < 0 else classes[value]

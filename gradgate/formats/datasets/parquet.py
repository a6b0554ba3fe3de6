"""Parquet files, a few rows at a time."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gradgate.formats.compression import BLOCK
from gradgate.formats.datasets.columnar import IsWanted, opened, read_batches
from gradgate.formats.row import Found

_ROWS_AT_ONCE = 16


def read_parquet(path: Path, is_wanted: IsWanted) -> Iterator[Found]:
    with opened(path, "Parquet", (b"PAR1",)) as file:
        from pyarrow.parquet import ParquetFile

        table = ParquetFile(file, buffer_size=BLOCK, pre_buffer=False)

        def batches(wanted: list[str]) -> Iterator[Any]:
            for group in range(table.num_row_groups):  # one reader for all would keep them all
                yield from table.iter_batches(_ROWS_AT_ONCE, [group], wanted, use_threads=False)

        yield from read_batches(path, table.schema_arrow.names, is_wanted, batches)

"""Parquet and Arrow IPC files, whose rows become the objects that they would be in JSON."""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from io import BufferedReader
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, BinaryIO

from gradgate.files import refuse_lfs_pointer
from gradgate.formats import row
from gradgate.formats.compression import open_decompressed
from gradgate.formats.row import NumberedRow, Object, RowError, Struct, without_repeats
from gradgate.formats.text import BLOCK
from gradgate.oracle.spec.errors import GradgateError

IsWanted = Callable[[str], bool]  # of a column's name

_ROWS_AT_ONCE = 16  # of Parquet
_FILE, _STREAM = b"ARROW1", b"\xff" * 4  # Arrow's two layouts; `datasets` saves streams
_END_OF_STREAM = _STREAM + bytes(4)


def read_parquet(path: Path, is_wanted: IsWanted) -> Iterator[NumberedRow]:
    with _opened(path, "Parquet", (b"PAR1",)) as file:
        from pyarrow.parquet import ParquetFile

        table = ParquetFile(file, buffer_size=BLOCK, pre_buffer=False)

        def batches(wanted: list[str]) -> Iterator[Any]:
            for group in range(table.num_row_groups):  # one reader for all would keep them all
                yield from table.iter_batches(_ROWS_AT_ONCE, [group], wanted, use_threads=False)

        yield from _rows(path, table.schema_arrow.names, is_wanted, batches)


def read_arrow(path: Path, is_wanted: IsWanted) -> Iterator[NumberedRow]:
    with _opened(path, "Arrow", (_FILE, _STREAM)) as file:
        from pyarrow import ipc

        if file.read(len(_FILE)) == _FILE:
            reader = ipc.open_file(file)
            stored = map(reader.get_batch, range(reader.num_record_batches))
        else:
            file.seek(max(file.seek(0, os.SEEK_END) - len(_END_OF_STREAM), 0))
            if file.read() != _END_OF_STREAM:  # pyarrow takes a cut between batches for the end
                raise GradgateError(f"{path} ends in the middle of its Arrow data; copy it again.")
            file.seek(0)
            stored = reader = ipc.open_stream(file)

        def batches(wanted: list[str]) -> Iterator[Any]:
            for whole in stored:
                batch = whole.select(wanted)
                batch.validate(full=True)  # or a damaged offset is followed
                yield batch

        yield from _rows(path, reader.schema.names, is_wanted, batches)


@contextmanager
def _opened(path: Path, name: str, magic: tuple[bytes, ...]) -> Iterator[BinaryIO]:
    """Open a file of the format `name` for pyarrow, whose errors become GradgateErrors."""
    try:
        import pyarrow
    except ImportError:
        raise GradgateError(
            f"Reading {path} needs pyarrow: install gradgate's extra parquet."
        ) from None

    refuse_lfs_pointer(path)
    with open_decompressed(path) as file, ExitStack() as stack:
        if not file.read(len(_FILE)).startswith(magic):
            raise GradgateError(f"{path} is not {'an' if name[0] == 'A' else 'a'} {name} file.")
        file.seek(0)
        if not isinstance(file, BufferedReader):  # pyarrow seeks, which is slow if compressed
            compressed, file = file, stack.enter_context(TemporaryFile())
            shutil.copyfileobj(compressed, file)
            file.seek(0)
        try:
            yield file
        except (pyarrow.ArrowException, OSError) as error:
            cause = str(error).partition("\n")[0].removesuffix(".")
            raise GradgateError(f"Cannot read {path} as {name} ({cause}).") from None


def _rows(
    path: Path, names: list[str], is_wanted: IsWanted, batches: Callable[[list[str]], Iterable[Any]]
) -> Iterator[NumberedRow]:
    """Yield each row with its number. `batches` reads the wanted columns; the others are True."""
    with row.at_line(path, 1):
        unread = without_repeats([(name, True) for name in names])
    rows = (
        row.attempt(_converted, batch.slice(at, 1), fields, is_large)
        for batch in batches(list(filter(is_wanted, names)) or names[:1])
        for fields, is_large in [(list(batch.schema), batch.nbytes > row.LONGEST)]
        for at in range(batch.num_rows)
    )
    for number, found in enumerate(rows, 1):
        yield number, found if isinstance(found, RowError) else unread | found


def _converted(one: Any, fields: list[Any], may_be_large: bool) -> Object:
    """Convert a batch of one row to a dict."""
    row.check_length(one.nbytes if may_be_large else 0, unit="bytes")
    try:
        [values] = one.to_pylist()
        return {field.name: _plain(values[field.name], field.type) for field in fields}
    except (ValueError, OverflowError, RecursionError) as error:
        raise RowError(f"a value cannot be read ({error})") from None


def _plain(value: Any, kind: Any) -> Any:
    """Convert a value of the Arrow type `kind` to what JSON would hold."""
    if isinstance(value, dict):
        return Struct({k: _plain(v, kind.field(k).type) for k, v in value.items()})
    if isinstance(value, list) and hasattr(kind, "item_type"):  # a map
        return without_repeats([(str(k), _plain(v, kind.item_type)) for k, v in value])
    if isinstance(value, list):
        return [_plain(item, kind.value_type) for item in value]
    if isinstance(value, str) and getattr(kind, "extension_name", None) == "arrow.json":
        return row.parse(value, "a value")
    if isinstance(value, bytes):
        with suppress(UnicodeDecodeError):
            return value.decode()
    return value if isinstance(value, str | bytes | int | float | None) else str(value)

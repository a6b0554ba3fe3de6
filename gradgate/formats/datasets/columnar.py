"""What Parquet and Arrow share: their rows as the objects that the same data would be in JSON."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, BinaryIO

from gradgate.files import refuse_lfs_pointer, trying_to
from gradgate.formats import row
from gradgate.formats.compression import blocks
from gradgate.formats.row import (
    Found,
    Object,
    RowError,
    Struct,
    at_line,
    attempt,
    check_length,
    parse,
    without_repeats,
)
from gradgate.oracle.spec.errors import GradgateError

IsWanted = Callable[[str], bool]  # of a column's name


@contextmanager
def opened(path: Path, name: str, magic: tuple[bytes, ...]) -> Iterator[BinaryIO]:
    """A file of the format `name`, for pyarrow. One that was compressed whole is unpacked first."""
    try:
        import pyarrow
    except ImportError:
        raise GradgateError(
            f"Reading {path} needs pyarrow: install gradgate's extra parquet."
        ) from None

    refuse_lfs_pointer(path)
    with trying_to(f"read {path}"), ExitStack() as stack:
        file: BinaryIO = stack.enter_context(path.open("rb"))
        if not file.read(max(map(len, magic))).startswith(magic):
            content = blocks(path)
            if not (first := next(content, b"")).startswith(magic):
                raise GradgateError(f"{path} is not {'an' if name[0] == 'A' else 'a'} {name} file.")
            file = stack.enter_context(TemporaryFile())
            file.writelines(chain([first], content))
        file.seek(0)
        try:
            yield file
        except (pyarrow.ArrowException, OSError) as error:
            cause = str(error).partition("\n")[0].removesuffix(".")
            raise GradgateError(f"Cannot read {path} as {name} ({cause}).") from None


def read_batches(
    path: Path,
    names: list[str],
    is_wanted: IsWanted,
    batches: Callable[[list[str]], Iterable[Any]],
) -> Iterator[Found]:
    """Each row with its number. `batches` reads the wanted columns; the others stand as True."""
    with at_line(path, 1):
        unread = without_repeats([(name, True) for name in names])
    rows = (
        attempt(_converted, batch.slice(at, 1), fields, is_large)
        for batch in batches(list(filter(is_wanted, names)) or names[:1])
        for fields, is_large in [(list(batch.schema), batch.nbytes > row.LONGEST)]
        for at in range(batch.num_rows)
    )
    for number, found in enumerate(rows, 1):
        yield number, found if isinstance(found, RowError) else unread | found


def _converted(one: Any, fields: list[Any], may_be_large: bool) -> Object:
    check_length(one.nbytes if may_be_large else 0, unit="bytes")
    try:
        [values] = one.to_pylist()
        return {field.name: _plain(values[field.name], field.type) for field in fields}
    except (ValueError, OverflowError, RecursionError) as error:
        raise RowError(f"a value cannot be read ({error})") from None


def _plain(value: Any, kind: Any) -> Any:
    if isinstance(value, dict):
        return Struct({k: _plain(v, kind.field(k).type) for k, v in value.items()})
    if isinstance(value, list) and hasattr(kind, "item_type"):  # a map
        return without_repeats([(str(k), _plain(v, kind.item_type)) for k, v in value])
    if isinstance(value, list):
        return [_plain(item, kind.value_type) for item in value]
    if isinstance(value, str) and getattr(kind, "extension_name", None) == "arrow.json":
        return parse(value, "a value")
    if isinstance(value, bytes):
        with suppress(UnicodeDecodeError):
            return value.decode()
    return value if isinstance(value, str | bytes | int | float | None) else str(value)

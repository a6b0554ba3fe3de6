"""Reading gzip, bzip2, xz and Zstandard files, recognised by their magic numbers.

xopen and fsspec go by the name first, so they fail on a .gz that a browser has unpacked.
"""

import bz2
import gzip
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from gradgate.files import trying_to
from gradgate.oracle.spec.errors import GradgateError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_SUFFIXES = (".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd")
_MAGIC = re.compile(
    rb"(?P<gzip>\x1f\x8b)"
    rb"|(?P<bzip2>BZh[1-9](?:1AY&SY|\x17rE8P\x90))"
    rb"|(?P<xz>\xfd7zXZ\0)"
    rb"|(?P<Zstandard>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)"  # or a frame to skip, as pzstd's
)
_OPENERS: dict[str, Callable[[BinaryIO], Any]] = {
    "gzip": gzip.open,
    "bzip2": bz2.open,
    "xz": lzma.open,
    "Zstandard": zstd.open,
}


def suffix_of(path: Path) -> str:
    """The lower-case suffix under any compression suffix: ".jsonl" for a.JSONL.gz."""
    return (Path(path.stem) if path.suffix.lower() in _SUFFIXES else path).suffix.lower()


@contextmanager
def open_decompressed(path: Path) -> Iterator[BinaryIO]:
    """Open the file's content for reading. A truncated or damaged stream is a GradgateError."""
    with trying_to(f"read {path}"), path.open("rb") as file:
        if not (magic := _MAGIC.match(file.peek(16))):
            yield file
            return
        try:
            with _OPENERS[str(magic.lastgroup)](file) as content:
                yield content
        except EOFError:
            raise GradgateError(
                f"{path} ends in the middle of its {magic.lastgroup} data; copy it again."
            ) from None
        except (OSError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
            raise GradgateError(f"Cannot unpack {path} as {magic.lastgroup} ({error}).") from None

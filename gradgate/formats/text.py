"""Text files as editors really save them: with a byte-order mark, in UTF-16, with CRLF."""

import codecs
import re
from collections.abc import Iterator
from io import TextIOWrapper
from pathlib import Path
from typing import Any

from gradgate.files import LFS_MAGIC, LFS_POINTER
from gradgate.formats.compression import open_decompressed
from gradgate.formats.row import RowError
from gradgate.oracle.spec.errors import GradgateError

BLOCK = 2**20  # characters or bytes that are read at a time
LONGEST_WHOLE = 2**28  # characters in a file that is held whole, such as a tokenizer.json

_START = 8  # bytes, in which a zero shows that the whole file is not UTF-8
# UTF-32 comes first because its little-endian mark begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "UTF-32LE",
    codecs.BOM_UTF32_BE: "UTF-32BE",
    codecs.BOM_UTF16_LE: "UTF-16LE",
    codecs.BOM_UTF16_BE: "UTF-16BE",
}
_NOT_TEXT = {
    rb"PK\x03\x04": "a zip file or a workbook; unpack it, or save the sheet as CSV",
    rb"(?s).{257}ustar[ \0]{1,2}[0\0]": "a tar archive; unpack it and give the folder",
    rb"PAR1\x15": "a Parquet file; end its name in .parquet",
    rb"ARROW1\0|\xff{4}": "an Arrow file; end its name in .arrow",
    rb"%PDF-": "a PDF file; extract its text first",
    LFS_MAGIC: LFS_POINTER,
}
_MARKS_IN_MARGIN = re.compile("\n\ufeff+")  # as in files that were joined end to end
_ZERO = (
    "there is a zero byte, as in a binary file or in UTF-16 without a byte-order mark; save the "
    "file as UTF-8 text"
)
_ESCAPED_BYTE = re.compile("[\udc00-\udcff]")


def _escape(error: Any) -> tuple[str, int]:
    """Decode a bad byte to a surrogate, as "surrogateescape" does, but in UTF-16 and 32 too."""
    return chr(0xDC00 + error.object[error.start]), error.end


codecs.register_error("gradgate.escape", _escape)


def read_text(path: Path) -> str:
    """Read a whole file, such as a config or a template. Training data is read in pieces."""
    pieces, size = [], 0
    for piece in decoded(path):
        pieces.append(piece)
        if (size := size + len(piece)) > LONGEST_WHOLE:
            raise GradgateError(f"{path} has more than {LONGEST_WHOLE:,} characters.")
    return "".join(pieces)


def text_pieces(path: Path) -> Iterator[str]:
    """Yield a training text in pieces. It ends in exactly one newline, since editors differ."""
    newlines = 0  # held back until more text follows
    for piece in decoded(path):
        if text := piece.rstrip("\n"):
            yield from ("\n" * min(left, BLOCK) for left in range(newlines, 0, -BLOCK))
            yield text
            newlines = 0
        newlines += len(piece) - len(text)
    yield "\n"


def decoded(path: Path, keeps_bad_bytes: bool = False) -> Iterator[str]:
    """Yield the file's text in pieces, without byte-order marks and with plain newlines.

    With `keeps_bad_bytes`, those of UTF-8 stay in the text, for `check_bytes` to find in a row.
    """
    line, last, is_blank = 1, "\n", True
    with open_decompressed(path) as content:
        encoding = _encoding(path, start := content.read(512))
        is_lenient = keeps_bad_bytes and encoding == "UTF-8" and 0 not in start[:_START]
        content.seek(0)
        file = TextIOWrapper(content, encoding, errors="gradgate.escape")
        while piece := file.read(BLOCK):
            if not is_lenient and (bad := _bad_byte(piece, encoding)):
                line += piece.count("\n", 0, bad[0])
                raise GradgateError(f"{path}, line {line}: {bad[1]}.")
            if piece := _MARKS_IN_MARGIN.sub("\n", last + piece)[1:]:
                line, last = line + piece.count("\n"), piece[-1]
                is_blank = is_blank and piece.isspace()
                yield piece
    if is_blank:
        raise GradgateError(f"{path} is empty.")


def check_bytes(text: str) -> None:
    """Refuse a row in which `decoded` has kept a bad byte."""
    if bad := _bad_byte(text, "UTF-8"):
        raise RowError(bad[1])


def _bad_byte(text: str, encoding: str) -> tuple[int, str] | None:
    """The position of a zero or an undecodable byte in the text, and a message about it."""
    if encoding == "UTF-8" and "\0" in text:
        return text.index("\0"), _ZERO
    if not text.isascii() and (escaped := _ESCAPED_BYTE.search(text)):
        byte = ord(escaped[0]) - 0xDC00
        return escaped.start(), f"byte {byte:#04x} is not valid {encoding}; save the file as UTF-8"
    return None


def _encoding(path: Path, start: bytes) -> str:
    """The encoding that the byte-order mark names, or UTF-8. Known binary formats are refused."""
    for magic, kind in _NOT_TEXT.items():
        if re.match(magic, start):
            raise GradgateError(f"{path} is {kind}.")
    return next((name for mark, name in _MARKS.items() if start.startswith(mark)), "UTF-8")

"""Text files as editors really save them: with a byte-order mark, in UTF-16, with CRLF."""

import codecs
import re
from collections.abc import Iterator
from io import IncrementalNewlineDecoder
from itertools import chain
from pathlib import Path

from gradgate.files import LFS_MAGIC, LFS_POINTER
from gradgate.formats.compression import BLOCK, blocks
from gradgate.formats.row import RowError
from gradgate.oracle.spec.errors import GradgateError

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
_ESCAPED_BYTE = re.compile("[\udc80-\udcff]")


def read_text(path: Path) -> str:
    """A whole file, such as a config or a template. Training data is read in pieces."""
    pieces, size = [], 0
    for piece in decoded(path):
        pieces.append(piece)
        if (size := size + len(piece)) > LONGEST_WHOLE:
            raise GradgateError(f"{path} has more than {LONGEST_WHOLE:,} characters.")
    return "".join(pieces)


def text_pieces(path: Path) -> Iterator[str]:
    """A text to train on, cut anywhere. It ends in exactly one newline, since editors differ."""
    newlines = 0  # held back until more text follows
    for piece in decoded(path):
        if text := piece.rstrip("\n"):
            yield from ("\n" * min(left, BLOCK) for left in range(newlines, 0, -BLOCK))
            yield text
            newlines = 0
        newlines += len(piece) - len(text)
    yield "\n"


def decoded(path: Path, keeps_bad_bytes: bool = False) -> Iterator[str]:
    """The file's text in pieces, without byte-order marks and with plain newlines.

    With `keeps_bad_bytes`, those of UTF-8 stay in the text, for `check_bytes` to find in a row.
    """
    content = blocks(path)
    first = next(content, b"")
    encoding = _encoding(path, first)
    is_lenient = keeps_bad_bytes and encoding == "UTF-8" and 0 not in first[:_START]
    errors = "surrogateescape" if is_lenient else "strict"
    characters = codecs.getincrementaldecoder(encoding)(errors)
    decoder = IncrementalNewlineDecoder(characters, translate=True)
    line, last, is_blank = 1, "\n", True
    for block in chain([first], content, [b""]):
        pending = "\r" * (decoder.getstate()[1] & 1)  # it waits to see whether "\n" follows
        if encoding == "UTF-8" and not is_lenient and (at := block.find(0)) >= 0:
            line += _line_breaks(pending + block[:at].decode("latin-1"))
            raise GradgateError(f"{path}, line {line}: {_ZERO}.")
        try:
            piece = decoder.decode(block, final=not block)
        except UnicodeDecodeError as error:
            line += _line_breaks(pending + error.object[: error.start].decode(encoding))
            cause = _not_valid(error.object[error.start], encoding)
            raise GradgateError(f"{path}, line {line}: {cause}.") from None
        if piece := _MARKS_IN_MARGIN.sub("\n", last + piece)[1:]:
            line, last = line + piece.count("\n"), piece[-1]
            is_blank = is_blank and piece.isspace()
            yield piece
    if is_blank:
        raise GradgateError(f"{path} is empty.")


def check_bytes(text: str) -> None:
    """Refuse a row in which `decoded` has kept a bad byte."""
    if "\0" in text:
        raise RowError(_ZERO)
    if not text.isascii() and (escaped := _ESCAPED_BYTE.search(text)):
        raise RowError(_not_valid(ord(escaped[0]) - 0xDC00, "UTF-8"))


def _not_valid(byte: int, encoding: str) -> str:
    return f"byte {byte:#04x} is not valid {encoding}; save the file as UTF-8"


def _line_breaks(text: str) -> int:
    return text.count("\n") + text.count("\r") - text.count("\r\n")


def _encoding(path: Path, start: bytes) -> str:
    for magic, kind in _NOT_TEXT.items():
        if re.match(magic, start):
            raise GradgateError(f"{path} is {kind}.")
    return next((name for mark, name in _MARKS.items() if start.startswith(mark)), "UTF-8")

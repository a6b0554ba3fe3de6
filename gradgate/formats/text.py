"""Text files as editors really save them: with a byte-order mark, in UTF-16, with CRLF."""

import codecs
from pathlib import Path

from gradgate.files import trying_to
from oracle.spec.errors import GradgateError

# UTF-32 comes first because its little-endian mark begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "UTF-32",
    codecs.BOM_UTF32_BE: "UTF-32",
    codecs.BOM_UTF16_LE: "UTF-16",
    codecs.BOM_UTF16_BE: "UTF-16",
}
_PACKED = {
    b"\x1f\x8b": "gzip",
    b"\x28\xb5\x2f\xfd": "Zstandard",
    b"\xfd7zXZ": "xz",
    b"PK\x03\x04": "zip",
    b"PAR1\x15": "Parquet",
    b"%PDF-": "PDF",
}


def read_text(path: Path) -> str:
    """The file's text, without byte-order marks and with every line ending in a plain newline."""
    with trying_to(f"read {path}"):
        raw = path.read_bytes()
    for magic, kind in _PACKED.items():
        if raw.startswith(magic):
            raise GradgateError(f"{path} is a {kind} file; extract its text first.")

    encoding = next((name for mark, name in _MARKS.items() if raw.startswith(mark)), "UTF-8")
    if encoding == "UTF-8" and b"\0" in raw:
        raise GradgateError(
            f"{path} holds zero bytes, so it is binary, or UTF-16 without a byte-order mark; "
            "save it as UTF-8."
        )
    try:
        text = _tidy(raw.decode(encoding))
    except UnicodeDecodeError as error:
        line = _tidy(raw[: error.start].decode(encoding, "replace")).count("\n") + 1
        raise GradgateError(
            f"{path}, line {line}: byte {raw[error.start]:#04x} is not valid {encoding}; "
            "save the file as UTF-8."
        ) from None
    if not text or text.isspace():
        raise GradgateError(f"{path} is empty.")
    return text


def _tidy(text: str) -> str:
    """Files that were joined end to end have a byte-order mark at the start of later lines too."""
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    return text.lstrip("\ufeff").replace("\n\ufeff", "\n")

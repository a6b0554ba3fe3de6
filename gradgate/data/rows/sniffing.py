"""The format of a data file, from its name or, where that says plain text, from how it starts.

Excel saves a sheet as "Unicode Text" in a .txt, and Notepad adds .txt to any name.
"""

import re
from contextlib import suppress
from pathlib import Path

from gradgate.data.rows.columns import holds_text
from gradgate.data.rows.kinds import KINDS, kind_of_row
from gradgate.formats.compression import suffix_of
from gradgate.formats.datasets.jsonl import read_objects
from gradgate.formats.row import fold
from gradgate.formats.text import decoded
from gradgate.oracle.spec.errors import GradgateError

ROWS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow")
DOCUMENTS = (".md", ".rst")  # always plain text

FIRST_KEY = re.compile(r'[\s\[]*\{\s*"\w+"\s*:')
_SEEN = 4096  # characters


def rows_suffix(path: Path) -> str | None:
    """The suffix of the format in which the file holds rows, or None for plain text."""
    if (suffix := suffix_of(path)) in ROWS:
        return suffix
    if suffix == ".txt" and (inner := Path(path.stem).suffix.lower()) in (".jsonl", ".csv", ".tsv"):
        return inner
    if suffix not in DOCUMENTS:
        with suppress(GradgateError):  # the reader of plain text reports what matters
            return _by_content(path)
    return None


def _by_content(path: Path) -> str | None:
    """The suffix of rows, if the file starts with known keys. Other JSON and tables are text."""
    start = next(decoded(path, keeps_bad_bytes=True))[:_SEEN].lstrip()
    if FIRST_KEY.match(start):
        _, first = next(read_objects(path))
        keys = list(first) if isinstance(first, dict) else []
        is_row = (
            kind_of_row(dict.fromkeys(map(fold, keys)), KINDS) or sum(map(holds_text, keys)) > 1
        )
        return ".jsonl" if is_row else None
    header, _, below = start.replace('"', "").partition("\n")
    for delimiter in "\t,;|":
        names = header.split(delimiter)
        is_table = delimiter in below and names[0] and sum(map(holds_text, names)) > 1
        if is_table and all(len(name.split()) < 4 for name in names):
            return ".csv"
    return None

"""From the files, folders and patterns that a user names to the data files that they mean."""

import glob
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Literal

from gradgate.files import trying_to
from gradgate.formats.compression import blocks, suffix_of
from gradgate.formats.run_folder import ADAPTER, IDENTITY, LOCK, METRICS, RESOLVED
from oracle.spec.errors import GradgateError

_ROWS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
_TOKENS = (".idx", ".bin")
_TEXT = (".txt", ".text", ".md", ".rst")  # in a folder; a file that is named may end in anything
_LONGEST_BLANK = 1024  # bytes in a file that is opened to see whether it is empty
# Hidden files, Office's locks, and what data sets say about themselves.
_NOT_DATA = re.compile(
    r"\.|~\$|__MACOSX$|(readme|licen[cs]e)(\.|$)|(dataset_(infos?|dict)|state)\.json$",
    re.IGNORECASE,
)


def kind_of(path: Path) -> Literal["text", "rows", "tokens"]:
    if path.suffix in _TOKENS:
        return "tokens"
    return "rows" if suffix_of(path) in _ROWS else "text"


def find_files(given: Sequence[Path]) -> list[Path]:
    """Each file once, in the order given and then by name. A .bin and its .idx are the .idx."""
    found: dict[Path, Path] = {}  # by where each really is
    passed, repeated = [], []
    for name in given:
        with trying_to(f"read {name}"):
            met = dict(_meant(name))
        if not any(met.values()):
            raise GradgateError(
                f"{name} holds no data file: none that ends in {', '.join(_ROWS + _TEXT)} or .idx "
                "and is not empty. Name others by a pattern, such as 'code/**/*.py'."
            )
        for path, is_taken in met.items():
            if not is_taken:
                passed.append(path)
            elif (real := path.resolve()) in found:
                repeated.append(path)
            else:
                found[real] = path
    taken = set(found.values())
    _tell([path for path in passed if path not in taken], "empty, hidden or not data")
    _tell(repeated, "given before")
    return list(dict.fromkeys(map(_indexed, found.values())))


def _meant(name: Path) -> Iterator[tuple[Path, bool]]:
    """Whatever the name covers, and whether it is taken."""
    if name.is_dir():
        yield from _within(name)
    elif name.is_file():
        yield name, True
    elif name.exists():
        raise GradgateError(f"{name} is not a file, and data is read more than once; save it.")
    elif (index := Path(f"{name}.idx")).is_file():
        yield index, True
    elif (expanded := Path(os.path.expanduser(name))) != name:  # noqa: PTH111, as Path's can raise
        yield from _meant(expanded)  # quotes keep the shell from it
    elif matches := sorted(map(Path, glob.glob(str(name), recursive=True))):  # noqa: PTH207
        # A run's folder that is named before any wildcard is meant.
        fixed = len([*takewhile(lambda part: glob.escape(part) == part, name.parts)])
        for path in matches:
            matched = (each for each in (path, *path.parents) if len(each.parts) > fixed)
            if any(map(_is_output, matched)):
                yield path, False
            elif path.is_dir():
                yield from _within(path)
            else:
                yield path, _has_content(path)
    elif glob.escape(str(name)) != str(name):
        raise GradgateError(f"No file matches {name}.")
    else:
        name.stat()  # the system says why


def _within(folder: Path, above: Iterable[Path] = ()) -> Iterator[tuple[Path, bool]]:
    """Links are followed, except back to a folder `above`."""
    above = (*above, folder.resolve())
    for path in sorted(folder.iterdir()):
        if _NOT_DATA.match(path.name) or _is_output(path):
            yield path, False
        elif not path.is_dir():
            yield path, _is_data(path) and _has_content(path)
        elif path.resolve() not in above:
            yield from _within(path, above)


def _is_output(path: Path) -> bool:
    """A run's folder, or what a run wrote beside its data. A data set may be identity.json too."""
    folder = path.parent if path.name in (IDENTITY, METRICS, ADAPTER) else path
    return (folder / IDENTITY).exists() and any((folder / n).exists() for n in (LOCK, RESOLVED))


def _is_data(path: Path) -> bool:
    if path.suffix in _TOKENS:
        return all(path.with_suffix(suffix).exists() for suffix in _TOKENS)
    return suffix_of(path) in _ROWS + _TEXT


def _has_content(path: Path) -> bool:
    """A lone newline or byte-order mark is none, nor is an archive of nothing."""
    if not path.is_file():
        return False
    if path.stat().st_size > _LONGEST_BLANK or path.suffix in _TOKENS:
        return True
    return bool(next(blocks(path), b"").strip(b" \t\r\n\0\xef\xbb\xbf\xfe\xff"))


def _indexed(path: Path) -> Path:
    """The .idx for either of a pair of token files, and any other file itself."""
    if kind_of(path) != "tokens":
        return path
    for half in map(path.with_suffix, _TOKENS):
        if not half.is_file():
            raise GradgateError(f"{path} is half of a pair of token files, but {half} is missing.")
    return path.with_suffix(".idx")


def _tell(paths: Sequence[Path], reason: str) -> None:
    if paths:
        more = f" and {len(paths) - 3:,} more" if paths[3:] else ""
        names = ", ".join(map(str, paths[:3]))
        warnings.warn(f"Passed over {names}{more}, as {reason}.", stacklevel=3)

"""Finding the data files that a user's files, folders, patterns and Hub names stand for."""

import glob
import os
import re
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Literal, NamedTuple

from gradgate.data.rows.sniffing import DOCUMENTS, ROWS, rows_suffix
from gradgate.data.rows.splits import TEST, TRAIN, VALIDATION, splits_named, splits_of
from gradgate.files import trying_to
from gradgate.formats.compression import open_decompressed, suffix_of
from gradgate.formats.datasets.hub import files_by_split, is_on_hub
from gradgate.formats.datasets.saved_dataset import DICT, INFO, STATE, listed_in
from gradgate.formats.native.run_folder import ADAPTER, IDENTITY, LOCK, METRICS, RESOLVED
from gradgate.formats.text import BLOCK
from gradgate.oracle.spec.errors import GradgateError

_TOKENS = (".idx", ".bin")
_TEXT = (".txt", ".text", *DOCUMENTS)  # in a folder; a file that is named may end in anything
_LONGEST_BLANK = 1024  # bytes in a file that is opened to see whether it is empty
# Hidden files, Office's locks, and what data sets say about themselves.
_NOT_DATA = re.compile(
    r"\.|~\$|__MACOSX$|(readme|licen[cs]e)(\.|$)|(dataset_(infos?|dict)|state)\.json$",
    re.IGNORECASE,
)

_CACHED = re.compile(r"cache-.*\.arrow")  # what a call of `map` or `filter` in datasets left
# Why a file is not taken, where it is not for being in another split.
_IGNORED, _NO_SPLIT, _REPEATED = "empty, hidden or not data", "in no split", "given before"


class Splits(NamedTuple):
    train: list[Path]
    validation: list[Path]
    test: list[Path]


def kind_of(path: Path) -> Literal["text", "rows", "tokens"]:
    if path.suffix in _TOKENS:
        return "tokens"
    return "rows" if rows_suffix(path) else "text"


def find_splits(given: Sequence[Path]) -> Splits:
    """Find each split's files. A warning names the test split and all else that is left out.

    Only folders and the Hub have splits. A file that is named or matched is for training.
    """
    found = _by_split([_classify(name, needs_train=True) for name in given])
    _warn_of_unused(found, TRAIN, VALIDATION)
    return Splits(*(found.get(split, []) for split in Splits._fields))


def find_files(given: Sequence[Path]) -> list[Path]:
    """The files to train on, each once, in the order given and then by name."""
    found = _by_split([_classify(name, needs_train=True) for name in given])
    _warn_of_unused(found, TRAIN)
    return found.get(TRAIN, [])


def find_held_out(given: Sequence[Path]) -> list[Path]:
    """The files to evaluate on: each name's validation split, else its test split, else all."""
    wanted, chosen = "held out", []
    for name in given:
        parts = _classify(name, needs_train=False)
        best = next(split for split in (VALIDATION, TEST, TRAIN) if split in parts.values())
        chosen.append({path: wanted if part == best else part for path, part in parts.items()})
    found = _by_split(chosen, wanted)
    _warn_of_unused(found, wanted)
    return found.get(wanted, [])


def _classify(name: Path, needs_train: bool) -> dict[Path, str]:
    """Map each path that the name covers to its split, or to the reason why it has none."""
    with trying_to(f"read {name}"):
        parts = dict(_expand(name, needs_train))
    if set(parts.values()) <= {_IGNORED}:
        raise GradgateError(
            f"{name} holds no data file: none that ends in {', '.join(ROWS + _TEXT)} or .idx "
            "and is not empty. Name others by a pattern, such as 'code/**/*.py'."
        )
    return parts


def _by_split(met: Sequence[dict[Path, str]], wanted: str = TRAIN) -> dict[str, list[Path]]:
    """Group files by split, each once, with `wanted` first. A .bin and its .idx count as one."""
    pairs = [pair for parts in met for pair in parts.items()]
    found: dict[str, dict[Path, None]] = {}
    seen = set()  # where each really is
    for path, part in sorted(pairs, key=lambda pair: (pair[1] != wanted, pair[1] == _IGNORED)):
        if (real := os.path.realpath(path)) not in seen:
            found.setdefault(part, {})[path if part == _IGNORED else _indexed(path)] = None
        elif part == wanted:
            found.setdefault(_REPEATED, {})[path] = None
        seen.add(real)
    return {part: list(paths) for part, paths in found.items()}


def _expand(name: Path, needs_train: bool) -> Iterator[tuple[Path, str]]:
    """Yield the paths that a file, folder or pattern stands for, each with its split."""
    if is_on_hub(name):
        yield from _from_hub(name, needs_train)
    elif name.is_dir():
        yield from _split(name, needs_train)
    elif name.is_file():
        yield name, TRAIN
    elif name.exists():
        raise GradgateError(f"{name} is not a file, and data is read more than once; save it.")
    elif (index := Path(f"{name}.idx")).is_file():
        yield index, TRAIN
    elif (expanded := Path(os.path.expanduser(name))) != name:  # noqa: PTH111, as Path's can raise
        yield from _expand(expanded, needs_train)  # quotes keep the shell from it
    elif matches := sorted(map(Path, glob.glob(str(name), recursive=True))):  # noqa: PTH207
        # A run's folder that is named before any wildcard is meant.
        fixed = len([*takewhile(lambda part: glob.escape(part) == part, name.parts)])
        for path in matches:
            matched = (each for each in (path, *path.parents) if len(each.parts) > fixed)
            if any(map(_is_output, matched)) or _CACHED.fullmatch(path.name):
                yield path, _IGNORED
            elif path.is_dir():
                yield from _split(path, needs_train)
            else:
                yield path, TRAIN if _has_content(path) else _IGNORED
    elif glob.escape(str(name)) != str(name):
        raise GradgateError(f"No file matches {name}.")
    else:
        name.stat()  # the system says why


def _from_hub(name: Path, needs_train: bool) -> Iterator[tuple[Path, str]]:
    """Yield the files of a data set on the Hub, each with its split."""
    files = files_by_split(name)
    splits = splits_named(files)
    if not (TRAIN in splits.values() if needs_train else any(splits.values())):
        raise GradgateError(
            f"{name} has the splits {', '.join(files)}; name one, as in hf:OWNER/NAME:SPLIT."
        )
    for split, paths in files.items():
        yield from ((path, splits[split] or _NO_SPLIT) for path in paths)


def _split(folder: Path, needs_train: bool) -> Iterator[tuple[Path, str]]:
    """Yield the paths in a folder, each with its split."""
    met = dict(_walk(folder))
    stems = {path: _stem(path).relative_to(folder) for path, is_data in met.items() if is_data}
    texts = {path for path in stems if kind_of(path) == "text"}
    splits = splits_of(folder, stems, texts, needs_train)
    if needs_train and not splits:
        _refuse_held_out(splits_of(folder, stems, texts, needs_train=False), texts)
    for path, is_data in met.items():
        yield path, (splits.get(path, TRAIN) or _NO_SPLIT) if is_data else _IGNORED


def _refuse_held_out(splits: Mapping[Path, str | None], texts: Collection[Path]) -> None:
    """Refuse test or validation rows that lie beside other files, with no train split."""
    named = [path for path, split in splits.items() if split in (VALIDATION, TEST)]
    if named and named[0] not in texts and len(set(splits.values())) > 1:
        raise GradgateError(
            f"{named[0]} looks held out, but no file beside it is named as the train split; give "
            "the files to train on by name or by a pattern."
        )


def _stem(path: Path) -> Path:
    """The part of a data file's path that may name its split."""
    if (suffix := suffix_of(path)) in DOCUMENTS:  # their names are titles
        return path.parent
    return path.parent / path.name[: path.name.lower().rindex(suffix)]


def _walk(folder: Path, above: Iterable[Path] = ()) -> Iterator[tuple[Path, bool]]:
    """Yield a folder's paths and whether each is data. Links are followed, except in a cycle."""
    above = (*above, folder.resolve())
    inside, listed = sorted(folder.iterdir()), listed_in(folder)
    if listed is not None:
        own = {*listed, *(folder / name for name in (STATE, INFO, DICT))}
        yield from ((path, False) for path in inside if path not in own)
    for path in inside if listed is None else listed:
        if listed and path.is_file():
            yield path, True  # a shard that is empty is damaged
        elif _NOT_DATA.match(path.name) or _is_output(path):
            yield path, False
        elif not path.is_dir():
            yield path, _is_data(path) and _has_content(path)
        elif path.resolve() not in above:
            yield from _walk(path, above)


def _is_output(path: Path) -> bool:
    """Whether it is a run's folder or a run's file. A data set may be named identity.json too."""
    folder = path.parent if path.name in (IDENTITY, METRICS, ADAPTER) else path
    return (folder / IDENTITY).exists() and any((folder / n).exists() for n in (LOCK, RESOLVED))


def _is_data(path: Path) -> bool:
    if path.suffix in _TOKENS:
        return all(path.with_suffix(suffix).exists() for suffix in _TOKENS)
    return suffix_of(path) in ROWS + _TEXT and not _CACHED.fullmatch(path.name)


def _has_content(path: Path) -> bool:
    """Whether the file holds more than white space and a byte-order mark, once decompressed."""
    if not path.is_file():
        return False
    if path.stat().st_size > _LONGEST_BLANK or path.suffix in _TOKENS:
        return True
    with open_decompressed(path) as content:
        return bool(content.read(BLOCK).strip(b" \t\r\n\0\xef\xbb\xbf\xfe\xff"))


def _indexed(path: Path) -> Path:
    """The .idx for either of a pair of token files, and any other file itself."""
    if kind_of(path) != "tokens":
        return path
    for half in map(path.with_suffix, _TOKENS):
        if not half.is_file():
            raise GradgateError(f"{path} is half of a pair of token files, but {half} is missing.")
    return path.with_suffix(".idx")


def _warn_of_unused(found: dict[str, list[Path]], *used: str) -> None:
    """Warn of the files that are in none of the `used` splits."""
    for part, paths in found.items():
        if part not in used:
            reason = f"the {part} split" if part in Splits._fields else part
            more = f" and {len(paths) - 3:,} more" if paths[3:] else ""
            names = ", ".join(map(str, paths[:3]))
            warnings.warn(f"Passed over {names}{more}, as {reason}.", stacklevel=3)

"""Assigning a folder's files to the train, validation and test splits, by their names.

The words, but for holdout and heldout, are those of Hugging Face's `datasets`, which takes any name
with such a word for a split. Here the folder as a whole must also look like a data set, since it
may be a corpus with a test-of-time.txt.
"""

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from gradgate.formats.datasets.saved_dataset import DICT

TRAIN, VALIDATION, TEST = "train", "validation", "test"

_WORDS = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("validation", "valid", "val", "dev"), VALIDATION),
    **dict.fromkeys(("test", "testing", "eval", "evaluation", "holdout", "heldout"), TEST),
}
_FILLERS = {"", "data", "dataset", "set", "split", "part", "shard"}
_SHARD = re.compile(r"-\d{5}-of-\d{5}.*")  # a hash may follow
_BETWEEN_WORDS = re.compile(r"[-._ 0-9]+|(?<=[a-z])(?=(?:set|data)(?![a-z]))")


class _Name(NamedTuple):
    """The name of a file or a folder, with one split's word in it."""

    split: str
    rest: tuple[str, ...]  # its other words
    folder: Path  # the one that it is in


def splits_of(
    folder: Path, stems: Mapping[Path, Path], texts: Collection[Path], needs_train: bool = True
) -> dict[Path, str | None]:
    """Each file's split, or None for one that lies beside splits and is in none.

    `stems` has each file's path within the folder, without suffixes, and `texts` are the files of
    plain text. The result is empty if the folder has no splits.
    """
    names = {path: _names_in(folder, stem) for path, stem in stems.items()}
    every = {name for found in names.values() for name in found}
    paired = {n.rest for n in every if n.split == TRAIN} & {
        n.rest for n in every if n.split != TRAIN
    }
    named: dict[Path, _Name] = {}
    for path, found in names.items():
        bare = [name for name in found if not name.rest]
        loose = [name for name in found if name.rest in paired or path not in texts]
        if bare or loose:
            named[path] = (bare or loose)[-1]

    homes = {name.folder for name in named.values()}
    strays = {path for path in stems if path not in named and not homes.isdisjoint(path.parents)}
    splits = {name.split for name in named.values()}
    is_saved_dict = any((home / DICT).is_file() for home in homes)
    if (needs_train and TRAIN not in splits) or (splits <= {TRAIN} and not is_saved_dict):
        return {}
    if (
        strays
        and not is_saved_dict
        and all(name.rest and name.rest not in paired for name in named.values())
    ):
        return {}  # the words are there by chance
    if len(strays) > len(named) and all(path in texts for path in named):
        return {}  # a corpus, some of whose titles are such words
    rest = dict.fromkeys(stems, TRAIN) | dict.fromkeys(strays)
    return rest | {path: name.split for path, name in named.items()}


def splits_named(names: Collection[str]) -> dict[str, str | None]:
    """What each split of a data set on the Hub is for. A lone one is trained on."""
    return {name: TRAIN if len(names) == 1 else _WORDS.get(name.lower()) for name in names}


def _names_in(folder: Path, stem: Path) -> list[_Name]:
    """The parts of a path that name a split, outermost first. train_test_split names none."""
    names = []
    for part in stem.parts:
        words = _BETWEEN_WORDS.split(_SHARD.sub("", part.lower()))
        if len(splits := {_WORDS[word] for word in words if word in _WORDS}) == 1:
            rest = tuple(word for word in words if word not in _WORDS and word not in _FILLERS)
            names.append(_Name(splits.pop(), rest, folder))
        folder /= part
    return names

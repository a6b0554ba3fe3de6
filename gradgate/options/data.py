"""The value of an option that gives data: one path, several, or rows in memory."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any

from gradgate.oracle.spec.errors import GradgateError
from gradgate.terminal import plural

Data = Iterable[Any]  # once it is checked, a tuple of paths or a `Rows`

_SAMPLE = 100  # items that tell paths from rows
_LIKE_A_PATH = re.compile(r"hf:.+|[\w./*~\[\]-]+|[^\n]*\w\.(jsonl?|txt|[ct]sv|parquet)", re.ASCII)


@dataclass(frozen=True, repr=False)
class Rows:
    """Rows in memory. An iterator's can be read only once."""

    rows: Iterable[Any]
    was_read: bool = field(default=False, compare=False)

    def once(self, label: str) -> Iterator[Any]:
        """Start reading them, unless an earlier run has taken some. `label` names them."""
        if self.was_read:
            raise GradgateError(f"{label} is an iterator that has been read; give a new one.")
        object.__setattr__(self, "was_read", isinstance(self.rows, Iterator))
        return iter(self.rows)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.rows)

    def __repr__(self) -> str:
        return "<rows>"


def paths_or_rows(label: str, value: Any) -> list[Any] | Rows:
    """Tell which of the two a value is. `label` names it in errors."""
    if isinstance(value, Rows):
        return value
    if isinstance(value, str | os.PathLike):
        return [value]
    if isinstance(value, Mapping | Set | bytes) or not isinstance(value, Iterable):
        hint = "; give one of its splits, or a list of rows" * isinstance(value, Mapping)
        raise GradgateError(
            f"{label} must be a path, a list of paths or an iterable of rows, not "
            f"{type(value).__name__}{hint}."
        )
    if hasattr(value, "columns") and hasattr(value, "to_dict"):  # it iterates over columns
        raise GradgateError(f'{label} is a table; give its rows, as by .to_dict("records").')
    head = list(islice(rest := iter(value), _SAMPLE))
    if not head:
        raise GradgateError(f"{label} is empty.")
    if _are_paths(head):
        return [*head, *rest]
    return Rows(chain(head, rest) if rest is value else value)


def check_weights(weights: Sequence[float] | None, sources: int) -> None:
    if weights and len(weights) != sources:
        raise GradgateError(
            f"--data-weights has {plural(len(weights), 'weight')}, but --data gives "
            f"{plural(sources, 'source')}; give one weight for each."
        )


def is_a_source(item: Any) -> bool:
    """Whether an item of the data is itself rows, as it may be when sources are mixed."""
    return isinstance(item, Iterable) and not isinstance(item, str | bytes | Mapping)


def _are_paths(items: list[Any]) -> bool:
    """Whether items name files. In doubt they do, so that a mistyped name is not trained on."""
    if any(isinstance(item, os.PathLike) for item in items):
        return not any(map(is_a_source, items))
    if not all(isinstance(item, str) for item in items):
        return False
    return all(map(_LIKE_A_PATH.fullmatch, items)) or any(map(_exists, items))


def _exists(text: str) -> bool:
    """Whether a text is the name of a file or folder, and not just a dot or a slash."""
    return any(map(str.isalnum, text)) and os.path.exists(text)  # noqa: PTH110, as Path's can raise

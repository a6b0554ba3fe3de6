"""Rows that are tokenised already, in the form that TRL and Axolotl train on."""

from dataclasses import dataclass

import numpy as np

from gradgate.formats.row import Object, RowError, excerpt, parse
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.batch import IGNORED

IDS = "input_ids"
_MASKS = ("completion_mask", "assistant_masks")
BESIDE_IDS = ("labels", *_MASKS, "attention_mask", "seq_lengths")


@dataclass(frozen=True)
class TokenIds:
    """A row's ids without padding, and which are trained. `starts` are its later examples'."""

    ids: Array
    is_trained: Array
    starts: Array

    def examples(self, vocab_size: int) -> list[tuple[Array, Array]]:
        """Each example's ids and mask. An id outside the vocabulary is a RowError."""
        if (outside := self.ids[(self.ids < 0) | (self.ids >= vocab_size)]).size:
            raise RowError(
                f'"{IDS}" holds {outside[0]}, but the tokenizer\'s ids are 0 to {vocab_size - 1}'
            )
        ids, masks = np.split(self.ids, self.starts), np.split(self.is_trained, self.starts)
        return list(zip(ids, masks, strict=True))


def read_token_ids(row: Object) -> TokenIds:
    """Read a row's ids. As in TRL, `labels` say what is trained, or else the masks do."""
    given = {key: _integers(row[key], key) for key in BESIDE_IDS if row.get(key) not in (None, "")}
    ids, lengths = _integers(row[IDS], IDS), given.pop("seq_lengths", None)
    for key, values in given.items():
        if values.size != ids.size:
            raise RowError(f'"{key}" has {values.size:,} values, but "{IDS}" has {ids.size:,}')
        if key != "labels" and (others := values[(values != 0) & (values != 1)]).size:
            raise RowError(f'"{key}" holds {others[0]}, but a mask has only 0 and 1')

    real = np.flatnonzero(given.get("attention_mask", np.ones(ids.size)))
    if (np.diff(real) > 1).any():
        raise RowError('"attention_mask" has a 0 between two 1s, but only the ends can be padding')
    is_trained = np.ones(ids.size, bool)
    if "labels" in given:
        is_trained = given["labels"] != IGNORED
        _check_labels(ids, given["labels"], real[is_trained[real]])
    else:
        for key in given.keys() & _MASKS:
            is_trained &= given[key] == 1
    return TokenIds(ids[real], is_trained[real], _starts(lengths, real.size))


def _integers(value: object, key: str) -> Array:
    """A column's list of whole numbers, which a table's cell holds as JSON."""
    found = parse(value, f'"{key}"') if isinstance(value, str) else value
    if isinstance(found, list) and set(map(type, found)) <= {int, float, bool}:
        numbers = np.array(found)
        if (abs(numbers) < 2**31).all() and not (numbers % 1).any():
            return numbers.astype(np.int32)
    raise RowError(f'"{key}" is {excerpt(value)}, not a list of whole numbers')


def _check_labels(ids: Array, labels: Array, trained: Array) -> None:
    if not (wrong := trained[labels[trained] != ids[trained]]).size:
        return
    at, inner = wrong[0], trained[trained < ids.size - 1]
    is_shifted = inner.size and np.array_equal(labels[inner], ids[inner + 1])
    raise RowError(
        f'"labels" has {labels[at]} at index {at}, where "{IDS}" has {ids[at]}; each label must be '
        f"its token's id or {IGNORED}" + ", and these look shifted already" * bool(is_shifted)
    )


def _starts(lengths: Array | None, size: int) -> Array:
    """Where the examples after the first start in a row that TRL has packed."""
    if lengths is None:
        return np.empty(0, int)
    if lengths.sum() != size or (lengths < 1).any():
        raise RowError(f'"seq_lengths" does not divide the row\'s {size:,} tokens into examples')
    return lengths.cumsum()[:-1]

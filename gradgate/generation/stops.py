"""Stop tokens and stop texts as an automaton over tokens, which the device steps."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.sampling import STOPPED
from gradgate.tokenization.tokenizer import Tokenizer


@dataclass(frozen=True)
class Stops:
    """What ends a sample: one of the `ids`, or of the user's `texts` or a template's `ends`.

    Special tokens have no text, unless they are `shown`.
    """

    ids: frozenset[int]
    texts: tuple[str, ...] = ()
    ends: tuple[str, ...] = ()
    shown: frozenset[int] = frozenset()


@lru_cache(4)
def stop_automaton(stops: Stops, tokenizer: Tokenizer | None, V: int) -> Array:
    """The table (states,V) of `Sampling.stops`.

    It reads each token's text by itself, so it misses a stop with a character that is split among
    tokens. It also misses those for which it has no states left. The host finds them later.
    """
    letters, moves = _over_letters((*stops.ends, *stops.texts))
    table = np.zeros((1, V), np.uint8)
    if tokenizer and letters:
        texts = tokenizer.token_texts()
        for token in {*tokenizer.special.values()} - stops.shown:
            texts[token : token + 1] = [""]
        table = _over_tokens(letters, moves, [*texts, *[""] * V][:V])
    table[:, [token for token in stops.ids if 0 <= token < V]] = STOPPED
    return table


def _over_letters(stops: Sequence[str]) -> tuple[str, Array]:
    """The stops' letters, and Aho and Corasick's moves (states, 1 + letters). Column 0 is others'.

    A state is the longest end of the text so far with which a stop begins.
    """
    states, kept = {"": 0}, []
    for stop in sorted(stops, key=len):
        new = [stop[:n] for n in range(min(len(stop), STOPPED + 1)) if stop[:n] not in states]
        if len(states) + len(new) <= STOPPED:
            states |= {start: number for number, start in enumerate(new, len(states))}
            kept.append(stop)
    letters = "".join(sorted({*"".join(kept)}))
    moves = np.zeros((len(states), 1 + len(letters)), np.uint8)
    for start, state in states.items():
        for column, letter in enumerate(letters, 1):
            text = start + letter
            ends = (states[text[n:]] for n in range(len(text) + 1) if text[n:] in states)
            moves[state, column] = STOPPED if text.endswith(tuple(kept)) else next(ends)
    return letters, moves


def _over_tokens(letters: str, moves: Array, texts: Sequence[str]) -> Array:
    """Move every state through every token's text, a letter of all tokens at a time."""
    points = np.frombuffer("".join(texts).encode("utf-32-le"), "<u4")
    column_of = np.zeros(0x110000, np.int32)
    column_of[list(map(ord, letters))] = np.arange(1, len(letters) + 1)
    columns, lengths = column_of[points], np.fromiter(map(len, texts), int)
    starts, states = lengths.cumsum() - lengths, len(moves)
    moves = np.pad(moves, ((0, STOPPED + 1 - states), (0, 0)), constant_values=STOPPED)

    table = np.tile(np.arange(states, dtype=np.uint8), (len(texts), 1))
    tokens = np.arange(len(texts))
    for at in range(lengths.max()):
        tokens = tokens[lengths[tokens] > at]
        table[tokens] = moves[table[tokens], columns[starts[tokens] + at, None]]
    return np.ascontiguousarray(table.T)

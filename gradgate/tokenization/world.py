"""The RWKV World tokenizer: at each place, the longest token that matches the UTF-8 bytes.

The vocabulary is the file in the `rwkv` package, whose code is never imported. Every byte is a
token, so the leftmost longest matches of an Aho-Corasick automaton cover the text.
"""

import ast
import codecs
import re
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from importlib import metadata
from pathlib import Path

import numpy as np
from ahocorasick_rs import AhoCorasick, Implementation, MatchKind

from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.errors import GradgateError

WORLD = "world"
END = "<|rwkv_tokenizer_end_of_text|>"  # id 0 has no text; this is its name on Hugging Face

_FILE = "rwkv_vocab_v20230424.txt"
_ID = struct.Struct("=i")


class WorldTokenizer:
    """The World tokenizer. Its tables are cached for each process, so it pickles cheaply."""

    definition = fingerprint = WORLD
    vocab_size = 65536  # as the models have it; the last six ids are not used
    end_of_text: int | None = 0
    stop_ids = frozenset({0})
    byte_level = True

    def __init__(self) -> None:
        self.start_of_text: list[int] = []
        self.special: Mapping[str, int] = {END: 0}
        self.added: Mapping[str, int] = self.special

    def encode(self, text: str) -> Array:
        packed = _ID.pack(0).join(map(_packed_ids, text.split(END)))
        return np.frombuffer(packed, np.int32).copy()

    def widths(self, ids: Array) -> Array:
        return _widths()[ids]

    def decode(self, ids: Iterable[int], prompt: Sequence[int] = ()) -> Iterator[str]:
        return codecs.iterdecode((_bytes_of(token) for token in ids), "utf-8", "replace")

    def spell(self, ids: Iterable[int]) -> list[str]:
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        return [decoder.decode(_bytes_of(token) if token else END.encode()) for token in ids]


def world_vocabulary() -> dict[int, bytes]:
    """Each token's bytes, for the ids 1 to 65,529."""
    return {token: _bytes_of(token) for token in range(1, len(_lines()) + 1)}


def is_world_vocabulary(text: str, origin: str) -> bool:
    """Whether the text is the World vocabulary. Another one in its format is an error."""
    if not re.match(r"1 b?['\"]", text):
        return False
    if _split(text) != _lines():
        raise GradgateError(f"{origin} differs from {_FILE}, the one such vocabulary that is read.")
    return True


def _packed_ids(text: str) -> bytes:
    """The text's ids as int32 bytes. Matches as strings cost half as much as positions."""
    automaton, packed = _matcher()
    tokens = automaton.find_matches_as_strings(text.encode().decode("latin-1"))
    return b"".join(map(packed.__getitem__, tokens))


@cache
def _matcher() -> tuple[AhoCorasick, dict[str, bytes]]:
    """The automaton, and each token's packed id. Both spell a byte as its Latin-1 character."""
    packed = {text.decode("latin-1"): _ID.pack(n) for n, text in world_vocabulary().items()}
    automaton = AhoCorasick(
        packed,
        MatchKind.LeftmostLongest,
        store_patterns=True,
        implementation=Implementation.ContiguousNFA,  # a DFA is larger, and slower for it
    )
    return automaton, packed


@cache
def _lines() -> list[str]:
    """The vocabulary's lines: each an id from 1, a Python literal, and its length in bytes."""
    # By the installed package, since a user's own folder may well be named rwkv too.
    path = Path(str(metadata.distribution("rwkv").locate_file(f"rwkv/{_FILE}")))
    return _split(path.read_text("utf-8"))


def _split(text: str) -> list[str]:
    return text.rstrip("\n").split("\n")


@cache
def _bytes_of(token: int) -> bytes:
    if not 1 <= token <= len(_lines()):
        return b""
    literal = ast.literal_eval(_lines()[token - 1].partition(" ")[2].rpartition(" ")[0])
    return literal.encode() if isinstance(literal, str) else literal


@cache
def _widths() -> Array:
    widths = np.array([len(END), *(int(line.rpartition(" ")[2]) for line in _lines())], np.int32)
    return np.pad(widths, (0, WorldTokenizer.vocab_size - widths.size))

"""The RWKV World tokenizer: at each place, the longest token that matches the UTF-8 bytes.

The vocabulary is the file in the `rwkv` package, whose code is never imported. Every byte is a
token, so the leftmost longest matches of an Aho-Corasick automaton cover the text.
"""

import ast
import codecs
import hashlib
import json
import re
import struct
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, cached_property
from importlib import metadata
from pathlib import Path

import numpy as np
from ahocorasick_rs import AhoCorasick, Implementation, MatchKind

from gradgate.formats.huggingface.tokenizer_config import (
    TOKENIZER_CONFIG,
    ModelFiles,
    model_file_fields,
    named_tokens,
    stop_ids,
)
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.errors import GradgateError
from gradgate.oracle.spec.json_fields import Fields
from gradgate.tokenization.byte_level import utf8_pieces

WORLD = "world"
END = "<|rwkv_tokenizer_end_of_text|>"  # id 0 has no text; this is its name on Hugging Face

_FILE = "rwkv_vocab_v20230424.txt"
_ID = struct.Struct("=i")
FIRST_SPARE = 65530  # the first id that the vocabulary does not use


class WorldTokenizer:
    """The World tokenizer, with the tokens that the model's tokenizer_config.json adds.

    Its tables are cached for each process, so it pickles cheaply.
    """

    definition = fingerprint = WORLD
    vocab_size = 65536  # as the models have it, with six spare ids
    end_of_text: int | None = 0
    ordinary = frozenset[int]()
    byte_level = True

    def __init__(self, model_files: ModelFiles | None = None) -> None:
        files = model_files or {}
        settings = model_file_fields(files, TOKENIZER_CONFIG)
        self._texts, plain = _added_tokens(settings)
        self.added: Mapping[str, int] = {text: n for n, text in self._texts.items()}
        self.special: Mapping[str, int] = {t: n for t, n in self.added.items() if n not in plain}
        self.vocab_size = max(self.vocab_size, max(self._texts) + 1)
        self.start_of_text: list[int] = [0] if settings.get("add_bos_token", bool) else []
        stated = {0, *stop_ids(files), self.added.get(named_tokens(files).get("eos_token", ""))}
        self.stop_ids = frozenset(token for token in self._texts if token in stated)
        longest_first = sorted(self.added, key=len, reverse=True)
        self._added_token = re.compile(f"({'|'.join(map(re.escape, longest_first))})")
        if self.added != {END: 0} or self.start_of_text:
            decisive = json.dumps([self.added, self.special, self.start_of_text], sort_keys=True)
            self.fingerprint = hashlib.sha256(decisive.encode()).hexdigest()

    def encode(self, text: str) -> Array:
        parts = enumerate(self._added_token.split(text))
        packed = (_ID.pack(self.added[part]) if n % 2 else _packed_ids(part) for n, part in parts)
        return np.frombuffer(b"".join(packed), np.int32).copy()

    def widths(self, ids: Array) -> Array:
        return self._widths[ids]

    def decode(
        self, ids: Iterable[int], prompt: Sequence[int] = (), shown: Container[int] = ()
    ) -> Iterator[str]:
        hidden = {token for token in self.special.values() if token not in shown}
        return utf8_pieces(b"" if token in hidden else self._bytes_of(token) for token in ids)

    def token_texts(self) -> list[str]:
        return [self._bytes_of(token).decode(errors="replace") for token in range(self.vocab_size)]

    def spell(self, ids: Iterable[int]) -> list[str]:
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        return [decoder.decode(self._bytes_of(token)) for token in ids]

    def _bytes_of(self, token: int) -> bytes:
        return self._texts[token].encode() if token in self._texts else _bytes_of(token)

    @cached_property
    def _widths(self) -> Array:
        widths = np.zeros(self.vocab_size, np.int32)
        widths[1:FIRST_SPARE] = [int(line.rpartition(" ")[2]) for line in _lines()]
        widths[list(self._texts)] = [len(text.encode()) for text in self._texts.values()]
        return widths


def _added_tokens(settings: Fields) -> tuple[dict[int, str], set[int]]:
    """The text of id 0 and of each added token, and the ids of those that are not special.

    Published folders make a blank line their eos_token, for which transformers takes a spare id
    that the models have never seen. So a text that the vocabulary has is not added.
    """
    texts, plain, listed = {0: END}, set(), settings.inner("added_tokens_decoder")
    for key in listed.values:
        text = (token := listed.inner(key)).need("content", str)
        if not (text and re.fullmatch(r"\d{1,7}", key, re.ASCII)):
            listed.refuse(key, "each key must be an id, and each token have a text")
        if int(key) and len(_packed_ids(text)) == _ID.size:
            continue
        if 0 < int(key) < FIRST_SPARE:
            listed.refuse(key, f"the World vocabulary has another token {key}")
        texts[int(key)] = text
        if int(key) and not token.get("special", bool):
            plain.add(int(key))
    return texts, plain


@cache
def world_file() -> str:
    """The vocabulary's file. Each line is an id from 1, a Python literal, and its bytes' count."""
    # By the installed package, since a user's own folder may well be named rwkv too.
    path = Path(str(metadata.distribution("rwkv").locate_file(f"rwkv/{_FILE}")))
    return path.read_text("utf-8")


def world_vocabulary() -> dict[int, bytes]:
    """Each token's bytes, for the ids 1 to 65,529."""
    return {token: _bytes_of(token) for token in range(1, len(_lines()) + 1)}


def is_world_vocabulary(text: str, origin: str) -> bool:
    """Whether the text is the World vocabulary. Another one in its format is an error."""
    if not re.match(r"1 b?['\"]", text):
        return False
    with suppress(
        ValueError, TypeError, SyntaxError, MemoryError, RecursionError
    ):  # literal_eval's
        # transformers saves the same tokens as other literals.
        pairs = zip(_split(text), _lines(), strict=True)
        if all(line == own or _parsed(line) == _parsed(own) for line, own in pairs):
            return True
    raise GradgateError(f"{origin} differs from {_FILE}, the one such vocabulary that is read.")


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
    return _split(world_file())


def _split(text: str) -> list[str]:
    return text.rstrip().split("\n")


@cache
def _bytes_of(token: int) -> bytes:
    return _parsed(_lines()[token - 1])[1] if 1 <= token <= len(_lines()) else b""


def _parsed(line: str) -> tuple[int, bytes]:
    number, _, rest = line.strip().partition(" ")
    literal = ast.literal_eval(rest.rpartition(" ")[0])
    return int(number), literal.encode() if isinstance(literal, str) else literal

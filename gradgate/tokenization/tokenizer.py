"""Text to token ids and back: plain bytes, RWKV World, or a Hugging Face `tokenizer.json`."""

import codecs
from collections.abc import Container, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import numpy as np

from gradgate.formats.huggingface.tokenizer_config import ModelFiles, stop_ids
from gradgate.formats.text import read_text
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.config import ModelConfig
from gradgate.oracle.spec.errors import GradgateError
from gradgate.tokenization.byte_level import utf8_pieces
from gradgate.tokenization.json_tokenizer import JsonTokenizer
from gradgate.tokenization.world import WORLD, WorldTokenizer, is_world_vocabulary

if TYPE_CHECKING:  # a tokenising process starts much sooner without the readers of models
    from gradgate.models import Source

BYTES = "bytes"
NUL_AS_TEXT = 0xC0  # the byte tokenizer's id for a NUL within a turn. UTF-8 never uses that byte

_OWN = "The model's tokenizer"
_SPARE_ROWS = 256  # that even a small vocabulary may have
_SAMPLE = "The quick brown fox, 42 times:\n\tnaïve 東京 😀"


class Tokenizer(Hashable, Protocol):
    """What training and generation need of a tokenizer."""

    definition: str  # what a checkpoint stores: "bytes", "world", or the text of a tokenizer.json
    fingerprint: str  # a digest of all that decides a text's ids, the same in every process
    vocab_size: int
    start_of_text: list[int]  # what the tokenizer puts before a text: its BOS token, or nothing
    end_of_text: int | None
    stop_ids: frozenset[int]  # end_of_text, and the model's other reasons to stop
    special: Mapping[str, int]  # the special tokens, by their text
    added: Mapping[str, int]  # those, and any others that are added to the vocabulary as a whole
    ordinary: frozenset[int]  # the added ones that are common text, as Gemma's line breaks are
    byte_level: bool  # whether the vocabulary's alphabet has one letter for each byte

    def encode(self, text: str) -> Array:
        """The int32 ids of the text alone, with nothing added and nothing cut off."""

    def widths(self, ids: Array) -> Array:
        """Each token's length in the vocabulary's own alphabet, where "ĠcafÃ©" is 6 long."""

    def decode(
        self, ids: Iterable[int], prompt: Sequence[int] = (), shown: Container[int] = ()
    ) -> Iterator[str]:
        """The text that follows the prompt, in whole characters, as the ids arrive.

        Each id gives one piece, which may be empty, and a last may follow them. Special tokens are
        left out, unless they are `shown`.
        """

    def token_texts(self) -> list[str]:
        """What each token of the vocabulary adds to a text, with U+FFFD for part of a character."""

    def spell(self, ids: Iterable[int]) -> list[str]:
        """Each token's text, special ones too. A split character goes to its last token."""


class ByteTokenizer:
    """A tokenizer with a token for each byte of UTF-8. Byte 0 ends a document."""

    definition = fingerprint = BYTES
    vocab_size = 256
    end_of_text: int | None = 0
    stop_ids = frozenset({0})
    ordinary = frozenset[int]()
    byte_level = True

    def __init__(self) -> None:
        self.start_of_text: list[int] = []
        self.special: Mapping[str, int] = {"\0": 0}
        self.added: Mapping[str, int] = self.special

    def encode(self, text: str) -> Array:
        return np.frombuffer(text.encode(), np.uint8).astype(np.int32)

    def widths(self, ids: Array) -> Array:
        return np.ones_like(ids)

    def decode(
        self, ids: Iterable[int], prompt: Sequence[int] = (), shown: Container[int] = ()
    ) -> Iterator[str]:
        return utf8_pieces(map(_byte, ids))

    def token_texts(self) -> list[str]:
        return [_byte(token).decode(errors="replace") for token in range(self.vocab_size)]

    def spell(self, ids: Iterable[int]) -> list[str]:
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        return [decoder.decode(_byte(token)) for token in ids]


def _byte(token: int) -> bytes:
    return bytes([0 if token == NUL_AS_TEXT else token])


def read_tokenizer(choice: str, model_files: ModelFiles | None = None) -> Tokenizer:
    """Load "bytes", "world", or the path of a tokenizer.json or of the World vocabulary."""
    definition = choice if choice in (BYTES, WORLD) else read_text(Path(choice))
    return _defined_by(definition, choice, model_files)


def _defined_by(definition: str, origin: str, model_files: ModelFiles | None) -> Tokenizer:
    if definition == BYTES:
        return ByteTokenizer()
    if definition == WORLD or is_world_vocabulary(definition, origin):
        return WorldTokenizer(model_files)
    return JsonTokenizer(definition, origin, model_files)


def tokenizer_for(source: "Source", choice: str | None) -> Tokenizer:
    """A trained model's tokenizer: the chosen one, else its own, else the one for its size.

    One that cannot be the model's is refused.
    """
    if choice is None:
        return _own(source) or _implied_by(source.config)
    chosen = read_tokenizer(choice, source.model_files)
    check_fits(chosen, source.config)
    try:
        own = _own(source)
    except GradgateError:  # which is a reason to choose another
        own = None
    if own is None:
        if not _has_untouched_rows(source, chosen.vocab_size):
            _check_fills(chosen, source.config, f"--tokenizer {choice}")
    elif not _keeps_ids(chosen, own):
        raise GradgateError(
            f"--tokenizer {choice} gives other ids than the tokenizer that the model was trained "
            "with; leave the flag out."
        )
    return chosen


def _own(source: "Source") -> Tokenizer | None:
    """The model's own tokenizer. A published folder's is checked, as it may be another's."""
    if source.tokenizer is None:
        return None
    own, config = _defined_by(source.tokenizer, _OWN, source.model_files), source.config
    check_fits(own, config)
    if source.is_published and source.checkpoint is None:
        ends = [token for token in stop_ids(source.model_files) if token < config.vocab_size]
        if own.end_of_text not in ends:  # as it is in the export of a preset with spare rows
            _check_fills(own, config, _OWN)
        if ends and min(ends) >= own.vocab_size:
            raise GradgateError(
                f"{_OWN} has no token {min(ends):,}, with which its config ends a text, so it is "
                "another model's; give --tokenizer the right tokenizer.json."
            )
    return own


def has_tokenizer(source: "Source") -> bool:
    """Whether the model has its own tokenizer, or a size that stands for one."""
    with suppress(GradgateError):
        return bool(source.tokenizer or _implied_by(source.config))
    return False


def _has_untouched_rows(source: "Source", first: int) -> bool:
    """Whether RWKV's embedding has its initial values, within ±1e-4, from this row on."""
    if not ((config := source.config).implies_world_tokenizer and source.weights):
        return False
    return bool(np.all(np.abs(np.asarray(source.weights[config.embedding])[first:]) < 2e-4))


def _implied_by(config: ModelConfig) -> Tokenizer:
    """The built-in tokenizer that the size of the model's vocabulary stands for."""
    if config.implies_world_tokenizer and config.vocab_size == WorldTokenizer.vocab_size:
        return WorldTokenizer()
    if config.vocab_size > ByteTokenizer.vocab_size:
        raise GradgateError(
            f"This model has {config.vocab_size:,} tokens and comes without a tokenizer; give "
            "--tokenizer its tokenizer.json."
        )
    check_fits(tokenizer := ByteTokenizer(), config)
    return tokenizer


def _check_fills(tokenizer: Tokenizer, config: ModelConfig, name: str) -> None:
    """Refuse a tokenizer that is far too small. Vocabularies are padded by a few percent."""
    if config.vocab_size - tokenizer.vocab_size > max(config.vocab_size // 10, _SPARE_ROWS):
        raise GradgateError(
            f"{name} has only {tokenizer.vocab_size:,} tokens, so it cannot be the one that the "
            f"model's {config.vocab_size:,} were trained with; give --tokenizer that one."
        )


def _keeps_ids(chosen: Tokenizer, own: Tokenizer) -> bool:
    """Whether `chosen` gives `own`'s ids. It may add tokens, and rename reserved ones."""
    if chosen.definition == own.definition:
        return True
    if isinstance(chosen, JsonTokenizer) and isinstance(own, JsonTokenizer):
        ids = chosen.vocabulary()
        return all(
            ids.get(token, number if token in own.added else None) == number
            for token, number in own.vocabulary().items()
        )
    try:  # one may be the other in another format
        return np.array_equal(chosen.encode(_SAMPLE), own.encode(_SAMPLE))
    except GradgateError:
        return False


def check_fits(tokenizer: Tokenizer, config: ModelConfig) -> None:
    if tokenizer.vocab_size > config.vocab_size:
        kind = "byte tokenizer" if tokenizer.definition == BYTES else "tokenizer"
        raise GradgateError(
            f"The {kind} has {tokenizer.vocab_size:,} tokens, but the model's vocabulary only "
            f"{config.vocab_size:,}; give --tokenizer the model's own."
        )

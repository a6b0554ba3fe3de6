"""Text to token ids and back: plain bytes, or a Hugging Face `tokenizer.json`."""

import codecs
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Protocol

import numpy as np
import tokenizers

from gradgate.formats.text import read_text
from gradgate.sources import Source
from oracle.spec.arrays import Array
from oracle.spec.config import RwkvConfig
from oracle.spec.errors import GradgateError

BYTES = "bytes"

# A tokenizer.json does not say which token ends a text, so look for the usual spellings.
_END_OF_TEXT = (
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|rwkv_tokenizer_end_of_text|>",
    "</s>",
    "<eos>",
    "[EOS]",
    "[SEP]",
)


class Tokenizer(Protocol):
    definition: str  # what a checkpoint stores: "bytes", or the text of a tokenizer.json
    vocab_size: int
    end_of_text: int | None

    def encode(self, text: str) -> Array:
        """The int32 ids of the text alone, with nothing added and nothing cut off."""

    def decode(self, ids: Iterable[int], prompt: Sequence[int] = ()) -> Iterator[str]:
        """The text that follows the prompt, in whole characters, as the ids arrive."""


class ByteTokenizer:
    """A token is a byte of UTF-8. Byte 0, which text does not use, ends a document."""

    definition = BYTES
    vocab_size = 256
    end_of_text: int | None = 0

    def encode(self, text: str) -> Array:
        return np.frombuffer(text.encode(), np.uint8).astype(np.int32)

    def decode(self, ids: Iterable[int], prompt: Sequence[int] = ()) -> Iterator[str]:
        return codecs.iterdecode((bytes([byte]) for byte in ids), "utf-8", "replace")


class JsonTokenizer:
    """A `tokenizer.json`. `origin` names it in messages."""

    def __init__(self, definition: str, origin: str) -> None:
        try:
            parsed = tokenizers.Tokenizer.from_str(definition)
            self._compiled = parsed.compile() if hasattr(parsed, "compile") else _Before1(parsed)
        except Exception as error:  # before 1.0 the library raises nothing narrower
            raise GradgateError(f"{origin} is not a valid tokenizer.json ({error}).") from None
        vocabulary = self._compiled.get_vocab()
        if not vocabulary:
            raise GradgateError(f"{origin} has an empty vocabulary.")
        self.definition = definition
        self.vocab_size = max(vocabulary.values()) + 1  # ids may have gaps
        self.end_of_text = next((vocabulary[s] for s in _END_OF_TEXT if s in vocabulary), None)

    def encode(self, text: str) -> Array:
        try:
            encoded = self._compiled.encode(
                text, add_special_tokens=False, padding=None, truncation=None
            )
        except Exception as error:
            raise GradgateError(f"The tokenizer cannot encode this text ({error}).") from None
        return np.array(encoded.ids, np.int32)

    def decode(self, ids: Iterable[int], prompt: Sequence[int] = ()) -> Iterator[str]:
        stream = self._compiled.decode_stream(prompt)
        return (text for token in ids if (text := stream.step(token)))


class _Before1:
    """Gives a tokenizer of `tokenizers` 0.x the calls of a compiled one."""

    def __init__(self, tokenizer: Any) -> None:
        tokenizer.no_padding()
        tokenizer.no_truncation()
        self._tokenizer = tokenizer
        self.get_vocab = tokenizer.get_vocab

    def encode(self, text: str, add_special_tokens: bool, padding: None, truncation: None) -> Any:
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def decode_stream(self, prompt: Sequence[int]) -> Any:
        decoders: Any = tokenizers.decoders  # its type stubs describe 1.0
        stream = decoders.DecodeStream(list(prompt), skip_special_tokens=True)
        return SimpleNamespace(step=lambda token: stream.step(self._tokenizer, token))


def read_tokenizer(choice: str) -> Tokenizer:
    """`choice` is "bytes" or the path of a tokenizer.json."""
    return ByteTokenizer() if choice == BYTES else JsonTokenizer(read_text(Path(choice)), choice)


def tokenizer_for(source: Source, choice: str | None) -> Tokenizer:
    """The chosen tokenizer, else the model's own, else bytes if the model can be a byte model."""
    if choice is not None:
        tokenizer = read_tokenizer(choice)
    elif source.tokenizer not in (None, BYTES):
        tokenizer = JsonTokenizer(str(source.tokenizer), "The checkpoint's tokenizer")
    elif source.tokenizer == BYTES or source.config.vocab_size <= ByteTokenizer.vocab_size:
        tokenizer = ByteTokenizer()
    else:
        raise GradgateError(
            f"This model has {source.config.vocab_size:,} tokens and a .pth stores no tokenizer; "
            f"give --tokenizer its tokenizer.json, or '{BYTES}'."
        )
    check_fits(tokenizer, source.config)
    return tokenizer


def check_fits(tokenizer: Tokenizer, config: RwkvConfig) -> None:
    if tokenizer.vocab_size > config.vocab_size:
        kind = "byte tokenizer" if tokenizer.definition == BYTES else "tokenizer"
        raise GradgateError(
            f"The {kind} has {tokenizer.vocab_size:,} tokens, but the model's vocabulary only "
            f"{config.vocab_size:,}; give --tokenizer the model's own."
        )

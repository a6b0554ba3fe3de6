"""Whether a model takes a data file as one stream of tokens or as separate examples."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from gradgate.data.chat import Chat
from gradgate.data.examples import Example, holds_only_text, read_examples
from gradgate.formats.jsonl import SUFFIXES
from gradgate.tokenizer import Tokenizer
from gradgate.training.corpus import read_tokens
from gradgate.training.example_set import ExampleSet
from oracle.spec.errors import GradgateError


@dataclass(frozen=True)
class Reader:
    """Plain text is a stream, and so are `text` rows unless the model is `published`."""

    tokenizer: Tokenizer
    chat: Chat
    vocab_size: int
    published: bool

    def is_stream(self, path: Path) -> bool:
        return path.suffix.lower() not in SUFFIXES if self.published else holds_only_text(path)

    def examples(self, path: Path, seq_len: int) -> ExampleSet:
        """Each row of the file, or a stream cut so that every token but its first is a target."""
        if not self.is_stream(path):
            found = read_examples(path, self.tokenizer, self.chat, seq_len)
            return ExampleSet(found, self.vocab_size, seq_len, found.dropped, found.truncated)
        tokens = read_tokens(path, self.tokenizer)
        if tokens.size < 2:
            raise GradgateError(f"{path} has fewer than two tokens, so nothing to predict.")
        places = np.arange(1, min(seq_len + 1, tokens.size))
        pieces = (tokens[at : at + seq_len + 1] for at in range(0, tokens.size - 1, seq_len))
        rows = [Example(piece, places[: piece.size - 1]) for piece in pieces]
        return ExampleSet(rows, self.vocab_size, seq_len)

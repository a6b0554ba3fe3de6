"""Whether a model takes a data file as one stream of tokens or as separate examples."""

from pathlib import Path

import numpy as np

from gradgate.data.chat import chat_for
from gradgate.data.examples import Example, read_examples
from gradgate.data.rows import has_only_text_rows
from gradgate.formats.jsonl import holds_rows
from gradgate.inference import row_length
from gradgate.sources import Source
from gradgate.tokenizer import Tokenizer
from gradgate.training.corpus import read_tokens
from gradgate.training.example_set import ExampleSet
from gradgate.training.presets import DEFAULT_SEQ_LEN
from oracle.spec.errors import GradgateError


class Reader:
    """How a model takes `data`, or Python's manual if that is None. `seq_len` is the default."""

    def __init__(
        self, source: Source, tokenizer: Tokenizer, data: Path | None, template: Path | None = None
    ) -> None:
        self.tokenizer, self.vocab_size = tokenizer, source.config.vocab_size
        self.chat = chat_for(source, tokenizer, template)
        self._published = source.is_published
        self.is_stream = data is None or self._is_stream(data)
        if self.is_stream and template:
            raise GradgateError("--chat-template renders conversations, but the data is only text.")
        # An example's row is only as long as it needs to be, so a high limit costs nothing.
        self.seq_len = max(row_length(source), 1 if self.is_stream else DEFAULT_SEQ_LEN)

    def examples(self, path: Path, seq_len: int | None) -> ExampleSet:
        """Each row of the file, or a stream cut so that every token but its first is a target."""
        seq_len = seq_len or self.seq_len
        if not self._is_stream(path):
            found = read_examples(path, self.tokenizer, self.chat, seq_len)
            return ExampleSet(found, self.vocab_size, seq_len, found.dropped, found.truncated)
        tokens = read_tokens(path, self.tokenizer)
        if tokens.size < 2:
            raise GradgateError(f"{path} has fewer than two tokens, so nothing to predict.")
        places = np.arange(1, min(seq_len + 1, tokens.size))
        pieces = (tokens[at : at + seq_len + 1] for at in range(0, tokens.size - 1, seq_len))
        rows = [Example(piece, places[: piece.size - 1]) for piece in pieces]
        return ExampleSet(rows, self.vocab_size, seq_len)

    def _is_stream(self, path: Path) -> bool:
        """Plain text is one, and so are `text` rows unless the model is published."""
        return not holds_rows(path) or (not self._published and has_only_text_rows(path))

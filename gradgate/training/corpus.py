"""Training text as one stream of tokens, and the batches cut from it."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np

from gradgate.data.rows import read_documents
from gradgate.formats.jsonl import holds_rows, looks_like_rows
from gradgate.formats.text import read_text
from gradgate.tokenizer import Tokenizer
from gradgate.training.settings import Settings
from oracle.spec.arrays import Array
from oracle.spec.batch import IGNORED, Batch
from oracle.spec.errors import GradgateError

HELD_OUT_SHARE = 0.05
HELD_OUT_AT_MOST = 65536


def read_tokens(path: Path | None, tokenizer: Tokenizer) -> Array:
    """A text file, or JSONL rows each followed by a separator. No path means Python's manual."""
    if path is None:
        return tokenizer.encode(_python_manual())
    if not holds_rows(path):
        return tokenizer.encode(_plain_text(path))

    end = tokenizer.end_of_text
    separator = tokenizer.encode("\n\n") if end is None else np.array([end], np.int32)
    documents = map(tokenizer.encode, read_documents(path))
    return np.concatenate([part for document in documents for part in (document, separator)])


@dataclass(frozen=True)
class Corpus:
    """A stream of tokens, split into a part to train on and a tail that is never trained on."""

    training: Array
    held_out: Array
    vocab_size: int

    @classmethod
    def split(cls, tokens: Array, held_out: int | None, vocab_size: int, seq_len: int) -> "Corpus":
        """Hold out the last `held_out` tokens, by default a share of them."""
        if held_out is None:
            held_out = min(int(HELD_OUT_SHARE * tokens.size), HELD_OUT_AT_MOST)
        cut = max(tokens.size - held_out, 0)
        if cut <= seq_len:
            raise GradgateError(
                f"The data has {cut:,} tokens to train on after holding out "
                f"{tokens.size - cut:,}, too few for --seq-len {seq_len}; add text or lower it."
            )
        return cls(tokens[:cut], tokens[cut:], vocab_size)

    def rows_per_epoch(self, seq_len: int) -> int:
        return self.training.size // seq_len

    def steps_per_epoch(self, settings: Settings) -> float:
        return self.rows_per_epoch(settings.seq_len) / settings.rows_per_step

    def largest_shape(self, settings: Settings) -> tuple[int, int]:
        return settings.batch_size, settings.seq_len

    def batches_at(self, step: int, settings: Settings) -> list[Batch]:
        """The micro-batches of a step, counted from 1. No earlier call has any say in them."""
        T, rows = settings.seq_len, self.rows_per_epoch(settings.seq_len)
        numbers = (step - 1) * settings.rows_per_step + np.arange(settings.rows_per_step)
        epochs, places = np.divmod(numbers, rows)
        starts = np.concatenate(
            [
                _row_starts(settings.seed, epoch, rows, T)[places[epochs == epoch]]
                for epoch in range(epochs[0], epochs[-1] + 1)
            ]
        )
        windows = self.training[(starts[:, None] + np.arange(T + 1)) % self.training.size]
        return [
            Batch.of(self.vocab_size, part[:, :-1], part[:, 1:])
            for part in np.split(windows, settings.accumulation_steps)
        ]

    def held_out_batches(self, settings: Settings) -> Iterator[Batch]:
        """The tail in order, padded to the training batches' shape with ignored targets."""
        shape = (settings.batch_size, settings.seq_len)
        size = settings.batch_size * settings.seq_len
        for start in range(0, self.held_out.size - 1, size):
            piece = self.held_out[start : start + size + 1]
            padding = (0, size + 1 - piece.size)
            input_ids = np.pad(piece[:-1], padding)
            targets = np.pad(piece[1:], padding, constant_values=IGNORED)
            yield Batch.of(self.vocab_size, input_ids.reshape(shape), targets.reshape(shape))


@lru_cache(maxsize=2)
def _row_starts(seed: int, epoch: int, rows: int, seq_len: int) -> Array:
    """Each epoch cuts the stream, closed into a ring, at new places, and shuffles the rows."""
    rng = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=[epoch]))
    return rng.integers(rows * seq_len) + seq_len * rng.permutation(rows)


def _plain_text(path: Path) -> str:
    text = read_text(path)
    if (is_json := looks_like_rows(text)) or path.suffix.lower() in (".csv", ".tsv"):
        remedy = "end its name in .jsonl" if is_json else "convert it to JSONL"
        warnings.warn(
            f"{path} is read as plain text; to have its rows read, {remedy}.", stacklevel=2
        )
    return text.rstrip("\n") + "\n"  # editors differ in this


def _python_manual() -> str:
    """Without its rules and padding, since a small model that starts such a run never ends it."""
    from pydoc_data.topics import topics

    # Some topics repeat others, and a repeat in the held-out tail would flatter the model.
    lines = "\n".join(dict.fromkeys(topics.values())).splitlines()
    kept = (line for line in lines if not line or any(map(str.isalpha, line)))
    return "".join(" ".join(line.split()) + "\n" for line in kept)

"""The log-likelihoods of many continuations, each after its own context."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from gradgate.inference import LazyModel
from gradgate.oracle.spec.batch import IGNORED, Batch
from gradgate.oracle.spec.errors import GradgateError
from gradgate.progress import bar
from gradgate.training.batches.example_set import padded_length

MOST_LOGITS = 2**28  # of a batch of several rows
GPU_ROWS = 32  # in a batch, by default

Ids = tuple[int, ...]
Pair = tuple[Sequence[int], Sequence[int]]  # a context and its continuation


class Likelihood(NamedTuple):
    logprob: float
    is_greedy: bool  # whether each token is the likeliest in its place


class Scorer:
    """Scores pairs in rows of at most `seq_len` tokens. A longer one loses its context's start."""

    def __init__(self, model: LazyModel, seq_len: int, batch_size: int | None) -> None:
        self._model, self._seq_len, self._batch_size = model, seq_len, batch_size

    @np.errstate(all="ignore")  # the result says so if anything overflowed
    def likelihoods(self, pairs: Sequence[Pair]) -> list[Likelihood]:
        """Pairs that differ only in their last token, as lettered choices do, share a row."""
        found = [Likelihood(0.0, True)] * len(pairs)
        for batch, rows in self._batches(pairs):
            counts = (batch.targets != IGNORED).sum(axis=1)
            parts = np.split(self._model.engine.target_logits(batch), counts.cumsum())
            for numbers, logits in zip(rows, parts, strict=False):
                shifted = logits - logits.max(axis=-1, keepdims=True)
                lse = np.log(np.exp(shifted).sum(axis=-1, dtype=float))
                likeliest = logits.argmax(axis=-1)
                for number in numbers:
                    ids = list(pairs[number][1])
                    places = np.arange(-len(ids), 0)
                    logprob = _checked((shifted[places, ids] - lse[places]).sum())
                    found[number] = Likelihood(logprob, likeliest[places].tolist() == ids)
        return found

    @np.errstate(all="ignore")
    def logprobs(self, pairs: Sequence[Pair]) -> list[float]:
        """Only the log-probabilities, for which no logits leave the device."""
        found = [0.0] * len(pairs)
        for batch, rows in self._batches(pairs, shares_rows=False):
            for (number,), row in zip(rows, self._model.engine.logprobs(batch), strict=False):
                found[number] = _checked(row.sum(dtype=float))
        return found

    def _batches(
        self, pairs: Sequence[Pair], shares_rows: bool = True
    ) -> Iterator[tuple[Batch, list[list[int]]]]:
        """Yield batches, longest first, and for each of their rows the numbers of its pairs."""
        rows: dict[tuple[Ids, int], list[int]] = defaultdict(list)
        for number, (context, continuation) in enumerate(pairs):
            if len(continuation) > self._seq_len:
                raise GradgateError(
                    f"A continuation of {len(continuation):,} tokens does not fit in --seq-len "
                    f"{self._seq_len}."
                )
            if continuation:
                inputs = (*context, *continuation)[-self._seq_len - 1 : -1]
                rows[inputs, 0 if shares_rows else number].append(number)

        self._model.drop_decoder()
        longest_first, done = sorted(rows, key=lambda row: -len(row[0])), 0
        with bar(len(rows), transient=True) as update:
            for (B, T), group in groupby(longest_first, lambda row: self._shape(len(row[0]))):
                keys = list(group)
                for some in (keys[at : at + B] for at in range(0, len(keys), B)):
                    wanted = [max((pairs[n][1] for n in rows[key]), key=len) for key in some]
                    batch = self._batch([key[0] for key in some], wanted, (B, T))
                    yield batch, [rows[key] for key in some]
                    update(done := done + len(some), "rows")

    def _shape(self, length: int) -> tuple[int, int]:
        """The batch for rows of this length. There are few, as a GPU records a graph for each."""
        T = min(padded_length(length), self._seq_len)
        B = self._batch_size or (1 if self._model.backend.name == "cpu" else GPU_ROWS)
        return max(min(B, MOST_LOGITS // (T * self._model.source.config.vocab_size)), 1), T

    def _batch(
        self, inputs: Sequence[Ids], targets: Sequence[Sequence[int]], shape: tuple[int, int]
    ) -> Batch:
        """Each row ends with its targets. Padding is a document of its own, for LongRoPE's sake."""
        if self._model.backend.name == "cpu":
            shape = len(inputs), len(inputs[0])
        ids, wanted = np.zeros(shape, int), np.full(shape, IGNORED)
        positions = np.tile(np.arange(shape[1]), (shape[0], 1))
        for row, (own, last) in enumerate(zip(inputs, targets, strict=True)):
            ids[row, : len(own)], wanted[row, len(own) - len(last) : len(own)] = own, last
            positions[row, len(own) :] -= len(own)
        return Batch.of(self._model.source.config.vocab_size, ids, wanted, positions)


def _checked(logprob: float) -> float:
    if not np.isfinite(logprob):
        raise GradgateError("The model's logits are not finite; its weights have diverged.")
    return float(logprob)

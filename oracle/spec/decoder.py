"""The interface through which any back end generates: many sequences, a token at a time."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.batch import Batch
from gradgate.oracle.spec.config import ModelConfig
from gradgate.oracle.spec.errors import GradgateError, OutOfMemoryError, check_size
from gradgate.oracle.spec.layers import Attention
from gradgate.oracle.spec.sampling import NOT_FINITE, STOPPED, Sampling

MOST_STEPS = 32  # of one call of `sample`


class Sampled(NamedTuple):
    """New tokens, with the model's own log-probabilities. If it `stopped`, the last did that."""

    ids: list[int]
    logprobs: list[float]
    stopped: bool


class Piece(NamedTuple):
    """Tokens from position `start` on, in a sequence that is `length` long by now."""

    slot: int
    start: int
    ids: list[int]
    length: int


class Row(NamedTuple):
    """A sequence whose last `token` stands at `position`, and which may draw `left` more.

    Its sample has the random `key`, has `drawn` so many tokens, and is in this `state` of `stops`.
    """

    slot: int
    token: int
    position: int
    left: int
    key: int
    drawn: int
    state: int


@dataclass
class _Sequence:
    ids: list[int] = field(default_factory=list)
    cached: int = 0  # how many of them have passed through the model
    known_length: int = 0  # for which RoPE was chosen then
    key: int = 0
    drawn: int = 0
    state: int = 0


class Decoder(ABC):
    """Holds a sequence in each of its `slots`, with all that the layers keep of it.

    A sequence's last token passes through the model only in the step that draws the next. What is
    cached comes from the weights as they were, so after an update the slots must be cleared.

    The cache grows as it must. A call for which it cannot raises OutOfMemoryError, and changes no
    sequence. One that grows long enough for LongRoPE's other factors is computed again.
    """

    def __init__(self, config: ModelConfig, slots: int) -> None:
        check_size("A decoder's number of slots", slots, least=1)
        self.config, self.slots, self._sampling = config, slots, Sampling()
        self._sequences = [_Sequence() for _ in range(slots)]
        ropes = (x.rope for x in config.mixers(Attention) if x.rope)
        self._rope_limits = {x.original_length for x in ropes if x.kind == "longrope"}

    def use(self, sampling: Sampling) -> None:
        """Set how all slots sample. Each must `begin` after this."""
        self._sampling = sampling

    def reserve(self, tokens: int, longest: int) -> None:  # noqa: B027
        """Make room for so many tokens in all as far as memory allows, since growing is slow."""

    def shrink(self) -> None:  # noqa: B027
        """Give the cache's room back if all slots are empty, for a pass that needs the memory."""

    def ids(self, slot: int) -> Sequence[int]:
        return self._sequences[slot].ids

    def clear(self, slot: int) -> None:
        self._forget(slot)
        self._sequences[slot] = _Sequence()

    def feed(self, tokens: Mapping[int, Sequence[int]]) -> None:
        """Append tokens to the sequences of these slots."""
        V = self.config.vocab_size
        new = {s: Batch.of(V, [ids]).input_ids[0].tolist() for s, ids in tokens.items() if len(ids)}
        self._catch_up({slot: self._sequences[slot].ids + ids for slot, ids in new.items()})

    def fork(self, source: int, target: int) -> None:
        """Make the target's sequence a copy of the source's, without computing it again."""
        self.clear(target)
        own = self._sequences[source]
        try:
            self._copy(source, target)
        except OutOfMemoryError:
            self._forget(target)
            raise
        self._sequences[target] = _Sequence(list(own.ids), own.cached, own.known_length)

    def begin(self, slot: int, key: int, prompt: Sequence[int], drawn: Sequence[int] = ()) -> None:
        """Start a sample, or go on after the tokens it has `drawn`. Its noise has a 64-bit `key`.

        Penalties and stops follow these tokens, whichever of them the slot's sequence holds.
        """
        own = self._sequences[slot]
        own.key, own.drawn, own.state = key, 0, 0
        self._count_drawn(own, drawn)
        if self._sampling.penalizes:
            counts = 2 * np.bincount(np.array(drawn, int), minlength=self.config.vocab_size)
            counts[list(prompt)] |= 1
            self._set_counts(slot, counts.astype(np.int32))

    def sample(
        self, most: Mapping[int, int], meanwhile: Callable[[], None] = lambda: None
    ) -> dict[int, Sampled]:
        """Draw from 1 to `most` tokens in each of these slots, and append them to its sequence.

        `meanwhile` is called once, where the host would otherwise wait. It must not use this.
        """
        owns = {slot: self._sequences[slot] for slot in most}
        if not all(own.ids and most[slot] > 0 for slot, own in owns.items()):
            raise GradgateError("A slot must be fed a token, and be asked for one, to sample.")
        behind = (x for x in owns.items() if self._rope_limits or x[1].cached < len(x[1].ids) - 1)
        self._catch_up({slot: own.ids for slot, own in behind})
        rows = [self._row(slot, own, most[slot]) for slot, own in owns.items()]
        sampled = {}
        for (slot, own), (ids, logprobs) in zip(
            owns.items(), self._sample(rows, meanwhile), strict=True
        ):
            if ids[-1] == NOT_FINITE:
                raise GradgateError("The model's logits are not finite, so nothing can be sampled.")
            own.ids += ids
            own.cached += len(ids)
            self._count_drawn(own, ids)
            sampled[slot] = Sampled(ids, logprobs, own.state == STOPPED)
        return sampled

    @abstractmethod
    def logits(self) -> Array:
        """The logits (slots in their order, V) of the last `sample`, if that drew one token."""

    def _row(self, slot: int, own: _Sequence, most: int) -> Row:
        length, left = len(own.ids), min(most, MOST_STEPS)
        for limit in self._rope_limits:
            left = min(left, limit + 1 - length) if length <= limit else left
        return Row(slot, own.ids[-1], length - 1, left, own.key, own.drawn, own.state % STOPPED)

    def _count_drawn(self, own: _Sequence, ids: Sequence[int]) -> None:
        own.drawn += len(ids)
        if (stops := self._sampling.stops) is not None:
            for token in ids:
                own.state = stops.item(own.state % STOPPED, token)

    def _catch_up(self, sequences: dict[int, list[int]]) -> None:
        """Make these the slots' sequences, and compute all but the last token of each."""
        pieces = []
        for slot, ids in sequences.items():
            own = self._sequences[slot]
            if any(own.known_length <= limit < len(ids) for limit in self._rope_limits):
                self._uncache(slot)
            if own.cached < len(ids) - 1:
                pieces.append(Piece(slot, own.cached, ids[own.cached : -1], len(ids)))
        try:
            self._compute(pieces)
        except BaseException:  # some states may have moved on
            for piece in pieces:
                self._uncache(piece.slot)
            raise
        for slot, ids in sequences.items():
            own = self._sequences[slot]
            own.ids, own.cached, own.known_length = ids, len(ids) - 1, len(ids)

    def _uncache(self, slot: int) -> None:
        self._forget(slot)
        self._sequences[slot].cached = 0

    @abstractmethod
    def _compute(self, pieces: Sequence[Piece]) -> None: ...

    @abstractmethod
    def _sample(
        self, rows: Sequence[Row], meanwhile: Callable[[], None]
    ) -> Iterable[tuple[list[int], list[float]]]:
        """Each row's tokens and their log-probabilities, up to a stop or NOT_FINITE."""

    @abstractmethod
    def _forget(self, slot: int) -> None: ...

    @abstractmethod
    def _copy(self, source: int, target: int) -> None: ...

    @abstractmethod
    def _set_counts(self, slot: int, counts: Array) -> None:
        """counts (V,): twice the times that each token was drawn, plus 1 if the prompt has it."""

"""The decoder on the kernels. Prompts take the training kernels, and steps their own."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain

import numpy as np

from gradgate.gpu.blocks import BLOCKS
from gradgate.gpu.blocks.attention import AttentionBlock
from gradgate.gpu.blocks.base import Kept
from gradgate.gpu.blocks.head import Head, finished_logits
from gradgate.gpu.cache import Cache, Stage
from gradgate.gpu.decoding.pages import PagePool, Span
from gradgate.gpu.decoding.shapes import Pass, passes, step_rows
from gradgate.gpu.graph.placement import REST_CALLS
from gradgate.gpu.graph.program import Program
from gradgate.gpu.graph.programs import Inspector, Programs, Recorded
from gradgate.gpu.model import Model
from gradgate.gpu.ops.next_token import Rows, next_token, settings_of
from gradgate.gpu.ops.slots import Places
from gradgate.gpu.tensor import FLOAT32, INT32, UINT8, Tensor
from gradgate.gpu.weights.scope import Scope
from gradgate.gpu.weights.trainable import TrainableStore
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.config import ModelConfig
from gradgate.oracle.spec.decoder import MOST_STEPS, Decoder, Piece, Row
from gradgate.oracle.spec.errors import OutOfMemoryError
from gradgate.oracle.spec.layers import Attention
from gradgate.oracle.spec.sampling import Sampling

IDLE = -1  # the slot of padding
SLOTS, TAKEN = map(Rows._fields.index, ("slots", "taken"))


class KernelDecoder(Decoder):
    """A step is one graph, which also draws the token and moves the rows on.

    So the host queues many steps at once, and waits only for the last. While `inspector` is set,
    it gets each program instead.
    """

    def __init__(
        self,
        scope_for: Callable[[Tensor], Scope],
        store: TrainableStore,
        config: ModelConfig,
        slots: int,
        inspector: Inspector | None,
    ) -> None:
        super().__init__(config, slots)
        self._scope_for, self.inspector = scope_for, inspector
        self._runtime = runtime = store.runtime
        self._programs, real = Programs(runtime, REST_CALLS), store.real.dtype
        self._states = {
            name: runtime.zeros((slots, *shape), dtype)
            for layer in config.layer_specs
            for norm, mixer, _ in layer.sublayers
            for name, (shape, dtype) in BLOCKS[type(mixer)].states(norm, mixer, real).items()
        }
        by_window = defaultdict[int, Kept](dict)
        for spec in config.mixers(Attention):
            by_window[(spec.kv_from or spec).window] |= AttentionBlock.page(spec, real)
        self._pools = {
            window: PagePool(runtime, window, kept, slots, self._programs.clear)
            for window, kept in by_window.items()
        }
        self._settings = runtime.tensor(settings_of(self._sampling, config.vocab_size), FLOAT32)
        self._counts: Tensor | None = None
        self._stops: Tensor | None = None
        self._live = 0  # the rows of the last step

    @property
    def last_program(self) -> Program:
        return self._programs.last

    def use(self, sampling: Sampling) -> None:
        V, stops = self.config.vocab_size, sampling.stops
        self._runtime.upload(self._settings, settings_of(sampling, V))
        if sampling.penalizes and not self._counts:
            self._counts = self._runtime.zeros((self.slots, V), INT32)
        if stops is not None and stops is not self._sampling.stops:
            if not self._stops or self._stops.shape[0] < len(stops):
                self._stops = self._runtime.zeros(stops.shape, UINT8)
            self._runtime.upload(self._stops[: len(stops)], stops)
        super().use(sampling)

    def reserve(self, tokens: int, longest: int) -> None:
        for pool in self._pools.values():
            with suppress(OutOfMemoryError):  # the driver may not give all that it calls free
                pool.reserve(tokens, longest)

    def shrink(self) -> None:
        for pool in self._pools.values():
            pool.shrink()

    def logits(self) -> Array:
        padded = self._runtime.download(self.last_program.outputs["logits"][: self._live])
        return finished_logits(padded, self.config)

    def record_step(
        self, count: int, counts: Tensor | None = None, stops: Tensor | None = None
    ) -> Recorded:
        """The program of a step with `count` rows, not yet compiled or placed."""
        fields = len(Rows._fields)
        integers = self._runtime.zeros((fields + 2 * MOST_STEPS, count), INT32)
        rows = Rows._make(integers[i] for i in range(fields))
        drawn = integers[fields:].reshape(2, count, MOST_STEPS)
        places = Places(rows.positions.reshape(-1, 1), rows.slots.reshape(-1, 1))
        scope = self._scope("step", places)
        p, config = scope.p, self.config
        p.is_chained = True
        p.outputs["logits"] = logits = Head(scope).logits(Model(scope).forward(rows.tokens))
        p.outputs["results"] = integers[TAKEN:].reshape(-1)
        sampler = self._settings, rows, counts, stops, drawn[0], replace(drawn[1], dtype=FLOAT32)
        next_token(p, logits, config.vocab_size, config.ends.logit_cap, *sampler)
        return Recorded(p, integers[:fields].reshape(-1))

    def _compute(self, pieces: Sequence[Piece]) -> None:
        for batch in passes(pieces, self.slots, bool(self._pools), self._kind):
            for pool in self._pools.values():  # first tokens attend to each other, not to pages
                ends = ((x, x.start + len(x.ids)) for x in batch.pieces)
                pool.hold(Span(x.slot, pool.first_seen(x.start or end), end) for x, end in ends)
                pool.upload()
            ids, positions, slots = inputs = np.zeros((3, batch.B, batch.T), np.int32)
            positions += np.arange(batch.T)
            slots[:] = IDLE
            for row, (slot, start, own, _) in enumerate(batch.pieces):
                ids[row, : len(own)], slots[row, : len(own)] = own, slot
                positions[row] += start
            key = batch.B, batch.T, self._kind(batch.pieces[0])
            self._programs.run(key, partial(self._record_pass, batch), [inputs], self.inspector)

    def _sample(
        self, rows: Sequence[Row], meanwhile: Callable[[], None]
    ) -> Iterable[tuple[list[int], list[float]]]:
        for pool in self._pools.values():
            pool.hold(Span(x.slot, pool.first_seen(x.position), x.position + x.left) for x in rows)
            pool.upload()
        how, self._live = self._sampling, len(rows)
        count = step_rows(len(rows), self.slots)
        counts = self._counts if how.penalizes else None
        key = count, counts, None if how.stops is None else self._stops
        inputs = _step_inputs(rows, count)
        program = self._programs.run(key, partial(self.record_step, *key), [inputs], self.inspector)
        for _ in range((steps := max(row.left for row in rows)) - 1):
            self._programs.again(self.inspector)
        meanwhile()
        results = self._runtime.download(program.outputs["results"])
        ids, logprobs = results[count:].reshape(2, count, MOST_STEPS)[:, : len(rows), :steps]
        taken = results[: len(rows)].tolist()
        own = zip(taken, ids.tolist(), logprobs.view(np.float32).tolist(), strict=True)
        return [(tokens[:n], scores[:n]) for n, tokens, scores in own]

    def _forget(self, slot: int) -> None:
        for pool in self._pools.values():  # no state is read at position 0
            pool.release(slot)

    def _copy(self, source: int, target: int) -> None:
        if length := self._sequences[source].cached:
            for pool in self._pools.values():
                pool.share(source, target, length)
            for states in self._states.values():
                self._runtime.copy(states[target], states[source])

    def _set_counts(self, slot: int, counts: Array) -> None:
        assert self._counts
        self._runtime.upload(self._counts[slot], counts)

    def _kind(self, piece: Piece) -> tuple[Stage, int]:
        """What a pass's rows must have in common: the stage, and which of LongRoPE's factors."""
        longer = sum(piece.length > limit for limit in self._rope_limits)
        return "later" if piece.start else "first", longer

    def _record_pass(self, batch: Pass) -> Recorded:
        inputs, first = self._runtime.zeros((3, batch.B, batch.T), INT32), batch.pieces[0]
        scope = self._scope(self._kind(first)[0], Places(inputs[1], inputs[2]), first.length)
        Model(scope).forward(inputs[0].reshape(-1))
        return Recorded(scope.p, inputs.reshape(-1))

    def _scope(self, stage: Stage, places: Places, length: int | None = None) -> Scope:
        paged = {name: x for pool in self._pools.values() for name, x in pool.tensors.items()}
        tables = {window: pool.table for window, pool in self._pools.items()}
        cache = Cache(stage, places, self._states | paged, tables, length)
        return replace(self._scope_for(places.positions), cache=cache)


def _step_inputs(rows: Sequence[Row], count: int) -> Array:
    """The fields of `Rows`, for these and the idle ones after them."""
    flat = np.fromiter(chain.from_iterable(rows), np.uint64).reshape(len(rows), -1)
    slot, token, position, left, key, drawn, state = flat.T
    inputs = np.zeros((len(Rows._fields), count), np.uint32)
    inputs[:TAKEN, : len(rows)] = token, position, slot, left, key, key >> 32, drawn, state
    inputs = inputs.view(np.int32)
    inputs[SLOTS, len(rows) :] = IDLE
    return inputs

"""Inputs for the ops of a decoder, whose rows belong to sequences in slots."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.random import Generator

from gradgate.gpu.graph.program import Program
from gradgate.gpu.ops.cached_attention import NO_PAGE, PAGE
from gradgate.gpu.ops.slots import Places
from gradgate.gpu.tensor import Tensor, ceil_div
from gradgate.oracle.spec.arrays import Array
from gradgate.parity.samples import spread
from gradgate.parity.spec.case import OpCase
from gradgate.parity.spec.strategies import Draw
from gradgate.parity.spec.subject import Far, Inputs, LastRow, Maker, OpSubject, Uploads

Values = Callable[..., Array]  # from a shape to random values
# A row's first position, and how many of its tokens are not padding.
Stretch = tuple[int, int]

# Rows of one token: a sequence's first, its second, padding, and a later one.
STEP_ROWS = (0, 1), (1, 1), (4, 0), (256, 1)
FAR_SLOTS = Far(B=(2**26 - 2**18) // 15)  # so that a state for each token can still be mapped


@dataclass(frozen=True)
class InputsCase(OpCase):
    """A hard case that gives a subject the inputs which it makes of these `sizes`."""

    B: int = field(default=1, init=False)
    T: int = field(default=1, init=False)
    subject: "DecodingSubject" = field(kw_only=True)
    sizes: Inputs = field(kw_only=True, hash=False)

    def record(self, p: Program, positions: Tensor, rng: Generator) -> None:
        def values(*shape: int) -> Array:
            return spread(rng, shape, self.magnitude)

        x = self.subject.inputs(rng, values, **self.sizes)
        self.subject.record(p, Uploads(p, x), x)


class DecodingSubject(OpSubject):
    """An op whose cases and whose fuzzing differ only in how they choose sizes and values."""

    far: Far | None = FAR_SLOTS
    inputs: Callable[..., Inputs]  # from a generator, `Values` and sizes

    def case(self, name: str, magnitude: float = 1, processors: int = 0, **sizes: object) -> OpCase:
        """With `processors`, it runs as on a GPU that has so many."""
        case = InputsCase(name, subject=self, sizes=sizes, magnitude=magnitude)
        return replace(case, hopper=False, processors=processors) if processors else case


def places(rng: Generator, stretches: Sequence[Stretch]) -> dict[str, Array]:
    """The positions and slots of these rows, among one slot more than there are rows."""
    starts, counts = np.array(stretches).T[..., None]
    tokens, own = np.arange(max(counts.max(), 1)), rng.permutation(len(stretches) + 1)[1:, None]
    slots = np.where(tokens < counts, own, -1)
    return {"positions": (starts + tokens).astype(np.int32), "slots": slots.astype(np.int32)}


def draw_stretches(draw: Draw, T: int, longest: int = 3, *tiles: int) -> list[Stretch]:
    """The first row has no padding."""
    counts = [T, *(draw.size(T + 1) - 1 for _ in range(draw.size(3) - 1))]
    return [(draw.size(longest, *tiles) - 1, count) for count in counts]


def page_table(rng: Generator, positions: Array, slots: Array) -> Array:
    """A table in which each sequence has scattered pages up to its end. Page 0 is left over."""
    table = np.full((len(slots) + 1, ceil_div(int(positions.max()) + 1, PAGE)), NO_PAGE, np.int32)
    for slot, position in zip(slots[slots >= 0], positions[slots >= 0], strict=True):
        table[slot, : position // PAGE + 1] = 0
    table[table == 0] = 1 + rng.permutation(np.count_nonzero(table == 0))
    return table


def example_places(make: Maker) -> Inputs:
    """Each token is a row, with a slot of its own."""
    positions = (np.arange(make.T) % 8).view(LastRow)
    return {"positions": positions[:, None], "slots": make.last_tokens[:, None]}


def upload_places(up: Uploads, slots: int, longest: int = 2**31) -> Places:
    return Places(up.indices("positions", longest), up.indices("slots", slots, least=-1))


def real_rows(slots: Array) -> list[tuple[int, int, int]]:
    """The number, the slot and the count of real tokens of each row that has any."""
    counts = (slots >= 0).sum(axis=1).tolist()
    return [(row, slots.item(row, 0), count) for row, count in enumerate(counts) if count]


def states_of(states: Array, positions: Array, slots: Array, initial: Array | float = 0) -> Array:
    """Each row's state: its slot's, but `initial` at position 0, and zero in a row of padding."""
    shape = -1, *[1] * (states.ndim - 1)
    own = np.where(positions[:, 0].reshape(shape) > 0, states[slots[:, 0]], initial)
    return np.where(slots[:, 0].reshape(shape) >= 0, own, 0)


def with_states(states: Array, slots: Array, new: Array) -> Array:
    """A copy of the states in which each row's slot has its `new` one."""
    changed, live = states.copy(), slots[:, 0] >= 0
    changed[slots[live, 0]] = new[live]
    return changed

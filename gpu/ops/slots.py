"""What lets the training kernels take a decoder's rows: their states, and their padding."""

from typing import NamedTuple

from gradgate.gpu.graph.program import Program, op
from gradgate.gpu.launches import Argument
from gradgate.gpu.ops.contract import expect_aligned, expect_multiple
from gradgate.gpu.tensor import FLOAT32, Tensor, ceil_div, expect_shape

THREADS, MOST_BLOCKS = 256, 64  # for one state


class Places(NamedTuple):
    """Each token's position and slot (B,T). A row's padding comes last, and has the slot -1."""

    positions: Tensor
    slots: Tensor

    def expect_rows(self, *tensors: Tensor | None) -> None:
        """Checks that each tensor has a row for each token."""
        expect_shape(self.positions.shape, self.slots)
        for tensor in filter(None, tensors):
            expect_shape((self.slots.size, tensor.shape[-1]), tensor)


@op
def gather_states(p: Program, states: Tensor, slots: Tensor) -> Tensor:
    """states (slots,...), slots (B,T) -> the rows' states (B,...)."""
    batch = p.empty(slots.shape[0], *states.shape[1:], dtype=FLOAT32)
    _move(p, "gather_states", states, batch, slots)
    return batch


@op
def scatter_states(p: Program, batch: Tensor, slots: Tensor, states: Tensor) -> None:
    _move(p, "scatter_states", states, batch, slots)


@op
def fill_padding(p: Program, x: Tensor, slots: Tensor, value: float) -> None:
    expect_shape((slots.size, C := x.shape[1]), x)
    p.launch(p.variant("slots"), "fill_padding", slots.size, 64, x=x, slots=slots, value=value, C=C)


def _move(p: Program, kernel: str, states: Tensor, batch: Tensor, slots: Tensor) -> None:
    (B, T), size = slots.shape, states[0].size
    expect_shape((B, *states.shape[1:]), batch)
    expect_multiple(4, size)
    expect_aligned(states, batch)
    grid = B, min(ceil_div(size, 4 * THREADS), MOST_BLOCKS)
    tensors: dict[str, Argument] = {"states": states, "batch": batch, "slots": slots}
    p.launch(p.variant("slots"), kernel, grid, THREADS, T=T, size=size, **tensors)

"""Sums over rows, and the strips in which the per-token kernels work (see strip.cuh)."""

from dataclasses import dataclass

from gpu.program import Program, op
from gpu.tensor import FLOAT32, Tensor, ceil_div, expect_shape

BATCH, MAX_WARPS = 16, 32  # as in sum_strips.cu


@dataclass(frozen=True)
class Strips:
    """How a (rows, C) tensor is divided."""

    rows: int
    C: int
    channels: int = 4  # to a thread
    chosen_height: int | None = None

    @property
    def height(self) -> int:
        """Short enough to fill the card, long enough that the partial sums stay small."""
        return self.chosen_height or min(max(self.rows // 1024, 2), 32)

    @property
    def count(self) -> int:
        return ceil_div(self.rows, self.height)

    @property
    def row_threads(self) -> int:
        """In whole warps."""
        return 32 * ceil_div(self.C, self.channels * 32)

    @property
    def grid_and_block(self) -> tuple[tuple[int, int], int]:
        """For kernels whose heads are independent, so that a row can span several blocks."""
        block = 128 if self.row_threads % 128 == 0 else 64 if self.row_threads % 64 == 0 else 32
        return (self.count, self.row_threads // block), block

    @property
    def arguments(self) -> dict[str, int]:
        return {"rows": self.rows, "C": self.C, "strip_rows": self.height}

    def partial_sums(self, p: Program, total: Tensor) -> Tensor:
        return p.empty(self.count, *total.shape, dtype=FLOAT32)


def add_up(p: Program, partial: Tensor, total: Tensor, accumulate: bool) -> None:
    """The launch by itself, with which other ops finish their per-channel gradients."""
    expect_shape(partial.shape[1:], total)
    p.launch(
        p.variant("sum_strips"),
        "sum_strips",
        ceil_div(total.size, 32),
        32 * min(ceil_div(partial.shape[0], BATCH), MAX_WARPS),
        partial=partial,
        total=total,
        strips=partial.shape[0],
        count=total.size,
        accumulate=accumulate,
    )


@op
def sum_strips(p: Program, partial: Tensor, total: Tensor, accumulate: bool) -> None:
    """total (+)= the sum of `partial` over its first axis."""
    add_up(p, partial, total, accumulate)

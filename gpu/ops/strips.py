"""How the per-token kernels are launched: a block for each strip of rows (see strip.cuh)."""

from dataclasses import dataclass

from gradgate.gpu.graph.program import Program
from gradgate.gpu.tensor import FLOAT32, Tensor, ceil_div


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

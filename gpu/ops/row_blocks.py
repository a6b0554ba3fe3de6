"""The launch geometry of the per-token kernels, which take blocks of rows (see row_block.cuh)."""

from dataclasses import dataclass

from gradgate.gpu.graph.program import Program
from gradgate.gpu.launches import Argument
from gradgate.gpu.sources import Variant
from gradgate.gpu.tensor import FLOAT32, Tensor, ceil_div


@dataclass(frozen=True)
class RowBlocks:
    """A (rows, C) tensor's division into blocks of consecutive rows."""

    rows: int
    C: int
    channels: int = 4  # per thread
    chosen_height: int | None = None

    @property
    def height(self) -> int:
        """Rows per block: few enough to fill the GPU, and enough to keep the partial sums small."""
        return self.chosen_height or min(max(self.rows // 1024, 2), 32)

    @property
    def count(self) -> int:
        return ceil_div(self.rows, self.height)

    @property
    def row_threads(self) -> int:
        """The threads that cover a row, in whole warps."""
        return 32 * ceil_div(self.C, self.channels * 32)

    @property
    def grid_and_block(self) -> tuple[tuple[int, int], int]:
        """The launch of a kernel whose heads are independent, so a row can take several blocks."""
        block = 128 if self.row_threads % 128 == 0 else 64 if self.row_threads % 64 == 0 else 32
        return (self.count, self.row_threads // block), block

    @property
    def arguments(self) -> dict[str, int]:
        return {"rows": self.rows, "C": self.C, "block_rows": self.height}

    def launch(self, p: Program, variant: Variant, kernel: str, **arguments: Argument) -> None:
        """Launch a kernel on `grid_and_block`."""
        grid, block = self.grid_and_block
        p.launch(variant, kernel, grid, block, **self.arguments, **arguments)

    def partial_sums(self, p: Program, total: Tensor) -> Tensor:
        return p.empty(self.count, *total.shape, dtype=FLOAT32)

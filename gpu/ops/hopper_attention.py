"""Launches the Hopper variants of attention, which is dense or within each MoBA block."""

from gradgate.gpu.graph.program import Program
from gradgate.gpu.launches import Argument
from gradgate.gpu.tensor import FLOAT32, Tensor, ceil_div

BOX, ROWS, THREADS = 64, 128, 384  # as in warpgroup.cuh
WIDE = 256  # the head size of hopper_wide_attention.cu
HEAD_SIZES = (64, 96, 128, WIDE)


def suits(p: Program, N: int) -> bool:
    return p.hopper and N in HEAD_SIZES


class HopperKernels:
    """Launches the kernels for one head size. The caller has checked the arguments."""

    def __init__(
        self, p: Program, qkv: Tensor, positions: Tensor, N: int, H: int, G: int, window: int
    ) -> None:
        self._p, self._qkv, self._positions = p, qkv, positions
        self._N, self._H, self._G, self._window = N, H, G, window

    def forward(self, y: Tensor, lse: Tensor, chunk: int) -> None:
        self._over_queries("forward", chunk, y=y, lse=lse)

    def query_gradients(
        self, dy: Tensor, y: Tensor, lse: Tensor, dqkv: Tensor, chunk: int
    ) -> Tensor:
        """Writes dq, and returns the `stats` that dk and dv need."""
        (B, T), H = self._positions.shape, self._H
        stats = self._p.empty(B, H, ROWS * ceil_div(T, ROWS), 2, dtype=FLOAT32)
        dy, y = dy.reshape(B, T, -1), y.reshape(B, T, -1)
        self._over_queries("query_gradients", chunk, dy=dy, y=y, lse=lse, stats=stats, dqkv=dqkv)
        return stats

    def key_gradients(self, dy: Tensor, stats: Tensor, dqkv: Tensor) -> None:
        dy, height = dy.reshape(*self._positions.shape, -1), BOX if self._N == WIDE else ROWS
        self._launch("key_gradients", self._G, height, dy=dy, stats=stats, dqkv=dqkv)

    def _over_queries(self, kernel: str, chunk: int, **own: Argument) -> None:
        """Launches a kernel in which a query sees only its own block of `chunk` tokens."""
        if self._N != WIDE:  # MoBA never takes the wide kernels
            own["chunk"] = chunk
        self._launch(kernel, self._H, ROWS, **own)

    def _launch(self, kernel: str, heads: int, height: int, **own: Argument) -> None:
        """Launches a kernel whose jobs are `height` tokens of one of these heads."""
        p, (B, T), N = self._p, self._positions.shape, self._N
        file = "hopper_wide_attention" if N == WIDE else "hopper_attention"
        tile_bytes = (BOX if N == WIDE else ROWS) * BOX * ceil_div(N, BOX) * p.real.itemsize
        pairs = B * heads * ceil_div(T, 2 * height)
        blocks = min(pairs, p.runtime.processors)
        if self._window < T:  # rounds of equal size, so that each block's loads even out
            blocks = ceil_div(pairs, ceil_div(pairs, blocks))
        p.launch(
            p.variant(file, HEAD_SIZE=N),
            f"{file}_{kernel}",
            blocks,
            THREADS,
            7 * tile_bytes + (3 << 10),  # `Shared` or `WideShared`
            qkv=self._qkv.reshape(B, T, -1),
            positions=self._positions,
            B=B,
            T=T,
            H=self._H,
            group=self._H // self._G,
            window=self._window,
            **own,
        )

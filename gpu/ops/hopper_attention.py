"""Launches the Hopper variant of dense attention."""

from gradgate.gpu.graph.program import Program
from gradgate.gpu.launches import Argument
from gradgate.gpu.tensor import FLOAT32, Tensor, ceil_div

ROWS, THREADS = 128, 384  # as in warpgroup.cuh
HEAD_SIZES = (64, 128)


def suits(p: Program, N: int) -> bool:
    return p.hopper and N in HEAD_SIZES


class HopperKernels:
    """Launches `hopper_attention.cu`'s kernels. The caller has checked the arguments."""

    def __init__(
        self, p: Program, qkv: Tensor, positions: Tensor, N: int, H: int, G: int, window: int
    ) -> None:
        self._p, self._qkv, self._positions = p, qkv, positions
        self._N, self._H, self._G, self._window = N, H, G, window

    def forward(self, y: Tensor, lse: Tensor) -> None:
        self._launch("hopper_attention_forward", self._H, y=y, lse=lse)

    def backward(self, dy: Tensor, y: Tensor, lse: Tensor, dqkv: Tensor) -> None:
        (B, T), H = self._positions.shape, self._H
        stats = self._p.empty(B, H, ROWS * ceil_div(T, ROWS), 2, dtype=FLOAT32)
        common = {"dy": dy.reshape(B, T, -1), "stats": stats, "dqkv": dqkv}
        y = y.reshape(B, T, -1)
        self._launch("hopper_attention_query_gradients", H, y=y, lse=lse, **common)
        self._launch("hopper_attention_key_gradients", self._G, **common)

    def _launch(self, kernel: str, heads: int, **own: Argument) -> None:
        p, (B, T) = self._p, self._positions.shape
        p.launch(
            p.variant("hopper_attention", HEAD_SIZE=self._N),
            kernel,
            min(B * heads * ceil_div(T, 2 * ROWS), p.runtime.processors),
            THREADS,
            7 * ROWS * self._N * p.real.itemsize + (3 << 10),  # hopper_attention.cuh's `Shared`
            qkv=self._qkv.reshape(B, T, -1),
            positions=self._positions,
            B=B,
            T=T,
            H=self._H,
            group=self._H // self._G,
            window=self._window,
            **own,
        )

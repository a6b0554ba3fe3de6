"""Launches WKV's kernels, with a block for each span of a head's tokens (see wkv_span.cuh)."""

from collections.abc import Mapping
from dataclasses import dataclass

from gradgate.gpu.graph.program import Program
from gradgate.gpu.launches import Argument
from gradgate.gpu.ops.contract import expect_aligned, expect_multiple
from gradgate.gpu.tensor import FLOAT32, INT32, Tensor, ceil_div, expect_shape
from gradgate.oracle.spec.layers import HEAD_SIZE

N = HEAD_SIZE
CHUNK = 16
SPANS = (16, 32, 64)
WINDOW = 64  # heads, at least
THREADS_PER_TOKEN = 8
SEMAPHORE_STRIDE = 64
CLEARING_THREADS = 256


def longest_span(p: Program) -> int:
    """Returns the most tokens that a block can hold on this GPU. Longer spans save fewer states."""
    return max(span for span in SPANS if _shared_bytes(p, span, True) <= p.runtime.shared_limit)


@dataclass(frozen=True)
class Spans:
    B: int
    T: int
    H: int
    span: int

    @classmethod
    def of(cls, p: Program, span: int, positions: Tensor, *tensors: Tensor | None) -> "Spans":
        """Checks that the tensors share one shape (rows,C), and divides it into spans."""
        C = next(filter(None, tensors)).shape[1]
        expect_multiple(N, C)
        expect_shape((positions.size, C), *tensors)
        expect_aligned(*tensors)
        if span not in SPANS or span > longest_span(p):
            raise ValueError(f"Expected a span among {SPANS} up to {longest_span(p)}, not {span}.")
        B, T = positions.shape
        return cls(B, T, C // N, span)

    @property
    def count(self) -> int:
        """The number of spans of one head, over all rows."""
        return self.B * ceil_div(self.T, self.span)

    @property
    def saved_shape(self) -> tuple[int, ...]:
        return self.B * self.H, ceil_div(self.T, self.span), N + self.span, N

    def launch(
        self, p: Program, kernel: str, defines: Mapping[str, int], **arguments: Argument
    ) -> None:
        """Clears the semaphores and launches `kernel`: its file's name + _forward or _backward."""
        file, _, direction = kernel.rpartition("_")
        heads = self.B * self.H
        semaphores = p.empty(heads, SEMAPHORE_STRIDE, dtype=INT32)
        grid = ceil_div(semaphores.size, CLEARING_THREADS), CLEARING_THREADS
        clear = p.variant("semaphores")
        p.launch(clear, "semaphores_clear", *grid, semaphores=semaphores, count=semaphores.size)
        p.launch(
            p.variant(file, SPAN=self.span, **defines),
            kernel,
            self.count * self.H,
            THREADS_PER_TOKEN * self.span,
            _shared_bytes(p, self.span, direction == "backward"),
            workspace=p.empty(heads, N, N, dtype=FLOAT32),
            semaphores=semaphores,
            T=self.T,
            H=self.H,
            heads=heads,
            window=ceil_div(heads, max(heads // WINDOW, 1)),
            ahead=p.runtime.processors // 2,
            **arguments,
        )


def _shared_bytes(p: Program, span: int, backward: bool) -> int:
    """Returns the size of wkv_gradients.cuh's BackwardShared or wkv_scan.cuh's ForwardShared."""
    chunks, row = span // CHUNK, (N + 8) * p.real.itemsize
    common = 6 * span * row + 4 * chunks * (5 * N + CHUNK * CHUNK) + 16
    forward = common + (2 * span + chunks * N) * row
    return forward + (4 * span + chunks * N) * row + 8 * span if backward else forward

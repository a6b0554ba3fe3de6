"""How WKV's kernels are launched: a block for each span of a head (see wkv_span.cuh)."""

from collections.abc import Mapping
from dataclasses import dataclass

from gradgate.gpu.graph.program import Program
from gradgate.gpu.launches import Argument
from gradgate.gpu.ops.contract import expect_aligned, expect_multiple
from gradgate.gpu.tensor import FLOAT32, INT32, Tensor, ceil_div, expect_shape
from gradgate.oracle.spec.config import HEAD_SIZE

N = HEAD_SIZE
CHUNK = 16
SPANS = (16, 32, 64)
WINDOW = 64  # heads, at least
THREADS_PER_TOKEN = 8
TURN_STRIDE = 64
CLEARING_THREADS = 256


def longest_span(p: Program) -> int:
    """The tokens that a block can hold on this card. The longer, the smaller the trace."""
    return max(span for span in SPANS if _shared_bytes(p, span, True) <= p.runtime.shared_limit)


@dataclass(frozen=True)
class Spans:
    B: int
    T: int
    H: int
    span: int

    @classmethod
    def of(cls, p: Program, span: int, positions: Tensor, *tensors: Tensor | None) -> "Spans":
        """Holds the tensors to one shape, (rows,C)."""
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
        """In all rows, of one head."""
        return self.B * ceil_div(self.T, self.span)

    @property
    def trace_shape(self) -> tuple[int, ...]:
        return self.B * self.H, ceil_div(self.T, self.span), N + self.span, N

    def launch(
        self, p: Program, kernel: str, defines: Mapping[str, int], **arguments: Argument
    ) -> None:
        """`kernel` is its file's name with _forward or _backward."""
        file, _, direction = kernel.rpartition("_")
        heads = self.B * self.H
        turns = p.empty(heads, TURN_STRIDE, dtype=INT32)
        grid = ceil_div(turns.size, CLEARING_THREADS), CLEARING_THREADS
        p.launch(p.variant("turns"), "turns_clear", *grid, turns=turns, count=turns.size)
        p.launch(
            p.variant(file, SPAN=self.span, **defines),
            kernel,
            self.count * self.H,
            THREADS_PER_TOKEN * self.span,
            _shared_bytes(p, self.span, direction == "backward"),
            batons=p.empty(heads, N, N, dtype=FLOAT32),
            turns=turns,
            T=self.T,
            H=self.H,
            heads=heads,
            window=ceil_div(heads, max(heads // WINDOW, 1)),
            ahead=p.runtime.processors // 2,
            **arguments,
        )


def _shared_bytes(p: Program, span: int, backward: bool) -> int:
    """Of wkv_gradients.cuh's Unwound, or wkv_scan.cuh's Wound."""
    chunks, row = span // CHUNK, (N + 8) * p.real.itemsize
    prepared = 6 * span * row + 4 * chunks * (5 * N + CHUNK * CHUNK) + 16
    wound = prepared + (2 * span + chunks * N) * row
    return wound + (4 * span + chunks * N) * row + 8 * span if backward else wound

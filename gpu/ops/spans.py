"""Launches WKV's kernels, with a block for each piece of a head's row (see wkv_span.cuh)."""

from dataclasses import dataclass

from gradgate.gpu.graph.program import Program
from gradgate.gpu.launches import Argument
from gradgate.gpu.ops.contract import expect_aligned, expect_multiple
from gradgate.gpu.sources import signatures
from gradgate.gpu.tensor import FLOAT32, Tensor, ceil_div, expect_shape
from gradgate.oracle.spec.layers import HEAD_SIZE

N = HEAD_SIZE
CHUNK = 16
SPANS = (16, 32, 64)
THREADS_PER_TOKEN = 8
STATE_BYTES = 4 * N * N
VECTOR_BYTES = 4 * 8 * N  # gates.cuh's HeadVectors, in static shared memory


def longest_span(p: Program) -> int:
    """Returns the most tokens that a block can have under way on this GPU."""
    room = p.runtime.shared_limit - VECTOR_BYTES
    return max(span for span in SPANS if _shared_bytes(p, span, "gated_wkv_backward") <= room)


@dataclass(frozen=True)
class Spans:
    """How a batch is divided among blocks, each of which has `span` tokens under way."""

    B: int
    T: int
    H: int
    span: int
    length: int  # of a piece, in chunks

    @classmethod
    def of(cls, p: Program, span: int, positions: Tensor, *tensors: Tensor | None) -> "Spans":
        """Checks that the tensors share one shape (rows,C), and divides the rows into pieces."""
        C = next(filter(None, tensors)).shape[1]
        expect_multiple(N, C)
        expect_shape((positions.size, C), *tensors)
        expect_aligned(*tensors)
        if span not in SPANS or span > longest_span(p):
            raise ValueError(f"Expected a span among {SPANS} up to {longest_span(p)}, not {span}.")
        B, T = positions.shape
        most_pieces = max(p.runtime.processors // (B * C // N), 1)
        spans_per_piece = ceil_div(ceil_div(T, span), most_pieces)
        return cls(B, T, C // N, span, spans_per_piece * span // CHUNK)

    @property
    def pieces(self) -> int:
        """The pieces of a row: one, unless there are processors for several of every head."""
        return ceil_div(self.T, self.length * CHUNK)

    @property
    def warpgroups(self) -> int:
        """The number of warpgroups of one head, over all rows."""
        return self.B * self.pieces * self.span // CHUNK

    @property
    def saved_shape(self) -> tuple[int, ...]:
        return self.B * self.H, ceil_div(self.T, CHUNK), N, N

    def launch(self, p: Program, kernel: str, **arguments: Argument) -> None:
        """Launches `kernel`, its file's name + _forward or _backward, after any summaries."""
        file, heads = kernel.rpartition("_")[0], self.B * self.H

        def launch(name: str, pieces: int, **own: Argument) -> None:
            sizes = heads * pieces, THREADS_PER_TOKEN * self.span, _shared_bytes(p, self.span, name)
            own |= {"T": self.T, "H": self.H, "pieces": pieces, "length": self.length}
            p.launch(p.variant(file, SPAN=self.span), name, *sizes, **own)

        summaries = None
        if self.pieces > 1:
            summaries = p.empty(heads, self.pieces - 1, 2, N, N, dtype=FLOAT32)
            taken = {parameter.name for parameter in signatures(file)[f"{kernel}_summarize"]}
            inputs = {name: x for name, x in arguments.items() if name in taken}
            launch(f"{kernel}_summarize", self.pieces - 1, summaries=summaries, **inputs)
        launch(kernel, self.pieces, summaries=summaries, **arguments)


def _shared_bytes(p: Program, span: int, kernel: str) -> int:
    """Returns the size of the struct that `kernel` keeps in dynamic shared memory."""
    chunks, item = span // CHUNK, p.real.itemsize
    row = (N + 8) * item
    common = 7 * CHUNK * row + 4 * N  # ChunkShared
    if kernel.endswith("_summarize"):
        return 2 * STATE_BYTES + chunks * common
    if kernel.endswith("_forward"):
        return STATE_BYTES + chunks * (common + CHUNK * row)
    backward = STATE_BYTES + chunks * (common + (2 * CHUNK + N) * row + N * N * item + 8 * CHUNK)
    if kernel == "wkv_backward":
        return backward
    slots = THREADS_PER_TOKEN * span if span * item > 64 else 1  # of gated_wkv.cu's Stash
    return backward + 7 * 8 * item * slots

"""Plain matmuls, which the runtime hands to cuBLASLt, but for some small ones in float32."""

import math

from gradgate.gpu.graph.program import Program, op
from gradgate.gpu.launches import MatmulLaunch, MatmulProblem
from gradgate.gpu.ops import small_matmul
from gradgate.gpu.ops.pad import copy_window
from gradgate.gpu.tensor import FLOAT32, Tensor, ceil_div, expect_shape

SIDE, THREADS = 32, 256  # split.cu's
# A float32 matmul runs as 3xTF32 on tensor cores if that repays splitting its operands. Tensor
# cores round sums towards zero, so a long sum is not split, and nor is a very large operand.
STRONG_TF32 = (80, 90, 100)  # elsewhere tf32 has at most twice the rate of float32
SHORTEST_SPLIT_SIDE = 256
LONGEST_SPLIT_SUM = 8192
LARGEST_SPLIT_FACTOR = 1 << 26
# cuBLASLt may add all of a sum's terms to one float32, in which a large term swallows the small
# ones after it: in the head's backward, the target's swallows most of the vocabulary's.
PIECE = 1024  # terms, so a long sum in the gradient of a layer's input is taken in such pieces
# The most that cuBLASLt is told of. Every parameter has it, so all layers get the same algorithm.
ALIGNMENT = 128


@op
def matmul(
    p: Program,
    a: Tensor,
    b: Tensor,
    transpose_a: bool = False,
    transpose_b: bool = False,
    add: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """out = a b + add, on matrices or on equally long batches of them.

    `add` may be `out` only in float32. In place, some of cuBLASLt's kernels round a b to bfloat16
    before they add, and that second rounding fails the gate.
    """
    *stack, rows, columns = a.shape
    m, k = (columns, rows) if transpose_a else (rows, columns)
    n = b.shape[-2 if transpose_b else -1]
    out = p.empty(*stack, m, n) if out is None else out
    expect_shape((*stack, n, k) if transpose_b else (*stack, k, n), b)
    expect_shape((*stack, m, n), out, add)
    if a.dtype != b.dtype or (add is not None and add.dtype != out.dtype):
        raise TypeError("The operands must share a type, and so must `add` and `out`.")
    if add == out and out.dtype != FLOAT32:
        raise TypeError("Only float32 can be added to in place.")

    if a.dtype == FLOAT32 and k > LONGEST_SPLIT_SUM and not (stack or transpose_a or transpose_b):
        _multiply_in_pieces(p, a, b, add, out)
    elif p.runtime.architecture in STRONG_TF32 and small_matmul.suits(p, a, b, add, out, k):
        small_matmul.launch(p, a, b, transpose_a, transpose_b, add, out)
    elif (
        a.dtype == FLOAT32
        and p.runtime.architecture in STRONG_TF32
        and min(m, n, k) >= SHORTEST_SPLIT_SIDE
        and k <= LONGEST_SPLIT_SUM
        and max(a.size, b.size) <= LARGEST_SPLIT_FACTOR
    ):  # low high + high low + high high: the small terms come first
        a, b = _split(p, a, m, k, transpose_a, 0), _split(p, b, n, k, not transpose_b, 1)
        _multiply(p, a, b, False, True, add, out, split=True)
    else:
        _multiply(p, a, b, transpose_a, transpose_b, add, out)
    return out


def _multiply_in_pieces(p: Program, a: Tensor, b: Tensor, add: Tensor | None, out: Tensor) -> None:
    m, k = a.shape
    columns = p.empty(m * PIECE, dtype=FLOAT32)
    for first in range(0, k, PIECE):
        rows = b[first : first + PIECE]
        piece = columns[: m * rows.shape[0]].reshape(m, -1)
        copy_window(p, a, piece, top=0, left=first, scale=1.0, accumulate=False)
        _multiply(p, piece, rows, False, False, out if first else add, out)


def _multiply(
    p: Program,
    a: Tensor,
    b: Tensor,
    transpose_a: bool,
    transpose_b: bool,
    add: Tensor | None,
    out: Tensor,
    split: bool = False,
) -> None:
    (*stack, m, n), k = out.shape, a.shape[-2 if transpose_a else -1]
    offsets = (tensor.offset for tensor in (a, b, add, out) if tensor is not None)
    problem = MatmulProblem(
        math.prod(stack),
        m,
        n,
        k,
        transpose_a,
        transpose_b,
        a.dtype,
        out.dtype,
        adds=add is not None,
        in_place=add == out,
        alignment=math.gcd(ALIGNMENT, *offsets),
        split=split,
    )
    words = ceil_div(p.runtime.workspace_bytes(problem), FLOAT32.itemsize)
    pieces = (x for x in p.calls[-1].launches if isinstance(x, MatmulLaunch) and x.form == problem)
    shared = next((x.workspace for x in pieces), None)
    workspace = shared or (p.empty(words, dtype=FLOAT32) if words else None)
    p.add(MatmulLaunch(problem, a, b, add, out, workspace))


def _split(p: Program, x: Tensor, rows: int, k: int, transposed: bool, low_place: int) -> Tensor:
    """Returns x's tf32 parts (..., rows, 3 k padded). Tensor cores are fastest with k last."""
    stack, across = x.shape[:-2], ceil_div(k, SIDE)
    parts = p.empty(*stack, rows, 3 * SIDE * across, dtype=FLOAT32)
    blocks = math.prod(stack) * ceil_div(rows, SIDE) * across
    sizes = {"rows": rows, "k": k, "transposed": int(transposed), "low_place": low_place}
    p.launch(p.variant("split"), "split_tf32", blocks, THREADS, x=x, parts=parts, **sizes)
    return parts

"""The time mix's low-rank projections, for a decoding step."""

from typing import NamedTuple

from gradgate.gpu.graph.program import Program, op
from gradgate.gpu.launches import Argument
from gradgate.gpu.ops.contract import expect_aligned, expect_multiple
from gradgate.gpu.tensor import Tensor, ceil_div, expect_shape
from gradgate.oracle.spec.layers import SHIFTS

LETTERS = "wagv"
THREADS, RUN, STRIP = 256, 8, 32  # as in low_rank.cu
FEW_TOKENS, MANY_TOKENS = 8, 32  # of a block
UP_COLUMNS = {FEW_TOKENS: 128, MANY_TOKENS: 256}


class LowRanks(NamedTuple):
    """Each projection's matrices (C,rank) and (rank,C). Layer 0 has none for v."""

    w1: Tensor
    w2: Tensor
    a1: Tensor
    a2: Tensor
    g1: Tensor
    g2: Tensor
    v1: Tensor | None = None
    v2: Tensor | None = None


def suits(ranks: tuple[int, ...]) -> bool:
    return not any(rank % RUN for rank in ranks)


@op
def low_rank_step(p: Program, shifted: Tensor, matrices: LowRanks) -> Tensor:
    """shifted (6,m,C), in the order of SHIFTS -> the projections (3 or 4,m,C), in LETTERS'."""
    (_, m, C), downs, ups = shifted.shape, matrices[::2], matrices[1::2]
    ranks = [x.shape[1] if x else 0 for x in downs]
    expect_shape((len(SHIFTS), m, C), shifted)
    for down, up, rank in zip(downs, ups, ranks, strict=True):
        expect_shape((C, rank), down)
        expect_shape((rank, C), up)
        expect_multiple(RUN, rank)
    expect_multiple(RUN, C)
    expect_aligned(shifted, *matrices)
    letters, widest = sum(map(bool, ranks)), max(ranks)
    tokens = FEW_TOKENS if m <= FEW_TOKENS else MANY_TOKENS
    kernels, blocks = p.variant("low_rank", TOKENS=tokens), ceil_div(m, tokens)
    hidden, out = p.empty(letters, m, widest), p.empty(letters, m, C)
    common: dict[str, Argument] = {f"{c}_rank": x for c, x in zip(LETTERS, ranks, strict=True)}
    common |= {"hidden": hidden, "widest": widest, "m": m, "C": C}
    first, second = ({f"{c}{i}": getattr(matrices, f"{c}{i}") for c in LETTERS} for i in "12")
    grid = blocks * ceil_div(widest, STRIP), letters
    p.launch(kernels, "low_rank_down", grid, THREADS, shifted=shifted, **first, **common)
    grid = blocks * ceil_div(C, UP_COLUMNS[tokens]), letters
    p.launch(kernels, "low_rank_up", grid, THREADS, out=out, **second, **common)
    return out

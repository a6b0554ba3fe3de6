"""The gated delta rule, with a state carried in and out."""

from typing import NamedTuple

from gradgate.gpu.graph.program import Program, op
from gradgate.gpu.launches import Argument
from gradgate.gpu.ops.carried_state import NO_CARRY, CarriedState
from gradgate.gpu.ops.contract import expect_aligned, expect_multiple
from gradgate.gpu.ops.delta_gates import Gates
from gradgate.gpu.tensor import FLOAT32, Tensor, ceil_div, expect_shape

HEAD_SIZES = (32, 64, 128)
# As in delta_chunk.cuh.
CHUNKS = {"fast": 64, "strict": 32}
TILE, FACTORS = 16, 5


class DeltaHeads(NamedTuple):
    """Heads of size N. Each head of q and of k serves `group` neighbouring ones of v."""

    N: int = 128
    group: int = 1


class Qkv(NamedTuple):
    """q, k (rows,GN) and v (rows,HN)."""

    q: Tensor
    k: Tensor
    v: Tensor


class DeltaResult(NamedTuple):
    """The output, and what the backward needs: see delta_rule.cu."""

    y: Tensor
    w: Tensor
    states: Tensor
    pairs: Tensor
    factors: Tensor


class DeltaSaved(NamedTuple):
    w: Tensor
    states: Tensor
    pairs: Tensor
    factors: Tensor


class DeltaGradients(NamedTuple):
    dq: Tensor
    dk: Tensor
    dv: Tensor
    dbeta: Tensor
    dg: Tensor


def expect_heads(N: int, width: int, multiple: int = 1) -> None:
    """Checks the head size, and that a row has a `multiple` of such heads."""
    if N not in HEAD_SIZES:
        raise ValueError(f"Expected a head size among {HEAD_SIZES}, not {N}.")
    expect_multiple(multiple * N, width)


@op
def delta_rule_forward(
    p: Program,
    qkv: Qkv,
    gates: Gates,
    positions: Tensor,
    heads: DeltaHeads,
    carried: CarriedState = NO_CARRY,
) -> DeltaResult:
    """-> y (rows,HN)."""
    kernels, (q, k, v) = _Kernels(p, qkv, gates, positions, heads, carried), qkv
    y, saved = p.empty(*v.shape), kernels.new_saved()
    common = {"q": q, "k": k, "pairs": saved.pairs, "factors": saved.factors}
    kernels.pairs(positions=positions, **gates._asdict(), **common)
    around = {"before": carried.before, "after": carried.after}
    kernels.scan("delta_rule_forward", v=v, states=saved.states, w=saved.w, y=y, **around, **common)
    return DeltaResult(y, *saved)


@op
def delta_rule_backward(
    p: Program,
    dy: Tensor,
    qkv: Qkv,
    gates: Gates,
    positions: Tensor,
    heads: DeltaHeads,
    saved: DeltaSaved,
    carried: CarriedState = NO_CARRY,
) -> DeltaGradients:
    """The kernels read v and the gates only through what the forward `saved`."""
    kernels = _Kernels(p, qkv, gates, positions, heads, carried)
    for given, like in zip(saved, kernels.new_saved(), strict=True):
        expect_shape(like.shape, given)
    expect_shape(qkv.v.shape, dy)
    expect_aligned(dy, *saved)
    d = DeltaGradients(*(p.empty(*x.shape, dtype=x.dtype) for x in (*qkv, *gates)))
    dstates = p.empty(*saved.states.shape)
    common = {"q": qkv.q, "k": qkv.k, "dy": dy, "factors": saved.factors, "dstates": dstates}
    around = {"dafter": carried.dafter, "dbefore": carried.dbefore}
    kernels.scan("delta_rule_backward", pairs=saved.pairs, dv=d.dv, **around, **common)
    kernels.gradients(w=saved.w, states=saved.states, **d._asdict(), **common)
    return d


class _Kernels:
    """Checks the arguments that both passes take, and launches `delta_rule.cu`'s kernels."""

    def __init__(
        self,
        p: Program,
        qkv: Qkv,
        gates: Gates,
        positions: Tensor,
        heads: DeltaHeads,
        carried: CarriedState,
    ) -> None:
        (N, group), (B, T), (rows, keys) = heads, positions.shape, qkv.k.shape
        expect_heads(N, keys)
        self._p, self._N, self._B, self._T, self._G = p, N, B, T, keys // N
        self._H, self._chunk = self._G * group, CHUNKS[p.precision]
        expect_shape((B * T, keys), qkv.q, qkv.k)
        expect_shape((rows, self._H * N), qkv.v)
        expect_shape((rows, self._H), *gates)
        expect_aligned(*qkv)
        if carried.learnt:
            raise ValueError("The delta rule takes no learnt state.")
        carried.expect_shape(B, self._H, N, N)
        tiles = self._chunk // TILE
        self._chunks, self._pairs = ceil_div(T, self._chunk), tiles * (tiles + 1)
        # The bytes of a `HeadTile`, of `Pairs` and of `Factors`.
        self._head_bytes = self._chunk * (N + 8) * p.real.itemsize
        self._pairs_bytes = TILE * (TILE * self._pairs + 8) * p.real.itemsize
        self._common_bytes = 2 * self._head_bytes + 4 * FACTORS * self._chunk

    def new_saved(self) -> DeltaSaved:
        p, N, each = self._p, self._N, (self._B, self._H, self._chunks)
        return DeltaSaved(
            w=p.empty(self._B * self._T, self._H * N),
            states=p.empty(*each, N * N),
            pairs=p.empty(*each, self._pairs * TILE * TILE),
            factors=p.empty(*each, FACTORS * self._chunk, dtype=FLOAT32),
        )

    def pairs(self, **tensors: Argument) -> None:
        nbytes = self._common_bytes + self._pairs_bytes + 4 * self._chunk * TILE
        blocks = self._B * self._chunks * self._H
        self._launch("delta_rule_pairs", blocks, self._N // TILE, nbytes, tensors)

    def scan(self, kernel: str, **tensors: Argument) -> None:
        """With few heads, each is divided among several blocks, which all load its q and k."""
        warps, total = self._N // TILE, self._B * self._H * self._N // TILE
        while warps > 2 and 2 * total <= warps * self._p.runtime.processors:
            warps //= 2
        nbytes = 2 * (self._common_bytes + self._pairs_bytes)
        self._launch(kernel, total // warps, warps, nbytes, tensors)

    def gradients(self, **tensors: Argument) -> None:
        warps, blocks = self._N // TILE, self._B * self._chunks * self._G
        terms = (2 * warps + 1) * self._chunk + 2 * self._pairs * TILE + max(warps, 4)
        nbytes = self._common_bytes + 3 * self._head_bytes + 4 * terms
        self._launch("delta_rule_gradients", blocks, warps, nbytes, tensors)

    def _launch(
        self, kernel: str, blocks: int, warps: int, nbytes: int, tensors: dict[str, Argument]
    ) -> None:
        variant, sizes = (
            self._p.variant("delta_rule", HEAD_SIZE=self._N),
            (self._T, self._H, self._G),
        )
        arguments = tensors | dict(zip("THG", sizes, strict=True))
        self._p.launch(variant, kernel, blocks, 32 * warps, nbytes, **arguments)

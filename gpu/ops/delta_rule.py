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
SLICES = 4  # of a row, in the backward
# As in hopper_delta_scan.cu and hopper_delta_gradients.cu.
HOPPER_SIZE, HOPPER_THREADS = 128, 384
HOPPER_BYTES = {"hopper_delta_scan": 205 << 10, "hopper_delta_gradients": 222 << 10}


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
    """What the forward saved. The backward turns its w into `dv`."""

    dv: Tensor
    states: Tensor
    pairs: Tensor
    factors: Tensor


class DeltaGradients(NamedTuple):
    dq: Tensor
    dk: Tensor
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
    stages: int = 0,
) -> DeltaResult:
    """-> y (rows,HN). By default, the scan has as many `stages` as fit in shared memory."""
    kernels, (q, k, v) = _Kernels(p, qkv, gates, positions, heads, carried, stages), qkv
    y, saved = p.empty(*v.shape), kernels.new_saved()
    common = {"q": q, "k": k, "pairs": saved.pairs, "factors": saved.factors}
    kernels.pairs(positions=positions, **gates._asdict(), **common)
    own = {"v": v, "states": saved.states, "w": saved.dv, "y": y}
    around = {"before": carried.before, "after": carried.after}
    kernels.scan("delta_rule_forward", kernels.chunks, **own, **around, **common)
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
    stages: int = 0,
) -> DeltaGradients:
    """Also writes `saved.dv`. The kernels read v and the gates only through what is `saved`."""
    kernels, N = _Kernels(p, qkv, gates, positions, heads, carried, stages), heads.N
    for given, like in zip(saved, kernels.new_saved(), strict=True):
        expect_shape(like.shape, given)
    expect_shape(qkv.v.shape, dy)
    expect_aligned(dy, *saved)
    d = DeltaGradients(*(p.empty(*x.shape, dtype=x.dtype) for x in (qkv.q, qkv.k, *gates)))
    (B, H, chunks, _), count = saved.states.shape, ceil_div(len(kernels.chunks), SLICES)
    dstates, dvalues = p.empty(B * H * count, N * N), p.empty(B * H * count, CHUNKS[p.precision], N)
    common = {"q": qkv.q, "k": qkv.k, "dy": dy, "dstates": dstates, "dvalues": dvalues}
    between, dafter = p.empty(B, H, N, N, dtype=FLOAT32), carried.dafter
    for first in reversed(range(0, chunks, count)):
        part, dbefore = kernels.chunks[first : first + count], between if first else carried.dbefore
        around = {"dafter": dafter, "dbefore": dbefore, "factors": saved.factors}
        kernels.scan("delta_rule_backward", part, pairs=saved.pairs, **around, **common)
        own = {"states": saved.states, "factors": saved.factors, "dv": saved.dv}
        kernels.gradients(part, common | own | d._asdict())
        dafter = dbefore
    return d


def _pair_elements(chunk: int) -> int:
    return chunk * (chunk + TILE)


class _SharedBytes:
    """The sizes of delta_rule.cu's structures in shared memory."""

    def __init__(self, N: int, chunk: int, itemsize: int) -> None:
        head, pairs = chunk * (N + 8) * itemsize, _pair_elements(chunk) * itemsize
        warps, factors = N // TILE, 4 * FACTORS * chunk
        terms = 4 * ((3 * warps + 4 * chunk // TILE + 2) * chunk + max(warps, 4))
        self.stage = 3 * head + pairs + factors
        self.transposers = warps * chunk * (TILE + 8) * itemsize
        self.for_pairs = 2 * head + 4 * chunk * TILE
        self.for_gradients = 2 * (head + factors) + max(3 * head, pairs + self.transposers) + terms


class _Kernels:
    """Checks what both passes take, and launches the kernels on slices of `chunks`."""

    def __init__(
        self,
        p: Program,
        qkv: Qkv,
        gates: Gates,
        positions: Tensor,
        heads: DeltaHeads,
        carried: CarriedState,
        stages: int,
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
        self.chunks, self._warps = range(ceil_div(T, self._chunk)), N // TILE
        self._hopper = p.hopper and N == HOPPER_SIZE
        self._bytes = _SharedBytes(N, self._chunk, p.real.itemsize)
        fitting = (p.runtime.shared_limit - self._bytes.transposers) // self._bytes.stage
        self._stages = min(stages or 2, fitting)
        self._variant = p.variant("delta_rule", HEAD_SIZE=N, STAGES=self._stages)

    def new_saved(self) -> DeltaSaved:
        p, N, each = self._p, self._N, (self._B, self._H, len(self.chunks))
        return DeltaSaved(
            dv=p.empty(self._B * self._T, self._H * N),
            states=p.empty(*each, N * N),
            pairs=p.empty(*each, _pair_elements(self._chunk)),
            factors=p.empty(*each, FACTORS * self._chunk, dtype=FLOAT32),
        )

    def pairs(self, **tensors: Tensor) -> None:
        blocks = self._B * len(self.chunks) * self._G
        arguments = tensors | self._sizes(self.chunks)
        self._launch("delta_rule_pairs", blocks, self._bytes.for_pairs, arguments)

    def scan(self, kernel: str, chunks: range, **tensors: Tensor | None) -> None:
        heads, parts, arguments = self._B * self._H, 1, tensors | self._sizes(chunks)
        while 2 * parts < self._warps and 2 * parts * heads <= self._p.runtime.processors:
            parts *= 2
        if self._hopper and parts == 1:
            self._launch_on_hopper("hopper_delta_scan", kernel, heads, arguments)
        else:
            nbytes = self._stages * self._bytes.stage + self._bytes.transposers
            self._launch(kernel, heads * parts, nbytes, arguments | {"parts": parts})

    def gradients(self, chunks: range, tensors: dict[str, Tensor]) -> None:
        kernel, jobs = "delta_rule_gradients", self._B * len(chunks) * self._G
        arguments = tensors | self._sizes(chunks)
        if self._hopper:
            arguments |= {"w": tensors["dv"].reshape(self._B, self._T, -1), "jobs": jobs}
            blocks = min(jobs, self._p.runtime.processors)
            self._launch_on_hopper("hopper_delta_gradients", kernel, blocks, arguments)
        else:
            self._launch(kernel, jobs, self._bytes.for_gradients, arguments)

    def _sizes(self, chunks: range) -> dict[str, Argument]:
        sizes = {"T": self._T, "H": self._H, "G": self._G}
        return {**sizes, "first": chunks.start, "count": len(chunks)}

    def _launch(self, kernel: str, blocks: int, nbytes: int, own: dict[str, Argument]) -> None:
        self._p.launch(self._variant, kernel, blocks, 32 * self._warps, nbytes, **own)

    def _launch_on_hopper(
        self, file: str, kernel: str, blocks: int, own: dict[str, Argument]
    ) -> None:
        for name in ("q", "k", "v", "dy"):  # so that TMA reads zeros past each row's end
            if isinstance(x := own.get(name), Tensor):
                own[name] = x.reshape(self._B, self._T, -1)
        variant, geometry = self._p.variant(file, HEAD_SIZE=self._N), (blocks, HOPPER_THREADS)
        self._p.launch(variant, f"hopper_{kernel}", *geometry, HOPPER_BYTES[file], **own)

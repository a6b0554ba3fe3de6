"""Causal attention within documents: dense, in a sliding window, or over MoBA's blocks."""

from typing import NamedTuple

from gradgate.gpu.graph.program import Program, op
from gradgate.gpu.launches import Argument
from gradgate.gpu.ops import hopper_attention, hopper_moba
from gradgate.gpu.ops.contract import expect_aligned, expect_multiple
from gradgate.gpu.ops.moba_lists import Lists, list_shapes, make_lists, merge
from gradgate.gpu.tensor import FLOAT32, DType, Tensor, ceil_div, expect_shape
from gradgate.oracle.spec.layers import HEAD_SIZE

STAGE_TOKENS, SLICE = 64, 128  # the largest, as in attention_tiles.cuh
BAND_BLOCKS = 512  # enough to fill a GPU twice, so that short blocks make up for long ones
# On Hopper, MoBA's partial results take this much memory, or half of the output's if that is more.
PARTS_BYTES = 384 << 20
HEAD_SIZES = (16, 32, 64, 96, 128, 256, 512)


class Heads(NamedTuple):
    """A row of qkv holds the query heads, then the keys', then the values', all of size N.

    `group` neighbouring query heads share a key and a value head.
    """

    N: int = HEAD_SIZE
    group: int = 1

    def counts(self, qkv: Tensor) -> tuple[int, int]:
        """Returns the numbers of query heads and of key/value heads."""
        if self.N not in HEAD_SIZES:
            raise ValueError(f"Expected a head size among {HEAD_SIZES}, not {self.N}.")
        (_, width), per_group = qkv.shape, (self.group + 2) * self.N
        expect_multiple(per_group, width)
        G = width // per_group
        return G * self.group, G


RWKV_HEADS = Heads()


class Pattern(NamedTuple):
    """The attention mask. Without MoBA's `selected` blocks (B,T,H,top_k), it is dense.

    With a `window`, a query sees only that many keys, its own included.
    """

    positions: Tensor
    selected: Tensor | None = None
    chunk: int = 0
    window: int = 0


class AttentionResult(NamedTuple):
    """The output and its log-sum-exp. With MoBA also the `Lists`, which the backward reuses."""

    y: Tensor
    lse: Tensor
    queries: Tensor | None = None
    firsts: Tensor | None = None
    starts: Tensor | None = None
    places: Tensor | None = None


@op
def attention_forward(
    p: Program, qkv: Tensor, pattern: Pattern, heads: Heads = RWKV_HEADS
) -> AttentionResult:
    """qkv (rows,(H + 2G) N) -> y (rows,HN)."""
    kernels, rows = _Kernels(p, qkv, pattern, heads), qkv.shape[0]
    lists = pattern.selected and make_lists(p, pattern.selected, pattern.positions, pattern.chunk)
    y, own_lse = p.empty(rows, kernels.H * heads.N), p.empty(rows, kernels.H, dtype=FLOAT32)
    if kernels.hopper:
        kernels.hopper.forward(y, own_lse, kernels.chunk)
    else:
        kernels.over_queries("attention_forward", None, y=y, lse=own_lse)
    if not lists:
        return AttentionResult(y, own_lse)

    hopper = kernels.hopper and hopper_moba.HopperLists(p, qkv, lists, heads.N, pattern.chunk)
    groups, lse = kernels.head_groups(lists), p.empty(*own_lse.shape, dtype=FLOAT32)
    parts, part_lses = groups.empty(p, heads.N), groups.empty(p, dtype=FLOAT32)
    for group in groups.heads:
        if hopper:
            hopper.over_entries("forward", group, parts=parts, part_lses=part_lses)
        else:
            kernels.over_queries("attention_forward", lists, y=parts, lse=part_lses)
        logs = {"part_lses": part_lses, "own_lse": own_lse}
        merge(p, "moba_merge_outputs", lists, group, parts, y=y, lse=lse, **logs)
    return AttentionResult(y, lse, *lists)


@op
def attention_backward(
    p: Program,
    dy: Tensor,
    qkv: Tensor,
    pattern: Pattern,
    forward: AttentionResult,
    heads: Heads = RWKV_HEADS,
) -> Tensor:
    """Returns dqkv."""
    kernels, lists = _Kernels(p, qkv, pattern, heads), _saved_lists(pattern, forward)
    rows, H = qkv.shape[0], kernels.H
    expect_shape((rows, H * heads.N), dy, forward.y)
    expect_shape((rows, H), forward.lse)
    expect_aligned(dy, forward.y, forward.lse)
    dqkv = p.empty(*qkv.shape)
    if kernels.hopper:
        stats = kernels.hopper.query_gradients(dy, forward.y, forward.lse, dqkv, kernels.chunk)
        if not lists:
            kernels.hopper.key_gradients(dy, stats, dqkv)
            return dqkv
        hopper = hopper_moba.HopperLists(p, qkv, lists, heads.N, pattern.chunk)
        hopper.key_gradients(dy=dy, stats=stats, positions=pattern.positions, dqkv=dqkv)
        groups = kernels.head_groups(lists)
        parts = groups.empty(p, heads.N)
        for group in groups.heads:
            hopper.over_entries("query_gradients", group, dy=dy, stats=stats, parts=parts)
            merge(p, "moba_merge_gradients", lists, group, parts, dqkv=dqkv)
        return dqkv

    delta = p.empty(rows, H, dtype=FLOAT32)
    common = {"dy": dy, "lse": forward.lse}

    def query_gradients(dq: Tensor, lists: Lists | None) -> None:
        kernels.over_queries(
            "attention_query_gradients",
            lists,
            y=forward.y,
            delta=delta if lists else None,
            new_delta=None if lists else delta,
            dq=dq,
            dq_heads=dq.shape[1] // heads.N,
            **common,
        )

    query_gradients(dqkv, None)
    kernels.over_keys("attention_key_gradients", lists, delta=delta, dqkv=dqkv, **common)
    if lists:
        parts = kernels.head_groups(lists).empty(p, heads.N)
        query_gradients(parts, lists)
        merge(p, "moba_merge_gradients", lists, range(H), parts, dqkv=dqkv)
    return dqkv


def keys_in_window(window: int, tokens: int) -> int:
    """Returns the most keys that a query sees among so many tokens. A window of 0 is none."""
    if window < 0:
        raise ValueError(f"Expected a window of 0 tokens or more, not {window}.")
    return min(window or tokens, tokens)


def _saved_lists(pattern: Pattern, forward: AttentionResult) -> Lists | None:
    if pattern.selected is None:
        return None
    saved = [tensor for tensor in forward[2:] if tensor is not None]
    if [tensor.shape for tensor in saved] != list_shapes(pattern.selected, pattern.chunk):
        raise ValueError("The backward needs the lists that the forward made of this selection.")
    return Lists(*saved)


def _block_shape(p: Program, N: int) -> tuple[int, int, int]:
    """A block's rows, threads and shared bytes, as in attention_tiles.cuh and its main loop."""
    slices, token_bytes = ceil_div(N, SLICE), N * p.real.itemsize
    warps, warp_rows = 8 if slices > 1 else 4, 32 if p.precision == "fast" and N <= 64 else 16
    rows, threads = warps // slices * warp_rows, 32 * warps
    tokens = 16 if token_bytes > 512 else 32 if token_bytes > 256 else STAGE_TOKENS
    stages, stage_bytes = (
        1 if token_bytes > 1024 else 2,
        2 * tokens * ((N + 8) * p.real.itemsize + 4),
    )
    parts_bytes = 64 * threads if slices > 1 else 0
    return rows, threads, stages * stage_bytes + 8 * rows + 4 * threads + parts_bytes


class _HeadGroups(NamedTuple):
    """The groups of heads whose lists are attended to and merged together.

    The largest has `entries`. A longer row may have smaller groups, but never less `room`, since a
    run's memory is planned on its largest batch alone.
    """

    heads: list[range]
    entries: int
    room: int

    def empty(self, p: Program, *row: int, dtype: DType | None = None) -> Tensor:
        """A temporary with a row for each entry of a group's lists."""
        return p.empty(self.room, *row, dtype=dtype)[: self.entries]


class _Kernels:
    """Checks attention's arguments against the contract, and launches `attention.cu`'s kernels."""

    def __init__(self, p: Program, qkv: Tensor, pattern: Pattern, heads: Heads) -> None:
        self._p, self._qkv, self._pattern, self._heads = p, qkv, pattern, heads
        (self.B, self.T), (self.H, self.G) = pattern.positions.shape, heads.counts(qkv)
        expect_shape((self.B * self.T, qkv.shape[1]), qkv)
        expect_aligned(qkv)
        if pattern.selected is not None:
            expect_shape((self.B, self.T, self.H, pattern.selected.shape[-1]), pattern.selected)
            if not 0 < pattern.chunk <= self.T:
                raise ValueError(f"A selection of blocks needs their size, from 1 to {self.T}.")
            if heads.group != 1:
                raise ValueError("A selection of blocks needs a key head for each query head.")
            if pattern.window:
                raise ValueError("A selection of blocks cannot have a window.")
        self._window = keys_in_window(pattern.window, self.T)
        self.chunk = self.T if pattern.selected is None else pattern.chunk
        self.hopper = None
        if hopper_attention.suits(p, heads.N) and (
            pattern.selected is None or hopper_moba.suits(heads.N, pattern.chunk)
        ):
            self.hopper = hopper_attention.HopperKernels(
                p, qkv, pattern.positions, heads.N, self.H, self.G, self._window
            )

    def head_groups(self, lists: Lists) -> _HeadGroups:
        """Groups the heads evenly, within PARTS_BYTES. The portable kernels take all at once."""
        H, top_k = self.H, lists.places.shape[-1]
        per_head, entry_bytes = lists.queries.size // H, self._heads.N * self._p.real.itemsize
        fewest = max(H // (2 * top_k), 1) if self.hopper else H
        room = min(max(PARTS_BYTES // entry_bytes, fewest * per_head), H * per_head)
        size = ceil_div(H, ceil_div(H, room // per_head))
        groups = [range(H)[h : h + size] for h in range(0, H, size)]
        return _HeadGroups(groups, size * per_head, room)

    def over_queries(self, kernel: str, lists: Lists | None, **arguments: Argument) -> None:
        """Launches a kernel whose rows are queries, or the lists' entries if there are lists."""
        self._launch(kernel, self.H, self._length(lists), lists, arguments)

    def over_keys(self, kernel: str, lists: Lists | None, **arguments: Argument) -> None:
        self._launch(kernel, self.G, self.T, lists, arguments)

    def _length(self, lists: Lists | None) -> int:
        return lists.queries.shape[-1] if lists else self.T

    def _launch(
        self, kernel: str, heads: int, rows: int, lists: Lists | None, own: dict[str, Argument]
    ) -> None:
        p, (N, group), pattern = self._p, self._heads, self._pattern
        block_rows, threads, shared_bytes = _block_shape(p, N)
        tiles = ceil_div(rows, block_rows)
        p.launch(
            p.variant("attention", HEAD_SIZE=N),
            kernel,
            self.B * heads * tiles,
            threads,
            shared_bytes,
            qkv=self._qkv,
            positions=pattern.positions,
            length=self._length(lists),
            band=ceil_div(BAND_BLOCKS, tiles),
            T=self.T,
            H=self.H,
            group=group,
            chunk=self.chunk,
            window=self._window,
            **{name: getattr(lists, name, None) for name in ("queries", "firsts", "starts")},
            **own,
        )

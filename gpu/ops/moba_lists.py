"""Sorts MoBA's selection into a list of queries for each block, and merges the lists' results.

These launches are parts of attention's ops, not ops of their own.
"""

from typing import NamedTuple

from gradgate.gpu.graph.program import Program
from gradgate.gpu.launches import Argument
from gradgate.gpu.tensor import INT32, Tensor, ceil_div

PIECE = 1024  # the choices that one warp sorts
SCAN_THREADS = 256
MERGE_THREADS = 256
MERGE_RUN = 16
MOST_CHOICES = 2**30  # of one row and head, which the kernels count in 32 bits


class Lists(NamedTuple):
    """The queries that selected each block of keys. `kernels/moba_lists.cu` has the layout."""

    queries: Tensor
    firsts: Tensor
    starts: Tensor
    places: Tensor


def list_shapes(selected: Tensor, chunk: int) -> list[tuple[int, ...]]:
    B, T, H, top_k = selected.shape
    return [(B, H, T * top_k), (B, H, T * top_k), (B, H, T // chunk + 1), selected.shape]


def make_lists(p: Program, selected: Tensor, positions: Tensor, chunk: int) -> Lists:
    B, T, H, top_k = selected.shape
    if T * top_k > MOST_CHOICES:
        raise ValueError(f"{T} tokens with {top_k} blocks each are over {MOST_CHOICES} choices.")
    # A piece has a count for every slot. With pieces this long, counts hardly outnumber choices.
    slots = T // chunk
    piece = max(PIECE, slots)
    pieces = ceil_div(T * top_k, piece)
    counts = p.empty(B, H, slots, pieces, dtype=INT32)
    lists = Lists(*(p.empty(*shape, dtype=INT32) for shape in list_shapes(selected, chunk)))

    kernels, entries = p.variant("moba_lists"), lists._asdict()
    scan: dict[str, Argument] = {"starts": entries.pop("starts"), "slots": slots, "pieces": pieces}
    common: dict[str, Argument] = {"selected": selected, "positions": positions, "counts": counts}
    common |= {"piece": piece, "T": T, "H": H, "chunk": chunk, "top_k": top_k}
    p.launch(kernels, "moba_count", B * H * pieces, 32, **common)
    p.launch(kernels, "moba_starts", B * H, SCAN_THREADS, counts=counts, **scan)
    p.launch(kernels, "moba_place", B * H * pieces, 32, **entries, **common)
    return lists


def merge(p: Program, kernel: str, lists: Lists, parts: Tensor, **tensors: Tensor) -> None:
    """Launches a kernel of moba_merge.cu. `parts` (B T top_k,HN) has a row for each list entry."""
    B, T, H, top_k = lists.places.shape
    N = parts.shape[1] // H
    p.launch(
        p.variant("moba_merge", HEAD_SIZE=N),
        kernel,
        ceil_div(B * T * H * N // MERGE_RUN, MERGE_THREADS),
        MERGE_THREADS,
        parts=parts,
        places=lists.places,
        count=B * T * H,
        T=T,
        H=H,
        top_k=top_k,
        **tensors,
    )

"""Sorts MoBA's selection into a list of queries for each block, and merges the lists' results.

These launches are parts of attention's ops, not ops of their own.
"""

from typing import NamedTuple

from gradgate.gpu.graph.program import Program
from gradgate.gpu.launches import Argument
from gradgate.gpu.tensor import INT32, Tensor, ceil_div

PIECE = 1024  # the choices that one warp sorts
SCAN_THREADS = 256
FIRSTS_THREADS = 64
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
    return [(B, H, T * top_k), (B, H, T * top_k), (B, H, T // chunk + 1), (B, H, T, top_k)]


def make_lists(p: Program, selected: Tensor, positions: Tensor, chunk: int) -> Lists:
    B, T, H, top_k = selected.shape
    if T * top_k > MOST_CHOICES:
        raise ValueError(f"{T} tokens with {top_k} blocks each are over {MOST_CHOICES} choices.")
    # A piece has a count for every slot. With pieces this long, counts hardly outnumber choices.
    slots = T // chunk
    piece = max(PIECE, slots)
    pieces = ceil_div(T * top_k, piece)
    counts = p.empty(B, H, pieces, slots, dtype=INT32)
    lists = Lists(*(p.empty(*shape, dtype=INT32) for shape in list_shapes(selected, chunk)))

    kernels = p.variant("moba_lists")
    scan: dict[str, Argument] = {"starts": lists.starts, "slots": slots, "pieces": pieces}
    common: dict[str, Argument] = {"selected": selected, "positions": positions, "counts": counts}
    sizes = {"T": T, "H": H, "chunk": chunk, "top_k": top_k}
    common |= {"piece": piece, **sizes}
    p.launch(kernels, "moba_count", B * H * pieces, 32, **common)
    p.launch(kernels, "moba_starts", B * H, SCAN_THREADS, counts=counts, **scan)
    entries = {"starts": lists.starts, "queries": lists.queries, "places": lists.places}
    p.launch(kernels, "moba_place", B * H * pieces, 32, **entries, **common)
    tensors = {"positions": positions, "starts": lists.starts, "firsts": lists.firsts}
    p.launch(kernels, "moba_firsts", B * H * slots, FIRSTS_THREADS, **tensors, **sizes)
    return lists


def merge(
    p: Program, kernel: str, lists: Lists, heads: range, parts: Tensor, **tensors: Tensor
) -> None:
    """Launches a kernel of moba_merge.cu. `parts` has a row for each entry of the heads' lists."""
    (B, H, T, top_k), N = lists.places.shape, parts.shape[1]
    p.launch(
        p.variant("moba_merge", HEAD_SIZE=N),
        kernel,
        ceil_div(B * T * len(heads) * N // MERGE_RUN, MERGE_THREADS),
        MERGE_THREADS,
        parts=parts,
        places=lists.places,
        count=B * T * len(heads),
        T=T,
        H=H,
        first_head=heads.start,
        heads=len(heads),
        top_k=top_k,
        **tensors,
    )

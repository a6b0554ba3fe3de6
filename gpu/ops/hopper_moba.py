"""Launches the Hopper variants of attention over MoBA's lists."""

from gradgate.gpu.graph.program import Program
from gradgate.gpu.launches import Argument
from gradgate.gpu.ops.hopper_attention import BOX, ROWS, THREADS
from gradgate.gpu.ops.moba_lists import Lists
from gradgate.gpu.tensor import INT32, Tensor, ceil_div

HEAD_SIZES = (64, 128)
SHARED_BYTES = 227 << 10
BAND_BYTES = 48 << 20  # of q and dy, in the heads whose keys the dk/dv kernel takes together


def suits(N: int, chunk: int) -> bool:
    """Whether these kernels take blocks of `chunk` tokens.

    A tile holds queries of one list only, so smaller blocks would leave most of it empty.
    """
    return N in HEAD_SIZES and chunk >= BOX


class HopperLists:
    """Launches the kernels for one selection. The caller has checked the arguments."""

    def __init__(self, p: Program, qkv: Tensor, lists: Lists, N: int, chunk: int) -> None:
        self._p, self._qkv, self._lists, self._chunk = p, qkv, lists, chunk
        self._variant = p.variant("hopper_moba", HEAD_SIZE=N)
        B, H, T, top_k = lists.places.shape
        slots = T // chunk
        capacity = T * top_k // ROWS + slots  # each list may end in a partial tile
        sizes = {"B": B, "H": H, "slots": slots, "capacity": capacity}
        self._tiles = p.empty(H, B, capacity, 2, dtype=INT32)
        self._taken = p.empty(1, dtype=INT32)
        tensors = {"starts": lists.starts, "tiles": self._tiles, "taken": self._taken}
        p.launch(self._variant, "hopper_moba_tiles", H * B, 32, **tensors, **sizes)

    def over_entries(self, kernel: str, heads: range, **own: Argument) -> None:
        """Launches a kernel whose rows are the entries of these heads' lists."""
        tiles = self._tiles[heads.start : heads.stop]
        group = {"first_head": heads.start, "heads": len(heads), "capacity": tiles.shape[2]}
        self._launch(kernel, tiles.size // 2, tiles=tiles, **group, **own)

    def key_gradients(self, **own: Argument) -> None:
        """Launches the dk/dv kernel, which uses up the count of jobs, and so may run only once."""
        B, H, T, _ = self._lists.places.shape
        head_bytes = self._qkv.nbytes // (3 * B * H)  # of q, or of dy
        band = min(max(BAND_BYTES // (2 * head_bytes), 1), H)
        own |= {"starts": self._lists.starts, "taken": self._taken, "band": band}
        self._launch("key_gradients", B * H * ceil_div(T, ROWS), **own)

    def _launch(self, kernel: str, jobs: int, **own: Argument) -> None:
        p, lists = self._p, self._lists
        B, H, T, top_k = lists.places.shape
        p.launch(
            self._variant,
            f"hopper_moba_{kernel}",
            min(jobs, p.runtime.processors),
            THREADS,
            SHARED_BYTES,
            boxes=self._qkv.reshape(B, T, -1),
            qkv=self._qkv,
            queries=lists.queries,
            firsts=lists.firsts,
            B=B,
            T=T,
            H=H,
            length=T * top_k,
            chunk=self._chunk,
            **own,
        )

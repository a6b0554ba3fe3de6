"""FlashMoBA's block selection and attention."""

from importlib import import_module

import numpy as np
import torch
from torch import Tensor

from gradgate.oracle.ops.moba import NO_BLOCK, block_scores, select_blocks
from gradgate.oracle.spec.arrays import Array
from gradgate.parity.bench.launch_peer import Spec
from gradgate.parity.ops.attention_rounded import BlockwiseAttention
from gradgate.parity.peers.checks import WrongResultError
from gradgate.parity.peers.ops.passes import Passes
from gradgate.parity.spec.rounding import exact

LEAST_AGREEMENT = 0.9  # the share of queries that select as the oracle does; the rest are near-ties


class FlashMoba(Passes):
    """Its selection is checked by itself. The oracle then attends to the same blocks."""

    def __init__(self, spec: Spec, device: torch.device) -> None:
        self._library = import_module("flash_moba")
        B, T, H, N = (spec[size] for size in "BTHN")
        q, k, v, self.dy = (torch.randn(B, T, H, N, device=device).bfloat16() for _ in range(4))
        self.inputs = {"q": q, "k": k, "v": v}
        self._chunk, self._top_k = spec["chunk"], spec["top_k"]
        starts = T * torch.arange(B + 1, dtype=torch.int32, device=device)
        self._settings = {
            "cu_seqlens_q": starts,
            "cu_seqlens_k": starts,
            "max_seqlen_q": T,
            "max_seqlen_k": T,
            "moba_chunk_size": self._chunk,
            "moba_topk": self._top_k + 1,  # it counts a query's own block
            "causal": True,
        }

    def forward(self, x: dict[str, Tensor]) -> Tensor:
        rows = (tensor.flatten(0, 1) for tensor in x.values())
        return self._library.flash_moba_varlen_func(*rows, **self._settings).view_as(self.dy)

    def oracles_results(self, dy: Array, *inputs: Array) -> list[Array]:
        q, k, v = inputs
        positions, selected = np.arange(q.shape[1])[None], self._selected()[None, :, None]
        best = select_blocks(block_scores(q, k, positions, self._chunk), self._top_k)
        agreement = (np.sort(selected) == np.sort(best)).all(axis=-1).mean()
        if agreement < LEAST_AGREEMENT:
            raise WrongResultError(f"Only {agreement:.0%} of its queries chose the best blocks.")
        attention = BlockwiseAttention(q, k, v, positions, selected, self._chunk, exact)
        y = attention.forward()
        return [y, *attention.backward(dy, y)]

    def _selected(self) -> Array:
        """Return the sample's earlier blocks, (T,top_k), from each block's list of queries."""
        q, k = (self.inputs[name].flatten(0, 1) for name in "qk")
        firsts, counts, lists = self._library.flash_topk_varlen_func(q, k, **self._settings)
        T = self.dy.shape[1]
        selected, taken = np.full((T, self._top_k), NO_BLOCK), np.zeros(T, int)
        for block, (first, count) in enumerate(zip(firsts[-1, -1], counts[-1, -1], strict=True)):
            queries = lists[first : first + count].cpu().numpy()
            later = queries[queries // self._chunk > block]
            selected[later, taken[later]] = block
            taken[later] += 1
        return selected

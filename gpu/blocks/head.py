"""The output head and its loss: only on trained positions, and a slice of them at a time."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gradgate.gpu.blocks.token_rows import TokenRows
from gradgate.gpu.linear.head import HeadLinear, head_linear
from gradgate.gpu.ops.cross_entropy import cross_entropy
from gradgate.gpu.ops.embedding import embedding_forward
from gradgate.gpu.ops.reduce_partials import reduce_partials
from gradgate.gpu.tensor import Tensor, ceil_div
from gradgate.gpu.weights.scope import Scope
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.batch import IGNORED
from gradgate.oracle.spec.config import ModelConfig

LOGITS_PER_SLICE = 1 << 28
BUCKETS = 4  # of the number of trained positions, since each count needs a graph of its own


class Picks(NamedTuple):
    """Gather indices: the batch's row for each of the head's, and the reverse for gradients."""

    forward: Tensor
    backward: Tensor


class Targets(NamedTuple):
    """The token that each of the head's rows predicts, and its weight unless all are 1."""

    ids: Tensor
    weights: Tensor | None
    picks: Picks | None


def bucket_size(rows: int) -> int:
    return 16 * ceil_div(rows, 16 * BUCKETS)


def largest_bucket(rows: int) -> int:
    """The largest padded count of trained rows that is below `rows`, or 0."""
    return (rows - 1) // bucket_size(rows) * bucket_size(rows)


def slice_height(rows: int, V: int, logits_per_slice: int = LOGITS_PER_SLICE) -> int:
    """How many rows' logits exist at one time. Slices are about equal, and whole tiles."""
    slices = ceil_div(rows * V, logits_per_slice)
    tile = 256 if rows >= 1024 * slices else 16
    return min(tile * ceil_div(rows, tile * slices), rows)


def pick_trained(targets: Array) -> list[Array]:
    """targets (rows) -> the head's targets, then the two arrays of `Picks` if that saves rows.

    At least one ignored row fills up the bucket. Its gradient is zero, so the rows that were not
    picked all take theirs from it.
    """
    trained, step = np.flatnonzero(targets != IGNORED), bucket_size(targets.size)
    filler = step - trained.size % step
    if trained.size + filler >= targets.size:
        return [targets]
    backward = np.full(targets.size, trained.size)
    backward[trained] = np.arange(trained.size)
    picked = np.pad(targets[trained], (0, filler), constant_values=IGNORED)
    return [picked, np.pad(trained, (0, filler)), backward]


def finished_logits(padded: Array, config: ModelConfig) -> Array:
    """The model's logits in float32, from the download of `Head.logits`."""
    logits, cap = padded[..., : config.vocab_size].astype(np.float32), config.ends.logit_cap
    return cap * np.tanh(logits / cap) if cap else logits


class Head:
    def __init__(self, scope: Scope) -> None:
        self._scope, self._V = scope, scope.config.vocab_size

    def logits(self, x: Tensor) -> Tensor:
        """x (rows,C) -> (rows, V and its padding), not yet capped."""
        return HeadLinear(self._scope).forward(x)

    def loss(
        self,
        x: Tensor,
        targets: Targets,
        scales: Tensor,
        loss: Tensor | None,
        logits_per_slice: int,
    ) -> Tensor:
        """Write `loss`, or add to it. In training, also do the backward and return dx.

        Without `loss`, the rows' own losses become the program's outputs, a slice each.
        """
        scope, p, (ids, weights, picks) = self._scope, self._scope.p, targets
        x = embedding_forward(p, picks.forward, x) if picks else x
        dx, head, cap = p.empty(*x.shape), head_linear(scope), scope.config.ends.logit_cap
        height = slice_height(ids.size, self._V, logits_per_slice * head.slice_factor)
        for first in range(0, ids.size, height):
            part = slice(first, first + height)
            accumulate = scope.accumulate or first > 0
            logits, factors = head.forward(x[part]), weights and weights[part]
            losses = cross_entropy(
                p, logits, ids[part], scales, self._V, factors, cap, head.dlogits_forms
            )
            if loss:
                reduce_partials(p, losses, loss, accumulate)
            else:
                p.outputs[f"losses from row {first}"] = losses
            if scope.training:
                head.backward_slice(logits, dx[part], accumulate)
                TokenRows(replace(scope, accumulate=accumulate)).head_backward(logits, x[part])
        return embedding_forward(p, picks.backward, dx) if picks and scope.training else dx

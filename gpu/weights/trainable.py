"""The trainable weights, their gradients and the optimiser's moments, as resident flat buffers."""

from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gradgate.gpu.ops.adamw import SEGMENT
from gradgate.gpu.runtimes.base import Runtime
from gradgate.gpu.tensor import BFLOAT16, FLOAT32, Tensor, real_dtype
from gradgate.gpu.weights.shards import Bucket, Shards
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.config import Precision
from gradgate.oracle.spec.engine import WEIGHT
from gradgate.oracle.spec.nf4 import StoredWeights


class Slice(NamedTuple):
    """This rank's part of one bucket, which is what an optimiser updates at a time.

    `rounded` is the bfloat16 copy, in `fast`. `groups` (segments,2) has each segment's
    multiplier of the rate, and 1 if it decays.
    """

    master: Tensor
    moments: Mapping[str, Tensor]
    rounded: Tensor | None
    grad: Tensor
    groups: Tensor


class TrainableStore:
    """All weights as the passes read them, all gradients, and this rank's shard of the rest.

    Matmuls read `real`, and all else the float32 `vectors`. Padding gets no gradient and so stays
    zero. Gradients and moments take memory only once they are needed.
    """

    def __init__(self, runtime: Runtime, shards: Shards, precision: Precision) -> None:
        self.runtime, self.shards = runtime, shards
        self.table, self.layout, self.view = shards.table, shards.layout, shards.layout.view
        self.master = self.real = self.vectors = self._new_shard()
        dtype = real_dtype(precision)
        if dtype != FLOAT32 or not shards.is_whole:
            self.real = self.layout.zeros(runtime, dtype)
        if not shards.is_whole:  # so the master weights cannot serve
            shape = max(shards.vector_segments, 1), SEGMENT
            self.vectors = self.real if dtype == FLOAT32 else runtime.zeros(shape, FLOAT32)

    @cached_property
    def grad(self) -> Tensor:
        return self.layout.zeros(self.runtime, FLOAT32)

    @cached_property
    def moments(self) -> dict[str, Tensor]:
        v = self.runtime.zeros((max(self.shards.adamw_segments, 1), SEGMENT), FLOAT32)
        return {"m": self._new_shard(), "v": v}

    @cached_property
    def slices(self) -> list[Slice]:
        """This rank's part of each bucket, for the optimiser."""
        table = np.zeros((self.layout.segments, 2), np.float32)
        for name, parameter in self.table.items():  # tensors that share a segment share a group
            table[self.layout.segments_of(name)] = parameter.lr_scale, parameter.decays
        buckets = self.shards.buckets
        groups = self.runtime.tensor(np.concatenate([table[x.part] for x in buckets]), FLOAT32)
        return [self._slice(bucket, groups) for bucket in buckets]

    @property
    def copies(self) -> list[tuple[Tensor, Tensor]]:
        """Each bucket's weights as the passes read them, and this rank's updated part of them."""
        return [
            (self.real[bucket.whole], own.rounded)
            if own.rounded and not bucket.has_vectors
            else (self.vectors[bucket.whole], own.master)
            for bucket, own in zip(self.shards.buckets, self.slices, strict=True)
        ]

    def grads(self) -> dict[str, Array]:
        return {name: self.runtime.download(self.view(self.grad, name)) for name in self.table}

    def held(self, kind: str, name: str) -> Tensor:
        """This rank's elements of a parameter's master WEIGHT, or of one of its moments."""
        flat = self.master if kind == WEIGHT else self.moments[kind]
        return flat.reshape(-1)[self.shards.held(name)]

    def write(self, kind: str, tensors: StoredWeights) -> None:
        """Upload the weights, with their copies, or one of the moments."""
        for name in self.table if kind == WEIGHT else self.shards.holders[kind]:
            parameter, tensor = self.table[name], np.asarray(tensors[name])
            if tensor.dtype.itemsize > 4:  # the bfloat16 copy is rounded from the master
                tensor = tensor.astype(np.float32)
            self.runtime.upload(self.held(kind, name), self.shards.cut(name, tensor))
            copy = self.real if parameter.is_matrix or self.shards.is_whole else self.vectors
            if kind == WEIGHT and copy is not self.master:
                self.runtime.upload(self.view(copy, name), tensor)

    def _slice(self, bucket: Bucket, groups: Tensor) -> Slice:
        kinds = ["m"] if bucket.is_orthogonalized else self.moments
        moments = {kind: self.moments[kind][bucket.held] for kind in kinds}
        rounded = self.real[bucket.part] if self.real.dtype == BFLOAT16 else None
        return Slice(
            self.master[bucket.held], moments, rounded, self.grad[bucket.part], groups[bucket.held]
        )

    def _new_shard(self) -> Tensor:
        return self.runtime.zeros((self.shards.held_segments, SEGMENT), FLOAT32)

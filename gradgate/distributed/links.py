"""What carries the gradients and weights: NCCL between GPUs, and MPI wherever that cannot."""

from collections.abc import Sequence
from typing import cast

import numpy as np

from gradgate.distributed.isolation import route_around_isolation
from gradgate.distributed.ranks import Ranks
from gradgate.distributed.replica import Links
from gradgate.gpu.runtimes.base import Runtime
from gradgate.gpu.tensor import Tensor
from gradgate.oracle.spec.arrays import Array


class HostLinks:
    """A part may lie in its whole, which MPI forbids, so it passes through a copy."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks

    def __str__(self) -> str:
        return "MPI"

    def reduce_scatter(self, whole: Array, part: Array) -> None:
        total = np.empty_like(part)
        self._ranks.reduce_scatter(whole, total)
        part[...] = total

    def all_gather(self, pairs: Sequence[tuple[Array, Array]]) -> None:
        for whole, part in pairs:
            self._ranks.all_gather(whole, part.copy())

    def wait(self) -> None: ...
    def close(self) -> None: ...


class StagedLinks:
    """A device's tensors pass through the host."""

    def __init__(self, ranks: Ranks, runtime: Runtime) -> None:
        self._ranks, self._runtime = ranks, runtime

    def __str__(self) -> str:
        return "MPI"

    def reduce_scatter(self, whole: Tensor, part: Tensor) -> None:
        total = np.empty(part.shape, part.dtype)
        self._ranks.reduce_scatter(self._runtime.download(whole), total)
        self._runtime.upload(part, total)

    def all_gather(self, pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
        for whole, part in pairs:
            gathered = np.empty(whole.shape, whole.dtype)
            self._ranks.all_gather(gathered, self._runtime.download(part))
            self._runtime.upload(whole, gathered)

    def wait(self) -> None: ...
    def close(self) -> None: ...


def connect(ranks: Ranks, runtime: Runtime | None) -> Links:
    """Ranks that share a GPU also get to know that, since NCCL does not take them."""
    if runtime is None:
        return HostLinks(ranks)
    if runtime.name != "cuda":
        return StagedLinks(ranks, runtime)
    cards = ranks.exchange((ranks.machine, runtime.slot))
    runtime.sharers = cards.count(cards[ranks.rank])
    if len(set(cards)) < ranks.count:
        return StagedLinks(ranks, runtime)
    route_around_isolation(ranks)

    from gradgate.gpu.runtimes.cuda import CudaRuntime
    from gradgate.gpu.runtimes.nccl import NcclLinks, new_name

    name = ranks.broadcast(None if ranks.rank else new_name())
    return NcclLinks(cast(CudaRuntime, runtime), name, ranks.rank, ranks.count)

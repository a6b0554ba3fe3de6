"""The collectives of several ranks: NCCL between GPUs, and MPI wherever that cannot be used."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

import numpy as np

from gradgate.distributed.isolation import route_around_isolation
from gradgate.distributed.ranks import MpiRanks, Ranks
from gradgate.gpu.runtimes.base import Runtime
from gradgate.gpu.tensor import Tensor
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.group import ALONE, Group

if TYPE_CHECKING:
    from gradgate.gpu.runtimes.cuda import CudaRuntime


class MpiGroup(Group):
    """Collectives over MPI, for which a device's tensors pass through the host."""

    communicates = True

    def __init__(self, ranks: MpiRanks, runtime: Runtime | None) -> None:
        self._ranks, self._runtime = ranks, cast(Runtime, runtime)  # the oracle needs none
        self.rank, self.size = ranks.rank, ranks.count

    def __str__(self) -> str:
        return "MPI"

    def sum(self, array: Array) -> Array:
        return self._ranks.sum(array)

    def gather(self, array: Array) -> list[Array]:
        return self._ranks.gather(array, in_bulk=True)

    def reduce_scatter(self, whole: Tensor, part: Tensor) -> None:
        total = np.empty(part.shape, part.dtype)
        self._ranks.reduce_scatter(self._runtime.download(whole), total)
        self._runtime.upload(part, total)

    def all_gather(self, pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
        for whole, part in pairs:
            gathered = np.empty(whole.shape, whole.dtype)
            self._ranks.all_gather(gathered, self._runtime.download(part))
            self._runtime.upload(whole, gathered)


class NcclGroup(MpiGroup):
    def __init__(self, ranks: MpiRanks, runtime: "CudaRuntime") -> None:
        from gradgate.gpu.runtimes.nccl import NcclLinks, unique_id

        super().__init__(ranks, runtime)
        name = ranks.broadcast(None if ranks.rank else unique_id())
        self._nccl = NcclLinks(runtime, name, ranks.rank, ranks.count)

    def __str__(self) -> str:
        return str(self._nccl)

    def reduce_scatter(self, whole: Tensor, part: Tensor) -> None:
        self._nccl.reduce_scatter(whole, part)

    def all_gather(self, pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
        self._nccl.all_gather(pairs)

    def wait(self) -> None:
        self._nccl.wait()

    def close(self) -> None:
        self._nccl.close()


def connect(ranks: Ranks, runtime: Runtime | None) -> Group:
    """Choose the group's collectives. NCCL does not take ranks that share a GPU."""
    if not isinstance(ranks, MpiRanks):
        return ALONE
    if runtime is None or runtime.name != "cuda":
        return MpiGroup(ranks, runtime)
    devices = ranks.exchange((ranks.machine, runtime.bus_id))
    runtime.sharers = devices.count(devices[ranks.rank])
    if len(set(devices)) < ranks.count:
        return MpiGroup(ranks, runtime)
    route_around_isolation(ranks)
    return NcclGroup(ranks, cast("CudaRuntime", runtime))

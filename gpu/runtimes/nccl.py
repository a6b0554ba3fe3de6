"""Collectives between GPUs, through CuPy's binding of NCCL."""

from collections.abc import Sequence
from typing import Any

from cupy.cuda import nccl

from gradgate.gpu.runtimes.cuda import CudaRuntime
from gradgate.gpu.tensor import FLOAT32, Tensor
from gradgate.oracle.spec.errors import BackendUnavailableError, GradgateError


def new_name() -> Any:
    """One rank makes it, and all connect under it."""
    _check_installed()
    return nccl.get_unique_id()


class NcclLinks:
    """Each call is queued on the runtime's present stream."""

    def __init__(self, runtime: CudaRuntime, name: Any, rank: int, ranks: int) -> None:
        _check_installed()
        self._runtime = runtime
        try:
            self._ring = nccl.NcclCommunicator(ranks, name, rank)
        except nccl.NcclError as error:
            raise BackendUnavailableError(
                f"NCCL could not connect the GPUs ({error}); set NCCL_DEBUG=WARN to see why."
            ) from error

    def __str__(self) -> str:
        major, rest = divmod(nccl.get_version(), 10_000)
        return f"NCCL {major}.{rest // 100}.{rest % 100}"

    def reduce_scatter(self, whole: Tensor, part: Tensor) -> None:
        assert whole.dtype == part.dtype == FLOAT32
        sums = nccl.NCCL_FLOAT32, nccl.NCCL_SUM
        self._ring.reduceScatter(
            whole.address, part.address, part.size, *sums, self._runtime.stream
        )

    def all_gather(self, pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
        """As bytes, and in a group, which NCCL launches as one."""
        stream = self._runtime.stream
        nccl.groupStart()
        for whole, part in pairs:
            self._ring.allGather(part.address, whole.address, part.nbytes, nccl.NCCL_UINT8, stream)
        nccl.groupEnd()

    def wait(self) -> None:
        """A collective whose link has broken never ends, and NCCL says so only when it is asked."""
        while not self._runtime.is_idle:
            try:
                self._ring.check_async_error()
            except nccl.NcclError as error:
                raise GradgateError(
                    f"NCCL lost its link to another GPU ({error}); set NCCL_DEBUG=WARN to see why."
                ) from error

    def close(self) -> None:
        self._runtime.synchronize()
        self._ring.destroy()


def _check_installed() -> None:
    if not nccl.available:
        raise BackendUnavailableError(
            "CuPy cannot load NCCL: reinstall gradgate's extra cuda12 or cuda13, which brings it."
        )

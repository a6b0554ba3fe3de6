"""Collectives between GPUs, through CuPy's binding of NCCL."""

from collections.abc import Sequence
from typing import Any

from cupy.cuda import nccl

from gradgate.gpu.runtimes.cuda import CudaRuntime
from gradgate.gpu.tensor import FLOAT32, Tensor
from gradgate.oracle.spec.errors import BackendUnavailableError, GradgateError


def unique_id() -> Any:
    """Make NCCL's unique id. One rank calls this, and all connect with the result."""
    _check_installed()
    return nccl.get_unique_id()


class NcclLinks:
    """An NCCL communicator. Each collective is queued on the runtime's current stream."""

    def __init__(self, runtime: CudaRuntime, name: Any, rank: int, ranks: int) -> None:
        _check_installed()
        self._runtime = runtime
        try:
            self._comm = nccl.NcclCommunicator(ranks, name, rank)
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
        self._comm.reduceScatter(
            whole.address, part.address, part.size, *sums, self._runtime.stream
        )

    def all_gather(self, pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
        """Gather each (whole, part) pair as bytes, in one NCCL group and so in one launch."""
        stream = self._runtime.stream
        nccl.groupStart()
        for whole, part in pairs:
            self._comm.allGather(part.address, whole.address, part.nbytes, nccl.NCCL_UINT8, stream)
        nccl.groupEnd()

    def wait(self) -> None:
        """Wait for the stream, polling for errors: a collective with a broken link never ends."""
        while not self._runtime.is_idle:
            try:
                self._comm.check_async_error()
            except nccl.NcclError as error:
                raise GradgateError(
                    f"NCCL lost its link to another GPU ({error}); set NCCL_DEBUG=WARN to see why."
                ) from error

    def close(self) -> None:
        self._runtime.synchronize()
        self._comm.destroy()


def _check_installed() -> None:
    if not nccl.available:
        raise BackendUnavailableError(
            "CuPy cannot load NCCL: reinstall gradgate's extra cuda12 or cuda13, which brings it."
        )

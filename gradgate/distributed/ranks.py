"""The processes of one job: this one alone, or several that MPI connects."""

import os
import socket
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from gradgate.distributed.launch import NEEDS_MPI
from gradgate.oracle.spec.errors import GradgateError

if TYPE_CHECKING:
    from gradgate.oracle.spec.arrays import Array

ALERT_S = 0.2  # how long a waiting rank spins, before it sleeps and frees its core
DOZE_S = 0.01
LAST_WORDS_S = 0.2  # for the launcher to pass on a message, before it kills all


class Ranks:
    """A job of one process. In any job, every rank must call each method.

    Objects come from and go to rank 0. This rank is number `place` of those on its `machine`.
    """

    rank, count, machine = 0, 1, ""
    place: int | None = None  # then CUDA chooses the GPU

    def meet(self) -> None:
        """A barrier: wait for all ranks."""

    def broadcast(self, value: object = None) -> Any:
        return value

    def scatter(self, values: Sequence[object] | None = None) -> Any:
        return values[0] if values else None

    def gather(self, value: object, in_bulk: bool = False) -> list[Any]:
        """Every rank's value on rank 0, and none on the others."""
        return [value]

    def exchange(self, value: object) -> list[Any]:
        """Every rank's value on each."""
        return [value]


class MpiRanks(Ranks):
    """The processes that a launcher has started."""

    def __init__(self, launched: int) -> None:
        try:
            from mpi4py import MPI
            from mpi4py.util import pkl5
        except (ImportError, RuntimeError) as error:  # the second, if it finds no library
            raise GradgateError(NEEDS_MPI) from error
        self._world = MPI.COMM_WORLD
        self._in_bulk = pkl5.Intracomm(self._world)  # slower to start, but takes over 2 GiB
        self.rank, self.count = self._world.rank, self._world.size
        if self.count != launched:
            raise GradgateError(
                f"{launched} processes were started, but MPI connects {self.count}; use the mpirun "
                "of gradgate's extra mpi or srun --mpi=pmi2, or --gpus 1 for separate runs."
            )
        here = self._world.Split_type(MPI.COMM_TYPE_SHARED)
        self.machine, self.place = socket.gethostname(), here.rank
        here.Free()

    def meet(self) -> None:
        """A barrier that sleeps, since MPI's own keeps a core busy however long it takes."""
        request, started = self._world.Ibarrier(), time.monotonic()
        while not request.Test():
            if time.monotonic() - started < ALERT_S:
                os.sched_yield()
            else:
                time.sleep(DOZE_S)

    def broadcast(self, value: object = None) -> Any:
        return self._in_bulk.bcast(value)

    def scatter(self, values: Sequence[object] | None = None) -> Any:
        return self._world.scatter(values)

    def gather(self, value: object, in_bulk: bool = False) -> list[Any]:
        return (self._in_bulk if in_bulk else self._world).gather(value) or []

    def exchange(self, value: object) -> list[Any]:
        return self._world.allgather(value)

    def sum(self, array: "Array") -> "Array":
        """Sum on rank 0 and broadcast, as MPI does not promise equal bits from Allreduce."""
        total = array.copy()
        self._world.Reduce(array, None if self.rank else total)
        self._world.Bcast(total)
        return total

    def reduce_scatter(self, whole: "Array", part: "Array") -> None:
        """`part`, which lies outside `whole`, becomes the sum of all ranks' shares for this one."""
        self._world.Reduce_scatter_block(whole, part)

    def all_gather(self, whole: "Array", part: "Array") -> None:
        """`whole` becomes every rank's `part`, which lies outside it. MPI knows no bfloat16."""
        self._world.Allgather(part.view("i4"), whole.view("i4"))

    def abort(self, status: int) -> NoReturn:
        """End every rank, whatever it is waiting for."""
        time.sleep(LAST_WORDS_S)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # the rank has said why, and better than MPI
        self._world.Abort(status)
        os._exit(status)

"""Runs a case on Hopper's kernels or on the portable ones, whatever the GPU would choose."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from gradgate.gpu.runtimes.architectures import ADA, HOPPER
from gradgate.gpu.runtimes.base import Runtime
from gradgate.oracle.spec.config import Precision
from gradgate.oracle.spec.errors import GradgateError
from gradgate.parity.report.results import CaseResult


class Case(Protocol):
    """Anything that the gate can run."""

    @property
    def name(self) -> str: ...

    def run(self, runtime: Runtime, precision: Precision, seed: int = 0) -> CaseResult: ...


@runtime_checkable
class Limited(Protocol):
    """A case that does not run everywhere."""

    def obstacle(self, runtime: Runtime, precision: Precision) -> str:
        """Why it cannot run here, in words that follow its name, or nothing."""


def has_hopper(backend: str, architecture: int) -> bool:
    """Whether it runs Hopper's kernels. Later GPUs do not, since they have other instructions."""
    return backend == "emulated" or architecture == HOPPER


def can_run_hopper(runtime: Runtime, precision: Precision) -> bool:
    return precision != "strict" and has_hopper(runtime.name, runtime.architecture)


def hopper_obstacle(runtime: Runtime, precision: Precision) -> str:
    if can_run_hopper(runtime, precision):
        return ""
    if precision == "strict":
        return "checks Hopper's kernels, which run only in fast precision"
    return f"checks Hopper's kernels, which {runtime.device} cannot run; use --backend emulated"


@contextmanager
def forced(runtime: Runtime, hopper: bool, processors: int = 2) -> Iterator[None]:
    """Makes the runtime take Hopper's kernels or the portable ones, on that many processors.

    With few processors, small tensors fill the GPU, and a block takes several tiles.
    """
    before = runtime.hopper, runtime.processors
    runtime.hopper, runtime.processors = hopper and can_run_hopper(runtime, "fast"), processors
    try:
        yield
    finally:
        runtime.hopper, runtime.processors = before


@dataclass(frozen=True)
class Forced:
    """A case that runs under `forced`."""

    case: Case
    hopper: bool
    processors: int = 2

    @property
    def name(self) -> str:
        return self.case.name

    def obstacle(self, runtime: Runtime, precision: Precision) -> str:
        own = hopper_obstacle(runtime, precision) if self.hopper else ""
        return own or _obstacle(self.case, runtime, precision)

    def run(self, runtime: Runtime, precision: Precision, seed: int = 0) -> CaseResult:
        with forced(runtime, self.hopper, self.processors):
            return self.case.run(runtime, precision, seed)


@dataclass(frozen=True)
class InFp8:
    """A case that runs in fp8. That has the kernels of `fast`, so it takes the turn of `fast`."""

    case: Case

    @property
    def name(self) -> str:
        return self.case.name

    def obstacle(self, runtime: Runtime, precision: Precision) -> str:
        if not runtime.has_fp8:
            return f"checks FP8, which {runtime.device} lacks; use --backend emulated"
        return "checks FP8, which has no strict precision" if precision == "strict" else ""

    def run(self, runtime: Runtime, precision: Precision, seed: int = 0) -> CaseResult:
        return self.case.run(runtime, "fp8", seed)


def has_kernels_of(case: Case, backend: str, architecture: int) -> bool:
    """Whether such a GPU, or the emulator, runs the case in any precision."""
    if isinstance(case, Forced):
        own = not case.hopper or has_hopper(backend, architecture)
        return own and has_kernels_of(case.case, backend, architecture)
    return backend == "emulated" or architecture >= ADA or not isinstance(case, InFp8)


def applies(case: Case, runtime: Runtime, precision: Precision) -> bool:
    return not _obstacle(case, runtime, precision)


def require(case: Case, runtime: Runtime, precisions: Sequence[Precision]) -> None:
    """Raises, with the reason, if the case can run here in none of these precisions."""
    obstacles = [_obstacle(case, runtime, precision) for precision in precisions]
    if all(obstacles):
        raise GradgateError(f"{case.name} {obstacles[-1]}.")


def _obstacle(case: Case, runtime: Runtime, precision: Precision) -> str:
    return case.obstacle(runtime, precision) if isinstance(case, Limited) else ""

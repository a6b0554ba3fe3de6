"""Dry-run runtimes, which count a model's memory without allocating any."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from gradgate.gpu.launches import Launch, MatmulProblem
from gradgate.gpu.runtimes.architectures import ADA, HOPPER, shared_limit
from gradgate.gpu.runtimes.base import Runtime
from gradgate.gpu.sources import Variant
from gradgate.gpu.tensor import BFLOAT16, Memory, Tensor
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.config import ModelConfig
from gradgate.oracle.spec.parameters import parameter_table


def no_weights(config: ModelConfig) -> dict[str, Array]:
    """Return placeholder weights, which have the model's shapes and take no memory."""
    zero = np.zeros((), BFLOAT16)
    return {name: np.broadcast_to(zero, p.shape) for name, p in parameter_table(config).items()}


class _NoOpRuntime(Runtime):
    """A runtime that holds, compiles and runs nothing."""

    def capture(self, launches: Sequence[Launch]) -> Callable[[], None]:
        return lambda: None

    def _allocate(self, nbytes: int) -> Memory:
        return Memory(0, nbytes, None)

    def upload(self, tensor: Tensor, values: ArrayLike) -> None: ...
    def load(self, variants: Iterable[Variant]) -> None: ...
    def run(self, launch: Launch) -> None: ...
    def synchronize(self) -> None: ...
    def _copy(self, to: int, source: int, nbytes: int) -> None: ...
    def _fill(self, address: int, byte: int, nbytes: int) -> None: ...
    def _compile(self, variant: Variant, source: str, edited: bool) -> None: ...


class DryRuntime(_NoOpRuntime):
    """Records programs as they would be for the runtime `real`, and runs nothing.

    To know their `workspaces`, `real` may have to time the matmuls.
    """

    name = "dry"

    def __init__(self, real: Runtime, workspaces: bool = True) -> None:
        super().__init__()
        self._real, self._workspaces = real, workspaces
        self.architecture, self.processors = real.architecture, real.processors
        self.shared_limit, self.hopper = real.shared_limit, real.hopper
        self.device, self.has_fp8 = real.device, real.has_fp8

    def workspace_bytes(self, problem: MatmulProblem) -> int:
        return self._real.workspace_bytes(problem) if self._workspaces else 0


class DescribedGpu(_NoOpRuntime):
    """A GPU that is not present, with `free` bytes. It counts no cuBLASLt workspaces."""

    name = "cuda"

    def __init__(self, device: str, free: float, architecture: int, processors: int) -> None:
        super().__init__()
        self.device, self._free = device, free
        self.architecture, self.processors = architecture, processors
        self.shared_limit = shared_limit(architecture)
        self.hopper, self.has_fp8 = architecture == HOPPER, architecture >= ADA

    def free_bytes(self) -> float:
        return self._free

    def workspace_bytes(self, problem: MatmulProblem) -> int:
        return 0

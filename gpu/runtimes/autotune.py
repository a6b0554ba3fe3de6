"""Autotuning: times a matmul's cuBLASLt algorithms once, and caches the fastest on disk."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar

import numpy as np

from gradgate.gpu.launches import MatmulLaunch, MatmulProblem
from gradgate.gpu.runtimes.base import Runtime
from gradgate.gpu.sources import cache_folder, digest
from gradgate.gpu.tensor import UINT8, DType, Memory, Tensor, aligned
from gradgate.oracle.spec.errors import OutOfMemoryError

FEWEST_FLOPS = 1 << 28  # a smaller matmul is too quick to tell algorithms apart
WORTHWHILE = 0.98  # of the first algorithm's time
RANDOM_ELEMENTS = 1 << 16

Timer = Callable[[], Sequence[float]]
_IDLE = ContextVar[tuple[Memory | None, bool]]("idle", default=(None, False))


def fastest(runtime: Runtime, problem: MatmulProblem, time_all: Timer) -> int:
    """Return the index of the best of `time_all`'s times. It is called only on a cache miss."""
    name = digest(runtime.device, runtime.toolchain, repr(problem))
    best = cached_choice(name)
    runtime.choices[name] = _choose(name, time_all) if best is None else best
    return runtime.choices[name]


def cached_choice(name: str) -> int | None:
    try:
        return int((cache_folder("algorithms") / name).read_text("ascii"))
    except (OSError, ValueError):
        return None


def _choose(name: str, time_all: Timer) -> int:
    try:
        times = time_all()
    except OutOfMemoryError:  # there may be room another time
        return 0
    best = int(np.argmin(times)) if min(times) < WORTHWHILE * times[0] else 0
    with contextlib.suppress(OSError):  # without a cache, it is just timed again
        cache_folder("algorithms").mkdir(parents=True, exist_ok=True)
        (cache_folder("algorithms") / name).write_text(str(best), "ascii")
    return best


@contextlib.contextmanager
def trials_in(idle: Memory | None, only: bool = False) -> Iterator[None]:
    """Within this context, timing trials overwrite `idle` and allocate only what does not fit it.

    With `only`, they allocate nothing, and a larger matmul is not timed.
    """
    token = _IDLE.set((idle, only))
    try:
        yield
    finally:
        _IDLE.reset(token)


def trial_launch(runtime: Runtime, p: MatmulProblem, workspace_bytes: int) -> MatmulLaunch:
    """Make a launch to time. Its operands are random: zeros draw less power, and run faster."""
    (idle, only), used = _IDLE.get(), 0

    def empty(size: int, dtype: DType) -> Tensor:
        nonlocal used
        tensor = Tensor.unplaced((size,), dtype)
        if idle is None or used + tensor.nbytes > idle.nbytes:
            if only:
                raise OutOfMemoryError("The trial does not fit the memory that was planned.")
            return runtime.zeros((size,), dtype)
        tensor.buffer.memory = Memory(idle.address + used, tensor.nbytes, idle)
        used += aligned(tensor.nbytes)
        return tensor

    def random(size: int, dtype: DType) -> Tensor:
        return _randomised(runtime, empty(size, dtype))

    a, b = (random(p.batch * p.k * side, p.dtype) for side in (p.m, p.n))
    out = random(p.batch * p.m * p.n, p.out_dtype)
    add = out if p.in_place else random(out.size, p.out_dtype) if p.adds else None
    return MatmulLaunch(p, a, b, add, out, empty(workspace_bytes, UINT8))


def _randomised(runtime: Runtime, tensor: Tensor) -> Tensor:
    filled = min(tensor.size, RANDOM_ELEMENTS)
    runtime.upload(tensor[:filled], np.random.default_rng(0).standard_normal(filled, np.float32))
    while more := min(filled, tensor.size - filled):
        runtime.copy(tensor[filled : filled + more], tensor[:more])
        filled += more
    return tensor

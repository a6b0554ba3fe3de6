"""Which of a matrix product's algorithms is fastest. It is timed once, and remembered on disk."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar

import numpy as np

from gradgate.gpu.launches import MatmulLaunch, Product
from gradgate.gpu.runtimes.base import Runtime
from gradgate.gpu.sources import cache_folder, digest
from gradgate.gpu.tensor import UINT8, DType, Memory, Tensor, aligned
from gradgate.oracle.spec.errors import OutOfMemoryError

FEWEST_FLOPS = 1 << 28  # a smaller product is over before a clock can tell algorithms apart
WORTHWHILE = 0.98  # of the first algorithm's time
RANDOM_ELEMENTS = 1 << 16

_IDLE = ContextVar[tuple[Memory | None, bool]]("idle", default=(None, False))


def fastest(runtime: Runtime, product: Product, time_all: Callable[[], Sequence[float]]) -> int:
    """An index into `time_all`'s result. That is called only if no earlier answer is kept."""
    name = digest(runtime.device, runtime.toolchain, repr(product))
    best = kept_choice(name)
    runtime.choices[name] = _choose(name, time_all) if best is None else best
    return runtime.choices[name]


def kept_choice(name: str) -> int | None:
    try:
        return int((cache_folder("algorithms") / name).read_text("ascii"))
    except (OSError, ValueError):
        return None


def _choose(name: str, time_all: Callable[[], Sequence[float]]) -> int:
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
    """Meanwhile a trial overwrites this memory, and allocates what does not fit there.

    If it has `only` this, a larger product is not timed.
    """
    token = _IDLE.set((idle, only))
    try:
        yield
    finally:
        _IDLE.reset(token)


def trial_launch(runtime: Runtime, p: Product, workspace_bytes: int) -> MatmulLaunch:
    """On random factors, since zeros would let the card draw less power and run faster."""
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

"""The `cuda` back end: CuPy RawKernels compiled by NVRTC, cuBLASLt, and CUDA graphs."""

import statistics
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import cupy
from cupy.cuda import runtime as cudart

from gradgate.gpu.launches import KernelLaunch, Launch, MatmulLaunch, MatmulProblem
from gradgate.gpu.runtimes import architectures, autotune, nvrtc, unified
from gradgate.gpu.runtimes.base import STREAMS, KernelFault, Runtime
from gradgate.gpu.runtimes.binaries import load_or_build
from gradgate.gpu.runtimes.cublas import MAX_WORKSPACE_BYTES, Cublas, Plan
from gradgate.gpu.runtimes.dependent_launch import launch_early
from gradgate.gpu.runtimes.schedule import assign_streams
from gradgate.gpu.runtimes.tensor_map import encode_tensor_map
from gradgate.gpu.runtimes.uploads import Uploads
from gradgate.gpu.sources import Variant, cache_folder, digest, signatures
from gradgate.gpu.tensor import Memory
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.errors import BackendUnavailableError, OutOfMemoryError

OUT_OF_MEMORY = 2  # cudaErrorMemoryAllocation
LAUNCHES_AHEAD = 100  # well within what the driver queues without blocking
LONGEST_HOLD_S = 2
TRIAL_ROUNDS = 5
URGENT = -1  # a stream's priority, so that its blocks do not queue behind a graph's
BAND_BYTES = 64 << 10  # a tile of 16 rows of 1,024 floats


class CudaRuntime(Runtime):
    """Runs on GPU number `gpu`, modulo the visible ones, or by default on the thread's current one.

    So a rank that a launcher shows only one GPU takes that one, whatever its number.
    """

    name = "cuda"

    def __init__(self, guarded: bool = False, gpu: int | None = None) -> None:
        super().__init__(BAND_BYTES if guarded else 0)
        try:
            if gpu is not None:
                cupy.cuda.Device(gpu % cudart.getDeviceCount()).use()
            self._gpu = cupy.cuda.Device()
            properties = cudart.getDeviceProperties(self._gpu.id)
            self._streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(STREAMS)]
            self._side = cupy.cuda.Stream(non_blocking=True, priority=URGENT)
        except cudart.CUDARuntimeError as error:
            raise BackendUnavailableError(
                f"No usable NVIDIA GPU was found ({error}): check the driver with nvidia-smi."
            ) from error
        self.device = properties["name"].decode()
        self.bus_id = self._gpu.pci_bus_id
        self._is_integrated = bool(properties["integrated"])
        self.processors = properties["multiProcessorCount"]
        self.shared_limit = properties["sharedMemPerBlockOptin"]
        self.architecture = self._target = 10 * properties["major"] + properties["minor"]
        if self.architecture < architectures.OLDEST:
            raise BackendUnavailableError(f"The kernels need Ampere or newer, not {self.device}.")
        self._is_portable = architectures.portable_is_forced()
        if self._is_portable:
            self.device += " (portable)"  # so no report or cached gate passes for the GPU's own
            self.architecture = architectures.PORTABLE
            self.shared_limit = architectures.LEAST_SHARED_BYTES
        self.hopper = self.architecture == architectures.HOPPER
        self.has_fp8 = self.architecture >= architectures.ADA
        try:
            self._cublas, (major, minor) = Cublas(), nvrtc.version()
        except Exception as error:  # each library reports a missing file in its own way
            cause = str(error).partition("\n")[0]
            raise BackendUnavailableError(
                f"cuBLASLt or NVRTC did not start ({cause}): reinstall gradgate's extra "
                "cuda12 or cuda13."
            ) from error
        self.toolchain = (
            f"NVRTC {major}.{minor}, cuBLASLt {self._cublas.version}, "
            f"CuPy {cupy.__version__}, driver for CUDA {cudart.driverGetVersion()}"
        )
        self._stream = self._streams[0]
        self._uploads = {
            stream.ptr: Uploads(partial(_copy_on, stream), stream.synchronize)
            for stream in (self._stream, self._side)
        }
        self._plans: dict[tuple[MatmulProblem, bool], Plan] = {}

    @property
    def stream(self) -> int:
        """The stream on which work is now queued."""
        return self._stream.ptr

    @property
    def is_idle(self) -> bool:
        return self._stream.done

    def free_bytes(self) -> float:
        return self._memory()[0] / self.sharers

    def workspace_bytes(self, problem: MatmulProblem) -> int:
        return self._plan(problem).workspace_bytes

    def run(self, launch: Launch) -> None:
        self._launch(launch, self._stream)
        if self.band_bytes:
            self._check_bands(launch.name, [launch])

    def capture(self, launches: Sequence[Launch]) -> Callable[[], None]:
        main, *others = self._streams
        main.begin_capture()
        start = main.record(_event())
        for stream in others:
            stream.wait_event(start)
        finished: list[Any] = []
        for launch, assigned in zip(launches, assign_streams(launches, STREAMS), strict=True):
            stream = self._streams[assigned.stream]
            for index in assigned.waits_for:
                stream.wait_event(finished[index])
            self._launch(launch, stream)
            finished.append(stream.record(_event()))
        for stream in others:
            main.wait_event(stream.record(_event()))
        return self._replayer(main.end_capture(), launches)

    def capture_chain(self, launches: Sequence[Launch]) -> Callable[[], None]:
        if self.architecture < architectures.HOPPER:
            return self.capture(launches)
        main = self._streams[0]
        main.begin_capture()
        may_overlap = False  # not with a kernel that may write weights, which are read early
        for launch in launches:
            is_matmul = isinstance(launch, MatmulLaunch)
            waits = isinstance(launch, KernelLaunch) and launch.waits
            self._launch(launch, main, early=waits and may_overlap)
            may_overlap = waits or is_matmul
        return self._replayer(main.end_capture(), launches)

    def _replayer(self, graph: Any, launches: Sequence[Launch]) -> Callable[[], None]:
        def replay() -> None:
            graph.launch(self._streams[0])

        def guarded_replay() -> None:
            replay()
            self._check_bands("a graph", launches)

        return guarded_replay if self.band_bytes else replay

    def synchronize(self) -> None:
        self._uploads[self._stream.ptr].synchronize()

    @contextmanager
    def side_stream(self) -> Iterator[None]:
        self._side.wait_event(self._stream.record(_event()))
        self._stream = self._side
        try:
            yield
        finally:
            self._stream = self._streams[0]

    def join_side_stream(self) -> None:
        self._stream.wait_event(self._side.record(_event()))

    def time_each(self, launches: Sequence[Launch]) -> list[float]:
        return self._time([partial(self._launch, launch, self._stream) for launch in launches])

    def _time(self, launches: Sequence[Callable[[], None]]) -> list[float]:
        times = []
        for first in range(0, len(launches), LAUNCHES_AHEAD):
            # The stream is held until the launches are queued, so it never waits for the host.
            queued = threading.Event()
            self._stream.launch_host_func(queued.wait, LONGEST_HOLD_S)
            try:
                marks = [self._stream.record()]
                for launch in launches[first : first + LAUNCHES_AHEAD]:
                    launch()
                    marks.append(self._stream.record())
            finally:
                queued.set()
            self.synchronize()
            times += [cupy.cuda.get_elapsed_time(start, end) for start, end in pairwise(marks)]
        return times

    def _plan(self, problem: MatmulProblem) -> Plan:
        key = problem, self.tunes
        if key not in self._plans:
            plans, best = self._cublas.candidates(problem), 0
            if self.tunes and problem.flops >= autotune.FEWEST_FLOPS:
                best = autotune.fastest(self, problem, partial(self._time_plans, problem, plans))
            self._plans[key] = plans[best if 0 <= best < len(plans) else 0]
        return self._plans[key]

    def _time_plans(self, problem: MatmulProblem, plans: Sequence[Plan]) -> list[float]:
        launch = autotune.trial_launch(self, problem, MAX_WORKSPACE_BYTES)
        runs = [partial(self._cublas.multiply, plan, launch, self._stream.ptr) for plan in plans]
        for run in runs:  # a kernel is loaded at its first use, which waits for a held stream
            run()
        times = self._time(runs * TRIAL_ROUNDS)
        return [statistics.median(times[first :: len(runs)]) for first in range(len(runs))]

    def _launch(self, launch: Launch, stream: Any, early: bool = False) -> None:
        if isinstance(launch, MatmulLaunch):
            self._cublas.multiply(self._plan(launch.form), launch, stream.ptr)
            return
        kernel = self._modules[launch.variant][launch.name]
        if launch.shared_bytes and launch.shared_bytes > kernel.max_dynamic_shared_size_bytes:
            # Where the limit is forced, the driver would allow more.
            if (needed := launch.shared_bytes + kernel.shared_size_bytes) > self.shared_limit:
                raise KernelFault(f"{launch.name} needs {needed} bytes of shared memory, too many.")
            kernel.max_dynamic_shared_size_bytes = launch.shared_bytes
        values = launch.values(encode_tensor_map)
        if early:
            launch_early(kernel.kernel.ptr, launch, values, stream.ptr)
            return
        with stream:
            kernel(launch.grid, (launch.block,), values, shared_mem=launch.shared_bytes)

    def _memory(self) -> tuple[int, int]:
        """Return the device's free and total bytes."""
        free, total = cudart.memGetInfo()
        return unified.free_bytes() if self._is_integrated else free, total

    def _allocate(self, nbytes: int) -> Memory:
        """Allocate from the driver: no pool rounds it up or hides an overrun from memcheck."""
        try:
            owner = cupy.cuda.Memory(nbytes)
        except cudart.CUDARuntimeError as error:
            if error.status != OUT_OF_MEMORY:
                raise
            free, total = (size / 2**30 for size in self._memory())
            raise OutOfMemoryError(
                f"Too little GPU memory: {nbytes / 2**30:.2f} GiB more were needed with "
                f"{free:.2f} of {total:.0f} GiB free, so use a smaller batch, row length or model."
            ) from None
        return Memory(owner.ptr, nbytes, owner)

    def _copy(self, to: int, source: int, nbytes: int) -> None:
        _copy_on(self._stream, to, source, nbytes)

    def _upload(self, address: int, piece: Array) -> None:
        self._uploads[self._stream.ptr].queue(address, piece)

    def _fill(self, address: int, byte: int, nbytes: int) -> None:
        cudart.memsetAsync(address, byte, nbytes, self._stream.ptr)

    def _compile(self, variant: Variant, source: str, edited: bool) -> dict[str, Any]:
        options = nvrtc.options_for(variant, self._target, self._is_portable)

        def build(file: Path) -> None:
            file.write_bytes(nvrtc.compile_kernel(source, options).cubin)

        def load(file: Path) -> dict[str, Any]:
            self._gpu.use()  # this is a worker thread
            module = cupy.RawModule(path=str(file))
            return {kernel: module.get_function(kernel) for kernel in signatures(variant.file)}

        name = f"{variant.file}-{digest(source, self.toolchain, *options)}.cubin"
        return load_or_build(cache_folder("cubins") / name, build, load, keep=not edited)


def _copy_on(stream: Any, to: int, source: int, nbytes: int) -> None:
    cudart.memcpyAsync(to, source, nbytes, cudart.memcpyDefault, stream.ptr)


def _event() -> Any:
    return cupy.cuda.Event(disable_timing=True)

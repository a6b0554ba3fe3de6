"""The `emulated` back end: the same `.cu` files, compiled for the CPU against `emulator.h`."""

import ctypes
import os
import platform
import re
import shutil
import subprocess
import threading
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from gradgate.gpu.launches import KernelLaunch, Launch, MatmulLaunch, MatmulProblem
from gradgate.gpu.runtimes import architectures
from gradgate.gpu.runtimes.base import STREAMS, KernelFault, Runtime
from gradgate.gpu.runtimes.binaries import load_or_build
from gradgate.gpu.runtimes.fenced import BAND_BYTES, Copies, borrowed
from gradgate.gpu.runtimes.schedule import assign_streams
from gradgate.gpu.sources import Variant, cache_folder, digest, signatures
from gradgate.gpu.tensor import ALIGNMENT, Memory, Tensor, aligned
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.errors import BackendUnavailableError

HEADERS = [Path(__file__).with_name(name) for name in ("emulator.h", "emulator_hopper.h")]

FLAGS = (
    *("-shared", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing", "-fwrapv"),
    *("-nostdinc++", "-fno-exceptions", "-fno-threadsafe-statics"),
    # For the fibers: fortified builds refuse a _longjmp to another stack.
    *("-U_FORTIFY_SOURCE", "-D_XOPEN_SOURCE=700", "-fno-stack-protector"),
)
# An index outside an array, in registers or in shared memory, traps.
BOUNDS_CHECKS: dict[str, tuple[str, ...]] = {
    "gcc": ("-fsanitize=bounds-strict,object-size", "-fsanitize-undefined-trap-on-error"),
    "clang": ("-fsanitize=array-bounds", "-fsanitize-trap=array-bounds"),
}
# An unset variable is huge, so that an index made of it faults. Older compilers cannot do that.
UNSET_CHECK, UNSET_CHECK_SINCE = "-ftrivial-auto-var-init=pattern", 12

PATIENCE_S = 600
MOST_WITH_STACKS = 24  # libraries, enough for a step. The fibers of one take up to 64 MiB.
TF32_BITS = 0xFFFFE000

_SHARED = re.compile(r"__shared__ .+? (\w+(?:\[.*\])?(?:, .*?)?);")
_BOUNDED = re.compile(r"__launch_bounds__\((\w+).*?\)\s(?:__\w+__\(.*?\)\s)*(\w+)\(")
_LAUNCHING = threading.RLock()  # a library has one set of fibers, and a process of signal handlers
_with_stacks: dict[int, ctypes.CDLL] = {}  # the one that launched last comes last


class EmulationError(KernelFault):
    """A kernel did something that a GPU would not forgive."""


class Setup(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("values", "shared")),
        *((name, ctypes.c_uint) for name in ("grid_x", "grid_y", "first_x", "first_y")),
        *((name, ctypes.c_int) for name in ("block", "shared_bytes", "order", "patience_s")),
    )


class EmulatedRuntime(Runtime):
    """Runs the kernels on the CPU. A block that takes `patience_s` of CPU time may be stopped.

    A launch runs its threads forwards and in reverse on alternate runs. Which comes first differs
    between the precisions, and between a graph and a run by itself. It works on copies of its
    tensors, which likewise lie against a fence with their ends and their starts in turn.
    """

    name = "emulated"
    architecture = architectures.OLDEST
    processors = 2
    shared_limit = architectures.shared_limit(architectures.HOPPER)
    patience_s = PATIENCE_S

    def __init__(self, guarded: bool = False) -> None:
        super().__init__(BAND_BYTES if guarded else 0)
        compiler = shutil.which(os.environ.get("CXX") or "c++")
        if compiler is None:
            raise BackendUnavailableError(
                "The emulated back end needs a C++ compiler: install g++ or clang++, or set CXX."
            )
        self._compiler = compiler
        self._orders = weakref.WeakKeyDictionary[Launch, int]()
        self.device = f"emulated on the CPU ({platform.machine()})"
        self.toolchain = subprocess.check_output([compiler, "--version"], text=True).split("\n")[0]
        self._checks = BOUNDS_CHECKS["clang" if "clang" in self.toolchain else "gcc"]
        major = subprocess.check_output([compiler, "-dumpversion"], text=True).split(".")[0]
        self._checks += (UNSET_CHECK,) if int(major) >= UNSET_CHECK_SINCE else ()

    def workspace_bytes(self, problem: MatmulProblem) -> int:
        return 0

    def run(self, launch: Launch) -> None:
        if isinstance(launch, MatmulLaunch):
            self._multiply(launch)
        else:
            self._run_kernel(launch)
        if self.band_bytes:
            self._check_bands(launch.name, [launch])

    def run_last_blocks(self, launch: KernelLaunch, counts: tuple[int, int]) -> None:
        """Run only that many blocks at the end of each axis, on the tensors where they lie."""
        first = [max(size - count, 0) for size, count in zip(launch.grid, counts, strict=True)]
        self._launch(launch, launch.values(_encode_tensor_map), 0, first)

    def capture(self, launches: Sequence[Launch]) -> Callable[[], None]:
        """Replays in an order far from the recorded one, so that a missing wait shows."""
        order = _latest_first(launches)
        self._orders.update(dict.fromkeys(launches, 1))

        def replay() -> None:
            for launch in order:
                self.run(launch)

        return replay

    def synchronize(self) -> None:
        """Launches end before `run` returns."""

    def compilation(self, variant: Variant, source: str, level: str) -> tuple[list[str], str]:
        """The compiler's command at an optimisation `level`, and the text to give it as input."""
        bounds = {kernel: threads for threads, kernel in _BOUNDED.findall(source)}
        exports = "".join(
            f"EXPORT_KERNEL({kernel}, {bounds.get(kernel, 'emulator::MAX_BLOCK')})\n"
            for kernel in signatures(variant.file)
        )
        headers = (file.read_text("utf-8") for file in HEADERS[: 1 + variant.needs_hopper])
        command = [self._compiler, level, *FLAGS, *self._checks, *variant.options, "-x", "c++", "-"]
        return command, "".join(headers) + _SHARED.sub(_share, source) + exports

    def _allocate(self, nbytes: int) -> Memory:
        block = np.full(nbytes + ALIGNMENT, 0xFF, np.uint8)  # NaN
        return Memory(aligned(block.ctypes.data), nbytes, block)

    def _copy(self, to: int, source: int, nbytes: int) -> None:
        ctypes.memmove(to, source, nbytes)

    def _fill(self, address: int, byte: int, nbytes: int) -> None:
        ctypes.memset(address, byte, nbytes)

    def _read(self, address: int, nbytes: int) -> bytes:
        return ctypes.string_at(address, nbytes)

    def _compile(self, variant: Variant, source: str, edited: bool) -> ctypes.CDLL:
        # An edited kernel runs too little to repay more than -Og.
        command, source = self.compilation(variant, source, "-Og" if edited else "-O2")

        def build(file: Path) -> None:
            result = subprocess.run(
                [*command, "-o", file], input=source.encode(), capture_output=True, check=False
            )
            if result.returncode:
                raise RuntimeError(f"{variant.label} did not compile:\n{result.stderr.decode()}")

        name = f"{variant.file}-{digest(source, self.toolchain, self.device, *command)}.so"
        return load_or_build(cache_folder("emulator") / name, build, _open, keep=not edited)

    def _run_kernel(self, launch: KernelLaunch) -> None:
        parity = self._orders.get(launch, 0)
        self._orders[launch] = 1 - parity
        order = parity ^ (("FAST", 1) in launch.variant.defines)
        # Hopper's kernels have no `strict`, so their first run takes the ends.
        at_end = order == launch.variant.needs_hopper
        with _LAUNCHING, Copies(launch.accesses(), at_end) as copies:
            values = launch.values(_encode_tensor_map, copies.addresses.__getitem__)
            self._launch(launch, values, order)
            if overrun := copies.write_back():
                raise EmulationError(f"{launch.name} wrote outside a tensor {overrun.shape}.")

    def _launch(
        self,
        launch: KernelLaunch,
        values: Sequence[object],
        order: int,
        first: Sequence[int] = (0, 0),
    ) -> None:
        arrays = [np.array(value) for value in values]
        pointers = (ctypes.c_void_p * len(arrays))(*(array.ctypes.data for array in arrays))
        entry = getattr(self._modules[launch.variant], f"launch_{launch.name}")
        entry.restype = ctypes.c_char_p
        sizes = *launch.grid, *first, launch.block, launch.shared_bytes
        with _LAUNCHING, borrowed(launch.shared_bytes) as pages:
            shared = pages.end - aligned(launch.shared_bytes)
            setup = Setup(ctypes.addressof(pointers), shared, *sizes, order, self.patience_s)
            _make_room_for(self._modules[launch.variant])
            fault = entry(ctypes.byref(setup))
        if fault:
            raise EmulationError(f"{launch.name}: {fault.decode()}.")

    def _multiply(self, launch: MatmulLaunch) -> None:
        def read(tensor: Tensor, transpose: bool = False) -> Array:
            array = self.download(tensor).astype(np.float32)
            if launch.form.split:
                array = (array.view(np.uint32) & TF32_BITS).view(np.float32)
            return array.mT if transpose else array

        with np.errstate(all="ignore"):
            out = read(launch.a, launch.form.transpose_a) @ read(launch.b, launch.form.transpose_b)
            self.upload(launch.out, out if launch.add is None else out + read(launch.add))


def _make_room_for(library: ctypes.CDLL) -> None:
    """Free the stacks of the library that has been idle longest, if too many have theirs."""
    _with_stacks[library._handle] = _with_stacks.pop(library._handle, library)
    if len(_with_stacks) > MOST_WITH_STACKS:
        _with_stacks.pop(next(iter(_with_stacks))).free_stacks()


def _encode_tensor_map(address: int, shape: tuple[int, ...]) -> bytes:
    """Encode the emulator's TensorMap, with the same alignment checks as the driver."""
    if address % 16 or shape[-1] % 8:
        raise ValueError(f"The rows of a tensor {shape} are not aligned for TMA.")
    return np.array([address, *shape], np.int64).tobytes()


def _share(declaration: re.Match[str]) -> str:
    """Append calls to a `__shared__` declaration that register its variables with the emulator."""
    names = re.sub(r"\[.*?\]", "", declaration[1]).split(", ")
    calls = (f" static bool {name}_is_shared = emulator::share({name});" for name in names)
    return declaration[0] + "".join(calls)


def _open(library: Path) -> ctypes.CDLL:
    return ctypes.CDLL(str(library))


def _latest_first(launches: Sequence[Launch]) -> list[Launch]:
    """Order the launches as the streams allow, always taking the last recorded that is ready."""
    assigned = assign_streams(launches, STREAMS)
    queues = [[i for i, own in enumerate(assigned) if own.stream == s] for s in range(STREAMS)]
    done: dict[int, Launch] = {}
    while len(done) < len(launches):
        ready = [q for q in queues if q and all(i in done for i in assigned[q[0]].waits_for)]
        index = max(ready).pop(0)
        done[index] = launches[index]
    return list(done.values())

"""Measures a step's wall time, a program's profile, and the GPU's peak rates."""

import statistics
import time
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gradgate.gpu.graph.placement import Scratch
from gradgate.gpu.graph.program import Program
from gradgate.gpu.graph.programs import run_once
from gradgate.gpu.ops.fp8 import fp8_quantize
from gradgate.gpu.ops.fp8_matmul import fp8_matmul
from gradgate.gpu.ops.hopper_matmul import Factors
from gradgate.gpu.ops.matmul import matmul
from gradgate.gpu.runtimes.base import Runtime
from gradgate.gpu.tensor import FLOAT32
from gradgate.oracle.spec.config import Precision
from gradgate.parity.bench.floors import Ceilings, work_of
from gradgate.parity.bench.launch_peer import WARM_UPS
from gradgate.parity.samples import spread


class Profile(NamedTuple):
    """Milliseconds by phase and by kernel, largest first, and the kernels' least possible times.

    Launches run one at a time, so they need not sum to a step.
    """

    phases: dict[str, float]
    kernels: dict[str, float]
    floors: dict[str, float]


def median_ms(step: Callable[[], object], steps: int) -> float:
    """Return the median time of `step`, which must wait for the device, after warm-ups."""
    times = []
    for _ in range(WARM_UPS + steps):
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times[WARM_UPS:])


def profile(program: Program, ceilings: Ceilings) -> Profile:
    sums = phases, kernels, floors = [Counter[str]() for _ in Profile._fields]
    times = iter(program.runtime.time_each(program.launches))
    for call in program.calls:
        for launch in call.launches:
            nanoseconds = round(1e6 * next(times))
            phases[call.phase] += nanoseconds
            kernels[launch.name] += nanoseconds
            floors[launch.name] += round(1e6 * work_of(launch).least_ms(ceilings))
    return Profile(*({name: round(ns / 1e6, 3) for name, ns in c.most_common()} for c in sums))


def measure_ceilings(runtime: Runtime, precision: Precision) -> Ceilings:
    """Measure the GPU's peak rates with a large matmul in this precision, and a large copy."""
    size, repeats = 8192, 4
    p = Program(runtime, precision)
    a = runtime.tensor(spread(np.random.default_rng(0), (size, size)), p.real)
    matmul(p, a, a, transpose_b=True)
    Scratch(runtime).place(p)
    runtime.load(p.variants)
    source, target = (runtime.zeros((2 * size, size), FLOAT32) for _ in range(2))

    def seconds(action: Callable[[], None]) -> float:
        def several() -> None:
            for _ in range(repeats):
                action()
            runtime.synchronize()

        return median_ms(several, 3) / 1e3 / repeats

    fp8_rate = None
    if precision == "fp8":
        q = Program(runtime, precision)
        codes = fp8_quantize(q, a, "tiles").matrix
        fp8_matmul(q, *Factors.of(codes, codes))
        run_once(q)
        fp8_rate = 2 * size**3 / seconds(runtime.capture(q.calls[-1].launches))
    return Ceilings(
        flops_per_s=2 * size**3 / seconds(runtime.capture(p.launches)),
        bytes_per_s=2 * source.nbytes / seconds(lambda: runtime.copy(target, source)),
        fp8_flops_per_s=fp8_rate,
    )

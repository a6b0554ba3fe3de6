"""Choosing where a model runs. `gpu` and `parity` are imported only when they are needed."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Literal, cast, get_args

from gradgate.terminal import note
from oracle.spec.config import ModelConfig, Precision
from oracle.spec.errors import BackendUnavailableError, GradgateError, check_choice

if TYPE_CHECKING:
    from gpu.engine import KernelEngine
    from gpu.runtimes.base import Runtime
    from gpu.tensor import Tensor
    from oracle.spec.arrays import Weights
    from oracle.spec.engine import Engine, RunShapes
    from oracle.spec.nf4 import StoredWeights

BackendName = Literal["auto", "cuda", "emulated", "cpu"]


@dataclass(frozen=True)
class Backend:
    """A back end that has started. Without a runtime for the kernels, it is the oracle."""

    precision: Precision
    runtime: "Runtime | None" = None

    @property
    def name(self) -> str:
        return "cpu" if self.runtime is None else self.runtime.name

    def __str__(self) -> str:
        device = "the NumPy oracle" if self.runtime is None else self.runtime.device
        return f"{self.name}, {self.precision} precision: {device}"

    def engine(self, config: ModelConfig, weights: "StoredWeights") -> "Engine":
        if self.runtime is None:
            from oracle.engine import OracleEngine

            return OracleEngine(config, weights, self.precision)
        from gpu.engine import KernelEngine

        return KernelEngine(self.runtime, config, weights, self.precision)

    def training_engine(
        self,
        config: ModelConfig,
        weights: Callable[[], "StoredWeights"],
        shapes: "RunShapes",
        accumulation_steps: int,
        say: Callable[[str], None],
        recompute: bool = False,
        memory_limit: float | None = None,
    ) -> "Engine":
        """Plans the memory, passes the gate, and only then loads the weights. The limit is in GiB.

        `recompute` saves the kernels memory and changes no result, so the oracle has none.
        """
        if self.runtime is None:
            if memory_limit is not None:
                raise GradgateError(
                    "--memory-limit is for a GPU, and the cpu back end cannot keep to it; leave it "
                    "out."
                )
            return self.engine(config, weights())
        from gpu.budget import plan_memory
        from gpu.engine import KernelEngine

        runtime, precision = self.runtime, self.precision
        runtime.limit = math.inf if memory_limit is None else memory_limit * 2**30
        budget = plan_memory(runtime, config, precision, shapes, recompute)
        say(f"Memory {budget}")
        self.gate(config, shapes, accumulation_steps, say, budget.recompute)
        if runtime.peak_bytes > budget.total:
            say(f"The checks before training took {runtime.peak_bytes / 2**30:.3f} GiB at most.")
        runtime.peak_bytes = runtime.allocated_bytes  # from here on it is the run's own
        return KernelEngine(
            runtime,
            config,
            weights(),
            precision,
            recompute=budget.recompute,
            scratch_bytes=budget.scratch,
        )

    def gate(
        self,
        config: ModelConfig,
        shapes: "RunShapes",
        accumulation_steps: int,
        say: Callable[[str], None],
        recompute: bool | int = False,
    ) -> None:
        """On a GPU, hold the kernels of a training step to the oracle, and raise if they fail."""
        if self.runtime is not None and self.name == "cuda":
            from parity.preflight import gate_before_training

            gate_before_training(
                self.runtime,
                config,
                self.precision,
                shape=shapes.largest,
                accumulation_steps=accumulation_steps,
                say=say,
                recompute=recompute,
                other_shapes=shapes.trained,
            )


def trained_tensors(engine: "Engine") -> tuple["Weights", ...]:
    """The weights and the two moments. From a device, each is fetched only when it is asked for."""
    from gradgate.formats.weights import LazyWeights
    from oracle.engine import OracleEngine

    if isinstance(engine, OracleEngine):
        state = engine.optimizer_state()
        return engine.weights(), state.m, state.v
    store = cast("KernelEngine", engine).store

    def lazily(flat: "Tensor") -> "Weights":
        fetch = store.runtime.download
        readers = {name: partial(fetch, store.view(flat, name)) for name in store.table}
        return cast("Weights", LazyWeights(readers))

    return tuple(map(lazily, (store.master, store.optimised.m, store.optimised.v)))


def open_backend(name: BackendName, precision: Precision, tunes: bool = False) -> Backend:
    """Only `auto` falls back to the CPU, and it says why.

    If it `tunes`, a GPU times the algorithms for each new matrix product, and takes the fastest.
    """
    check_choice("backend", name, get_args(BackendName))
    check_choice("precision", precision, get_args(Precision))
    if name == "cpu":
        return Backend(precision)
    runtime = _try_cuda(fallback="cpu") if name == "auto" else open_kernels(name)
    if runtime:
        runtime.tunes = tunes
    return Backend(precision, runtime)


def open_kernels(name: BackendName, guarded: bool = False) -> "Runtime":
    """Here `auto` falls back to the emulator, as checks need, and says why."""
    from gpu.runtimes import open_runtime

    if name == "cpu":
        raise GradgateError("The cpu back end is the oracle itself; check cuda or emulated.")
    if name != "auto":
        return open_runtime(name, guarded)
    return _try_cuda(fallback="emulated", guarded=guarded) or open_runtime("emulated")


def _try_cuda(fallback: BackendName, guarded: bool = False) -> "Runtime | None":
    """None if it does not start, after a line that says why and names the fallback."""
    from gpu.runtimes import open_runtime

    try:
        return open_runtime("cuda", guarded)
    except BackendUnavailableError as reason:
        note(f"Using the {fallback} back end. {reason}")
        return None

"""Choosing where a model runs. `gpu` and `parity` are imported only when they are needed."""

import contextlib
import gc
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, get_args

from gradgate.terminal import note
from oracle.spec.config import ModelConfig, Precision
from oracle.spec.errors import (
    BackendUnavailableError,
    GradgateError,
    OutOfMemoryError,
    check_choice,
)

if TYPE_CHECKING:
    from gpu.runtimes.base import Runtime
    from oracle.spec.engine import Engine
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

    def engine(
        self, config: ModelConfig, weights: "StoredWeights", recompute: bool = False
    ) -> "Engine":
        """`recompute` saves the kernels memory and changes no result, so the oracle has none."""
        if self.runtime is None:
            from oracle.engine import OracleEngine

            return OracleEngine(config, weights, self.precision)
        from gpu.engine import KernelEngine

        return KernelEngine(self.runtime, config, weights, self.precision, recompute=recompute)

    def training_engine(
        self,
        config: ModelConfig,
        weights: Callable[[], "StoredWeights"],
        shape: tuple[int, int],
        accumulation_steps: int,
        say: Callable[[str], None],
        recompute: bool = False,
    ) -> "Engine":
        """Passes the gate first. Recomputes activations if the largest batch's would not fit."""
        if not recompute:
            with contextlib.suppress(OutOfMemoryError):
                self.gate(config, shape, accumulation_steps, say, False)
                engine = self.engine(config, weights(), False)
                if engine.has_room(shape):
                    return engine
                del engine
            say("The step does not fit in the GPU's memory, so activations are computed twice.")
            gc.collect()
        self.gate(config, shape, accumulation_steps, say, True)
        return self.engine(config, weights(), True)

    def gate(
        self,
        config: ModelConfig,
        shape: tuple[int, int],
        accumulation_steps: int,
        say: Callable[[str], None],
        recompute: bool = False,
    ) -> None:
        """On a GPU, hold the kernels of a training step to the oracle, and raise if they fail."""
        if self.runtime is not None and self.name == "cuda":
            from parity.preflight import gate_before_training

            gate_before_training(
                self.runtime,
                config,
                self.precision,
                shape=shape,
                accumulation_steps=accumulation_steps,
                say=say,
                recompute=recompute,
            )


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

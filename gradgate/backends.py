"""Choosing where a model runs. `gpu` and `parity` are imported only when they are needed."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, get_args

from gradgate.oracle.spec.config import ModelConfig, Precision
from gradgate.oracle.spec.errors import BackendUnavailableError, GradgateError, check_choice
from gradgate.oracle.spec.group import ALONE, Group
from gradgate.oracle.spec.optimizers import AdamW, Optimizer
from gradgate.terminal import note

if TYPE_CHECKING:
    from gradgate.gpu.budget import Budget
    from gradgate.gpu.runtimes.base import Runtime
    from gradgate.oracle.spec.engine import Engine, RunShapes
    from gradgate.oracle.spec.nf4 import StoredWeights

BackendName = Literal["auto", "cuda", "emulated", "cpu"]


@dataclass(frozen=True)
class RunRequirements:
    """What a training run asks of a device, which decides its memory and what the gate checks.

    `recompute` asks that every layer be recomputed, which saves memory and changes no result.
    """

    config: ModelConfig
    shapes: "RunShapes"
    micro_batches: int  # in a step
    recompute: bool = False
    memory_limit: float | None = None  # GiB
    optimizer: type[Optimizer] = AdamW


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
        self,
        config: ModelConfig,
        weights: "StoredWeights",
        group: Group = ALONE,
        budget: "Budget | None" = None,
        optimizer: type[Optimizer] = AdamW,
    ) -> "Engine":
        """Load a model. One that is to be trained has a `checked_budget`."""
        if self.runtime is None:
            from gradgate.oracle.engine import OracleEngine

            return OracleEngine(config, weights, self.precision, optimizer=optimizer, group=group)
        from gradgate.gpu.engine import KernelEngine

        return KernelEngine(
            self.runtime,
            config,
            weights,
            self.precision,
            optimizer=optimizer,
            group=group,
            recompute=budget.recompute if budget else 0,
            scratch_bytes=budget.scratch if budget else 0,
        )

    def checked_budget(
        self, needs: RunRequirements, say: Callable[[str], None], group: Group = ALONE
    ) -> "Budget | None":
        """Plan the memory of this rank of a run. The oracle has no budget.

        On a GPU, this holds the kernels of the run's steps to the oracle, and raises if they fail.
        """
        runtime, config, shapes = self.runtime, needs.config, needs.shapes
        if runtime is None:
            if needs.memory_limit is not None:
                raise GradgateError(
                    "--memory-limit is for a GPU, and the cpu back end cannot keep to it; leave it "
                    "out."
                )
            return None
        from gradgate.gpu.budget import plan_memory

        runtime.limit = math.inf if needs.memory_limit is None else needs.memory_limit * 2**30
        budget = plan_memory(
            runtime, config, self.precision, shapes, needs.recompute, group, needs.optimizer
        )
        say(f"Memory {budget}")
        if runtime.name == "cuda":
            from gradgate.parity.gate.preflight import gate_before_training

            gate_before_training(
                runtime,
                config,
                self.precision,
                shape=shapes.largest,
                accumulation_steps=needs.micro_batches,
                say=say,
                recompute=budget.recompute,
                other_shapes=shapes.trained,
                optimizer=needs.optimizer,
            )
        if runtime.peak_bytes > budget.total:
            say(f"The checks before training took {runtime.peak_bytes / 2**30:.3f} GiB at most.")
        runtime.peak_bytes = runtime.allocated_bytes  # from here on it is the run's own
        return budget


def open_backend(
    name: BackendName, precision: Precision, tunes: bool = False, gpu: int | None = None
) -> Backend:
    """Start a back end. Only `auto` falls back to the CPU, and it says why.

    If it `tunes`, a GPU times the algorithms for each new matmul, and takes the fastest.
    """
    check_choice("backend", name, get_args(BackendName))
    check_choice("precision", precision, get_args(Precision))
    if precision == "fp8":
        return Backend(precision, _open_for_fp8(name, tunes, gpu))
    if name == "cpu":
        return Backend(precision)
    runtime = _try_cuda("cpu", gpu=gpu) if name == "auto" else open_kernels(name, gpu=gpu)
    if runtime:
        runtime.tunes = tunes
    return Backend(precision, runtime)


def open_kernels(name: BackendName, guarded: bool = False, gpu: int | None = None) -> "Runtime":
    """Open a runtime for checking the kernels. `auto` falls back to the emulator, and says so."""
    from gradgate.gpu.runtimes import open_runtime

    if name == "cpu":
        raise GradgateError("The cpu back end is the oracle itself; check cuda or emulated.")
    if name != "auto":
        return open_runtime(name, guarded, gpu)
    return _try_cuda("emulated", guarded, gpu) or open_runtime("emulated")


def _open_for_fp8(name: BackendName, tunes: bool, gpu: int | None) -> "Runtime":
    if name == "cpu":
        raise GradgateError("--precision fp8 is for a GPU, and the cpu back end has no FP8.")
    try:
        runtime = open_kernels("cuda" if name == "auto" else name, gpu=gpu)
    except BackendUnavailableError as reason:
        if name != "auto":
            raise
        raise BackendUnavailableError(f"--precision fp8 is for a GPU. {reason}") from reason
    runtime.check_precision("fp8")
    runtime.tunes = tunes
    return runtime


def _try_cuda(
    fallback: BackendName, guarded: bool = False, gpu: int | None = None
) -> "Runtime | None":
    """Open the CUDA runtime, or say why not and name the fallback, and return None."""
    from gradgate.gpu.runtimes import open_runtime

    try:
        return open_runtime("cuda", guarded, gpu)
    except BackendUnavailableError as reason:
        note(f"Using the {fallback} back end. {reason}")
        return None

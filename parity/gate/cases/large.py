"""The gate for a step too large for the oracle: each distinct op, sampled, at its real shape."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace

import numpy as np

from gradgate.gpu.blocks.head import largest_bucket
from gradgate.gpu.engine import KernelEngine
from gradgate.gpu.graph.program import Program
from gradgate.gpu.launches import KernelLaunch
from gradgate.gpu.runtimes.base import KernelFault, Runtime
from gradgate.gpu.runtimes.dry import DryRuntime, no_weights
from gradgate.gpu.segments import longest_job, segment_starts
from gradgate.gpu.sources import Variant
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.batch import IGNORED, Batch
from gradgate.oracle.spec.config import ModelConfig, Precision
from gradgate.oracle.spec.nf4 import StoredWeights
from gradgate.oracle.spec.optimizers import AdamW, Optimizer
from gradgate.parity import samples
from gradgate.parity.compare import bounds, kinds
from gradgate.parity.compare.sampling import WHOLE_ROWS
from gradgate.parity.gate.cases.model import poison_gradients, same_step, structural_zeros
from gradgate.parity.gate.model_replay import ModelReplay
from gradgate.parity.gate.replay import Replay
from gradgate.parity.report.layers import layers_of
from gradgate.parity.report.results import CaseResult

TAIL = 4096  # elements of each gradient in which the graph is compared with the checked step


@dataclass(frozen=True)
class LargeCase:
    """A sampled check of one step of a large model.

    Without `updates` the step is a forward and a backward pass, with no L2Wrap or optimiser.
    With `picks`, a batch of whose rows the head takes only some is checked as well. So is each
    of the `other_shapes` that takes a kernel which none before it did. `sampled` are the kinds of
    entries that `compare.sampling` picks among.
    """

    name: str
    config: ModelConfig
    B: int
    T: int
    micro_batches: int = 1
    updates: bool = True
    picks: bool = False
    recompute: bool | int = False
    other_shapes: tuple[tuple[int, int], ...] = ()
    sampled: str = WHOLE_ROWS
    optimizer: type[Optimizer] = AdamW
    weights: StoredWeights = field(default_factory=dict)

    def run(self, runtime: Runtime, precision: Precision, seed: int = 0) -> CaseResult:
        return self.check(*self.prepare(runtime, precision, seed))

    def prepare(
        self, runtime: Runtime, precision: Precision, seed: int = 0
    ) -> tuple[KernelEngine, Callable[[AdamW], float]]:
        """Returns the engine, its loading checked, and a function that steps and gives the loss."""
        rng, config = np.random.default_rng(seed), self.config
        weights = samples.CaseWeights(rng, config, self.weights)
        zeros = structural_zeros(segment_starts(config, self.T).step)
        replay = ModelReplay(self.sampled, zeros=zeros, config=config)
        engine = KernelEngine(
            runtime,
            config,
            weights,
            precision,
            optimizer=self.optimizer,
            recompute=self.recompute,
            inspector=replay,
        )
        batches = [self._batch(rng, self.B, self.T) for _ in range(self.micro_batches)]

        def step(adamw: AdamW) -> float:
            if not self.updates:
                return engine.backward(batches[0])
            report = engine.step(batches, self.optimizer(**asdict(adamw)), l2wrap=config.l2wrap)
            return report.loss if report.applied else np.nan

        return engine, step

    def check(self, engine: KernelEngine, step: Callable[[AdamW], float]) -> CaseResult:
        """Checks a step op by op, on the same programs that `step` later replays as graphs."""
        return self.begin(engine, step)()

    def begin(
        self, engine: KernelEngine, step: Callable[[AdamW], float]
    ) -> Callable[[], CaseResult]:
        """Does the device's part of `check`. The result waits for the references."""

        def take(adamw: AdamW) -> dict[str, Array]:
            poison_gradients(engine)
            loss, store = step(adamw), engine.store
            tails = {name: store.view(store.grad, name).reshape(-1)[-TAIL:] for name in store.table}
            grads = {name: engine.runtime.download(tail) for name, tail in tails.items()}
            return {"loss": np.array(loss)} | grads

        replay, engine.inspector = engine.inspector, None
        assert isinstance(replay, Replay)

        def take_op_by_op() -> dict[str, Array]:
            engine.inspector = replay
            replay.begin("step 1", self.micro_batches if self.updates else 1, self.T)
            return take(bounds.ADAMW_SETTINGS)

        try:
            replayed = take(replace(bounds.ADAMW_SETTINGS, lr=0))  # which leaves the weights alone
        except KernelFault:
            take_op_by_op()  # where the fault, if it recurs, has an op's name
            raise
        checked, kernels = take_op_by_op(), _kernels(engine.last_program)
        if self.picks and (batch := self._partly_trained()):
            replay.begin("a batch with ignored targets", T=self.T)
            engine.backward(batch)
        others = self.dry_programs(engine.runtime, engine.precision, self.other_shapes)
        for (B, T), program in zip(self.other_shapes, others, strict=True):
            if new := _kernels(program) - kernels:
                replay.begin(f"a batch of {B} x {T}", T=T)
                engine.backward(self._batch(np.random.default_rng(0), B, T))
                kernels |= new
        engine.inspector = None
        precision, graph = engine.precision, same_step(replayed, checked)
        return lambda: CaseResult(
            self.name,
            precision,
            {kinds.OPS: replay.checks(), kinds.GRAPH: graph},
            layers_of(self.config),
        )

    def dry_programs(
        self, runtime: Runtime, precision: Precision, shapes: Sequence[tuple[int, int]]
    ) -> list[Program]:
        """The programs for batches of these shapes, recorded without memory or autotuning."""
        if not shapes:
            return []
        dry, weights = DryRuntime(runtime, workspaces=False), no_weights(self.config)
        engine = KernelEngine(dry, self.config, weights, precision, recompute=self.recompute)
        jobs = (longest_job(self.config, shape, "gradients") for shape in shapes)
        return [engine.record(job).program for job in jobs]

    def _batch(self, rng: np.random.Generator, B: int, T: int) -> Batch:
        positions = samples.document_positions(B, T)
        batch = samples.random_batch(rng, self.config.vocab_size, positions)
        return samples.with_trained_tokens(
            samples.with_dropout(rng, batch, self.config), self.config
        )

    def _partly_trained(self) -> Batch | None:
        """A batch whose targets nearly fill the head's largest bucket, so no slice is padding."""
        rng, starts = np.random.default_rng(0), segment_starts(self.config, self.T)
        ignored = np.zeros((self.B, starts.step), bool)  # alike in each segment
        free = np.flatnonzero(ignored | ~samples.starts_segment(self.config, self.T)[: starts.step])
        count = ignored.size - largest_bucket(ignored.size) + 1
        if count > free.size:
            return None
        batch = self._batch(rng, self.B, self.T)
        ignored.flat[rng.choice(free, count, replace=False)] = True
        batch.targets[np.tile(ignored, len(starts))[:, : self.T]] = IGNORED
        return batch


def _kernels(program: Program) -> set[tuple[Variant, str]]:
    return {(x.variant, x.name) for x in program.launches if isinstance(x, KernelLaunch)}

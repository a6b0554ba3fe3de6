"""The gate for a step too large for the oracle: each distinct op, sampled, at its real shape."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from gpu.engine import KernelEngine
from gpu.runtimes.base import Runtime
from oracle.spec.arrays import Array
from oracle.spec.batch import Batch
from oracle.spec.config import AdamW, Precision, RwkvConfig
from parity import bounds, results, samples
from parity.model_case import poison_gradients, same_step, structural_zeros
from parity.replay import Replay

TAIL = 4096  # elements of each gradient in which the graph is compared with the checked step


@dataclass(frozen=True)
class LargeCase:
    """Without `updates` the step is a forward and a backward pass, with no L2Wrap or AdamW."""

    name: str
    config: RwkvConfig
    B: int
    T: int
    micro_batches: int = 1
    updates: bool = True
    weights: Mapping[str, Array] = field(default_factory=dict)

    def run(self, runtime: Runtime, precision: Precision, seed: int = 0) -> results.CaseResult:
        return self.check(*self.prepare(runtime, precision, seed))

    def prepare(
        self, runtime: Runtime, precision: Precision, seed: int = 0
    ) -> tuple[KernelEngine, Callable[[AdamW], float]]:
        """The engine, and a function that takes one step and returns its loss."""
        rng = np.random.default_rng(seed)
        weights = samples.random_weights(rng, self.config) | dict(self.weights)
        engine = KernelEngine(runtime, self.config, weights, precision)
        positions, V = samples.document_positions(self.B, self.T), self.config.vocab_size
        batches: list[Batch] = [
            samples.random_batch(rng, V, positions) for _ in range(self.micro_batches)
        ]

        def step(adamw: AdamW) -> float:
            if not self.updates:
                return engine.backward(batches[0])
            report = engine.step(batches, adamw, l2wrap=True)
            return report.loss if report.applied else np.nan

        return engine, step

    def check(self, engine: KernelEngine, step: Callable[[AdamW], float]) -> results.CaseResult:
        """Checks the very programs that `step` goes on to replay."""

        def take(adamw: AdamW) -> dict[str, Array]:
            poison_gradients(engine)
            loss, store = step(adamw), engine.store
            tails = {name: store.view(store.grad, name).reshape(-1)[-TAIL:] for name in store.table}
            return {"loss": np.array(loss)} | {
                n: engine.runtime.download(x) for n, x in tails.items()
            }

        replayed = take(replace(bounds.ADAMW_SETTINGS, lr=0))  # which leaves the weights alone
        replay = engine.inspector = Replay(sampled=True, zeros=structural_zeros(self.T))
        checked = take(bounds.ADAMW_SETTINGS)
        engine.inspector = None
        groups = {results.OPS: replay.checks(), results.GRAPH: same_step(replayed, checked)}
        return results.CaseResult(self.name, engine.precision, groups)

"""Compares the device's clipping and AdamW with the oracle's."""

from dataclasses import dataclass

import numpy as np

from gradgate.gpu.graph.program import Program
from gradgate.gpu.graph.programs import run_once
from gradgate.gpu.ops.adamw import adamw_decide, adamw_measure, adamw_update, settings_of
from gradgate.gpu.runtimes.base import Runtime
from gradgate.gpu.tensor import FLOAT32, FLOAT64, INT32
from gradgate.gpu.weights.trainable import ParameterStore
from gradgate.oracle import adamw as oracle
from gradgate.oracle.spec.arrays import Grads, Weights
from gradgate.oracle.spec.config import AdamW, ModelConfig, Precision
from gradgate.oracle.spec.engine import OptimizerState
from gradgate.oracle.spec.parameters import trainable_table
from gradgate.parity import samples
from gradgate.parity.compare import bounds, kinds
from gradgate.parity.compare.metric import Check, compare_all, largest
from gradgate.parity.gate.replay import Replay
from gradgate.parity.report.results import CaseResult


def check_update(
    config: ModelConfig,
    weights: Weights,
    moments: OptimizerState,
    grads: Grads,
    adamw: AdamW,
    updated: Weights,
) -> list[Check]:
    """Compares `updated` with the oracle's update. The bound is absolute for weights up to 1."""
    clip = oracle.clip_factor(oracle.global_norm(grads.values()), adamw.max_grad_norm)
    expected = {}
    for name, p in trainable_table(config).items():
        w, g, m, v = (x[name].astype(np.float64) for x in (weights, grads, moments.m, moments.v))
        expected[name], _, _ = oracle.adamw_update(
            w, g * clip, m, v, moments.updates + 1, adamw, p.lr_scale, p.decays
        )
    scales = {name: max(1, largest(weights[name])) for name in expected}
    return compare_all(updated, expected, bounds.ADAMW, scales)


@dataclass(frozen=True)
class AdamWCase:
    """One update from random moments, with |w| <= 1 and gradients of this `deviation`.

    With `refusals`, a step without targets and one whose loss is NaN come first.
    """

    name: str
    config: ModelConfig
    deviation: float = 1
    adamw: AdamW = bounds.ADAMW_SETTINGS
    refusals: bool = False

    def run(self, runtime: Runtime, precision: Precision, seed: int = 0) -> CaseResult:
        rng, table = np.random.default_rng(seed), trainable_table(self.config)
        weights = {name: samples.uniform(rng, p.shape, -1, 1) for name, p in table.items()}
        grads = {name: samples.spread(rng, p.shape, self.deviation) for name, p in table.items()}
        moments = samples.random_moments(rng, self.config)

        store = ParameterStore(runtime, self.config, precision)
        store.write_weights(weights)
        store.write(store.grad, grads)
        store.write(store.optimised.m, moments.m)
        store.write(store.optimised.v, moments.v)
        updates = runtime.tensor([moments.updates], INT32)

        p = Program(runtime, precision)
        replay = Replay(zeros=["adamw_decide.verdict*"] if self.refusals else [])
        refused = [(0, 0.0), (1, np.nan)] if self.refusals else []
        for trained, loss in [*refused, (1, 0.0)]:
            settings = runtime.tensor(settings_of(self.adamw, trained), FLOAT64)
            shared = settings, updates, runtime.zeros((2,), FLOAT32)
            squares = adamw_measure(p, store.grad)
            factors = adamw_decide(p, squares, runtime.tensor([loss], FLOAT32), *shared)
            adamw_update(p, store.optimised, store.grad, store.groups, *shared, factors)
        run_once(p, replay)

        updated = store.read(store.master)
        checks = check_update(self.config, weights, moments, grads, self.adamw, updated)
        groups = {kinds.ADAMW: checks, kinds.OPS: replay.checks()}
        return CaseResult(self.name, precision, groups)

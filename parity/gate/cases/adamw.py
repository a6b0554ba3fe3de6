"""Compares the device's clipping and AdamW with the oracle's."""

from dataclasses import dataclass

import numpy as np

from gradgate.gpu.graph.program import Program
from gradgate.gpu.graph.programs import run_once
from gradgate.gpu.ops.adamw import adamw_measure
from gradgate.gpu.optimizers.adamw import DeviceAdamW
from gradgate.gpu.runtimes.base import Runtime
from gradgate.gpu.tensor import FLOAT32, INT32
from gradgate.gpu.weights.shards import Shards
from gradgate.gpu.weights.trainable import TrainableStore
from gradgate.oracle.optimizers import UPDATES
from gradgate.oracle.optimizers.clipping import clip_factor, global_norm
from gradgate.oracle.spec.arrays import Grads, Weights
from gradgate.oracle.spec.config import ModelConfig, Precision
from gradgate.oracle.spec.engine import WEIGHT
from gradgate.oracle.spec.group import ALONE
from gradgate.oracle.spec.optimizers import AdamW, Optimizer, OptimizerState
from gradgate.oracle.spec.parameters import trainable_table
from gradgate.parity import samples
from gradgate.parity.compare import bounds, kinds
from gradgate.parity.compare.metric import Check, compare_all, largest
from gradgate.parity.gate.replay import Replay
from gradgate.parity.report.results import CaseResult


def check_update(
    config: ModelConfig,
    weights: Weights,
    state: OptimizerState,
    grads: Grads,
    optimizer: Optimizer,
    updated: Weights,
) -> list[Check]:
    """Compares `updated` with the oracle's update. The bound is absolute for weights up to 1."""
    update, expected = UPDATES[type(optimizer)], {}
    clip = clip_factor(global_norm(grads.values()), optimizer.max_grad_norm)
    for name, p in trainable_table(config).items():
        tensors = weights, grads, *state.moments.values()
        w, g, *moments = (x[name].astype(np.float64) for x in tensors)
        count = state.updates + 1
        expected[name] = update(w, g * clip, moments, count, optimizer, p.lr_scale, p.decays)[0]
    scales = {name: max(1, largest(weights[name])) for name in expected}
    return compare_all(updated, expected, bounds.ADAMW, scales)


@dataclass(frozen=True)
class AdamWCase:
    """The update of that `step`, from random moments, with gradients of this `deviation`.

    With `refusals`, a step without targets and one whose loss is NaN come first.
    """

    name: str
    config: ModelConfig
    deviation: float = 1
    adamw: AdamW = bounds.ADAMW_SETTINGS
    refusals: bool = False
    step: int = 7
    earlier: float = 1e-3  # the deviation of the gradients that made the moments
    largest_weight: float = 1

    def run(self, runtime: Runtime, precision: Precision, seed: int = 0) -> CaseResult:
        rng, table = np.random.default_rng(seed), trainable_table(self.config)
        limits = -self.largest_weight, self.largest_weight
        weights = {name: samples.uniform(rng, p.shape, *limits) for name, p in table.items()}
        grads = {name: samples.spread(rng, p.shape, self.deviation) for name, p in table.items()}
        state = samples.random_moments(rng, self.config, self.step - 1, self.earlier)

        store = TrainableStore(runtime, Shards(self.config, (), ALONE), precision, AdamW.moments)
        for kind, tensors in {WEIGHT: weights, **state.moments}.items():
            store.write(kind, tensors)
        for name, grad in grads.items():
            runtime.upload(store.view(store.grad, name), grad)
        updates = runtime.tensor([state.updates], INT32)

        p = Program(runtime, precision)
        replay = Replay(zeros=["adamw_decide.verdict*"] if self.refusals else [])
        refused = [(0, 0.0), (1, np.nan)] if self.refusals else []
        for trained, loss in [*refused, (1, 0.0)]:
            device, verdict = DeviceAdamW(runtime), runtime.zeros((2,), FLOAT32)
            device.updates = updates
            device.prepare(self.adamw, trained)
            squares = adamw_measure(p, store.grad)
            device.record(p, store.slices, squares, runtime.tensor([loss], FLOAT32), verdict)
        run_once(p, replay)

        updated = {name: runtime.download(store.view(store.master, name)) for name in table}
        checks = check_update(self.config, weights, state, grads, self.adamw, updated)
        groups = {kinds.ADAMW: checks, kinds.OPS: replay.checks()}
        return CaseResult(self.name, precision, groups)

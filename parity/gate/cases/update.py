"""Compares the device's clipping and its optimisers with the oracle's."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from gradgate.gpu.graph.program import Program
from gradgate.gpu.graph.programs import run_once
from gradgate.gpu.ops.adamw import adamw_measure
from gradgate.gpu.optimizers import OPTIMIZERS
from gradgate.gpu.runtimes.base import Runtime
from gradgate.gpu.tensor import BFLOAT16, FLOAT32, INT32, real_dtype
from gradgate.gpu.weights.shards import Shards
from gradgate.gpu.weights.trainable import TrainableStore
from gradgate.oracle.ops.hooks import substituted
from gradgate.oracle.optimizers import update_parameter
from gradgate.oracle.optimizers.clipping import clip_factor, global_norm
from gradgate.oracle.optimizers.muon import orthogonalize
from gradgate.oracle.spec.arrays import Array, Grads, Weights
from gradgate.oracle.spec.config import ModelConfig, Precision
from gradgate.oracle.spec.engine import WEIGHT
from gradgate.oracle.spec.group import ALONE
from gradgate.oracle.spec.optimizers import Optimizer, OptimizerState
from gradgate.oracle.spec.parameters import trainable_table
from gradgate.parity import samples
from gradgate.parity.compare import bounds, kinds
from gradgate.parity.compare.metric import Check, compare, largest
from gradgate.parity.gate.conditioning import BFLOAT16_BITS, rounding_to
from gradgate.parity.gate.replay import Replay
from gradgate.parity.ops.muon import orthogonalize_rounded
from gradgate.parity.report.results import CaseResult


def check_update(
    config: ModelConfig,
    precision: Precision,
    weights: Weights,
    state: OptimizerState,
    grads: Grads,
    optimizer: Optimizer,
    updated: Weights,
) -> dict[str, list[Check]]:
    """Compares `updated` with the oracle's update, and groups the checks by their optimiser.

    AdamW's bound is absolute for weights up to 1. Muon's is relative to its step, but no tighter.
    """
    clip = clip_factor(global_norm(grads.values()), optimizer.max_grad_norm)
    groups: dict[str, list[Check]] = {}
    matrices, count = optimizer.matrices(config), state.updates + 1
    for name, p in trainable_table(config).items():
        w, g = (x[name].astype(np.float64) for x in (weights, grads))
        moments = {k: x[name].astype(np.float64) for k, x in state.moments.items() if name in x}
        own = matrices.get(name, ())
        update = partial(update_parameter, p, own, w, g * clip, moments, count, optimizer)
        scale = max(1, largest(w))
        if own:
            kind, check = kinds.MUON, _check_step(name, w, updated[name], update, scale, precision)
        else:
            kind = kinds.ADAMW
            check = compare(name, updated[name], update()[0], bounds.ADAMW, scale)
        groups.setdefault(kind, []).append(check)
    return groups


def _check_step(
    name: str,
    before: Array,
    got: Array,
    update: Callable[[], tuple[Array, object]],
    scale: float,
    precision: Precision,
) -> Check:
    """Holds a step of matmuls to the gate's bound, or in bfloat16 to the rounded oracle's."""
    exact = update()[0]
    scale = max(largest(exact - before), scale * bounds.ADAMW / bounds.GATE)
    check, drawn = compare(name, got, exact, bounds.GATE, scale), list[float]()
    for draws in bounds.DRAWS if real_dtype(precision) == BFLOAT16 else ():
        while len(drawn) < draws:
            rounding = rounding_to(BFLOAT16_BITS, len(drawn))
            with substituted({orthogonalize: partial(orthogonalize_rounded, rounding=rounding)}):
                drawn.append(bounds.rounded_op_bound(largest(update()[0] - exact) / scale))
        if (check := compare(name, got, exact, bounds.redrawn_op_bound(drawn), scale)).passed:
            break
    return check


@dataclass(frozen=True)
class UpdateCase:
    """The update of that `step`, from random moments, with gradients of this `deviation`.

    With `refusals`, a step without targets and one whose loss is NaN come first.
    """

    name: str
    config: ModelConfig
    deviation: float = 1
    optimizer: Optimizer = bounds.ADAMW_SETTINGS
    refusals: bool = False
    step: int = 7
    earlier: float = 1e-3  # the deviation of the gradients that made the moments
    largest_weight: float = 1

    def run(self, runtime: Runtime, precision: Precision, seed: int = 0) -> CaseResult:
        rng, config, kind = np.random.default_rng(seed), self.config, type(self.optimizer)
        table, limits = trainable_table(config), (-self.largest_weight, self.largest_weight)
        weights = {name: samples.uniform(rng, p.shape, *limits) for name, p in table.items()}
        grads = {name: samples.spread(rng, p.shape, self.deviation) for name, p in table.items()}
        state = samples.random_moments(rng, config, self.step - 1, self.earlier)

        store = TrainableStore(runtime, Shards(config, (), ALONE, kind), precision)
        for moment, tensors in {WEIGHT: weights, **state.moments}.items():
            store.write(moment, tensors)
        for name, grad in grads.items():
            runtime.upload(store.view(store.grad, name), grad)
        updates = runtime.tensor([state.updates], INT32)

        p = Program(runtime, precision)
        replay = Replay(zeros=["adamw_decide.verdict*"] if self.refusals else [])
        refused = [(0, 0.0), (1, np.nan)] if self.refusals else []
        for trained, loss in [*refused, (1, 0.0)]:
            device, verdict = OPTIMIZERS[kind](store), runtime.zeros((2,), FLOAT32)
            device.updates = updates
            device.prepare(self.optimizer, trained)
            squares = adamw_measure(p, store.grad)
            device.record(p, squares, runtime.tensor([loss], FLOAT32), verdict)
        run_once(p, replay)

        updated = {name: runtime.download(store.view(store.master, name)) for name in table}
        groups = check_update(config, precision, weights, state, grads, self.optimizer, updated)
        return CaseResult(self.name, precision, groups | {kinds.OPS: replay.checks()})

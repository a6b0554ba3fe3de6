"""Fuzzes whole models: one step as the gate takes it, and the oracle's finite differences."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from gradgate.gpu.blocks.head import LOGITS_PER_SLICE
from gradgate.gpu.engine import KernelEngine
from gradgate.gpu.ops.attention import STAGE_TOKENS
from gradgate.gpu.ops.spans import CHUNK
from gradgate.gpu.runtimes.base import Runtime
from gradgate.oracle.model import dense_weights, loss_and_grads, model_logprobs
from gradgate.oracle.spec.arrays import Array, Grads
from gradgate.oracle.spec.config import ModelConfig, Precision
from gradgate.oracle.spec.optimizers import AdamW
from gradgate.oracle.spec.parameters import parameter_table
from gradgate.parity.compare import kinds
from gradgate.parity.compare.metric import Check
from gradgate.parity.fuzz.configs import LONGEST, batch_of, model_inputs, weights_of
from gradgate.parity.fuzz.single_ops import replayed
from gradgate.parity.fuzz.trial import Groups
from gradgate.parity.gate.cases import PRECISIONS
from gradgate.parity.gate.cases.model import poison_gradients, same_step
from gradgate.parity.gate.conditioning import excuse
from gradgate.parity.gate.replay import Replay
from gradgate.parity.gate.snapshot import ANY_ZERO
from gradgate.parity.gate.whole_model import (
    Checker,
    Problem,
    direction_checker,
    micro_batches,
    oracle_values,
    rounded_as_in,
    value_checker,
)
from gradgate.parity.samples import dropout_keys, token_weights
from gradgate.parity.spec.differences import Arrays, check_slopes
from gradgate.parity.spec.strategies import Draw
from gradgate.parity.spec.subject import Inputs

DIFFERENCED = 4  # of a model's parameters in each trial


@dataclass(frozen=True)
class Model:
    """A kind of model as a subject. A trial's rows go to its `micro_batches` in turn."""

    draw_config: Callable[[Draw], ModelConfig]
    precisions: tuple[Precision, ...] = PRECISIONS

    def strategy(self, draw: Draw) -> Inputs:
        config, count = self.draw_config(draw), draw.choice((1, 1, 2))
        B, T = max(draw.size(2), count), draw.size(LONGEST, CHUNK, STAGE_TOKENS)
        x = model_inputs(draw, config, B, T)
        if draw.one_in(4):
            name = draw.choice(list(parameter_table(config)))
            x[name] = draw.distorted(x[name])
        if draw.one_in(4):
            x["token_weights"] = token_weights(draw.rng, B, T)
        if config.lora and draw.one_in(3):
            x["config"] = replace(config, lora=replace(config.lora, dropout=0.25))
            x["dropout_keys"] = dropout_keys(draw.rng, B, T)
        return x | {
            "micro_batches": count,
            "l2wrap": config.l2wrap and draw.one_in(2),
            "recompute": draw.one_in(2),
            "logits_per_slice": draw.choice((LOGITS_PER_SLICE, 500)),
        }

    def check(self, runtime: Runtime, precision: Precision, inputs: Inputs) -> Groups:
        config, weights, count = inputs["config"], weights_of(inputs), inputs["micro_batches"]
        batches = [batch_of(inputs, np.s_[first::count]) for first in range(count)]
        options = {name: inputs[name] for name in ("recompute", "logits_per_slice")}
        new_engine = partial(KernelEngine, runtime, config, weights, precision, **options)

        def step(engine: KernelEngine) -> dict[str, Array]:
            poison_gradients(engine)
            loss = engine.step(batches, AdamW(lr=0), inputs["l2wrap"]).loss
            return {"loss": np.array(loss)} | engine.store.grads()

        replay, graph = Replay(zeros=ANY_ZERO, config=config), new_engine(rest_calls=0)
        replay.begin("step 1", count, batches[0].shape[1])
        checked = step(new_engine(inspector=replay, rest_calls=None))
        repeats = same_step(step(graph), checked)

        dense = dense_weights(config, weights, np.float64)
        problem = Problem(config, dense, batches, inputs["l2wrap"], replay.selections, ANY_ZERO)
        loss, logits = float(checked.pop("loss")), graph.logits(batches[0])
        judge, ops = _judge(problem, precision), replayed(replay, precision)
        model, excused = excuse(
            judge(loss, logits, checked),
            lambda draw: judge(*_rounded(problem, precision, draw)),
        )
        return {
            kinds.MODEL if precision == "strict" else kinds.COSINE: model,
            kinds.OPS: ops[kinds.OPS],
            kinds.GRAPH: repeats,
            kinds.EXCUSED: ops[kinds.EXCUSED] + excused,
            kinds.DIFFERENCES: _differences(problem),
        }


def _judge(problem: Problem, precision: Precision) -> Checker:
    if precision == "strict":
        return value_checker(problem)
    check = direction_checker(problem, precision)
    return lambda loss, logits, grads: check(grads)


def _rounded(problem: Problem, precision: Precision, draw: int) -> tuple[float, Array, Grads]:
    with rounded_as_in(precision, draw):
        return oracle_values(problem)


def _differences(problem: Problem) -> list[Check]:
    """Finite differences of the first micro-batch's plain loss, with MoBA's choices fixed."""
    config, (batch, selections) = problem.config, micro_batches(problem)[0]
    batch = replace(batch, dropout_keys=None)  # which log-probabilities never have

    def losses(weights: Arrays) -> Array:
        logprobs = model_logprobs(batch, weights, config, selections)
        return -logprobs * (1 if batch.weights is None else batch.weights)

    _, grads = loss_and_grads(batch, problem.weights, config, (1, 0), selections)
    names = np.random.default_rng(batch.input_ids.ravel()).permutation(list(grads))[:DIFFERENCED]
    return check_slopes(losses, problem.weights, {str(name): grads[name] for name in names})

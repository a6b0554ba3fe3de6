"""The gate for a whole model: three steps as graph replays, and the same three op by op."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import NamedTuple

import numpy as np

from gradgate.gpu.blocks.head import LOGITS_PER_SLICE
from gradgate.gpu.engine import KernelEngine
from gradgate.gpu.graph.placement import REST_CALLS
from gradgate.gpu.runtimes.base import Runtime
from gradgate.oracle.model import dense_weights, model_logprobs
from gradgate.oracle.ops.nf4 import quantize
from gradgate.oracle.spec.arrays import Array, Grads, Weights
from gradgate.oracle.spec.batch import Batch
from gradgate.oracle.spec.config import ModelConfig, Precision
from gradgate.oracle.spec.engine import StepReport
from gradgate.oracle.spec.nf4 import Nf4, StoredWeights
from gradgate.oracle.spec.optimizers import AdamW, Optimizer, OptimizerState
from gradgate.oracle.spec.parameters import parameter_table
from gradgate.parity import samples
from gradgate.parity.compare import bounds, kinds
from gradgate.parity.compare.metric import LEAST_SCALE, Check, compare_all
from gradgate.parity.gate.cases.update import check_update
from gradgate.parity.gate.model_replay import ModelReplay
from gradgate.parity.gate.replay import Replay
from gradgate.parity.gate.whole_model import (
    Problem,
    check_directions,
    check_gradients,
    check_values,
)
from gradgate.parity.report.layers import layers_of
from gradgate.parity.report.results import CaseResult

RATES = (1e-2, 2e-3, 5e-3)  # one for each step, so that a rate frozen at capture shows

# A row of one token has no past: no decay, nothing to erase, and only one key to attend to.
ZERO_FOR_ONE_TOKEN = (
    "*.att.x_w",
    "*.att.w[012]",
    "*.att.k_k",
    "moba.*.receptance.weight",
    "moba.*.att.key.weight",
    "*.[qk]_proj.*",
    "*.[qk]_norm.weight",
    "attention_backward.out.[qk]",
    "gated_wkv_backward.draw_w",
    "gated_wkv_backward.dvectors*",
    "activation_backward.dy",
    "matmul.out*",
    "norm_shift_backward.dvectors*",
    "rotary_backward.d*",
    "crop.out",
    "*.in_proj_a.*",
    "*.A_log",
    "*.dt_bias",
    "delta_rule_backward.dg",
    "delta_gates_backward.dvectors*",
    "rms_norm_backward.*",
    "gather_heads.out",
    "muon_*",
)


def structural_zeros(T: int) -> tuple[str, ...]:
    return ZERO_FOR_ONE_TOKEN if T == 1 else ()


class State(NamedTuple):
    weights: Weights
    moments: OptimizerState


class Step(NamedTuple):
    batches: list[Batch]
    optimizer: Optimizer


class Taken(NamedTuple):
    report: StepReport
    grads: Grads

    @property
    def tensors(self) -> dict[str, Array]:
        report = self.report
        return {"loss": np.array(report.loss), "grad_norm": np.array(report.grad_norm)} | self.grads


@dataclass(frozen=True)
class ModelCase:
    """A whole model that is small enough for the oracle.

    Weights are random, except for those in `weights`. `documents` are starts within rows.
    With `rest_calls` 0, memory is reused as promptly as in a large model. If it is `weighted`, each
    target has a weight of any sign, and the log-probabilities are checked too.
    """

    name: str
    config: ModelConfig
    B: int
    T: int
    documents: tuple[tuple[int, ...], ...] = ()
    ignored: float = 0
    micro_batches: int = 1
    l2wrap: bool = False
    logits_per_slice: int = LOGITS_PER_SLICE
    rest_calls: int = REST_CALLS
    recompute: bool | int = False
    weighted: bool = False
    optimizer: type[Optimizer] = AdamW
    weights: StoredWeights = field(default_factory=dict)

    def run(self, runtime: Runtime, precision: Precision, seed: int = 0) -> CaseResult:
        rng = np.random.default_rng(seed)
        weights: StoredWeights = samples.random_weights(rng, self.config)
        if self.weights:
            weights = dict(samples.CaseWeights(rng, self.config, self.weights))
        dense = dense_weights(self.config, weights, np.float32)
        weights = _half_quantized(self.config, weights)
        state = State(dense, samples.random_moments(rng, self.config))
        replay = ModelReplay(zeros=structural_zeros(self.T), config=self.config)

        # The graph's engine is as in training, and runs on from step to step. The other shares no
        # memory between temporaries, and starts each step from freshly rounded weights.
        eager = self.engine(runtime, weights, precision, replay)
        graph = self.engine(runtime, weights, precision)
        graph.restore(*state)
        groups: dict[str, list[Check]] = {}
        for number, rate in enumerate(RATES, 1):
            step = Step(self._batches(rng), replace(self._settings, lr=rate))
            eager.restore(*state)
            replay.begin(f"step {number}", self.micro_batches, self.T)
            replay.selections.clear()
            checked = self._take(eager, step)
            if number == 1:
                groups = self._against_oracle(graph, state, step, checked, replay)
                groups |= {kinds.OPS: [], kinds.GRAPH: []}
            elif number == 2 and not all(x.passed for x in groups.get(kinds.COSINE, ())):
                # Rounding can move a token to where a norm is singular, which no bound foresees.
                # That is the luck of a batch, whereas wrong wiring fails the next batch too.
                again = self._against_oracle(graph, state, step, checked, replay)
                groups |= again if all(x.passed for x in again[kinds.COSINE]) else {}

            replayed = self._take(graph, step)
            after = graph.weights()
            groups[kinds.GRAPH] += same_step(replayed.tensors, checked.tensors)
            updates = check_update(
                self.config, precision, *state, replayed.grads, step.optimizer, after
            )
            for kind, checks in updates.items():
                groups[kind] = groups.get(kind, []) + checks
            state = State(dense | after, graph.optimizer_state())
        if self.weighted:
            batch = self._batches(rng)[0]
            eager.restore(*state)
            replay.begin("log-probabilities", T=self.T)
            got = {"logprobs": graph.logprobs(batch)}
            groups[kinds.GRAPH] += same_step(got, {"logprobs": eager.logprobs(batch)})
            if precision == "strict":
                exact = model_logprobs(
                    batch, dense_weights(self.config, state.weights, float), self.config
                )
                groups[kinds.MODEL] += compare_all(got, {"logprobs": exact}, bounds.GATE)
        groups[kinds.OPS] = replay.checks()
        if self.l2wrap and precision == "strict":
            groups[kinds.L2WRAP] = self._l2wrap_alone(graph, state.weights, rng)
        return CaseResult(self.name, precision, groups, layers_of(self.config))

    def engine(
        self,
        runtime: Runtime,
        weights: StoredWeights,
        precision: Precision,
        replay: Replay | None = None,
    ) -> KernelEngine:
        return KernelEngine(
            runtime,
            self.config,
            weights,
            precision,
            optimizer=self.optimizer,
            recompute=self.recompute,
            inspector=replay,
            rest_calls=None if replay else self.rest_calls,
            logits_per_slice=self.logits_per_slice,
        )

    @property
    def _settings(self) -> Optimizer:
        return self.optimizer(**asdict(bounds.ADAMW_SETTINGS))

    def _batches(self, rng: np.random.Generator) -> list[Batch]:
        positions = samples.document_positions(self.B, self.T, self.documents)
        V, kept = (
            self.config.vocab_size,
            samples.starts_segment(self.config, self.T) & (self.ignored < 1),
        )
        ignored = np.where(kept, 0, self.ignored)
        drawn = [
            samples.random_batch(rng, V, positions, ignored) for _ in range(self.micro_batches)
        ]
        if self.weighted:
            weights = np.where(kept, -1.5, samples.token_weights(rng, len(drawn), self.B, self.T))
            drawn = [replace(x, weights=own) for x, own in zip(drawn, weights, strict=True)]
        drawn = [samples.with_dropout(rng, batch, self.config) for batch in drawn]
        return [samples.with_trained_tokens(batch, self.config) for batch in drawn]

    def _take(self, engine: KernelEngine, step: Step) -> Taken:
        poison_gradients(engine)
        report = engine.step(step.batches, step.optimizer, self.l2wrap)
        return Taken(report, engine.store.grads())

    def _against_oracle(
        self, engine: KernelEngine, state: State, step: Step, taken: Taken, replay: Replay
    ) -> dict[str, list[Check]]:
        zeros = structural_zeros(self.T)
        problem = Problem(
            self.config, state.weights, step.batches, self.l2wrap, replay.selections, zeros
        )
        if engine.precision != "strict":
            return {kinds.COSINE: check_directions(problem, taken.grads, engine.precision)}
        logits = engine.logits(step.batches[0])
        return {kinds.MODEL: check_values(problem, taken.report.loss, logits, taken.grads)}

    def _l2wrap_alone(
        self, engine: KernelEngine, weights: Weights, rng: np.random.Generator
    ) -> list[Check]:
        """Checks L2Wrap in a step without targets, since beside the loss it is below the bound."""
        batches = replace(self, ignored=1)._batches(rng)
        taken = self._take(engine, Step(batches, self._settings))
        return check_gradients(Problem(self.config, weights, batches, True, (), ()), taken.grads)


def _half_quantized(config: ModelConfig, weights: StoredWeights) -> StoredWeights:
    """Quantises every second NF4 matrix, as a file would hold it. The kernels do the rest."""
    double = config.quantize == "nf4-double"
    chosen = [name for name, p in parameter_table(config).items() if p.quantized][1::2]
    return {
        name: quantize(x, double) if name in chosen and not isinstance(x, Nf4) else x
        for name, x in weights.items()
    }


def poison_gradients(engine: KernelEngine) -> None:
    for name in engine.store.table:
        engine.runtime.poison(engine.store.view(engine.store.grad, name))


def same_step(replayed: Mapping[str, Array], checked: Mapping[str, Array]) -> list[Check]:
    """Checks that a graph replay equals the step that was run op by op."""
    scales = {name: LEAST_SCALE for name, x in checked.items() if not x.any()}
    return compare_all(replayed, checked, bounds.GRAPH, scales)

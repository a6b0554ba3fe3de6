"""Audits as cases of the gate: of a model on real data, and of a saved call once more."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from gradgate.gpu.engine import KernelEngine
from gradgate.gpu.graph.program import Call, Program
from gradgate.gpu.graph.programs import run_once
from gradgate.gpu.runtimes.base import Runtime
from gradgate.oracle.model import dense_weights
from gradgate.oracle.spec.batch import Batch
from gradgate.oracle.spec.config import ModelConfig, Precision
from gradgate.oracle.spec.nf4 import StoredWeights
from gradgate.parity import samples
from gradgate.parity.audit.saved import SavedCase
from gradgate.parity.audit.step import Audit
from gradgate.parity.compare import bounds, kinds
from gradgate.parity.compare.metric import Check
from gradgate.parity.gate.cases.model import poison_gradients
from gradgate.parity.gate.locations import Location
from gradgate.parity.gate.snapshot import ANY_ZERO
from gradgate.parity.gate.watching import Watched
from gradgate.parity.gate.whole_model import Problem, check_values
from gradgate.parity.report.layers import layers_of
from gradgate.parity.report.results import CaseResult


@dataclass(frozen=True)
class RealCase:
    """A model's own weights on real tokens. A step on `batch` is audited in every layer.

    In `strict`, the loss, the logits and every gradient on the batch `whole` are compared with the
    oracle's, if there is one. Weights that are still all zero are redrawn.
    """

    name: str
    config: ModelConfig
    weights: StoredWeights
    batch: Batch
    whole: Batch | None

    def run(self, runtime: Runtime, precision: Precision, seed: int = 0) -> CaseResult:
        config, groups = self.config, dict[str, list[Check]]()
        weights = samples.CaseWeights(rng := np.random.default_rng(seed), config, self.weights)
        engine = KernelEngine(runtime, config, weights, precision, recompute=True)
        if self.whole and precision == "strict":
            whole = samples.with_dropout(rng, self.whole, config)
            groups[kinds.MODEL] = self._against_oracle(engine, weights, whole)
        poison_gradients(engine)
        engine.auditor = audit = Audit(config, "step 1", seed=seed)
        engine.step(
            [samples.with_dropout(rng, self.batch, config)], bounds.ADAMW_SETTINGS, config.l2wrap
        )
        return CaseResult(self.name, precision, groups | audit.groups(), layers_of(config))

    def _against_oracle(
        self, engine: KernelEngine, weights: StoredWeights, batch: Batch
    ) -> list[Check]:
        selections = []

        def note_selections(program: Program) -> None:
            for call in program.calls:
                call.run(program.runtime)
                is_choice = (call.name, call.phase) == ("moba_select", "forward")
                if is_choice and (selected := call.results["out"]):
                    selections.append(program.runtime.download(selected))

        poison_gradients(engine)
        engine.inspector = note_selections
        loss, grads = engine.loss_and_grads(batch)
        engine.inspector = None
        dense = dense_weights(self.config, weights, np.float32)
        problem = Problem(self.config, dense, [batch], False, selections, ANY_ZERO)
        return check_values(problem, loss, engine.logits(batch), grads)


@dataclass(frozen=True)
class RepeatedCase:
    """Makes a saved call again, and checks the same sample. Run it `Forced` as it was."""

    name: str
    saved: SavedCase

    def run(self, runtime: Runtime, precision: Precision, seed: int = 0) -> CaseResult:
        run_once(self.saved.program(runtime), audit := _LastCall(self.saved))
        return CaseResult(self.name, precision, audit.groups())


class _LastCall(Audit):
    def __init__(self, saved: SavedCase) -> None:
        super().__init__(None, "")
        assert saved.sample
        self._sample, self._sampled = saved.sample, saved.sample.kinds

    def _wanted(self, calls: Sequence[Call], placed: Sequence[Location]) -> Iterator[bool]:
        return (call is calls[-1] for call in calls)

    def _focus(self, watched: Watched) -> None:
        watched.sample, watched.outliers = self._sample, True

"""The gate for generation: a row fed in pieces through the key/value cache."""

from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from gradgate.gpu.engine import KernelEngine
from gradgate.gpu.runtimes.base import Runtime
from gradgate.oracle.model import dense_weights, model_logits
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.batch import Batch
from gradgate.oracle.spec.config import ModelConfig, Precision
from gradgate.parity import samples
from gradgate.parity.compare import bounds, kinds
from gradgate.parity.compare.metric import compare_all
from gradgate.parity.gate.cases.model import same_step
from gradgate.parity.gate.model_replay import ModelReplay
from gradgate.parity.gate.replay import Replay
from gradgate.parity.report.results import CaseResult


@dataclass(frozen=True)
class DecodeCase:
    """Feeds a row in `pieces` of that many tokens. The oracle sees the row so far at once."""

    name: str
    config: ModelConfig
    pieces: tuple[int, ...]

    def run(self, runtime: Runtime, precision: Precision, seed: int = 0) -> CaseResult:
        rng, config, replay = np.random.default_rng(seed), self.config, ModelReplay()
        weights, ends = samples.random_weights(rng, config), list(accumulate(self.pieces))
        ids = rng.integers(config.vocab_size, size=ends[-1])

        def fed(inspector: Replay | None) -> dict[str, Array]:
            engine = KernelEngine(runtime, config, weights, precision, inspector=inspector)
            decoder = engine.decoder(ids.size)
            pieces = zip(ends, np.split(ids, ends[:-1]), strict=True)
            return {f"logits[{end - 1}]": decoder.feed(piece.tolist()) for end, piece in pieces}

        checked = fed(replay)
        groups = {kinds.OPS: replay.checks(), kinds.GRAPH: same_step(fed(None), checked)}
        if precision == "strict":
            dense = dense_weights(config, weights, np.float64)
            rows = {f"logits[{end - 1}]": Batch.of(config.vocab_size, [ids[:end]]) for end in ends}
            expected = {name: model_logits(x, dense, config)[0, -1] for name, x in rows.items()}
            groups = {kinds.MODEL: compare_all(checked, expected, bounds.GATE)} | groups
        return CaseResult(self.name, precision, groups)

"""The gate for generation: several sequences through a decoder, against one pass over each."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from gradgate.gpu.engine import KernelEngine
from gradgate.gpu.runtimes.base import Runtime
from gradgate.oracle.model import dense_weights, model_logits
from gradgate.oracle.ops.cross_entropy import cross_entropy_forward
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.batch import Batch
from gradgate.oracle.spec.config import ModelConfig, Precision
from gradgate.oracle.spec.decoder import Decoder
from gradgate.oracle.spec.sampling import Sampling
from gradgate.parity import samples
from gradgate.parity.compare import bounds, kinds
from gradgate.parity.compare.metric import compare_all
from gradgate.parity.gate.cases.model import same_step
from gradgate.parity.gate.model_replay import ModelReplay
from gradgate.parity.gate.replay import Replay
from gradgate.parity.report.results import CaseResult

SAMPLING = Sampling(temperature=1.5, top_p=0.9, repetition_penalty=1.1)


@dataclass(frozen=True)
class DecodeCase:
    """Feeds a prompt in `pieces` of that many tokens beside a shorter one, and samples after both.

    Then the first is forked, and the second's slot goes to a prompt of one token. With `rows`, the
    last step has so many. The oracle takes each sequence, as it was sampled, in one pass.
    """

    name: str
    config: ModelConfig
    pieces: tuple[int, ...]
    rows: int = 3

    def run(self, runtime: Runtime, precision: Precision, seed: int = 0) -> CaseResult:
        config, replay = self.config, ModelReplay()
        weights = samples.random_weights(np.random.default_rng(seed), config)

        def decoded(inspector: Replay | None) -> tuple[dict[str, Array], dict[str, list[int]]]:
            engine = KernelEngine(runtime, config, weights, precision, inspector=inspector)
            found = list(self._results(engine.decoder(self.rows), np.random.default_rng(seed)))
            return {name: x for name, x, _ in found}, {name: ids for name, _, ids in found}

        checked, sequences = decoded(replay)
        groups = {kinds.OPS: replay.checks(), kinds.GRAPH: same_step(decoded(None)[0], checked)}
        if precision == "strict":
            dense = dense_weights(config, weights, np.float64)

            def logits_after(ids: list[int]) -> Array:
                return model_logits(Batch.of(config.vocab_size, [ids]), dense, config)[0, -1:]

            expected = {}
            for name, (*ids, last) in sequences.items():
                logits = logits_after(ids)
                logprob = -cross_entropy_forward(logits, np.array([last]))
                expected[name] = logits[0] if name.startswith("logits") else logprob
            groups = {kinds.MODEL: compare_all(checked, expected, bounds.GATE)} | groups
        return CaseResult(self.name, precision, groups)

    def _results(
        self, decoder: Decoder, rng: np.random.Generator
    ) -> Iterator[tuple[str, Array, list[int]]]:
        """Each result's name and value, and the sequence up to the token that it led to."""

        def tokens(count: int) -> list[int]:
            return list(rng.integers(self.config.vocab_size, size=count))

        def begin(slot: int) -> None:
            decoder.begin(slot, int(rng.integers(2**63)), decoder.ids(slot))

        decoder.use(SAMPLING)
        for count in self.pieces:
            decoder.feed({1: tokens(count), 0: tokens(count - 1)})
        for slot in (0, 1):
            begin(slot)
        for slot, sampled in decoder.sample({0: 1, 1: 2}).items():
            ids = list(decoder.ids(slot))
            yield f"logprob[slot {slot}]", np.array(sampled.logprobs[-1:]), ids
        decoder.clear(0)
        decoder.feed({0: tokens(1)})
        for slot in range(2, self.rows):
            decoder.fork(1, slot)
        decoder.feed({2: tokens(2)})
        for slot in range(self.rows):
            begin(slot)
        decoder.sample(dict.fromkeys(range(self.rows), 1))
        for slot, logits in enumerate(decoder.logits()[:4]):
            yield f"logits[slot {slot}]", logits, list(decoder.ids(slot))

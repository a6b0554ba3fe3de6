"""The benchmark's workloads of generation: one more token of many rows, and a prompt."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gradgate.gpu.decoding.decoder import KernelDecoder
from gradgate.gpu.engine import KernelEngine
from gradgate.gpu.graph.program import Program
from gradgate.gpu.runtimes.base import Runtime
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.config import ModelConfig, Precision
from gradgate.oracle.spec.families import stored_config
from gradgate.oracle.spec.layers import Attention, TimeMix
from gradgate.oracle.spec.parameters import parameter_table
from gradgate.oracle.spec.sampling import Sampling
from gradgate.parity import samples
from gradgate.parity.bench.floors import Work
from gradgate.parity.bench.gated import Gated
from gradgate.parity.bench.launch_peer import WARM_UPS
from gradgate.parity.compare import kinds
from gradgate.parity.compare.sampling import WHOLE_ROWS
from gradgate.parity.gate.cases.model import same_step
from gradgate.parity.gate.model_replay import ModelReplay
from gradgate.parity.report.results import CaseResult

SAMPLING = Sampling(temperature=0.8, top_p=0.95)
STEPS_AT_ONCE = 8  # between two waits of the host, as when generating


class Prompts(NamedTuple):
    """B random prompts of T tokens."""

    name: str
    config: ModelConfig
    B: int
    T: int


@dataclass(frozen=True)
class DecodeWorkload:
    """One token for each of B rows, sampling included. The median timed step follows T tokens."""

    case: Prompts
    steps: int
    precisions: tuple[Precision, ...] = ("fast",)
    peers: tuple[str, ...] = ()

    def gate_apart(self, runtime: Runtime, precision: Precision) -> list[CaseResult]:
        return []

    def gate(self, runtime: Runtime, precision: Precision) -> Gated:
        B, early = self.case.B, STEPS_AT_ONCE * (WARM_UPS + self.steps // 2)
        decoder, _, result = self._checked(runtime, precision, self.case.T - early)
        most = dict.fromkeys(range(B), STEPS_AT_ONCE)

        def step() -> bool:
            return all(len(x.ids) == STEPS_AT_ONCE for x in decoder.sample(most).values())

        return Gated([result], decoder.last_program, step, B, STEPS_AT_ONCE, stands_alone=False)

    def work(self, program: Program) -> Work:
        """The weights and the cache read once, the states read and written, and the matmuls."""
        (_, config, B, T), size = self.case, program.real.itemsize
        weights = sum(self._matrices().values())
        kv = sum(2 * T * x.kv_heads * x.head_size for x in config.mixers(Attention))
        states = sum(math.prod(x.state_shape) for x in config.mixers(TimeMix))
        return Work(2 * B * weights, size * (weights + B * kv) + 2 * 4 * B * states)

    def peer_spec(self) -> dict[str, Any]:
        (_, config, B, T), how = self.case, SAMPLING
        spec = {"kind": "decode", "B": B, "T": T, "steps": self.steps}
        sampling = {"temperature": how.temperature, "top_p": how.top_p}
        return spec | sampling | {"config": stored_config(config)[1]}

    def _matrices(self) -> dict[str, int]:
        """The size of each matrix that a token is multiplied by."""
        config = self.case.config
        table = parameter_table(config).values()
        only_looked_up = None if config.is_tied else config.embedding
        return {
            x.name: math.prod(x.shape) for x in table if x.is_matrix and x.name != only_looked_up
        }

    def _checked(
        self, runtime: Runtime, precision: Precision, length: int
    ) -> tuple[KernelDecoder, Array, CaseResult]:
        """Checks the prompts and a step op by op, and then their graphs against that."""
        (name, config, B, T), rng = self.case, np.random.default_rng(0)
        runtime.tunes = False  # as when generating
        engine = KernelEngine(runtime, config, samples.CaseWeights(rng, config, {}), precision)
        decoder, replay = engine.decoder(B), ModelReplay(WHOLE_ROWS)
        decoder.use(SAMPLING)
        decoder.reserve(B * (2 * T - length), 2 * T - length)
        prompts, logits = rng.integers(config.vocab_size, size=(B, length)), []
        for decoder.inspector in (replay, None):
            _first_tokens(decoder, prompts)
            logits.append({"logits": decoder.logits()})
        groups = {kinds.OPS: replay.checks(), kinds.GRAPH: same_step(logits[1], logits[0])}
        return decoder, prompts, CaseResult(name, precision, groups)


@dataclass(frozen=True)
class PromptWorkload(DecodeWorkload):
    """From the prompts to the first token after each."""

    def gate(self, runtime: Runtime, precision: Precision) -> Gated:
        decoder, prompts, result = self._checked(runtime, precision, self.case.T)

        def step() -> bool:
            _first_tokens(decoder, prompts)  # which raises if the logits are not finite
            return True

        return Gated([result], decoder.last_program, step, prompts.size, stands_alone=False)

    def work(self, program: Program) -> Work:
        (_, config, B, T), sizes = self.case, self._matrices()
        head, pairs = sizes.pop(config.head), T * (T + 1) // 2
        attention = sum(2 * pairs * x.o.inputs for x in config.mixers(Attention))
        return Work(2 * B * (T * sum(sizes.values()) + attention + head))


def _first_tokens(decoder: KernelDecoder, prompts: Array) -> None:
    slots = range(len(prompts))
    for slot in slots:
        decoder.clear(slot)
    decoder.feed(dict(enumerate(prompts)))
    for slot in slots:
        decoder.begin(slot, slot, decoder.ids(slot))
    decoder.sample(dict.fromkeys(slots, 1))

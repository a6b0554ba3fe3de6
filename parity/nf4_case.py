"""NF4 by itself: encoding, double quantisation and decoding of blocks that no random model has."""

from dataclasses import dataclass

import numpy as np

from gpu.program import Program
from gpu.programs import run_once
from gpu.quantized import QuantizedMatrices
from gpu.runtimes.base import Runtime
from oracle.spec.config import Precision
from oracle.spec.nf4 import BLOCK, NF4_VALUES
from oracle.spec.parameters import Parameter
from parity import results
from parity.replay import Replay


@dataclass(frozen=True)
class Nf4Case:
    name: str
    shape: tuple[int, int]

    def run(self, runtime: Runtime, precision: Precision, seed: int = 0) -> results.CaseResult:
        weight = np.random.default_rng(seed).normal(size=self.shape).astype(np.float32)
        zeros, constant, outlier, midpoints = weight.reshape(-1)[: 4 * BLOCK].reshape(4, BLOCK)
        zeros[:], constant[:], outlier[9] = 0, 0.3, -20
        midpoints[:] = np.resize([1, *(NF4_VALUES[:-1] + NF4_VALUES[1:]) / 2], BLOCK)

        p, replay = Program(runtime, precision), Replay()
        matrices = QuantizedMatrices(runtime, [Parameter(self.name, self.shape)])
        run_once(matrices.encoding(self.name, weight.astype(p.real), double=True), replay)
        matrices.decode(p, self.name, p.empty(*self.shape))
        run_once(p, replay)
        return results.CaseResult(self.name, precision, {results.OPS: replay.checks()})

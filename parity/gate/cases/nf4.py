"""NF4 by itself: encoding, double quantisation and decoding of blocks that no random model has."""

from dataclasses import dataclass

import numpy as np

from gradgate.gpu.graph.program import Program
from gradgate.gpu.graph.programs import run_once
from gradgate.gpu.ops.nf4 import nf4_encode
from gradgate.gpu.runtimes.base import Runtime
from gradgate.gpu.tensor import FLOAT32, UINT8
from gradgate.gpu.weights.quantized import QuantizedMatrices
from gradgate.oracle.spec.config import Precision
from gradgate.oracle.spec.nf4 import BLOCK, NF4_VALUES
from gradgate.oracle.spec.parameters import Parameter
from gradgate.parity.compare import bounds, kinds
from gradgate.parity.compare.metric import Check, Origin
from gradgate.parity.gate.replay import Replay
from gradgate.parity.report.results import CaseResult


@dataclass(frozen=True)
class Nf4Case:
    name: str
    shape: tuple[int, int]

    def run(self, runtime: Runtime, precision: Precision, seed: int = 0) -> CaseResult:
        weight = np.random.default_rng(seed).normal(size=self.shape).astype(np.float32)
        zeros, constant, outlier, midpoints = weight.reshape(-1)[: 4 * BLOCK].reshape(4, BLOCK)
        zeros[:], constant[:], outlier[9] = 0, 0.3, -20
        midpoints[:] = np.resize([1, *(NF4_VALUES[:-1] + NF4_VALUES[1:]) / 2], BLOCK)

        p, replay = Program(runtime, precision), Replay()
        matrices = QuantizedMatrices(runtime, [Parameter(self.name, self.shape)])
        run_once(matrices.encoding(self.name, weight.astype(p.real), double=True), replay)
        matrices.decode(p, self.name, p.empty(*self.shape))
        run_once(p, replay)
        checks = [*replay.checks(), _nan_is_kept(runtime, precision)]
        return CaseResult(self.name, precision, {kinds.OPS: checks})


def _nan_is_kept(runtime: Runtime, precision: Precision) -> Check:
    """A damaged weight must not turn into a plausible one. No reference can say so: NaN fails."""
    p, weight = Program(runtime, precision), np.ones((1, BLOCK))
    weight[0, 9] = np.nan
    packed, scales = runtime.zeros((1, BLOCK // 2), UINT8), runtime.zeros((1,), FLOAT32)
    values = runtime.tensor(NF4_VALUES, FLOAT32)
    nf4_encode(p, runtime.tensor(weight, p.real), values, packed, scales)
    run_once(p)
    scale = runtime.download(scales)[0]
    error, detail = 0 if np.isnan(scale) else np.inf, f"a block with a NaN has the scale {scale}"
    return Check(
        "nf4_encode.nan", error, bounds.GATE, detail, origin=Origin("nf4_encode", 0, "loading")
    )

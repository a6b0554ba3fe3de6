"""Checks of cross-entropy with L2Wrap."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.random import Generator

from gradgate.gpu.graph.program import Program
from gradgate.gpu.ops import cross_entropy as gpu
from gradgate.gpu.ops.cross_entropy import KEPT_BYTES
from gradgate.gpu.tensor import FLOAT32, INT32, Tensor
from gradgate.oracle.ops.cross_entropy import (
    cross_entropy_backward,
    cross_entropy_forward,
    l2wrap_backward,
)
from gradgate.oracle.ops.soft_cap import soft_cap_backward, soft_cap_forward
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.batch import IGNORED
from gradgate.parity.compare import bounds
from gradgate.parity.compare.metric import Check
from gradgate.parity.samples import (
    HUGE,
    document_positions,
    random_batch,
    spread,
    token_weights,
    uniform,
)
from gradgate.parity.spec.bug import Bug, Kind
from gradgate.parity.spec.case import OpCase
from gradgate.parity.spec.differences import Arrays, check_slopes
from gradgate.parity.spec.reference import Expected, expected, reference
from gradgate.parity.spec.strategies import Draw
from gradgate.parity.spec.subject import Inputs, LastRow, Maker, OpSubject, Uploads

AXIS_NAMES = {"logits": ("tokens", "logit"), "out": ("tokens", "")}


def _drift(x: Mapping[str, Any]) -> dict[str, Array]:
    """Where p is nearly 1, the loss and 1 - p are as small as the error of the softmax's sum."""
    weights = (x["targets"] >= 0) * (1 if x["token_weights"] is None else x["token_weights"])
    error = np.abs(x["loss_scales"][0] * weights)[:, None] * bounds.REGROUPED / bounds.MARGIN
    return {"out": error, "logits": error}


@reference({"targets": "S", "token_weights": "S", "loss_scales": "_", "*": "S _"}, drift=_drift)
def cross_entropy(
    logits: Array,
    targets: Array,
    loss_scales: Array,
    V: int,
    token_weights: Array | None,
    cap: float | None,
) -> Expected:
    (per_target, l2wrap), real = loss_scales, soft_cap_forward(logits[:, :V], cap or 0)
    weights = per_target * (1 if token_weights is None else token_weights)
    dlogits = cross_entropy_backward(weights, real, targets) + l2wrap_backward(l2wrap, real)
    dlogits = soft_cap_backward(dlogits, real, cap or 0)
    return {
        "out": (weights * cross_entropy_forward(real, targets))[:, None],
        "logits": np.pad(dlogits, ((0, 0), (0, logits.shape[1] - V))),
    }


@dataclass(frozen=True)
class LossCase(OpCase):
    """Cross-entropy with L2Wrap as heavy as the loss; at its usual strength it is below the bound.

    Logits are large, and so coarse that the largest is often tied. The padding is larger still.
    """

    V: int = 64
    cap: float = 0

    def record(self, p: Program, positions: Tensor, rng: Generator) -> None:
        logits = np.round(uniform(rng, (self.B, self.T, self.V + -self.V % 64), 60, 120) * 2) / 2
        logits[0, 0, self.V - 2 : self.V] = 125  # tied neighbours
        logits[..., self.V :] = 130
        batch = random_batch(rng, self.V, document_positions(self.B, self.T), ignored=0.3)
        targets = p.runtime.tensor(batch.targets.ravel(), INT32)
        weights = p.runtime.tensor([0.25, 0.002], FLOAT32)
        gpu.cross_entropy(p, self.upload(p, logits), targets, weights, self.V, cap=self.cap)


@dataclass(frozen=True)
class LearntCase(OpCase):
    """Each target leads one rival by a little, so no miss with a gradient near 1 hides the rest."""

    V: int = 64

    def record(self, p: Program, positions: Tensor, rng: Generator) -> None:
        rows = np.arange(self.B * self.T)
        logits, targets = spread(rng, (len(rows), self.V)), rng.integers(self.V, size=len(rows))
        logits[rows, targets], logits[rows, targets - 1] = 20, uniform(rng, rows.shape, 19, 20)
        ids, scales = p.runtime.tensor(targets, INT32), p.runtime.tensor([1, 0], FLOAT32)
        gpu.cross_entropy(p, self.upload(p, logits), ids, scales, self.V)


@dataclass(frozen=True)
class HighIdsCase(OpCase):
    """Weighted targets among the last of V tokens, which also have the largest logits.

    The logits lie round each of the `centres` in turn.
    """

    V: int = 64
    centres: tuple[float, ...] = (0, -200, HUGE)

    def record(self, p: Program, positions: Tensor, rng: Generator) -> None:
        rows = self.B * self.T
        for centre in self.centres:
            logits = spread(rng, (rows, self.V), max(abs(centre) / 100, 2)) + centre
            logits[:, -100:] += max(abs(centre) / 100, 10)
            targets = p.runtime.tensor(self.V - 1 - 41 * np.arange(rows), INT32)
            scales = p.runtime.tensor([1, 100 / (abs(centre) + 10)], FLOAT32)
            weights = p.runtime.tensor(uniform(rng, (rows,), 50, 100), FLOAT32)
            gpu.cross_entropy(p, self.upload(p, logits), targets, scales, self.V, weights)


class CrossEntropy(OpSubject):
    def strategy(self, draw: Draw) -> Inputs:
        most = draw.choice((80, 4200, 33_000, 75_000))
        rows, V = draw.size(5), draw.size(most, 8, 512, 2048, 8192, KEPT_BYTES // 4)
        logits = draw.values(rows, V + -V % draw.choice((8, 64)), odds=2)
        if draw.one_in(4):  # the largest is tied
            logits = np.round(logits)
        weights = np.array([draw.choice((1, 1 / 4096)), draw.choice((0, 0.01))], np.float32)
        x = {"logits": logits, "targets": draw.targets(V, rows), "weights": weights, "V": V}
        x["cap"] = draw.choice((0.0, 0.0, 30.0, 2.0))
        return x | ({"token_weights": token_weights(draw.rng, rows)} if draw.one_in(2) else {})

    def examples(self, make: Maker, C: int) -> list[Inputs]:
        logits = make.rows(C + -C % 8, low=-8, high=8)
        targets = (C - 1 - np.arange(make.T)).view(LastRow)
        x = {"logits": logits, "targets": targets, "weights": np.array([1, 0.125]), "V": C}
        return [x | {"token_weights": make.rows()}, x]

    def record(self, p: Program, up: Uploads, x: Inputs) -> None:
        targets = up.indices("targets", x["V"], least=IGNORED)
        scales, weights = up.float32("weights"), up.float32("token_weights")
        gpu.cross_entropy(p, up.real("logits"), targets, scales, x["V"], weights, x.get("cap", 0.0))

    def differences(self, x: Inputs) -> list[Check]:
        """Leaves out L2Wrap, which exists only in the backward pass."""

        def losses(inputs: Arrays) -> Array:
            return expected("cross_entropy", inputs)["out"]

        x = {**x, "weights": x["weights"] * [1, 0]}
        return check_slopes(losses, x, {"logits": expected("cross_entropy", x)["logits"]})


CASES = [
    LossCase("loss-l2wrap", B=2, T=5, V=20_011),
    LossCase("loss-long", B=1, T=4, V=70_003),  # more than shared memory keeps
    LossCase("loss-peaked", B=1, T=259, V=70),  # a few tokens share most of the probability
    LossCase("loss-capped", B=1, T=4, V=70_003, cap=90),
    LearntCase("loss-learnt", B=1, T=75),
    HighIdsCase("loss-high-ids", B=1, T=3, V=262_208),  # Gemma 3's vocabulary
]
SUBJECTS = {"cross-entropy": CrossEntropy()}

bug = partial(Bug.of, file="kernels/cross_entropy.cu", case="loss-l2wrap", op="cross_entropy")
BUGS = [
    bug("loss-negative-weights-dropped", Kind.MASK, "? token_weights[blockIdx.x]",
        "? fmaxf(token_weights[blockIdx.x], 0)", case="qwen3-weighted"),
    bug("loss-zero-weight-is-one", Kind.MASK, "(token_weights ?",
        "(token_weights && token_weights[blockIdx.x] ?", case="qwen3-weighted"),
    bug("loss-never-ends", Kind.ENDLESS, "WIDTH <= V; start += step",
        "WIDTH <= V; start += step * blockIdx.x", check="launch"),
    bug("loss-target-not-capped", Kind.TERM, "row.capped(get(row.logits + target))",
        "get(row.logits + target)", case="loss-capped"),
]  # fmt: skip

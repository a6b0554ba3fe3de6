"""The ops around the layers: look-ups, products, the loss, 4-bit weights and the update."""

from collections.abc import Mapping
from typing import ClassVar

import numpy as np

from gradgate.gpu.graph.program import Program
from gradgate.gpu.graph.programs import run_once
from gradgate.gpu.ops.adamw import (
    SEGMENT,
    Optimised,
    adamw_decide,
    adamw_measure,
    adamw_update,
    settings_of,
)
from gradgate.gpu.ops.cross_entropy import KEPT_BYTES, cross_entropy
from gradgate.gpu.ops.embedding import PIECE, SORTERS, embedding_backward, embedding_forward
from gradgate.gpu.ops.matmul import SHORTEST_SPLIT_SIDE, SIDE, matmul
from gradgate.gpu.ops.nf4 import RUN
from gradgate.gpu.ops.pad import crop, pad
from gradgate.gpu.ops.reduce_partials import reduce_partials
from gradgate.gpu.runtimes.base import Runtime
from gradgate.gpu.tensor import FLOAT32, FLOAT64, INT32
from gradgate.gpu.weights.quantized import QuantizedMatrices
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.batch import IGNORED
from gradgate.oracle.spec.config import AdamW, Precision
from gradgate.oracle.spec.nf4 import BLOCK, NEST
from gradgate.oracle.spec.parameters import Parameter
from gradgate.parity.compare import bounds
from gradgate.parity.compare.metric import Check
from gradgate.parity.fuzz.dice import Dice
from gradgate.parity.fuzz.differences import Arrays, check_slopes
from gradgate.parity.fuzz.op_subject import ANY_ZERO, OpSubject, Uploads, expected, replayed
from gradgate.parity.fuzz.trial import Groups, Inputs
from gradgate.parity.gate.cases import PRECISIONS
from gradgate.parity.gate.replay import Replay


class Embedding(OpSubject):
    op = "embedding"
    upstream: ClassVar[Mapping[str, str]] = {"out": "dy"}
    gradients: ClassVar[Mapping[str, str]] = {"table": "dtable"}

    def draw(self, dice: Dice) -> Inputs:
        rows, V, C = dice.size(40), dice.size(40), dice.size(1100, 128, 512, step=4)
        if dice.one_in(4):  # several blocks sort, and a token's rows fill whole pieces
            rows, V, C = dice.size(4200, PIECE, 256, SORTERS), dice.size(1100, SORTERS), 4
        x = {name: dice.values(V, C) for name in ("table", "dtable")}
        x |= {"ids": dice.tokens(V, rows), "dy": dice.values(rows, C)}
        return x | {"accumulate": dice.one_in(2)}

    def record(self, p: Program, up: Uploads, x: Inputs) -> None:
        ids = up.indices("ids", min(len(x["table"]), len(x["dtable"])))
        embedding_forward(p, ids, up.real("table"))
        p.phase = "backward"
        embedding_backward(p, up.real("dy"), ids, up.float32("dtable"), x["accumulate"])


class CrossEntropy(OpSubject):
    def draw(self, dice: Dice) -> Inputs:
        most = dice.choice((80, 4200, 33_000, 75_000))
        rows, V = dice.size(5), dice.size(most, 8, 512, 2048, 8192, KEPT_BYTES // 4)
        logits = dice.values(rows, V + -V % dice.choice((8, 64)), odds=2)
        if dice.one_in(4):  # the largest is tied
            logits = np.round(logits)
        weights = np.array([dice.choice((1, 1 / 4096)), dice.choice((0, 0.01))], np.float32)
        return {"logits": logits, "targets": dice.targets(V, rows), "weights": weights, "V": V}

    def record(self, p: Program, up: Uploads, x: Inputs) -> None:
        targets = up.indices("targets", x["V"], least=IGNORED)
        cross_entropy(p, up.real("logits"), targets, up.float32("weights"), x["V"])

    def differences(self, x: Inputs) -> list[Check]:
        """Without L2Wrap, which exists only in the backward pass."""

        def losses(inputs: Arrays) -> Array:
            return expected("cross_entropy", inputs)["out"]

        x = {**x, "weights": x["weights"] * [1, 0]}
        return check_slopes(losses, x, {"logits": expected("cross_entropy", x)["logits"]})


class Matmul(OpSubject):
    def draw(self, dice: Dice) -> Inputs:
        m, n, k = (dice.size(300, 8, 64) for _ in range(3))
        if dice.one_in(3):  # `strict` splits these
            m, n, k = (SHORTEST_SPLIT_SIDE - 1 + dice.size(70, SIDE) for _ in range(3))
        stack, transpose_a, transpose_b = dice.choice([(), (3,)]), dice.one_in(2), dice.one_in(2)
        return {
            "a": dice.values(*stack, *((k, m) if transpose_a else (m, k))),
            "b": dice.values(*stack, *((n, k) if transpose_b else (k, n))),
            "transpose_a": transpose_a,
            "transpose_b": transpose_b,
            "to_gradient": dice.one_in(2),
        } | ({"add": dice.values(*stack, m, n)} if dice.one_in(2) else {})

    def record(self, p: Program, up: Uploads, x: Inputs) -> None:
        """A weight's gradient is float32, and is added to in place."""
        factors = up.real("a"), up.real("b"), x["transpose_a"], x["transpose_b"]
        if not x["to_gradient"]:
            matmul(p, *factors, add=up.real("add"))
            return
        shape, add = expected("matmul", x)["out"].shape, up.float32("add")
        matmul(p, *factors, add=add, out=add or p.empty(*shape, dtype=FLOAT32))


class Window(OpSubject):
    def draw(self, dice: Dice) -> Inputs:
        height, width = dice.size(40, 16), dice.size(40, 16)
        top, left, below, right = (dice.size(17) - 1 for _ in range(4))
        x = {name: dice.values(height, width) for name in ("part", "out")}
        x |= {"whole": dice.values(top + height + below, left + width + right)}
        scale = dice.choice((1.0, 2.0, 3**-0.5))
        return x | {"top": top, "left": left, "scale": scale, "accumulate": dice.one_in(2)}

    def record(self, p: Program, up: Uploads, x: Inputs) -> None:
        window = x["top"], x["left"], x["scale"]
        pad(p, up.real("part"), p.empty(*x["whole"].shape), *window)
        crop(p, up.float32("whole"), up.float32("out"), *window, x["accumulate"])


class SumStrips(OpSubject):
    def draw(self, dice: Dice) -> Inputs:
        strips, count = dice.size(600, 16, 128, 512), dice.size(100, 32)
        x = {"partial": dice.values(strips, count), "total": dice.values(count)}
        return x | {"accumulate": dice.one_in(2)}

    def record(self, p: Program, up: Uploads, x: Inputs) -> None:
        reduce_partials(p, up.float32("partial"), up.float32("total"), x["accumulate"])


class Update(OpSubject):
    def draw(self, dice: Dice) -> Inputs:
        segments = dice.size(200, 16, 64)
        adamw = AdamW(
            lr=bounds.ADAMW_SETTINGS.lr,
            beta2=dice.choice((0.99, 0.999)),
            eps=dice.choice((1e-8, 1e-18)),
            weight_decay=dice.choice((0.1, 0)),
            max_grad_norm=dice.choice((1, 1e6)),
        )
        m = dice.values(segments, SEGMENT, odds=3) / 1000
        groups = [dice.rng.choice(options, segments) for options in ([1, 2], [0, 1])]
        return {
            "weight": dice.between(-1, 1, segments, SEGMENT),
            "grad": dice.values(segments, SEGMENT, odds=2),
            "m": m,
            "v": m * m * dice.between(1, 4, *m.shape),  # a mean's square is below the mean square
            "groups": np.stack(groups, axis=1).astype(np.float32),
            "settings": np.array(settings_of(adamw, trained=1)),
            "updates": dice.choice((0, 1, 6, 100_000)),
        }

    def record(self, p: Program, up: Uploads, x: Inputs) -> None:
        runtime, grad = p.runtime, up.float32("grad")
        rounded = up.real("weight") if p.precision == "fast" else None
        state = Optimised(up.float32("weight"), up.float32("m"), up.float32("v"), rounded)
        settings = runtime.tensor(x["settings"].reshape(7), FLOAT64)
        shared = settings, runtime.tensor([x["updates"]], INT32), runtime.zeros((2,), FLOAT32)
        factors = adamw_decide(p, adamw_measure(p, grad), runtime.zeros((1,), FLOAT32), *shared)
        adamw_update(p, state, grad, up.float32("groups"), *shared, factors)


class Nf4:
    """Encoding is a program of its own, and there is no gradient."""

    precisions = PRECISIONS

    def draw(self, dice: Dice) -> Inputs:
        rows = dice.size(300, BLOCK // RUN, NEST)
        weight = dice.values(rows, dice.size(2 * BLOCK + RUN, BLOCK, step=RUN), odds=2)
        return {"weight": weight, "double": dice.one_in(2)}

    def check(self, runtime: Runtime, precision: Precision, inputs: Inputs) -> Groups:
        p, replay, weight = Program(runtime, precision), Replay(zeros=ANY_ZERO), inputs["weight"]
        matrices = QuantizedMatrices(runtime, [Parameter("weight", weight.shape)])
        run_once(matrices.encoding("weight", weight.astype(p.real), inputs["double"]), replay)
        matrices.decode(p, "weight", p.empty(*weight.shape))
        run_once(p, replay)
        return replayed(replay, precision)

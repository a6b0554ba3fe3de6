"""The ops that treat each token by itself."""

from collections.abc import Mapping
from typing import ClassVar

import numpy as np

from gradgate.gpu.graph.program import Program
from gradgate.gpu.ops import rms_norm
from gradgate.gpu.ops.activation import PER_BLOCK, activation_backward, activation_forward
from gradgate.gpu.ops.attention import HEAD_SIZES, Heads
from gradgate.gpu.ops.rope_table import rope_table
from gradgate.gpu.ops.rotary import HeadGradients, HeadVectors, rotary_backward, rotary_forward
from gradgate.gpu.ops.swiglu import swiglu_backward, swiglu_forward
from gradgate.oracle.ops.rope import rope_tables
from gradgate.oracle.spec.transformer import Rope
from gradgate.parity.compare.metric import Check
from gradgate.parity.fuzz.configs import transformer_config
from gradgate.parity.fuzz.dice import Dice
from gradgate.parity.fuzz.op_subject import OpSubject, Uploads, expected
from gradgate.parity.fuzz.trial import Inputs

EPSILONS = (1e-6, 1e-5, 1e-2)


class RmsNorm(OpSubject):
    op = "rms_norm"
    upstream: ClassVar[Mapping[str, str]] = {"out": "dy"}
    gradients: ClassVar[Mapping[str, str]] = {"x": "out", "weight": "dweight"}
    addends = ("dresidual",)

    def draw(self, dice: Dice) -> Inputs:
        rows, C = dice.matrix(rms_norm.MAX_WIDTH, rms_norm.CHANNELS)
        x = {
            "x": dice.values(rows, C, odds=2),
            "weight": dice.values(C),
            "dy": dice.values(rows, C),
        }
        optional = {"dresidual": (rows, C), "dweight": (C,)}
        x |= {name: dice.values(*shape) for name, shape in optional.items() if dice.one_in(2)}
        settings = {"eps": dice.choice(EPSILONS), "accumulate": dice.one_in(3)}
        return x | settings | {"writes_y": dice.one_in(2)}

    def record(self, p: Program, up: Uploads, x: Inputs) -> None:
        inputs = up.real("x"), up.float32("weight"), x["eps"]
        rms_norm.rms_norm_forward(p, *inputs)
        p.phase = "backward"
        dy, dresidual, dweight = up.real("dy"), up.real("dresidual"), up.float32("dweight")
        y = p.empty(*dy.shape) if x.get("writes_y") else None
        rms_norm.rms_norm_backward(p, dy, dresidual, *inputs, dweight, x["accumulate"], y)


class Rotary(OpSubject):
    op = "rotary"
    upstream: ClassVar[Mapping[str, str]] = {"out": "dqkv"}
    gradients: ClassVar[Mapping[str, str]] = {"raw": "dqkv"} | {
        x: f"d{x}" for x in HeadVectors._fields
    }

    def draw(self, dice: Dice) -> Inputs:
        N, group = dice.choice(HEAD_SIZES), dice.choice((1, 2, 3))
        rows, C = dice.matrix(4 * (group + 2) * N, (group + 2) * N)
        table = np.stack(rope_tables(dice.rng.integers(2**17, size=rows), Rope(), N), axis=1)
        sizes = dice.choice([{}, {"bias": C}, {"q_norm": N, "k_norm": N}])
        if dice.one_in(2):
            sizes |= {f"d{name}": size for name, size in sizes.items()}
        return {name: dice.values(size) for name, size in sizes.items()} | {
            "raw": dice.values(rows, C, odds=3),
            "dqkv": dice.values(rows, C),
            "table": table.astype(np.float32),
            "N": N,
            "group": group,
            "eps": dice.choice(EPSILONS),
            "accumulate": dice.one_in(3),
        }

    def record(self, p: Program, up: Uploads, x: Inputs) -> None:
        raw, vectors = up.real("raw"), HeadVectors(*map(up.float32, HeadVectors._fields))
        shared = up.float32("table"), vectors, Heads(x["N"], x["group"]), x["eps"]
        rotary_forward(p, raw, *shared)
        p.phase = "backward"
        grads, kept = HeadGradients(*map(up.float32, HeadGradients._fields)), vectors.q_norm and raw
        rotary_backward(p, up.real("dqkv"), kept, *shared, grads, x["accumulate"])


class RopeTable(OpSubject):
    def draw(self, dice: Dice) -> Inputs:
        config, first = transformer_config(dice, adapted=False), dice.choice((0, 2**13, 2**20))
        return {
            "config": config,
            "positions": first + np.arange(dice.size(9), dtype=np.int32)[None],
        }

    def record(self, p: Program, up: Uploads, x: Inputs) -> None:
        rope_table(p, up.indices("positions", 2**31), x["config"].rope, x["config"].head_size)


class Swiglu(OpSubject):
    op = "swiglu"
    upstream: ClassVar[Mapping[str, str]] = {"out": "dy"}
    gradients: ClassVar[Mapping[str, str]] = {"gate_up": "gate_up"}

    def draw(self, dice: Dice) -> Inputs:
        rows, F = dice.size(9), dice.size(2100, 8, 128, 1024, step=dice.choice((1, 8)))
        gate, up = (dice.values(rows, F, odds=3) for _ in range(2))
        x = {"gate_up": np.hstack([gate, up]), "dy": dice.values(rows, F)}
        return x | {"writes_y": dice.one_in(2)}

    def record(self, p: Program, up: Uploads, x: Inputs) -> None:
        gate_up = up.real("gate_up")
        swiglu_forward(p, gate_up)
        p.phase = "backward"
        y = p.empty(*x["dy"].shape) if x.get("writes_y") else None
        swiglu_backward(p, up.real("dy"), gate_up, y)


class Activation(OpSubject):
    op = "activation"
    upstream: ClassVar[Mapping[str, str]] = {"x": "dy"}
    gradients: ClassVar[Mapping[str, str]] = {"x": "dy"}

    def __init__(self, kind: str) -> None:
        self._kind = kind

    def draw(self, dice: Dice) -> Inputs:
        shape = dice.size(3), dice.size(2100, 8, PER_BLOCK)
        return {"x": dice.values(*shape, odds=2), "dy": dice.values(*shape)}

    def record(self, p: Program, up: Uploads, x: Inputs) -> None:
        y = up.real("x")
        activation_forward(p, y, self._kind)
        p.phase = "backward"
        activation_backward(p, up.real("dy"), y, self._kind)

    def differences(self, x: Inputs) -> list[Check]:
        x = {**x, "kind": self._kind}
        return super().differences({**x, "y": expected("activation_forward", x)["x"]})

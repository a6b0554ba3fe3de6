"""The ops in which tokens see each other."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from gradgate.gpu.graph.program import Program
from gradgate.gpu.ops import hopper_attention
from gradgate.gpu.ops.attention import (
    HEAD_SIZES,
    PANEL,
    Heads,
    Pattern,
    attention_backward,
    attention_forward,
)
from gradgate.gpu.ops.cached_attention import cache_append, cached_attention
from gradgate.gpu.ops.gated_wkv import VECTORS, Projections, gated_wkv_backward, gated_wkv_forward
from gradgate.gpu.ops.moba import moba_select
from gradgate.gpu.ops.norm_shift import MAX_WIDTH, norm_shift_backward, norm_shift_forward
from gradgate.gpu.ops.spans import CHUNK, SPANS
from gradgate.gpu.ops.wkv import WkvInputs, wkv_backward, wkv_forward
from gradgate.oracle.ops.moba import block_scores, select_blocks
from gradgate.oracle.ops.unit_length import SHORTEST, unit_length_forward
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.config import HEAD_SIZE
from gradgate.parity.compare.metric import Check
from gradgate.parity.compare.sampling import Geometry
from gradgate.parity.fuzz.dice import Dice
from gradgate.parity.fuzz.op_subject import OpSubject, Uploads, expected
from gradgate.parity.fuzz.trial import Inputs

STRONGEST, WEAKEST = -0.5, -20  # of w


class Wkv(OpSubject):
    op = "wkv"
    upstream: ClassVar[Mapping[str, str]] = {"y": "dy", "final_state": "dfinal_state"}
    gradients: ClassVar[Mapping[str, str]] = {x: f"d{x}" for x in (*WkvInputs._fields, "state")}

    def draw(self, dice: Dice) -> Inputs:
        B, T, H = dice.size(2), dice.size(200, *SPANS), dice.size(2)
        shape, N = (B * T, H * HEAD_SIZE), HEAD_SIZE
        x = {name: dice.values(*shape, odds=8) for name in ("r", "k", "v", "dy")}
        # As in the model, a has length 1 or 0 and b points against it, or the state would explode.
        key = unit_length_forward(dice.values(B * T, H, N)).reshape(shape)
        rate = dice.between(*dice.choice([(0, 1), (0, 1), (1, 1), (0, 0)]), *shape)
        x |= {"w": self._decays(dice, B, T, H * N).reshape(shape), "a": -key, "b": key * rate}
        if dice.one_in(2):
            x |= {name: dice.values(B, H, N, N) for name in ("state", "dfinal_state")}
        return {"positions": dice.positions(B, T, *SPANS), "span": dice.choice(SPANS)} | x

    def record(self, p: Program, up: Uploads, x: Inputs) -> None:
        inputs = WkvInputs(*map(up.real, WkvInputs._fields)), up.positions(), up.span()
        state, dfinal = up.float32("state"), up.float32("dfinal_state")
        trace = wkv_forward(p, *inputs, state).trace
        p.phase = "backward"
        wkv_backward(p, up.real("dy"), *inputs, trace, state, dfinal)

    def _decays(self, dice: Dice, B: int, T: int, C: int) -> Array:
        w = dice.between(-6, STRONGEST, B, T, C)
        match dice.choice(("mixed", "mixed", "strong, then weak", "weak, then strong", "extremes")):
            case "strong, then weak":
                w[:], w[:, : dice.size(T, CHUNK)] = WEAKEST, STRONGEST
            case "weak, then strong":
                w[:], w[:, : dice.size(T, CHUNK)] = STRONGEST, WEAKEST
            case "extremes":
                w[:] = dice.rng.choice([STRONGEST, WEAKEST], w.shape)
        return w


class GatedWkv(OpSubject):
    op = "gated_wkv"
    upstream: ClassVar[Mapping[str, str]] = {"out": "dout"}
    gradients: ClassVar[Mapping[str, str]] = {x: f"d{x}" for x in (*Projections._fields, "vectors")}
    addends = ("dv_later",)

    def draw(self, dice: Dice) -> Inputs:
        B, T, C = dice.size(2), dice.size(140, *SPANS), dice.size(3) * HEAD_SIZE
        blends = dice.one_in(2)
        names = [*Projections._fields[: None if blends else -2], "dout"]
        names += ["dv_later"] * dice.one_in(2)
        vectors = [dice.values(C, odds=10) for _ in VECTORS[: None if blends else -1]]
        return {name: dice.values(B * T, C, odds=10) for name in names} | {
            "positions": dice.positions(B, T, *SPANS),
            "span": dice.choice(SPANS),
            "vectors": np.stack(vectors),
            "dvectors": dice.values(len(vectors), C),
            "accumulate": dice.one_in(3),
        }

    def record(self, p: Program, up: Uploads, x: Inputs) -> None:
        projections = Projections(*map(up.real, Projections._fields))
        inputs = projections, up.float32("vectors"), up.positions(), up.span()
        _, y, trace = gated_wkv_forward(p, *inputs)
        assert y and trace
        p.phase = "backward"
        dout, dv_later, dvectors = up.real("dout"), up.real("dv_later"), up.float32("dvectors")
        dr, draw_k, accumulate = p.empty(*y.shape), p.empty(*y.shape), x["accumulate"]
        gated_wkv_backward(p, dout, dv_later, *inputs, y, trace, dr, draw_k, dvectors, accumulate)

    def differences(self, x: Inputs) -> list[Check]:
        """Keys that are all zero become faint, and lose the bias that would drown them.

        Around zero, WKV is linear in them only for steps that float64 cannot see beside the bias.
        """
        if not x["raw_k"].any():
            vectors = x["vectors"].copy()
            vectors[VECTORS.index("ln_x.bias")] = 0
            x = {**x, "raw_k": np.full_like(x["raw_k"], SHORTEST / 100), "vectors": vectors}
        y = expected("gated_wkv_forward", {**x, "training": True})["y"]
        return super().differences({**x, "y": y})


class Attention(OpSubject):
    op = "attention"
    upstream: ClassVar[Mapping[str, str]] = {"y": "dy"}
    gradients: ClassVar[Mapping[str, str]] = {"qkv": "out"}

    def draw(self, dice: Dice) -> Inputs:
        B, T = dice.size(2), dice.size(200, CHUNK, PANEL)
        heads, G = Heads(dice.choice(HEAD_SIZES), dice.choice((1, 2, 3))), dice.size(2)
        return self._inputs(dice, dice.positions(B, T, CHUNK, PANEL), G, heads)

    def record(self, p: Program, up: Uploads, x: Inputs) -> None:
        qkv, heads = up.real("qkv"), Heads(x["N"], x["group"])
        pattern = Pattern(up.positions())
        if "top_k" in x:
            selected = moba_select(p, qkv, pattern.positions, x["chunk"], x["top_k"])
            pattern = Pattern(pattern.positions, selected, x["chunk"])
        attended = attention_forward(p, qkv, pattern, heads)
        p.phase = "backward"
        attention_backward(p, up.real("dy"), qkv, pattern, attended, heads)

    def _inputs(self, dice: Dice, positions: Array, G: int, heads: Heads) -> dict[str, Any]:
        rows, (N, group) = positions.size, heads
        q, k, v = (dice.values(rows, count * N, odds=8) for count in (G * group, G, G))
        x = {"qkv": np.hstack([q, k, v]), "dy": dice.values(*q.shape)}
        return {"positions": positions} | x | heads._asdict()


class HopperAttention(Attention):
    """Half of its rows are so long that every loop goes round at least three times."""

    def draw(self, dice: Dice) -> Inputs:
        rows, N = hopper_attention.ROWS, dice.choice(hopper_attention.HEAD_SIZES)
        if dice.one_in(2):
            T = 3 * rows + dice.size(2 * rows + 2, PANEL, rows)
            B, G, group = dice.choice([(1, 1, 1), (1, 1, 2), (1, 2, 1), (2, 1, 1)])
        else:
            T = dice.size(3 * rows, CHUNK, PANEL, rows)
            B, G, group = dice.size(2), dice.size(2), dice.choice((1, 2, 3))
        return self._inputs(dice, dice.positions(B, T, CHUNK, PANEL, rows), G, Heads(N, group))


class Moba(Attention):
    def draw(self, dice: Dice) -> Inputs:
        B, T, H = dice.size(2), dice.size(200, CHUNK, PANEL), dice.size(2)
        chunk = dice.size(min(T, max(T // dice.choice((1, 3, 6)), 1)), CHUNK, PANEL)
        x = self._inputs(dice, dice.positions(B, T, chunk, PANEL), H, Heads())
        if dice.one_in(4):  # every block holds the same keys, so their scores are tied
            _, k, _ = Geometry().heads_of(x["qkv"].reshape(B, T, -1))
            k[:] = k[np.arange(B)[:, None], x["positions"] % chunk]
        return x | {"chunk": chunk, "top_k": dice.choice((1, 2, 3, 5))}

    def differences(self, x: Inputs) -> list[Check]:
        """The choice of blocks passes no gradient, so it stays as it is."""
        q, k, _ = Geometry().heads_of(x["qkv"].reshape(*x["positions"].shape, -1))
        selected = select_blocks(block_scores(q, k, x["positions"], x["chunk"]), x["top_k"])
        return super().differences({**x, "selected": selected})


class CachedAttention(OpSubject):
    def draw(self, dice: Dice) -> Inputs:
        N, group, G = dice.choice(HEAD_SIZES), dice.choice((1, 2, 3)), dice.size(2)
        rows, kept = dice.size(3), dice.size(400, 256 * 8 // N) - 1
        return {
            "positions": np.arange(kept, kept + rows, dtype=np.int32)[None],
            "qkv": dice.values(rows, G * (group + 2) * N),
            "cache": dice.values(kept + rows + dice.size(3) - 1, 2 * G * N),
            "N": N,
            "group": group,
        }

    def record(self, p: Program, up: Uploads, x: Inputs) -> None:
        positions, heads = up.indices("positions", len(x["cache"])), Heads(x["N"], x["group"])
        qkv, cache = up.real("qkv"), up.real("cache")
        cache_append(p, qkv, positions, cache, heads)
        cached_attention(p, qkv, positions, cache, heads)


class NormShift(OpSubject):
    op = "norm_shift"
    upstream: ClassVar[Mapping[str, str]] = {"y": "dy"}
    gradients: ClassVar[Mapping[str, str]] = {"x": "out", "vectors": "dvectors"}
    addends = ("dresidual",)

    def draw(self, dice: Dice) -> Inputs:
        rows, C = dice.matrix(MAX_WIDTH, HEAD_SIZE)
        B = dice.choice([B for B in (1, 2, 3) if rows % B == 0])
        shifts = dice.choice((0, 1, 6))
        vectors = np.vstack([dice.values(1, C), dice.values(1, C), dice.between(0, 1, shifts, C)])
        return {
            "positions": dice.positions(B, rows // B, 2),
            "x": dice.values(rows, C, odds=2),
            "vectors": vectors,
            "dy": dice.values(max(shifts, 1), rows, C),
            "dvectors": dice.values(*vectors.shape),
            "accumulate": dice.one_in(3),
        } | ({"dresidual": dice.values(rows, C)} if dice.one_in(2) else {})

    def record(self, p: Program, up: Uploads, x: Inputs) -> None:
        inputs = up.real("x"), up.positions(), up.float32("vectors")
        stats = norm_shift_forward(p, *inputs).stats
        p.phase = "backward"
        dy, dresidual, dvectors = up.real("dy"), up.real("dresidual"), up.float32("dvectors")
        norm_shift_backward(p, dy, dresidual, *inputs, stats, dvectors, x["accumulate"])

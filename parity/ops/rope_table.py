"""Checks of RoPE's table of cosines and sines."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import get_args

import numpy as np
from numpy.random import Generator

from gradgate.gpu.graph.program import Program
from gradgate.gpu.ops import rope_table as gpu
from gradgate.gpu.ops.attention import HEAD_SIZES
from gradgate.gpu.tensor import INT32, Tensor
from gradgate.oracle.ops.rope import query_tables, rope_tables
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.families.llama import Llama
from gradgate.oracle.spec.families.transformer import TransformerConfig
from gradgate.oracle.spec.layers import HEAD_SIZE
from gradgate.oracle.spec.rope import Rope, RopeKind
from gradgate.parity.spec.bug import Bug, Kind
from gradgate.parity.spec.case import OpCase
from gradgate.parity.spec.reference import Expected, reference
from gradgate.parity.spec.strategies import Draw
from gradgate.parity.spec.subject import Inputs, Maker, OpSubject, Uploads

AXIS_NAMES = {"out": ("tokens", "cos|sin", "pair")}


@reference({})
def rope_table(positions: Array, rope: Rope, N: int, queries: bool) -> Expected:
    tables = np.stack((query_tables if queries else rope_tables)(positions, rope, N), axis=2)
    return {"out": tables.reshape(positions.size, 2, -1)}


@dataclass(frozen=True)
class FarRopeCase(OpCase):
    """The rotations of tokens from `first` on."""

    rope: Rope = field(default_factory=Rope)
    first: int = 0

    def record(self, p: Program, positions: Tensor, rng: Generator) -> None:
        far = p.runtime.tensor(self.first + np.arange(self.T)[None], INT32)
        gpu.rope_table(p, far if self.first else positions, self.rope, HEAD_SIZE, queries=True)


class RopeTable(OpSubject):
    def strategy(self, draw: Draw) -> Inputs:
        N = draw.choice(HEAD_SIZES)
        config = _config(random_rope(draw, N), N)
        positions = draw.choice((0, 2**13, 2**20)) + np.arange(draw.size(9), dtype=np.int32)
        rows = draw.positions(2, draw.size(60, 48)) if draw.one_in(2) else positions[None]
        return {"config": config, "positions": rows, "queries": draw.one_in(2)}

    def examples(self, make: Maker, C: int) -> list[Inputs]:
        return [{"config": _config(Rope(), C)}]

    def record(self, p: Program, up: Uploads, x: Inputs) -> None:
        config, positions = x["config"], up.indices("positions", 2**31)
        gpu.rope_table(p, positions, config.rope, config.head_size, x.get("queries", False))


def long_rope(rope: Rope, N: int) -> Rope:
    """That RoPE as LongRoPE, with factors that differ for each pair."""
    steps = np.linspace(0, 1, rope.rotated(N) // 2)
    short, long = tuple((1 + steps).tolist()), tuple((1.5 + 30 * steps**2).tolist())
    return replace(rope, kind="longrope", factor=1, short_factors=short, long_factors=long)


def random_rope(draw: Draw, N: int) -> Rope:
    kind: RopeKind = draw.choice(get_args(RopeKind))
    rope = Rope(
        theta=draw.choice((1e4, 1e6, 100.0)),
        kind=kind,
        factor=1 if kind == "default" else draw.choice((2, 32)),
        original_length=draw.choice((48, 8192)),
        many_turns=draw.choice((4, 32)),
        attention_factor=1.14 if kind == "yarn" else 1,
        truncate=not draw.one_in(2),
        fraction=draw.choice((1, 1, 0.25, 0.75)),
        query_growth=draw.choice((0, 0, 0.1)),
    )
    return long_rope(rope, N) if kind == "longrope" else rope


def _config(rope: Rope, N: int) -> TransformerConfig:
    """The least model that has this RoPE. A saved trial can hold a `Rope` only within a config."""
    return Llama(2, 8, 8, layers=1, heads=1, kv_heads=1, head_size=N, rope=rope)


_YARN = Rope(1e6, "yarn", factor=4, original_length=48, many_turns=4, attention_factor=1.14)
CASES = [
    FarRopeCase("rope-far", B=1, T=5, rope=replace(_YARN, truncate=False), first=2**17),
    FarRopeCase("rope-farthest", B=1, T=300, first=2**24),  # float32 has no odd numbers from here
    # Documents of 15, 16 and 17 tokens, which also end where their rows do.
    FarRopeCase(
        "rope-long",
        B=3,
        T=48,
        documents=((15, 31), (17, 32), (16, 33)),
        rope=long_rope(Rope(original_length=16, fraction=0.75, query_growth=0.1), HEAD_SIZE),
    ),
    FarRopeCase("rope-proportional", B=1, T=5, rope=Rope(100, "proportional", 2, fraction=0.25)),
]
SUBJECTS = {"rope-table": RopeTable()}

bug = partial(Bug.of, file="kernels/rope_table.cu", case="rope-far", op="rope_table")
BUGS = [
    bug("rope-gain", Kind.TERM, "gain * sin", "sin", check="rope_table.out"),
    bug("rope-float32-angle", Kind.NUMERICS, "double angle", "float angle"),
    bug("yarn-always-truncated", Kind.FORMULA, "if rope.truncate:", "if True:",
        file="ops/rope_table.py"),
    bug("long-rope-by-position", Kind.MASK, "own[missing] == length", "false", case="rope-long"),
]  # fmt: skip

"""RoPE's frequencies, and each token's cosines and sines."""

import math

import numpy as np

from gradgate.gpu.graph.program import Program, op
from gradgate.gpu.ops.contract import expect_multiple
from gradgate.gpu.tensor import FLOAT32, FLOAT64, Tensor
from gradgate.oracle.spec.rope import Rope


@op
def rope_table(p: Program, positions: Tensor, rope: Rope, N: int, queries: bool = False) -> Tensor:
    """positions (B,T) -> (rows,2,R/2) for R rotated channels. The `queries`' may grow."""
    expect_multiple(2, rope.rotated(N))
    pairs = rope.rotated(N) // 2
    table = p.empty(positions.size, 2, pairs, dtype=FLOAT32)
    plain = np.array([_frequency(rope, pair, pairs) for pair in range(pairs)])
    short, long = (plain / (factors or 1) for factors in (rope.short_factors, rope.long_factors))
    p.launch(
        p.variant("rope_table"),
        "rope_table",
        positions.size,
        32,
        positions=positions,
        frequencies=p.runtime.tensor(short, FLOAT64),
        long_frequencies=p.runtime.tensor(long, FLOAT64) if rope.long_factors else None,
        table=table,
        gain=rope.attention_factor,
        growth=rope.query_growth * queries,
        length=rope.original_length,
        pairs=pairs,
        T=positions.shape[1],
    )
    return table


def _frequency(rope: Rope, pair: int, pairs: int) -> float:
    """Returns radians per token: a blend of the plain frequency and the one slowed by `factor`."""
    plain = rope.theta ** (-pair / pairs)
    full_turn = rope.original_length / math.tau  # turns for each radian per token
    match rope.kind:
        case "default" | "linear" | "longrope":
            slowed = float(rope.kind == "linear")
        case "proportional":
            plain, slowed = plain * (pair < int(rope.fraction * pairs)), 1.0
        case "llama3":
            slowed = 1 - _ramp(plain * full_turn, rope.few_turns, rope.many_turns)
        case "yarn":
            fast, slow = (
                pairs * math.log(full_turn / turns, rope.theta)
                for turns in (rope.many_turns, rope.few_turns)
            )
            if rope.truncate:
                fast, slow = math.floor(fast), math.ceil(slow)
            slowed = _ramp(pair, max(fast, 0), min(slow, 2 * pairs - 1))
    return plain * (1 - slowed + slowed / rope.factor)


def _ramp(x: float, start: float, end: float) -> float:
    return float(np.clip((x - start) / (end - start or 1e-3), 0, 1))

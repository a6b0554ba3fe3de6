"""RoPE's frequencies, and each token's cosines and sines."""

import math

import numpy as np

from gradgate.gpu.graph.program import Program, op
from gradgate.gpu.ops.contract import expect_multiple
from gradgate.gpu.tensor import FLOAT32, FLOAT64, Tensor
from gradgate.oracle.spec.rope import Rope


@op
def rope_table(p: Program, positions: Tensor, rope: Rope, N: int) -> Tensor:
    """positions (B,T) -> (rows,2,N/2)."""
    expect_multiple(2, N)
    pairs = N // 2
    table = p.empty(positions.size, 2, pairs, dtype=FLOAT32)
    frequencies = [_frequency(rope, pair, pairs) for pair in range(pairs)]
    p.launch(
        p.variant("rope_table"),
        "rope_table",
        positions.size,
        32,
        positions=positions,
        frequencies=p.runtime.tensor(frequencies, FLOAT64),
        table=table,
        gain=rope.attention_factor,
        pairs=pairs,
    )
    return table


def _frequency(rope: Rope, pair: int, pairs: int) -> float:
    """Returns radians per token: a blend of the plain frequency and the one slowed by `factor`."""
    plain = rope.theta ** (-pair / pairs)
    full_turn = rope.original_length / math.tau  # turns for each radian per token
    match rope.kind:
        case "default" | "linear":
            slowed = float(rope.kind == "linear")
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

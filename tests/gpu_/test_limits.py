"""Sizes beyond CUDA's 16-bit grid axes and beyond 32-bit offsets. They need a GPU."""

from dataclasses import replace

import pytest

from gpu.ops.cross_entropy import cross_entropy
from gpu.placement import Scratch
from gpu.program import Program
from gpu.tensor import BFLOAT16, FLOAT32, INT32
from parity.cases import RAGGED
from parity.large_case import LargeCase
from parity.replay import Replay

pytestmark = pytest.mark.parametrize("runtime", ["cuda"], indirect=True)


@pytest.mark.parametrize(("B", "T"), [(1, 65_537), (65_537, 3)])
def test_more_tokens_or_heads_than_a_grid_axis_holds(runtime, B, T):
    config = replace(RAGGED, width=64, attention_blocks=1, chunk=256, top_k=1)
    assert LargeCase("limits", config, B, T).run(runtime, "fast").failures == []


def test_a_row_of_logits_that_starts_past_two_to_the_31(runtime, rng):
    rows, V = 14_136, 151_936
    logits = runtime.zeros((rows, V), BFLOAT16)
    runtime.upload(logits[-1], rng.normal(0, 3, V))
    targets = runtime.tensor(rng.integers(V, size=rows), INT32)
    p, replay = Program(runtime, "fast"), Replay(sampled=True)
    cross_entropy(p, logits, targets, runtime.tensor([1, 0.1], FLOAT32), V)
    Scratch(runtime).place(p)
    runtime.load(p.variants)
    replay(p)
    assert (rows - 1) * V > 2**31
    assert [check.passed for check in replay.checks()] == [True, True]

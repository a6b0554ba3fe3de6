"""What the delta rule's references cannot show: errors far below a tensor's largest value."""

import numpy as np
import pytest

from gradgate.gpu.graph.program import Program
from gradgate.gpu.graph.programs import run_once
from gradgate.gpu.ops.delta_gates import Gates
from gradgate.gpu.ops.delta_rule import (
    DeltaHeads,
    DeltaSaved,
    Qkv,
    delta_rule_backward,
    delta_rule_forward,
)
from gradgate.gpu.tensor import FLOAT32, INT32
from gradgate.parity.gate.variants import can_run_hopper, forced
from gradgate.parity.ops.delta_rule import unit_heads
from gradgate.parity.samples import document_positions
from tests.gpu_.op_programs import run_poisoned


@pytest.mark.parametrize(
    ("precision", "hopper"), [("strict", False), ("fast", False), ("fast", True)]
)
def test_a_strong_decay_among_weak_ones_has_a_gradient_as_small_as_itself(
    runtime, rng, precision, hopper
):
    """A_log's gradient takes it times the log-decay, so noise there would count forty times."""
    if hopper and not can_run_hopper(runtime, precision):
        pytest.skip("needs Hopper's kernels")
    T, heads, strong, start = 100, DeltaHeads(128), [5, 16, 37, 63, 70], 43
    q, k, v, dy = rng.normal(size=(4, T, heads.N))
    g = np.full((T, 1), -0.01)
    g[strong] = -40
    with forced(runtime, hopper, processors=1):
        p, upload = Program(runtime, precision), runtime.tensor
        qkv = Qkv(*(upload(x, p.real) for x in (unit_heads(q, heads.N), unit_heads(k, heads.N), v)))
        gates = Gates(upload(rng.random((T, 1)), FLOAT32), upload(g, FLOAT32))
        inputs = qkv, gates, upload(document_positions(1, T, [[start]]), INT32), heads
        _, *saved = delta_rule_forward(p, *inputs)
        d = delta_rule_backward(p, upload(dy, p.real), *inputs, DeltaSaved(*saved))
        run_once(p, run_poisoned)
    dg = abs(runtime.download(d.dg))
    assert dg[strong].min() > 0 and dg[strong].max() < 10 * np.exp(-40) * dg.max()
    assert dg[0] == dg[start] == 0

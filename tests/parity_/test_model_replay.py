"""A model's ops are not failed on one lucky rounding of the oracle, and wrong ones still are."""

from dataclasses import replace

import pytest

from gradgate.gpu.ops.delta_rule import DeltaHeads
from gradgate.parity.compare import bounds, kinds
from gradgate.parity.gate.cases import CASES
from gradgate.parity.gate.cases.single_ops import gate_case
from gradgate.parity.gate.run import run_case
from gradgate.parity.ops.delta_rule import DeltaCase

pytestmark = pytest.mark.usefixtures("first_step_only")


@pytest.fixture
def lucky_oracle(monkeypatch):
    monkeypatch.setattr("gradgate.parity.gate.replay.to_bfloat16", lambda x: x)


@pytest.mark.usefixtures("lucky_oracle")
def test_right_kernels_pass_in_a_model_but_a_single_op_keeps_its_first_bound(emulator):
    result = run_case(CASES["qwen2-small"], emulator, "fast")
    assert result.passed
    assert any(x.error > bounds.GATE for x in result.groups[kinds.OPS])
    assert not run_case(CASES["delta-rule"], emulator, "fast").passed


@pytest.mark.usefixtures("lucky_oracle")
def test_a_result_that_is_a_few_percent_off_still_fails(plant):
    runtime = plant("delta_rule", "dqs[t] += head.read(", "dqs[t] += 1.05f * head.read(")
    result = run_case(replace(CASES["qwen3_5_text"], T=70), runtime, "fast")
    assert {name for name, _ in result.failures} == {"op delta_rule_backward.dq"}


@pytest.mark.parametrize("seed", range(4))
def test_the_oracle_rounds_a_groups_sum_as_hoppers_delta_rule_does(emulator, seed):
    """In so short a row, a few roundings decide the error of dq and dk."""
    case = DeltaCase("short", B=1, T=2, H=3, heads=DeltaHeads(128, 3), hopper=True)
    checks = run_case(gate_case(case), emulator, "fast", seed).groups[kinds.OPS]
    assert max(x.share for x in checks) < 1.01 / bounds.MARGIN

"""The cases of 64-bit offsets fail on 32-bit ones, and say where they cannot run."""

import pytest

from gradgate.oracle.spec.errors import GradgateError
from gradgate.parity.gate.cases import CASES, PRECISIONS
from gradgate.parity.gate.run import run_case
from gradgate.parity.gate.variants import applies, require


@pytest.mark.parametrize(
    ("kernel", "case", "failure"),
    [
        ("rope_table", "offsets-rope-table", "graph launch"),  # a signed one turns negative
        ("pad", "offsets-window", "offsets 0: pad.out"),  # an unsigned one stays inside
    ],
)
def test_an_offset_that_wraps_fails(emulator, plant, kernel, case, failure):
    if not applies(CASES[case], emulator, "strict"):
        pytest.skip("needs more address space")
    assert run_case(CASES[case], emulator, "strict").passed
    runtime = plant(kernel, "i64(blockIdx.x)", "int(blockIdx.x)")
    assert run_case(CASES[case], runtime, "strict").failures[0][0] == failure


def test_too_little_address_space_is_named(emulator, monkeypatch):
    monkeypatch.setattr("gradgate.parity.gate.cases.offsets.ADDRESS_SPACE", 1 << 62)
    with pytest.raises(GradgateError, match=r"offsets-scale needs .* address space"):
        require(CASES["offsets-scale"], emulator, PRECISIONS)

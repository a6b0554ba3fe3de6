import math

import numpy as np
import pytest

from gpu.tensor import BFLOAT16
from parity import bounds
from parity.metric import compare, compare_all, compare_direction
from parity.results import CaseResult


def test_the_error_is_the_largest_difference_over_the_largest_value():
    expected = np.array([[100.0, -200.0], [0.01, 0.02], [5.0, 6.0]])
    got = expected + np.array([[0.1, 0], [0, 0.01], [0, 0]])
    check = compare("x", got, expected, 1e-3)
    assert check.error == pytest.approx(5e-4)
    assert check.passed
    assert "worst element [0, 0] is 100.1, expected 100" in check.detail
    assert "worst row [1] is off by 5.0e-01" in check.detail


@pytest.mark.parametrize("measure", [compare, compare_direction])
@pytest.mark.parametrize(
    ("got", "expected", "cause"),
    [
        ([1, np.nan], [1, 2], "not finite"),
        ([1, np.inf], [1, 2], "not finite"),
        ([1, 2], [1, np.nan], "the oracle's value"),
        ([[1, 2]], [1, 2], "shape [1, 2], expected [2]"),
        ([0, 0], [0, 0], "all zero"),
    ],
)
def test_what_cannot_be_compared_fails(measure, got, expected, cause):
    check = measure("x", np.array(got, float), np.array(expected, float), 1e-3)
    assert not check.passed
    assert cause in check.detail


def test_missing_and_extra_tensors_fail():
    one = np.ones(1)
    checks = compare_all({"a": one, "extra": one}, {"a": one, "missing": one}, 1e-3)
    assert {c.name: c.passed for c in checks} == {"a": True, "missing": False, "extra": False}


def test_only_the_rounding_of_the_stored_result_is_forgiven(rng):
    expected = rng.uniform(1, 2, 1000)
    stored = expected.astype(BFLOAT16)
    assert compare("x", stored, expected, 1e-3).error < 1e-7
    assert not compare("x", stored.astype(np.float32), expected, 1e-3).passed
    next_up = (stored.view(np.uint16) + 1).view(BFLOAT16)
    assert not compare("x", next_up, expected, 1e-3).passed


def test_direction_is_one_minus_the_cosine():
    check = compare_direction("x", np.array([3.0, 3.0]), np.array([1.0, 0.0]), 0.1)
    assert check.error == pytest.approx(1 - 0.5**0.5)


def test_calibrated_bounds_cannot_become_meaningless():
    assert bounds.rounded_op_bound(1e-5) == bounds.rounded_op_bound(math.inf) == 1e-3
    assert bounds.rounded_op_bound(2e-3) == pytest.approx(6e-3)
    assert bounds.cosine_bound(math.inf) == 0.5


def test_a_case_that_checks_nothing_fails():
    assert not CaseResult("empty", "strict", {}).passed
    assert not CaseResult("empty", "strict", {"op": []}).passed

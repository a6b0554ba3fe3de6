import math

import numpy as np
import pytest

from gradgate.gpu.tensor import BFLOAT16
from gradgate.parity.compare import bounds
from gradgate.parity.compare.metric import compare, compare_all, compare_direction
from gradgate.parity.compare.position import Frame, Tokens
from gradgate.parity.report.results import CaseResult
from gradgate.parity.samples import document_positions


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


@pytest.mark.parametrize(
    ("dtype", "size"),
    [(BFLOAT16, 1), (BFLOAT16, 2**-130), (np.float16, 1), (np.float16, 2**-14), (np.float16, 1e-6)],
)
def test_only_the_rounding_of_the_stored_result_is_forgiven(rng, dtype, size):
    expected = size * rng.uniform(1, 2, 1000)
    stored = expected.astype(dtype)
    assert compare("x", stored, expected, 1e-4).error < 1e-7
    assert not compare("x", stored.astype(np.float64), expected, 1e-4).passed
    next_up = (stored.view(np.uint16) + 1).view(dtype)
    assert not compare("x", next_up, expected, 1e-4).passed


def test_only_a_failure_keeps_a_map_and_it_is_small(rng):
    expected = rng.uniform(1, 2, (2000, 300))
    got = expected.copy()
    got[1999, 7] += 1
    passed, failed = compare("x", got, expected, 1), compare("x", got, expected, 1e-3)
    assert passed.worst == failed.worst == (1999, 7)
    assert passed.error_map is None
    assert failed.error_map.levels.nbytes <= 1 << 14
    assert np.argwhere(failed.error_map.levels).tolist() == [
        [62, 2]
    ]  # cells of 32 rows by 3 columns
    assert str(failed.error_map.position) == "row 1999, column 7"


@pytest.mark.parametrize(
    ("token", "edges"),
    [
        (5, "not on a tile edge"),
        (15, "the last of a 16-token tile"),
        (64, "the first of a 16-token tile; the first of a 64-token tile; in the ragged tail"),
        (21, "the first of a MoBA block; the first of a packed document"),
        (20, "the last of a packed document"),
        (29, "the last of a MoBA block"),
        (69, "the last of its row; in the ragged tail"),
    ],
)
def test_a_position_in_words(token, edges):
    tokens = Tokens(document_positions(2, 70, ((), (21,))), block=9)
    frame = Frame(("batch", "token", "head", "channel"), tokens)
    words = str(frame.position((2, 70, 3, 8), (1, token, 2, 4)))
    assert words == f"batch 1, token {token}, head 2, channel 4 ({edges})"


@pytest.mark.parametrize("offset", [1, np.nan])
def test_the_pattern_of_a_failure(rng, offset):
    expected = rng.uniform(1, 2, (2, 37, 3, 8))
    got = expected.copy()
    got[:, 15::16, 1] += offset
    check = compare("x", got, expected, 1e-3, frame=Frame(("batch", "token", "head", "channel")))
    assert check.error_map.pattern == (
        "32 of 1,776 elements are wrong, in 4 of 74 tokens; every wrong token is the last of a "
        "16-token tile; the first is batch 0, token 15; only head 1"
    )
    assert f"at {check.error_map.position}" in check.detail


def test_direction_is_one_minus_the_cosine():
    check = compare_direction("x", np.array([3.0, 3.0]), np.array([1.0, 0.0]), 0.1)
    assert check.error == pytest.approx(1 - 0.5**0.5)


def test_a_tensor_of_zeros_points_nowhere_and_meets_no_bound():
    check = compare_direction("x", np.zeros(2), np.array([1e-14, 0]), bounds.COSINE_CEILING)
    assert (check.error, check.passed, check.void) == (1, False, False)


def test_calibrated_bounds_cannot_become_meaningless():
    assert bounds.rounded_op_bound(1e-5) == bounds.rounded_op_bound(math.inf) == 1e-3
    assert bounds.rounded_op_bound(2e-3) == pytest.approx(6e-3)
    assert bounds.cosine_bounds(np.array([[math.inf, math.nan]] * 4)) == [0.5, 0.5]


def test_the_cosines_bound_is_rarely_exceeded_where_one_rounding_dominates(rng):
    trials = 100_000
    distances = (0.01 * rng.normal(size=(bounds.DRAWS[-1], trials))) ** 2 / 2
    # Beside many tensors that do not turn at all, the median lifts no bound.
    limits = bounds.cosine_bounds(np.hstack([distances, 0 * distances, 0 * distances]))[:trials]
    chances = [math.erfc(math.sqrt(limit) / 0.01) for limit in limits]
    assert np.mean(chances) < 1e-5


def test_the_cosines_bound_is_three_angles_where_many_roundings_add_up(rng):
    angles = np.array([0.01, 0.01, 0.2]) * rng.normal(1, 0.05, (bounds.DRAWS[-1], 3))
    limits = np.sqrt(2 * np.array(bounds.cosine_bounds(angles**2 / 2)))
    assert limits == pytest.approx([0.03, 0.03, 0.6], rel=0.05)


def test_a_case_that_checks_nothing_fails():
    assert not CaseResult("empty", "strict", {}).passed
    assert not CaseResult("empty", "strict", {"op": []}).passed

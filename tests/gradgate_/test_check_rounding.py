"""`gradgate.check` tells rounding from a mistake."""

from functools import partial

import numpy as np
import pytest

import gradgate
from gradgate.parity.check.limits import Limits
from gradgate.parity.check.ops import open_op
from tests.gradgate_.numpy_kernels import eager_norm, head, norm, rope, swiglu, widened

check = partial(gradgate.check, framework="numpy", dtype="bfloat16")


def spoiled(change):
    """RMSNorm whose dx is changed before it is stored."""

    def kernel(x, weight):
        y, backward = norm(*widened(x, weight))

        def stored(dy):
            dx, dweight = backward(dy)
            return change(dx, *widened(x, dy)).astype(x.dtype), dweight.astype(x.dtype)

        return y.astype(x.dtype), stored

    return kernel


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("rms_norm", {}),
        ("layer_norm", {}),
        ("cross_entropy", {"reduction": "mean"}),
        ("linear_cross_entropy", {"reduction": "sum"}),
        ("swiglu", {}),
        ("rope", {"interleaved": True}),
        ("wkv7", {"state": True, "documents": True}),
        ("gated_delta_rule", {"state": True, "documents": True, "grouped": True}),
        ("attention", {"grouped": True}),
    ],
)
def test_the_rounded_oracle_is_the_oracle_if_nothing_is_rounded(name, options):
    op = open_op(name, **options)
    problem = op.draw(op.cases(Limits(op.least))[9], np.random.default_rng(0), np.dtype(float))
    exact, restated = op.oracle(problem), op.oracle(problem, lambda x: x)
    assert exact.keys() == restated.keys()
    for tensor, x in exact.items():
        np.testing.assert_allclose(restated[tensor], x, atol=1e-9 * np.abs(x).max())


@pytest.mark.parametrize(
    ("op", "fn"),
    [("rms_norm", eager_norm), ("swiglu", swiglu), ("rope", rope), ("linear_cross_entropy", head)],
)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_kernel_may_store_what_eager_code_stores(op, fn, dtype):
    report = check(op, fn, dtype=dtype)
    assert report.passed, str(report)


def test_the_error_is_given_as_a_multiple_of_the_least_possible():
    assert check("rms_norm", norm).over_least == {"y": 1, "dx": 1, "dweight": 1}
    report = check("rms_norm", eager_norm)
    assert report.as_json()["over_least"]["y"] == pytest.approx(2**0.5, rel=0.03)  # two roundings
    assert "× least" in str(report)


@pytest.mark.parametrize(
    ("dtype", "change", "words"),
    [
        ("bfloat16", lambda dx, x, dy: dx * 1.002, "too large in all 24 trials: on average 1.002"),
        ("bfloat16", lambda dx, x, dy: dx - np.roll(dx, 1, axis=-1) / 400, "repeated on nearby"),
        ("bfloat16", lambda dx, x, dy: (dx.view("u4") >> 16 << 16).view("f4"), "too small"),
        ("float32", lambda dx, x, dy: dx * 0.9997, "0.9997 times"),
    ],
    ids=["constant", "term", "truncation", "float32"],
)
def test_a_mistake_below_the_bound_shows_as_a_bias(dtype, change, words):
    report = check("rms_norm", spoiled(change), dtype=dtype, at_least={"C": 32})
    assert {name for case in report.cases for name, _ in case.failures} == {"dx bias"}, str(report)
    assert words in str(report)
    assert [hint[:9] for hint in report.hints] == ["The forwa", "A bias is"]


def test_no_seed_raises_a_false_alarm():
    limits = {"one_of": {"B": 2, "T": [3, 17], "C": [7, 40]}}
    assert all(check("rms_norm", eager_norm, seed=seed, **limits) for seed in range(25))


def test_too_much_rounding_is_called_that_and_blamed_on_no_size():
    def noisy(dx, x, dy):
        return dx * (1 + np.random.default_rng(x.view("u4").ravel()[:9]).normal(0, 0.006, dx.shape))

    report = check("rms_norm", spoiled(noisy))
    assert 0 < sum(case.passed for case in report.cases) < len(report.cases)
    assert len(report.hints) == 2 and "looks like rounding" in report.hints[1], str(report)


def test_a_mistake_is_not_called_rounding_nor_blamed_on_what_nearly_all_cases_share():
    report = check("rms_norm", spoiled(lambda dx, x, dy: dx * (1.03 if x.shape[1] > 1 else 1)))
    assert [hint[:9] for hint in report.hints] == ["The forwa", "A bias is"]


@pytest.mark.parametrize(
    ("op", "fn", "options", "failing", "hint"),
    [
        ("swiglu", partial(swiglu, bug="clamp"), {}, "y dup", "gates up to ±120"),
        ("swiglu", partial(swiglu, bug="slope"), {}, "dgate", "The forward is right"),
        ("rope", partial(rope, bug="same way"), {}, "dx", "The forward is right"),
        ("rope", rope, {"interleaved": True}, "y dx", ""),
        ("linear_cross_entropy", partial(head, bug="last chunk"), {}, "dweight", "T > 32"),
    ],
)
def test_a_wrong_kernel_of_a_newer_op_fails_by_name(op, fn, options, failing, hint):
    report = check(op, fn, **options)
    assert report.failing == failing.split()
    assert hint in " ".join(report.hints), str(report)


def test_rope_can_pair_neighbouring_channels():
    assert check("rope", partial(rope, interleaved=True), interleaved=True, at_most={"T": 9})

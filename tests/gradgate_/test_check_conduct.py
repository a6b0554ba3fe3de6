"""`gradgate.check` finds what right results on contiguous, small inputs do not show."""

from functools import partial
from itertools import count

import numpy as np
import pytest

import gradgate
from gradgate.parity.check.frameworks import NumPy
from tests.gradgate_.numpy_kernels import (
    cross_entropy,
    flash,
    gated_delta_rule,
    head,
    moba,
    norm,
    rope,
    swiglu,
    wkv7,
)

FEW = {"one_of": {"T": [3, 17], "C": 40, "B": 2}}

check = partial(gradgate.check, "rms_norm", framework="numpy", **FEW)


def after(change):
    """RMSNorm whose output is changed."""

    def kernel(x, weight):
        y, backward = norm(x.copy(), weight.copy())
        return change(y, x), backward

    return kernel


def test_a_changed_input_fails_unless_it_is_declared():
    def in_place(y, x):
        x[0, 1] = y[0, 1]
        return y

    report = check(after(in_place))
    assert report.failing == ["x"] and "overwrites" in report.hints[-1]
    assert "wrote to 40 of its 240 elements, the first at [0, 1, 0]" in repr(report)
    assert check(after(in_place), overwrites=["x"])


def test_a_buffer_may_be_reused_for_a_gradient_but_for_nothing_else():
    def reusing(logits, targets, scratch=False):
        loss, backward = cross_entropy(logits.copy(), targets)
        logits[:] = 0 if scratch else backward(np.ones_like(loss))
        return loss, backward

    report = gradgate.check("cross_entropy", reusing, at_most={"V": 99})
    assert report.passed and report.notes == ["It overwrites logits to hold dlogits."]
    wiping = partial(reusing, scratch=True)
    assert gradgate.check("cross_entropy", wiping, at_most={"V": 99}).failing == ["logits"]


def test_a_changed_upstream_gradient_fails():
    def kernel(x, weight):
        y, backward = norm(x, weight)
        return y, lambda dy: backward(np.multiply(dy, weight, out=dy) / weight)

    assert check(kernel, one_of={"T": 3, "C": 40, "B": 2}).failing[0] == "dy"


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_unwritten_element_is_named_as_that(dtype):
    def all_but_the_last(y, x):
        out = np.empty_like(y)
        out.flat[: y.size - 1] = y.flat[: y.size - 1]
        return out

    empty = np.empty_like
    report = check(after(all_but_the_last), dtype=dtype)
    assert "y unwritten: 1 of 240 elements" in repr(report) and "stored" in report.hints[-1]
    assert np.empty_like is empty
    assert "unwritten" not in str(check(after(lambda y, x: y * np.nan)))


@pytest.mark.parametrize(("dtype", "step"), [("float32", 3e-4), ("bfloat16", 0.1)])
def test_results_that_differ_between_calls_fail(dtype, step):
    calls = count()
    report = check(after(lambda y, x: y + y.dtype.type(step * (next(calls) % 2)) * y), dtype=dtype)
    assert "y between calls" in repr(report) and "race" in " ".join(report.hints)


def test_sums_in_another_order_are_only_noted():
    rng = np.random.default_rng(0)

    def atomic(x, weight):
        y, backward = norm(x, weight)
        unit = norm(x, np.ones_like(weight))[0]

        def shuffled(dy):
            terms = rng.permutation((dy * unit).reshape(-1, len(weight)))
            return backward(dy)[0], terms.cumsum(axis=0)[-1]

        return y, shuffled

    report = gradgate.check("rms_norm", atomic)
    assert report.passed
    assert report.notes == ["dweight differs between equal calls, as sums in another order do."]


def test_the_first_call_has_numpys_own_empty_for_a_jit_compiler_to_see():
    seen = []
    assert check(after(lambda y, x: seen.append(np.empty) or y))
    assert seen[0] is np.empty is not seen[1]


@pytest.mark.parametrize("spoil", [lambda y: y * np.nan, lambda y: 1 / 0, lambda y: y[0]])
def test_a_kernel_that_breaks_only_in_the_trials_for_bias_fails(spoil):
    calls = count()
    once = after(lambda y, x: spoil(y) if next(calls) == 2 else y)
    ((_, failed),) = check(once, one_of={"B": 2, "T": 3, "C": 40}).cases[0].failures
    assert "on other values like these" in failed.detail


def test_a_result_that_is_cached_by_shape_fails():
    cache = {}
    report = gradgate.check("rms_norm", after(lambda y, x: cache.setdefault(x.shape, y)))
    assert any("new values" in case.name and not case.passed for case in report.cases)


def test_ignored_strides_fail_unless_they_are_declared_or_refused():
    def flat(x, weight):
        return norm(np.lib.stride_tricks.as_strided(x, strides=x.copy().strides), weight)

    def refusing(x, weight):
        assert x.flags.c_contiguous, "contiguous only"
        return flat(x, weight)

    assert check(flat).hints[0] == "Fails only with sliced inputs or transposed inputs."
    assert "not checked: real sizes, strided inputs." in str(check(flat, contiguous=True))
    report = check(refusing)
    assert report.passed and "It refuses sliced inputs" in report.notes[0]


def test_a_kernel_may_have_no_backward():
    assert check(lambda x, weight: norm(x, weight)[0], forward_only=True)
    assert check(norm, forward_only=True)
    assert "declare forward_only" in check(lambda x, weight: norm(x, weight)[0]).hints[0]
    assert check(lambda x, weight: x * weight, forward_only=True).failing == ["y"]


SHORT = {"one_of": {"N": 8}, "at_most": {"T": 40}}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("op", "fn", "options"),
    [
        ("layer_norm", norm, {"sizes": {"B": 4, "T": 1000, "C": 24}, "at_most": {"C": 24}}),
        ("swiglu", swiglu, {"sizes": {"T": 1000, "C": 24}, "at_most": {"C": 24}}),
        ("rope", rope, {"sizes": {"B": 3, "H": 5}} | SHORT),
        (
            "attention",
            flash,
            {"sizes": {"B": 3, "H": 12}, "grouped": True, "documents": True} | SHORT,
        ),
        (
            "moba",
            moba,
            {"sizes": {"B": 3, "H": 3}, "one_of": {"N": 8, "T": 16, "chunk": 4, "top_k": 1}},
        ),
        ("wkv7", wkv7, {"sizes": {"B": 3, "H": 5}, "state": True} | SHORT),
        (
            "gated_delta_rule",
            gated_delta_rule,
            {"sizes": {"B": 3, "H": 6}, "state": True, "grouped": True} | SHORT,
        ),
        (
            "cross_entropy",
            partial(cross_entropy, reduction="mean"),
            {"sizes": {"T": 1000}, "reduction": "mean", "at_most": {"V": 50}},
        ),
        ("linear_cross_entropy", head, {"sizes": {"T": 500}, "at_most": {"V": 50, "C": 16}}),
    ],
)
def test_each_op_passes_where_its_slices_repeat(op, fn, options, dtype):
    report = gradgate.check(op, fn, "numpy", dtype=dtype, **options)
    assert report.passed, str(report)
    assert report.cases[-1].name.endswith("real sizes")


def test_one_wrong_element_is_found_at_real_sizes_and_named_by_its_real_place():
    def spoil(y, x):
        y[4:5, 3210:3211, 6] += 1
        return y

    report = gradgate.check("rms_norm", after(spoil), sizes={"B": 5, "T": 4000, "C": 16})
    assert report.hints == ["Fails only with real sizes."]
    assert "batch 4, token 3210, channel 6" in repr(report)


def test_a_sum_at_real_sizes_must_have_all_its_terms():
    def kernel(x, weight):
        y, backward = norm(x, weight)
        return y, lambda dy: (backward(dy)[0], norm(x[:, :3968], weight)[1](dy[:, :3968])[1])

    assert gradgate.check("rms_norm", kernel, sizes=[{"T": 4000, "C": 16}]).failing == ["dweight"]


def test_a_device_that_stops_working_ends_the_check_with_the_reason(monkeypatch):
    def fatal(x, weight):
        monkeypatch.setattr(NumPy, "upload", None)
        raise RuntimeError("an illegal memory access")

    report = check(fatal)
    assert len(report.cases) == 1 and not report.passed
    assert "left the device unusable" in report.notes[0]

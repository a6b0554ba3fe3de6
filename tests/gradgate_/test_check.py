"""`gradgate.check` passes right kernels, and fails wrong ones by name."""

from functools import partial

import ml_dtypes
import numpy as np
import pytest

import gradgate
from gradgate.parity.compare import bounds
from tests.gradgate_.numpy_kernels import cross_entropy, flash, gated_delta_rule, moba, norm, wkv7

KERNELS = {
    "attention": flash,
    "moba": moba,
    "wkv7": wkv7,
    "gated_delta_rule": gated_delta_rule,
    "layer_norm": norm,
    "rms_norm": norm,
    "cross_entropy": cross_entropy,
}
SMALL = {"at_most": {"T": 40, "B": 2, "H": 4}, "one_of": {"N": 16}}
NARROW = {"at_most": {"B": 1, "H": 2}, "one_of": {"N": 16}}
EXTRAS = {"state": True, "documents": True, "grouped": True}
ALL_OF_DELTA = "y dq dk dv dg dbeta"


def check(op, bug=None, **options):
    return gradgate.check(op, partial(KERNELS[op], bug=bug), framework="numpy", **options)


@pytest.mark.parametrize("op", KERNELS)
def test_a_right_kernel_passes_at_the_gates_bound(op):
    report = check(op)
    assert report.passed and report, str(report)
    assert len(report.cases) > 20
    assert {c.bound for case in report.cases for _, c in case.checks} == {bounds.GATE}


@pytest.mark.parametrize(
    ("op", "options"),
    [
        ("attention", {"grouped": True, "documents": True, "dtype": "float16"} | SMALL),
        ("moba", {"grouped": True, "documents": True} | SMALL),
        ("wkv7", {"state": True, "documents": True, "dtype": ml_dtypes.bfloat16} | SMALL),
        ("wkv7", {"dtype": np.float64, "one_of": {"T": 1}}),
        ("gated_delta_rule", {"dtype": "bfloat16"} | EXTRAS | SMALL),
        ("layer_norm", {"dtype": np.dtype("float16"), "seed": 1}),
        ("rms_norm", {"dtype": "bfloat16", "seed": 2}),
        ("cross_entropy", {"dtype": "bfloat16", "seed": 3}),
    ],
)
def test_extras_and_other_dtypes_pass(op, options):
    report = check(op, **options)
    assert report.passed, str(report)


def windowed(q, k, v, window, positions=None, more=0):
    T = q.shape[1]
    band = np.tri(T, dtype=bool) & ~np.tri(T, k=-window - more, dtype=bool)
    return flash(q, k, v, positions, visible=band)


@pytest.mark.parametrize(
    ("options", "hint"),
    [
        ({}, "where the window hides keys"),
        ({"dtype": "bfloat16", "grouped": True, "documents": True}, ""),
    ],
)
def test_a_window_passes_and_one_key_more_fails(options, hint):
    options = options | SMALL | {"window": True}
    report = gradgate.check("attention", windowed, "numpy", **options)
    assert report.passed, str(report)
    report = gradgate.check("attention", partial(windowed, more=1), "numpy", **options)
    assert report.failing == ["y", "dq", "dk", "dv"]
    assert hint in " ".join(report.hints), str(report)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_a_reduced_loss_passes(reduction):
    fn = partial(cross_entropy, reduction=reduction)
    assert gradgate.check("cross_entropy", fn, reduction=reduction, dtype="float16")


def test_a_mean_must_not_count_ignored_targets():
    fn = partial(cross_entropy, reduction="mean", bug="divisor")
    assert gradgate.check("cross_entropy", fn, reduction="mean").failing == ["loss", "dlogits"]


@pytest.mark.parametrize(
    ("op", "bug", "options", "failing", "hint"),
    [
        ("attention", "tail", NARROW, "dv", "where T is not a multiple of 16"),
        ("attention", "mean", SMALL | {"dtype": "bfloat16"}, "dq dk", ""),
        ("attention", "ones", SMALL, "dq dk dv", ""),
        ("attention", "last head", NARROW, "dq", "where H > 1"),
        (
            "attention",
            "scale",
            {"at_most": {"T": 8}, "at_least": {"T": 2}},
            "y dq dk dv",
            "N is not 64",
        ),
        ("attention", "rescale", NARROW, "y dq dk dv", "where T > 128"),
        ("attention", "finite mask", SMALL, "y dq dk dv", "with scores near -120"),
        ("attention", "groups", SMALL | {"grouped": True}, "y dq dk dv", "where G > 1"),
        ("attention", "documents", SMALL | {"documents": True}, "y dq dk dv", ""),
        ("moba", "dense", SMALL, "y dq dk dv", "where some blocks are not selected"),
        pytest.param(
            "moba",
            "short mean",
            SMALL | {"dtype": "bfloat16"},
            "y dq dk dv",
            "",
            marks=pytest.mark.slow,
        ),
        ("moba", "threshold", SMALL, "y dq dk dv", "with tied blocks"),
        ("moba", "chooses again", SMALL, "dq dk dv", "with tied blocks"),
        ("wkv7", "sign", SMALL, "dw", ""),
        ("wkv7", "carry", NARROW, "dw dk dv da db", "where T > 64"),
        ("wkv7", "clamp", NARROW, "y dr dw dk dv da db", "with weakest decay"),
        ("wkv7", "inverse decay", NARROW, "y", "with strongest decay"),
        ("wkv7", "transposed state", SMALL | {"state": True}, "y final_state dr dw da db", ""),
        ("gated_delta_rule", "carry", NARROW, "dk dv dg dbeta", "where T > 64"),
        ("gated_delta_rule", "clamp", SMALL, ALL_OF_DELTA, "then weak or log-decays of -100"),
        ("gated_delta_rule", "late mask", SMALL, "y", "with log-decays of -100"),
        ("gated_delta_rule", "groups", SMALL | {"grouped": True}, ALL_OF_DELTA, "where G > 1"),
        ("gated_delta_rule", "documents", SMALL | EXTRAS, f"{ALL_OF_DELTA} final_state dstate", ""),
        (
            "gated_delta_rule",
            "transposed state",
            SMALL | EXTRAS,
            "y final_state dq dk dg dbeta",
            "",
        ),
        ("layer_norm", "padded", {}, "y dx dweight", "where C is not a multiple of 32"),
        ("layer_norm", "overwritten", {}, "dweight", "where B > 1"),
        ("rms_norm", "wide", {"dtype": "bfloat16"}, "dx", "where C > 8192"),
        ("rms_norm", "narrow squares", {"dtype": "float16"}, "y dx dweight", "huge values"),
        ("layer_norm", "one pass", {}, "y dx dweight", "large mean"),
        ("rms_norm", "from the output", {}, "dx", "zero weights"),
        ("cross_entropy", "filtered", {"dtype": "bfloat16"}, "dlogits", ""),
        ("cross_entropy", "no shift", {}, "loss dlogits", "logits near +120"),
        ("cross_entropy", "upstream", {}, "dlogits", ""),
        ("cross_entropy", "ignored", {}, "dlogits", ""),
        ("cross_entropy", "tail", {}, "dlogits", "where V > 65536"),
    ],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_wrong_kernel_fails_by_name(op, bug, options, failing, hint):
    report = check(op, bug, **options)
    assert not report.passed and not report
    assert set(report.failing) == set(failing.split())
    assert hint in " ".join(report.hints), str(report)


@pytest.mark.parametrize(
    ("op", "names", "options"),
    [
        ("attention", "dq dk dv", {"one_of": {"T": 9, "N": 8, "H": 2, "B": 2}}),
        ("moba", "dq dk dv", {"one_of": {"T": 9, "N": 8, "H": 2, "B": 2, "chunk": 2}}),
        ("wkv7", "dr dw dk dv da db dstate", {"one_of": {"T": 9, "N": 8, "H": 2}, "state": True}),
        (
            "gated_delta_rule",
            "dq dk dv dg dbeta dstate",
            {"one_of": {"T": 9, "N": 8, "H": 2}, "state": True},
        ),
        ("layer_norm", "dx dweight dbias", {"one_of": {"T": 9, "C": 8}}),
        ("rms_norm", "dx dweight", {"one_of": {"T": 9, "C": 8}}),
    ],
)
def test_each_gradient_is_checked_to_a_fraction_of_a_percent(op, names, options):
    for index, name in enumerate(names.split()):

        def fn(*inputs, index=index):
            output, backward = KERNELS[op](*inputs)
            return output, lambda d: [
                x * (1 + (i == index) / 500) for i, x in enumerate(backward(d))
            ]

        report = gradgate.check(op, fn, "numpy", **options)
        assert report.failing == [name]
        assert "1.002 times the oracle's" in str(report)


def test_a_wrong_row_cannot_hide_beside_large_ones():
    def fn(x, weight):
        y, backward = norm(x, weight)

        def skewed(dy):
            dx, dweight = backward(dy)
            rows = np.abs(dx).max(axis=-1, keepdims=True)
            return np.where(rows < rows.max() / 4, 1.003 * dx, dx), dweight

        return y, skewed

    report = gradgate.check("rms_norm", fn, "numpy")
    assert {name for case in report.cases for name, _ in case.failures} == {"dx in small rows"}


def test_the_last_keys_gradient_counts_in_bfloat16():
    limits = {"one_of": {"T": 257, "B": 1, "H": 1, "N": 16}}
    report = check("attention", "last key", dtype="bfloat16", **limits)
    assert report.failing == ["dk"]
    assert "token 256" in repr(report)


def test_tiny_gradients_do_not_pass_as_zeros():
    def fn(logits, targets):
        loss, backward = cross_entropy(logits, targets)
        return loss, lambda dloss: backward(np.where(np.abs(dloss) < 1e-5, 0, dloss))

    assert gradgate.check("cross_entropy", fn, "numpy").hints[0] == "Fails only with tiny values."


def test_a_gradient_that_is_zero_by_structure_is_still_measured():
    def fn(q, k, v):
        y, backward = flash(q, k, v)
        return y, lambda dy: [x + 0.01 * (i == 0) for i, x in enumerate(backward(dy))]

    assert check("attention", one_of={"T": 1})
    assert gradgate.check("attention", fn, "numpy", one_of={"T": 1}).failing == ["dq"]


@pytest.mark.parametrize("style", ["flash", "cudnn", "efficient"])
def test_attention_may_round_where_gpu_kernels_do(style):
    fn = partial(flash, style=style, block=16)
    report = gradgate.check("attention", fn, dtype="bfloat16", **SMALL)
    assert report.passed, str(report)
    assert max(c.share for case in report.cases for _, c in case.checks) > 0.2


def test_attention_may_not_round_its_scores():
    report = check("attention", "rounded scores", dtype="bfloat16", **SMALL)
    assert any("sharp" in case.name and not case.passed for case in report.cases)


@pytest.mark.slow
def test_moba_may_break_ties_and_near_ties_either_way():
    assert gradgate.check("moba", partial(moba, ties="earlier"), **SMALL)
    limits = {"one_of": {"N": 16, "chunk": 4, "T": 48, "B": 2, "H": 2}}
    report = gradgate.check("moba", partial(moba, coarse=True), dtype="bfloat16", **limits)
    assert report.passed, str(report)


def test_another_eps_is_found_and_can_be_declared():
    fn = partial(norm, eps=1e-5)
    assert "Is its eps 1e-06" in str(gradgate.check("rms_norm", fn))
    assert gradgate.check("rms_norm", fn, eps=1e-5)

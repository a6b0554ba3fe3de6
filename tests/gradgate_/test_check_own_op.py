"""`gradgate.check` on an op that the user defines by a NumPy forward."""

import math

import numpy as np
import pytest

import gradgate
from tests.gradgate_.numpy_kernels import cross_entropy, flash, norm, widened

SCALED = {"x": "B T C", "scale": "C"}
FEW = {"one_of": {"B": 2, "T": [5, 17], "C": [8, 40]}}


def squash(x, scale):
    return np.tanh(x) * scale


def squash_kernel(bug=None):
    def kernel(x, scale):
        dtype, (x, scale) = x.dtype, widened(x, scale)
        t = np.tanh(x).astype(dtype).astype(x.dtype)

        def backward(dy):
            (dy,) = widened(dy)
            dx = dy * scale * (1 - t * t)
            if bug == "one element" and x.shape[-1] > 1000:
                dx[-1, 1, 777] += np.abs(dx).max()
            if bug == "tail":
                dy = dy[:, : x.shape[1] // 16 * 16]
            dscale = (dy * t[:, : dy.shape[1]]).sum(axis=(0, 1))
            return (dx * (1.004 if bug == "constant" else 1)).astype(dtype), dscale.astype(dtype)

        return (t * scale).astype(dtype), backward

    return kernel


def rms_norm(x, weight):
    return x / np.sqrt(np.mean(np.asarray(x, float) ** 2, axis=-1, keepdims=True) + 1e-6) * weight


@pytest.mark.parametrize("dtype", ["float64", "float32", "bfloat16", "float16"])
def test_a_right_kernel_passes_awkward_sizes_and_hard_values(dtype):
    report = gradgate.check(squash, squash_kernel(), inputs=SCALED, dtype=dtype)
    assert report.passed, str(report)
    names = " ".join(case.name for case in report.cases)
    assert all(x in names for x in ("T=1 ", "T=129 ", "C=4100", "scale up to ±100", "transposed"))
    assert str(report).startswith(f"squash in numpy, {dtype}")


@pytest.mark.parametrize(
    ("bug", "failing", "words"),
    [
        ("tail", "dscale", "Fails only where T is not a multiple of 16."),
        ("constant", "dx", "times the oracle's"),
        ("one element", "dx", "token 1, channel 777"),
    ],
)
def test_a_wrong_gradient_fails_by_name(bug, failing, words):
    report = gradgate.check(squash, squash_kernel(bug), inputs=SCALED, dtype="bfloat16")
    assert report.failing == [failing]
    assert words in " ".join(str(report).split()), str(report)


def test_one_wrong_element_is_found_in_a_row_too_wide_to_differentiate_whole():
    def kernel(x, weight):
        y, backward = norm(x, weight)

        def spoiled(dy):
            dx, dweight = backward(dy)
            dx[0, 2, 777] += 0.02 * np.abs(dx).max()
            return dx, dweight

        return y, spoiled

    options = {"inputs": SCALED, "one_of": {"B": 1, "T": 3, "C": 4100}}
    assert gradgate.check(rms_norm, norm, **options)
    report = gradgate.check(rms_norm, kernel, **options)
    assert not any(case.passed for case in report.cases if "," not in case.name)
    assert "token 2, channel 777" in repr(report)


def test_hard_values_find_a_wrong_eps_and_a_clamp():
    report = gradgate.check(rms_norm, lambda *x: norm(*x, eps=1e-5), inputs=SCALED, **FEW)
    assert report.hints[0] == "Fails only with tiny values or zeros."

    def silu(x):
        return x / (1 + np.exp(-x))

    options = {"inputs": {"x": "T C"}, "forward_only": True}
    assert gradgate.check(silu, silu, **options)
    assert (
        "x up to ±100" in gradgate.check(silu, lambda x: silu(x.clip(-30, 30)), **options).hints[0]
    )


def test_an_op_that_removes_the_mean_gets_a_large_one():
    def layer_norm(x, weight, bias):
        x = x - x.mean(axis=-1, keepdims=True)
        return x / np.sqrt(x.var(axis=-1, keepdims=True) + 1e-5) * weight + bias

    options = {"inputs": SCALED | {"bias": "C"}} | FEW
    assert gradgate.check(layer_norm, norm, **options)
    report = gradgate.check(layer_norm, lambda *x: norm(*x, bug="one pass"), **options)
    assert report.hints[0] == "Fails only with large mean."


def test_a_reference_may_loop_and_mix_tokens():
    def attention(q, k, v):
        y = np.zeros(q.shape)
        for t in range(q.shape[1]):
            scores = np.einsum("bhn,bshn->bsh", q[:, t], k[:, : t + 1]) / math.sqrt(q.shape[-1])
            p = np.exp(scores - scores.max(axis=1, keepdims=True))
            y[:, t] = np.einsum("bsh,bshn->bhn", p / p.sum(axis=1, keepdims=True), v[:, : t + 1])
        return y

    inputs = dict.fromkeys("qkv", "B T H N")
    options = {"inputs": inputs, "one_of": {"B": 2, "T": [1, 6], "H": 2, "N": 8}}
    report = gradgate.check(attention, flash, **options)
    assert report.passed, str(report)
    assert gradgate.check(attention, lambda *x: flash(*x, bug="mean"), **options).failing == [
        "dq",
        "dk",
    ]


def test_indices_constants_ranges_and_several_outputs():
    def reference(targets, logits, temperature):
        z = logits / temperature
        lse = np.logaddexp.reduce(z, axis=-1)
        return (lse - z[np.arange(len(z)), targets]).sum(), 2 * logits

    def kernel(targets, logits, temperature):
        assert targets.dtype.kind == "i" and 0.5 <= temperature <= 2
        loss, backward = cross_entropy(logits / temperature, targets, reduction="sum")
        return (loss, 2 * logits), lambda d: (None, backward(d[0]) / temperature + 2 * d[1], None)

    inputs = {"targets": "T, below V", "logits": "T V", "temperature": ", from 0.5 to 2, constant"}
    report = gradgate.check(reference, kernel, inputs=inputs, at_most={"T": 17, "V": 70})
    assert report.passed, str(report)
    assert "fn(targets, logits, temperature) -> y0, y1" in str(report)


@pytest.mark.parametrize("at_zero", [0, 1])
def test_either_slope_is_right_at_a_kink(at_zero):
    def kernel(x):
        return np.maximum(x, 0), lambda dy: dy * np.where(x == 0, at_zero, x > 0).astype(x.dtype)

    assert gradgate.check(lambda x: np.maximum(x, 0), kernel, inputs={"x": "T C"})


def test_a_case_on_which_the_reference_overflows_is_left_out_and_named():
    def kernel(x):
        return np.exp(x), lambda dy: dy * np.exp(x)

    report = gradgate.check(np.exp, kernel, inputs={"x": "T C"})
    assert report.passed
    assert "x up to ±100: the reference's y is not finite in float32" in " ".join(report.notes)


def test_real_sizes_repeat_only_what_is_independent():
    def wrapping(x, weight):
        return norm(x[:, np.arange(x.shape[1]) % 1024], weight)

    options = {"inputs": SCALED, "sizes": {"B": 4, "T": 1500, "C": 96}, "at_most": {"C": 96}}
    assert gradgate.check(rms_norm, norm, **options)
    assert gradgate.check(rms_norm, wrapping, **options).hints[0] == "Fails only with real sizes."

    def running(x):
        return x.cumsum(axis=1), lambda dy: dy[:, ::-1].cumsum(axis=1)[:, ::-1]

    options = {
        "inputs": {"x": "B T C"},
        "sizes": {"B": 4, "T": 100, "C": 96},
        "at_least": {"T": 90},
        "at_most": {"T": 100},
    }
    assert gradgate.check(lambda x: running(x)[0], running, **options)


@pytest.mark.parametrize(
    ("reference", "arguments", "message"),
    [
        (squash, {"inputs": None}, "needs the shapes of its inputs"),
        (squash, {"inputs": {"x": 3}}, "a name and a shape"),
        (squash, {"inputs": {"x": "B 2*C"}}, r"not '2\*C'"),
        (squash, {"inputs": {"x": "C, positive"}}, "not 'positive'"),
        (squash, {"inputs": {"x": "C, from 2 to 1"}}, "not 'from 2 to 1'"),
        (squash, {"inputs": {"x": "C, constant"}}, "At least one input"),
        (squash, {"inputs": {"x": "C"}}, r"Given x \[\d+\], the reference raised TypeError"),
        (squash, {"eps": 1e-5}, "no option eps"),
        (squash, {"one_of": {"N": 4}}, "no size 'N'; it has B, T, C"),
        (squash, {"overwrites": ["z"]}, "one of x, scale, dy"),
        ("rms_norm", {}, "has its own inputs"),
        (lambda x, s: np.log(x), {}, "declare their ranges"),
        (lambda x, s: x > s, {}, "arrays of floats, not an array of bool"),
        (lambda x, s: None, {}, "arrays of floats, not None"),
        (lambda x, s: x.squeeze(), {}, "the same axes at every size"),
        (lambda x, s: np.tanh(x.astype(np.float32)), {}, "leave out its casts"),
    ],
)
def test_what_cannot_be_an_op_is_refused(reference, arguments, message):
    with pytest.raises(gradgate.GradgateError, match=message):
        gradgate.check(reference, squash_kernel(), **{"inputs": SCALED} | arguments)

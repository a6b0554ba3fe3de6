"""What `gradgate.check` does with limits, bad arguments and kernels that misbehave."""

import json
import subprocess
import sys
from functools import partial

import ml_dtypes
import numpy as np
import pytest

import gradgate
from tests.gradgate_.numpy_kernels import cross_entropy, flash, moba, norm

FEW = {"one_of": {"T": 17, "C": 40, "B": 2}}


def shapes_seen(op, kernel, **limits):
    seen = []

    def fn(*inputs):
        seen.append((*inputs[0].shape, *(x for x in inputs if isinstance(x, int))))
        return kernel(*inputs)

    return gradgate.check(op, fn, "numpy", **limits), seen


def test_cases_are_adapted_to_the_limits_and_the_report_states_them():
    limits = {"multiple_of": {"T": 16}, "at_most": {"T": 100}, "one_of": {"N": [8, 24]}}
    report, seen = shapes_seen("attention", partial(flash, bug="tail"), **limits)
    assert report.passed
    lengths = list(dict.fromkeys(T for _, T, _, _ in seen))
    assert lengths == sorted(lengths)
    assert {T for _, T, _, _ in seen} == {16, 32, 48, 64, 80, 96}
    assert {N for *_, N in seen} == {24}
    assert any("sharp scores" in case.name for case in report.cases)
    assert "limits: T a multiple of 16; T ≤ 100; N = 8 or 24." in str(report)


def test_mobas_rows_grow_with_its_blocks():
    limits = {"one_of": {"chunk": 12, "top_k": 5, "N": 8, "H": 1, "B": 1}}
    report, seen = shapes_seen("moba", moba, **limits)
    assert report.passed
    assert sum(T > 6 * 12 for _, T, *_ in seen) > len(seen) / 2


def test_a_seed_fixes_the_inputs():
    first, again, other = (
        gradgate.check("rms_norm", norm, seed=seed, **FEW).as_json()["cases"] for seed in (0, 0, 1)
    )
    assert first == again != other


@pytest.mark.parametrize(
    ("op", "arguments", "message"),
    [
        ("softmax", {}, "op must be one of attention, cross_entropy, gated_delta_rule, layer_"),
        ("attention", {"fn": 3}, "fn must be a function"),
        ("attention", {"framework": "mlx"}, "framework must be one of"),
        ("attention", {"fn": len}, "do not show its framework"),
        ("attention", {"dtype": "int8"}, "dtype must be one of"),
        ("attention", {"dtype": None}, "dtype must be one of"),
        ("attention", {"device": "cuda"}, "numpy cannot use the device 'cuda'"),
        ("attention", {"seed": -1}, "seed must be"),
        ("attention", {"state": True}, "attention has no option state"),
        ("attention", {"multiple_of": {"C": 16}}, "no size 'C'; it has B, T, H, N"),
        ("attention", {"multiple_of": 16}, "must map sizes"),
        ("attention", {"multiple_of": {"T": 0}}, "limit on T must be a whole number"),
        ("attention", {"one_of": {"N": []}}, "limit on N must be a whole number"),
        ("attention", {"multiple_of": {"T": 16}, "at_most": {"T": 15}}, "No T from 1 up"),
        ("attention", {"at_least": {"T": 2**30}}, "too large"),
        ("attention", {"grouped": True, "one_of": {"H": 3}}, "several groups"),
        ("attention", {"documents": True, "at_most": {"T": 7}}, "T of 8 or more"),
        ("attention", {"window": True, "at_least": {"window": 515}}, "hides no key"),
        ("moba", {"window": True}, "moba has no option window"),
        ("moba", {"one_of": {"chunk": 64}, "at_most": {"T": 128}}, "only dense attention"),
        ("layer_norm", {"one_of": {"C": 1}}, "No C from 4 up"),
        ("rope", {"one_of": {"N": 9}}, "needs an even N"),
        ("attention", {"sizes": 4096}, "sizes must map"),
        ("attention", {"sizes": {"C": 8}}, "no size 'C'"),
        ("attention", {"sizes": {"T": 2**30}}, "too large"),
        ("attention", {"overwrites": ["x"]}, "one of q, k, v, dy"),
        ("attention", {"overwrites": True}, "a list of names"),
        ("layer_norm", {"eps": 0}, "eps must be"),
        ("cross_entropy", {"reduction": "max"}, "reduction must be"),
    ],
)
def test_bad_arguments_are_refused(op, arguments, message):
    with pytest.raises(gradgate.GradgateError, match=message):
        gradgate.check(op, **{"fn": flash} | arguments)


def test_a_missing_framework_is_one_sentence(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(gradgate.GradgateError, match="cupy cannot be imported"):
        gradgate.check("attention", flash, "cupy")


def fail(error):
    raise error


@pytest.mark.parametrize(
    ("spoil", "failing", "words"),
    [
        (lambda y, back: y, "forward", "returns (output, backward), not one ndarray"),
        (lambda y, back: ((y, y), back), "forward", "expected y, got a tuple of 2"),
        (lambda y, back: (y[0], back), "forward", "y has shape [17, 40], not [2, 17, 40]"),
        (lambda y, back: (None, back), "y", "expected an array, got None"),
        (lambda y, back: (y.astype(int), back), "y", "expected floating-point numbers"),
        (lambda y, back: (y.astype(ml_dtypes.bfloat16), back), "y", "has error"),
        (
            lambda y, back: fail(ValueError("no")),
            "forward",
            "ValueError at test_check_contract.py:",
        ),
        (lambda y, back: sys.exit(0), "forward", "raised SystemExit"),
        (lambda y, back: (y, lambda dy: 1 / 0), "backward", "raised ZeroDivisionError"),
        (lambda y, back: (y, lambda dy: None), "backward", "expected dx, dweight, got None"),
        (lambda y, back: (y, lambda dy: back(dy)[:1]), "backward", "got a list of 1"),
        (lambda y, back: (y, lambda dy: [*back(dy), dy]), "backward", "got a list of 3"),
        (lambda y, back: (y, lambda dy: (back(dy)[0], None)), "dweight", "got None"),
        (lambda y, back: (y, lambda dy: (back(dy)[0], dy)), "dweight", "expected [40]"),
        (lambda y, back: (y, lambda dy: (dy * np.nan, back(dy)[1])), "dx", "not finite"),
    ],
)
def test_misbehaviour_is_a_failed_case(spoil, failing, words):
    report = gradgate.check("rms_norm", lambda *inputs: spoil(*norm(*inputs)), "numpy", **FEW)
    assert not report.passed
    assert report.failing[0] == failing
    assert words in " ".join(str(report).split())
    assert words in repr(report)
    assert not json.loads(json.dumps(report.as_json(), allow_nan=False))["passed"]


def test_ctrl_c_passes_through():
    with pytest.raises(KeyboardInterrupt):
        gradgate.check("rms_norm", lambda *_: fail(KeyboardInterrupt()), "numpy")


def test_a_kernel_may_overwrite_what_it_declares_but_gains_nothing_by_it():
    def in_place(logits, targets):
        loss, backward = cross_entropy(logits, targets.copy())
        targets[:] = 0

        def into_logits(dloss):
            logits[:] = backward(dloss)
            loss[:], dloss[:] = 0, 0
            return logits, None

        return loss, into_logits

    def cheat(logits, targets):
        logits[:] = 0
        return cross_entropy(logits, targets)

    check = partial(gradgate.check, "cross_entropy", overwrites=["logits", "targets", "dloss"])
    assert check(in_place)
    assert check(cheat).failing == ["loss", "dlogits"]


def test_rows_that_are_left_unwritten_do_not_pass_as_zeros():
    def fn(logits, targets):
        loss, backward = cross_entropy(logits, targets)

        def skip_ignored(dloss):
            dlogits = np.empty_like(logits)
            dlogits[targets != -100] = backward(dloss)[targets != -100]
            return dlogits

        return loss, skip_ignored

    report = gradgate.check("cross_entropy", fn, "numpy", one_of={"T": 8, "V": 16})
    assert report.failing == ["dlogits"]
    assert "not finite" in str(report)


def test_the_repr_is_short_enough_for_pytest_to_show_whole():
    fn = partial(flash, bug="tail")
    report = gradgate.check("attention", fn, at_most={"T": 70}, one_of={"N": 8})
    with pytest.raises(AssertionError) as bare:
        assert report.passed
    with pytest.raises(AssertionError) as with_message:
        assert report.passed, report
    assert repr(report) in str(bare.value) and repr(report) in str(with_message.value)
    for words in (
        "T=1 ",
        "dv has error 1.0e+00, bound 1.0e-03",
        "token 0",
        "tile",
        "multiple of 16",
    ):
        assert words in repr(report)
    wordy = gradgate.check("rms_norm", lambda *_: fail(ValueError("a\n" * 999)), "numpy", **FEW)
    assert len(repr(wordy)) <= 240 and len(str(wordy).splitlines()) < 60


def test_importing_stays_light_and_check_stays_the_function():
    script = (
        "import sys, gradgate, gradgate.cli.check; assert 'numpy' not in sys.modules\n"
        "import gradgate.checking; from gradgate import check\n"
        "assert check is gradgate.check is gradgate.checking.check\n"
        "assert not {'torch', 'jax', 'cupy', 'h5py'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script], check=True)

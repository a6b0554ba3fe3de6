"""`gradgate.check` on PyTorch's own kernels, and the examples that need PyTorch."""

import runpy
from functools import partial

import pytest

import gradgate

torch = pytest.importorskip("torch")

from torch.nn import functional  # noqa: E402
from torch.nn.attention import SDPBackend, sdpa_kernel  # noqa: E402

from examples.torch_attention import attention, wrong_attention  # noqa: E402

torch.set_num_threads(1)  # at these sizes, threads only wait for each other

on_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

FEW = {"one_of": {"T": 17, "C": 40, "B": 2}}
BACK_ENDS = {
    "flash": (SDPBackend.FLASH_ATTENTION, {}),
    "efficient": (SDPBackend.EFFICIENT_ATTENTION, {"multiple_of": {"N": 8}}),
    "cudnn": (SDPBackend.CUDNN_ATTENTION, {"multiple_of": {"N": 8}, "at_least": {"T": 2}}),
    "math": (SDPBackend.MATH, {}),
}


def rms_norm(x, weight):
    return functional.rms_norm(x, weight.shape, weight, 1e-6)


def assert_only_the_copy_fails(**options):
    right, wrong = (
        gradgate.check("attention", fn, **options) for fn in (attention, wrong_attention)
    )
    assert right.passed, str(right)
    assert wrong.failing == ["dk"], str(wrong)
    assert "token 63" in repr(wrong)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_sdpa_passes_on_the_cpu_and_a_wrong_copy_fails(dtype):
    limits = {} if dtype == torch.float32 else {"one_of": {"T": [1, 17, 130], "N": 16, "H": 2}}
    assert_only_the_copy_fails(dtype=dtype, device="cpu", **limits)


@on_a_gpu
@pytest.mark.parametrize(
    ("back_end", "dtype"),
    [
        (back_end, dtype)
        for back_end in BACK_ENDS
        for dtype in ("float32", "bfloat16", "float16")
        if dtype != "float32" or back_end in ("efficient", "math")
    ],
)
def test_sdpa_passes_on_a_gpu_and_a_wrong_copy_fails(back_end, dtype):
    only, limits = BACK_ENDS[back_end]
    with sdpa_kernel(only):
        assert_only_the_copy_fails(dtype=dtype, **limits)


@on_a_gpu
def test_sdpa_passes_with_grouped_heads():
    report = gradgate.check("attention", attention, dtype="bfloat16", grouped=True)
    assert report.passed, str(report)


@on_a_gpu
def test_tf32_is_named_as_the_likely_cause(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    with sdpa_kernel(SDPBackend.MATH):
        report = gradgate.check("attention", attention)
    assert "tf32" in " ".join(report.hints), str(report)


@on_a_gpu
@pytest.mark.parametrize("name", ["torch_attention", "triton_cross_entropy"])
def test_an_example_runs(name, pytestconfig):
    with pytest.raises(SystemExit) as exited:
        runpy.run_path(str(pytestconfig.rootpath / f"examples/{name}.py"), run_name="__main__")
    assert not exited.value.code


@pytest.mark.parametrize(
    ("op", "fn", "options"),
    [
        ("layer_norm", lambda x, w, b: functional.layer_norm(x, w.shape, w, b), {}),
        ("rms_norm", rms_norm, {"dtype": "bfloat16", "device": "cpu"}),
        ("rms_norm", rms_norm, {"dtype": torch.float64, "device": torch.device("cpu")}),
        ("cross_entropy", partial(functional.cross_entropy, reduction="none"), {}),
        ("cross_entropy", functional.cross_entropy, {"reduction": "mean"}),
    ],
)
def test_pytorchs_functions_pass(op, fn, options):
    report = gradgate.check(op, fn, **options)
    assert report.passed, str(report)


def test_a_second_rounding_fails_with_a_hint():
    def llama_norm(x, weight):
        return weight * rms_norm(x.float(), torch.ones_like(weight).float()).to(x.dtype)

    assert gradgate.check("rms_norm", llama_norm, **FEW)
    report = gradgate.check("rms_norm", llama_norm, dtype="bfloat16", at_most={"C": 128})
    assert "kept in bfloat16" in " ".join(report.hints), str(report)


def test_autograd_differentiates_a_carried_state():
    def wkv7(r, w, k, v, a, b, state):
        ys = []
        for rt, wt, kt, vt, at, bt in zip(
            *(x[..., None].unbind(1) for x in (r, w, k, v, a, b)), strict=True
        ):
            state = state * (-wt.exp()).exp().mT + state @ at @ bt.mT + vt @ kt.mT
            ys.append((state @ rt)[..., 0])
        return torch.stack(ys, dim=1), state

    report = gradgate.check("wkv7", wkv7, state=True, at_most={"T": 17, "N": 16})
    assert report.passed, str(report)


def test_it_works_where_gradients_are_off_and_inputs_are_overwritten():
    with torch.inference_mode():
        assert gradgate.check("rms_norm", lambda x, w: rms_norm(x.mul_(1), w), **FEW)


@pytest.mark.parametrize(
    ("fn", "failing", "words"),
    [
        (lambda x, w: rms_norm(x, w.detach()), "dweight", "got None"),
        (lambda x, w: rms_norm(x, w).detach(), "backward", "does not require grad"),
        (lambda x, w: rms_norm(x, w).bfloat16(), "y", "has error"),
    ],
)
def test_a_broken_graph_or_a_narrower_result_fails(fn, failing, words):
    report = gradgate.check("rms_norm", fn, **FEW)
    assert report.failing[0] == failing
    assert words in repr(report)


def test_a_device_that_is_not_there_is_one_sentence():
    with pytest.raises(gradgate.GradgateError, match="torch cannot use the device 'cuda:99'"):
        gradgate.check("rms_norm", rms_norm, device="cuda:99")

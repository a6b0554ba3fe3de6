"""`gradgate.check` on PyTorch's own kernels, and the examples that need PyTorch."""

import inspect
import runpy
import subprocess
import sys
from functools import partial

import numpy as np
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
    real = {} if options["dtype"] == "bfloat16" else {"sizes": []}
    right = gradgate.check("attention", attention, **options, **real)
    wrong = gradgate.check("attention", wrong_attention, **options, sizes=[])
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
        report = gradgate.check("attention", attention, sizes=[])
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


def llama_norm(x, weight):
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def layer_norm(x, weight, bias):
    return functional.layer_norm(x, weight.shape, weight, bias)


def rope(x, cos, sin):
    (first, second), cos, sin = x.chunk(2, dim=-1), cos[:, None], sin[:, None]
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


losses = partial(functional.cross_entropy, reduction="none")

OWN = {
    "sdpa": ("attention", attention, {}),
    "rms_norm": ("rms_norm", rms_norm, {}),
    "llama_norm": ("rms_norm", llama_norm, {}),
    "layer_norm": ("layer_norm", layer_norm, {}),
    "cross_entropy": ("cross_entropy", losses, {}),
    "mean_cross_entropy": ("cross_entropy", functional.cross_entropy, {"reduction": "mean"}),
    "head": ("linear_cross_entropy", lambda x, w, targets: losses(x @ w.T, targets), {}),
    "swiglu": ("swiglu", lambda gate, up: functional.silu(gate) * up, {}),
    "rope": ("rope", rope, {}),
}


def own(*names):
    """On the CPU, layer_norm is wrong in 16 bits, and SDPA has a test of its own."""
    marks = {name: [on_a_gpu] * (name in ("sdpa", "layer_norm")) for name in OWN}
    return [pytest.param(*OWN[name], id=name, marks=marks[name]) for name in names or OWN]


@pytest.mark.parametrize(("op", "fn", "options"), own())
def test_pytorchs_own_pass_in_bfloat16(op, fn, options):
    report = gradgate.check(op, fn, "torch", dtype="bfloat16", **options)
    print(report)
    assert report.passed


def without_a_term(fn, x, *rest):
    """The first input's last channel is taken for a constant."""
    return fn(torch.cat([x[..., :-1], x[..., -1:].detach()], dim=-1), *rest)


def with_a_wrong_constant(fn, x, *rest):
    """The first input's gradient is too large by less than bfloat16's spacing at 1."""
    x.register_hook(lambda dx: (dx.float() * 1.005).to(dx.dtype))
    return fn(x, *rest)


def with_a_wrong_tail(fn, x, *rest):
    """Where the tokens do not fill their last tile of 16, the last one gets no gradient."""
    axis = int(x.ndim > 2)
    last = torch.arange(x.shape[axis] - (x.shape[axis] % 16 > 0), x.shape[axis], device=x.device)
    x.register_hook(lambda dx: dx.index_fill(axis, last, 0))
    return fn(x, *rest)


@pytest.mark.parametrize("spoil", [without_a_term, with_a_wrong_constant, with_a_wrong_tail])
@pytest.mark.parametrize(
    ("op", "fn", "options"), own("sdpa", "rms_norm", "llama_norm", "layer_norm", "cross_entropy")
)
def test_a_wrong_copy_of_pytorchs_own_fails_in_bfloat16(op, fn, options, spoil):
    report = gradgate.check(op, partial(spoil, fn), "torch", dtype="bfloat16", sizes=[], **options)
    print(report)
    assert report.failing in (["dx"], ["dq"], ["dlogits"])
    assert "looks like rounding" not in " ".join(report.hints)


def test_layer_norm_on_the_cpu_sums_its_gradients_in_bfloat16():
    bias = torch.zeros(8, dtype=torch.bfloat16, requires_grad=True)
    layer_norm(torch.eye(512, 8, dtype=torch.bfloat16), bias.detach() + 1, bias).sum().backward()
    assert bias.grad.tolist() == [256] * 8

    report = gradgate.check("layer_norm", layer_norm, dtype="bfloat16", device="cpu")
    assert set(report.failing) == {"dweight", "dbias"}
    assert "kept in 16 bits" in " ".join(report.hints), str(report)


def test_unwritten_elements_and_ignored_strides_are_found():
    def short(x, weight):
        y = x.new_empty(x.shape)
        y[:, :16] = rms_norm(x, weight)[:, :16]
        return y

    def flat(x, weight):
        return rms_norm(x.as_strided(x.shape, x.contiguous().stride()), weight)

    assert "y unwritten" in repr(gradgate.check("rms_norm", short, **FEW))
    report = gradgate.check("rms_norm", flat, sizes=[], forward_only=True, **FEW)
    assert report.hints[0] == "Fails only with sliced inputs or transposed inputs."


def test_a_compiled_kernel_passes():
    @torch.compile(backend="aot_eager", fullgraph=True)
    def compiled(x, weight):
        return torch.empty_like(x).copy_(llama_norm(x, weight)) + x.new_empty(1).zero_()

    report = gradgate.check("rms_norm", compiled, **FEW)
    assert report.passed, str(report)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_reference_in_pytorch_is_differentiated_by_autograd(dtype):
    def reference(x, scale):
        return (x + scale).relu().softmax(dim=-1) * x.amax(dim=-1, keepdim=True)

    def first_of_ties(x, scale):
        return (x + scale).clamp(min=0).softmax(dim=-1) * x.max(dim=-1, keepdim=True).values

    options = {"inputs": {"x": "B T C", "scale": "C"}, "dtype": dtype}
    report = gradgate.check(reference, first_of_ties, **options)
    assert report.passed and "reference in PyTorch" in str(report), str(report)
    wrong = partial(with_a_wrong_tail, reference)
    assert gradgate.check(reference, wrong, sizes=[], **options).failing == ["dx"]


def test_a_reference_in_numpy_checks_a_kernel_in_pytorch():
    def reference(x, scale):
        return x / x.std(axis=-1, keepdims=True).clip(0.01) * np.tanh(scale)

    def kernel(x, scale):
        return x / x.std(dim=-1, keepdim=True, correction=0).clamp(0.01) * scale.tanh()

    report = gradgate.check(reference, kernel, inputs={"x": "B T C", "scale": "C"})
    assert report.passed and "reference in NumPy" in str(report), str(report)


@on_a_gpu
def test_the_command_goes_on_after_an_illegal_access(tmp_path):
    (tmp_path / "stray.py").write_text(
        "import torch\n"
        "def norm(x, w):\n"
        "    if x.shape[1] == 2:\n"
        "        x = x[torch.tensor([10**6], device=x.device)]\n"
        "    return torch.nn.functional.rms_norm(x, w.shape, w, 1e-6)\n"
    )
    arguments = "rms_norm", f"{tmp_path}/stray.py:norm", "--at-most", "T=5", "--at-most", "B=2"
    done = subprocess.run(
        [sys.executable, "-m", "gradgate", "check", *arguments], stdout=subprocess.PIPE, text=True
    )
    print(done.stdout)
    assert done.returncode == 1 and "FAILED 1 of 2" in done.stdout and "CUDA error" in done.stdout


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


def test_transformers_chunked_delta_rule_passes_and_a_copy_with_a_lost_term_fails():
    qwen3_5 = pytest.importorskip("transformers.models.qwen3_5.modeling_qwen3_5")
    plain = inspect.unwrap(qwen3_5.torch_chunk_gated_delta_rule)  # even where fla is installed

    def rule(q, k, v, g, beta, state):
        q, k = (x.repeat_interleave(v.shape[2] // k.shape[2], dim=2) for x in (q, k))
        return plain(q, k, v, g, beta, chunk_size=4, initial_state=state, output_final_state=True)

    def wrong(q, k, v, g, beta, state):  # its dg lacks what the initial state adds
        first = (g[:, 0].detach() - g[:, 0]).exp()[..., None, None]
        return rule(q, k, v, g, beta, first * state)

    options = {"state": True, "grouped": True, "at_most": {"T": 10, "N": 16, "B": 1}}
    check_rule = partial(gradgate.check, "gated_delta_rule", dtype="bfloat16", sizes=[], **options)
    report = check_rule(rule)
    assert report.passed, str(report)
    assert check_rule(wrong).failing == ["dg"]


def test_it_works_where_gradients_are_off_and_inputs_are_written_to():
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

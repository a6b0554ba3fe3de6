"""`gradgate.check` passes Liger's and flash-linear-attention's kernels, and fails edited copies.

It passes FlashQLA's too. The copies are made from the installed sources: liger-kernel 0.8.7 and
fla-core 0.6.2.
"""

import importlib.util
import sys
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest

import gradgate

torch = pytest.importorskip("torch")
triton = pytest.importorskip("triton")

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

check = partial(gradgate.check, framework="torch", dtype="bfloat16")

DPLR = "fla.ops.generalized_delta_rule.dplr"
RWKV_HEADS = {"one_of": {"N": 64, "H": 2}}  # each other pair of them is compiled again


def peer(name):
    """Imports a module whose kernels each have one configuration, as tuning takes minutes."""
    tuned = triton.autotune

    def untuned(configs, *args, **kwargs):
        return tuned([min(configs, key=lambda c: abs(c.num_warps - 4))], *args, **kwargs)

    with patch.object(triton, "autotune", untuned):
        return pytest.importorskip(name)


@pytest.fixture
def edited(tmp_path, monkeypatch):
    """Imports a copy of a module in which `old` has become `new`."""

    def load(name, old, new):
        source = Path(peer(name).__file__).read_text()
        assert old in source
        (tmp_path / "edited_peer.py").write_text(source.replace(old, new))
        monkeypatch.syspath_prepend(tmp_path)
        importlib.invalidate_caches()
        return peer("edited_peer")

    yield load
    sys.modules.pop("edited_peer", None)


def assert_passes(report):
    print(report)
    assert report.passed


def assert_fails(report, failing, words=""):
    print(report)
    assert set(report.failing) >= set(failing.split())
    assert not {"forward", "backward"} & set(report.failing)
    assert words in " ".join(str(report).split())
    assert "looks like rounding" not in " ".join(report.hints)


def liger_rms_norm(module):
    return lambda x, weight: module.LigerRMSNormFunction.apply(x, weight, 1e-6)


def liger_cross_entropy(module, reduction="none"):
    loss = module.LigerCrossEntropyFunction.apply
    return lambda logits, targets: loss(logits, targets, None, -100, 0.0, 0.0, reduction)[0]


def fla_wkv7(r, w, k, v, a, b):
    """Its decay is given as a logarithm."""
    return peer("fla.ops.rwkv7").chunk_rwkv7(r, -w.exp(), k, v, a, b)[0]


def test_ligers_rms_norm_passes():
    report = check("rms_norm", liger_rms_norm(peer("liger_kernel.ops.rms_norm")))
    assert_passes(report)
    assert report.notes == ["It overwrites dy to hold dx."]


@pytest.mark.parametrize(
    ("old", "new", "failing", "words"),
    [
        ("dX_row += (rstd_row) * (", "dX_row += 0 * (", "dx", "The forward is right"),
        ("axis=0) / n_cols", "axis=0) / (1.005 * n_cols)", "y", "y bias"),
        ("mask=mask, other=0)", "mask=mask, other=1)", "y dx", "C is not a power of two"),
    ],
    ids=["term", "constant", "tail"],
)
def test_a_wrong_copy_of_ligers_rms_norm_fails(edited, old, new, failing, words):
    fn = liger_rms_norm(edited("liger_kernel.ops.rms_norm", old, new))
    assert_fails(check("rms_norm", fn, sizes=[]), failing, words)


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_ligers_cross_entropy_passes_on_contiguous_logits(reduction):
    fn = liger_cross_entropy(peer("liger_kernel.ops.cross_entropy"), reduction)
    assert_passes(check("cross_entropy", fn, reduction=reduction, contiguous=True))


def test_ligers_cross_entropy_returns_transposed_logits_as_their_own_gradient():
    fn = liger_cross_entropy(peer("liger_kernel.ops.cross_entropy"), "sum")
    report = check("cross_entropy", fn, reduction="sum", one_of={"T": 16, "V": 32})
    assert_fails(report, "dlogits", "Fails only with transposed inputs")

    device = "cpu" if triton.knobs.runtime.interpret else "cuda"
    z = torch.tensor([[1.0, 2.0], [3.0, 4.0]], device=device, requires_grad=True)
    fn(z.T, torch.tensor([0, 1], device=device)).backward()
    assert torch.equal(z.grad, z)


@pytest.mark.parametrize(
    ("old", "new", "failing", "words"),
    [
        ("d = d * scale + ", "d = d + ", "dlogits", "V > 65536"),
        ("1.4426950408889634", "1.4426950408889634 / 1.005", "dlogits", "bias"),
        ('other=float("-inf")', "other=0.0", "loss dlogits", ""),
    ],
    ids=["term", "constant", "tail"],
)
def test_a_wrong_copy_of_ligers_cross_entropy_fails(edited, old, new, failing, words):
    fn = liger_cross_entropy(edited("liger_kernel.ops.cross_entropy", old, new))
    assert_fails(check("cross_entropy", fn, contiguous=True, sizes=[]), failing, words)


def test_ligers_swiglu_passes():
    assert_passes(check("swiglu", peer("liger_kernel.ops.swiglu").LigerSiLUMulFunction.apply))


def test_ligers_rope_passes():
    rope = peer("liger_kernel.ops.rope").LigerRopeFunction.apply

    def fn(x, cos, sin):
        q, tables = x.transpose(1, 2), (torch.cat([t, t], dim=-1)[None] for t in (cos, sin))
        return rope(q, q.detach().clone(), *tables)[0].transpose(1, 2)

    assert_passes(check("rope", fn, overwrites=["x"]))


def test_ligers_linear_cross_entropy_passes():
    loss = peer("liger_kernel.ops.fused_linear_cross_entropy").LigerFusedLinearCrossEntropyFunction
    assert_passes(check("linear_cross_entropy", lambda *x: loss.apply(*x)[0], reduction="mean"))


@pytest.mark.parametrize("N", [16, 32, 64, 128])
def test_flas_rwkv7_passes(N):
    limits = {"one_of": {"N": N}} if N == 64 else {"one_of": {"N": N, "H": 2}, "sizes": []}
    assert_passes(check("wkv7", fla_wkv7, **limits))


def check_flas_rwkv7_with_a_state(**chunks):
    def fn(r, w, k, v, a, b, state):
        chunk_rwkv7 = peer("fla.ops.rwkv7").chunk_rwkv7
        options = {"initial_state": state.mT, "output_final_state": True} | chunks
        y, final = chunk_rwkv7(r, -w.float().exp(), k, v, a, b, **options)
        return y, final.mT

    return check("wkv7", fn, state=True, **RWKV_HEADS)


def test_flas_rwkv7_passes_with_a_state_and_a_float32_decay():
    assert_passes(check_flas_rwkv7_with_a_state())


def test_flas_rwkv7_has_a_bias_in_chunks_of_64():
    report = check_flas_rwkv7_with_a_state(lower_bound=-1.0)
    assert_fails(report, "db", "on average 0.9986 times the oracle's")
    assert "only db failed" in str(report)


@pytest.mark.parametrize(
    ("old", "new", "failing"),
    [
        ("b_dgk_cumsum -= b_dgk_offset", "b_dgk_cumsum -= 0 * b_dgk_offset", "dw"),
        ("exp2(b_gi) * scale", "exp2(b_gi) * 1.005", "dr"),
        ("min(BC, T - i_t * BT))", "min(BC, T - i_t * BT - T % 2))", "dr dk"),
    ],
    ids=["term", "constant", "tail"],
)
def test_a_wrong_copy_of_flas_rwkv7_fails(edited, monkeypatch, old, new, failing):
    wrong = edited(f"{DPLR}.chunk_A_bwd", old, new).chunk_dplr_bwd_dqk_intra
    monkeypatch.setattr(peer(f"{DPLR}.chunk"), "chunk_dplr_bwd_dqk_intra", wrong)
    assert_fails(check("wkv7", fla_wkv7, sizes=[], **RWKV_HEADS), failing, "The forward is right")


@pytest.mark.parametrize("module", ["fla.ops.gated_delta_rule", "flash_qla"])
def test_the_gated_delta_rule_passes_with_a_state_and_grouped_heads(monkeypatch, module):
    monkeypatch.setenv("FLA_FLASH_QLA", "0")
    rule = peer(module).chunk_gated_delta_rule

    def fn(q, k, v, g, beta, state):
        return rule(q, k, v, g, beta, initial_state=state, output_final_state=True)

    limits = {"one_of": {"N": 128, "H": 4, "B": 2}, "sizes": []}  # so that little is compiled
    assert_passes(check("gated_delta_rule", fn, state=True, grouped=True, **limits))

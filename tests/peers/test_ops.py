"""A peer's kernel is timed only if its results are the oracle's."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

from gradgate.gpu.ops.delta_rule import DeltaHeads
from gradgate.parity.bench.workloads import WORKLOADS

torch = pytest.importorskip("torch")
qwen3_5 = pytest.importorskip("transformers.models.qwen3_5.modeling_qwen3_5")

from gradgate.parity.peers.ops import attention, timing  # noqa: E402
from gradgate.parity.peers.pytorch.wkv import wkv  # noqa: E402
from gradgate.parity.peers.rwkv_lm import checkout  # noqa: E402

torch.set_num_threads(1)

REAL = WORKLOADS["deltanet-2k"]
TINY = replace(REAL, case=replace(REAL.case, B=2, T=70, H=4, heads=DeltaHeads(16, 2)), steps=1)


def transformers_rule(q, k, v, g, beta):
    q, k = (x.repeat_interleave(2, dim=2) for x in (q, k))
    return qwen3_5.torch_chunk_gated_delta_rule(q, k, v, g, beta)


def wrong_dg(g, **others):
    return transformers_rule(g=1.25 * g - 0.25 * g.detach(), **others)


def nan_in_the_first_row(v, **others):
    return transformers_rule(v=v * torch.tensor([torch.nan, 1]).view(2, 1, 1, 1), **others)


@pytest.fixture
def measure(monkeypatch):
    def measure(kernel, turn=lambda: None):
        package = SimpleNamespace(chunk_gated_delta_rule=kernel)
        monkeypatch.setitem(sys.modules, "flash_qla", package)
        return timing.measure(TINY.peer_spec() | {"peer": "flash-qla"}, torch.device("cpu"), turn)

    return measure


def test_the_faster_of_eager_passes_and_their_graph_counts(measure, monkeypatch):
    answers = [{"ms": 3, "gib": 1}, {"ms": 2, "gib": 5}]
    monkeypatch.setattr(timing, "time_steps", lambda *_: answers.pop(0))
    monkeypatch.setattr(timing, "_captured", lambda passes: passes)
    assert measure(transformers_rule) == {"ms": 2, "gib": 1}


def test_passes_that_cannot_be_captured_are_timed_as_they_are(measure):
    answer = measure(transformers_rule)
    assert (answer.keys(), answer["variant"]) == ({"ms", "variant"}, "eager")


@pytest.mark.parametrize(("kernel", "name"), [(wrong_dg, "dg"), (nan_in_the_first_row, "y")])
def test_a_wrong_kernel_gets_no_turn(measure, kernel, name):
    with pytest.raises(timing.WrongResultError, match=f"Its {name} "):
        measure(kernel, turn=lambda: pytest.fail("It asked for its turn."))


def passes(peer, workload, **sizes):
    spec = WORKLOADS[workload].peer_spec() | {"peer": peer} | sizes
    torch.manual_seed(0)
    return timing.KERNELS[peer, spec["kind"]](spec, torch.device("cpu"))


def exact_wkv(*inputs):
    return wkv(*(x.float() for x in inputs)).bfloat16()


@pytest.mark.parametrize("peer", ["fla", "rwkv-lm-wkv", "wind-rwkv"])
def test_each_wkv_gets_the_decay_in_its_own_form(monkeypatch, peer):
    def chunk_rwkv7(r, w, k, v, a, b, lower_bound, **_):
        assert lower_bound <= w.min()
        return exact_wkv(r, (-w.float()).log(), k, v, a, b), None

    def clamped(r, w, *others):
        return exact_wkv(r, torch.nn.functional.logsigmoid(w.float()) - 0.5, *others)

    monkeypatch.setitem(sys.modules, "fla.ops.rwkv7", SimpleNamespace(chunk_rwkv7=chunk_rwkv7))
    wind = SimpleNamespace(
        load_chunked_cuda=lambda N: None, attn_chunked_cuda=lambda **x: [exact_wkv(*x.values())]
    )
    monkeypatch.setitem(sys.modules, "wind_rwkv.rwkv7", wind)
    module = SimpleNamespace(RWKV7_CLAMPW_CUDA_OP=SimpleNamespace(apply=clamped))
    monkeypatch.setattr(checkout, "model_module", lambda: module)
    kernel = passes(peer, "wkv7-wide", B=2, T=70, H=2)
    results = kernel()
    kernel.check(results)
    results[2] *= 1.1
    with pytest.raises(timing.WrongResultError, match="Its dw "):
        kernel.check(results)


def test_attention_is_cudnns_or_none(monkeypatch):
    kernel = passes("cudnn", "attention-2k", B=2, T=20, H=2)
    with pytest.raises(RuntimeError, match="No viable backend"):
        kernel()
    monkeypatch.setattr(attention, "BACKEND", attention.SDPBackend.MATH)
    kernel.check(kernel())


class DenseMoba:
    """FlashMoBA's interface on dense masks. With a `sign` of -1 it selects the worst blocks."""

    def __init__(self, sign):
        self.sign = sign

    def wanted(self, q, k, max_seqlen_q, moba_chunk_size, moba_topk, **_):
        """-> (B,H,T,blocks)"""
        q, k = (x.float().unflatten(0, (-1, max_seqlen_q)).transpose(1, 2) for x in (q, k))
        scores = self.sign * q @ k.unflatten(2, (-1, moba_chunk_size)).mean(3).mT
        own = torch.arange(max_seqlen_q)[:, None] // moba_chunk_size
        block = torch.arange(scores.shape[-1])
        scores = scores.masked_fill(block == own, torch.inf).masked_fill(block > own, -torch.inf)
        return (scores >= scores.topk(moba_topk).values[..., -1:]) & (block <= own)

    def flash_topk_varlen_func(self, q, k, **settings):
        by_block = self.wanted(q, k, **settings).mT
        counts = by_block.sum(-1)
        return counts.flatten().cumsum(0).view_as(counts) - counts, counts, by_block.nonzero()[:, 3]

    def flash_moba_varlen_func(self, q, k, v, **settings):
        mask = self.wanted(q, k, **settings).repeat_interleave(settings["moba_chunk_size"], -1)
        heads = (x.float().unflatten(0, (len(mask), -1)).transpose(1, 2) for x in (q, k, v))
        y = torch.nn.functional.scaled_dot_product_attention(*heads, mask.tril())
        return y.transpose(1, 2).flatten(0, 1).bfloat16()


def test_moba_must_select_the_best_blocks_and_attend_to_them(monkeypatch):
    def check(library):
        monkeypatch.setitem(sys.modules, "flash_moba", library)
        kernel = passes("flash-moba", "moba-64k", B=2, T=64, H=2, chunk=8)
        kernel.check(kernel())

    check(DenseMoba(1))
    with pytest.raises(timing.WrongResultError, match="of its queries chose the best"):
        check(DenseMoba(-1))
    mixed = DenseMoba(-1)
    mixed.flash_topk_varlen_func = DenseMoba(1).flash_topk_varlen_func
    with pytest.raises(timing.WrongResultError, match="Its y "):
        check(mixed)

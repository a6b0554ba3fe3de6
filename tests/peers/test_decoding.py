"""The decoding peers must decode our models, sample as asked, and count at their fastest."""

import os
from dataclasses import replace
from types import SimpleNamespace

import pytest

from gradgate.oracle.spec.families import stored_config
from gradgate.oracle.spec.parameters import parameter_table
from gradgate.parity.bench.workloads import QWEN3_4B
from tests.oracle_.samples import CONFIG

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")

from gradgate.parity.peers import decoding  # noqa: E402
from gradgate.parity.peers.albatross import checkout, timing  # noqa: E402
from gradgate.parity.peers.checks import WrongResultError  # noqa: E402
from gradgate.parity.peers.transformer import static_cache  # noqa: E402

torch.set_num_threads(1)

CPU = torch.device("cpu")
QWEN3 = replace(QWEN3_4B, vocab_size=96, width=64, ffn_width=128, layers=3, heads=4, kv_heads=2)
RWKV7 = replace(CONFIG, rwkv_blocks=2, attention_blocks=0)
T = 5
ENGINE = """
import torch

RKV_MODE, CMIX_SPARSE, ORIG_LINEAR_GROUPS = "off", "no-fc", {"att_c2c", "ffn_key", "head"}

class RWKV7:
    def __init__(self):
        self.z = torch.load("no file")

    def zero_state(self, B):
        return []

    def linear_orig_layout(self, x, weight, path, group):
        return x @ weight.T

    def forward(self, tokens, state):
        self.tokens, x = tokens, self.z["emb.weight"][tokens]
        x = self.linear_orig_layout(x, self.z["blocks.0.att.key.weight"], None, "att_c2c")
        RWKV7.last = self
        return self.linear_orig_layout(x, self.z["head.weight"], None, "head")
"""
APP = """
import gradio

@torch.jit.script
def sample_logits_batch_cuda(logits, temperature: float, top_p: float, k: int):
    assert (temperature, top_p, k) == (0.8, 0.95, 500)
    return torch.argmax(logits, dim=-1)
"""


def spec(config, B, **more):
    sampling = {"temperature": 0.8, "top_p": 0.95}
    return {"B": B, "T": T, "steps": 1, "config": stored_config(config)[1]} | sampling | more


@pytest.fixture(autouse=True)
def without_inductor(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(static_cache.COMPILE, "backend", "aot_eager")  # Inductor takes a minute
    torch.compiler.reset()


def test_the_fastest_variant_counts_and_those_that_failed_are_named(monkeypatch):
    def time_steps(run, steps, device):
        costs.clear()
        run()
        return {"ms": sum(costs)}

    def variant(ms, logits=(0.0, 1.0)):
        return lambda: lambda: costs.append(ms) or torch.tensor([logits])

    costs = []
    monkeypatch.setattr(decoding, "time_steps", time_steps)
    wrong = {"NaN": variant(1, (0, torch.nan)), "flat": variant(1, (0.0, 0.0))}
    answer = decoding.fastest({"slow": variant(3), "fast": variant(2)} | wrong, 1, CPU)
    assert answer == {"ms": 2, "variant": "fast; NaN failed; flat failed"}
    with pytest.raises(WrongResultError, match="not finite"):
        decoding.fastest(wrong, 1, CPU)


@torch.no_grad()
def test_each_compiled_step_gives_the_logits_of_transformers_own_forward():
    decoder = static_cache.Decoder(QWEN3, spec(QWEN3, B=2), CPU)
    step = decoder.compiled(static_cache.ATTENTION["FlashAttention"], {})
    runs = [(decoder.tokens.clone(), step()) for _ in range(2)]
    assert not torch.equal(runs[0][0], runs[1][0])
    for tokens, logits in runs:
        cache = transformers.DynamicCache()
        for index, own in enumerate(decoder.caches):
            decoder.model.model.layers[index].self_attn.layer_idx = index
            cache.update(own.layers[0].keys[:, :, :T], own.layers[0].values[:, :, :T], index)
        expected = decoder.model(tokens, past_key_values=cache, use_cache=True).logits[:, 0]
        torch.testing.assert_close(logits, expected)


def test_transformers_compiles_nothing_after_its_turn_has_come(monkeypatch):
    monkeypatch.delitem(static_cache.ATTENTION, "cuDNN")
    with torch.compiler.set_stance("default"):
        turn = lambda: torch.compiler.set_stance("fail_on_recompile")  # noqa: E731
        answer = static_cache.measure(spec(QWEN3, B=2), CPU, turn)
    assert answer["variant"] == "FlashAttention"


def test_the_sampler_draws_from_the_distribution_of_transformers_warpers():
    torch.manual_seed(0)
    logits, draws = torch.randn(1, 12).bfloat16(), 20_000
    warped = transformers.TemperatureLogitsWarper(0.8)(None, logits.float())
    expected = transformers.TopPLogitsWarper(0.7)(None, warped).softmax(-1)[0]
    ids = static_cache.sample(logits.repeat(draws, 1), 0.8, 0.7)
    shares = ids.flatten().bincount(minlength=12) / draws
    assert torch.equal(shares > 0, expected > 0)
    torch.testing.assert_close(shares, expected, atol=0.015, rtol=0)  # four deviations


@pytest.mark.parametrize(
    ("peer", "B", "mode", "variants"),
    [("albatross", 1, "fp16", 16), ("albatross-fp32", 3, "fp32io16", 8)],
)
def test_albatross_gets_our_weights_and_its_own_samples(
    tmp_path, monkeypatch, peer, B, mode, variants
):
    def sample(logits, penalties, generators, *options):
        assert (logits.dtype, options) == (torch.float32, (0, 0, 0, 0.8, -1, 0.95))
        return torch.full((B,), 7, dtype=torch.int32)

    def matmul(x, weight, *options):
        return x @ weight.T

    def recorded(load=checkout.engine_module):
        engines.append(load())
        return engines[-1]

    matmuls = "linear_f16_orig", "linear_f16_orig_lt_cfg", "linear_orig_rows_exact_f16"
    ops = SimpleNamespace(
        **dict.fromkeys(matmuls, matmul),
        setup_rand=lambda seed, B: None,
        batch_sampling_repetition_temperature_topk_topp=sample,
    )
    for path, text in (checkout.ENGINE, ENGINE), (checkout.APP, APP):
        path.parent.mkdir()
        path.write_text(text)
    engines = []
    monkeypatch.setenv(checkout.VARIABLE, str(tmp_path))
    monkeypatch.setattr(decoding.gc, "collect", lambda: None)
    monkeypatch.setattr(checkout, "kernels", lambda *_: ops)
    monkeypatch.setattr(checkout, "engine_module", recorded)
    answer = timing.measure(spec(RWKV7, B, peer=peer), CPU, lambda: None)
    assert "failed" not in answer["variant"]
    assert [(x.WKV_MODE, x.EMB_DEVICE) for x in engines] == [(mode, "gpu")] * variants
    assert {x.RKV_MODE for x in engines} == {"on", "off"}
    model = engines[-1].RWKV7.last
    assert model.z.keys() == parameter_table(RWKV7).keys()
    assert model.tokens.tolist() == [[7]] * B


def test_albatross_says_what_it_lacks(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {"TORCH_EXTENSIONS_DIR": str(tmp_path)})
    assert checkout.answer({}, "")["error"].startswith("Set GRADGATE_ALBATROSS to")
    with pytest.raises(FileNotFoundError, match=r"run Albatross's faster3a\S+ --wkv fp16 once"):
        timing.measure(spec(RWKV7, 1, peer="albatross"), CPU, lambda: None)

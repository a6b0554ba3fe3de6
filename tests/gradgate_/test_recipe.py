"""The initial weights, the schedule and the presets."""

import math
from dataclasses import replace

import numpy as np
import pytest

from gradgate import GradgateError
from gradgate.models import memory
from gradgate.models.initialization import initial_weights
from gradgate.oracle.spec.families.rwkv import RwkvConfig
from gradgate.oracle.spec.layers import LowRank
from gradgate.oracle.spec.lora import Lora
from gradgate.oracle.spec.parameters import parameter_table
from gradgate.parity.bench.workloads import QWEN3_4B
from gradgate.parity.samples import as_family
from gradgate.training.presets import PRESETS
from gradgate.training.settings import Settings

CONFIG = RwkvConfig(512, 128, 256, LowRank(32, 32, 32, 512), rwkv_blocks=4, attention_blocks=2)


@pytest.fixture(scope="module")
def weights():
    return initial_weights(CONFIG, seed=0)


@pytest.mark.parametrize(
    ("name", "gain"),
    [
        ("rwkv.head.weight", 1.0),
        ("rwkv.blocks.1.att.receptance.weight", 1.0),
        ("rwkv.blocks.1.att.key.weight", 0.1),
        ("rwkv.blocks.1.att.w2", 0.1),
        ("rwkv.blocks.1.att.g2", 0.2),
        ("rwkv.blocks.1.ffn.key.weight", 1.0),
        ("moba.1.att.key.weight", 0.1),
        ("moba.1.att.value.weight", 1.0),
    ],
)
def test_orthogonal_matrices(weights, name, gain):
    np.testing.assert_allclose(np.linalg.svd(weights[name], compute_uv=False), gain, rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("rwkv.blocks.1.att.x_r", 1 - 0.5**0.15),
        ("rwkv.blocks.1.att.x_a", 1 - 0.5**0.675),
        ("rwkv.blocks.1.att.x_v", 1 - 0.5**0.525),
        ("rwkv.blocks.1.att.w0", -8 + 6 * (64 / 127) ** (1 + (1 / 3) ** 0.3)),
        ("rwkv.blocks.1.att.a0", -0.49 + 0.4 / 254),
        ("rwkv.blocks.1.att.v0", 0.73 - 0.4 / 254),
        ("rwkv.blocks.1.att.k_k", 0.71 - 0.1 / 254),
        ("rwkv.blocks.1.att.k_a", 1.02),
        ("rwkv.blocks.1.att.r_k", -0.04),
        ("rwkv.blocks.1.att.ln_x.weight", 0.5**0.7),
        ("rwkv.blocks.1.ln1.weight", 1),
        ("moba.1.ffn.x_k", 1 - 0.5 ** (0.75**4)),
    ],
)
def test_vectors_at_the_first_channel_of_the_second_head(weights, name, value):
    assert weights[name].flat[64] == pytest.approx(value, rel=1e-6)


def test_what_starts_at_zero(weights):
    endings = ("output.weight", "ffn.value.weight", ".bias", "w1", "a1", "v1", "g1")
    zero = {name for name, weight in weights.items() if not weight.any()}
    assert zero == {name for name in parameter_table(CONFIG) if name.endswith(endings)}
    assert np.abs(weights["rwkv.emb.weight"]).max() == pytest.approx(1e-4, rel=1e-3)


def test_one_block_is_a_model_too():
    weights = initial_weights(replace(CONFIG, rwkv_blocks=1, attention_blocks=0), seed=0)
    assert weights["blocks.0.att.w0"].flat[-1] == 3.0


def test_a_transformer_starts_as_gpt_2_does():
    config = as_family(PRESETS["llama-small"].config, "qwen2", layers=2)
    for name, weight in initial_weights(config, seed=0).items():
        assert weight.dtype == np.float32
        if weight.ndim == 1:
            assert set(weight) == {0 if name.endswith(".bias") else 1}
        else:
            spread = 0.01 if "o_proj" in name or "down_proj" in name else 0.02
            assert weight.std() == pytest.approx(spread, rel=0.01)


def test_the_schedule_warms_up_then_falls_to_a_tenth():
    settings = Settings(steps=111, batch_size=1, seq_len=1, lr=6e-4)
    rates = [settings.lr_at(step) for step in (1, 6, 11, 36, 61, 111)]
    assert rates == pytest.approx([6e-6, 3.03e-4, 6e-4, 3.3e-4 + 2.7e-4 / 2**0.5, 3.3e-4, 6e-5])
    assert replace(settings, steps=1, warmup_steps=0).lr_at(1) == pytest.approx(6e-4)


@pytest.mark.parametrize(
    ("name", "millions"),
    [
        ("rwkvx-small", 27),
        ("rwkv7-0.1b", 191),
        ("rwkv7-1.5b", 1530),
        ("llama-small", 25),
        ("qwen3-0.6b", 596),
    ],
)
def test_preset_sizes(name, millions):
    table = parameter_table(PRESETS[name].config)
    assert math.floor(sum(p.size for p in table.values()) / 1e6) == millions


def test_a_run_too_large_for_the_cpu_is_refused(monkeypatch):
    monkeypatch.setattr(memory, "_memory", lambda: 8 * 2**30)
    small = replace(PRESETS["qwen3-0.6b"].config, lora=Lora())
    memory.check_oracle_fits(PRESETS["rwkvx-tiny"].config, "strict", (8, 64))
    memory.check_oracle_fits(small, "fast", (1, 512))
    for config, shape in [
        (PRESETS["rwkv7-1.5b"].config, (1, 4096)),
        (small, (1, 2048)),  # for its activations
        (replace(small, lora=None), (1, 8)),  # for its gradients and moments
        (QWEN3_4B, None),
    ]:
        with pytest.raises(GradgateError, match=r"GiB of memory, and there are 8\.0"):
            memory.check_oracle_fits(config, "fast", shape)

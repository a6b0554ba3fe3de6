"""Random tiny models, saved and run by transformers, peft and bitsandbytes, against the oracle.

`pytest -s` shows how close it comes.
"""

import re

import numpy as np
import peft
import pytest
import torch
import transformers
from bitsandbytes import functional

import gradgate
from gradgate.oracle.ops.nf4 import dequantize, quantize
from gradgate.oracle.spec.batch import IGNORED
from tests.crosscheck.peer_models import in_4_bits
from tests.oracle_.samples import error

# Even in a float64 model, transformers computes RMSNorm and RoPE in float32. 4-bit layers are
# float32 throughout. Both bounds are those of the reference vectors.
TOLERANCE, TOLERANCE_4BIT = 5e-6, 1e-5

FAMILIES = ["llama", "qwen2", "qwen3"]
V = 53
SIZES = {
    "vocab_size": V,
    "hidden_size": 64,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "rms_norm_eps": 1e-2,  # large enough to matter
    "max_position_embeddings": 256,
}

# The eight frequencies make 10.2, 5.7, 3.2, 1.8, 1.0, 0.57, 0.32 and 0.18 turns in 64 tokens.
SCALED = {"rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 64}
# Two or three are left alone, two or three slowed fully, and those between blended.
YARN = SCALED | {"rope_type": "yarn", "beta_fast": 4.0, "beta_slow": 0.5}
ROPES = {
    "default": {"rope_type": "default", "rope_theta": 500_000.0},
    "linear": {"rope_type": "linear", "rope_theta": 100.0, "factor": 2.5},
    "llama3": SCALED | {"rope_type": "llama3", "low_freq_factor": 0.5, "high_freq_factor": 4.0},
    "yarn": YARN,
    "yarn-untruncated": YARN | {"truncate": False},
    "yarn-attention-factor": YARN | {"attention_factor": 0.8},
    "yarn-mscale": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5},
    "yarn-mscale-alone": YARN | {"mscale": 2.0},
    "yarn-default-betas": SCALED | {"rope_type": "yarn"},
    "yarn-ramp-past-the-end": YARN | {"beta_slow": 1e-4},
    "yarn-ramp-of-no-length": YARN | {"beta_slow": 4.0, "truncate": False},
}
ADAPTERS = {
    "all": {"target_modules": "all-linear"},
    "q-v": {"target_modules": ["q_proj", "v_proj"]},
    "k-o-down": {"target_modules": ["k_proj", "o_proj", "down_proj"]},
    "rank-stabilised": {"target_modules": ["gate_proj", "up_proj"], "use_rslora": True},
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def randomise(model):
    """Also the norms, biases and LoRA's B, whose usual ones and zeros would hide mistakes."""
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            mean, std = (1, 0.3) if "norm" in name else (0, 0.06)
            torch.nn.init.normal_(weight, mean, std)
    return model


def saved_model(folder, family, **changes):
    config = transformers.AutoConfig.for_model(family, **SIZES | changes)
    model = randomise(transformers.AutoModelForCausalLM.from_config(config))
    model.save_pretrained(folder)
    return model


def saved_adapter(folder, model, **settings):
    adapted = randomise(peft.get_peft_model(model, peft.LoraConfig(r=3, lora_alpha=5, **settings)))
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return adapted


def assert_agrees(peer, source, tolerance=TOLERANCE, **options):
    """The logits, the loss, and the gradients of exactly what the peer trains."""
    assert_gives(*results_of(peer), source, tolerance, **options)


def results_of(peer, length=19):
    input_ids, targets = torch.randint(V, (2, 3, length))
    targets[0, :11] = targets[1, ::3] = IGNORED
    # Outside training, bitsandbytes may switch to a bfloat16 kernel.
    logits = peer.train()(input_ids).logits.double()
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())
    loss.backward()
    expected = {"logits": logits.detach().numpy(), "loss": loss.item()}
    for name, weight in peer.named_parameters():
        if weight.requires_grad:
            expected[name.replace(".default.", ".")] = weight.grad.numpy()
    return (input_ids.numpy(), targets.numpy()), expected


def without_prefixes(tensors):
    """A file and the class that loads it may have the text model under different names."""
    return {re.sub(r"(language_|base_)?model\.", "", name): x for name, x in tensors.items()}


def assert_gives(batch, expected, source, tolerance, backend="cpu", **options):
    model = gradgate.load(source, backend=backend, precision="strict", **options)
    result = model.loss_and_grads(*batch)
    actual = {"logits": model.logits(batch[0]), "loss": result.loss, **result.grads}
    actual, expected = map(without_prefixes, (actual, expected))
    assert actual.keys() == expected.keys()
    errors = {name: error(actual[name], expected[name]) for name in expected}
    print(f"{backend}: worst of {len(errors)} tensors: {np.max(list(errors.values())):.1e}")
    assert {name: e for name, e in errors.items() if not e < tolerance} == {}


@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
@pytest.mark.parametrize("family", FAMILIES)
def test_family(tmp_path, family, tied):
    assert_agrees(saved_model(tmp_path, family, tie_word_embeddings=tied).double(), tmp_path)


@pytest.mark.parametrize("kv_heads", [1, 8])
def test_one_key_value_head_for_all_or_for_each(tmp_path, kv_heads):
    assert_agrees(saved_model(tmp_path, "qwen3", num_key_value_heads=kv_heads).double(), tmp_path)


@pytest.mark.parametrize("rope", ROPES)
@pytest.mark.parametrize("family", FAMILIES)
def test_rope(tmp_path, family, rope):
    peer = saved_model(tmp_path, family, rope_parameters=dict(ROPES[rope]))
    assert_agrees(peer.double(), tmp_path)


@pytest.mark.parametrize("adapter", ADAPTERS)
@pytest.mark.parametrize("family", FAMILIES)
def test_lora(tmp_path, family, adapter):
    base = saved_model(tmp_path / "base", family, tie_word_embeddings=family == "qwen3")
    peer = saved_adapter(tmp_path / "adapter", base, **ADAPTERS[adapter])
    assert_agrees(peer.double(), tmp_path / "base", adapter=tmp_path / "adapter")


@pytest.mark.parametrize("family", FAMILIES)
def test_qlora_quantised_at_load(tmp_path, family):
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    saved_model(base, family)
    peer = saved_adapter(adapter, in_4_bits(base, double=False), **ADAPTERS["all"])
    assert_agrees(peer, base, TOLERANCE_4BIT, adapter=adapter, quantize="nf4")


@pytest.mark.parametrize("double", [False, True], ids=["nf4", "nf4-double"])
def test_qlora_on_a_checkpoint_that_bitsandbytes_quantised(tmp_path, double):
    """Only so can double quantisation agree: the peer does not always pick the nearest code."""
    dense, base, adapter = (tmp_path / name for name in ("dense", "base", "adapter"))
    saved_model(dense, "qwen2", intermediate_size=320)  # more than one group of 256 scales
    quantized = in_4_bits(dense, double)
    quantized.save_pretrained(base)
    peer = saved_adapter(adapter, quantized, **ADAPTERS["all"])
    # peft names the dense model as the adapter's base, not this copy of it.
    assert_agrees(peer, base, TOLERANCE_4BIT, adapter=adapter, allow_other_base=True)


@pytest.mark.parametrize("shape", [(5, 13), (3, 50), (96, 640)])
def test_nf4_has_the_bytes_of_bitsandbytes(shape):
    weight = torch.randn(shape)
    packed, state = functional.quantize_4bit(weight, blocksize=64, quant_type="nf4")
    stored = quantize(weight.numpy())
    assert np.array_equal(stored.packed, packed.numpy().ravel())
    assert np.array_equal(stored.scales, state.absmax.numpy())
    assert np.array_equal(dequantize(stored), functional.dequantize_4bit(packed, state).numpy())

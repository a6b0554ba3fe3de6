"""Files that the peers wrote, read by us, and ours read by them."""

import json
import warnings
from dataclasses import replace

import bitsandbytes
import numpy as np
import peft
import pytest
import torch
import transformers

import gradgate
from gradgate import GradgateError
from gradgate.formats.huggingface.adapter import write_adapter
from gradgate.models import read_source
from gradgate.oracle.ops.rope import rope_tables
from gradgate.oracle.spec.families import read_config
from gradgate.oracle.spec.json_fields import Fields
from gradgate.oracle.spec.lora import Lora
from gradgate.oracle.spec.nf4 import Nf4
from tests.crosscheck.peer_models import assert_equal_logits, peer_model
from tests.gradgate_ import fp8_files
from tests.gradgate_.models import EMBEDDING, LLAMA, QWEN2, QWEN3, random_weights, write_model

WIDE = replace(QWEN2, width=64, ffn_width=320)  # more than one group of 256 scales
YARN = {"type": "yarn", "factor": 4.0}
ORIGINAL = "original_max_position_embeddings"


def both_configs(folder, values):
    (folder / "config.json").write_text(text := json.dumps(values))
    return read_config(Fields.parse(text, "it")), transformers.AutoConfig.from_pretrained(folder)


@pytest.mark.parametrize(
    "given",
    [{}, {"num_attention_heads": 64}, {"num_attention_heads": 64, "num_key_value_heads": None}],
)
@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
def test_absent_keys_get_the_defaults_of_transformers(tmp_path, family, given):
    ours, theirs = both_configs(tmp_path, {"model_type": family} | given)
    assert (ours.vocab_size, ours.width, ours.ffn_width, ours.layers) == (
        theirs.vocab_size,
        theirs.hidden_size,
        theirs.intermediate_size,
        theirs.num_hidden_layers,
    )
    assert (ours.heads, ours.kv_heads) == (theirs.num_attention_heads, theirs.num_key_value_heads)
    assert ours.head_size == getattr(theirs, "head_dim", ours.width // ours.heads)
    assert (ours.norm_eps, ours.tied) == (theirs.rms_norm_eps, theirs.tie_word_embeddings)
    assert ours.rope.theta == theirs.rope_parameters["rope_theta"]


@pytest.mark.parametrize(
    "given",
    [
        {"rope_theta": 500_000, "rope_scaling": None},
        {"rope_theta": 500_000, "rope_scaling": {"type": "linear", "factor": 2.0}},
        {"rope_theta": 500_000, "rope_parameters": {"rope_type": "default", "rope_theta": 100.0}},
        {"rope_theta": 500_000, "rope_parameters": {"rope_type": "default"}},
        {"rope_scaling": YARN},
        {"rope_scaling": YARN | {"factor": 1.0}},
        {"rope_scaling": YARN | {"factor": None, ORIGINAL: 256}},
        {"rope_scaling": YARN | {ORIGINAL: 256}, ORIGINAL: 512},
        {"rope_scaling": YARN | {"rope_type": "linear"}},
        {"rope_scaling": YARN | {"truncate": None, "beta_fast": None}},
    ],
    ids=json.dumps,
)
@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_old_rope_layouts_resolve_as_in_transformers(tmp_path, family, given):
    ours, theirs = both_configs(tmp_path, {"model_type": family} | given)
    with torch.device("meta"):
        kind = type(transformers.AutoModel.from_config(theirs).rotary_emb)
    rotary = kind(theirs)
    cos, sin = rope_tables(np.array(1), ours.rope, ours.head_size)
    np.testing.assert_allclose(np.arctan2(sin, cos), rotary.inv_freq.numpy(), rtol=2e-6)
    np.testing.assert_allclose(np.hypot(sin, cos), rotary.attention_scaling, rtol=1e-12)


@pytest.mark.parametrize("first", [0, 1, 2])
@pytest.mark.parametrize("window", [None, 8])
@pytest.mark.parametrize("used", [False, True])
def test_there_is_a_window_just_where_transformers_slides(tmp_path, used, window, first):
    given = {"use_sliding_window": used, "sliding_window": window, "max_window_layers": first}
    given["num_hidden_layers"] = 2
    ours, theirs = both_configs(tmp_path, {"model_type": "qwen2"} | given)
    windows = [window if kind == "sliding_attention" else 0 for kind in theirs.layer_types]
    assert [layer.token_mixer.window for layer in ours.layer_specs] == windows


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_shards_that_transformers_wrote(tmp_path, dtype):
    peer = peer_model(write_model(tmp_path / "ours"), dtype)
    peer.save_pretrained(tmp_path / "theirs", max_shard_size="20KB")
    assert len(list((tmp_path / "theirs").glob("*.safetensors"))) > 2
    expected = {name: tensor.float().numpy() for name, tensor in peer.state_dict().items()}
    np.testing.assert_equal(gradgate.load(tmp_path / "theirs", backend="cpu").weights(), expected)


@pytest.mark.filterwarnings("ignore:.*stay untied")
@pytest.mark.parametrize("sign", [1, -1], ids=["equal", "different"])
def test_a_head_beside_a_tied_embedding(tmp_path, sign):
    weights = random_weights(LLAMA)
    write_model(tmp_path, LLAMA, weights | {"lm_head.weight": sign * weights[EMBEDDING]})
    assert_equal_logits(peer_model(tmp_path), tmp_path)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"bnb_4bit_quant_storage": torch.bfloat16},
        {"bnb_4bit_quant_storage": torch.float32},
        {"llm_int8_skip_modules": ["lm_head", "model.layers.1.mlp"]},
        {"llm_int8_skip_modules": ["o_proj"]},
    ],
    ids=["plain", "bfloat16-storage", "float32-storage", "skipped", "quantised-head"],
)
@pytest.mark.parametrize("double", [False, True], ids=["nf4", "nf4-double"])
def test_what_bitsandbytes_saved_decodes_to_the_same_bits(tmp_path, double, options):
    settings = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=double, **options
    )
    peer = peer_model(write_model(tmp_path / "dense", WIDE), quantization_config=settings)
    peer.save_pretrained(tmp_path / "4bit", max_shard_size="50KB")
    expected, quantized = {}, set()
    for name, weight in peer.named_parameters():
        if state := getattr(weight, "quant_state", None):
            quantized.add(name)
            weight = bitsandbytes.functional.dequantize_4bit(weight.data, state)
        expected[name] = weight.detach().numpy()

    source = read_source(tmp_path / "4bit")
    assert source.config.quantize == ("nf4-double" if double else "nf4")
    assert ("lm_head.weight" in quantized) == (options == {"llm_int8_skip_modules": ["o_proj"]})
    in_4_bits = {name for name, weight in source.weights.items() if isinstance(weight, Nf4)}
    assert in_4_bits == quantized - {"lm_head.weight"}
    np.testing.assert_equal(gradgate.load(tmp_path / "4bit", backend="cpu").weights(), expected)


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"load_in_4bit": True}, "fp4"), ({"load_in_8bit": True}, "load_in_8bit")],
)
def test_other_kinds_of_bitsandbytes_are_refused(tmp_path, options, cause):
    settings = transformers.BitsAndBytesConfig(**options)
    peer = peer_model(write_model(tmp_path / "dense", WIDE), quantization_config=settings)
    peer.save_pretrained(tmp_path / "saved")
    with pytest.raises(GradgateError, match=cause):
        read_source(tmp_path / "saved")


@pytest.mark.parametrize(
    "lora", [Lora(), Lora(3, 2.5, ("v", "down")), Lora(4, 8, ("q", "o"), rank_stabilized=True)]
)
@pytest.mark.parametrize("model", [LLAMA, QWEN2, QWEN3], ids=lambda model: model.family)
def test_peft_loads_our_adapter_without_a_warning(tmp_path, model, lora):
    base, adapter = write_model(tmp_path / "base", model), tmp_path / "adapter"
    config = replace(model, lora=lora, quantize="nf4")
    weights = {name: weight / 4 for name, weight in random_weights(config).items()}
    write_adapter(adapter, replace(config, quantize=None), weights, str(base))
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert_equal_logits(peft.PeftModel.from_pretrained(peer_model(base), adapter), adapter)
        write_adapter(tmp_path / "qlora", config, weights, str(base))
        by_itself = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "qlora")
    assert_equal_logits(by_itself, base, adapter=adapter)


def peer_adapter(folder, **settings):
    base = write_model(folder / "base")
    settings = {"r": 4, "target_modules": ["q_proj"], "init_lora_weights": False} | settings
    adapted = peft.get_peft_model(peer_model(base), peft.LoraConfig(**settings))
    adapted.save_pretrained(folder / "adapter")
    return adapted.eval()


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": None, "lora_dropout": 0.1},
        {"target_modules": r".*\.(k|gate)_proj", "task_type": "CAUSAL_LM"},
        {"target_modules": "all-linear", "exclude_modules": ["o_proj"]},
        {"init_lora_weights": "orthogonal"},
    ],
)
def test_an_adapter_of_peft_finds_its_base(tmp_path, settings):
    assert_equal_logits(peer_adapter(tmp_path, **settings), tmp_path / "adapter")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"use_dora": True}, "DoRA"),
        ({"modules_to_save": ["norm"]}, "modules_to_save"),
        ({"target_modules": ["q_proj", "lm_head"]}, "lm_head among"),
        ({"target_modules": ["embed_tokens"]}, "embed_tokens among"),
        ({"layers_to_transform": [0]}, "layers_to_transform"),
        ({"target_modules": ["layers.0.self_attn.q_proj"]}, "only some layers"),
        ({"init_lora_weights": "pissa"}, "pissa"),
    ],
)
def test_adapters_of_peft_that_we_do_not_compute(tmp_path, settings, cause):
    peer_adapter(tmp_path, **settings)
    with pytest.raises(GradgateError, match=cause):
        read_source(tmp_path / "adapter")


def test_a_folder_in_fp8_has_the_weights_that_transformers_decodes(tmp_path):
    fp8_files.write_in_fp8(tmp_path, config=replace(fp8_files.WIDE, width=256))
    decoding = transformers.FineGrainedFP8Config(dequantize=True)
    peer = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, dtype=torch.float32, quantization_config=decoding
    )
    assert_equal_logits(peer, tmp_path)

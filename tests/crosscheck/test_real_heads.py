"""The families with windows, gates or towers against transformers and peft, at real head sizes.

Each is saved by transformers as it is published, with its towers. `pytest -s` shows the errors.
"""

import copy
import json
import warnings

import peft
import pytest
import torch
import transformers
from bitsandbytes.functional import dequantize_4bit
from bitsandbytes.nn import Linear4bit
from safetensors.torch import load_file

from gradgate.models import read_source
from gradgate.oracle.spec.lora import Lora
from tests.crosscheck.peer_models import InFloat64, in_4_bits
from tests.crosscheck.test_exports import TOLERANCE, distance, run
from tests.crosscheck.test_models import (
    TOLERANCE_4BIT,
    YARN,
    V,
    assert_gives,
    randomise,
    results_of,
    saved_adapter,
    seeded,  # noqa: F401
)
from tests.gradgate_.exports import export, random_adapter
from tests.gradgate_.hub_folders import FULL, SLIDING

pytestmark = pytest.mark.filterwarnings("ignore:This model has no tokenizer")

ORACLE, STRICT = 1e-9, 1e-3  # against a peer that is in float64 throughout
IDS = [*range(3, 40), 5]
SIZES = {
    "vocab_size": V + 2,
    "hidden_size": 72,
    "intermediate_size": 88,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "head_dim": 128,
    "rms_norm_eps": 1e-2,  # large enough to matter
    "max_position_embeddings": 256,
    "pad_token_id": V,  # never an input, as transformers gives its row no gradient
    "eos_token_id": 1,
}
LOCAL = {"sliding_window": 5, "layer_types": [SLIDING, FULL]}
GEMMA = LOCAL | {"head_dim": 256}
GEMMA4 = GEMMA | {"global_head_dim": 512, "final_logit_softcapping": 2.0}
PHI = {"hidden_size": 192, "num_attention_heads": 2, "head_dim": 96, "sliding_window": 9}


def longrope(pairs, original, **more):
    factors = {"short_factor": [1 + i / 9 for i in range(pairs)]}
    factors["long_factor"] = [2 + i / 3 for i in range(pairs)]
    rope = {"rope_type": "longrope", "rope_theta": 100.0, **factors, **more}
    return {"rope_parameters": rope, "original_max_position_embeddings": original}


# The model_type, and the text model's keys. A row has 19 tokens.
MODELS = {
    "mistral": ("mistral", {"sliding_window": 4}),
    "ministral": ("ministral", LOCAL),
    "qwen3-window": (
        "qwen3",
        {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1},
    ),
    "olmo3": ("olmo3", LOCAL | {"rope_scaling": YARN | {"rope_theta": 500_000.0}}),
    "phi3-short": ("phi3", PHI | longrope(48, 19)),
    "phi3-long": ("phi3", PHI | longrope(48, 18)),
    "phi4-mini": (
        "phi3",
        {"hidden_size": 384, "tie_word_embeddings": True}
        | longrope(48, 12, partial_rotary_factor=0.75),
    ),
    "ministral3": (
        "mistral3",
        {
            "model_type": "ministral3",
            "rope_parameters": YARN
            | {"original_max_position_embeddings": 5, "llama_4_scaling_beta": 0.3},
        },
    ),
    "gemma3-text": ("gemma3_text", GEMMA | {"final_logit_softcapping": 2.0}),
    "gemma3": (
        "gemma3",
        GEMMA
        | {"query_pre_attn_scalar": 168, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "gemma4": (
        "gemma4",
        GEMMA4
        | {
            "num_hidden_layers": 4,
            "layer_types": [SLIDING, FULL] * 2,
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "vocab_size_per_layer_input": V + 2,
            "hidden_size_per_layer_input": 24,
        },
    ),
    "gemma4-unified": (
        "gemma4_unified",
        GEMMA4
        | {"num_key_value_heads": 3, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
    ),
    "qwen3.5": (
        "qwen3_5",
        {
            "head_dim": 256,
            "full_attention_interval": 2,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 6,
        },
    ),
}
_TOWER = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
VISION = {
    "mistral3": _TOWER | {"head_dim": 16, "image_size": 8, "patch_size": 2},
    "gemma3": _TOWER | {"image_size": 32, "patch_size": 2},
    "gemma4": _TOWER
    | {
        "head_dim": 16,
        "num_key_value_heads": 2,
        "position_embedding_size": 8,
        "use_clipped_linears": True,
    },
    "gemma4_unified": {
        "mm_embed_dim": 32,
        "output_proj_dims": 32,
        "mm_posemb_size": 8,
        "patch_size": 2,
    },
    "qwen3_5": {
        "depth": 1,
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_heads": 2,
        "patch_size": 2,
    },
}
each_model = pytest.mark.parametrize("name", MODELS)


def saved(folder, name):
    model_type, text = MODELS[name]
    values, auto = SIZES | copy.deepcopy(text), transformers.AutoModelForCausalLM
    if model_type in VISION:
        values = {"text_config": values, "vision_config": dict(VISION[model_type])}
        auto = transformers.AutoModelForImageTextToText
    model = randomise(auto.from_config(transformers.AutoConfig.for_model(model_type, **values)))
    for buffer, value in model.named_buffers():
        if buffer.endswith("layer_scalar"):
            value.uniform_(0.5, 1.5)
    model.save_pretrained(folder)
    return folder


def for_text(folder, **options):
    """As transformers loads it for text, with every tensor. Mistral 3 has no class for that."""
    is_mistral3 = json.loads((folder / "config.json").read_text())["model_type"] == "mistral3"
    auto = getattr(transformers, f"AutoModelFor{'ImageTextToText' if is_mistral3 else 'CausalLM'}")
    model, report = auto.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values())
    return model


def text_modules(model):
    names = [
        name
        for name, x in model.named_modules()
        if isinstance(x, torch.nn.Linear) and name != "lm_head"
    ]
    return [name for name in names if "language_model" in name] or names


def without_towers(peer):
    if hasattr(peer.model, "language_model"):
        peer.model.requires_grad_(False).language_model.requires_grad_(True)
    return peer


@pytest.mark.parametrize("adapted", [False, True], ids=["whole", "lora"])
@each_model
def test_the_logits_and_every_gradient(tmp_path, name, adapted):
    base, options = saved(tmp_path / "base", name), {}
    with InFloat64():
        peer = without_towers(for_text(base, dtype=torch.float64))
        if adapted:
            options["adapter"] = tmp_path / "adapter"
            peer = saved_adapter(options["adapter"], peer, target_modules=text_modules(peer))
        results = results_of(peer)
    assert_gives(*results, base, ORACLE, **options)
    assert_gives(*results, base, STRICT, backend="emulated", **options)


@each_model
def test_peft_loads_our_adapter_and_transformers_its_merge(tmp_path, name):
    base = saved(tmp_path / "base", name)
    config = read_source(base).config
    lora = Lora(4, 6, config.targets, tokens=(5, 7))
    ours = random_adapter(tmp_path / "ours", config, base, lora, size=0.05)
    adapter, merged = export(ours, tmp_path / "peft", format="peft"), export(ours, tmp_path / "hf")
    with InFloat64(), warnings.catch_warnings():
        warnings.filterwarnings("error", "Found")  # missing or unexpected keys
        unmerged = peft.PeftModel.from_pretrained(for_text(base, dtype=torch.float64), adapter)
        theirs = run(unmerged, IDS), run(for_text(merged, dtype=torch.float64), IDS)
    assert len(unmerged.base_model.targeted_module_names) == len(config.linears)
    assert distance(theirs[0], ours, IDS) < TOLERANCE
    assert distance(theirs[1], merged, IDS) < TOLERANCE
    assert distance(theirs[0], adapter, IDS) < TOLERANCE
    assert distance(theirs[1], ours, IDS) < 1e-4  # the merge is rounded to float32
    assert distance(theirs[0], base, IDS) > 1000 * TOLERANCE
    before, after = (load_file(folder / "model.safetensors") for folder in (base, merged))
    assert before.keys() == after.keys()
    assert all(torch.equal(before[x], after[x]) for x in read_source(base).carried)


@pytest.mark.parametrize("name", ["ministral3", "gemma3", "qwen3.5"])
def test_we_read_what_peft_trains_on_text_with_the_towers_among_its_targets(tmp_path, name):
    base = saved(tmp_path / "base", name)
    whole = transformers.AutoModelForImageTextToText.from_pretrained(base)
    peer = peft.get_peft_model(whole, peft.LoraConfig(r=2, target_modules="all-linear"))
    run(peer, IDS).square().mean().backward()
    torch.optim.SGD(peer.parameters(), 1.0).step()
    peer.save_pretrained(adapter := tmp_path / "adapter")
    assert any("vis" in name for name in load_file(adapter / "adapter_model.safetensors"))
    assert distance(run(peer, IDS), adapter, IDS) < TOLERANCE
    assert distance(run(peer, IDS), base, IDS) > 100 * TOLERANCE


@pytest.mark.parametrize("name", ["phi3-short", "gemma3", "qwen3.5"])
def test_a_folder_that_bitsandbytes_saved_with_its_towers(tmp_path, name):
    dense, base, adapter = saved(tmp_path / "dense", name), tmp_path / "base", tmp_path / "adapter"
    quantized = in_4_bits(dense, double=True)
    quantized.save_pretrained(base)
    decoded = {
        f"{module}.weight": dequantize_4bit(x.weight.data, x.weight.quant_state)
        for module, x in quantized.named_modules()
        if isinstance(x, Linear4bit)
    }
    with InFloat64():
        peer = for_text(dense, dtype=torch.float64)
        assert not peer.load_state_dict(decoded, strict=False).unexpected_keys
        results = results_of(saved_adapter(adapter, peer, target_modules=text_modules(peer)))
    assert_gives(*results, base, TOLERANCE_4BIT, adapter=adapter, allow_other_base=True)
    exported = for_text(export(base, tmp_path / "out")).state_dict()
    for tensor, weight in decoded.items():
        torch.testing.assert_close(exported[tensor], weight)

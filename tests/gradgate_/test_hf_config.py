import json
import math

import numpy as np
import pytest

import gradgate
from gradgate import GradgateError
from gradgate.models import read_source
from gradgate.oracle.spec.families import read_config
from gradgate.oracle.spec.json_fields import Fields
from gradgate.oracle.spec.rope import Rope
from tests.gradgate_.models import LLAMA, QWEN2, QWEN3, config_json, write_model

LLAMA3 = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}


def read(model=QWEN3, **changes):
    values = {k: v for k, v in (config_json(model) | changes).items() if v is not ...}
    return read_config(Fields.parse(json.dumps(values), "config.json"))


def test_rope_at_the_top_or_nested_gives_equal_logits_unlike_the_default(tmp_path):
    layouts = [
        {"rope_theta": 500_000, "rope_scaling": LLAMA3 | {"rope_type": "llama3"}},
        {"rope_theta": 500_000, "rope_scaling": LLAMA3 | {"type": "llama3"}},
        {"rope_parameters": LLAMA3 | {"rope_type": "llama3", "rope_theta": 500_000.0}},
        {"rope_theta": 500_000, "rope_scaling": None},
        {},
    ]
    folders = [write_model(tmp_path / str(i), LLAMA, **keys) for i, keys in enumerate(layouts)]
    old, older, new, unscaled, default = (
        gradgate.load(folder, backend="cpu").logits([range(24)]) for folder in folders
    )
    np.testing.assert_array_equal(old, new)
    np.testing.assert_array_equal(older, new)
    for a, b in [(new, unscaled), (new, default), (unscaled, default)]:
        assert np.abs(a - b).max() > 1e-3


def test_the_head_size_need_not_follow_from_the_width(qwen3):
    config = json.loads((qwen3 / "config.json").read_text())
    sizes = [config[key] for key in ("hidden_size", "num_attention_heads", "head_dim")]
    assert sizes == [32, 4, 16]
    grads = gradgate.load(qwen3, backend="cpu").loss_and_grads([[1, 2]], [[2, 3]]).grads
    assert grads["model.layers.0.self_attn.q_proj.weight"].shape == (64, 32)


def test_absent_sizes_are_each_familys_own():
    assert [read(model, head_dim=...).head_size for model in (LLAMA, QWEN2, QWEN3)] == [8, 8, 128]
    many = {"num_attention_heads": 64}
    assert read(LLAMA, **many, num_key_value_heads=...).kv_heads == 64
    assert read(QWEN2, **many, num_key_value_heads=...).kv_heads == 32
    assert read(QWEN2, **many, num_key_value_heads=None).kv_heads == 64


@pytest.mark.parametrize(
    ("scaling", "expected"),
    [
        ({"factor": 4}, {"original_length": 32_768}),
        ({"original_max_position_embeddings": 8192}, {"original_length": 8192}),
        ({"factor": 4, "attention_factor": 0.5}, {"attention_factor": 0.5}),
        ({"factor": 4, "mscale": 2, "mscale_all_dim": 2}, {"attention_factor": 1}),
        ({"factor": 4, "mscale": 2}, {}),
        ({"factor": 4, "beta_fast": 16, "beta_slow": 2}, {"many_turns": 16, "few_turns": 2}),
        ({"factor": 4, "truncate": False}, {"truncate": False}),
    ],
)
def test_yarn_fills_in_what_is_absent(scaling, expected):
    usual = {"factor": 4, "original_length": 32_768, "attention_factor": 1 + 0.1 * math.log(4)}
    assert read(rope_scaling=scaling | {"type": "yarn"}).rope == Rope(
        kind="yarn", **usual | expected
    )


@pytest.mark.filterwarnings("error")
def test_the_yarn_of_deepseeks_qwen3_is_read_as_transformers_reads_it():
    scaling = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32_768}
    published = scaling | {"attn_factor": 0.8782488562869419}
    with pytest.warns(UserWarning, match='stays 1.139; for theirs, add "attention_factor": 1 '):
        assert read(rope_scaling=published) == read(rope_scaling=scaling)
    assert read(rope_scaling=published | {"attention_factor": 1}).rope.attention_factor == 1


@pytest.mark.parametrize(
    "changes",
    [
        {"sliding_window": 4096, "use_sliding_window": False, "max_window_layers": 0},
        {"sliding_window": 4096, "use_sliding_window": True, "max_window_layers": 2},
        {"sliding_window": None, "use_sliding_window": True, "max_window_layers": 0},
        {"layer_types": ["full_attention"] * 2},
        {"partial_rotary_factor": 1.0, "attention_dropout": 0.0, "mlp_bias": False},
        {"auto_map": {"AutoTokenizer": "tokenization.Own"}, "pretraining_tp": 2},
        {"rope_scaling": {"type": "default"}, "rope_parameters": {"rope_theta": 10_000}},
    ],
)
def test_what_is_listed_but_not_in_use_is_accepted(changes):
    assert read(**changes) == QWEN3


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"layer_types": ["full_attention", "sliding_attention"]}, "no sliding_window in use"),
        ({"model": LLAMA, "sliding_window": 8}, "sliding_window to 8"),
        ({"model_type": "qwen3_moe"}, '"qwen3_moe", but gradgate does not compute experts'),
        ({"num_local_experts": 8}, "num_local_experts to 8"),
        (
            {"model_type": "gemma"},
            '"gemma", but gradgate computes only gemma3, gemma3_text, gemma4,',
        ),
        ({"architectures": ["Qwen3ForSequenceClassification"]}, "ForSequenceClassification"),
        ({"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "auto_map .* never runs"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, 'type to "dynamic"'),
        ({"rope_parameters": {"rope_type": "longrope"}}, "lacks short_factor"),
        ({"rope_scaling": {"factor": 2}}, "factor to 2, but that is no part of default RoPE"),
        ({"rope_scaling": {"type": "yarn", "long_factor": 0.9}}, "long_factor"),
        ({"rope_scaling": {"type": "yarn", "attn_factor": "1"}}, "attn_factor .* must be a number"),
        ({"model_type": "rwkv6"}, '"rwkv6", but of the RWKV models .* only RWKV-7 and RWKV-X'),
        ({"rope_scaling": {"type": "linear"}}, "rope_scaling in config.json lacks factor"),
        (
            {"rope_parameters": {"rope_theta": 1e6}, "rope_scaling": {"type": "yarn", "factor": 4}},
            "both rope_parameters and rope_scaling",
        ),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor to 0.5"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor to 0.5"),
        ({"hidden_act": "gelu"}, 'hidden_act to "gelu"'),
        ({"attention_bias": True}, "attention_bias to true"),
        ({"mlp_bias": True}, "mlp_bias to true"),
        ({"attention_dropout": 0.1}, "attention_dropout to 0.1"),
        ({"is_causal": False}, "is_causal to false"),
        ({"hidden_size": "32"}, 'hidden_size in config.json must be a whole number, not "32"'),
        ({"tie_word_embeddings": "false"}, "must be true or false"),
        ({"rope_scaling": "yarn"}, "rope_scaling in config.json must be an object"),
        ({"rope_theta": math.nan}, "rope_theta in config.json must be a number, not NaN"),
        ({"num_attention_heads": 0}, "config.json: num_attention_heads must be a whole number"),
        ({"num_key_value_heads": 3}, "config.json: 4 query heads cannot share 3"),
    ],
)
def test_what_is_not_computed_is_refused_by_name(changes, cause):
    with pytest.raises(GradgateError, match=cause):
        read(**changes)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"a": 1,\n"b"}', "is not valid JSON .*line 2"),
        ("[" * 100_000, "is not valid JSON"),
        ("[1]", "must hold a JSON object"),
        ("", "is empty"),
    ],
    ids=["broken", "deep", "list", "empty"],
)
def test_a_file_that_is_no_object_is_named(qwen3, text, cause):
    (qwen3 / "config.json").write_text(text)
    with pytest.raises(GradgateError, match=f"config.json {cause}"):
        read_source(qwen3)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_is_read(qwen3, encoding):
    path = qwen3 / "config.json"
    path.write_text(path.read_text(), encoding, newline="\r\n")
    assert read_source(qwen3).config == QWEN3

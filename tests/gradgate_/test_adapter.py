import json
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import save

import gradgate
from gradgate import GradgateError
from gradgate.formats.huggingface import adapter as adapter_format
from gradgate.formats.huggingface.adapter import write_adapter
from gradgate.models import read_source
from gradgate.oracle.engine import OracleEngine
from gradgate.oracle.spec.batch import Batch
from gradgate.oracle.spec.lora import Lora, adapter_names
from gradgate.oracle.spec.parameters import trainable_table
from tests.gradgate_.models import QWEN3, edit_json, edit_tensors, random_weights, write_model

CONFIG = replace(QWEN3, lora=Lora(rank=4, alpha=6.5, rank_stabilized=True))
WEIGHTS = random_weights(CONFIG)
A, B = adapter_names("model.layers.1.mlp.up_proj")
IDS = [[5, 6, 7, 8]]


@pytest.fixture
def adapter(tmp_path, qwen3):
    write_adapter(tmp_path / "adapter", CONFIG, WEIGHTS, str(qwen3))
    return tmp_path / "adapter"


def logits(source, **options):
    return gradgate.load(source, backend="cpu", **options).logits(IDS)


def test_a_nonzero_adapter_reloads_to_equal_logits(qwen3, adapter):
    expected = OracleEngine(CONFIG, WEIGHTS, "fast").logits(Batch.of(CONFIG.vocab_size, IDS))
    np.testing.assert_array_equal(logits(qwen3, adapter=adapter), expected)
    assert np.abs(logits(qwen3) - expected).max() > 0.1


def test_only_the_adapter_is_trainable_but_every_weight_is_returned(qwen3, adapter):
    model = gradgate.load(qwen3, adapter, backend="cpu")
    assert model.loss_and_grads(IDS, IDS).grads.keys() == {n for n in WEIGHTS if "lora_" in n}
    np.testing.assert_equal(model.weights(), WEIGHTS)


def test_one_renamed_key_is_an_error(qwen3, adapter):
    renamed = A.replace("lora_A.", "lora_A.default.")
    edit_tensors(adapter / "adapter_model.safetensors", {A: ..., renamed: WEIGHTS[A]})
    with pytest.raises(GradgateError, match=f"lacks the tensor {A}, and holds {renamed}"):
        read_source(qwen3, adapter=adapter)


@pytest.mark.parametrize(
    ("sizes", "theirs"),
    [
        ({"width": 64}, "layers 2, width 64, query width 64, key/value width 32, feed-.* 48"),
        ({"layers": 3}, "layers 3, width 32"),
        ({"layers": 1}, "layers 1, width 32"),
        ({"ffn_width": 40}, "feed-forward width 40"),
        ({"kv_heads": 1}, "key/value width 16"),
    ],
)
def test_other_dimensions_are_refused_with_both_sets_of_numbers(tmp_path, adapter, sizes, theirs):
    other = write_model(tmp_path / "other", replace(QWEN3, **sizes))
    ours = "layers 2, width 32, query width 64, key/value width 32, feed-forward width 48"
    with pytest.raises(GradgateError, match=f"a model with {ours}, but this one has .*{theirs}"):
        read_source(other, adapter=adapter)


@pytest.mark.parametrize(
    ("changes", "targets"),
    [
        ({"target_modules": "all-linear"}, Lora().targets),
        (
            {"target_modules": "all-linear", "exclude_modules": r".*attn\..*"},
            ("gate", "up", "down"),
        ),
        ({"target_modules": r".*\.(k|up)_proj"}, ("k", "up")),
        ({"target_modules": ["mlp.up_proj", "o_proj", "proj", "c_attn"]}, ("o", "up")),
        ({"target_modules": ["0.self_attn.k_proj", "model.layers.1.self_attn.k_proj"]}, ("k",)),
        ({"target_modules": None, "a_later_option": False}, ("q", "v")),
    ],
)
def test_targets_are_matched_as_peft_matches_them(qwen3, adapter, changes, targets):
    config = replace(CONFIG, lora=replace(CONFIG.lora, targets=targets))
    write_adapter(adapter, config, WEIGHTS, str(qwen3))
    edit_json(adapter / "adapter_config.json", **changes)
    assert read_source(qwen3, adapter=adapter).config == config


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"use_dora": True}, "use_dora to true, but gradgate does not compute DoRA"),
        ({"modules_to_save": ["norm"]}, "modules_to_save"),
        ({"rank_pattern": {"q_proj": 8}}, "rank_pattern"),
        ({"alpha_pattern": {"q_proj": 8}}, "alpha_pattern"),
        ({"bias": "all"}, 'bias to "all"'),
        ({"lora_bias": True}, "lora_bias"),
        ({"target_modules": ["q_proj", "lm_head"]}, "lm_head among its target_modules"),
        ({"target_modules": ".*embed_tokens"}, "embed_tokens among its target_modules"),
        ({"target_modules": r".*\.0\..*_proj"}, "in only some layers"),
        ({"layers_to_transform": 0}, "layers_to_transform to 0"),
        ({"init_lora_weights": "pissa_niter_4"}, 'init_lora_weights to "pissa_niter_4"'),
        ({"a_later_option": [1]}, "a_later_option"),
        ({"peft_type": "IA3"}, 'peft_type to "IA3"'),
        ({"task_type": "SEQ_CLS"}, 'task_type to "SEQ_CLS"'),
        ({"target_modules": "q_proj"}, "matches none"),
        ({"target_modules": "("}, "not a regular expression"),
        ({"target_modules": [1]}, "must be a list of strings"),
        ({"target_modules": ["q_proj"]}, "which its config has no place for"),
        ({"r": 8}, r"has shape \(4, 32\), but its config needs \(8, 32\)"),
        ({"r": "4"}, "must be a whole number"),
        ({"lora_alpha": 0}, "adapter_config.json: LoRA's alpha must be"),
    ],
)
def test_what_is_not_computed_is_refused_by_name(qwen3, adapter, changes, cause):
    edit_json(adapter / "adapter_config.json", **changes)
    with pytest.raises(GradgateError, match=cause):
        read_source(qwen3, adapter=adapter)


def test_what_is_no_adapter_is_named(qwen3, adapter, pth):
    with pytest.raises(GradgateError, match="matches none of the model's projections"):
        read_source(pth, adapter=adapter)
    with pytest.raises(GradgateError, match="is not a PEFT adapter"):
        read_source(qwen3, adapter=qwen3)
    with pytest.raises(GradgateError, match="is a file; give the folder"):
        read_source(qwen3, adapter=adapter / "adapter_model.safetensors")
    (adapter / "adapter_model.safetensors").rename(adapter / "adapter_model.bin")
    with pytest.raises(GradgateError, match="only pickled weights"):
        read_source(qwen3, adapter=adapter)


def test_an_adapter_as_the_source_brings_its_base(qwen3, adapter):
    (adapter / "chat_template.jinja").write_text("its own")
    np.testing.assert_array_equal(logits(adapter), logits(qwen3, adapter=adapter))
    source = read_source(adapter)
    assert (source.base, source.model_files["chat_template.jinja"]) == (str(qwen3), "its own")
    assert source.tokenizer == read_source(qwen3).tokenizer


@pytest.mark.parametrize(
    ("base", "cause"),
    [
        (None, "is only an adapter; give its base as the model"),
        ("/gone/model", "needs the model /gone/model, which is not there; give its base"),
        ("itself", "holds no checkpoint"),
    ],
)
def test_an_adapter_without_its_base_says_what_to_do(adapter, base, cause):
    base = str(adapter) if base == "itself" else base
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=base)
    with pytest.raises(GradgateError, match=cause):
        read_source(adapter)


def test_an_adapter_remembers_the_quantisation_of_its_training(qwen3, adapter):
    config = replace(CONFIG, quantize="nf4-double")
    write_adapter(adapter, config, WEIGHTS, str(qwen3))
    assert read_source(adapter).config == config
    assert read_source(qwen3, adapter=adapter).config == config
    assert read_source(qwen3, adapter=adapter, quantize="none").config == CONFIG


def test_the_same_adapter_is_the_same_file(qwen3, adapter):
    files = set()
    for _ in range(20):
        write_adapter(adapter, replace(CONFIG, quantize="nf4"), WEIGHTS, str(qwen3))
        files.add((adapter / "adapter_model.safetensors").read_bytes())
    assert len(files) == 1
    assert int.from_bytes(files.pop()[:8], "little") % 8 == 0


def test_it_is_the_file_that_the_library_writes(adapter):
    tensors = {name: WEIGHTS[name] for name in trainable_table(CONFIG)}
    assert (adapter / "adapter_model.safetensors").read_bytes() == save(tensors, {"format": "pt"})


def test_a_failed_save_leaves_the_earlier_adapter_whole(qwen3, adapter, monkeypatch):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    (adapter / "README.md").write_text("the user's")
    before = {path.name: path.read_bytes() for path in adapter.iterdir()}
    config = replace(CONFIG, lora=Lora(rank=4, targets=("q",)))
    with monkeypatch.context() as patch, pytest.raises(GradgateError, match="No space left"):
        patch.setattr(adapter_format, "write_safetensors", full_disk)
        write_adapter(adapter, config, WEIGHTS, str(qwen3))
    assert {path.name: path.read_bytes() for path in adapter.iterdir()} == before

    write_adapter(adapter, config, WEIGHTS, str(qwen3))
    assert {path.name for path in adapter.iterdir()} == before.keys()
    assert json.loads((adapter / "adapter_config.json").read_text())["target_modules"] == ["q_proj"]
    assert trainable_table(read_source(adapter).config) == trainable_table(config)

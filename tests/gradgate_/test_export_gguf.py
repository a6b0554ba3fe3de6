"""What is in a GGUF file, and what is refused. `make crosscheck` has llama.cpp run them."""

from dataclasses import replace

import gguf
import numpy as np
import pytest
from ml_dtypes import bfloat16

from gradgate import GradgateError
from gradgate.export import run
from gradgate.export.gguf_vocabulary import vocabulary_keys
from gradgate.export.text_side import text_side
from gradgate.models import read_source
from gradgate.tokenization.world import WorldTokenizer
from tests.gradgate_.exports import export
from tests.gradgate_.hub_folders import FULL, SLIDING, TEXT, write_hub_model
from tests.gradgate_.models import (
    CHATML,
    EMBEDDING,
    LLAMA,
    QWEN2,
    QWEN3,
    RWKV7,
    edit_json,
    edit_tensors,
    random_weights,
    write_model,
    write_tokenizer,
)
from tests.gradgate_.tokenizer_files import (
    TEKKEN,
    WORDS,
    byte_level,
    gemmas,
    sentencepiece,
    with_tokenizer,
)
from tests.gradgate_.torch_files import write_pth

LARGE = replace(LLAMA, vocab_size=704)
METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
SCALED = {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def read(path):
    file = gguf.GGUFReader(path)
    keys = {name: field.contents() for name, field in file.fields.items()}
    return keys, {tensor.name: tensor for tensor in file.tensors}


def test_it_has_the_bases_type_its_template_and_its_stop_tokens(tmp_path):
    base = write_model(tmp_path / "base", LLAMA, dtype=bfloat16, eos_token_id=[256, 258])
    keys, tensors = read(export(base, tmp_path / "a.gguf"))
    assert keys["tokenizer.chat_template"] == CHATML
    assert [keys[f"tokenizer.ggml.{name}_token_id"] for name in ("eos", "eot")] == [258, 256]
    assert keys["tokenizer.ggml.token_type"][255:] == [1, 3, 3, 3, 5, 5, 5, 5, 5]
    types = {(len(t.shape), t.tensor_type.name) for t in tensors.values()}
    assert types == {(1, "F32"), (2, "BF16")}
    assert "output.weight" not in tensors


def test_a_world_model_chats_and_the_texts_that_end_its_replies_are_named(tmp_path):
    base = write_pth(tmp_path / "a.pth", random_weights(replace(RWKV7, vocab_size=65_536)))
    with pytest.warns(UserWarning, match=r"also ends at '\\n\\nUser:' or '\\n\\nAssistant:'"):
        keys = vocabulary_keys(text := text_side(read_source(base), WorldTokenizer()), 65_536)
    assert "Assistant:" in text.templates["default"]
    assert keys["tokenizer.ggml.eos_token_id"] == 0
    assert keys["tokenizer.ggml.tokens"][261] == r"\x0a\x0a"


def test_a_token_that_only_tokenizer_config_adds_is_there(tmp_path, qwen3):
    added = {"259": {"content": "<think>", "special": False}}
    edit_json(qwen3 / "tokenizer_config.json", added_tokens_decoder=added)
    keys, _ = read(export(qwen3, tmp_path / "a.gguf"))
    assert keys["tokenizer.ggml.tokens"][259] == "<think>"
    assert keys["tokenizer.ggml.token_type"][259] == gguf.TokenType.USER_DEFINED


def test_q8_0_is_within_half_a_step_and_leaves_ragged_rows_in_float16(tmp_path):
    config = replace(QWEN3, vocab_size=2100)
    base = write_model(tmp_path / "base", config, eos_token_id=258)
    _, tensors = read(export(base, tmp_path / "a.gguf", dtype="q8_0"))
    assert tensors["blk.0.ffn_down.weight"].tensor_type.name == "F16"
    weight, stored = random_weights(config)[EMBEDDING], tensors["token_embd.weight"]
    steps = np.abs(weight).max(axis=1, keepdims=True) / 127
    missed = np.abs(gguf.dequantize(stored.data, stored.tensor_type) - weight) / steps
    assert 0.4 < missed.max() < 0.5 + 127 * 2.0**-11  # the step itself is a float16


def test_q8_0_refuses_a_scale_beyond_float16(tmp_path, qwen3):
    edit_tensors(qwen3 / "model.safetensors", {EMBEDDING: np.full((264, 32), 1e7, np.float32)})
    with pytest.raises(GradgateError, match="which q8_0 cannot hold"):
        export(qwen3, tmp_path / "a.gguf", dtype="q8_0")


def test_mistrals_tekken_is_exported_with_a_warning(tmp_path):
    definition = byte_level(TEKKEN, ignore_merges=True)
    base = with_tokenizer(write_model(tmp_path / "base", LARGE), definition)
    with pytest.warns(UserWarning, match="splits words at combining marks"):
        assert b"tekken" in export(base, tmp_path / "a.gguf").read_bytes()


def without_a_merge(definition):
    return definition | {
        "model": definition["model"] | {"merges": definition["model"]["merges"][1:]}
    }


@pytest.mark.parametrize(
    ("definition", "cause"),
    [
        (byte_level(WORDS.replace("'ll", "'l")), "splits text unlike those of"),
        (byte_level(WORDS, ignore_merges=True), "splits text unlike those of"),
        (byte_level([{"type": "Digits", "individual_digits": False}]), "splits text unlike"),
        (byte_level([]) | {"normalizer": {"type": "Lowercase"}}, "normalises text"),
        (sentencepiece(normalizer=None), "marks spaces unlike"),
        (without_a_merge(sentencepiece()), "does not merge all pairs"),
    ],
)
def test_a_tokenizer_that_llama_cpp_would_run_differently_is_refused(tmp_path, definition, cause):
    base = with_tokenizer(write_model(tmp_path / "base", LARGE), definition)
    with pytest.raises(GradgateError, match=cause):
        export(base, tmp_path / "a.gguf")
    assert list(tmp_path.iterdir()) == [base]


def test_so_is_one_that_is_not_bpe(tmp_path, qwen3):
    write_tokenizer(qwen3 / "tokenizer.json", ["?", *map(str, range(260))])
    with pytest.raises(GradgateError, match="it is WordLevel, not BPE"):
        export(qwen3, tmp_path / "a.gguf")


def test_a_space_that_llama_cpp_adds_more_often_is_a_warning(tmp_path):
    definition = sentencepiece(normalizer=None, pre_tokenizer=METASPACE)
    base = with_tokenizer(write_model(tmp_path / "base", LARGE), definition)
    with pytest.warns(UserWarning, match="after a special token"):
        keys, _ = read(export(base, tmp_path / "a.gguf"))
    assert keys["tokenizer.ggml.model"] == "llama"
    assert keys["tokenizer.ggml.add_space_prefix"]


@pytest.mark.parametrize(
    ("config", "settings", "cause"),
    [
        (QWEN2, {}, "heads to add up to its width"),
        (QWEN3, {"rope_scaling": SCALED}, "cannot scale"),
    ],
)
def test_a_model_that_llama_cpp_would_run_differently_is_refused(tmp_path, config, settings, cause):
    with pytest.raises(GradgateError, match=cause):
        export(write_model(tmp_path / "base", config, **settings), tmp_path / "a.gguf")


@pytest.mark.filterwarnings("ignore:llama.cpp chooses LongRoPE")
@pytest.mark.parametrize("model_type", sorted(TEXT.keys() - {"mistral"}))
def test_it_holds_every_tensor_of_the_text_model_and_no_towers(tmp_path, model_type):
    base = export(write_hub_model(tmp_path / "wide", model_type), tmp_path / "b", dtype="bfloat16")
    _, tensors = read(export(base, tmp_path / "a.gguf"))
    sizes = [x.n_elements for name, x in tensors.items() if not name.startswith("rope_")]
    assert sorted(sizes) == sorted(x.size for x in read_source(base).weights.values())


@pytest.mark.parametrize(
    ("model_type", "changes", "cause"),
    [
        ("mistral", {}, "ignores Mistral's sliding window of 5 tokens"),
        ("phi3", {"sliding_window": 9}, "ignores Phi3's sliding window"),
        ("phi3", {"num_attention_heads": 4}, "heads to add up"),
        ("olmo3", {"tie_word_embeddings": True}, "head to be untied"),
        ("olmo3", {"rope_parameters": {SLIDING: {"rope_theta": 9}}}, "share one rope_theta"),
        ("gemma3", {"layer_types": [FULL, SLIDING]}, "at even intervals"),
        ("gemma3", {"rope_scaling": SCALED}, "cannot scale Gemma3's RoPE"),
        ("gemma3", {"rope_scaling": {"rope_type": "yarn", "factor": 2}}, "no attention factor"),
        ("gemma3", {"rope_parameters": {SLIDING: SCALED}}, "sliding layers to have plain RoPE"),
        ("gemma4", {"layer_types": [FULL, SLIDING, SLIDING, FULL]}, "shared layers to follow"),
        ("gemma4_unified", {"layer_types": [FULL, FULL]}, "to include sliding ones"),
        ("qwen3_5", {"linear_key_head_dim": 64}, "keys and values of one size"),
    ],
)
def test_so_are_settings_that_it_has_no_key_for(tmp_path, model_type, changes, cause):
    with pytest.raises(GradgateError, match=cause):
        export(write_hub_model(tmp_path / "base", model_type, **changes), tmp_path / "a.gguf")


def test_gemmas_added_runs_of_spaces_stay_tokens_that_print_as_spaces(tmp_path):
    base = with_tokenizer(write_model(tmp_path / "base", LARGE), gemmas())
    keys, _ = read(export(base, tmp_path / "a.gguf"))
    number = keys["tokenizer.ggml.tokens"].index("▁▁")
    assert keys["tokenizer.ggml.token_type"][number] == gguf.TokenType.NORMAL
    assert not keys["tokenizer.ggml.add_space_prefix"]


def test_without_its_extra_the_remedy_is_named(tmp_path, qwen3, monkeypatch):
    monkeypatch.setattr(run, "find_spec", lambda name: None)
    with pytest.raises(GradgateError, match="install gradgate's extra gguf"):
        export(qwen3, tmp_path / "a.gguf")

"""Our GGUF files, run by llama.cpp. `pytest -s` shows how close it comes."""

from dataclasses import replace

import pytest

from gradgate.backends import Backend
from gradgate.data.chat.chat import chat_for
from gradgate.export import gguf_rwkv, gguf_transformer, gguf_vocabulary
from gradgate.generation import Generator
from gradgate.inference import LazyModel
from gradgate.models import read_source
from gradgate.options.inference import GenerateOptions
from gradgate.oracle.spec.families.rwkv import RwkvConfig
from gradgate.oracle.spec.layers import LowRank
from gradgate.tokenization.tokenizer import tokenizer_for
from gradgate.tokenization.world import END
from tests.crosscheck.llama_cpp import last_logits, served
from tests.gradgate_.chats import messages
from tests.gradgate_.exports import export, logits, random_adapter, trained_on_chats
from tests.gradgate_.hub_folders import FULL, SLIDING, WINDOW, write_hub_model
from tests.gradgate_.models import LLAMA, QWEN2, QWEN3, SMOLLM2, random_weights, write_model
from tests.gradgate_.tokenizer_files import (
    GPT_4O,
    QWEN35,
    TEKKEN,
    TEXT,
    WORDS,
    byte_level,
    gemmas,
    keeping_matches,
    sentencepiece,
    with_tokenizer,
)
from tests.gradgate_.torch_files import write_pth
from tests.oracle_.samples import error

TOLERANCE = 1e-5  # in float32
RWKV = RwkvConfig(256, 128, 96, LowRank(8, 12, 16, 20), rwkv_blocks=3)
CHAT = messages(
    "system", "Be brief.", "user", "Hi!", "assistant", "Hello.", "user", "Describe the sea."
)

# Of the eight frequencies, some are left alone, some blended and some slowed fully.
SCALED = {"rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 256}
YARN = SCALED | {"rope_type": "yarn"}
LLAMA3 = SCALED | {"rope_type": "llama3", "low_freq_factor": 2.0, "high_freq_factor": 16.0}
TRANSFORMERS = {
    "llama-tied": (LLAMA, None),
    "llama": (replace(LLAMA, tied=False), None),
    "qwen2": (replace(QWEN2, width=64), None),
    "qwen3": (QWEN3, None),
    "qwen3-tied": (replace(QWEN3, tied=True), None),
    "linear": (LLAMA, {"rope_type": "linear", "rope_theta": 100.0, "factor": 2.5}),
    "llama3": (LLAMA, LLAMA3),
    "yarn": (QWEN3, YARN),
    "yarn-attention-factor": (replace(QWEN2, width=64), YARN | {"attention_factor": 0.8}),
    "yarn-other-ramp": (LLAMA, YARN | {"beta_fast": 8.0, "beta_slow": 2.0, "truncate": False}),
}
DIGITS = {"type": "Digits", "individual_digits": True}
THREES = WORDS.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
TOKENIZERS = {
    "gpt-2": byte_level([]),
    "smollm": byte_level([DIGITS]),
    "qwen2": byte_level(WORDS) | {"normalizer": {"type": "NFC"}},
    "llama-bpe": byte_level(THREES, ignore_merges=True),
    "smaug-bpe": byte_level(THREES),
    "tekken": byte_level(TEKKEN, ignore_merges=True),
    "sentencepiece": sentencepiece(),
    "qwen35": byte_level(QWEN35),
    "olmo": keeping_matches(byte_level(THREES)),
    "gpt-4o": keeping_matches(byte_level(GPT_4O)),
    "gemma": gemmas(),
}
# llama.cpp looks GELU up in a table of float16s. That rounds its argument and its value.
TOLERANCE_GELU = 2 * 2.0**-11
# The model_type, and changes to its keys. llama.cpp's context of 512 decides LongRoPE's factors.
HUB_MODELS = {
    "mistral-unused-window": ("mistral", {"sliding_window": 512, "max_position_embeddings": 512}),
    "ministral3": ("mistral3", {}),
    "ministral3-as-published": (
        "mistral3",
        {
            "rope_parameters": YARN
            | {
                "mscale": 1.0,
                "mscale_all_dim": 1.0,
                "llama_4_scaling_beta": 0.3,
                "original_max_position_embeddings": 64,
            }
        },
    ),
    "olmo3": ("olmo3", {}),
    "olmo3-as-published": (
        "olmo3",
        {"num_hidden_layers": 4, "layer_types": [SLIDING] * 3 + [FULL]},
    ),
    "phi3-long": ("phi3", {}),
    "phi3-short": ("phi3", {"original_max_position_embeddings": 512, "tie_word_embeddings": True}),
    "gemma3": ("gemma3", {}),
    "gemma4": ("gemma4", {}),
    "gemma4-unified": ("gemma4_unified", {}),
    "qwen3.5": ("qwen3_5", {}),
    "qwen3.5-real-heads": (
        "qwen3_5",
        {
            "head_dim": 256,
            "partial_rotary_factor": 0.25,
            "linear_key_head_dim": 128,
            "linear_value_head_dim": 128,
            "tie_word_embeddings": True,
        },
    ),
}


def logit_error(gguf, source, **options):
    ids, theirs = last_logits(gguf, TEXT)
    assert ids.tolist() == list(TEXT.encode())
    print(f"logits {(found := error(theirs, logits(source, ids, **options)[-1])):.1e}")
    return found


def greedy(source, ids, count):
    """Ours, ending as llama.cpp's do in the token that stops them."""
    options = GenerateOptions(tokens=count, temperature=0, chat=False, window=512)
    return Generator(LazyModel(source, lambda: Backend("fast")), options).complete([ids])[0].ids


def tuned(folder, config, rope=None):
    base = write_model(folder / "base", config, rope_parameters=rope)
    return random_adapter(folder / "adapter", config, base)


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_a_transformer_gives_our_logits(tmp_path, name):
    adapter = tuned(tmp_path, *TRANSFORMERS[name])
    assert logit_error(export(adapter, tmp_path / "a.gguf"), adapter) < TOLERANCE


def tuned_hub_model(folder, name):
    model_type, changes = HUB_MODELS[name]
    base = write_hub_model(folder / "base", model_type, **changes)
    return random_adapter(folder / "adapter", read_source(base).config, base)


@pytest.mark.filterwarnings("ignore:llama.cpp chooses LongRoPE")
@pytest.mark.parametrize("name", HUB_MODELS)
def test_a_family_with_windows_gates_or_towers_gives_our_logits(tmp_path, name):
    adapter = tuned_hub_model(tmp_path, name)
    found = logit_error(export(adapter, tmp_path / "a.gguf"), adapter)
    assert found < (TOLERANCE_GELU if "gemma" in name else TOLERANCE)


@pytest.mark.parametrize(
    ("name", "key", "wrong"),
    [
        ("gemma3", "rope.scaling.attn_factor", 1.0),
        ("gemma3", "attention.sliding_window", WINDOW + 1),
        ("gemma4", "rope.freq_base_swa", 1e6),
        ("gemma4-unified", "final_logit_softcapping", 30.0),
    ],
)
def test_gemmas_bound_notices_a_wrong_key(tmp_path, monkeypatch, name, key, wrong):
    adapter = tuned_hub_model(tmp_path, name)
    config = read_source(adapter).config
    keys = config.gguf_keys() | {key: wrong}
    monkeypatch.setattr(type(config), "gguf_keys", lambda _: keys)
    assert logit_error(export(adapter, tmp_path / "a.gguf"), adapter) > TOLERANCE_GELU


def test_rwkv7_with_qlora_gives_our_logits(tmp_path):
    base = write_pth(tmp_path / "model.pth", random_weights(RWKV))
    adapter = random_adapter(tmp_path / "adapter", RWKV, base, quantize="nf4")
    assert logit_error(export(adapter, tmp_path / "a.gguf"), adapter) < TOLERANCE


# llama.cpp rounds the activations as well. Each bound is 32 of the type's rounding errors.
@pytest.mark.parametrize(("dtype", "bits"), [("float16", 11), ("bfloat16", 8), ("q8_0", 8)])
def test_narrow_types(tmp_path, dtype, bits):
    pth = write_pth(tmp_path / "model.pth", random_weights(RWKV))
    for name, model in {"llama": tuned(tmp_path, LLAMA), "rwkv": pth}.items():
        gguf = export(model, tmp_path / f"{name}.gguf", dtype=dtype)
        assert TOLERANCE < logit_error(gguf, model) < 32 * 2.0**-bits


def test_the_comparison_notices_wrong_rows_shifts_and_scaling(tmp_path, monkeypatch):
    pth = write_pth(tmp_path / "model.pth", random_weights(RWKV))
    llama = tuned(tmp_path, LLAMA, LLAMA3)
    faults = {
        "paired_rows": (llama, lambda weight, head_size: weight),
        "_scale_rope": (llama, lambda *_: None),
        "_SHIFTS": (pth, "rkvwag"),
    }
    for name, (model, fault) in faults.items():
        with monkeypatch.context() as patch:
            patch.setattr(gguf_rwkv if model == pth else gguf_transformer, name, fault)
            gguf = export(model, tmp_path / f"{name}.gguf")
        assert logit_error(gguf, model) > 100 * TOLERANCE


def encodings(folder, definition):
    """llama.cpp's and ours."""
    model = with_tokenizer(write_model(folder, replace(LLAMA, vocab_size=704)), definition)
    ours, text = tokenizer_for(read_source(model), None), f"{TEXT}<|im_start|>{TEXT[7:]}<|im_end|>"
    with served(export(model, folder / "a.gguf")) as server:
        return server.encode(text), [*ours.start_of_text, *ours.encode(text)]


@pytest.mark.filterwarnings("ignore:llama.cpp splits words")
@pytest.mark.parametrize("name", TOKENIZERS)
def test_it_tokenises_as_we_do(tmp_path, name):
    theirs, ours = encodings(tmp_path, TOKENIZERS[name])
    assert theirs == ours


@pytest.mark.parametrize(("name", "wrong"), [("smollm", "gpt-2"), ("llama-bpe", "smaug-bpe")])
def test_the_comparison_notices_a_wrong_pre_tokenizer(tmp_path, monkeypatch, name, wrong):
    monkeypatch.setattr(gguf_vocabulary, "_split_name", lambda _: wrong)
    theirs, ours = encodings(tmp_path, TOKENIZERS[name])
    assert theirs != ours


@pytest.mark.filterwarnings("ignore:GGUF cannot say")
def test_rwkv7_with_the_world_tokenizer(tmp_path):
    model = write_pth(tmp_path / "model.pth", random_weights(replace(RWKV, vocab_size=65_536)))
    source = read_source(model)
    tokenizer = tokenizer_for(source, None)
    ids = tokenizer.encode(text := f"{TEXT}[PAD65530]\x00\x7f{END}").tolist()
    with served(export(model, tmp_path / "a.gguf")) as server:
        assert server.encode(text) == ids
        chat = [*CHAT[:-1], {"role": "user", "content": TEXT}]
        assert server.encode(server.prompt(chat)) == chat_for(source, tokenizer).prompt(chat)
        assert server.greedy(ids, 8) == greedy(source, ids, 8)


@pytest.mark.filterwarnings("ignore:GGUF cannot say")
def test_tokens_that_were_added_to_the_world_vocabulary(tmp_path):
    model = write_pth(tmp_path / "model.pth", random_weights(replace(RWKV, vocab_size=65_536)))
    flags = "--model", model, "--lora-rank", 1, "--steps", 1, "--add-tokens", r"<a>,<東é>,<\n>"
    run, text = trained_on_chats(tmp_path, *flags), r"<\n> <a>.<東é>"
    ids = tokenizer_for(read_source(run), None).encode(text).tolist()
    assert ids[::2] == [65532, 65530, 65531]
    with served(export(run, tmp_path / "a.gguf")) as server:
        assert server.encode(text) == ids


def test_a_preset_chats_in_the_plain_template_that_it_learnt(tmp_path):
    run = trained_on_chats(tmp_path, "--preset", "llama-tiny", "--seq-len", 128)
    source = read_source(run)
    ids = chat_for(source, tokenizer_for(source, None)).prompt(CHAT)
    with served(export(run, tmp_path / "a.gguf")) as server:
        assert server.encode(server.prompt(CHAT)) == ids
        assert server.greedy(ids, 16) == greedy(source, ids, 16)


def test_smollm2_with_an_adapter(tmp_path):
    base = read_source(SMOLLM2)
    adapter = random_adapter(tmp_path / "adapter", base.config, SMOLLM2, size=0.08)
    source = read_source(adapter)
    tokenizer = tokenizer_for(source, None)
    ids = chat_for(source, tokenizer).prompt(CHAT)
    ours = greedy(source, ids, 24)
    print("".join(tokenizer.spell(ours)))
    assert ours != greedy(base, ids, 24)
    with served(gguf := export(adapter, tmp_path / "a.gguf", dtype="float32")) as server:
        assert server.encode(TEXT) == tokenizer.encode(TEXT).tolist()
        assert server.encode(server.prompt(CHAT)) == ids
        assert server.greedy(ids, 24) == ours
    gguf.unlink()

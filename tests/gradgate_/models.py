"""Small models with every weight random, and a small tokenizer."""

import json

import numpy as np
from safetensors.numpy import load_file, save_file

from gradgate.oracle.spec.families.qwen3 import Qwen3
from gradgate.oracle.spec.families.rwkv import RwkvConfig
from gradgate.oracle.spec.layers import LowRank
from gradgate.oracle.spec.parameters import parameter_table
from gradgate.parity.samples import as_family

RWKV7 = RwkvConfig(256, 64, 48, LowRank(8, 12, 16, 20), rwkv_blocks=2)
RWKVX = RwkvConfig(256, 64, 48, LowRank(8, 12, 16, 20), rwkv_blocks=2, attention_blocks=1)
VERSE = "the cat sat on the mat\n" * 60

QWEN3 = Qwen3(vocab_size=264, width=32, ffn_width=48, layers=2, heads=4, kv_heads=2, head_size=16)
EMBEDDING = QWEN3.embedding
QWEN2 = as_family(QWEN3, "qwen2")
LLAMA = as_family(QWEN3, "llama", tied=True)
NEWER_FAMILIES = (
    as_family(QWEN3, "smollm3", layers=4, interval=4, tied=True),
    as_family(QWEN3, "granite", width=64),
    as_family(QWEN3, "mistral", layer_types=QWEN3.layer_types, window=0),
)
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
_GRANITES = ("_multiplier", "_scaling")  # how its own keys end

SPECIAL_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")  # ids 256, 257 and 258
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def random_weights(config):
    rng = np.random.default_rng(0)
    table = parameter_table(config)
    return {name: rng.normal(0, 0.3, p.shape).astype(np.float32) for name, p in table.items()}


def write_tokenizer(path, words, **extra):
    """A tokenizer.json whose tokens are these words, numbered in order."""
    vocabulary = {word: number for number, word in enumerate(words)}
    model = {"type": "WordLevel", "vocab": vocabulary, "unk_token": "?"}
    definition = {"version": "1.0", "pre_tokenizer": {"type": "Whitespace"}, "model": model}
    path.write_text(json.dumps(definition | extra))
    return path


def write_model(folder, config=QWEN3, weights=None, dtype=np.float32, shards=1, **settings):
    """A Hugging Face folder with a byte tokenizer and ChatML. `settings` go into config.json."""
    folder.mkdir(parents=True, exist_ok=True)
    weights = random_weights(config) if weights is None else weights
    files = [f"model-{i + 1:05}-of-{shards:05}.safetensors" for i in range(shards)]
    places = {name: files[i % shards] for i, name in enumerate(weights)}
    for file in files:
        tensors = {n: w.astype(dtype or w.dtype) for n, w in weights.items() if places[n] == file}
        save_file(tensors, folder / (file if shards > 1 else "model.safetensors"), {"format": "pt"})
    texts = {
        "config.json": config_json(config) | settings,
        "tokenizer.json": byte_tokenizer(),
        "tokenizer_config.json": {"chat_template": CHATML, "eos_token": "<|im_end|>"},
    }
    if shards > 1:
        texts["model.safetensors.index.json"] = {"metadata": {}, "weight_map": places}
    for name, value in texts.items():
        (folder / name).write_text(json.dumps(value, indent=1))
    return folder


def write_base_model(folder, config=QWEN3, weights=None):
    """Like SmolLM2-135M or Qwen's base models, it has ChatML's tokens but has not learnt them."""
    write_model(folder, config, weights, eos_token_id=256)
    edit_json(folder / "tokenizer_config.json", eos_token="<|endoftext|>")
    (folder / "special_tokens_map.json").write_text(json.dumps({"eos_token": "<|endoftext|>"}))
    return folder


def config_json(config):
    """In the old layout, and without RoPE scaling."""
    own = {name: getattr(config, name) for name in config.example if name.endswith(_GRANITES)}
    return (
        own
        | ({"sliding_window": None} if config.family == "mistral" else {})
        | {
            "model_type": config.family,
            "architectures": [f"{config.title}ForCausalLM"],
            "vocab_size": config.vocab_size,
            "hidden_size": config.width,
            "intermediate_size": config.ffn_width,
            "num_hidden_layers": config.layers,
            "num_attention_heads": config.heads,
            "num_key_value_heads": config.kv_heads,
            "head_dim": config.head_size,
            "rms_norm_eps": config.norm_eps,
            "rope_theta": config.rope.theta,
            "tie_word_embeddings": config.tied,
        }
    )


def byte_tokenizer():
    """A tokenizer.json in which a byte's id is its value, and SPECIAL_TOKENS follow."""
    visible = {*range(33, 127), *range(161, 173), *range(174, 256)}
    stand_ins = iter(range(256, 512))
    vocabulary = {chr(b if b in visible else next(stand_ins)): b for b in range(256)}
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": 256 + i, "content": token, "special": True} | flags
            for i, token in enumerate(SPECIAL_TOKENS)
        ],
        "pre_tokenizer": level | {"use_regex": True},
        "decoder": level | {"use_regex": True},
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    }


def edit_json(path, **changes):
    """A value of `...` removes its key."""
    values = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in values.items() if value is not ...}))


def edit_tensors(path, changes):
    """A value of `...` removes its tensor."""
    tensors = load_file(path) | changes
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not ...}, path)

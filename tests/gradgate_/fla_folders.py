"""RWKV-7 as it is published for flash-linear-attention, written without gradgate's exporter."""

import json

import numpy as np
from safetensors.numpy import save_file

from gradgate.tokenization.world import END, world_file
from tests.gradgate_.models import RWKV7, random_weights

# It lays a conversation out as the published one does.
TEMPLATE = (
    END + "{% for m in messages %}{{ m.role | capitalize }}: {{ m.content }}\n\n{% endfor %}"
    "{% if add_generation_prompt %}Assistant: <think{% endif %}"
)


def write_fla(folder, config=RWKV7, fused=False, dtype=np.float32, **settings):
    """The weights are `random_weights`. A model with 65,536 tokens gets the World's files."""
    folder.mkdir(parents=True)
    tensors = fla_weights(random_weights(config), config.rwkv_blocks, fused)
    tensors = {name: np.ascontiguousarray(tensor, dtype) for name, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    w, a, v, g = config.low_rank
    values = {
        "model_type": "rwkv7",
        "architectures": ["RWKV7ForCausalLM"],
        "auto_map": {"AutoModelForCausalLM": "modeling_rwkv7.RWKV7ForCausalLM"},
        "vocab_size": config.vocab_size,
        "hidden_size": config.width,
        "intermediate_size": config.ffn_width,
        "num_hidden_layers": config.rwkv_blocks,
        "value_dim": [config.width] * config.rwkv_blocks,
        "decay_low_rank_dim": w,
        "a_low_rank_dim": a,
        "v_low_rank_dim": v,
        "gate_low_rank_dim": g,
        "attn": None,
        "head_dim": 64,
        # The converter leaves these at fla's defaults, whatever the model.
        "num_heads": 32,
        "max_position_embeddings": 2048,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    (folder / "config.json").write_text(json.dumps(values | settings, indent=2))
    (folder / "modeling_rwkv7.py").write_text("raise SystemExit('This must never run.')")
    if config.vocab_size == 65_536:
        _write_world(folder)
    return folder


def fla_weights(weights, blocks, fused=False):
    tensors = {"model.embeddings.weight": weights["emb.weight"]}
    tensors["lm_head.weight"] = weights["head.weight"]
    modules = {"model.norm": "ln_out", "model.layers.0.pre_norm": "blocks.0.ln0"}
    for index in range(blocks):
        ours, theirs = f"blocks.{index}.", f"model.layers.{index}."
        inner = {"attn_norm": "ln1", "ffn_norm": "ln2", "attn.g_norm": "att.ln_x"}
        inner |= {f"attn.{n[0]}_proj": f"att.{n}" for n in ("receptance", "key", "value", "output")}
        inner |= {"ffn.key": "ffn.key", "ffn.value": "ffn.value"}
        modules |= {theirs + new: ours + old for new, old in inner.items()}
        tensors[theirs + "ffn.x_k"] = weights[ours + "ffn.x_k"].ravel()

        att = {n.rpartition(".")[2]: w for n, w in weights.items() if n.startswith(ours + "att.")}
        own = {f"x_{c}": att[f"x_{c}"] for c in "rwkvag"}
        if fused:
            own = {"x_x": np.stack([shift.ravel() for shift in own.values()])}
        own |= {"k_k": att["k_k"].ravel(), "k_a": att["k_a"].ravel(), "r_k": att["r_k"]}
        for c in "wagv" if index else "wag":
            own[f"{c}_lora.lora.0.weight"] = att[f"{c}1"].T
            own[f"{c}_lora.lora.2.weight"] = att[f"{c}2"].T
            if c != "g":
                own[f"{c}_lora.lora.2.bias"] = att[f"{c}0"].ravel()
        tensors |= {f"{theirs}attn.{name}": tensor for name, tensor in own.items()}
    for new, old in modules.items():
        for part in (".weight", ".bias"):
            if old + part in weights:
                tensors[new + part] = weights[old + part]
    return tensors


def _write_world(folder):
    roles = {"bos_token": END, "eos_token": "\n\n", "pad_token": END, "unk_token": END}
    settings = roles | {
        "tokenizer_class": "RwkvTokenizer",
        "auto_map": {"AutoTokenizer": ["hf_rwkv_tokenizer.RwkvTokenizer", None]},
        "added_tokens_decoder": {"0": {"content": END, "special": True}},
        "chat_template": TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2))
    (folder / "special_tokens_map.json").write_text(json.dumps(roles))
    (folder / "rwkv_vocab_v20230424.txt").write_bytes(world_file().encode())

"""RWKV-7 as llama.cpp wants it: its sizes, and its tensors' names and shapes."""

from functools import partial

import numpy as np

from gradgate.export.gguf_layout import Layout, Tensor
from gradgate.export.merging import Merged
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.families.rwkv import RwkvConfig
from gradgate.oracle.spec.layers import HEAD_SIZE

_RWKV_CONTEXT = 1 << 20  # it has no limit, but the file must state one
# gguf's own map knows RWKV-7 only under the names that it has on Hugging Face.
_RWKV_NAMES = {
    "emb": "token_embd",
    "ln_out": "output_norm",
    "head": "output",
    "ln1": "attn_norm",
    "ln2": "attn_norm_2",
    "att.ln_x": "time_mix_ln",
    "ffn.x_k": "channel_mix_lerp_k",
}
_SHIFTS = "rwkvag"  # in llama.cpp's order


def rwkv7_layout(config: RwkvConfig, merged: Merged, context: int) -> Layout:
    C, ranks = config.width, config.low_rank
    sizes = {
        "context_length": _RWKV_CONTEXT,
        "embedding_length": C,
        "feed_forward_length": config.ffn_width,
        "block_count": config.rwkv_blocks,
        "attention.head_count": 0,
        "attention.layer_norm_epsilon": 1e-5,
        "attention.decay_lora_rank": ranks.w,
        "attention.iclr_lora_rank": ranks.a,
        "attention.value_residual_mix_lora_rank": ranks.v,
        "attention.gate_lora_rank": ranks.g,
        "wkv.head_size": HEAD_SIZE,
    }
    tensors = {}
    for name, shape in merged.shapes.items():
        if name.endswith("att.x_r"):
            fused = _rwkv_name(name.replace("x_r", "lerp_fused"))
            tensors[fused] = Tensor((len(_SHIFTS), 1, 1, C), partial(_shifts, merged, name[:-1]))
        elif name.endswith(("1", "2")):  # a low-rank matrix, which we store [in, out]
            tensors[_rwkv_name(name)] = Tensor(shape[::-1], partial(_transposed, merged, name))
        elif ".att.x_" not in name:
            large = name.endswith(".weight") and len(shape) == 2
            read = partial(merged.__getitem__, name)
            tensors[_rwkv_name(name)] = Tensor(shape if large else (C,), read, large)
    # llama.cpp never reads these, but it needs them, and in the shapes of the a's.
    for i, shape in enumerate([(C,), (ranks.a, C), (C, ranks.a)]):
        tensors[f"blk.0.time_mix_v{i}.weight"] = Tensor(shape, partial(np.zeros, shape))
    return Layout("rwkv7", sizes, tensors)


def _rwkv_name(name: str) -> str:
    kind = "bias" if name.endswith(".bias") else "weight"
    module, block = name.removesuffix(f".{kind}"), ""
    if module == "blocks.0.ln0":
        return f"token_embd_norm.{kind}"
    if module.startswith("blocks."):
        _, number, module = module.split(".", 2)
        block = f"blk.{number}."
    usual = module.replace("att.", "time_mix_").replace("ffn.", "channel_mix_")
    return f"{block}{_RWKV_NAMES.get(module, usual)}.{kind}"


def _shifts(merged: Merged, stem: str) -> Array:
    return np.stack([merged[stem + letter] for letter in _SHIFTS])


def _transposed(merged: Merged, name: str) -> Array:
    return merged[name].T

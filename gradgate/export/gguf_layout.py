"""Each architecture as llama.cpp wants it: its sizes, and its tensors' names and order of rows."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import gguf
import numpy as np

from gradgate.export.merging import Merged
from gradgate.oracle.ops.rope import rope_frequencies
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.config import ModelConfig
from gradgate.oracle.spec.errors import GradgateError
from gradgate.oracle.spec.families.rwkv import RwkvConfig
from gradgate.oracle.spec.families.transformer import TransformerConfig
from gradgate.oracle.spec.layers import HEAD_SIZE, Shape
from gradgate.oracle.spec.rope import Rope

_LIKE_LLAMA = ("llama", "qwen2", "qwen3", "granite", "smollm3")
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


@dataclass(frozen=True)
class Tensor:
    """A tensor to write. A `large` one takes the file's type, and the others stay float32."""

    shape: Shape
    read: Callable[[], Array]
    large: bool = False


@dataclass(frozen=True)
class Layout:
    """A model in GGUF's terms. `sizes` are by their keys after the architecture's name."""

    architecture: str
    sizes: dict[str, Any]
    tensors: dict[str, Tensor] = field(default_factory=dict)


def gguf_layout(config: ModelConfig, merged: Merged, context: int) -> Layout:
    """Most of llama.cpp's architectures are laid out like its Llama."""
    layout = _LAYOUTS.get(config.gguf_architecture, _llama_layout)(config, merged, context)
    layout.sizes.update(config.gguf_keys())
    return layout


def _llama_layout(config: TransformerConfig, merged: Merged, context: int) -> Layout:
    if config.gguf_architecture not in _LIKE_LLAMA:
        raise GradgateError(f"gradgate cannot write {config.title} as GGUF; export as hf.")
    if config.window:
        raise GradgateError(f"llama.cpp ignores a {config.title}'s sliding window; export as hf.")
    sizes = {
        "vocab_size": config.vocab_size,
        "context_length": context,
        "embedding_length": config.width,
        "feed_forward_length": config.ffn_width,
        "block_count": config.layers,
        "attention.head_count": config.heads,
        "attention.head_count_kv": config.kv_heads,
        "attention.key_length": config.head_size,
        "attention.value_length": config.head_size,
        "attention.layer_norm_rms_epsilon": float(config.norm_eps),
        "rope.dimension_count": config.head_size,
        "rope.freq_base": float(config.rope.theta),
    }
    layout = Layout(config.gguf_architecture, sizes)
    known = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}
    if layout.architecture not in known:
        raise GradgateError(f"This version of gguf lacks {layout.architecture}; upgrade it.")
    _scale_rope(layout, config)

    def read(name: str) -> Array:
        weight = merged[name]
        if config.gguf_interleaves_rope and name.endswith(("q_proj.weight", "k_proj.weight")):
            return paired_rows(weight, config.head_size)
        return weight

    names = gguf.get_tensor_name_map(known[layout.architecture], config.layers)
    for name, shape in merged.shapes.items():
        tensor = Tensor(shape, partial(read, name), large=len(shape) == 2)
        layout.tensors[names.get_name(name, (".weight", ".bias"))] = tensor
    return layout


def paired_rows(weight: Array, head_size: int) -> Array:
    """Reorder q's or k's rows from RoPE's pairs (i, i + N/2) to llama.cpp's (2i, 2i + 1)."""
    return weight.reshape(-1, 2, head_size // 2, weight.shape[1]).swapaxes(1, 2)


def _scale_rope(layout: Layout, config: TransformerConfig) -> None:
    """Scale RoPE by llama.cpp's own linear or YaRN rule, or else by a divisor a frequency."""
    rope, N = config.rope, config.head_size
    attention = rope.attention_factor
    usual_ramp = (rope.few_turns, rope.many_turns, rope.truncate) == (1, 32, True)
    if rope.kind == "linear" or (rope.kind == "yarn" and usual_ramp and rope.factor >= 1):
        layout.sizes["rope.scaling.type"] = rope.kind
        layout.sizes["rope.scaling.factor"] = float(rope.factor)
        if rope.kind == "yarn":
            layout.sizes["rope.scaling.original_context_length"] = rope.original_length
            attention /= 1 + 0.1 * math.log(rope.factor)  # which it multiplies by in any case
    elif rope.kind != "default":
        if layout.architecture != "llama":
            raise GradgateError(
                f"llama.cpp cannot scale {config.title}'s RoPE as this model's "
                f"{rope.kind} settings do; export as hf."
            )
        divisors = rope_frequencies(Rope(rope.theta), N) / rope_frequencies(rope, N)
        layout.tensors["rope_freqs.weight"] = Tensor(divisors.shape, lambda: divisors)
    if not math.isclose(attention, 1):
        layout.sizes["rope.scaling.attn_factor"] = float(attention)


def _rwkv7_layout(config: RwkvConfig, merged: Merged, context: int) -> Layout:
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


_LAYOUTS: dict[str, Callable[..., Layout]] = {"rwkv7": _rwkv7_layout}

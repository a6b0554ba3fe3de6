"""A transformer as llama.cpp wants it. Its specs decide the tensors, and its family adds keys."""

import math
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import gguf
import numpy as np

from gradgate.export.gguf_layout import Layout, Tensor
from gradgate.export.merging import Merged
from gradgate.oracle.ops.rope import rope_frequencies
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.errors import GradgateError
from gradgate.oracle.spec.families.transformer import TransformerConfig
from gradgate.oracle.spec.families.wrappers import PLAIN
from gradgate.oracle.spec.layers import Attention, DeltaNet
from gradgate.oracle.spec.parameters import parameter_table
from gradgate.oracle.spec.rope import Rope

Change = Callable[[Array], Array]

# How the names of tensors without a module of their own end in gguf's map.
_RENAMED = {"dt_bias": "dt_proj.bias", "layer_scalar": "layer_scalar.weight"}
_STILL = 1e30  # the divisor of a frequency that is to be 0


def transformer_layout(config: TransformerConfig, merged: Merged, context: int) -> Layout:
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
        "rope.dimension_count": config.rope.rotated(config.head_size),
        "rope.freq_base": float(config.rope.theta),
    }
    layout = Layout(config.gguf_architecture, sizes | config.gguf_keys())
    if 0 < config.window < context and "attention.sliding_window" not in layout.sizes:
        raise GradgateError(
            f"llama.cpp ignores {config.title}'s sliding window of {config.window:,} tokens; "
            "export as hf, and lower that folder's max_position_embeddings to it if you need GGUF."
        )
    _scale_rope(layout, config)
    changes = _changes(config)

    def read(name: str) -> Array:
        return changes[name](merged[name]) if name in changes else merged[name]

    for (name, shape), theirs in zip(merged.shapes.items(), _names(config), strict=True):
        stored = (shape[0], shape[-1]) if shape[2:] else shape  # a convolution has one input
        layout.tensors[theirs] = Tensor(stored, partial(read, name), large=len(shape) == 2)
    return layout


def _names(config: TransformerConfig) -> list[str]:
    """llama.cpp's name for each parameter of the model without its adapter."""
    known = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}
    outdated = GradgateError(f"This version of gguf lacks {config.gguf_architecture}; upgrade it.")
    if config.gguf_architecture not in known:
        raise outdated
    table, names = gguf.get_tensor_name_map(known[config.gguf_architecture], config.layers), []
    for name in parameter_table(replace(config.with_prefix(PLAIN), lora=None)):
        module, _, last = name.rpartition(".")
        names.append(table.get_name(f"{module}.{_RENAMED.get(last, last)}", (".weight", ".bias")))
    if None in names:
        raise outdated
    return names


def _changes(config: TransformerConfig) -> dict[str, Change]:
    """What llama.cpp wants done to a tensor, by its name."""
    changes: dict[str, Change] = {
        name: partial(np.add, offset, dtype=np.float32)
        for name, offset in config.norm_offsets.items()
    }
    for x in config.mixers(Attention) if config.gguf_interleaves_rope else ():
        changes |= {y.weight: partial(paired_rows, head_size=x.head_size) for y in x.inputs[:2]}
    for delta in config.mixers(DeltaNet):
        changes |= _delta_changes(delta)
    return changes


def paired_rows(weight: Array, head_size: int) -> Array:
    """Reorder q's or k's rows from RoPE's pairs (i, i + N/2) to llama.cpp's (2i, 2i + 1)."""
    return weight.reshape(-1, 2, head_size // 2, weight.shape[1]).swapaxes(1, 2)


def _delta_changes(x: DeltaNet) -> dict[str, Change]:
    """llama.cpp's value heads take the key heads in turn, and it stores the rate of decay."""
    heads = np.arange(x.heads).reshape(x.key_heads, -1).T.ravel()
    channels = np.arange(x.o.inputs).reshape(x.heads, -1)[heads].ravel()
    first = x.qkv.outputs - x.o.inputs  # of the values, which follow q and k
    rows = np.concatenate([np.arange(first), first + channels])
    log_rate, bias = x.decay
    return {
        **dict.fromkeys((x.qkv.weight, x.conv), lambda weight: weight[rows]),
        **dict.fromkeys((x.a.weight, x.b.weight, bias), lambda weight: weight[heads]),
        x.z.weight: lambda weight: weight[channels],
        x.o.weight: lambda weight: weight[:, channels],
        log_rate: lambda weight: -np.exp(weight[heads].astype(np.float32)),
    }


def _scale_rope(layout: Layout, config: TransformerConfig) -> None:
    """Scale RoPE by one of llama.cpp's own rules, or else by a divisor a frequency."""
    rope, sizes = config.rope, layout.sizes
    attention, divisors = rope.attention_factor, {}
    usual_ramp = (rope.few_turns, rope.many_turns, rope.truncate) == (1, 32, True)
    is_usual = rope.kind != "yarn" or (usual_ramp and rope.factor >= 1)
    if rope.kind == "longrope" and rope.kind in config.gguf_ropes:
        sizes["rope.scaling.original_context_length"] = rope.original_length
        divisors = {
            "rope_factors_short": rope.short_factors,
            "rope_factors_long": rope.long_factors,
        }
        warnings.warn(
            "llama.cpp chooses LongRoPE's factors by its context size, not by the text's length; "
            f"for texts of up to {rope.original_length:,} tokens, give it no larger a context.",
            stacklevel=2,
        )
    elif rope.kind in config.gguf_ropes and is_usual:
        sizes |= {"rope.scaling.type": rope.kind, "rope.scaling.factor": float(rope.factor)}
        if rope.kind == "yarn":
            sizes["rope.scaling.original_context_length"] = rope.original_length
            attention /= 1 + 0.1 * math.log(rope.factor)  # which it multiplies by in any case
    elif rope.kind != "default" or "linear" not in config.gguf_ropes:
        if "divisors" not in config.gguf_ropes or rope.kind == "longrope":
            raise GradgateError(
                f"llama.cpp cannot scale {config.title}'s RoPE as this model's "
                f"{rope.kind} settings do; export as hf."
            )
        N = sizes["rope.dimension_count"]
        plain = rope_frequencies(Rope(rope.theta), N)
        divisors = {
            "rope_freqs": tuple(plain / np.maximum(rope_frequencies(rope, N), plain / _STILL))
        }
    for name, values in divisors.items():
        layout.tensors[f"{name}.weight"] = Tensor((len(values),), partial(np.array, values))
    if not math.isclose(attention, 1):
        sizes["rope.scaling.attn_factor"] = float(attention)

"""The whole model: embedding, a stack of residual blocks, head and loss."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from gradgate.oracle.ops.cross_entropy import (
    cross_entropy_backward,
    cross_entropy_forward,
    l2wrap_backward,
)
from gradgate.oracle.ops.embedding import embedding_backward, embedding_forward
from gradgate.oracle.ops.layer_norm import layer_norm_backward, layer_norm_forward
from gradgate.oracle.ops.linear import linear_backward, linear_forward
from gradgate.oracle.rounding import stored
from gradgate.oracle.rwkv.adapter import merge_backward, merge_forward
from gradgate.oracle.rwkv.channel_mix import (
    ChannelMixSaved,
    channel_mix_backward,
    channel_mix_forward,
)
from gradgate.oracle.rwkv.self_attention import (
    AttentionSaved,
    self_attention_backward,
    self_attention_forward,
)
from gradgate.oracle.rwkv.time_mix import TimeMixSaved, time_mix_backward, time_mix_forward
from gradgate.oracle.spec.arrays import Array, Grads, Weights
from gradgate.oracle.spec.batch import Batch
from gradgate.oracle.spec.config import RwkvConfig
from gradgate.oracle.spec.parameters import trainable_table

# MoBA's choices (B,T,H,top_k), by the attention block's number.
Selections = Mapping[int, Array]


class BlockSaved(NamedTuple):
    before_att: Array
    att: TimeMixSaved | AttentionSaved
    before_ffn: Array
    ffn: ChannelMixSaved


class ModelSaved(NamedTuple):
    input_ids: Array
    embedded: Array
    blocks: list[BlockSaved]
    last: Array
    normed: Array


class Outcome(NamedTuple):
    loss: float
    logits: Array
    grads: Grads


def model_forward(
    batch: Batch, weights: Weights, config: RwkvConfig, selections: Selections | None = None
) -> tuple[Array, ModelSaved]:
    """-> logits (B,T,V). `selections` stand in for MoBA's own choices."""
    weights = merge_forward(weights, config)

    def norm(x: Array, name: str) -> Array:
        return layer_norm_forward(x, weights[f"{name}.weight"], weights[f"{name}.bias"])

    root, positions = config.prefix, batch.positions
    embedded = embedding_forward(batch.input_ids, weights[f"{root}emb.weight"])
    x = stored(norm(embedded, f"{root}blocks.0.ln0"))
    v_first, blocks = None, []
    att: TimeMixSaved | AttentionSaved
    for kind, number, prefix in config.blocks:
        normed, p = norm(x, f"{prefix}ln1"), _under(weights, f"{prefix}att.")
        if kind == "rwkv":
            change, att = time_mix_forward(normed, v_first, positions, p)
            v_first = att.full["v"] if number == 0 else v_first
        else:
            selected = (selections or {}).get(number)
            change, att = self_attention_forward(normed, positions, p, config, selected)
        middle = stored(x + change)

        normed, p = norm(middle, f"{prefix}ln2"), _under(weights, f"{prefix}ffn.")
        change, ffn = channel_mix_forward(normed, positions, p)
        blocks.append(BlockSaved(x, att, middle, ffn))
        x = stored(middle + change)

    normed = norm(x, f"{root}ln_out")
    logits = linear_forward(normed, weights[f"{root}head.weight"])
    return logits, ModelSaved(batch.input_ids, embedded, blocks, x, normed)


def model_backward(dlogits: Array, s: ModelSaved, weights: Weights, config: RwkvConfig) -> Grads:
    """The forward pass from its last line to its first. `dx` is the residual stream's gradient."""
    grads: Grads = {}
    weights = merge_forward(weights, config)

    def norm_backward(dy: Array, x: Array, name: str) -> Array:
        dx, dweight, dbias = layer_norm_backward(dy, x, weights[f"{name}.weight"])
        grads.update({f"{name}.weight": dweight, f"{name}.bias": dbias})
        return dx

    root = config.prefix
    head = f"{root}head.weight"
    dnormed, grads[head] = linear_backward(dlogits, s.normed, weights[head])
    dx = norm_backward(dnormed, s.last, f"{root}ln_out")
    dv_first = np.zeros_like(dx)
    for (_, _, prefix), block in zip(config.blocks[::-1], s.blocks[::-1], strict=True):
        dnormed, own = channel_mix_backward(dx, block.ffn, _under(weights, f"{prefix}ffn."))
        grads.update({f"{prefix}ffn.{name}": grad for name, grad in own.items()})
        dx = dx + norm_backward(dnormed, block.before_ffn, f"{prefix}ln2")

        p = _under(weights, f"{prefix}att.")
        if isinstance(block.att, TimeMixSaved):
            dnormed, dv_first, own = time_mix_backward(dx, dv_first, block.att, p)
        else:
            dnormed, own = self_attention_backward(dx, block.att, p)
        grads.update({f"{prefix}att.{name}": grad for name, grad in own.items()})
        dx = dx + norm_backward(dnormed, block.before_att, f"{prefix}ln1")

    dembedded = norm_backward(dx, s.embedded, f"{root}blocks.0.ln0")
    grads[f"{root}emb.weight"] = embedding_backward(dembedded, s.input_ids, config.vocab_size)
    grads |= merge_backward(grads, weights, config)
    return {name: grads[name] for name in trainable_table(config)}


def forward_and_backward(
    batch: Batch,
    weights: Weights,
    config: RwkvConfig,
    loss_weights: tuple[float, float],
    selections: Selections | None = None,
) -> Outcome:
    """`loss_weights` are each target's weight and L2Wrap's, from `spec.batch.loss_weights`."""
    per_target, l2wrap = loss_weights
    logits, saved = model_forward(batch, weights, config, selections)
    loss = per_target * float(cross_entropy_forward(logits, batch.targets).sum())
    dlogits = cross_entropy_backward(per_target, logits, batch.targets)
    if l2wrap:
        dlogits += l2wrap_backward(l2wrap, logits)
    return Outcome(loss, logits, model_backward(dlogits, saved, weights, config))


def _under(weights: Weights, prefix: str) -> Weights:
    return {name.removeprefix(prefix): weights[name] for name in weights if name.startswith(prefix)}

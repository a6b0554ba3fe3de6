"""The whole model: embedding, a stack of layers, norm, head and loss."""

import numpy as np

from gradgate.oracle.ops.attention import causal_mask
from gradgate.oracle.ops.cross_entropy import (
    cross_entropy_backward,
    cross_entropy_forward,
    l2wrap_backward,
)
from gradgate.oracle.ops.rope import rope_tables
from gradgate.oracle.spec.arrays import Array, Grads, Weights
from gradgate.oracle.spec.batch import IGNORED, Batch
from gradgate.oracle.spec.transformer import TransformerConfig
from gradgate.oracle.token_rows import with_token_rows
from gradgate.oracle.transformer.layer import layer_backward, layer_forward
from gradgate.oracle.transformer.modules import Modules
from gradgate.oracle.transformer.self_attention import Places


def forward_and_backward(
    batch: Batch, weights: Weights, config: TransformerConfig, loss_weights: tuple[float, float]
) -> tuple[float, Grads]:
    """`loss_weights` are each target's weight and L2Wrap's, from `spec.batch.loss_weights`."""
    per_target, l2wrap = loss_weights
    m, places = Modules(config, with_token_rows(weights, config)), _places(batch, config)

    x, saved = m.embed(batch.input_ids), []
    for layer in m.layers:
        x, s = layer_forward(x, places, layer)
        saved.append(s)

    # The head is the largest matrix, so it sees only the positions that add to the gradient.
    scored = (batch.targets != IGNORED) | bool(l2wrap)
    last, targets = x[scored], batch.targets[scored]
    normed = m.norm("model.norm", last)
    logits = m.head(normed)
    loss = per_target * float(cross_entropy_forward(logits, targets).sum())

    dlogits = cross_entropy_backward(per_target, logits, targets)
    if l2wrap:
        dlogits += l2wrap_backward(l2wrap, logits)
    dx = np.zeros_like(x)
    dx[scored] = m.norm_backward("model.norm", m.head_backward(dlogits, normed), last)

    for layer in reversed(m.layers):
        dx = layer_backward(dx, saved.pop(), layer)
    m.embed_backward(dx, batch.input_ids)
    return loss, m.grads


def forward(
    batch: Batch, weights: Weights, config: TransformerConfig, scored: Array | None = None
) -> Array:
    """-> logits (B,T,V), or only their rows where `scored` (B,T) is true. Nothing is saved."""
    m, places = Modules(config, with_token_rows(weights, config)), _places(batch, config)
    x = m.embed(batch.input_ids)
    for layer in m.layers:
        x = layer_forward(x, places, layer)[0]
    return m.head(m.norm("model.norm", x if scored is None else x[scored]))


def _places(batch: Batch, config: TransformerConfig) -> Places:
    cos, sin = rope_tables(batch.positions, config.rope, config.head_size)
    return Places(cos, sin, causal_mask(batch.positions))

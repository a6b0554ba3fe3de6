"""Any model, forward and backward: embedding, residual layers, norm, head and loss."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from gradgate.oracle.blocks import BLOCKS, layer_inputs
from gradgate.oracle.blocks.context import Context
from gradgate.oracle.blocks.modules import Modules
from gradgate.oracle.ops.cross_entropy import (
    cross_entropy_backward,
    cross_entropy_forward,
    l2wrap_backward,
)
from gradgate.oracle.ops.hooks import replaceable
from gradgate.oracle.ops.nf4 import dequantize, quantize
from gradgate.oracle.ops.scale import scale_backward, scale_forward
from gradgate.oracle.ops.soft_cap import soft_cap_backward, soft_cap_forward
from gradgate.oracle.spec.arrays import Array, Grads, Weights
from gradgate.oracle.spec.batch import IGNORED, Batch
from gradgate.oracle.spec.config import ModelConfig
from gradgate.oracle.spec.layers import Attention
from gradgate.oracle.spec.nf4 import Nf4, StoredWeights
from gradgate.oracle.spec.parameters import parameter_table, trainable_table

# Blocks (B,T,H,top_k) that stand in for MoBA's own choices, for each attention layer in turn.
Selections = Sequence[Array]
# Each sublayer's input, its mixer's output if a norm follows, and what the mixer saved.
Tape = list[tuple[Array, Array, Any]]


def dense_weights(config: ModelConfig, stored: StoredWeights, dtype: DTypeLike) -> dict[str, Array]:
    """Copies of the values that the model computes with: quantised as it says, then decoded."""
    double = config.quantize == "nf4-double"
    weights = {}
    for name, parameter in parameter_table(config).items():
        tensor = stored[name]
        if parameter.quantized and not isinstance(tensor, Nf4):
            tensor = quantize(tensor, double)
        weights[name] = np.array(dequantize(tensor) if isinstance(tensor, Nf4) else tensor, dtype)
    return weights


def model_logits(
    batch: Batch, weights: Weights, config: ModelConfig, selections: Selections = ()
) -> Array:
    """The logits (B,T,V)."""
    m, context = Modules(config, weights), _context(batch, config, selections)
    return logits_of(final_norm(layers_forward(batch.input_ids, m, context), m), m)


def target_logits(
    batch: Batch, weights: Weights, config: ModelConfig, selections: Selections = ()
) -> Array:
    """The logits (targets,V) only where a target is not ignored."""
    m = Modules(config, weights)
    x = layers_forward(batch.input_ids, m, _context(batch, config, selections))
    return logits_of(final_norm(x[batch.targets != IGNORED], m), m)


def model_logprobs(
    batch: Batch, weights: Weights, config: ModelConfig, selections: Selections = ()
) -> Array:
    """Each target's log-probability (B,T), or 0 where it is ignored."""
    logits, trained = target_logits(batch, weights, config, selections), batch.targets != IGNORED
    logprobs = np.zeros(batch.shape, logits.dtype)
    logprobs[trained] = -cross_entropy_forward(logits, batch.targets[trained])
    return logprobs


def loss_and_grads(
    batch: Batch,
    weights: Weights,
    config: ModelConfig,
    loss_scales: tuple[float, float],
    selections: Selections = (),
) -> tuple[float, Grads]:
    """The loss, and the gradients of what is trainable. See `Totals.loss_scales`."""
    m, ends = Modules(config, weights, batch.dropout_keys), config.ends
    context = _context(batch, config, selections)
    tape: Tape = []
    x = layers_forward(batch.input_ids, m, context, tape)

    # The head is the largest matrix, so it sees only the positions that add to the gradient.
    per_target, l2wrap = loss_scales
    scored = (batch.targets != IGNORED) | bool(l2wrap)
    last, targets = x[scored], batch.targets[scored]
    token_weights = 1.0 if batch.weights is None else batch.weights[scored]
    normed = final_norm(last, m)
    logits = logits_of(normed, m)
    loss = per_target * float((token_weights * cross_entropy_forward(logits, targets)).sum())

    dlogits = cross_entropy_backward(per_target * token_weights, logits, targets)
    if l2wrap:
        dlogits += l2wrap_backward(l2wrap, logits)
    dlogits = soft_cap_backward(dlogits, logits, ends.logit_cap)
    dnormed = scale_backward(m.head_backward(dlogits, normed), ends.logit_scale)
    dx = np.zeros_like(x)
    dx[scored] = m.norm_backward(ends.final_norm, dnormed, last)
    layers_backward(dx, batch.input_ids, m, context, tape)
    return loss, {name: m.grads[name] for name in trainable_table(config)}


def layers_forward(ids: Array, m: Modules, context: Context, tape: Tape | None = None) -> Array:
    """ids (B,T) -> the residual stream (B,T,C) after the last layer."""
    x, ends = embed(ids, m), m.config.ends
    if ends.layer_inputs:
        context.layer_inputs = layer_inputs.forward(x, ids, ends.layer_inputs, m)
    for layer in m.config.layer_specs:
        for norm, mixer, post_norm in layer.sublayers:
            mixed, saved = BLOCKS[type(mixer)].forward(m.norm(norm, x), mixer, m, context)
            if tape is not None:
                tape.append((x, mixed if post_norm else x, saved))
            x = scale_forward(m.norm(post_norm, mixed), layer.residual_scale, add=x)
        if layer.gain:
            x = scale_forward(x, m.weights[layer.gain].item())
    return x


def layers_backward(dx: Array, ids: Array, m: Modules, context: Context, tape: Tape) -> None:
    """The backward pass of `layers_forward`. `dx` is the residual stream's gradient."""
    for layer in reversed(m.config.layer_specs):
        if layer.gain:
            dx = scale_backward(dx, m.weights[layer.gain].item())
        for norm, mixer, post_norm in reversed(layer.sublayers):
            x, mixed, saved = tape.pop()
            dmixed = m.norm_backward(post_norm, scale_backward(dx, layer.residual_scale), mixed)
            dnormed = BLOCKS[type(mixer)].backward(dmixed, saved, mixer, m, context)
            dx = dx + m.norm_backward(norm, dnormed, x)
    ends = m.config.ends
    if ends.layer_inputs:
        dx = dx + layer_inputs.backward(context.dlayer_inputs, x, ids, ends.layer_inputs, m)
    if ends.embedding_norm:
        dx = m.norm_backward(ends.embedding_norm, dx, ends.embedding_scale * m.embed(ids))
    m.embed_backward(scale_backward(dx, ends.embedding_scale), ids)


@replaceable
def embed(ids: Array, m: Modules) -> Array:
    """ids (B,T) -> the first layer's input."""
    ends = m.config.ends
    return m.norm(ends.embedding_norm, ends.embedding_scale * m.embed(ids))


def final_norm(x: Array, m: Modules) -> Array:
    """The residual stream -> the head's input."""
    return m.config.ends.logit_scale * m.norm(m.config.ends.final_norm, x)


def logits_of(normed: Array, m: Modules) -> Array:
    return soft_cap_forward(m.head(normed), m.config.ends.logit_cap)


def _context(batch: Batch, config: ModelConfig, selections: Selections) -> Context:
    return Context(batch.positions, dict(zip(config.mixers(Attention), selections, strict=False)))

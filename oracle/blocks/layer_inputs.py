"""Per-layer embeddings. They are no mixer: they run once, and each layer reads its share."""

import math

import numpy as np

from gradgate.oracle.blocks.modules import Modules
from gradgate.oracle.ops.embedding import embedding_backward, embedding_forward
from gradgate.oracle.ops.shapes import merge_heads, split_heads
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.layers import LayerInputs


def forward(x: Array, ids: Array, spec: LayerInputs, m: Modules) -> Array:
    """The first layer's input x (B,T,C), ids (B,T) -> (B,T,layers,P)."""
    P = spec.norm.width
    embedded = split_heads(embedding_forward(ids, m.weights[spec.embedding]), P)
    return (math.sqrt(P) * embedded + m.norm(spec.norm, _projected(x, spec, m))) / math.sqrt(2)


def backward(
    dshares: dict[int, Array], x: Array, ids: Array, spec: LayerInputs, m: Modules
) -> Array:
    """Each layer's gradient of its share -> dx."""
    dsum = np.stack([dshares[index] for index in sorted(dshares)], axis=2) / math.sqrt(2)
    if m.config.trains(spec.embedding):
        dembedded = math.sqrt(spec.norm.width) * merge_heads(dsum)
        m.add_grad(spec.embedding, embedding_backward(dembedded, ids, spec.vocab_size))
    dprojected = merge_heads(m.norm_backward(spec.norm, dsum, _projected(x, spec, m)))
    return m.linear_backward(spec.projection, dprojected / math.sqrt(x.shape[-1]), x)


def _projected(x: Array, spec: LayerInputs, m: Modules) -> Array:
    return split_heads(m.linear(spec.projection, x) / math.sqrt(x.shape[-1]), spec.norm.width)

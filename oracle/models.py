"""One way into both kinds of model. `selections` stand in for MoBA's own choices."""

import numpy as np
from numpy.typing import DTypeLike

from gradgate.oracle.ops.cross_entropy import cross_entropy_forward
from gradgate.oracle.ops.nf4 import dequantize, quantize
from gradgate.oracle.rwkv import model as rwkv
from gradgate.oracle.rwkv.model import Selections
from gradgate.oracle.spec.arrays import Array, Grads, Weights
from gradgate.oracle.spec.batch import IGNORED, Batch
from gradgate.oracle.spec.config import ModelConfig, RwkvConfig
from gradgate.oracle.spec.nf4 import Nf4, StoredWeights
from gradgate.oracle.spec.parameters import parameter_table, trainable_table
from gradgate.oracle.transformer import model as transformer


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
    batch: Batch, weights: Weights, config: ModelConfig, selections: Selections | None = None
) -> Array:
    """-> (B,T,V)."""
    if isinstance(config, RwkvConfig):
        return rwkv.model_forward(batch, weights, config, selections)[0]
    return transformer.forward(batch, weights, config)


def summed_loss(batch: Batch, weights: Weights, config: ModelConfig) -> float:
    """The cross-entropies of all trained targets, added up."""
    trained = batch.targets != IGNORED
    if isinstance(config, RwkvConfig):
        logits = model_logits(batch, weights, config)[trained]
    else:
        logits = transformer.forward(batch, weights, config, trained)
    return float(cross_entropy_forward(logits, batch.targets[trained]).sum())


def loss_and_grads(
    batch: Batch,
    weights: Weights,
    config: ModelConfig,
    loss_weights: tuple[float, float],
    selections: Selections | None = None,
) -> tuple[float, Grads]:
    """-> the loss, the gradients of what is trainable. See `spec.batch.loss_weights`."""
    if not trainable_table(config):
        return loss_weights[0] * summed_loss(batch, weights, config), {}
    if isinstance(config, RwkvConfig):
        outcome = rwkv.forward_and_backward(batch, weights, config, loss_weights, selections)
        return outcome.loss, outcome.grads
    return transformer.forward_and_backward(batch, weights, config, loss_weights)

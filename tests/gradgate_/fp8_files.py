"""A model as it is published in FP8."""

from dataclasses import replace
from itertools import product

import numpy as np

from gradgate.oracle.spec.fp8 import E4M3
from tests.gradgate_.models import QWEN3, random_weights, write_model

WIDE = replace(QWEN3, width=136, ffn_width=256, layers=1, heads=2, kv_heads=1, head_size=128)
UP = "model.layers.0.mlp.up_proj.weight"
BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


def write_in_fp8(
    folder, block=(128, 128), suffix="_scale_inv", settings=BLOCKS, changes=(), config=WIDE
):
    """Returns the weights that the files stand for. Without a `block`, a matrix has one scale."""
    weights = {name: x.astype(np.float32) for name, x in random_weights(config).items()}
    tensors = dict(weights)
    for name in (linear.weight for linear in config.linears):
        matrix = weights[name]
        height, width = block or matrix.shape
        tops, lefts = range(0, len(matrix), height), range(0, matrix.shape[1], width)
        codes, scales = np.empty(matrix.shape, E4M3), np.empty((len(tops), len(lefts)), np.float32)
        for (i, top), (j, left) in product(enumerate(tops), enumerate(lefts)):
            part = np.s_[top : top + height, left : left + width]
            scales[i, j] = np.abs(matrix[part]).max() / 448
            codes[part] = matrix[part] / scales[i, j]
            matrix[part] = codes[part].astype(np.float32) * scales[i, j]
        tensors |= {name: codes, name + suffix: scales if block else scales.reshape(())}
    tensors = {name: x for name, x in (tensors | dict(changes)).items() if x is not ...}
    write_model(folder, config, tensors, None, quantization_config=settings)
    return weights

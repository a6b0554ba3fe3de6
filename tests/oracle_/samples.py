"""Random models and inputs, and the measure that results are compared by."""

from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from gradgate.oracle.model import loss_and_grads, model_logprobs
from gradgate.oracle.ops.hooks import substituted
from gradgate.oracle.ops.linear import matmul
from gradgate.oracle.spec.batch import Batch
from gradgate.oracle.spec.families.qwen3 import Qwen3
from gradgate.oracle.spec.families.rwkv import RwkvConfig
from gradgate.oracle.spec.layers import LowRank
from gradgate.oracle.spec.parameters import parameter_table, trainable_table
from gradgate.oracle.spec.rope import Rope
from tests.oracle_.finite_differences import check_gradients

# No two sizes are equal, so a transposed or swapped tensor cannot pass.
CONFIG = RwkvConfig(
    vocab_size=23,
    width=128,
    ffn_width=70,
    low_rank=LowRank(w=5, a=6, v=7, g=9),
    rwkv_blocks=2,
    attention_blocks=1,
    chunk=3,
    top_k=1,
)
QWEN3 = Qwen3(
    vocab_size=CONFIG.vocab_size,
    width=20,
    ffn_width=35,
    layers=2,
    heads=6,
    kv_heads=2,
    head_size=8,
    norm_eps=1e-2,
    rope=Rope(theta=50, kind="yarn", factor=3, original_length=16, attention_factor=1.2),
)


def error(actual, expected):
    """max|actual - expected| / max|expected|. It is NaN, below no bound, if either has one."""
    assert np.shape(actual) == np.shape(expected)
    return np.abs(actual - expected).max() / np.abs(expected).max()


def worst_error(actual, expected):
    """The largest error among tensors of the same names."""
    assert actual.keys() == expected.keys()
    return np.max([error(actual[name], expected[name]) for name in expected])


def packed(*rows):
    """Positions (B,T) for rows given as lists of their documents' lengths."""
    return np.array([[place for length in row for place in range(length)] for row in rows])


def normal(rng, **shapes):
    return {name: rng.normal(size=shape) for name, shape in shapes.items()}


def random_weights(rng, config):
    """Every weight is random, at a scale that keeps activations near 1."""
    weights = {}
    for name, parameter in parameter_table(config).items():
        noise = rng.normal(size=parameter.shape)
        is_matrix = len(parameter.shape) == 2
        weights[name] = noise / np.sqrt(config.width) if is_matrix else 0.5 + 0.3 * noise
    return weights


def random_batch(rng, positions):
    input_ids, targets = rng.integers(CONFIG.vocab_size, size=(2, *positions.shape))
    return Batch.of(CONFIG.vocab_size, input_ids, targets, positions)


def wkv_inputs(rng, B, T, H=2, N=5):
    """r, w, k, v, a and b in the ranges the model makes them, and a random initial state."""
    r, u, k, v, key, rate = rng.normal(size=(6, B, T, H, N))
    key /= np.linalg.norm(key, axis=-1, keepdims=True)
    w, b = -0.5 - np.abs(u), key / (1 + np.exp(-rate))
    return {"r": r, "w": w, "k": k, "v": v, "a": -key, "b": b} | normal(rng, state=(B, H, N, N))


def check_weighted_gradients(batch, weights, config):
    """Hold the gradient of any weighted sum of log-probabilities to finite differences."""

    def forward(**trainable):
        return model_logprobs(batch, weights | trainable, config)

    def backward(dlogprobs):
        return loss_and_grads(replace(batch, weights=-dlogprobs), weights, config, (1.0, 0.0))[1]

    trainable = {name: weights[name] for name in trainable_table(config)}
    check_gradients(forward, backward, trainable, directions=1)


@contextmanager
def watched_matmuls(watch):
    """Show `watch` the operands and the result of every matmul."""

    def watched(a, b):
        for x in (a, b, result := a @ b):
            watch(x)
        return result

    with substituted({matmul: watched}):
        yield

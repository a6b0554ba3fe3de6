"""Initial weights of models and adapters: float32, and the same for the same seed."""

import math
from collections.abc import Callable

import numpy as np

from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.config import ModelConfig
from gradgate.oracle.spec.families.rwkv import RwkvConfig
from gradgate.oracle.spec.layers import HEAD_SIZE, Attention, Shape, TimeMix, shapes_of
from gradgate.oracle.spec.parameters import parameter_table, token_rows, trainable_table

# The gain of each matrix that starts orthogonal, by its name within a block.
_GAINS = {
    "att.receptance.weight": 1.0,
    "att.key.weight": 0.1,
    "att.value.weight": 1.0,
    "ffn.key.weight": 1.0,
}
_LOW_RANK_OUTPUTS = ("att.w2", "att.a2", "att.v2", "att.g2")


def initial_weights(config: ModelConfig, seed: int) -> dict[str, Array]:
    """Draw all that is trainable, which may be only an adapter or a state."""
    rng = np.random.default_rng(seed)
    if not config.trains_base:
        return _adapter(config, rng)
    return _SCHEMES[config.initialization](config, rng)


def attention_vectors(config: ModelConfig) -> dict[str, Array]:
    """The starting vectors of the attention blocks that RWKV-7 gains when it grows into RWKV-X."""
    C, vectors = config.width, {}
    blocks = (layer for layer in config.layer_specs if isinstance(layer.token_mixer, Attention))
    for number, layer in enumerate(blocks):
        for name in shapes_of(*layer.norms):
            vectors[name] = np.full(C, name.endswith(".weight"), np.float32)
        mix = _profiles(number, len(config.mixers(TimeMix)), C)["ffn.x_k"]
        vectors[f"{layer.prefix}ffn.x_k"] = np.array([[mix]], np.float32)
    return vectors


def _adapter(config: ModelConfig, rng: np.random.Generator) -> dict[str, Array]:
    """Initialise an adapter as PEFT does: A uniform within ±1/√inputs, and B or a state zero.

    So the model starts unchanged. What it has of the embedding and the head is the model's own.
    """
    weights = {}
    for name, p in trainable_table(config).items():
        if name in (config.embedding, config.head, *token_rows(config).values()):
            continue
        weights[name] = np.zeros(p.shape, np.float32)
        if name.endswith("lora_A.weight"):
            weights[name][...] = rng.uniform(-1, 1, p.shape) / math.sqrt(p.shape[1])
    return weights


def _gpt2(config: ModelConfig, rng: np.random.Generator) -> dict[str, Array]:
    """Initialise as GPT-2 does: normal, with the residual projections scaled down by the depth."""
    weights = {}
    outputs = {x.mixer.linears[-1].weight for layer in config.layer_specs for x in layer.sublayers}
    offsets, gains = config.norm_offsets, {layer.gain for layer in config.layer_specs}
    for name, p in parameter_table(config).items():
        if len(p.shape) == 1:  # what multiplies starts as a factor of 1, and all else at 0
            is_factor = name.endswith(".weight") or name in gains
            weights[name] = np.full(p.shape, is_factor - offsets.get(name, 0), np.float32)
        else:
            spread = 0.02 / math.sqrt(2 * config.layer_count) if name in outputs else 0.02
            weights[name] = spread * rng.standard_normal(p.shape, np.float32)
    return weights


def _rwkv(config: RwkvConfig, rng: np.random.Generator) -> dict[str, Array]:
    """Initialise as RWKV-LM does: each block is the identity, as its output matrices are zero.

    RWKV-X's attention blocks, which the original copies from a trained model, start here by the
    same rules.
    """
    table = parameter_table(config)
    V, C = config.vocab_size, config.width

    # Norms start at weight 1, and all else that no rule below names at 0.
    weights = {
        name: np.full(p.shape, name.endswith(".weight") and len(p.shape) == 1, np.float32)
        for name, p in table.items()
    }
    weights[f"{config.prefix}emb.weight"][...] = rng.uniform(-1e-4, 1e-4, (V, C))
    head_gain = 0.5 * math.sqrt(max(V / C, 1))
    weights[f"{config.prefix}head.weight"][...] = head_gain * _orthogonal((V, C), rng)

    for block in config.blocks:
        profiles = _profiles(block.number, config.rwkv_blocks, C)
        for full_name in (name for name in table if name.startswith(block.prefix)):
            name, weight = full_name.removeprefix(block.prefix), weights[full_name]
            if name in profiles:
                weight[...] = profiles[name]
            elif name in _GAINS:
                weight[...] = _GAINS[name] * _orthogonal(weight.shape, rng)
            elif name in _LOW_RANK_OUTPUTS:
                gain = 0.1 * math.sqrt(max(weight.shape[0] / C, 1))
                weight[...] = gain * _orthogonal(weight.shape, rng)
    return weights


def _profiles(number: int, L: int, C: int) -> dict[str, Array | float]:
    """The vectors that follow a formula in the channel n and the block's number among L."""
    n = np.arange(C)
    depth = number / max(L - 1, 1)  # 0 in the first block, 1 in the last
    remaining = 1 - number / L  # 1 in the first block, near 0 in the last
    ramp = n / (C - 1) - 0.5  # -1/2 to 1/2 across the channels
    in_head = 2 * (n % HEAD_SIZE) / (HEAD_SIZE - 1) - 1  # -1 to 1 across each head
    zigzag = in_head * abs(in_head)

    def shift(power: float) -> Array:
        return 1 - (n / C) ** power

    return {
        "att.x_r": shift(0.2 * remaining),
        "att.x_g": shift(0.2 * remaining),
        "att.x_w": shift(0.9 * remaining),
        "att.x_a": shift(0.9 * remaining),
        "att.x_k": shift(0.7 * remaining),
        "att.x_v": shift(0.7 * remaining),
        "ffn.x_k": shift(remaining**4),
        "att.w0": -5.5 + 6 * (n / (C - 1)) ** (1 + depth**0.3) + 2.5 * zigzag,
        "att.a0": -0.19 + 0.3 * zigzag + 0.4 * ramp,
        "att.v0": 0.73 - 0.4 * ramp,
        "att.k_k": 0.71 - 0.1 * ramp,
        "att.k_a": 1.02,
        "att.r_k": -0.04,
        "att.ln_x.weight": ((number + 1) / L) ** 0.7,
    }


def _orthogonal(shape: Shape, rng: np.random.Generator) -> Array:
    """A uniformly random matrix whose rows or columns, whichever are fewer, are orthonormal."""
    long, short = max(shape), min(shape)
    noise = rng.standard_normal((long, short), np.float32)
    if long >= 2 * short:
        # Tall noise is well conditioned, so Cholesky gives the same Q as QR, and much sooner.
        q = noise @ np.linalg.inv(np.linalg.cholesky(noise.T @ noise)).T
    else:
        q, r = np.linalg.qr(noise)
        q *= np.copysign(1, r.diagonal())
    return q if q.shape == shape else q.T


# By the name that a family gives as its `initialization`.
_SCHEMES: dict[str, Callable[..., dict[str, Array]]] = {"gpt2": _gpt2, "rwkv": _rwkv}

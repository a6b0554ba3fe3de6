"""Random weights and inputs that leave a bug nowhere to hide."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase

import numpy as np
from numpy.random import Generator

from oracle.spec.arrays import Array
from oracle.spec.batch import IGNORED, Batch
from oracle.spec.config import RwkvConfig
from oracle.spec.engine import OptimizerState
from oracle.spec.parameters import Parameter, parameter_table


def uniform(rng: Generator, shape: tuple[int, ...], low: float, high: float) -> Array:
    values = rng.random(shape, np.float32)
    values *= high - low
    values += low
    return values


def spread(rng: Generator, shape: tuple[int, ...], deviation: float = 1) -> Array:
    """Mean 0. Uniform, since a large model's worth of normal numbers takes much longer."""
    return uniform(rng, shape, -deviation * 3**0.5, deviation * 3**0.5)


def random_weight(rng: Generator, parameter: Parameter) -> Array:
    """Never zero, and sized so that activations stay near 1 and every gate is partly open."""
    shape, (layer, leaf) = parameter.shape, parameter.name.split(".")[-2:]
    if leaf.startswith("x_"):
        return uniform(rng, shape, 0, 1)
    if leaf == "w0":  # from almost no decay to almost the strongest
        return uniform(rng, shape, -5, 3)
    if leaf in ("k_k", "k_a") or (leaf == "weight" and len(shape) == 1):
        return uniform(rng, shape, 0.5, 1.5)
    # Keys are as small as RWKV-LM starts them. With large ones, the norm after WKV is nearly
    # singular wherever r · k is close to 0, and a few such tokens drown out all other gradients.
    if fnmatchcase(parameter.name, "*blocks.*.att.key.weight"):
        return spread(rng, shape, 0.1 * shape[1] ** -0.5)
    if leaf == "r_k":
        return spread(rng, shape)
    if leaf == "weight":
        return spread(rng, shape, 1 if layer == "emb" else shape[1] ** -0.5)
    if leaf[-1] in "12":
        return spread(rng, shape, shape[0] ** -0.5)
    return spread(rng, shape, 0.3)


def random_weights(rng: Generator, config: RwkvConfig) -> dict[str, Array]:
    return _per_parameter(rng, config, random_weight)


def random_moments(rng: Generator, config: RwkvConfig) -> OptimizerState:
    m = _per_parameter(rng, config, lambda rng, p: spread(rng, p.shape, 1e-3))
    v = _per_parameter(rng, config, lambda rng, p: uniform(rng, p.shape, 1e-6, 4e-6))
    return OptimizerState(updates=6, m=m, v=v)


def document_positions(B: int, T: int, starts: Sequence[Sequence[int]] = ()) -> Array:
    """`starts` lists, for the first rows, the tokens that begin a further document."""
    positions = np.tile(np.arange(T), (B, 1))
    for row, tokens in enumerate(starts):
        for start in tokens:
            positions[row, start:] = np.arange(T - start)
    return positions


def random_batch(rng: Generator, vocab_size: int, positions: Array, ignored: float = 0) -> Batch:
    """`ignored` is the share of targets left out."""
    ids, targets = rng.integers(vocab_size, size=(2, *positions.shape))
    targets[rng.random(positions.shape) < ignored] = IGNORED
    return Batch.of(vocab_size, ids, targets, positions)


def _per_parameter(
    rng: Generator, config: RwkvConfig, draw: Callable[[Generator, Parameter], Array]
) -> dict[str, Array]:
    table = parameter_table(config)
    with ThreadPoolExecutor() as pool:
        return dict(zip(table, pool.map(draw, rng.spawn(len(table)), table.values()), strict=True))

"""Random weights and inputs that leave a bug nowhere to hide."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields, replace
from fnmatch import fnmatchcase
from functools import lru_cache, partial
from typing import Any

import numpy as np
from numpy.random import Generator

from gradgate.gpu.segments import segment_starts
from gradgate.gpu.tensor import BFLOAT16, ceil_div
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.batch import IGNORED, Batch
from gradgate.oracle.spec.config import ModelConfig
from gradgate.oracle.spec.families import TRANSFORMERS
from gradgate.oracle.spec.families.transformer import TransformerConfig
from gradgate.oracle.spec.layers import Attention, RmsNorm
from gradgate.oracle.spec.nf4 import Nf4, StoredWeights
from gradgate.oracle.spec.optimizers import OptimizerState
from gradgate.oracle.spec.parameters import (
    Parameter,
    adapted_linears,
    parameter_table,
    trainable_table,
    trained_tokens,
)

DRAWN_AT_ONCE = 1 << 20
ADAPTER_SHARE = 0.8

# Documents that start inside a chunk, twice within one, on a chunk's edge and at token 138.
DOCUMENTS = ((21, 23, 32), (64, 138))

HUGE = 3e4  # the size of a trained model's largest activations
FAR = 2**20  # a position that is 0 in any narrower integer


def uniform(rng: Generator, shape: tuple[int, ...], low: float, high: float) -> Array:
    values = rng.random(shape, np.float32)
    values *= high - low
    values += low
    return values


def spread(rng: Generator, shape: tuple[int, ...], deviation: float = 1) -> Array:
    """Values with mean 0. They are uniform, since normal ones take much longer to draw."""
    return uniform(rng, shape, -deviation * 3**0.5, deviation * 3**0.5)


def random_weight(rng: Generator, parameter: Parameter, config: ModelConfig) -> Array:
    """A weight that is never zero, keeps activations near 1, and leaves every gate partly open."""
    shape, (layer, leaf) = parameter.shape, parameter.name.split(".")[-2:]
    if leaf.startswith("x_"):
        return uniform(rng, shape, 0, 1)
    if leaf == "w0":  # from almost no decay to almost the strongest
        return uniform(rng, shape, -5, 3)
    if leaf == "A_log":  # likewise
        return uniform(rng, shape, -4, 1)
    if leaf in ("k_k", "k_a", "layer_scalar") or (leaf == "weight" and len(shape) == 1):
        size = _qk_norm_sizes(config).get(parameter.name, 1)
        return size * uniform(rng, shape, 0.5, 1.5) - _norm_offsets(config).get(parameter.name, 0)
    gain = 1 if layer == "lora_A" else _gain(parameter.name, config)
    if layer == "lora_B":  # whatever its scale, about as strong as the matrix beside it
        assert config.lora
        return spread(rng, shape, ADAPTER_SHARE * gain / config.lora.scale * shape[1] ** -0.5)
    if layer == "token_adapter":  # like the rows that they replace
        return spread(rng, shape, 1 if ".emb." in parameter.name else shape[1] ** -0.5)
    if leaf == "time_state":  # as a few such keys leave it
        return spread(rng, shape, 0.2)
    if leaf == "r_k":
        return spread(rng, shape)
    if leaf == "weight":
        return spread(rng, shape, 1 if layer == "emb" else gain * shape[1] ** -0.5)
    if leaf[-1] in "12":
        return spread(rng, shape, shape[0] ** -0.5)
    return spread(rng, shape, 0.3)


@lru_cache(maxsize=4)
def _norm_offsets(config: ModelConfig) -> dict[str, float]:
    norms = [config.ends.final_norm, *(x for layer in config.layer_specs for x in layer.norms)]
    norms += [x for attention in config.mixers(Attention) for x in attention.qk_norms]
    return {f"{x.module}.weight": x.offset for x in norms if isinstance(x, RmsNorm)}


@lru_cache(maxsize=4)
def _qk_norm_sizes(config: ModelConfig) -> dict[str, float]:
    """The sizes that keep scores near 1.

    At size 1, Gemma 4's scores would be near √N. Each softmax would have one winner, and rounding
    alone would turn the gradients as far as a bug does.
    """
    return {
        f"{norm.module}.weight": 1 / attention.rope.attention_factor
        for attention in config.mixers(Attention)
        for norm in attention.qk_norms
        if attention.rope
    }


def _gain(name: str, config: ModelConfig) -> float:
    """The factor on a matrix's usual size. An adapter makes no matrix larger.

    RWKV's keys are as small as RWKV-LM starts them. With larger ones, the norm after WKV is nearly
    singular wherever r · k is close to 0, and a few such tokens drown out all other gradients.
    """
    gain = 0.1 if fnmatchcase(name, "*blocks.*.att.key.*") else 1
    adapted = adapted_linears(config) if config.is_recurrent else ()
    is_adapted = any(f"{linear.module}." in name for linear in adapted)
    return gain / math.hypot(1, ADAPTER_SHARE) if is_adapted else gain


def random_weights(rng: Generator, config: ModelConfig) -> dict[str, Array]:
    return _per_parameter(rng, parameter_table(config), partial(random_weight, config=config))


class CaseWeights(Mapping[str, Array | Nf4]):
    """The `given` weights, and random ones for the rest, each drawn when it is asked for.

    A given weight that is still all zero would hide gradients, so it is redrawn too. Drawn
    matrices are bfloat16, as in published models.
    """

    def __init__(self, rng: Generator, config: ModelConfig, given: StoredWeights) -> None:
        self._config, self._table, self._given = config, parameter_table(config), given
        self._seeds = dict(
            zip(self._table, rng.integers(2**63, size=len(self._table)), strict=True)
        )
        self._names = set(given)

    def __getitem__(self, name: str) -> Array | Nf4:
        if name in self._names and (isinstance(given := self._given[name], Nf4) or given.any()):
            return given
        rng, parameter = np.random.default_rng(self._seeds[name]), self._table[name]
        if not name.endswith(".weight") or len(parameter.shape) != 2:
            return random_weight(rng, parameter, self._config)

        def fill(rng: Generator, rows: Array) -> None:
            rows[:] = random_weight(rng, replace(parameter, shape=rows.shape), self._config)

        matrix = np.empty(parameter.shape, BFLOAT16)
        pieces = np.array_split(matrix, ceil_div(matrix.size, DRAWN_AT_ONCE))
        with ThreadPoolExecutor() as pool:
            list(pool.map(fill, rng.spawn(len(pieces)), pieces))
        return matrix

    def __iter__(self) -> Iterator[str]:
        return iter(self._table)

    def __len__(self) -> int:
        return len(self._table)


def random_moments(
    rng: Generator, config: ModelConfig, updates: int = 6, deviation: float = 1e-3
) -> OptimizerState:
    """AdamW's state after that many updates, with gradients of about this deviation."""
    table = trainable_table(config)
    m = _per_parameter(rng, table, lambda rng, p: spread(rng, p.shape, deviation))
    v = _per_parameter(
        rng, table, lambda rng, p: uniform(rng, p.shape, deviation**2, 4 * deviation**2)
    )
    return OptimizerState(updates, moments={"m": m, "v": v})


def document_positions(B: int, T: int, starts: Sequence[Sequence[int]] = ()) -> Array:
    """Each token's place in its document. `starts` lists the first rows' further documents."""
    positions = np.tile(np.arange(T), (B, 1))
    for row, tokens in enumerate(starts):
        for start in tokens:
            positions[row, start:] = np.arange(T - start)
    return positions


def starts_segment(config: ModelConfig, T: int) -> Array:
    """Marks each segment's first token. Without a target there, carried state has no gradient."""
    starts = segment_starts(config, T)
    return np.isin(np.arange(T), starts if starts[1:] else ())


def random_batch(
    rng: Generator, vocab_size: int, positions: Array, ignored: float | Array = 0
) -> Batch:
    """Random ids and targets. `ignored` is the share left out, in all or at each token."""
    ids, targets = rng.integers(vocab_size, size=(2, *positions.shape))
    targets[rng.random(positions.shape) < ignored] = IGNORED
    return Batch.of(vocab_size, ids, targets, positions)


def token_weights(rng: Generator, *shape: int) -> Array:
    """Weights for the targets: of both signs, and a quarter of them zero."""
    return uniform(rng, shape, -2, 2) * (rng.random(shape) >= 0.25)


def with_trained_tokens(batch: Batch, config: ModelConfig) -> Batch:
    """Makes every third input, and each segment's first, a token whose rows are trained.

    Left to chance, those rows of the embedding might have no gradient.
    """
    if not (tokens := trained_tokens(config)):
        return batch
    ids, T = batch.input_ids.copy(), batch.shape[1]
    chosen = (np.arange(T) % 3 == 0) | starts_segment(config, T)
    ids[:, chosen] = np.resize(tokens, ids[:, chosen].shape)
    return replace(batch, input_ids=ids)


def with_dropout(rng: Generator, batch: Batch, config: ModelConfig) -> Batch:
    """Gives each token a dropout key, if the model has dropout."""
    return replace(batch, dropout_keys=dropout_keys(rng, *batch.shape)) if config.dropout else batch


def dropout_keys(rng: Generator, *shape: int) -> Array:
    return rng.integers(-(2**31), 2**31, shape, np.int32)


def _per_parameter(
    rng: Generator, table: dict[str, Parameter], draw: Callable[[Generator, Parameter], Array]
) -> dict[str, Array]:
    with ThreadPoolExecutor() as pool:
        return dict(zip(table, pool.map(draw, rng.spawn(len(table)), table.values()), strict=True))


def as_family(config: TransformerConfig, family: str, **changes: Any) -> TransformerConfig:
    """The same sizes in another family, with that family's `example` of its own settings."""
    shared = {field.name: getattr(config, field.name) for field in fields(TransformerConfig)}
    return TRANSFORMERS[family](**shared | TRANSFORMERS[family].example | changes)

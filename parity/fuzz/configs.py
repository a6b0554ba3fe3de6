"""Small random models, and batches for them."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any, get_args

import numpy as np

from gradgate.gpu.ops.attention import HEAD_SIZES, PANEL
from gradgate.gpu.ops.hopper_matmul import RUN
from gradgate.gpu.ops.spans import CHUNK
from gradgate.oracle.spec.batch import Batch
from gradgate.oracle.spec.config import HEAD_SIZE, LowRank, ModelConfig, RwkvConfig
from gradgate.oracle.spec.lora import PROJECTIONS, RWKV_PROJECTIONS, Lora, Quantization
from gradgate.oracle.spec.nf4 import BLOCK
from gradgate.oracle.spec.parameters import parameter_table
from gradgate.oracle.spec.transformer import Family, Rope, RopeKind, TransformerConfig
from gradgate.parity.fuzz.dice import Dice
from gradgate.parity.fuzz.trial import Inputs
from gradgate.parity.samples import random_weight

LONGEST = PANEL + 2


def rwkv_config(dice: Dice) -> RwkvConfig:
    blocks = dice.size(3)
    attention_blocks = dice.choice(range(min(blocks, 2) + 1))
    return RwkvConfig(
        vocab_size=1 + dice.size(70, 8, 64),
        width=HEAD_SIZE * dice.choice((1, 1, 1, 2)),
        ffn_width=dice.size(70, 8, 64),
        low_rank=LowRank(*(dice.size(33, 8) for _ in LowRank._fields)),
        rwkv_blocks=blocks,
        attention_blocks=attention_blocks,
        chunk=dice.size(CHUNK + 1, CHUNK),
        top_k=dice.choice((0, 1, 2, 3)) if attention_blocks else 0,
    )


def tuned_rwkv_config(dice: Dice) -> RwkvConfig:
    """With an adapter, a state or frozen RWKV blocks, or in segments, or both."""
    config = rwkv_config(dice)
    quantize = dice.choice((None, None, *get_args(Quantization)))
    match dice.choice(("lora", "state", "neither")):
        case "lora":
            lora = _lora(dice, dice.choice((1, RUN)), RWKV_PROJECTIONS, config.vocab_size)
            config = replace(config, lora=lora, quantize=quantize)
        case "state":
            config = replace(config, train_only="state", quantize=quantize)
        case _ if config.attention_blocks:
            return replace(config, train_only="attention")
    return config if config.attention_blocks else replace(config, segment=dice.size(40, CHUNK))


def transformer_config(dice: Dice, adapted: bool) -> TransformerConfig:
    """Every other one has sizes that Hopper's products and those on 4 bits take."""
    kv_heads, whole = dice.size(2), dice.one_in(2)
    quantize = dice.choice((None, *get_args(Quantization))) if adapted else None
    family: Family = dice.choice(get_args(Family))
    V = 1 + dice.size(70, 8, 64)
    return TransformerConfig(
        family=family,
        vocab_size=V,
        width=dice.size(136, 64, step=BLOCK if whole else RUN),
        ffn_width=dice.size(136, step=dice.choice((BLOCK, RUN))) if whole else dice.size(70, 8, 64),
        layers=dice.size(2),
        heads=kv_heads * dice.choice((1, 2, 3)),
        kv_heads=kv_heads,
        head_size=dice.choice(HEAD_SIZES),
        norm_eps=dice.choice((1e-6, 1e-2)),
        rope=_rope(dice),
        tied=dice.one_in(2),
        lora=_lora(dice, RUN if whole else 1, PROJECTIONS, V) if adapted else None,
        quantize=quantize,
        unquantized=("model.layers.0.self_attn.k_proj",) if quantize and dice.one_in(3) else (),
    )


def any_config(dice: Dice) -> ModelConfig:
    return rwkv_config(dice) if dice.one_in(2) else transformer_config(dice, dice.one_in(2))


def model_inputs(dice: Dice, config: ModelConfig, B: int, T: int) -> dict[str, Any]:
    """The config, one batch, and the weights under their own names."""
    V, table = config.vocab_size, parameter_table(config)
    return {
        "config": config,
        "input_ids": dice.tokens(V, B, T),
        "targets": dice.targets(V, B, T),
        "positions": dice.positions(B, T, CHUNK, PANEL),
    } | {name: random_weight(dice.rng, p, config) for name, p in table.items()}


def batch_of(x: Inputs, where: Any = np.s_[:]) -> Batch:
    parts = (x[name][where] for name in ("input_ids", "targets", "positions"))
    return Batch.of(x["config"].vocab_size, *parts)


def weights_of(x: Inputs) -> dict[str, Any]:
    return {name: x[name].reshape(p.shape) for name, p in parameter_table(x["config"]).items()}


def _rope(dice: Dice) -> Rope:
    kind: RopeKind = dice.choice(get_args(RopeKind))
    return Rope(
        theta=dice.choice((1e4, 1e6, 100.0)),
        kind=kind,
        factor=1 if kind == "default" else dice.choice((2, 32)),
        original_length=dice.choice((48, 8192)),
        many_turns=dice.choice((4, 32)),
        attention_factor=1.14 if kind == "yarn" else 1,
        truncate=not dice.one_in(2),
    )


def _lora(dice: Dice, step: int, projections: Collection[str], V: int) -> Lora:
    targets = tuple(name for name in projections if dice.one_in(2)) or tuple(projections)
    rank, alpha, stabilized = dice.size(33, 8, step=step), dice.choice((8, 0.5)), dice.one_in(2)
    tokens = dice.rng.permutation(V)[: dice.size(17, 8)].tolist() if dice.one_in(3) else ()
    return Lora(rank, alpha, targets, stabilized, tuple(tokens))

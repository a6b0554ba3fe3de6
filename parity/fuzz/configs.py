"""Small random models, and batches for them."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any, get_args

import numpy as np

from gradgate.gpu.ops.attention import HEAD_SIZES, STAGE_TOKENS
from gradgate.gpu.ops.hopper_matmul import RUN
from gradgate.gpu.ops.spans import CHUNK
from gradgate.oracle.spec.batch import Batch
from gradgate.oracle.spec.config import ModelConfig, Quantization
from gradgate.oracle.spec.families import TRANSFORMERS
from gradgate.oracle.spec.families.rwkv import RwkvConfig
from gradgate.oracle.spec.families.transformer import TransformerConfig
from gradgate.oracle.spec.layers import HEAD_SIZE, LowRank
from gradgate.oracle.spec.lora import SAVED_MODULES, Lora
from gradgate.oracle.spec.nf4 import BLOCK
from gradgate.oracle.spec.parameters import parameter_table
from gradgate.parity.ops.rope_table import random_rope
from gradgate.parity.samples import random_weight
from gradgate.parity.spec.strategies import Draw
from gradgate.parity.spec.subject import Inputs

LONGEST = STAGE_TOKENS + 2
FAMILIES = sorted(TRANSFORMERS, key=lambda name: len(TRANSFORMERS[name].example))  # plain first
SMALL_HEADS, BIG_HEADS = [N for N in HEAD_SIZES if N <= 128], [N for N in HEAD_SIZES if N >= 128]


def rwkv_config(draw: Draw) -> RwkvConfig:
    blocks = draw.size(3)
    attention_blocks = draw.choice(range(min(blocks, 2) + 1))
    return RwkvConfig(
        vocab_size=1 + draw.size(70, 8, 64),
        width=HEAD_SIZE * draw.choice((1, 1, 1, 2)),
        ffn_width=draw.size(70, 8, 64),
        low_rank=LowRank(*(draw.size(33, 8) for _ in LowRank._fields)),
        rwkv_blocks=blocks,
        attention_blocks=attention_blocks,
        chunk=draw.size(CHUNK + 1, CHUNK),
        top_k=draw.choice((0, 1, 2, 3)) if attention_blocks else 0,
    )


def tuned_rwkv_config(draw: Draw) -> RwkvConfig:
    """An RWKV model with an adapter, a state or frozen blocks, or in segments, or both."""
    config = rwkv_config(draw)
    quantize = draw.choice((None, None, *get_args(Quantization)))
    match draw.choice(("lora", "state", "neither")):
        case "lora":
            lora = _lora(draw, draw.choice((1, RUN)), RwkvConfig.projections, config.vocab_size)
            config = replace(config, lora=lora, quantize=quantize)
        case "state":
            config = replace(config, train_only="state", quantize=quantize)
        case _ if config.attention_blocks:
            return replace(config, train_only="attention")
    return config if config.attention_blocks else replace(config, segment=draw.size(40, CHUNK))


def transformer_config(draw: Draw, adapted: bool) -> TransformerConfig:
    """A transformer. Every other one has sizes that Hopper's and the 4-bit matmuls take."""
    kv_heads, whole = draw.size(2), draw.one_in(2)
    quantize = draw.choice((None, *get_args(Quantization))) if adapted else None
    family = TRANSFORMERS[draw.choice(FAMILIES)]
    V = 1 + draw.size(70, 8, 64)
    N = draw.choice(BIG_HEADS if draw.one_in(8) else SMALL_HEADS)
    sizes: dict[str, Any] = {
        "vocab_size": V,
        "width": draw.size(136, 64, step=BLOCK if whole else RUN),
        "ffn_width": draw.size(136, step=draw.choice((BLOCK, RUN)))
        if whole
        else draw.size(70, 8, 64),
        "layers": max(draw.size(2), len(family.example.get("layer_types", ()))),
        "heads": kv_heads * draw.choice((1, 2, 3)),
        "kv_heads": kv_heads,
        "head_size": N,
        "norm_eps": draw.choice((1e-6, 1e-2)),
        "rope": random_rope(draw, N),
        "tied": draw.one_in(2),
    }
    config = family(**sizes | family.example)
    return replace(
        config,
        window=config.window and draw.size(LONGEST, CHUNK),
        lora=_lora(draw, RUN if whole else 1, config.targets, V) if adapted else None,
        quantize=quantize,
        unquantized=(config.linears[1].module,) if quantize and draw.one_in(3) else (),
    )


def any_config(draw: Draw) -> ModelConfig:
    return rwkv_config(draw) if draw.one_in(2) else transformer_config(draw, draw.one_in(2))


def model_inputs(draw: Draw, config: ModelConfig, B: int, T: int) -> dict[str, Any]:
    """The config, one batch, and the weights under their own names."""
    V, table = config.vocab_size, parameter_table(config)
    return {
        "config": config,
        "input_ids": draw.tokens(V, B, T),
        "targets": draw.targets(V, B, T),
        "positions": draw.positions(B, T, CHUNK, STAGE_TOKENS),
    } | {name: random_weight(draw.rng, p, config) for name, p in table.items()}


def batch_of(x: Inputs, where: Any = np.s_[:]) -> Batch:
    ids, targets, positions = (x[name][where] for name in ("input_ids", "targets", "positions"))
    weights = x["token_weights"][where] if "token_weights" in x else None
    batch = Batch.of(x["config"].vocab_size, ids, targets, positions, weights)
    return replace(batch, dropout_keys=x["dropout_keys"][where]) if "dropout_keys" in x else batch


def weights_of(x: Inputs) -> dict[str, Any]:
    return {name: x[name].reshape(p.shape) for name, p in parameter_table(x["config"]).items()}


def _lora(draw: Draw, step: int, projections: Collection[str], V: int) -> Lora:
    targets = tuple(name for name in projections if draw.one_in(2)) or tuple(projections)
    rank, alpha, stabilized = draw.size(33, 8, step=step), draw.choice((8, 0.5)), draw.one_in(2)
    tokens = draw.rng.permutation(V)[: draw.size(17, 8)].tolist() if draw.one_in(3) else ()
    saved = SAVED_MODULES if not tokens and draw.one_in(6) else ()
    return Lora(rank, alpha, targets, stabilized, tuple(tokens), saved_modules=saved)

"""The small models that the gate checks whole, and the case for a user's own model."""

from dataclasses import asdict, replace
from functools import partial
from typing import Any

from gradgate.oracle.spec.config import ModelConfig
from gradgate.oracle.spec.families import TRANSFORMERS
from gradgate.oracle.spec.families.llama import Llama
from gradgate.oracle.spec.families.rwkv import RwkvConfig
from gradgate.oracle.spec.families.transformer import TransformerConfig
from gradgate.oracle.spec.layers import LowRank
from gradgate.oracle.spec.lora import SAVED_MODULES, Lora
from gradgate.oracle.spec.nf4 import StoredWeights
from gradgate.oracle.spec.optimizers import Muon
from gradgate.oracle.spec.parameters import parameter_count, trainable_table
from gradgate.oracle.spec.rope import Rope
from gradgate.parity.compare import bounds
from gradgate.parity.gate.cases.decode import DecodeCase
from gradgate.parity.gate.cases.large import LargeCase
from gradgate.parity.gate.cases.model import ModelCase
from gradgate.parity.gate.cases.update import UpdateCase
from gradgate.parity.gate.variants import Case, Forced, InFp8
from gradgate.parity.ops.rope_table import long_rope
from gradgate.parity.samples import DOCUMENTS, HUGE, as_family

# Beyond this many parameters, the oracle's float64 copies of a model take too much memory.
LARGEST_WHOLE_MODEL = 50_000_000

DENSE = RwkvConfig(
    vocab_size=64,
    width=128,
    ffn_width=256,
    low_rank=LowRank(32, 32, 32, 32),
    rwkv_blocks=3,
    attention_blocks=1,
    chunk=4,
)

# No size is a multiple of a tile, and no two are equal.
RAGGED = RwkvConfig(
    vocab_size=75,
    width=128,
    ffn_width=70,
    low_rank=LowRank(w=24, a=9, v=12, g=40),
    rwkv_blocks=2,
    attention_blocks=2,
    chunk=12,
    top_k=2,
)

SMALL = replace(RAGGED, width=64, attention_blocks=1, chunk=4, top_k=1)

RWKV7 = replace(SMALL, attention_blocks=0)
RWKV_LORA = Lora(rank=8, alpha=4, targets=tuple(RwkvConfig.projections))

# Each family has another kind of RoPE, short enough in its lengths that all its bands are in use.
LLAMA = Llama(
    vocab_size=75,
    width=72,
    ffn_width=70,
    layers=2,
    heads=4,
    kv_heads=2,
    head_size=64,
    norm_eps=1e-2,  # large enough to be missed
    rope=Rope(500_000, "llama3", factor=8, original_length=48, many_turns=4),
    tied=True,
)
QWEN2 = as_family(
    LLAMA,
    "qwen2",
    width=264,  # a row spans two warps
    ffn_width=88,
    heads=3,
    kv_heads=1,
    rope=Rope(kind="linear", factor=3),
    tied=False,
)
QWEN3 = as_family(
    LLAMA,
    "qwen3",
    head_size=128,
    rope=Rope(1e6, "yarn", factor=4, original_length=48, many_turns=4, attention_factor=1.14),
)
QWEN3_LORA = replace(QWEN3, heads=2, kv_heads=1, rope=Rope(1e6), tied=False, lora=Lora(4, 8))
QWEN3_QLORA = replace(QWEN3_LORA, tied=True, lora=Lora(), quantize="nf4-double")
LLAMA_QLORA = replace(
    LLAMA,
    head_size=32,
    lora=Lora(rank=3, alpha=2, targets=("q", "v", "up"), rank_stabilized=True),
    quantize="nf4",
    unquantized=("model.layers.0.self_attn.k_proj", "model.layers.1.mlp.down_proj"),
)

# Its rows are whole blocks of NF4, so that matmuls read them as 4 bits.
PACKED = replace(QWEN3_QLORA, width=64, ffn_width=128, layers=1, head_size=64, lora=Lora(8, 4))

# The families that have the most of their own.
PHI3 = as_family(
    LLAMA,
    "phi3",
    layers=1,
    heads=2,
    head_size=96,
    rope=long_rope(Rope(original_length=12, attention_factor=1.19, fraction=0.75), 96),
)
QWEN3_5 = as_family(
    LLAMA, "qwen3_5_text", heads=2, kv_heads=1, head_size=32, rope=Rope(1e7, fraction=0.25)
)
GEMMA4 = as_family(LLAMA, "gemma4_text", heads=2, kv_heads=1, head_size=16)


def adapted(config: TransformerConfig, rank: int, **changes: Any) -> TransformerConfig:
    return replace(config, lora=Lora(rank, 6, config.targets), **changes)


def with_lora(config: ModelConfig, **changes: Any) -> ModelConfig:
    return replace(config, lora=replace(config.lora or RWKV_LORA, **changes))


dropping = partial(with_lora, dropout=0.3)

ONE_LAYER = replace(LLAMA, layers=1)
SLOW_ADAMW = replace(bounds.ADAMW_SETTINGS, beta2=0.999)  # its bias correction lasts
MUON = Muon(**asdict(bounds.ADAMW_SETTINGS))


def _fp8(name: str, config: ModelConfig, **options: Any) -> Case:
    case = InFp8(ModelCase(name, config, B=1, T=19, **options))
    return Forced(case, hopper=name.startswith("hopper"))


MODEL_CASES: list[Case] = [
    ModelCase("rwkvx-dense", DENSE, B=1, T=16),
    ModelCase("rwkvx-sparse", replace(DENSE, top_k=1), B=1, T=16),
    ModelCase("rwkvx-masked", DENSE, B=1, T=16, ignored=0.4, micro_batches=2, l2wrap=True),
    ModelCase(
        "rwkvx-ragged",
        RAGGED,
        B=3,
        T=139,
        documents=DOCUMENTS,
        logits_per_slice=12_000,
        rest_calls=0,
    ),
    # This and qwen2-small are the least models that most planted bugs need.
    ModelCase("rwkvx-small", SMALL, B=1, T=18, documents=((5,),)),
    ModelCase("rwkvx-lean", replace(SMALL, rwkv_blocks=3), B=1, T=9, recompute=True, rest_calls=0),
    ModelCase("rwkvx-one-token", replace(DENSE, rwkv_blocks=2), B=2, T=1),
    ModelCase(
        "rwkv7-wide",  # a row spans several warps, the last of them half empty
        replace(RAGGED, vocab_size=1100, width=320, attention_blocks=0),
        B=1,
        T=17,
    ),
    ModelCase("rwkvx-lora", replace(SMALL, lora=RWKV_LORA), B=2, T=9, ignored=0.5, micro_batches=2),
    ModelCase(
        "rwkvx-qlora",
        replace(SMALL, lora=Lora(3, 2, ("r", "v", "down")), quantize="nf4-double"),
        B=1,
        T=9,
        recompute=True,
        rest_calls=0,
    ),
    ModelCase("rwkvx-attention-only", replace(RAGGED, width=64, train_only="attention"), B=1, T=9),
    ModelCase(
        "rwkv7-state",
        replace(RWKV7, width=128, train_only="state"),
        B=2,
        T=9,
        documents=((6,),),
        micro_batches=2,
    ),
    # Documents start on a segment's edge and inside one.
    ModelCase(
        "rwkv7-segments", replace(RWKV7, segment=7), B=2, T=19, documents=((7,), (10,)), l2wrap=True
    ),
    ModelCase(
        "rwkv7-state-segments",
        replace(RWKV7, segment=5, train_only="state", quantize="nf4"),
        B=2,
        T=10,
        micro_batches=2,
        recompute=True,
        rest_calls=0,
    ),
    ModelCase("llama", LLAMA, B=2, T=37, micro_batches=2, logits_per_slice=3000),
    ModelCase("qwen2", QWEN2, B=2, T=35, documents=((21, 23),), ignored=0.6, micro_batches=2),
    ModelCase(
        "qwen2-small",
        replace(QWEN2, width=72, layers=1, tied=True),
        B=1,
        T=19,
        micro_batches=2,
        l2wrap=True,
        logits_per_slice=1000,
    ),
    ModelCase("qwen3", QWEN3, B=1, T=75, documents=((9,),), micro_batches=2, rest_calls=0),
    ModelCase("qwen2-lora", replace(QWEN2, lora=Lora(5, 8)), B=1, T=19, recompute=True),
    ModelCase("qwen3-lora", QWEN3_LORA, B=2, T=35, ignored=0.6, micro_batches=2),
    ModelCase("qwen3-qlora", QWEN3_QLORA, B=1, T=67, ignored=0.6, recompute=True, rest_calls=0),
    ModelCase("llama-qlora", LLAMA_QLORA, B=3, T=17),
    # Rows of a tied head in slices, and of one that is not tied, with more than 8 tokens.
    ModelCase(
        "llama-token-rows",
        replace(
            LLAMA,
            layers=1,
            head_size=32,
            lora=Lora(4, 8, ("q", "v"), tokens=(74, 2, 3), token_lr_scale=3),
        ),
        B=1,
        T=37,
        micro_batches=2,
        logits_per_slice=1500,
    ),
    ModelCase(
        "rwkv7-token-rows",
        replace(RWKV7, lora=Lora(3, 2, ("v",), tokens=tuple(range(74, 0, -9)))),
        B=2,
        T=15,
        ignored=0.5,
        micro_batches=2,
        rest_calls=0,
    ),
    ModelCase(
        "llama-saved-modules",
        with_lora(LLAMA_QLORA, saved_modules=SAVED_MODULES),
        B=1,
        T=9,
        micro_batches=2,
    ),
    ModelCase("rwkv7-saved-embedding", with_lora(RWKV7, saved_modules=("embedding",)), B=1, T=9),
    # Dropout: on some of the fused linears, recomputed, in segments, and on each kind of matmul.
    ModelCase("llama-dropout", dropping(LLAMA_QLORA), B=2, T=9, micro_batches=2, rest_calls=0),
    ModelCase("qwen3.5-dropout", dropping(adapted(QWEN3_5, 3)), B=1, T=9, recompute=True),
    ModelCase("rwkv7-dropout", dropping(replace(RWKV7, segment=7)), B=1, T=12),
    Forced(ModelCase("hopper-dropout", dropping(replace(PACKED, quantize=None)), B=1, T=19), True),
    _fp8("hopper-fp8-dropout", dropping(replace(RWKV7, ffn_width=128, rwkv_blocks=1))),
    ModelCase("qwen3-packed", PACKED, B=1, T=19, rest_calls=0),
    Forced(
        ModelCase("hopper-lora", replace(PACKED, quantize=None), B=1, T=19, recompute=True),
        hopper=True,
    ),
    # In FP8: trained and frozen matrices, on the portable kernels and on Hopper's.
    _fp8("fp8-qwen2", replace(QWEN2, layers=1, tied=True), logits_per_slice=1500, micro_batches=2),
    _fp8("fp8-rwkv7-lora", replace(RWKV7, lora=Lora(3, 2, ("v",)), segment=10), recompute=True),
    _fp8("hopper-fp8-lora", replace(PACKED, quantize=None, width=128, ffn_width=128), rest_calls=0),
    _fp8(
        "hopper-fp8-qwen3",
        replace(QWEN3, layers=1, head_size=32, width=128, ffn_width=128),
        recompute=True,
    ),
    _fp8("hopper-fp8-rwkv7", replace(RWKV7, ffn_width=128), micro_batches=2),
    # A weight for each target: with the head on some rows and in slices, and in segments.
    ModelCase(
        "qwen3-weighted",
        replace(QWEN3, layers=1, head_size=32),
        B=2,
        T=35,
        ignored=0.3,
        micro_batches=2,
        logits_per_slice=2500,
        weighted=True,
    ),
    ModelCase("rwkv7-weighted", replace(RWKV7, segment=7), B=2, T=12, ignored=0.2, weighted=True),
    DecodeCase("qwen3-cached", replace(QWEN3, lora=Lora(8, 16)), pieces=(62, 5)),
    ModelCase("phi3", PHI3, B=1, T=29, documents=((12,),)),  # one document on each side of 12
    DecodeCase("phi3-cached", PHI3, pieces=(11,)),  # a sample passes 12
    DecodeCase("phi3-mixed-cached", PHI3, pieces=(13,)),  # one prompt on each side of 12
    ModelCase("qwen3_5_text", QWEN3_5, B=1, T=70, documents=((2, 21),), micro_batches=2),
    ModelCase(
        "qwen3.5-qlora", adapted(QWEN3_5, 8, quantize="nf4"), B=2, T=9, recompute=True, rest_calls=0
    ),
    DecodeCase("qwen3.5-cached", QWEN3_5, pieces=(9, 3)),
    ModelCase("gemma4_text", GEMMA4, B=1, T=19, ignored=0.3, micro_batches=2),
    ModelCase(
        "gemma4-lora",
        adapted(GEMMA4, 3, layers=5, shared_layers=3),
        B=1,
        T=9,
        recompute=True,
        rest_calls=0,
    ),
    DecodeCase("gemma4-cached", GEMMA4, pieces=(60, 12)),
    DecodeCase("rwkvx-cached", SMALL, pieces=(14, 4), rows=9),
    DecodeCase(
        "rwkv7-cached",
        replace(RWKV7, low_rank=LowRank(8, 16, 8, 24), train_only="state"),
        pieces=(5, 3),
    ),
    UpdateCase("adamw", RAGGED),
    UpdateCase(
        "adamw-gentle",  # too short to be clipped, and an ε that counts
        ONE_LAYER,
        deviation=1e-3,
        optimizer=replace(bounds.ADAMW_SETTINGS, eps=1e-4),
        refusals=True,
    ),
    UpdateCase("adamw-first-step", ONE_LAYER, step=1, optimizer=SLOW_ADAMW),
    UpdateCase("adamw-step-1000", ONE_LAYER, step=1000, optimizer=SLOW_ADAMW),
    UpdateCase("adamw-step-65536", ONE_LAYER, step=2**16, deviation=HUGE),
    UpdateCase(
        "adamw-millionth-step",
        ONE_LAYER,
        step=10**6,
        deviation=HUGE,
        earlier=HUGE,
        largest_weight=100,
        optimizer=replace(SLOW_ADAMW, max_grad_norm=1e9),
    ),
    UpdateCase(
        "muon", replace(PHI3, layers=2, head_size=32, rope=Rope()), optimizer=MUON
    ),  # whose matrices are fused
    UpdateCase("muon-refusals", adapted(ONE_LAYER, 3), 1e-3, MUON, refusals=True),
    ModelCase("rwkvx-muon", SMALL, B=1, T=9, rest_calls=0, optimizer=Muon),
]
# Every other family, with the `example` of its own settings.
MODEL_CASES += [
    ModelCase(family, as_family(LLAMA, family, head_size=32), B=2, T=19, micro_batches=2)
    for family in sorted(TRANSFORMERS.keys() - {case.name for case in MODEL_CASES})
]


def case_for_model(config: ModelConfig, weights: StoredWeights) -> Case:
    """The case for a user's model. If none of it is trainable, it gets a random adapter."""
    chunk, top_k = config.moba
    T = 43 + (chunk * (top_k + 1) if chunk and top_k else 0)
    if not trainable_table(config):
        config = replace(config, lora=Lora(targets=config.targets))
    if parameter_count(config) > LARGEST_WHOLE_MODEL or T > 1024:
        return LargeCase("model", config, B=1, T=T, weights=weights)
    return ModelCase("model", config, B=2, T=T, weights=weights)

"""The cases that the gate always runs."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np

from gpu.engine import Job, KernelEngine
from gpu.runtimes import open_runtime
from gpu.runtimes.base import Runtime
from gpu.sources import Variant
from oracle.spec.arrays import Weights
from oracle.spec.config import LowRank, Precision, RwkvConfig
from oracle.spec.parameters import parameter_count, parameter_table
from parity.adamw_case import AdamWCase
from parity.large_case import LargeCase
from parity.model_case import ModelCase
from parity.op_cases import AttentionCase, LossCase, WkvCase
from parity.results import CaseResult

PRECISIONS: tuple[Precision, ...] = ("strict", "fast")

# Beyond this many parameters, the oracle's float64 copies of a model take too much memory.
LARGEST_WHOLE_MODEL = 50_000_000


class Case(Protocol):
    @property
    def name(self) -> str: ...

    def run(self, runtime: Runtime, precision: Precision, seed: int = 0) -> CaseResult: ...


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

# Documents start inside a chunk, twice within one, on a chunk's edge and at the last token.
DOCUMENTS = ((21, 23, 32), (64, 138))

_CASES: list[Case] = [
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
    ModelCase("rwkvx-one-token", replace(DENSE, rwkv_blocks=2), B=2, T=1),
    ModelCase(
        "rwkv7-wide",  # a row spans several warps, the last of them half empty
        replace(RAGGED, vocab_size=1100, width=320, attention_blocks=0),
        B=1,
        T=17,
    ),
    WkvCase("wkv7-carried", B=3, T=139, H=2, documents=DOCUMENTS, carried=True),
    WkvCase("wkv7-decay", B=1, T=512, H=1, carried=True, strongest=256),
    AttentionCase("attention-sharp", B=3, T=139, H=2, documents=DOCUMENTS, sharpness=8),
    AttentionCase("moba-skipping", B=2, T=523, H=1, documents=((70,),), chunk=100, top_k=1),
    AttentionCase("moba-tied", B=1, T=75, H=2, chunk=8, top_k=3, tied=True),
    LossCase("loss-l2wrap", B=2, T=5, V=20_011),
    AdamWCase("adamw", RAGGED),
]
CASES = {case.name: case for case in _CASES}


def gated_precisions(asked: Sequence[Precision]) -> Sequence[Precision]:
    """`fast` passes only if `strict` does, so asking for it runs both."""
    return PRECISIONS if "fast" in asked else asked


def case_for_model(config: RwkvConfig, weights: Weights) -> Case:
    """A user's model. Weights that are still all zero would hide gradients, so they are redrawn."""
    table = parameter_table(config)
    given = {name: np.asarray(weights[name], np.float32) for name in table if weights[name].any()}
    selects = config.attention_blocks and config.top_k
    T = 43 + (config.chunk * (config.top_k + 1) if selects else 0)
    if parameter_count(config) > LARGEST_WHOLE_MODEL or T > 1024:
        return LargeCase("model", config, B=1, T=T, weights=given)
    return ModelCase("model", config, B=2, T=T, weights=given)


def every_variant() -> list[Variant]:
    """Every kernel, in both precisions, as a model with all the features launches it."""
    runtime = open_runtime("emulated")
    weights = {name: np.zeros(p.shape) for name, p in parameter_table(RAGGED).items()}
    engines = (KernelEngine(runtime, RAGGED, weights, precision) for precision in PRECISIONS)
    programs = (engine.record(Job((1, 139), "update")).program for engine in engines)
    return sorted({v for program in programs for v in program.variants}, key=lambda v: v.label)

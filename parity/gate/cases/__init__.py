"""The cases that the gate always runs: whole models, and those that each op's file declares."""

from collections.abc import Sequence

from gradgate.oracle.spec.config import Precision
from gradgate.parity import ops
from gradgate.parity.gate.cases.model import ModelCase
from gradgate.parity.gate.cases.offsets import offsets_cases
from gradgate.parity.gate.cases.single_ops import gate_case
from gradgate.parity.gate.cases.whole_models import (
    LLAMA,
    LLAMA_QLORA,
    MODEL_CASES,
    PACKED,
    QWEN2,
    QWEN3,
    QWEN3_LORA,
    QWEN3_QLORA,
    RAGGED,
    RWKV7,
    RWKV_LORA,
    SMALL,
    case_for_model,
)
from gradgate.parity.gate.variants import Case, InFp8

__all__ = [
    "CASES", "LLAMA", "LLAMA_QLORA", "PACKED", "PRECISIONS", "QWEN2", "QWEN3", "QWEN3_LORA",
    "QWEN3_QLORA", "RAGGED", "RWKV7", "RWKV_LORA", "SMALL", "case_for_model", "gated_precisions",
    "with_models_in_fp8",
]  # fmt: skip

PRECISIONS: tuple[Precision, ...] = ("strict", "fast")

_ALL = [*MODEL_CASES, *map(gate_case, ops.CASES), *offsets_cases(ops.SUBJECTS)]
CASES = ops.by_name((case.name, case) for case in _ALL)


def with_models_in_fp8(cases: Sequence[Case]) -> list[Case]:
    """The cases, and after each whole model the same in fp8. A user's own counts as one."""
    extended = []
    for case in cases:
        extended.append(case)
        if isinstance(case, ModelCase) or CASES.get(case.name) is not case:
            extended.append(InFp8(case))
    return extended


def gated_precisions(asked: Sequence[Precision]) -> Sequence[Precision]:
    """The precisions to run. The others pass only if `strict` does, so asking for one runs both."""
    return asked if set(asked) == {"strict"} else PRECISIONS

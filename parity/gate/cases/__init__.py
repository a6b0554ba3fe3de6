"""The cases that the gate always runs: whole models, and those that each op's file declares."""

from collections.abc import Sequence

from gradgate.oracle.spec.config import Precision
from gradgate.parity import ops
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

__all__ = [
    "CASES", "LLAMA", "LLAMA_QLORA", "PACKED", "PRECISIONS", "QWEN2", "QWEN3", "QWEN3_LORA",
    "QWEN3_QLORA", "RAGGED", "RWKV7", "RWKV_LORA", "SMALL", "case_for_model", "gated_precisions",
]  # fmt: skip

PRECISIONS: tuple[Precision, ...] = ("strict", "fast")

_ALL = [*MODEL_CASES, *map(gate_case, ops.CASES), *offsets_cases(ops.SUBJECTS)]
CASES = ops.by_name((case.name, case) for case in _ALL)


def gated_precisions(asked: Sequence[Precision]) -> Sequence[Precision]:
    """The precisions to run. `fast` passes only if `strict` does, so asking for it runs both."""
    return PRECISIONS if "fast" in asked else asked

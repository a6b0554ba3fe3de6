"""The kernel variants that a GPU can be asked to run."""

from dataclasses import replace
from itertools import product

import numpy as np

from gradgate.gpu.engine import KernelEngine
from gradgate.gpu.graph.program import Program
from gradgate.gpu.ops.lora import RANKS
from gradgate.gpu.runtimes import open_runtime
from gradgate.gpu.runtimes.architectures import COMPILED, shared_limit
from gradgate.gpu.segments import longest_job
from gradgate.gpu.sources import Variant
from gradgate.oracle.spec.config import ModelConfig
from gradgate.oracle.spec.lora import Lora
from gradgate.parity import ops
from gradgate.parity.gate.cases import PRECISIONS
from gradgate.parity.gate.cases.whole_models import (
    LLAMA,
    LLAMA_QLORA,
    PACKED,
    QWEN2,
    QWEN3_QLORA,
    RAGGED,
    RWKV7,
)
from gradgate.parity.gate.variants import forced
from gradgate.parity.samples import random_weights


def every_variant() -> list[Variant]:
    """The variants of all supported GPUs together."""
    found = set[Variant]().union(*map(variants_within, set(map(shared_limit, COMPILED))))
    return sorted(found, key=lambda variant: variant.label)


def variants_within(shared_bytes: int) -> set[Variant]:
    """The variants that models and the ops' cases launch on a GPU with that much shared memory."""
    runtime, variants = open_runtime("emulated"), set[Variant]()

    def note(program: Program) -> None:
        variants.update(program.variants)

    runtime.shared_limit = shared_bytes
    runtime.load = lambda variants: None  # type: ignore[method-assign]
    models: list[ModelConfig] = [
        RAGGED,
        replace(RWKV7, segment=70),
        QWEN2,
        QWEN3_QLORA,
        LLAMA_QLORA,
    ]
    models += [replace(LLAMA, head_size=16), replace(PACKED, quantize=None)]
    models += [replace(PACKED, lora=Lora(rank)) for rank in RANKS]
    for config, precision, hopper in product(models, PRECISIONS, (False, True)):
        weights = random_weights(np.random.default_rng(0), config)
        with forced(runtime, hopper):
            engine = KernelEngine(runtime, config, weights, precision, inspector=note)
            note(engine.record(longest_job(config, (1, 139), "update")).program)
            decoder = engine.decoder(slots=1)
            decoder.feed({0: [0, 0]})
            note(decoder.record_step(1).program)
    for case, precision in product(ops.CASES, PRECISIONS):
        if precision == "fast" or not (case.hopper or case.fp8):
            with forced(runtime, bool(case.hopper), case.processors):
                for program in case.programs(runtime, precision):
                    note(program)
    return variants

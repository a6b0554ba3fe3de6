"""Which kernels are compiled, and which a model takes at Qwen3-4B's sizes. None is run."""

from collections import Counter
from dataclasses import replace

import pytest

from gradgate.gpu.engine import KernelEngine
from gradgate.gpu.jobs import Job
from gradgate.gpu.launches import MatmulLaunch
from gradgate.gpu.runtimes.dry import DryRuntime, no_weights
from gradgate.gpu.sources import KERNELS, signatures
from gradgate.oracle.spec.lora import Lora
from gradgate.parity.bench.workloads import QWEN3_4B
from gradgate.parity.gate.cases import QWEN2
from gradgate.parity.gate.inventory import every_variant
from gradgate.parity.gate.variants import forced

FULL = replace(QWEN3_4B, layers=1)
LORA = replace(FULL, lora=Lora(rank=16))
QLORA = replace(LORA, quantize="nf4-double")

PLAIN = {"swiglu_forward": 1, "swiglu_backward": 1}
SWIGLU_FUSED = {"matmul_swiglu_forward": 1, "matmul_swiglu_backward": 1}
FUSED = {"adapted_matmul": 6} | SWIGLU_FUSED
PACKED = {"nf4_matmul": 8} | PLAIN


def step(emulator, config, T, hopper, precision="fast"):
    """On as many processors as an H200 has."""
    with forced(emulator, hopper, processors=132):
        engine = KernelEngine(DryRuntime(emulator), config, no_weights(config), precision)
    return engine.record(Job((1, T), "update")).program


@pytest.fixture(scope="module")
def compiled():
    return set(every_variant())


def test_the_compile_check_covers_every_kernel_file(compiled):
    files = {path.stem for path in KERNELS.glob("*.cu")}
    hoppers = {file for file in files if file.startswith("hopper_")}
    for fast, unused in (
        (0, hoppers | {"fp8_matmul", "sum_parts"}),
        (1, {"split", "small_matmul"}),
    ):
        assert {v.file for v in compiled if ("FAST", fast) in v.defines} == files - unused
    for file in files:
        assert len(signatures(file)) == (KERNELS / f"{file}.cu").read_text().count("__global__")


@pytest.mark.parametrize(
    ("config", "T", "hopper", "precision", "ops", "hoppers"),
    [
        (FULL, 8192, True, "fast", SWIGLU_FUSED, {"attention", "matmul"}),
        (LORA, 8192, True, "fast", FUSED, {"attention", "matmul"}),
        (QLORA, 8192, True, "fast", FUSED, {"attention", "matmul"}),
        (replace(FULL, lora=Lora(rank=5)), 8192, True, "fast", PLAIN, {"attention"}),
        (LORA, 128, True, "fast", PLAIN, {"attention"}),
        (QLORA, 256, True, "fast", PACKED, {"attention", "nf4_matmul"}),
        (QLORA, 256, True, "strict", PACKED, set()),
        (QLORA, 256, False, "fast", PACKED, set()),
        (QLORA, 257, False, "fast", PLAIN, set()),
        (LORA, 8192, True, "strict", PLAIN, set()),
        (LORA, 8192, False, "fast", PLAIN, set()),
    ],
)
def test_a_layer_takes_the_ops_that_suit_it(
    emulator, compiled, config, T, hopper, precision, ops, hoppers
):
    p = step(emulator, config, T, hopper, precision)
    assert Counter(call.name for call in p.calls if call.name in FUSED | PACKED) == ops
    assert {v.file.removeprefix("hopper_") for v in p.variants if v.needs_hopper} == hoppers
    assert p.variants <= compiled


def test_two_layers_have_the_products_of_any_number(emulator):
    def forms(layers):
        config = replace(QWEN2, width=72, ffn_width=88, layers=layers)
        launches = step(emulator, config, 8, hopper=False).launches
        return {x.form for x in launches if isinstance(x, MatmulLaunch)}

    assert all(forms(layers) == forms(2) for layers in range(3, 6))

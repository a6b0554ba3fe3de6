"""The short gate before RWKV is tuned."""

from dataclasses import replace

import pytest

from gradgate.oracle.spec.errors import GradgateError
from gradgate.parity.gate import preflight
from gradgate.parity.gate.cases import RWKV7, RWKV_LORA, SMALL
from gradgate.parity.gate.cases.large import LargeCase
from gradgate.parity.gate.variants import forced
from gradgate.parity.planted.catalogue import BUGS
from gradgate.parity.planted.planting import planted

TUNED = {
    "rwkv-adapter-passes-nothing-back": replace(SMALL, lora=RWKV_LORA, quantize="nf4"),
    "learnt-state-overwritten": replace(RWKV7, train_only="state"),
    "segments-truncate-gradients": replace(RWKV7, segment=4),
    "backward-stops-too-soon": replace(SMALL, train_only="attention"),
}


@pytest.fixture(autouse=True)
def least_model_and_no_receipts(monkeypatch, tmp_path):
    monkeypatch.setattr(preflight, "cache_folder", lambda name: tmp_path / name)
    small_case = preflight.small_case

    def least(*arguments):
        case = small_case(*arguments)
        return replace(case, config=replace(case.config, width=64), B=1, T=66, documents=())

    monkeypatch.setattr(preflight, "small_case", least)


@pytest.mark.slow
@pytest.mark.usefixtures("first_step_only")
@pytest.mark.parametrize("bug", TUNED)
def test_it_finds_a_bug_that_only_this_kind_of_run_meets(bug):
    with planted(BUGS[bug].edit, "emulated") as runtime, pytest.raises(GradgateError) as failure:
        preflight.gate_before_training(runtime, TUNED[bug], "strict", (1, 9), 1, print)
    assert "The gate failed on a small model" in str(failure.value)
    assert "tests nothing" not in str(failure.value)


@pytest.mark.slow
@pytest.mark.parametrize(("segment", "checked"), [(32, 65), (1, 3)])
def test_it_takes_three_segments_of_a_long_row(emulator, monkeypatch, segment, checked):
    begun, lengths = preflight._begun, []
    monkeypatch.setattr(preflight, "_begun", lambda c, *x: lengths.append(c.T) or begun(c, *x))
    config = replace(RWKV7, segment=segment)
    preflight.gate_before_training(emulator, config, "strict", (1, 32_001), 1, print)
    assert lengths == [checked]


@pytest.mark.slow
@pytest.mark.usefixtures("first_step_only")
@pytest.mark.parametrize(
    ("bug", "quantize", "case"),
    [
        ("folded-without-residual", None, "on Hopper's matmuls"),
        ("packed-backward-without-adapter", "nf4", "on 4 bits"),
    ],
)
def test_it_has_a_case_for_an_adapters_fused_kernels(emulator, bug, quantize, case):
    config = replace(RWKV7, ffn_width=128, lora=RWKV_LORA, quantize=quantize)
    step, precision = LargeCase("step", config, 1, 9), "strict" if quantize else "fast"
    with forced(emulator, hopper=not quantize):
        programs = step.dry_programs(emulator, precision, [(1, 9)])
    (found,) = preflight.cases_wired_like(step, programs)
    assert found.name.endswith(case)
    assert found.run(emulator, precision).failures == []
    with planted(BUGS[bug].edit, "emulated") as runtime:
        assert found.run(runtime, precision).failures != []

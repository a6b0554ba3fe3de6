"""Choosing a product's algorithm by timing, and splitting float32 for tensor cores."""

import gc
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from gradgate.gpu.graph.program import Program
from gradgate.gpu.graph.programs import Programs, Recorded
from gradgate.gpu.launches import MatmulProblem
from gradgate.gpu.ops.matmul import LONGEST_SPLIT_SUM, matmul
from gradgate.gpu.runtimes import autotune as tuning
from gradgate.gpu.tensor import BFLOAT16, FLOAT32, INT32
from gradgate.oracle.spec.errors import OutOfMemoryError
from gradgate.parity.gate.cases.single_ops import Replayed
from gradgate.parity.ops.matmul import MatmulCase

PRODUCT = MatmulProblem(2, 300, 7, 130, False, True, BFLOAT16, FLOAT32, True, False, 256)


@pytest.fixture(autouse=True)
def cache(monkeypatch, tmp_path, emulator):
    monkeypatch.setattr(emulator, "choices", {})
    monkeypatch.setattr(tuning, "cache_folder", tmp_path.joinpath)
    return tmp_path


@pytest.mark.parametrize(("times", "best"), [([1, 2, 0.9, 0.95], 2), ([1, 0.99], 0), ([1], 0)])
def test_the_first_algorithm_yields_only_to_a_clearly_faster_one(emulator, times, best):
    assert tuning.fastest(emulator, PRODUCT, lambda: times) == best


def test_a_choice_is_kept_for_its_product_and_card(emulator, monkeypatch):
    assert tuning.fastest(emulator, PRODUCT, lambda: [2, 1, 2]) == 1
    assert tuning.fastest(emulator, PRODUCT, pytest.fail) == 1
    assert tuning.fastest(emulator, replace(PRODUCT, m=301), lambda: [2, 2, 1]) == 2
    monkeypatch.setattr(emulator, "device", "another card")
    assert tuning.fastest(emulator, PRODUCT, lambda: [1, 2, 2]) == 0


@pytest.mark.parametrize("damage", [b"", b"\xff", b"one"])
def test_a_damaged_choice_is_made_again(emulator, cache, damage):
    tuning.fastest(emulator, PRODUCT, lambda: [2, 1, 2])
    (note,) = cache.glob("algorithms/*")
    note.write_bytes(damage)
    assert tuning.fastest(emulator, PRODUCT, lambda: [2, 2, 1]) == 2


def test_without_room_for_a_trial_the_first_algorithm_is_taken_but_not_kept(emulator):
    def no_room():
        raise OutOfMemoryError

    assert tuning.fastest(emulator, PRODUCT, no_room) == 0
    assert [(x, tuning.cached_choice(name)) for name, x in emulator.choices.items()] == [(0, None)]


def test_no_cache_is_needed(emulator, cache):
    (cache / "algorithms").touch()
    assert tuning.fastest(emulator, PRODUCT, lambda: [2, 1]) == 1


def test_a_trial_is_random_to_its_end(runtime):
    launch = tuning.trial_launch(runtime, PRODUCT, 256)
    assert [x.size for x in (launch.a, launch.b, launch.add)] == [78_000, 1820, 4200]
    assert launch.add != launch.out
    assert np.std(runtime.download(launch.a)[-999:].astype(float)) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(("idle", "allocated"), [(200_000, 0), (50_000, 156_000)])
def test_a_trial_allocates_only_what_does_not_fit_in_idle_memory(runtime, idle, allocated):
    gc.collect()
    with tuning.trials_in(runtime.allocate(idle)):
        before = runtime.allocated_bytes
        launch = tuning.trial_launch(runtime, PRODUCT, 256)
        assert runtime.allocated_bytes - before == allocated
    spans = sorted((x.address, x.address + x.nbytes) for x, _ in launch.accesses())
    assert all(end <= begin for (_, end), (begin, _) in pairwise(spans))


@pytest.mark.parametrize(("reserved", "extra"), [(0, True), (50_000, False)])
def test_a_planned_run_allocates_nothing_for_a_trial(emulator, reserved, extra):
    def time_all():
        tuning.trial_launch(emulator, PRODUCT, 256)
        return [2, 1]

    def record():
        chosen.append(tuning.fastest(emulator, PRODUCT, time_all))
        return Recorded(Program(emulator, "fast"), integers)

    programs, chosen = Programs(emulator, 0, reserved), []
    integers = emulator.zeros((1,), INT32)
    emulator.peak_bytes = before = emulator.allocated_bytes
    programs.run("job", record, [np.zeros(1)], inspector=lambda program: None)
    assert (emulator.peak_bytes > before, chosen) == (extra, [int(extra)])


@pytest.mark.parametrize("precision", ["strict", "fast"])
def test_the_fastest_algorithm_passes_the_gate(runtime, monkeypatch, cache, precision):
    monkeypatch.setattr(runtime, "tunes", True)
    case = MatmulCase("tuned", B=2, T=520, inputs=512, outputs=384)
    assert Replayed(case).run(runtime, precision).failures == []
    assert len(list(cache.glob("algorithms/*"))) == (3 if runtime.name == "cuda" else 0)


@pytest.mark.parametrize(
    ("precision", "architecture", "m", "k", "split"),
    [
        ("strict", 90, 256, LONGEST_SPLIT_SUM, True),
        ("strict", 90, 256, LONGEST_SPLIT_SUM + 1, False),
        ("strict", 90, 255, 256, False),
        ("strict", 90, 2**18 + 1, 256, False),
        ("strict", 89, 256, 256, False),
        ("fast", 90, 256, 256, False),
    ],
)
def test_what_is_split(emulator, monkeypatch, precision, architecture, m, k, split):
    monkeypatch.setattr(emulator, "architecture", architecture)
    p = Program(emulator, precision)
    matmul(p, p.empty(m, k), p.empty(256, k), transpose_b=True)
    assert [x.name for x in p.launches] == ["split_tf32"] * 2 * split + ["matmul"]
    assert p.launches[-1].form.flops == 2 * m * 256 * k


def test_only_strict_takes_a_long_sum_of_an_inputs_gradient_in_pieces(emulator):
    def sums(precision):
        p, k = Program(emulator, precision), LONGEST_SPLIT_SUM + 1
        matmul(p, p.empty(256, k), p.empty(k, 256))
        return [x.form.k for x in p.launches if x.name == "matmul"]

    assert sums("strict") == [1024] * 8 + [1]
    assert sums("fast") == [LONGEST_SPLIT_SUM + 1]

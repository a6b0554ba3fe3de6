"""Planning a run's memory: the layers to recompute, and the scratch for all its jobs."""

import gc
import math
from dataclasses import replace

import pytest

from gradgate.gpu import budget
from gradgate.gpu.blocks.head import bucket_size
from gradgate.gpu.budget import plan_memory
from gradgate.gpu.engine import KernelEngine
from gradgate.gpu.graph.placement import Scratch
from gradgate.gpu.jobs import Job
from gradgate.gpu.runtimes.dry import DryRuntime, no_weights
from gradgate.oracle.spec.engine import RunShapes
from gradgate.oracle.spec.errors import OutOfMemoryError
from gradgate.oracle.spec.lora import Lora
from gradgate.parity.bench.workloads import QWEN3_4B
from gradgate.parity.gate.cases import RAGGED
from gradgate.parity.samples import document_positions, random_batch, random_weights

QLORA = replace(QWEN3_4B, lora=Lora(), quantize="nf4-double")
SHAPES = RunShapes({(4, 2048)})


@pytest.fixture
def card(emulator):
    """It has room for any model, since it holds none."""
    return DryRuntime(emulator)


@pytest.mark.parametrize("config", [replace(QLORA, layers=6), replace(RAGGED, rwkv_blocks=4)])
def test_no_more_layers_are_recomputed_than_the_limit_demands(card, config):
    def within(limit):
        card.limit = limit
        return plan_memory(card, config, "fast", SHAPES)

    counts, plan = [], within(math.inf)
    for _ in range(3):
        counts.append(plan.recompute)
        assert within(plan.total) == plan
        plan = within(plan.total - 1)
    assert counts == [0, 1, 2]
    assert plan_memory(card, config, "fast", SHAPES, True).recompute == config.layer_count


def test_the_free_memory_must_also_hold_the_graphs(card):
    def with_free(nbytes):
        card.free_bytes = lambda: nbytes + budget.DRIVER_BYTES
        return plan_memory(card, replace(QLORA, layers=4), "fast", SHAPES)

    plan = with_free(math.inf)
    assert with_free(plan.total + 4 * plan.graph).recompute == 0
    assert with_free(plan.total).recompute == 1
    with pytest.raises(OutOfMemoryError, match=r"needs [\d.]+ GiB of the GPU, which has 1.25 GiB"):
        with_free(2**30)


def test_qwen3_4b_takes_8192_tokens_in_under_6_gib(card):
    card.hopper = True
    assert plan_memory(card, QLORA, "fast", SHAPES, recompute=True).total < 5.7 * 2**30


def test_fp8_halves_the_frozen_projections(card):
    def held(precision):
        config = replace(QWEN3_4B, layers=2, lora=Lora())
        runtime = DryRuntime(card)
        engine = KernelEngine(runtime, config, no_weights(config), precision)
        return engine.runtime.allocated_bytes, sum(x.inputs * x.outputs for x in config.linears)

    (fast, weights), (fp8, _) = held("fast"), held("fp8")
    assert fast - fp8 == pytest.approx(weights * (1 - 4 / 128), rel=0.01)  # less the rows' scales


@pytest.mark.parametrize("hopper", [False, True])
def test_the_scratch_holds_every_job_though_fewer_rows_make_taller_slices(card, hopper):
    card.hopper, config = hopper, replace(QLORA, layers=1, width=256, ffn_width=512)
    shapes = {(1, 1536), (1, 2048)}
    plan = plan_memory(card, config, "fast", RunShapes(shapes))
    engine = KernelEngine(card, config, no_weights(config), "fast")
    scratch = Scratch(card, reserved=plan.scratch)
    needs = {
        (T, picked): scratch.bytes_for(engine.record(Job((1, T), "update", True, picked)).program)
        for _, T in shapes
        for picked in range(0, T, bucket_size(T))
    }
    assert needs[2048, 0] < 0.9 * plan.scratch < max(needs.values()) <= plan.scratch


def test_recomputing_some_of_rwkvs_blocks_changes_no_bit(runtime, rng):
    config = replace(RAGGED, width=64, attention_blocks=1)
    weights = random_weights(rng, config)
    batch = random_batch(rng, config.vocab_size, document_positions(1, 9))
    grads, launches = [], []
    for count in range(3):
        engine = KernelEngine(runtime, config, weights, "fast", recompute=count, rest_calls=0)
        grads.append([x.tobytes() for x in engine.loss_and_grads(batch)[1].values()])
        launches.append(len(engine.last_program.launches))
    assert grads[0] == grads[1] == grads[2]
    assert launches[0] < launches[1] < launches[2]


def test_garbage_does_not_count_against_the_limit(card):
    card.limit = 1000
    gc.disable()
    try:
        cycle = [card.allocate(600)]
        cycle.append(cycle)
        with pytest.raises(OutOfMemoryError, match="more than --memory-limit"):
            card.allocate(600)
        del cycle
        assert card.allocate(600).nbytes == card.peak_bytes
    finally:
        gc.enable()

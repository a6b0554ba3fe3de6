"""Transformers on the kernels, emulated and on a GPU."""

import gc
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file

import gradgate
from gradgate.gpu.blocks.head import pick_trained
from gradgate.gpu.engine import KernelEngine
from gradgate.gpu.graph.program import Program
from gradgate.gpu.graph.programs import run_once
from gradgate.gpu.launches import MatmulLaunch
from gradgate.gpu.ops.rope_table import rope_table
from gradgate.gpu.tensor import BFLOAT16, FLOAT32, INT32
from gradgate.oracle.engine import OracleEngine
from gradgate.oracle.ops.nf4 import quantize
from gradgate.oracle.spec.batch import IGNORED, Batch
from gradgate.oracle.spec.errors import GradgateError
from gradgate.oracle.spec.lora import Lora
from gradgate.oracle.spec.optimizers import AdamW
from gradgate.oracle.spec.parameters import parameter_table
from gradgate.oracle.spec.rope import Rope
from gradgate.parity.gate.cases import LLAMA, LLAMA_QLORA, QWEN2, QWEN3, QWEN3_QLORA, SMALL
from gradgate.parity.gate.cases.decode import DecodeCase
from gradgate.parity.gate.cases.model import ModelCase
from gradgate.parity.gate.replay import Replay
from gradgate.parity.samples import document_positions, random_batch, random_weights
from tests.gpu_.op_programs import assert_close

V = LLAMA.vocab_size


def batch_of(rng, B, T, ignored=0):
    return random_batch(rng, V, document_positions(B, T), ignored)


def held_by(runtime, make):
    """The bytes on the device that `make`'s result holds."""
    gc.collect()
    before, _kept = runtime.allocated_bytes, make()
    gc.collect()
    return runtime.allocated_bytes - before


@pytest.mark.parametrize("case", ["llama", "qwen2", "qwen3", "qwen3-lora", "qwen3-qlora"])
def test_the_kernels_match_transformers_and_peft(runtime, vectors, case):
    model = gradgate.load(
        vectors / case.partition("-")[0] / "model",
        adapter=vectors / "qwen3-lora" / "adapter" if "lora" in case else None,
        quantize="nf4" if "qlora" in case else None,
        backend=runtime.name,
        precision="strict",
    )
    expected = load_file(vectors / case / "expected.safetensors")
    ids, targets = expected.pop("input_ids"), expected.pop("targets")
    result = model.loss_and_grads(ids, targets)
    got = {"loss": np.array(result.loss), "logits": model.logits(ids)}
    assert_close(got | {f"grad.{n}": grad for n, grad in result.grads.items()}, expected, 1e-3)


@pytest.mark.parametrize("N", [16, 32])
@pytest.mark.parametrize("config", [QWEN2, QWEN3])
def test_small_heads(runtime, config, N):
    config = replace(config, width=32, layers=1, head_size=N)
    assert ModelCase("small", config, B=1, T=19).run(runtime, "strict").failures == []
    assert DecodeCase("small", config, (3, 1)).run(runtime, "fast").failures == []


@pytest.mark.parametrize("config", [QWEN2, LLAMA_QLORA])
def test_training_follows_the_oracle(runtime, rng, config):
    weights = random_weights(rng, config)
    engines = (
        KernelEngine(runtime, config, weights, "strict"),
        OracleEngine(config, weights, "strict"),
    )
    for lr in (1e-3, 3e-3):
        batches = [batch_of(rng, 2, 20, ignored=0.7), batch_of(rng, 1, 13)]
        got, expected = (engine.step(batches, AdamW(lr, eps=1e-4)) for engine in engines)
        assert got.applied
        assert (got.loss, got.grad_norm) == pytest.approx((expected.loss, expected.grad_norm), 1e-4)
    assert_close(*(engine.weights() for engine in engines), 1e-4)


@pytest.mark.parametrize("dtype", [BFLOAT16, np.float16, FLOAT32])
@pytest.mark.parametrize("method", ["nf4", "nf4-double"])
def test_quantisation_has_the_oracles_bits(runtime, rng, method, dtype):
    config = replace(LLAMA_QLORA, ffn_width=250, quantize=method)
    weights = {name: x.astype(dtype) for name, x in random_weights(rng, config).items()}
    quantized = [name for name, p in parameter_table(config).items() if p.quantized]
    already = weights | {name: quantize(weights[name], method != "nf4") for name in quantized}
    expected = OracleEngine(config, weights, "fast").frozen_weights()
    for stored in (weights, already):
        got = KernelEngine(runtime, config, stored, "strict").frozen_weights()
        assert got.keys() == expected.keys()
        assert all(np.array_equal(got[name], expected[name]) for name in got)


def test_quantising_does_not_hide_a_nan(runtime, rng):
    weights = random_weights(rng, LLAMA_QLORA)
    weights["model.layers.0.mlp.up_proj.weight"][3, 5] = np.nan
    assert np.isnan(KernelEngine(runtime, LLAMA_QLORA, weights, "fast").loss(batch_of(rng, 1, 3)))


def test_frozen_weights_are_held_once_and_4_bit_ones_in_4_bits(runtime, rng):
    config = replace(QWEN3_QLORA, width=256, ffn_width=1024, lora=Lora(rank=1))
    weights, table = random_weights(rng, config), parameter_table(config).values()
    matrices = sum(p.size for p in table if p.quantized)
    # An adapter's weight has a master, a bfloat16 copy, a gradient and two moments.
    others = sum((18 if p.trainable else 2) * p.size for p in table if not p.quantized)

    def bytes_per_weight(method):
        def ready():
            engine = KernelEngine(runtime, replace(config, quantize=method), weights, "fast")
            return engine, engine.store.grad, engine.optimizer_state()

        return (held_by(runtime, ready) - others) / matrices

    for method, expected in ((None, 2), ("nf4", 0.5 + 4 / 64), ("nf4-double", 0.5 + 1 / 64)):
        assert expected < bytes_per_weight(method) < expected + 0.03  # and the tables of values


def test_an_upload_converts_a_piece_at_a_time(runtime, monkeypatch):
    monkeypatch.setattr("gradgate.gpu.runtimes.base.PIECE", 1000)
    monkeypatch.setattr("gradgate.gpu.runtimes.uploads.MOST_KEPT_BYTES", 4000)  # a piece of float32
    array = (np.arange(300_300) % 251).astype(BFLOAT16).reshape(300, -1)
    tensor = runtime.zeros(array.shape, FLOAT32)
    tracemalloc.start()
    runtime.upload(tensor, array)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < array.nbytes / 10
    assert np.array_equal(runtime.download(tensor), array)


@pytest.mark.slow
@pytest.mark.parametrize(
    "config", [replace(LLAMA_QLORA, layers=12), replace(SMALL, vocab_size=V, rwkv_blocks=12)]
)
def test_recomputing_saves_memory_and_changes_no_gradient(runtime, rng, config):
    weights, batch = random_weights(rng, config), batch_of(rng, 4, 16)
    grads, held = [], []
    for recompute in (False, True):
        engine = KernelEngine(runtime, config, weights, "fast", recompute=recompute, rest_calls=0)
        runtime.poison(engine.store.grad)  # which takes its memory before the count
        held.append(held_by(runtime, lambda e=engine: grads.append(e.loss_and_grads(batch)[1])))
    assert held[1] < held[0] / 3
    assert all(np.array_equal(grads[0][name], grads[1][name]) for name in grads[0])


def test_the_head_runs_on_trained_positions_only(emulator, rng):
    engine = KernelEngine(emulator, LLAMA_QLORA, random_weights(rng, LLAMA_QLORA), "fast")
    ids = rng.integers(V, size=(4, 32))
    engine.backward(Batch.of(V, ids, np.where(np.arange(32) < 27, IGNORED, ids)))
    calls = [call for call in engine.last_program.calls if call.phase == "head"]
    products = [x.form for call in calls for x in call.launches if isinstance(x, MatmulLaunch)]
    assert [product.m for product in products] == [32, 32]


@pytest.mark.parametrize("rows", [1, 16, 17, 64, 100, 8192])
def test_any_number_of_targets_falls_into_a_few_buckets(rng, rows):
    sizes = set()
    for count in range(0, rows + 1, 1 + rows // 200):
        targets = rng.permutation(np.where(np.arange(rows) < count, np.arange(rows), IGNORED))
        picked, *picks = pick_trained(targets)
        sizes.add(picked.size)
        forward, backward = picks or [np.arange(rows)] * 2
        assert np.array_equal(picked[backward], targets)
        assert np.array_equal(targets[forward][picked != IGNORED], targets[targets != IGNORED])
    assert len(sizes) <= 4


@pytest.mark.parametrize("config", [replace(LLAMA, frozen=True), replace(LLAMA, quantize="nf4")])
def test_a_model_with_nothing_trainable_still_runs(runtime, rng, config):
    weights, batch = random_weights(rng, config), batch_of(rng, 1, 5)
    engine = KernelEngine(runtime, config, weights, "strict")
    loss = pytest.approx(OracleEngine(config, weights, "strict").loss(batch), 1e-5)
    assert engine.loss_and_grads(batch) == (loss, {})
    report = engine.step([batch], AdamW(1e-2))
    assert (report.loss, report.applied) == (loss, False)


def test_rotations_stay_exact_far_into_a_row(runtime):
    p, replay = Program(runtime, "fast"), Replay()
    rope_table(p, runtime.tensor([[0, 32_767, 1_000_003]], INT32), Rope(), N=128)
    run_once(p, replay)
    assert [check.error < 1e-6 for check in replay.checks()] == [True]


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"head_size": 80}, "16, 32, 64, 96, 128, 256, 512, not 80"),
        ({"width": 70}, "multiples of 8 .* not 70"),
    ],
)
def test_sizes_beyond_the_kernels_are_refused_before_loading(emulator, sizes, message):
    with pytest.raises(GradgateError, match=message):
        KernelEngine(emulator, replace(LLAMA, **sizes), {}, "fast")


def test_the_logits_at_the_targets_are_those_of_the_whole_rows(runtime, rng):
    engine = KernelEngine(runtime, LLAMA, random_weights(rng, LLAMA), "strict")
    targets = np.array([[-100, 1, 2], [3, -100, 4]])
    batch = Batch.of(V, [[5, 6, 7], [8, 9, 10]], targets)
    assert np.array_equal(engine.target_logits(batch), engine.logits(batch)[targets >= 0])

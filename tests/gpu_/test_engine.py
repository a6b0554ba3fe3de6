"""The kernels behind the engine protocol, emulated and on a GPU."""

import gc

import numpy as np
import pytest
from safetensors.numpy import load_file

from gradgate.gpu.engine import KernelEngine
from gradgate.models import read_source
from gradgate.oracle.engine import OracleEngine
from gradgate.oracle.spec.batch import IGNORED, Batch
from gradgate.oracle.spec.errors import GradgateError
from gradgate.oracle.spec.optimizers import AdamW
from gradgate.parity.gate.cases import SMALL
from gradgate.parity.samples import document_positions, random_batch, random_weights
from tests.gpu_.op_programs import assert_close

V = SMALL.vocab_size


@pytest.fixture
def weights(rng):
    return random_weights(rng, SMALL)


@pytest.fixture
def engine(runtime, weights):
    return KernelEngine(runtime, SMALL, weights, "strict")


def batch_of(rng, B, T):
    return random_batch(rng, V, document_positions(B, T))


def state_of(engine):
    moments = engine.optimizer_state()
    tensors = (engine.weights(), moments.moments["m"], moments.moments["v"])
    return moments.updates, [x.tobytes() for group in tensors for x in group.values()]


@pytest.mark.parametrize(
    ("case", "model", "top_k"),
    [("rwkv7", "rwkv7", 0), ("rwkvx-dense", "rwkvx-dense", 0), ("rwkvx-sparse", "rwkvx-dense", 2)],
)
def test_the_kernels_match_the_original_implementations(runtime, vectors, case, model, top_k):
    source = read_source(vectors / model / "model.pth", chunk=4, top_k=top_k)
    expected = load_file(vectors / case / "expected.safetensors")
    batch = Batch.of(source.config.vocab_size, expected["input_ids"], expected["targets"])
    engine = KernelEngine(runtime, source.config, source.weights, "strict")
    loss, grads = engine.loss_and_grads(batch)
    got = {"loss": np.array(loss), "logits": engine.logits(batch)}
    got |= {f"grad.{name}": grad for name, grad in grads.items()}
    wanted = {n: x for n, x in expected.items() if n.startswith(("grad.", "lo"))}
    assert_close(got, wanted, 1e-3)


def test_training_follows_the_oracle(engine, weights, rng):
    oracle = OracleEngine(SMALL, weights, "strict")
    for lr in (1e-3, 3e-3, 2e-3):
        batches, adamw = [batch_of(rng, 2, 9), batch_of(rng, 1, 13)], AdamW(lr, eps=1e-4)
        got, expected = (e.step(batches, adamw, l2wrap=True) for e in (engine, oracle))
        assert got.applied
        assert (got.loss, got.grad_norm) == pytest.approx((expected.loss, expected.grad_norm), 1e-4)
    assert_close(engine.weights(), oracle.weights(), 1e-4)
    assert engine.loss(batches[0]) == pytest.approx(oracle.loss(batches[0]), 1e-5)


def test_micro_batches_share_one_divisor(engine, rng):
    ids, targets = rng.integers(V, size=(2, 2, 9))
    targets[0, :-1] = IGNORED  # 1 target and 9
    loss, grads = engine.loss_and_grads(Batch.of(V, ids, targets))
    report = engine.step([Batch.of(V, ids[[i]], targets[[i]]) for i in (0, 1)], AdamW(0))
    assert report.loss == pytest.approx(loss, 1e-6)
    assert_close(engine.store.grads(), grads, 1e-4)


def test_a_packed_document_equals_itself_alone(engine, rng):
    ids = rng.integers(V, size=(1, 40))
    packed = engine.logits(Batch.of(V, ids, positions=document_positions(1, 40, [[19]])))
    assert_close({"b": packed[:, 19:]}, {"b": engine.logits(Batch.of(V, ids[:, 19:]))}, 1e-4)


def test_the_future_does_not_change_the_past(engine, rng):
    ids = rng.integers(V, size=(1, 30))
    before = engine.logits(Batch.of(V, ids))
    ids[:, 21:] = (ids[:, 21:] + 1) % V
    after = engine.logits(Batch.of(V, ids))
    assert np.array_equal(after[:, :21], before[:, :21])
    assert not np.allclose(after[:, 21], before[:, 21])


@pytest.mark.parametrize("precision", ["strict", "fast"])
def test_a_step_that_is_not_finite_changes_nothing(runtime, weights, rng, precision):
    weights["rwkv.emb.weight"][7] = np.inf
    engine = KernelEngine(runtime, SMALL, weights, precision)
    good, bad = (Batch.of(V, [[1, token, 3]], [[4, 5, 6]]) for token in (2, 7))
    assert engine.step([good], AdamW(1e-2)).applied
    before, loss = state_of(engine), engine.loss(good)
    report = engine.step([bad], AdamW(1e-2))
    assert not report.applied
    assert not np.isfinite(report.loss)
    assert (state_of(engine), engine.loss(good)) == (before, loss)
    assert engine.step([good], AdamW(1e-2)).applied


def test_a_step_without_targets_changes_nothing(engine, rng):
    engine.step([batch_of(rng, 1, 5)], AdamW(1e-2))
    before = state_of(engine)
    for batches in ([Batch.of(V, [[1, 2, 3, 4, 5]])], []):
        report = engine.step(batches, AdamW(1e-2), l2wrap=True)
        assert (report.loss, report.applied) == (0, False)
    assert state_of(engine) == before


def test_a_repeated_step_allocates_nothing(engine, runtime, rng, monkeypatch):
    engine.step([batch_of(rng, 1, 5)], AdamW(1e-2))
    for forbidden in ("allocate", "capture", "load"):
        monkeypatch.setattr(runtime, forbidden, None)
    assert engine.step([batch_of(rng, 1, 5)], AdamW(1e-3)).applied


def test_all_shapes_share_the_memory_of_the_largest(engine, runtime, rng, monkeypatch):
    def held_after(lengths):
        for T in lengths:
            engine.logits(batch_of(rng, 1, T))
        gc.collect()
        return runtime.allocated_bytes - before

    monkeypatch.setattr("gradgate.gpu.graph.programs.KEPT_PROGRAMS", 4)
    gc.collect()
    before = runtime.allocated_bytes
    largest = held_after([40])
    assert held_after(range(20, 40, 2)) < 1.01 * largest
    assert held_after([41, 42, 43, 44, 30]) < 1.11 * largest


@pytest.mark.parametrize(("free", "captures"), [(2**40, 6), (0, 8)])
def test_fewer_graphs_are_kept_when_memory_is_short(
    engine, runtime, rng, monkeypatch, free, captures
):
    captured, capture = [], runtime.capture
    monkeypatch.setattr(runtime, "capture", lambda x: captured.append(x) or capture(x))
    monkeypatch.setattr(runtime, "free_bytes", lambda: free)
    for T in (40, 30, 20, 10, 5, 2, 2, 5, 10, 20, 30, 40):
        engine.logits(batch_of(rng, 1, T))
    assert len(captured) == captures


def test_too_little_gpu_memory_is_one_sentence(runtime):
    if runtime.name != "cuda":
        pytest.skip("needs a GPU")
    with pytest.raises(GradgateError, match=r"Too little GPU memory: 4096\.00 GiB more"):
        runtime.allocate(1 << 42)
    assert runtime.download(runtime.tensor([1.5], np.dtype("f4"))) == [1.5]


def test_a_width_beyond_the_kernels_is_refused(emulator, weights, monkeypatch):
    monkeypatch.setattr("gradgate.gpu.ops.norm_shift.MAX_WIDTH", 32)
    with pytest.raises(GradgateError, match="widths up to 32, not 64"):
        KernelEngine(emulator, SMALL, weights, "fast").logits(Batch.of(V, [[1]]))

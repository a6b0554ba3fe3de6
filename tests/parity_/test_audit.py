"""An audit of one step: what it samples, what it catches, and the cases that it saves."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from gradgate.formats.native.audit_case import read_audit_case, write_audit_case
from gradgate.gpu import sampler
from gradgate.gpu.engine import KernelEngine
from gradgate.gpu.graph.placement import _lives
from gradgate.gpu.graph.program import Program
from gradgate.gpu.graph.programs import run_once
from gradgate.gpu.jobs import Job
from gradgate.gpu.ops.adamw import AdamWState, adamw_decide, adamw_update, settings_of
from gradgate.gpu.ops.cross_entropy import cross_entropy
from gradgate.gpu.ops.matmul import matmul
from gradgate.gpu.ops.rms_norm import rms_norm_backward
from gradgate.gpu.ops.swiglu import swiglu_forward
from gradgate.gpu.runtimes.dry import no_weights
from gradgate.gpu.tensor import FLOAT32, FLOAT64, INT32
from gradgate.oracle.spec.optimizers import AdamW
from gradgate.parity.audit import step
from gradgate.parity.audit.cases import RepeatedCase, _LastCall
from gradgate.parity.audit.step import Audit
from gradgate.parity.compare import bounds, sampling
from gradgate.parity.gate import snapshot
from gradgate.parity.gate.cases import CASES, LLAMA, SMALL
from gradgate.parity.gate.variants import Forced, forced
from gradgate.parity.samples import document_positions, random_batch, random_weights, spread

MODELS = ["rwkvx-small", "rwkvx-lora", "rwkv7-weighted", "qwen2", "qwen3", "qwen3-qlora"]
MODELS += ["qwen3-packed", "granite", "hopper-lora"]


class Kept(Audit):
    """Keeps every snapshot."""

    def _judge(self, snapshot, precision):
        vars(self).setdefault("snapshots", []).append(snapshot)
        super()._judge(snapshot, precision)


class KeptAgain(_LastCall, Kept):
    pass


def audited(runtime, config, precision="fast", B=2, T=19, turn=None, audit=Kept, **options):
    rng = np.random.default_rng(0)
    engine = KernelEngine(runtime, config, random_weights(rng, config), precision, **options)
    positions = document_positions(B, T, [(5, 11)] * (not config.segment))
    engine.auditor = own = audit and audit(config, "step 1", turn)
    engine.step([random_batch(rng, config.vocab_size, positions)], bounds.ADAMW_SETTINGS)
    return own, engine


@pytest.fixture
def few(monkeypatch):
    """Makes small tensors count as large."""
    monkeypatch.setattr(sampling, "SCATTERED", 2)
    monkeypatch.setattr(snapshot, "BLOCK_ELEMENTS", 500)


@pytest.mark.parametrize("precision", ["strict", "fast"])
@pytest.mark.parametrize("config", [SMALL, LLAMA], ids=["rwkvx", "llama"])
def test_it_checks_every_call_and_changes_no_bit(runtime, few, monkeypatch, config, precision):
    monkeypatch.setattr(sampler, "SMALL_BYTES", 4096)
    monkeypatch.setattr(sampler, "LEAST_STAGED_BYTES", 0)
    audit, engine = audited(runtime, config, precision, rest_calls=0)
    found, plain = audit.findings(), audited(runtime, config, precision, audit=None)[1].weights()
    assert not found.case
    assert found.calls == len(engine.last_program.calls)
    assert len(found.layers) == config.layer_count
    assert all(np.array_equal(x, plain[name]) for name, x in engine.weights().items())
    assert engine.auditor is engine.inspector is None


def test_turns_take_every_op_and_go_through_the_layers(emulator):
    config = replace(LLAMA, layers=3)
    whole = audited(emulator, config)[0].findings()
    seen = Counter()
    for turn in range(3):
        audit, _ = audited(emulator, config, turn=turn)
        assert audit.findings().ops == whole.ops
        assert audit.findings().calls < whole.calls / 2
        seen.update(x.location.origin.layer for x in audit.snapshots if "attention" in x.op)
    assert seen == dict.fromkeys(whole.layers, 2)


def test_the_sample_has_the_extremes_and_each_documents_first_token(emulator, few):
    whole, sampled = (Kept(LLAMA, "", None) for _ in range(2))
    whole._sampled = ""
    for audit in (whole, sampled):
        audited(emulator, LLAMA, B=3, T=40, audit=lambda *_, audit=audit: audit)
    everything = {x.location.origin: x for x in whole.snapshots}
    norms = [x for x in sampled.snapshots if x.op in ("rms_norm_forward", "swiglu_forward")]
    assert norms
    for own in norms:
        (rows, _), full = own.sample.indices((120, 1), ["S", "_"]), everything[own.location.origin]
        assert {0, 5, 11, 40, 80, 119} <= set(rows)
        assert len(rows) <= 12
        for part, array in zip(own.arrays, full.arrays, strict=True):
            assert (part.max(), part.min()) == (array.max(), array.min())
    for own in (x for x in sampled.snapshots if x.op == "attention_forward"):
        full = everything[own.location.origin].inputs["qkv"]
        assert own.inputs["qkv"].size < full.size or len(own.written["y"]) < 120
        assert (own.inputs["qkv"].max(), own.inputs["qkv"].min()) == (full.max(), full.min())
        assert 0 in own.inputs["picked"]


@pytest.mark.parametrize("name", MODELS)
def test_every_call_can_be_saved_and_made_again(emulator, few, tmp_path, name):
    case = CASES[name]
    config = (case.case if isinstance(case, Forced) else case).config
    with forced(emulator, isinstance(case, Forced)):
        audit, _ = audited(emulator, config, B=3, turn=0)
        assert not audit.findings().case
        noted = {id(location): saved for location, saved in audit._watched}
        for own in {(x.op, *x.written): x for x in audit.snapshots}.values():
            write_audit_case(tmp_path / "case.h5", noted[id(own.location)].with_sample(own, ""))
            saved = read_audit_case(tmp_path / "case.h5")
            run_once(saved.program(emulator), again := KeptAgain(saved))
            written = {n: x for each in again.snapshots[::-1] for n, x in each.written.items()}
            for result, x in own.written.items():
                assert np.array_equal(written[result], x), (own.op, result)


@pytest.mark.parametrize("path", sorted(Path(__file__).with_name("audits-v1").glob("*.h5")))
def test_a_case_of_version_1_still_runs(emulator, path):
    saved = read_audit_case(path)
    assert RepeatedCase("", saved).run(emulator, saved.precision).passed


def swiglu_audit(runtime, gate_up):
    p, audit = Program(runtime, "fast"), Audit(None, "")
    swiglu_forward(p, runtime.tensor(gate_up, p.real))
    run_once(p, audit)
    return audit.findings()


def test_a_mistake_at_one_outlier_is_found_and_its_case_passes_once_mended(emulator, plant, rng):
    gate_up = spread(rng, (3000, 16))
    gate_up[1234, [3, 11]] = 77, 1
    assert not swiglu_audit(emulator, gate_up).case
    wrong = plant(
        "swiglu",
        "return value() * up",
        "return map(gate, [](float e) { return fminf(e, 30); }) * open * up",
    )
    case = swiglu_audit(wrong, gate_up).case
    assert "swiglu_forward is the first op" in case.summary
    assert "row 1234, channel 3" in case.summary
    assert not RepeatedCase("", case).run(wrong, "fast").passed
    assert RepeatedCase("", case).run(emulator, "fast").passed


def spoilt_audit(runtime, monkeypatch, p, tensor, spoil):
    """Audits a program of one call, after which a faulty device has changed `tensor`."""
    run = runtime.run

    def faulty(launch):
        run(launch)
        if launch is p.launches[-1]:
            runtime.upload(tensor, spoil(runtime.download(tensor)))

    monkeypatch.setattr(runtime, "run", faulty)
    run_once(p, audit := Audit(None, ""))
    return audit.findings().case


def test_an_outlier_hides_no_error_in_the_other_rows(emulator, monkeypatch, rng):
    p, gate_up = Program(emulator, "fast"), spread(rng, (300, 16))
    gate_up[7, :8] *= 1000
    y = swiglu_forward(p, emulator.tensor(gate_up, p.real))
    factors = np.where(np.arange(300) == 7, 1, 1.1)[:, None]
    case = spoilt_audit(emulator, monkeypatch, p, y, lambda x: x * factors)
    assert "Result: out in ordinary rows." in case.summary


@pytest.mark.parametrize(("error", "is_found"), [(2e-6, False), (1e-4, True)])
def test_learnt_tokens_may_err_as_a_float32_sum_does(emulator, monkeypatch, rng, error, is_found):
    p, logits = Program(emulator, "strict"), spread(rng, (8, 64))
    logits[:, 5] = 14
    dlogits, targets = emulator.tensor(logits, p.real), emulator.tensor([5] * 8, INT32)
    cross_entropy(p, dlogits, targets, emulator.tensor([1, 0], FLOAT32), 64)
    off = error * (np.arange(64) == 5)
    assert bool(spoilt_audit(emulator, monkeypatch, p, dlogits, lambda x: x + off)) == is_found


@pytest.mark.parametrize(("terms", "is_found"), [(1 << 18, False), (1 << 14, True)])
def test_only_a_long_sum_may_shrink_as_on_tensor_cores(emulator, monkeypatch, rng, terms, is_found):
    p = Program(emulator, "fast")
    a = emulator.tensor(rng.random((terms, 8)), p.real)
    out = matmul(p, a, a, transpose_a=True, out=emulator.zeros((8, 8), FLOAT32))
    assert bool(spoilt_audit(emulator, monkeypatch, p, out, lambda x: x * 0.9985)) == is_found


@pytest.mark.parametrize("value", [1e9, np.nan])
def test_one_wild_element_of_a_result_is_found(emulator, monkeypatch, rng, value):
    p = Program(emulator, "fast")
    y = swiglu_forward(p, emulator.tensor(spread(rng, (3000, 16)), p.real))
    wild = np.arange(y.size).reshape(y.shape) == 12_345
    case = spoilt_audit(emulator, monkeypatch, p, y, lambda x: np.where(wild, value, x))
    assert "row 1543, channel 1" in case.summary


@pytest.mark.parametrize(("limit", "is_found"), [(step.LARGEST_SUM_BYTES, True), (0, False)])
def test_a_sum_over_all_tokens_is_checked_if_it_fits(
    emulator, monkeypatch, few, rng, limit, is_found
):
    monkeypatch.setattr(step, "SMALL_SUM_BYTES", 0)
    monkeypatch.setattr(step, "LARGEST_SUM_BYTES", limit)
    p = Program(emulator, "fast")
    dy, x = (emulator.tensor(spread(rng, (90, 16)), p.real) for _ in range(2))
    weight, dweight = (emulator.tensor(spread(rng, (16,)), FLOAT32) for _ in range(2))
    rms_norm_backward(p, dy, None, x, weight, 1e-6, dweight, True)
    assert bool(spoilt_audit(emulator, monkeypatch, p, dweight, lambda x: x * 1.01)) == is_found


@pytest.mark.parametrize("size", [1e-30, 3e-19, 1e-12, 1e25, np.inf, np.nan])
def test_gradients_at_the_ends_of_float32_raise_no_alarm(runtime, rng, size):
    p, grad = Program(runtime, "strict"), size * spread(rng, (8, 64)).astype(float)
    weight, m, v = (runtime.tensor(x * spread(rng, (8, 64)), FLOAT32) for x in (1, 0, 0))
    squares, loss, verdict = (runtime.tensor(x, FLOAT32) for x in ([1], [1], [0, 0]))
    settings = runtime.tensor(settings_of(AdamW(lr=1e-3, eps=1e-18), 1), FLOAT64)
    shared = settings, runtime.tensor([0], INT32), verdict
    factors = adamw_decide(p, squares, loss, *shared)
    given = runtime.tensor(grad, FLOAT32), runtime.tensor(np.ones((8, 2)), FLOAT32)
    adamw_update(p, AdamWState(weight, m, v, None), *given, *shared, factors)
    run_once(p, audit := Audit(None, ""))
    assert not audit.findings().case
    assert bool(audit.findings().unjudged) == (not size < 1e20)


def test_an_argument_that_only_the_reference_reads_keeps_its_memory(emulator):
    """Attention's backward takes only the lists that were made of MoBA's selection."""
    engine = KernelEngine(emulator, SMALL, no_weights(SMALL), "fast")
    program = engine.record(Job((2, 19), "gradients")).program
    index = [call.name for call in program.calls].index("attention_backward")
    assert _lives(program)[program.calls[index].arguments["pattern"].selected.buffer].last == index

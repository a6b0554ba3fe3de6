"""The faults that fuzzing has found, in the kernels and in the gate."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from gradgate.formats.native.trial import read_trial
from gradgate.gpu.graph.program import Program
from gradgate.gpu.graph.programs import run_once
from gradgate.gpu.ops.adamw import settings_of
from gradgate.gpu.ops.spans import SPANS
from gradgate.gpu.ops.wkv import WkvInputs, wkv_backward, wkv_forward
from gradgate.gpu.weights.trainable import TrainableStore
from gradgate.oracle.ops.unit_length import unit_length_forward
from gradgate.oracle.spec.batch import IGNORED
from gradgate.oracle.spec.optimizers import AdamW
from gradgate.oracle.spec.parameters import parameter_table
from gradgate.parity.compare import kinds
from gradgate.parity.fuzz.configs import model_inputs
from gradgate.parity.fuzz.subjects import run_trial
from gradgate.parity.fuzz.trial import Trial
from gradgate.parity.gate.cases import CASES, RWKV7
from gradgate.parity.gate.cases.model import ModelCase
from gradgate.parity.samples import as_family, document_positions, spread, uniform
from gradgate.parity.spec.strategies import Draw
from gradgate.parity.spec.subject import Uploads
from tests.parity_.trials import misses, simplest

each_precision = pytest.mark.parametrize("precision", ["strict", "fast"])


def wkv_inputs(rng, T, starts=()):
    x = {name: spread(rng, (T, 64)) for name in ("r", "k", "v", "dy")}
    key = unit_length_forward(spread(rng, (T, 64)))
    x |= {"w": uniform(rng, (T, 64), -2, -0.5), "a": -key, "b": key / 2}
    return x | {"positions": document_positions(1, T, [starts])}


@pytest.mark.parametrize(("N", "sharpness"), [(32, 2**14), (64, 2**17), (512, 2**17)])
def test_attentions_backward_sees_the_forwards_very_scores(runtime, rng, N, sharpness):
    qkv = spread(rng, (130, 3 * N))
    qkv[:, :N] *= sharpness
    inputs = {"qkv": qkv, "dy": spread(rng, (130, N)), "positions": document_positions(1, 130)}
    missed = misses(runtime, simplest("attention", N=N, **inputs))
    assert not [name for name in missed if name.endswith(".v")]  # dq and dk are all noise here


@each_precision
@pytest.mark.parametrize("N", [128, 512])
def test_a_lone_key_passes_no_gradient_to_q_or_k_however_large_its_value(
    runtime, rng, precision, N
):
    qkv = spread(rng, (1, 3 * N))
    qkv[:, 2 * N :] *= 2**20
    trial = simplest("attention", precision, N=N, qkv=qkv, dy=spread(rng, (1, N)))
    assert misses(runtime, trial) == []


def test_a_shifts_gradient_does_not_cancel_between_equal_rows(runtime, rng):
    dy = spread(rng, (1, 30, 64))
    dy[:, 0] *= 2**-20
    inputs = {
        "positions": document_positions(1, 30),
        "x": np.tile(spread(rng, (1, 64)), (30, 1)),
        "vectors": spread(rng, (3, 64)),
        "dvectors": spread(rng, (3, 64)),
    }
    assert misses(runtime, simplest("norm-shift", dy=dy, **inputs)) == []


def test_a_faint_gradient_of_the_decay_survives_a_tokens_own_term(runtime, rng):
    x = wkv_inputs(rng, 2)
    for name in ("v", "k"):
        x[name][0] *= 2**-10
    assert misses(runtime, Trial("wkv", "strict", x)) == []


def test_a_faint_states_decay_survives_the_chunks_own_terms(runtime, rng):
    x = wkv_inputs(rng, 16) | {"state": spread(rng, (1, 1, 64, 64)) * 2**-16}
    x["w"][1:] = -20
    assert misses(runtime, Trial("wkv", "strict", x)) == []


@each_precision
@pytest.mark.parametrize("span", SPANS)
def test_the_decay_has_no_gradient_without_a_state_or_after_the_last_target(
    runtime, rng, span, precision
):
    x, p = wkv_inputs(rng, 40, starts=(5, 16)) | {"span": span}, Program(runtime, precision)
    x["dy"][27:] = 0
    up = Uploads(p, x)
    inputs = WkvInputs(*map(up.real, WkvInputs._fields)), up.positions(), up.span()
    dw = wkv_backward(p, up.real("dy"), *inputs, wkv_forward(p, *inputs).saved).dw
    run_once(p)
    zero = ~runtime.download(dw).astype(np.float32).any(axis=1)
    assert np.flatnonzero(zero).tolist() == [0, 5, 16, *range(27, 40)]


def test_the_finite_differences_judge_keys_that_are_all_zero(emulator, rng):
    x = {name: spread(rng, (3, 64)) for name in ("r", "raw_w", "raw_a", "raw_v", "g", "dout")}
    x |= {"raw_k": np.zeros((3, 64)), "positions": document_positions(1, 3)}
    assert misses(emulator, simplest("gated-wkv", **x)) == []


@pytest.mark.parametrize("keys", [1, 0], ids=["more than there are", "no score but zero"])
def test_the_gate_judges_any_selection(emulator, rng, keys):
    qkv = spread(rng, (6, 192))
    qkv[:, 64:128] *= keys
    inputs = {"qkv": qkv, "dy": spread(rng, (6, 64)), "positions": document_positions(1, 6)}
    assert misses(emulator, simplest("moba", chunk=2, top_k=5 if keys else 1, **inputs)) == []


@each_precision
@pytest.mark.parametrize("subject", ["rwkv", "transformer", "lora"])
def test_the_gate_judges_a_step_without_a_target(emulator, subject, precision):
    trial = simplest(subject, precision, targets=np.array([[IGNORED]]))
    assert misses(emulator, trial) == []


@each_precision
def test_the_gate_takes_the_oracles_own_noise_for_zero(emulator, precision):
    """All values are equal, so attention passes nothing to q and k."""
    config = as_family(simplest("transformer").inputs["config"], "qwen2")
    inputs = model_inputs(Draw(lambda n: 0), config, 1, 5) | {"input_ids": np.zeros((1, 5), int)}
    missed = misses(emulator, simplest("transformer", precision, **inputs))
    assert [name for name in missed if "attention_backward" not in name] == []


@each_precision
def test_the_rounded_oracle_has_attentions_noise_where_no_gradient_is_left(emulator, precision):
    """With one token k has no gradient, and only k is adapted."""
    config = simplest("lora").inputs["config"]
    config = replace(config, lora=replace(config.lora, targets=("k",)))
    inputs = simplest("lora").inputs | model_inputs(Draw(lambda n: 0), config, 1, 1)
    assert run_trial(emulator, Trial("lora", precision, inputs)).failures == []


def test_the_rounded_oracle_loses_what_tells_two_tokens_apart_in_the_stream(emulator):
    """After the first norm they differ by a float32's last bits, which a token shift magnifies."""
    x = simplest("rwkv").inputs
    x |= model_inputs(Draw(lambda n: 0), x["config"], 1, 2)
    x["input_ids"] = np.array([[1, 0]])
    x["emb.weight"] *= 2.0**-30
    result = run_trial(emulator, Trial("rwkv", "strict", x))
    assert result.failures == []
    assert "blocks.0.att.x_w" in [check.name for check in result.groups[kinds.EXCUSED]]


def test_the_gate_judges_a_refused_update(emulator):
    settings = np.array(settings_of(AdamW(lr=0.01), trained=0))
    assert misses(emulator, simplest("adamw", settings=settings)) == []


def test_the_gate_judges_a_rotation_without_norms_or_biases(emulator):
    trial = simplest("rotary")
    assert not {"bias", "q_norm"} & trial.inputs.keys()
    assert misses(emulator, trial) == []


def equal_logits():
    """Every row of the head is the same, so the logits' gradients cancel in it."""
    x = simplest("lora").inputs
    x |= model_inputs(Draw(lambda n: 0), replace(x["config"], vocab_size=9, tied=True), 1, 1)
    (name,) = (name for name in x if name.endswith("embed_tokens.weight"))
    return Trial("lora", "strict", x | {name: np.tile(x[name][:1], (9, 1))})


def target_in_a_later_document():
    """The state reaches only the first, which shares a chunk of WKV with the second."""
    config = replace(simplest("rwkv").inputs["config"], rwkv_blocks=2, train_only="state")
    x = simplest("rwkv").inputs | model_inputs(Draw(lambda n: 0), config, 1, 8)
    x["positions"], x["targets"] = document_positions(1, 8, [[4]]), np.array([[IGNORED] * 7 + [1]])
    return Trial("rwkv-tuned", "strict", x)


@pytest.mark.parametrize("trial", [equal_logits, target_in_a_later_document])
def test_where_all_that_is_trained_has_no_gradient_rounding_passes_and_a_leak_does_not(
    emulator, monkeypatch, trial
):
    assert run_trial(emulator, trial()).failures == []
    read = TrainableStore.grads
    monkeypatch.setattr(
        TrainableStore, "grads", lambda *a: {n: x + 1e-5 for n, x in read(*a).items()}
    )
    assert run_trial(emulator, trial()).failures != []


def test_the_gate_judges_a_gradient_whose_squares_float32_cannot_hold(runtime):
    x = simplest("adamw").inputs
    faint = {"grad": np.float32(3e-23) * np.sign(x["grad"])}
    assert run_trial(runtime, Trial("adamw", "strict", x | faint)).failures == []


KEYS = "model.layers.0.self_attn.k_proj.weight"


def test_a_gradient_that_rounding_wipes_out_is_excused(emulator):
    """Scores near 1e4 leave the keys a gradient of 2e-14, and in bfloat16 none."""
    result = run_trial(emulator, read_trial(Path(__file__).with_name("one-winner.h5")))
    assert result.failures == []
    assert [(check.name, check.error) for check in result.groups[kinds.EXCUSED]] == [(KEYS, 1)]


def test_a_gradient_that_is_simply_lost_is_not_excused(emulator, monkeypatch):
    x = simplest("transformer").inputs
    trial = Trial("transformer", "fast", x | model_inputs(Draw(lambda n: 0), x["config"], 1, 8))
    assert misses(emulator, trial) == []
    read = TrainableStore.grads
    monkeypatch.setattr(TrainableStore, "grads", lambda *a: read(*a) | {KEYS: 0 * read(*a)[KEYS]})
    assert [(check.name, check.error) for _, check in run_trial(emulator, trial).failures] == [
        (KEYS, 1)
    ]


def test_the_cosine_allows_for_a_slope_that_comes_from_a_stored_tanh(emulator):
    """Near ±1, bfloat16 leaves little of 1 - y². With a rank of 1, nothing averages that out."""
    config = replace(RWKV7, low_rank=RWKV7.low_rank._replace(w=1))
    vectors = {"ln1.weight": 1, "ln1.bias": 1, "att.w1": 3.2 / config.width}
    table = parameter_table(config)
    weights = {
        f"blocks.0.{n}": np.full(table[f"blocks.0.{n}"].shape, x) for n, x in vectors.items()
    }
    case = ModelCase("saturated", config, B=1, T=9, weights=weights)
    assert case.run(emulator, "fast").failures == []


@pytest.mark.slow
@pytest.mark.parametrize(("name", "seed"), [("rwkvx-masked", 17), ("rwkvx-lora", 5)])
def test_an_ill_conditioned_batch_raises_no_false_alarm(emulator, name, seed):
    assert CASES[name].run(emulator, "fast", seed).failures == []

"""The oracle's Muon. tests/crosscheck compares it with PyTorch's."""

from dataclasses import replace

import numpy as np
import pytest

from gradgate.oracle.engine import OracleEngine
from gradgate.oracle.optimizers.muon import muon_update, orthogonalize
from gradgate.oracle.spec.batch import Batch
from gradgate.oracle.spec.lora import Lora
from gradgate.oracle.spec.optimizers import AdamW, Muon
from gradgate.oracle.spec.parameters import trainable_table
from gradgate.parity.gate.cases.whole_models import PHI3, QWEN3_5
from gradgate.parity.ops.muon import orthogonalize_rounded
from gradgate.parity.samples import as_family
from gradgate.parity.spec.rounding import exact
from tests.gradgate_.models import LLAMA, RWKV7, RWKVX, random_weights


@pytest.mark.parametrize("shape", [(24, 70), (70, 24), (1, 9)])
def test_it_keeps_the_singular_vectors_and_evens_out_the_values(rng, shape):
    u, _, vt = np.linalg.svd(rng.normal(size=shape), full_matrices=False)
    x = u * np.geomspace(1e3, 10, min(shape)) @ vt
    values = u.T @ orthogonalize(x) @ vt.T
    assert np.allclose(values, np.diag(values.diagonal()), atol=1e-12)
    assert 0.68 < values.diagonal().min() <= values.diagonal().max() < 1.21
    assert np.allclose(orthogonalize_rounded(x, exact), orthogonalize(x), rtol=0, atol=1e-12)


def test_a_step_has_about_the_same_size_at_any_shape(rng):
    for shape in ((64, 64), (8, 512), (256, 64)):
        zeros = np.zeros(shape)
        weight, _ = muon_update(zeros, rng.normal(size=shape), zeros, Muon(lr=1))
        assert 0.7 < weight.std() / Muon.rms < 1.2


def test_without_a_gradient_a_matrix_only_decays():
    zeros, muon = np.zeros((3, 5)), Muon(lr=0.5, weight_decay=0.5)
    assert (muon_update(zeros + 1, zeros, zeros, muon)[0] == 0.75).all()


def test_which_parameters_it_takes():
    def kinds(config):
        return {name.removesuffix(".weight").rpartition(".")[2] for name in Muon.matrices(config)}

    assert kinds(LLAMA) == {f"{x}_proj" for x in ("q", "k", "v", "o", "gate", "up", "down")}
    assert kinds(RWKVX) == {"receptance", "key", "value", "output"}
    assert kinds(replace(LLAMA, lora=Lora(2, tokens=(1,)))) == {"lora_A", "lora_B"}
    assert not kinds(replace(RWKV7, train_only="state")) | AdamW.matrices(LLAMA).keys()
    assert all(x.startswith("moba.") for x in Muon.matrices(replace(RWKVX, train_only="attention")))
    assert "conv1d" not in kinds(QWEN3_5)
    assert len(Muon.matrices(QWEN3_5)["model.layers.0.linear_attn.in_proj_qkv.weight"]) == 3


def stepped(config, weights, optimizer):
    engine = OracleEngine(config, weights, "strict", optimizer=type(optimizer))
    ids = np.random.default_rng(0).integers(config.vocab_size, size=(2, 2, 9))
    assert engine.step([Batch.of(config.vocab_size, *ids)], optimizer).applied
    return engine


def test_all_else_moves_as_with_adamw():
    muon, adamw = (stepped(RWKVX, random_weights(RWKVX), x(lr=0.01)) for x in (Muon, AdamW))
    same = {name for name, w in muon.weights().items() if (w == adamw.weights()[name]).all()}
    assert same == trainable_table(RWKVX).keys() - Muon.matrices(RWKVX).keys()
    assert same == muon.optimizer_state().moments["v"].keys()


def test_fused_matrices_train_as_separate_ones():
    apart = as_family(PHI3, "llama")
    weights = random_weights(apart)

    def fuse(tensors):
        fused = dict(tensors)
        for linear in (x for x in PHI3.linears if x.parts):
            parts = "qkv" if linear.target == "qkv" else ("gate", "up")
            names = (linear.weight.replace(linear.target, part) for part in parts)
            fused[linear.weight] = np.vstack([fused.pop(name) for name in names])
        return fused

    expected = fuse(stepped(apart, weights, Muon(lr=0.01)).weights())
    for name, weight in stepped(PHI3, fuse(weights), Muon(lr=0.01)).weights().items():
        assert np.allclose(weight, expected[name], rtol=0, atol=1e-9), name


def test_an_engine_refuses_another_optimisers_settings():
    with pytest.raises(TypeError, match="steps with AdamW"):
        OracleEngine(LLAMA, random_weights(LLAMA), "strict").step([], Muon(lr=1))

"""The oracle's Muon against torch.optim.Muon, with torch.optim.AdamW for the other parameters."""

import numpy as np
import pytest
import torch

from gradgate.oracle.engine import OracleEngine
from gradgate.oracle.optimizers.muon import orthogonalize
from gradgate.oracle.spec.batch import Batch
from gradgate.oracle.spec.optimizers import Muon
from gradgate.oracle.spec.parameters import trainable_table
from gradgate.parity.compare import bounds
from gradgate.parity.compare.metric import to_bfloat16
from gradgate.parity.ops.muon import orthogonalize_rounded
from tests.gradgate_.models import QWEN3, RWKVX, random_weights

MUON = Muon(lr=1e-2, eps=1e-8, weight_decay=0.1)


def worst_step_error(config):
    """Of any tensor in four steps on the oracle's gradients, relative to its step's length."""
    rng, table, matrices = np.random.default_rng(0), trainable_table(config), Muon.matrices(config)
    engine = OracleEngine(config, random_weights(config), "strict", optimizer=Muon)
    tensors = {name: torch.tensor(weight) for name, weight in engine.weights().items()}

    def groups(names, longer=1):
        return [
            {
                "params": [tensors[name]],
                "lr": MUON.lr * table[name].lr_scale * longer,
                "weight_decay": MUON.weight_decay * table[name].decays / longer,
            }
            for name in names
        ]

    optimizers = (
        torch.optim.Muon(groups(matrices, longer=2), adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(
            groups(table.keys() - matrices), betas=(MUON.beta1, MUON.beta2), eps=MUON.eps
        ),
    )
    errors = []
    for _ in range(4):
        batch = Batch.of(config.vocab_size, *rng.integers(config.vocab_size, size=(2, 8, 48)))
        before = engine.weights()
        for name, grad in engine.loss_and_grads(batch)[1].items():
            tensors[name].copy_(torch.tensor(before[name])).grad = torch.tensor(grad)
        torch.nn.utils.clip_grad_norm_(tensors.values(), MUON.max_grad_norm)
        for optimizer in optimizers:
            optimizer.step()
        engine.step([batch], MUON)
        errors += [
            np.linalg.norm(tensors[name].numpy() - after) / np.linalg.norm(after - before[name])
            for name, after in engine.weights().items()
        ]
    print(f"{config.title}: {max(errors):.1e}")
    return max(errors)


@pytest.mark.parametrize("config", [QWEN3, RWKVX], ids=["qwen3", "rwkvx"])
def test_it_is_pytorchs_muon_once_that_does_not_round(config, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
    assert worst_step_error(config) < 1e-9


@pytest.mark.parametrize("shape", [(128, 128), (384, 96), (8, 256)])
def test_the_kernels_way_of_rounding_errs_like_pytorchs(shape):
    """The gradient's singular values fall off, as a real one's do."""
    u, _, vt = np.linalg.svd(np.random.default_rng(0).normal(size=shape), full_matrices=False)
    grad = u / np.arange(1, len(vt) + 1) @ vt
    weight = torch.zeros(shape, dtype=torch.float64)
    weight.grad = torch.tensor(grad)
    torch.optim.Muon([weight], lr=1, adjust_lr_fn="match_rms_adamw").step()
    results = -weight.numpy() / (0.2 * max(shape) ** 0.5), orthogonalize_rounded(grad, to_bfloat16)
    theirs, ours = (np.linalg.norm(x - orthogonalize(grad)) for x in results)
    print(f"{shape}: {ours / theirs:.2f} times PyTorch's error")
    assert ours < bounds.MARGIN * theirs

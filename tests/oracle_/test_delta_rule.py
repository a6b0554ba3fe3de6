"""The gated delta rule, and the ops round it in Gated DeltaNet."""

from functools import partial

import numpy as np
import pytest

from gradgate.oracle.ops.delta_gates import delta_gates_backward, delta_gates_forward
from gradgate.oracle.ops.delta_rule import delta_rule_backward, delta_rule_forward
from gradgate.oracle.ops.l2_norm import l2_norm_backward, l2_norm_forward
from gradgate.oracle.ops.short_conv import short_conv_backward, short_conv_forward
from gradgate.oracle.ops.wkv import wkv_forward
from tests.oracle_.finite_differences import check_gradients
from tests.oracle_.samples import error, normal, packed

POSITIONS = packed([2, 7], [9])
B, T, H, N = *POSITIONS.shape, 3, 5


def rule_inputs(rng, M=N):
    x = normal(rng, q=(B, T, H, N), k=(B, T, H, N), v=(B, T, H, M))
    x["k"] = l2_norm_forward(x["k"])
    gates = {"beta": rng.uniform(0, 1, (B, T, H)), "g": -rng.uniform(0, 2, (B, T, H))}
    return x | gates | normal(rng, state=(B, H, M, N))


def test_the_rules_gradients_with_values_of_another_size(rng):
    inputs = rule_inputs(rng, M=4)

    def forward(**x):
        y, states = delta_rule_forward(**x, positions=POSITIONS)
        return y, states[-1]

    _, states = delta_rule_forward(**inputs, positions=POSITIONS)
    *others, _ = inputs.values()
    check_gradients(forward, lambda *d: delta_rule_backward(*d, states, *others, POSITIONS), inputs)


def test_the_rule_is_wkv_with_one_decay_for_a_head(rng):
    q, k, v, beta, g, state = rule_inputs(rng).values()
    y, states = delta_rule_forward(q, k, v, beta, g, state, POSITIONS)
    beta, g = beta[..., None], np.broadcast_to(g[..., None], k.shape)
    erase = -np.exp(g) * k
    same = wkv_forward(q / N**0.5, np.log(-g), beta * k, v, erase, beta * k, state, POSITIONS)
    assert error(y, same[0]) < 1e-12 and error(states, same[1]) < 1e-12


@pytest.mark.filterwarnings("error")
def test_a_log_decay_of_minus_100_is_like_a_new_document(rng):
    x, one_document = rule_inputs(rng), packed([9], [9])
    x["g"][0, 2] = -100
    wiped, separate = (
        delta_rule_forward(**x, positions=own)[0] for own in (one_document, POSITIONS)
    )
    assert error(wiped, separate) < 1e-15


def test_the_convolutions_gradients(rng):
    inputs = normal(rng, x=(B, T, 6), weight=(6, 1, 4))
    forward = partial(short_conv_forward, positions=POSITIONS)
    check_gradients(forward, partial(short_conv_backward, **inputs, positions=POSITIONS), inputs)


def test_a_documents_first_tokens_see_nothing_of_the_one_before():
    x, weight = np.arange(1.0, 10).reshape(1, 9, 1), np.array([[[1000.0, 100, 10, 1]]])
    y = short_conv_forward(x, weight, packed([4, 5]))
    assert y.ravel().tolist() == [1, 12, 123, 1234, 5, 56, 567, 5678, 6789]


def test_the_gates_gradients(rng):
    inputs = normal(rng, b=(B, T, H), a=(B, T, H), a_log=(H,), dt_bias=(H,))
    check_gradients(delta_gates_forward, partial(delta_gates_backward, **inputs), inputs)


@pytest.mark.parametrize("size", [1, 1e-3])
def test_the_l2_norms_gradient(rng, size):
    inputs = {"x": size * rng.normal(size=(B, T, N))}
    check_gradients(l2_norm_forward, partial(l2_norm_backward, **inputs), inputs)

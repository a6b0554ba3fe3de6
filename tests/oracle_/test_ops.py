"""The ops that look at one token at a time, or at its predecessor."""

from functools import partial

import numpy as np
import pytest

from gradgate.oracle.ops.activations import ACTIVATIONS, sigmoid_forward
from gradgate.oracle.ops.bonus import bonus_backward, bonus_forward
from gradgate.oracle.ops.embedding import embedding_backward, embedding_forward
from gradgate.oracle.ops.hooks import substituted
from gradgate.oracle.ops.layer_norm import layer_norm_backward, layer_norm_forward
from gradgate.oracle.ops.linear import linear_backward, linear_forward, matmul
from gradgate.oracle.ops.lora import lora_backward, lora_forward
from gradgate.oracle.ops.low_rank import low_rank_backward, low_rank_forward
from gradgate.oracle.ops.rms_norm import rms_norm_backward, rms_norm_forward
from gradgate.oracle.ops.soft_cap import soft_cap_backward, soft_cap_forward
from gradgate.oracle.ops.soft_clamp import soft_clamp_backward, soft_clamp_forward
from gradgate.oracle.ops.swiglu import swiglu_backward, swiglu_forward
from gradgate.oracle.ops.token_shift import token_shift_backward, token_shift_forward
from gradgate.oracle.ops.unit_length import SHORTEST, unit_length_backward, unit_length_forward
from gradgate.oracle.ops.value_blend import value_blend_backward, value_blend_forward
from tests.oracle_.finite_differences import TOLERANCE, check_gradients
from tests.oracle_.samples import error, normal, packed

C, H, N = 70, 3, 5


@pytest.fixture(params=[(1, 1), (2, 17)], ids=["one-token", "ragged"])
def tokens(request):
    """(B,T)."""
    return request.param


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activation_gradient(rng, tokens, name):
    forward, backward = ACTIVATIONS[name]
    inputs = normal(rng, x=(*tokens, C))
    check_gradients(forward, partial(backward, y=forward(**inputs)), inputs)


def test_soft_clamp_gradient(rng, tokens):
    inputs = normal(rng, u=(*tokens, C))
    check_gradients(soft_clamp_forward, partial(soft_clamp_backward, **inputs), inputs)


@pytest.mark.filterwarnings("error")
def test_sigmoid_and_soft_clamp_saturate_without_overflow():
    x = np.array([-1e4, 0, 1e4], np.float32)
    assert sigmoid_forward(x).tolist() == [0, 0.5, 1]
    assert soft_clamp_forward(x) == pytest.approx([-1e4 - 0.5, -np.log(2) - 0.5, -0.5])
    assert soft_clamp_backward(np.ones(3), x).tolist() == [1, 0.5, 0]


def test_embedding_gradient(rng, tokens):
    V = 7  # fewer than the ragged case's tokens, so some repeat
    ids = rng.integers(V, size=tokens)
    backward = partial(embedding_backward, ids=ids, vocab_size=V)
    check_gradients(partial(embedding_forward, ids), backward, normal(rng, table=(V, C)))


def test_linear_gradients(rng, tokens):
    inputs = normal(rng, x=(*tokens, C), weight=(9, C))
    check_gradients(linear_forward, partial(linear_backward, **inputs), inputs)


def test_a_substitute_holds_only_within_its_block():
    x, weight = np.array([[2.5, 5.0]]), np.array([[3.9, 1.0]])
    with substituted({matmul: lambda a, b: np.floor(a) @ np.floor(b)}):
        assert linear_forward(x, weight).item() == 2 * 3 + 5 * 1
    assert linear_forward(x, weight).item() == pytest.approx(14.75)


@pytest.mark.parametrize("activation", ["identity", "sigmoid", "tanh"])
def test_low_rank_gradients(rng, tokens, activation):
    inputs = normal(rng, x=(*tokens, C), down=(C, 6), up=(6, C))
    inputs["down"] /= np.sqrt(C)
    forward = partial(low_rank_forward, activation=activation)
    _, hidden = forward(**inputs)
    backward = partial(low_rank_backward, hidden=hidden, activation=activation, **inputs)
    check_gradients(lambda **inputs: forward(**inputs)[0], backward, inputs)


@pytest.mark.parametrize("channels", [(C,), (H, N)], ids=["whole", "per-head"])
@pytest.mark.parametrize("eps", [1e-5, 0.5])
def test_layer_norm_gradients(rng, tokens, channels, eps):
    inputs = normal(rng, x=(*tokens, *channels), weight=channels, bias=channels)
    backward = partial(layer_norm_backward, x=inputs["x"], weight=inputs["weight"], eps=eps)
    check_gradients(partial(layer_norm_forward, eps=eps), backward, inputs)


@pytest.mark.parametrize("channels", [(C,), (H, N)], ids=["whole", "per-head"])
@pytest.mark.parametrize("eps", [1e-6, 0.5])
def test_rms_norm_gradients(rng, tokens, channels, eps):
    inputs = normal(rng, x=(*tokens, *channels), weight=channels[-1])
    backward = partial(rms_norm_backward, eps=eps, **inputs)
    check_gradients(partial(rms_norm_forward, eps=eps), backward, inputs)


def test_rms_norm_adds_eps_under_the_root():
    x, weight = np.array([[1.0, -7], [0, 0]]), np.array([6.0, 12])
    assert rms_norm_forward(x, weight, eps=11) == pytest.approx(np.array([[1, -14], [0, 0]]))


def test_swiglu_gradients(rng, tokens):
    inputs = normal(rng, gate=(*tokens, C), up=(*tokens, C))
    check_gradients(swiglu_forward, partial(swiglu_backward, **inputs), inputs)


@pytest.mark.filterwarnings("error")
def test_swiglu_saturates_without_overflow():
    gate, up = np.array([-1e4, 0, 1e4], np.float32), np.full(3, 2, np.float32)
    assert swiglu_forward(gate, up).tolist() == [0, 0, 2e4]
    assert swiglu_backward(np.ones_like(up), gate, up)[0].tolist() == [0, 1, 2]


def test_lora_gradients(rng, tokens):
    inputs = normal(rng, x=(*tokens, C), a=(4, C), b=(9, 4))
    backward = partial(lora_backward, scale=1.7, **inputs)
    check_gradients(partial(lora_forward, scale=1.7), backward, inputs)


def test_unit_length_gradient(rng, tokens):
    inputs = normal(rng, x=(*tokens, H, N))
    check_gradients(unit_length_forward, partial(unit_length_backward, **inputs), inputs)


@pytest.mark.parametrize("length", [0, SHORTEST / 2])
def test_unit_length_gradient_where_the_key_is_all_but_zero(rng, length):
    x, dy = length * unit_length_forward(rng.normal(size=N)), rng.normal(size=N)
    step = SHORTEST / 100
    change = unit_length_forward(x + step * np.eye(N)) - unit_length_forward(x - step * np.eye(N))
    assert error(unit_length_backward(dy, x), change @ dy / (2 * step)) < TOLERANCE
    assert np.linalg.norm(unit_length_forward(x)) == pytest.approx(length / SHORTEST)


def test_bonus_gradients(rng, tokens):
    heads = (*tokens, H, N)
    inputs = normal(rng, r=heads, k=heads, v=heads, r_k=(H, N))
    check_gradients(bonus_forward, partial(bonus_backward, **inputs), inputs)


def test_value_blend_gradients(rng, tokens):
    shape = (*tokens, C)
    inputs = normal(rng, v=shape, v_first=shape, gate=shape, bias=(1, 1, C))
    check_gradients(value_blend_forward, partial(value_blend_backward, **inputs), inputs)


def test_token_shift_gradients(rng, positions):
    inputs = normal(rng, x=(*positions.shape, C), mix=(1, 1, C))
    backward = partial(token_shift_backward, positions=positions, **inputs)
    check_gradients(partial(token_shift_forward, positions=positions), backward, inputs)


def test_token_shift_restarts_with_each_document():
    x = np.array([4.0, 8, 12, 16, 20]).reshape(1, 5, 1)
    y = token_shift_forward(x, np.full((1, 1, 1), 0.25), packed([3, 2]))
    assert y.ravel().tolist() == [3, 7, 11, 12, 19]


@pytest.mark.parametrize("activation", ["gelu_tanh", "sigmoid"])
def test_the_gradients_of_swiglus_variants(rng, tokens, activation):
    inputs = normal(rng, gate=(*tokens, C), up=(*tokens, C))
    forward = partial(swiglu_forward, activation=activation)
    check_gradients(forward, partial(swiglu_backward, **inputs, activation=activation), inputs)


def test_geglu_takes_the_tanh_approximation():
    x = np.linspace(-4, 4, 17)
    gelu = x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)))
    assert error(swiglu_forward(x, 1, "gelu_tanh"), gelu) < 1e-14


def test_soft_cap_gradient(rng, tokens):
    inputs, forward = normal(rng, x=(*tokens, C)), partial(soft_cap_forward, cap=1.5)
    check_gradients(forward, partial(soft_cap_backward, y=forward(**inputs), cap=1.5), inputs)

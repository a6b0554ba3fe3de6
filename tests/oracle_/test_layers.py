"""The layers' wiring: every input and every weight, each by itself."""

from dataclasses import replace

import numpy as np
import pytest

from gradgate.oracle.rwkv.channel_mix import channel_mix_backward, channel_mix_forward
from gradgate.oracle.rwkv.gates import Gated, Raw, gates_backward, gates_forward
from gradgate.oracle.rwkv.readout import readout_backward, readout_forward
from gradgate.oracle.rwkv.self_attention import self_attention_backward, self_attention_forward
from gradgate.oracle.rwkv.time_mix import time_mix_backward, time_mix_forward
from gradgate.oracle.spec.config import HEAD_SIZE
from tests.oracle_.finite_differences import check_gradients
from tests.oracle_.samples import CONFIG, normal, packed, random_weights

C, H, N = CONFIG.width, CONFIG.heads, HEAD_SIZE

# A lone token finds an empty state, so how the state decays and is erased does not matter.
IDLE_WITHOUT_A_PAST = {"x_w", "w0", "w1", "w2", "k_k"}


def layer_weights(rng, prefix):
    weights = random_weights(rng, CONFIG)
    return {name.removeprefix(prefix): w for name, w in weights.items() if name.startswith(prefix)}


def test_gates(rng):
    raw = normal(rng, k=(2, 3, C), w=(2, 3, C), a=(2, 3, C))
    p = normal(rng, **dict.fromkeys(["w0", "a0", "k_k", "k_a"], (1, 1, C)))

    def backward(*dgated):
        draw, grads = gates_backward(Gated(*dgated), Raw(**raw), p)
        return draw._asdict() | grads

    check_gradients(lambda k, w, a, **p: gates_forward(Raw(k, w, a), p), backward, raw | p)


def test_readout(rng):
    inputs = normal(rng, **dict.fromkeys("yrkvg", (2, 3, H, N)))
    p = normal(rng, **{"ln_x.weight": C, "ln_x.bias": C, "r_k": (H, N)})

    def forward(y, r, k, v, g, **p):
        return readout_forward(y, r, k, v, g, p)

    def backward(dout):
        *dinputs, grads = readout_backward(dout, **inputs, p=p)
        return dict(zip(inputs, dinputs, strict=True)) | grads

    check_gradients(forward, backward, inputs | p)


def test_channel_mix(rng, positions):
    x, p = rng.normal(size=(*positions.shape, C)), layer_weights(rng, "moba.0.ffn.")

    def forward(x, **p):
        return channel_mix_forward(x, positions, p)[0]

    def backward(dy):
        dx, grads = channel_mix_backward(dy, channel_mix_forward(x, positions, p)[1], p)
        return {"x": dx} | grads

    check_gradients(forward, backward, {"x": x} | p)


@pytest.mark.parametrize("top_k", [0, 1])
def test_self_attention(rng, positions, top_k):
    x, p = rng.normal(size=(*positions.shape, C)), layer_weights(rng, "moba.0.att.")
    config = replace(CONFIG, top_k=top_k)

    def forward(x, **p):
        return self_attention_forward(x, positions, p, config)[0]

    def backward(dy):
        _, saved = self_attention_forward(x, positions, p, config)
        dx, grads = self_attention_backward(dy, saved, p)
        return {"x": dx} | grads

    zero = {"receptance.weight", "key.weight"} if positions.shape[1] == 1 else set()
    check_gradients(forward, backward, {"x": x} | p, zero)


def test_first_time_mix_also_takes_the_gradient_of_the_value_it_hands_on(rng, positions):
    x, p = rng.normal(size=(*positions.shape, C)), layer_weights(rng, "rwkv.blocks.0.att.")

    def forward(x, **p):
        y, saved = time_mix_forward(x, None, positions, p)
        return y, saved.full["v"]

    def backward(dy, dv_first):
        _, saved = time_mix_forward(x, None, positions, p)
        dx, _, grads = time_mix_backward(dy, dv_first, saved, p)
        return {"x": dx} | grads

    zero = IDLE_WITHOUT_A_PAST if positions.shape[1] == 1 else set()
    check_gradients(forward, backward, {"x": x} | p, zero, directions=1)


def test_later_time_mix_adds_to_the_gradient_of_the_first_value(rng, positions):
    x, v_first = rng.normal(size=(2, *positions.shape, C))
    p = layer_weights(rng, "rwkv.blocks.1.att.")

    def forward(x, v_first, **p):
        return time_mix_forward(x, v_first, positions, p)[0], v_first

    def backward(dy, dv_first):
        _, saved = time_mix_forward(x, v_first, positions, p)
        dx, dv_first, grads = time_mix_backward(dy, dv_first, saved, p)
        return {"x": dx, "v_first": dv_first} | grads

    zero = IDLE_WITHOUT_A_PAST if positions.shape[1] == 1 else set()
    check_gradients(forward, backward, {"x": x, "v_first": v_first} | p, zero, directions=1)


@pytest.mark.filterwarnings("error")
def test_time_mix_stays_finite_when_a_head_has_zero_keys(rng):
    x, p = rng.normal(size=(1, 5, C)), layer_weights(rng, "rwkv.blocks.0.att.")
    p["key.weight"][:N] = 0
    y, saved = time_mix_forward(x, None, packed([5]), p)
    dx, _, grads = time_mix_backward(rng.normal(size=y.shape), 0 * x, saved, p)
    assert not saved.states[:, :, 0].any()
    assert all(np.isfinite(tensor).all() for tensor in (y, dx, *grads.values()))

"""The blocks' wiring: every input and every weight, each by itself."""

from dataclasses import replace

import numpy as np
import pytest

from gradgate.oracle.blocks import BLOCKS
from gradgate.oracle.blocks.context import Context
from gradgate.oracle.blocks.modules import Modules
from gradgate.oracle.ops.gates import Gated, Raw, gates_backward, gates_forward
from gradgate.oracle.ops.readout import readout_backward, readout_forward
from gradgate.oracle.spec.layers import HEAD_SIZE, Attention, ChannelMix, TimeMix
from tests.oracle_.finite_differences import check_gradients
from tests.oracle_.samples import CONFIG, normal, packed, random_weights

C, H, N = CONFIG.width, CONFIG.width // HEAD_SIZE, HEAD_SIZE

# A lone token finds an empty state, so how the state decays and is erased does not matter.
IDLE_WITHOUT_A_PAST = {"x_w", "w0", "w1", "w2", "k_k"}


def passes(spec, weights, positions, config=CONFIG):
    """The block's forward and backward, with the value that the time-mixes share."""
    block = BLOCKS[type(spec)]

    def forward(x, v_first=None, **own):
        m, context = Modules(config, weights | own), Context(positions, v_first=v_first)
        y, saved = block.forward(x, spec, m, context)
        return y, saved, m, context

    def backward(dy, dv_first=0.0, **inputs):
        _, saved, m, context = forward(**inputs)
        context.dv_first = dv_first
        dx = block.backward(dy, saved, spec, m, context)
        return {"x": dx, "v_first": context.dv_first} | m.grads

    return forward, backward


def check_block(rng, spec, positions, zero=(), **options):
    """A time-mix also returns the first value, and a later one takes it."""
    weights = random_weights(rng, CONFIG)
    x, v_first = rng.normal(size=(2, *positions.shape, C))
    inputs = {"x": x} | {name: weights[name] for name in spec.shapes}
    shares = isinstance(spec, TimeMix)
    if shares and not spec.first:
        inputs["v_first"] = v_first
    run, run_backward = passes(spec, weights, positions)

    def forward(**inputs):
        y, _, _, context = run(**inputs)
        return (y, context.v_first) if shares else y

    def backward(*doutputs):
        grads = run_backward(*doutputs, **inputs)
        return {name: grads[name] for name in inputs}

    zeros = {name for name in inputs if positions.shape[1] == 1 and name.endswith(tuple(zero))}
    check_gradients(forward, backward, inputs, zeros, **options)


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
    check_block(rng, CONFIG.mixers(ChannelMix)[-1], positions)


@pytest.mark.parametrize("top_k", [0, 1])
def test_attention(rng, positions, top_k):
    spec = replace(CONFIG.mixers(Attention)[0], top_k=top_k)
    check_block(rng, spec, positions, zero=("receptance.weight", "key.weight"))


@pytest.mark.parametrize("number", [0, 1], ids=["hands it on", "blends it in"])
def test_time_mix_with_the_gradient_of_the_first_value(rng, positions, number):
    check_block(rng, CONFIG.mixers(TimeMix)[number], positions, IDLE_WITHOUT_A_PAST, directions=1)


@pytest.mark.filterwarnings("error")
def test_time_mix_stays_finite_when_a_head_has_zero_keys(rng):
    spec, weights = CONFIG.mixers(TimeMix)[0], random_weights(rng, CONFIG)
    weights[spec.k.weight][:N] = 0
    x, dy = rng.normal(size=(2, 1, 5, C))
    forward, backward = passes(spec, weights, packed([5]))
    y, saved, _, _ = forward(x)
    assert not saved.states[:, :, 0].any()
    assert all(np.isfinite(tensor).all() for tensor in (y, *backward(dy, x=x).values()))

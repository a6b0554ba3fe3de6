from functools import partial

import numpy as np

from gradgate.oracle.ops.wkv import wkv_backward, wkv_forward
from tests.oracle_.finite_differences import check_gradients
from tests.oracle_.samples import error, packed, wkv_inputs, worst_error

NAMES = ("r", "w", "k", "v", "a", "b", "state")


def run(positions, **inputs):
    """-> y, final state."""
    y, states = wkv_forward(**inputs, positions=positions)
    return y, states[-1]


def gradients(dy, dstate, positions, state, **sequences):
    _, states = wkv_forward(**sequences, state=state, positions=positions)
    grads = wkv_backward(dy, dstate, states, **sequences, positions=positions)
    return dict(zip(NAMES, grads, strict=True))


def segment(inputs, time, state):
    return {name: inputs[name][:, time] for name in NAMES[:-1]} | {"state": state}


def test_gradients_with_an_initial_state_and_a_final_state_gradient(rng, positions):
    inputs = wkv_inputs(rng, *positions.shape)
    backward = partial(gradients, positions=positions, **inputs)
    check_gradients(partial(run, positions), backward, inputs)


def test_gradients_with_zero_keys(rng):
    positions, inputs = packed([7]), wkv_inputs(rng, B=1, T=7)
    for key in "kab":
        inputs[key][:, 2:5] = 0
    backward = partial(gradients, positions=positions, **inputs)
    check_gradients(partial(run, positions), backward, inputs)


def test_two_segments_with_a_carried_state_equal_one_pass(rng):
    inputs, whole, half = wkv_inputs(rng, B=1, T=64), packed([64]), packed([32])
    y, final = run(whole, **inputs)
    first = segment(inputs, slice(32), inputs["state"])
    y_first, carried = run(half, **first)
    second = segment(inputs, slice(32, 64), carried)
    y_second, final_second = run(half, **second)
    assert error(np.hstack([y_first, y_second]), y) < 1e-14
    assert error(final_second, final) < 1e-14

    dy, dfinal = rng.normal(size=y.shape), rng.normal(size=final.shape)
    late = gradients(dy[:, 32:], dfinal, half, **second)
    early = gradients(dy[:, :32], late["state"], half, **first)
    joined = early | {name: np.hstack([early[name], late[name]]) for name in NAMES[:-1]}
    assert worst_error(joined, gradients(dy, dfinal, whole, **inputs)) < 1e-14


def test_a_later_document_starts_from_a_zero_state(rng):
    inputs = wkv_inputs(rng, B=1, T=9)
    y, final = run(packed([4, 5]), **inputs)
    y_alone, final_alone = run(packed([5]), **segment(inputs, slice(4, 9), 0 * inputs["state"]))
    assert error(y[:, 4:], y_alone) < 1e-14
    assert error(final, final_alone) < 1e-14


def test_float32_survives_the_strongest_decay_then_the_weakest(rng):
    positions, exact = packed([300]), wkv_inputs(rng, B=1, T=300)
    exact["w"][:, :256], exact["w"][:, 256:] = -0.5, -30
    exact |= {"dy": rng.normal(size=exact["v"].shape), "dstate": exact["state"].mT}
    single = {name: x.astype(np.float32) for name, x in exact.items()}
    grads = gradients(**single, positions=positions)
    assert {grad.dtype for grad in grads.values()} == {np.dtype(np.float32)}
    assert worst_error(grads, gradients(**exact, positions=positions)) < 1e-5

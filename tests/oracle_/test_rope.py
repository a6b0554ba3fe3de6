from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from gradgate.oracle.ops.rope import rope_backward, rope_forward, rope_frequencies, rope_tables
from gradgate.oracle.spec.rope import Rope
from tests.oracle_.finite_differences import check_gradients
from tests.oracle_.samples import QWEN3, error, normal

H, N = 3, 12

# Six frequencies, which make about 100, 10, 1, ... turns in 628 tokens.
PLAIN = 10.0 ** -np.arange(6)
SCALED = Rope(theta=1e6, factor=4, original_length=628)


def test_gradient(rng, positions):
    cos, sin = rope_tables(positions, QWEN3.rope, N)
    forward, backward = (partial(f, cos=cos, sin=sin) for f in (rope_forward, rope_backward))
    check_gradients(forward, backward, normal(rng, x=(*positions.shape, H, N)))


def test_the_halves_of_a_head_are_the_parts_of_complex_numbers(rng, positions):
    x = rng.normal(size=(*positions.shape, H, N))
    y = rope_forward(x, *rope_tables(positions, Rope(theta=1e6, attention_factor=1.5), N))
    turned = (x[..., :6] + 1j * x[..., 6:]) * 1.5 * np.exp(1j * positions[..., None, None] * PLAIN)
    assert error(y, np.concatenate([turned.real, turned.imag], axis=-1)) < 1e-14


def test_scores_depend_only_on_the_distance_even_far_out_in_float32(rng):
    x = rng.normal(size=(2, H, N)).astype(np.float32)

    def scores(start):
        q, k = rope_forward(x, *rope_tables(np.array([start + 5, start], np.int32), Rope(), N))
        assert q.dtype == np.float32
        return (q * k).sum(axis=-1)

    assert error(scores(2**30), scores(0)) < 1e-6


@pytest.mark.parametrize(
    ("changes", "slowed"),
    [
        ({"kind": "default"}, [0, 0, 0, 0, 0, 0]),
        ({"kind": "linear"}, [1, 1, 1, 1, 1, 1]),
        ({"kind": "llama3", "few_turns": 4, "many_turns": 12}, [0, 1 / 4, 1, 1, 1, 1]),
        ({"kind": "llama3", "few_turns": 4, "many_turns": 4}, [0, 0, 1, 1, 1, 1]),
        # 32 turns lie at channel 0.495, and 0.032 turns at 3.495.
        ({"kind": "yarn", "few_turns": 0.032}, [0, 1 / 4, 2 / 4, 3 / 4, 1, 1]),
        ({"kind": "yarn", "few_turns": 0.032, "truncate": False}, [0, 0.168, 0.502, 0.835, 1, 1]),
        ({"kind": "yarn", "few_turns": 32, "truncate": False}, [0, 1, 1, 1, 1, 1]),
        ({"kind": "yarn", "few_turns": 1e-20, "many_turns": 1e3}, np.arange(6) / 11),
    ],
)
def test_scaling_slows_each_frequency_by_its_share(changes, slowed):
    frequencies = rope_frequencies(replace(SCALED, **changes), N)
    assert (1 - frequencies / PLAIN) / (1 - 1 / 4) == pytest.approx(slowed, abs=1e-3)


def test_each_document_takes_longropes_factors_by_its_own_length():
    rope = Rope(kind="longrope", original_length=3, short_factors=(2,), long_factors=(8,))
    cos, sin = rope_tables(np.array([[0, 1, 2, 0, 1, 2, 3]]), rope, 2)
    assert np.arctan2(sin, cos).ravel() == pytest.approx([0, 1 / 2, 1, 0, 1 / 8, 2 / 8, 3 / 8])


def test_partial_rope_leaves_the_last_channels_and_proportional_rope_those_of_each_half():
    x, position = np.ones((1, 1, 8)), np.array([1])
    for kind, turned in (("default", [0, 1, 2, 3]), ("proportional", [0, 1, 4, 5])):
        y = rope_forward(x, *rope_tables(position, Rope(100, kind, fraction=0.5), 8))
        assert np.flatnonzero(y != 1).tolist() == turned

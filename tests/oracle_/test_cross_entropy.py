from functools import partial

import numpy as np
import pytest

from gradgate.oracle.ops.cross_entropy import (
    cross_entropy_backward,
    cross_entropy_forward,
    l2wrap_backward,
)
from gradgate.oracle.spec.batch import IGNORED
from tests.oracle_.finite_differences import check_gradients
from tests.oracle_.samples import error, normal

V = 7


@pytest.mark.parametrize("targets", [[[6]], [[0, IGNORED, 6], [3, 3, IGNORED]]])
def test_gradient(rng, targets):
    targets = np.array(targets)
    inputs = normal(rng, logits=(*targets.shape, V))
    backward = partial(cross_entropy_backward, targets=targets, **inputs)
    check_gradients(partial(cross_entropy_forward, targets=targets), backward, inputs)


def test_losses_are_exact_even_for_huge_logits():
    logits = np.array([[0, np.log(3)], [1e4, -1e4], [1, 2]])
    losses = cross_entropy_forward(logits, np.array([0, 1, IGNORED]))
    assert losses == pytest.approx([np.log(4), 2e4, 0])


def test_token_weights_scale_each_tokens_gradient(rng):
    logits, targets = rng.normal(size=(3, V)), np.array([4, 0, 6])
    _, second, third = cross_entropy_backward(1.0, logits, targets)
    weighted = cross_entropy_backward(np.array([0.0, 1, 2]), logits, targets)
    assert error(weighted, np.stack([np.zeros(V), second, 2 * third])) < 1e-15


def test_l2wrap_is_the_gradient_of_half_the_squared_largest_logit(rng):
    inputs = normal(rng, logits=(2, 3, V))
    backward = partial(l2wrap_backward, **inputs)
    check_gradients(lambda logits: (logits.max(axis=-1) ** 2).sum() / 2, backward, inputs)

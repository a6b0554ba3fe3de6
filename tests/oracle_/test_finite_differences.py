"""The checker that the other tests lean on must be able to fail."""

import numpy as np
import pytest

from tests.oracle_.finite_differences import check_gradients
from tests.oracle_.samples import normal

ONE_ELEMENT = np.eye(1, 100)[0]
MISTAKES = {
    "sign": lambda grad: -grad,
    "slight-scale": lambda grad: grad * (1 + 1e-5),
    "one-element": lambda grad: grad + 1e-4 * ONE_ELEMENT,
    "shifted": lambda grad: np.roll(grad, 1),
    "zero": lambda grad: grad * 0,
    "nan": lambda grad: np.where(ONE_ELEMENT, np.nan, grad),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_wrong_gradient_fails_by_name(rng, mistake):
    inputs = normal(rng, a=100, b=100)

    def backward(dy):
        return dy * inputs["b"], MISTAKES[mistake](dy * inputs["a"])

    with pytest.raises(AssertionError, match=r"^db is"):
        check_gradients(lambda a, b: a * b, backward, inputs)


def test_a_gradient_wrongly_declared_zero_fails(rng):
    with pytest.raises(AssertionError, match=r"^db is off"):
        check_gradients(lambda a, b: a + b, lambda dy: (dy, 0 * dy), normal(rng, a=5, b=5), {"b"})

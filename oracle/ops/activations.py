"""Elementwise functions. Each backward needs only the forward's output y."""

import numpy as np

from gradgate.oracle.spec.arrays import Array


def sigmoid_forward(x: Array) -> Array:
    return np.exp(np.minimum(x, 0)) / (1 + np.exp(-np.abs(x)))  # neither exp overflows


def sigmoid_backward(dy: Array, y: Array) -> Array:
    return dy * y * (1 - y)


def tanh_forward(x: Array) -> Array:
    return np.tanh(x)


def tanh_backward(dy: Array, y: Array) -> Array:
    return dy * (1 - y * y)


def squared_relu_forward(x: Array) -> Array:
    return np.maximum(x, 0) ** 2


def squared_relu_backward(dy: Array, y: Array) -> Array:
    return dy * 2 * np.sqrt(y)


def identity_forward(x: Array) -> Array:
    return x


def identity_backward(dy: Array, y: Array) -> Array:
    return dy


ACTIVATIONS = {
    "sigmoid": (sigmoid_forward, sigmoid_backward),
    "tanh": (tanh_forward, tanh_backward),
    "squared_relu": (squared_relu_forward, squared_relu_backward),
    "identity": (identity_forward, identity_backward),
}

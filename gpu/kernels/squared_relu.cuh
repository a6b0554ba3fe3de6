// RWKV's activation, and its slope given its output. oracle/ops/activations.py has the formulas.
#pragma once
#include "values.cuh"

template <int n>
DEVICE Values<n> squared_relu(Values<n> x) {
  return map(x, [](float e) { return e < 0 ? 0 : e * e; });
}

// 2 sqrt(y), without sqrtf's slow path at every zero.
template <int n>
DEVICE Values<n> squared_relu_slope(Values<n> y) {
  return y * map(y, [](float e) { return e > 0 ? 2 * rsqrtf(e) : 0; });
}

// y = activation(gate) · up, and its gradients. ACTIVATION is SILU unless it is defined.
// oracle/ops/swiglu.py has the formulas.
#pragma once
#include "values.cuh"

enum Activation { SILU, GELU_TANH, SIGMOID };

#ifndef ACTIVATION
#define ACTIVATION SILU
#endif

// GELU's (1 + tanh(u)) / 2 is sigmoid(2u), where 2u = gate (LINEAR + CUBIC gate²).
constexpr float LINEAR = 1.5957691216f, CUBIC = LINEAR * 0.044715f;

template <int n>
struct Swiglu {
  Values<n> gate, up, open;

  DEVICE Swiglu(Values<n> gate, Values<n> up) : gate(gate), up(up) {
    open = sigmoid(ACTIVATION == GELU_TANH ? gate * (LINEAR + CUBIC * gate * gate) : gate);
  }

  DEVICE Values<n> value() const { return ACTIVATION == SIGMOID ? open : gate * open; }

  DEVICE Values<n> slope() const {
    if (ACTIVATION == SIGMOID) return open * sigmoid(-gate);
    Values<n> closing = gate * (1 - open);
    if (ACTIVATION == GELU_TANH) closing *= LINEAR + 3 * CUBIC * gate * gate;
    return open * (1 + closing);
  }

  DEVICE Values<n> y() const { return value() * up; }
  DEVICE Values<n> dgate(Values<n> dy) const { return dy * up * slope(); }
  DEVICE Values<n> dup(Values<n> dy) const { return dy * value(); }
};

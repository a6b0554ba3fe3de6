// y = silu(gate) · up, and its gradients.
#pragma once
#include "values.cuh"

template <int n>
struct Swiglu {
  Values<n> gate, up, open;

  DEVICE Swiglu(Values<n> gate, Values<n> up) : gate(gate), up(up), open(sigmoid(gate)) {}

  DEVICE Values<n> y() const { return gate * open * up; }
  DEVICE Values<n> dgate(Values<n> dy) const { return dy * up * open * (1 + gate * (1 - open)); }
  DEVICE Values<n> dup(Values<n> dy) const { return dy * gate * open; }
};

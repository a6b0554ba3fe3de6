// y = silu(gate) · up. gate_up (rows, 2, F); y, dy (rows, F).
//
// A thread takes RUN channels, which divides F. Grid: rows by as many blocks as a row needs.
#include "values.cuh"

using Run = Values<RUN>;

DEVICE int channel() { return RUN * (blockIdx.y * blockDim.x + threadIdx.x); }

extern "C" __global__ void swiglu_forward(const real* gate_up, real* y, int F) {
  if (channel() >= F) return;
  i64 row = i64(blockIdx.x) * F;
  Run gate = load<RUN>(gate_up + 2 * row + channel());
  Run up = load<RUN>(gate_up + 2 * row + F + channel());
  store(y + row + channel(), gate * sigmoid(gate) * up);
}

// Overwrites gate_up with its gradient.
extern "C" __global__ void swiglu_backward(const real* dy, real* gate_up, int F) {
  if (channel() >= F) return;
  i64 row = i64(blockIdx.x) * F;
  real* own = gate_up + 2 * row + channel();
  Run gate = load<RUN>(own), up = load<RUN>(own + F), d = load<RUN>(dy + row + channel());
  Run open = sigmoid(gate);
  store(own, d * up * open * (1 + gate * (1 - open)));
  store(own + F, d * gate * open);
}

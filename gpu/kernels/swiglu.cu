// SwiGLU, or its variant for another ACTIVATION. gate_up (rows, 2, F); y, dy (rows, F).
//
// A thread takes RUN channels, which divides F. Grid: rows by enough blocks (any size) for a row.
#include "swiglu.cuh"

DEVICE int channel() { return RUN * (blockIdx.y * blockDim.x + threadIdx.x); }

extern "C" __global__ void swiglu_forward(const real* gate_up, real* y, int F) {
  if (channel() >= F) return;
  i64 row = i64(blockIdx.x) * F;
  const real* own = gate_up + 2 * row + channel();
  store(y + row + channel(), Swiglu<RUN>(load<RUN>(own), load<RUN>(own + F)).y());
}

// Overwrites gate_up with its gradient. Unless `y` is null, it gets the forward's result again.
extern "C" __global__ void swiglu_backward(const real* dy, real* gate_up, real* y, int F) {
  if (channel() >= F) return;
  i64 row = i64(blockIdx.x) * F;
  real* own = gate_up + 2 * row + channel();
  Swiglu<RUN> swiglu(load<RUN>(own), load<RUN>(own + F));
  Values<RUN> d = load<RUN>(dy + row + channel());
  store(own, swiglu.dgate(d));
  store(own + F, swiglu.dup(d));
  if (y) store(y + row + channel(), swiglu.y());
}

// SwiGLU, or its variant for another ACTIVATION. gate_up, dgate_up (rows, 2, F); y, dy (rows, F).
//
// y is written in Y_FORMS and dgate_up in DGATE_UP_FORMS, as fp8.cuh's `Output` describes.
//
// A thread takes WIDTH channels, which divides F.
// Grid: rows by enough blocks (whole warps) for a row.
#include "fp8.cuh"
#include "swiglu.cuh"

// Threads past a row's end read its first channels, and write nothing.
struct Channels {
  i64 row = blockIdx.x;
  int F, first = WIDTH * (blockIdx.y * blockDim.x + threadIdx.x);

  DEVICE Values<WIDTH> read(const real* x, int part, int parts) const {
    return load<WIDTH>(x + (row * parts + part) * F + (first < F ? first : 0));
  }
  template <typename To>
  DEVICE void write(To output, int part, int parts, Values<WIDTH> x) const {
    output.store(row, part * F + first, parts * F, x, first < F);
  }
};

extern "C" __global__ void swiglu_forward(
    const real* gate_up, real* y, u8* y_codes, float* y_scales, int F) {
  wait_for_earlier_kernels();
  Channels own{blockIdx.x, F};
  Swiglu<WIDTH> swiglu(own.read(gate_up, 0, 2), own.read(gate_up, 1, 2));
  own.write(Output<Y_FORMS>{{y}, y_codes, y_scales, gridDim.x}, 0, 1, swiglu.y());
}

// dgate_up may be gate_up. Unless y is null in all its forms, it gets the forward's result again.
extern "C" __global__ void swiglu_backward(
    const real* dy, const real* gate_up, real* dgate_up, u8* dgate_up_codes, float* dgate_up_scales,
    real* y, u8* y_codes, float* y_scales, int F) {
  Channels own{blockIdx.x, F};
  Swiglu<WIDTH> swiglu(own.read(gate_up, 0, 2), own.read(gate_up, 1, 2));
  Values<WIDTH> d = own.read(dy, 0, 1);
  Output<DGATE_UP_FORMS> gradient{{dgate_up}, dgate_up_codes, dgate_up_scales, gridDim.x};
  own.write(gradient, 0, 2, swiglu.dgate(d));
  own.write(gradient, 1, 2, swiglu.dup(d));
  if (y || y_codes) own.write(Output<Y_FORMS>{{y}, y_codes, y_scales, gridDim.x}, 0, 1, swiglu.y());
}

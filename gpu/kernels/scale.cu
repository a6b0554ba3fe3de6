// Multiplication by a constant: out = factor · gain · x (+ add). It is its own backward.
//
//   x, out (count); add (count), or null. count is a multiple of 8, and all are 16-byte aligned.
//   gain (1), or null
//
// Grid: a thread for every 8 elements, in blocks of any size.
#include "values.cuh"

extern "C" __global__ void scale(
    const real* x, const real* add, const float* gain, real* out, float factor, i64 count) {
  wait_for_earlier_kernels();
  i64 start = 8 * (i64(blockIdx.x) * blockDim.x + threadIdx.x);
  if (start >= count) return;
  Values<8> scaled = (gain ? *gain : 1) * factor * load<8>(x + start);
  store(out + start, add ? scaled + load<8>(add + start) : scaled);
}

// Ends a matmul whose sum was split: out = add, which may be null or `out` itself, + all the parts.
//
//   partial (parts, count), where count is a multiple of RUN
//   add, out (count), or if they are float32, wide_add and wide_out. The other pair is null.
//
// Grid: a thread for every RUN elements, in blocks of any size.
#include "run.cuh"

extern "C" __global__ void sum_parts(
    const float* partial, const real* add, real* out, const float* wide_add, float* wide_out,
    i64 count, int parts) {
  i64 at = RUN * (i64(blockIdx.x) * blockDim.x + threadIdx.x);
  if (at >= count) return;
  Values<RUN> total{};
  if (add || wide_add) total = add ? load<RUN>(add + at) : load<RUN>(wide_add + at);
#pragma unroll 4
  for (int part = 0; part < parts; ++part) total += load<RUN>(partial + part * count + at);
  out ? store(out + at, total) : store(wide_out + at, total);
}

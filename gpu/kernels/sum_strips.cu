// total (count) = the sum over the rows of partial (strips, count), plus total if `accumulate`.
// Grid: count / 32, rounded up. Block: 32 WARPS threads; each warp takes every WARPS-th strip.
#include "ptx.cuh"

constexpr int WARPS = 16;

extern "C" __global__ void sum_strips(
    const float* partial, float* total, int strips, int count, int accumulate) {
  __shared__ float sums[WARPS][32];
  int column = blockIdx.x * 32 + lane_index();
  float sum = 0;
  if (column < count) {
#pragma unroll 8
    for (i64 strip = warp_index(); strip < strips; strip += WARPS)
      sum += partial[strip * count + column];
  }
  sums[warp_index()][lane_index()] = sum;
  __syncthreads();
  if (warp_index() > 0 || column >= count) return;
  for (int warp = 1; warp < WARPS; ++warp) sum += sums[warp][lane_index()];
  total[column] = accumulate ? total[column] + sum : sum;
}

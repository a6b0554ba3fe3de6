// total (count) = the sum over the rows of partial (rows, count), plus total if `accumulate`.
// Grid: count / 32, rounded up. Block: any whole number of warps, which take rows round-robin.
#include "values.cuh"

constexpr int BATCH = 16;  // loads in flight per thread

extern "C" __global__ void __launch_bounds__(1024, 1) reduce_partials(
    const float* partial, float* total, int rows, int count, int accumulate) {
  __shared__ float sums[32][32];
  int column = blockIdx.x * 32 + lane_index(), warps = blockDim.x / 32;
  float own = 0;
  if (column < count) {
    for (int row = warp_index(); row < rows; row += BATCH * warps) {
      const float* first = partial + i64(row) * count + column;
      own += sum(Values<BATCH>::each([&](int i) {
        return row + i * warps < rows ? first[i64(i * warps) * count] : 0;
      }));
    }
  }
  sums[warp_index()][lane_index()] = own;
  __syncthreads();
  if (warp_index() > 0 || column >= count) return;
  for (int warp = 1; warp < warps; ++warp) own += sums[warp][lane_index()];
  total[column] = accumulate ? total[column] + own : own;
}

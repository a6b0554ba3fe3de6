// What the gate needs in order to sample a large tensor without downloading it. No step runs these.
#include "reduce.cuh"

// The indices of the largest and the smallest of x (count), among those that each warp reads.
// NaN counts as both. best (warps,2,2): for each of the two its index, and its value or minus it.
// Any grid; whole warps. A warp that reads nothing has the value -infinity.
extern "C" __global__ void extremes(const real* x, double* best, i64 count) {
  i64 thread = i64(blockIdx.x) * blockDim.x + threadIdx.x, threads = i64(gridDim.x) * blockDim.x;
  float most[2] = {-infinity(), -infinity()};
  i64 place[2] = {0, 0};
#pragma unroll 8
  for (i64 i = thread; i < count; i += threads) {
    float value = get(x + i);
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      float score = value != value ? infinity() : side ? -value : value;
      if (score > most[side]) most[side] = score, place[side] = i;
    }
  }
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    float top = across_lanes<Max>(most[side]);
    if (lane_index() != across_lanes<Max>(most[side] == top ? lane_index() : 0)) continue;
    double* own = best + thread / 32 * 4 + 2 * side;
    own[0] = place[side], own[1] = top;
  }
}

// out (height,width) = x[rows][:, columns]. x has `stride` columns and any type of `size` bytes.
// Grid: a thread for each element of out.
extern "C" __global__ void gather(
    const u8* x, const int* rows, const int* columns, u8* out, i64 stride, int height, int width,
    int size) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= height * width) return;
  const u8* from = x + (rows[i / width] * stride + columns[i % width]) * size;
  for (int byte = 0; byte < size; ++byte) out[i * size + byte] = from[byte];
}

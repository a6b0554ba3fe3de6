// Splits a float32 operand for 3xTF32: three matmuls of its tf32 parts are as accurate as float32.
//
//   x (batch, rows, k), or (batch, k, rows) if `transposed`
//   parts (batch, rows, 3, padded): the remainder at `low_place`, the high part at the others
//
// `padded` is k rounded up to SIDE, and filled up with zeros. A block takes a square of SIDE rows.
// Grid: batch ceil(rows / SIDE) padded / SIDE. Block: THREADS.
#include "tile.cuh"

constexpr int SIDE = 32, THREADS = 256;

extern "C" __global__ void __launch_bounds__(THREADS) split_tf32(
    const float* x, float* parts, int rows, int k, int transposed, int low_place) {
  __shared__ float square[SIDE][SIDE + 1];
  int across = (k + SIDE - 1) / SIDE, down = (rows + SIDE - 1) / SIDE, padded = SIDE * across;
  int left = blockIdx.x % across * SIDE, top = blockIdx.x / across % down * SIDE;
  i64 earlier_rows = i64(blockIdx.x / across / down) * rows;

  x += earlier_rows * k;
#pragma unroll
  for (int i = 0; i < SIDE; i += THREADS / 32) {
    int line = i + warp_index(), lane = lane_index();
    int r = transposed ? lane : line, c = transposed ? line : lane;
    i64 at = transposed ? i64(left + c) * rows + top + r : i64(top + r) * k + left + c;
    square[r][c] = top + r < rows && left + c < k ? x[at] : 0;
  }
  __syncthreads();

  int r = threadIdx.x / (SIDE / 4), c = threadIdx.x % (SIDE / 4) * 4;
  if (top + r >= rows) return;
  auto whole = Values<4>::each([&](int e) { return square[r][c + e]; });
  auto highs = map(whole, [](float e) { return __uint_as_float(high(e)); });
  float* to = parts + (earlier_rows + top + r) * 3 * padded + left + c;
#pragma unroll
  for (int place = 0; place < 3; ++place)
    store(to + place * padded, place == low_place ? whole - highs : highs);
}

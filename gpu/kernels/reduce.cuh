// Warp and block all-reduces: every thread receives the result. Their order is fixed.
#pragma once
#include "values.cuh"

struct Sum {
  static DEVICE float of(float a, float b) { return a + b; }
};

struct Max {
  static DEVICE float of(float a, float b) { return fmaxf(a, b); }
};

// Reduces over each aligned group of LANES lanes.
template <typename Op, int LANES = 32>
DEVICE float across_lanes(float x) {
#pragma unroll
  for (int distance = LANES / 2; distance; distance /= 2)
    x = Op::of(x, __shfl_xor_sync(ALL_LANES, x, distance));
  return x;
}

// Reduces over the whole block, each of the n values separately.
template <typename Op, int n>
DEVICE Values<n> across_block(Values<n> x) {
  __shared__ Values<n> per_warp[32];
  x = map(x, [](float e) { return across_lanes<Op>(e); });
  __syncthreads();  // the previous reduction has been read
  if (lane_index() == 0) per_warp[warp_index()] = x;
  __syncthreads();
  x = per_warp[0];
  for (int warp = 1; warp < blockDim.x / 32; ++warp)
    x = Values<n>::each([&](int i) { return Op::of(x[i], per_warp[warp][i]); });
  return x;
}

template <typename Op>
DEVICE float across_block(float x) {
  return across_block<Op>(Values<1>{x})[0];
}

// Sums over a block of at most WARPS warps with one barrier, by double buffering. `buffer` must
// alternate between 0 and 1, so that no warp overwrites sums that a slower one has yet to read.
template <int WARPS, int n>
DEVICE Values<n> buffered_block_sum(Values<n> x, int buffer) {
  __shared__ Packed<float, n> sums[2][WARPS];
  x = map(x, [](float e) { return across_lanes<Sum>(e); });
  if (lane_index() == 0) store(&sums[buffer][warp_index()].pairs[0].first, x);
  __syncthreads();  // every warp has given its sums
  x = unpack(sums[buffer][0]);
#pragma unroll
  for (int warp = 1; warp < WARPS; ++warp)
    if (32 * warp < blockDim.x) x += unpack(sums[buffer][warp]);
  return x;
}

// Reductions whose result every participating thread receives. Their order is fixed.
#pragma once
#include "values.cuh"

struct Sum {
  static DEVICE float of(float a, float b) { return a + b; }
};

struct Max {
  static DEVICE float of(float a, float b) { return fmaxf(a, b); }
};

// Over each aligned run of LANES lanes.
template <typename Op, int LANES = 32>
DEVICE float across_lanes(float x) {
#pragma unroll
  for (int distance = LANES / 2; distance; distance /= 2)
    x = Op::of(x, __shfl_xor_sync(ALL_LANES, x, distance));
  return x;
}

// Over the whole block, each of the n values by itself.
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

// Sums over a block of at most WARPS warps, with one barrier. `turn` must alternate between 0 and
// 1 from call to call, so that no warp overwrites sums that a slower one has yet to read.
template <int WARPS, int n>
DEVICE Values<n> sum_in_turns(Values<n> x, int turn) {
  __shared__ Packed<float, n> sums[2][WARPS];
  x = map(x, [](float e) { return across_lanes<Sum>(e); });
  if (lane_index() == 0) store(&sums[turn][warp_index()].pairs[0].first, x);
  __syncthreads();  // every warp has given its sums
  x = unpack(sums[turn][0]);
#pragma unroll
  for (int warp = 1; warp < WARPS; ++warp)
    if (32 * warp < blockDim.x) x += unpack(sums[turn][warp]);
  return x;
}

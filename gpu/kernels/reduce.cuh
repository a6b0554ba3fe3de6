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

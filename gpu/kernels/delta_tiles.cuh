// The gated delta rule's tiles in shared memory. A block has a warp for each 16 channels of a head.
#pragma once
#include "delta_chunk.cuh"
#include "padded_tile.cuh"

constexpr int WARPS = HEAD_TILES, THREADS = 32 * WARPS, RUN = 16 / sizeof(real);

// Calls f(i) for the first element of each of this thread's runs, among COUNT elements.
template <int COUNT, typename F>
DEVICE void for_own_runs(F f) {
#pragma unroll
  for (int first = 0; first < COUNT; first += THREADS * RUN)
    if (first + RUN * threadIdx.x < COUNT) f(first + RUN * threadIdx.x);
}

// A chunk's tokens of one head. In each of them a thread copies the same run of channels.
struct HeadTile : PaddedTile<CHUNK, N> {
  static constexpr int STEP = THREADS * RUN / N;

  static DEVICE int own_channel() { return threadIdx.x * RUN % N; }

  // Starts copying. Tokens from `tokens` on become zero.
  DEVICE void fill(const real* from, int stride, int tokens = CHUNK) {
    for_own_tokens([&](int t, real* own) {
      copy_async(own, from + (min(t, tokens - 1) * stride + own_channel()), t < tokens);
    });
  }

  DEVICE void copy_out(real* to, int stride, int tokens = CHUNK) {
    for_own_tokens([&](int t, real* own) {
      auto run = fetch<RUN>(own);
      if (t < tokens) *reinterpret_cast<decltype(run)*>(to + (t * stride + own_channel())) = run;
    });
  }

 private:
  template <typename F>
  DEVICE void for_own_tokens(F f) {
#pragma unroll
    for (int first = 0; first < CHUNK; first += STEP) {
      int t = first + threadIdx.x * RUN / N;
      f(t, data + t * STRIDE + own_channel());
    }
  }
};

// The tiles stand side by side here, and one after another in global memory.
struct Pairs : PaddedTile<TILE, PAIRS * TILE> {
  DEVICE void fill(const real* from) {
    for_own_runs<PAIRS * TILE * TILE>([&](u32 i) {
      u32 tile = i / (TILE * TILE), row = i / TILE % TILE;
      copy_async(data + row * STRIDE + tile * TILE + i % TILE, from + i, true);
    });
  }
};

DEVICE void fill(Factors& to, const float* all, Chunk chunk) {
  const real* from = (const real*)((const Factors*)all + chunk.number);
  for_own_runs<sizeof(Factors) / sizeof(real)>(
      [&](u32 i) { copy_async((real*)&to + i, from + i, true); });
}

// The products of one tile's rows of a with another's of b.
DEVICE Tile dots(const HeadTile& a, const HeadTile& b, Pairing at) {
  Tile total{};
#pragma unroll
  for (int c = 0; c < HEAD_TILES; ++c) mma(total, a.left(at.t, c), b.right<TRANS>(at.s, c));
  return total;
}

// Calls f(i, tile) for the i-th of this warp's tiles of the pairs.
constexpr int WARP_PAIRS = (PAIRS + WARPS - 1) / WARPS;

template <typename F>
DEVICE void for_own_pairs(F f) {
#pragma unroll
  for (int i = 0; i < WARP_PAIRS; ++i)
    if (warp_index() + WARPS * i < PAIRS) f(i, warp_index() + WARPS * i);
}

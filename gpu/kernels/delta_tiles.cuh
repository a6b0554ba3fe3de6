// The portable delta rule's tiles in shared memory. A block has a warp for 16 channels of a head.
#pragma once
#include "delta_scan.cuh"

constexpr int WARPS = HEAD_TILES, THREADS = 32 * WARPS;

// Starts copying from global memory.
template <typename T>
DEVICE void fill(T& to, const T& from) {
#pragma unroll
  for (int first = 0; first < sizeof(T); first += 16 * THREADS) {
    int i = first + 16 * threadIdx.x;
    if (i < sizeof(T)) copy_async((char*)&to + i, (const char*)&from + i, true);
  }
}

// A chunk's tokens of one head. In each of them a thread copies the same run of channels.
struct HeadTile : PaddedTile<CHUNK, N> {
  static DEVICE int own_channel() { return threadIdx.x * RUN % N; }

  // Starts copying. Tokens from `tokens` on become zero.
  DEVICE void fill(const real* from, int stride, int tokens = CHUNK) {
    for_own_tokens([&](int t, real* own) {
      const real* run = from + (min(t, tokens - 1) * stride + own_channel());
#pragma unroll
      for (int i = 0; i < RUN; i += 16 / sizeof(real)) copy_async(own + i, run + i, t < tokens);
    });
  }

  DEVICE void copy_out(real* to, int stride, int tokens = CHUNK) {
    for_own_tokens([&](int t, real* own) {
      if (t < tokens) put(to + (t * stride + own_channel()), fetch<RUN>(own));
    });
  }

  DEVICE Operand by_tokens(int c, int t) const { return left<TRANS>(t, c); }

  DEVICE void probe(Tokens& totals, const State& state) const {
#pragma unroll
    for (int c = 0; c < HEAD_TILES; ++c) {
#pragma unroll
      for (int t = 0; t < TILES; ++t) {
        if (c == 0) totals[t] = {};
        mma(totals[t], rounded(state[c]), right<TRANS>(t, c));
      }
    }
  }

  DEVICE void write(State& state, const Tokens& values) const {
#pragma unroll
    for (int t = 0; t < TILES; ++t) {
#pragma unroll
      for (int c = 0; c < HEAD_TILES; ++c) mma(state[c], rounded(values[t]), right(t, c));
    }
  }

 private:
  template <typename F>
  DEVICE void for_own_tokens(F f) {
#pragma unroll
    for (int first = 0; first < CHUNK; first += THREADS * RUN / N) {
      int t = first + threadIdx.x * RUN / N;
      f(t, data + t * STRIDE + own_channel());
    }
  }
};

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

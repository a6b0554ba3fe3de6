// The gated delta rule's tiles on Hopper, for heads of 128. A consumer warp has 16 channels.
#pragma once
#include "delta_scan.cuh"
#include "warpgroup.cuh"

static_assert(CHUNK == BOX && HEAD_TILES == CONSUMER_WARPS);

DEVICE int own_tile() { return warp_uniform(warp_row() / TILE); }

template <int n>
DEVICE Values<8 * n> joined(const Tile (&x)[n]) {
  return Values<8 * n>::each([&](int e) { return x[e / 8][e % 8]; });
}

template <int n>
DEVICE void split(Tile (&to)[n], const Values<8 * n>& x) {
#pragma unroll
  for (int t = 0; t < n; ++t) to[t] = tile_of(x, t);
}

// A chunk's tokens of one head.
struct HeadTile : SharedTile<CHUNK, N> {
  DEVICE void fill(const TensorMap& map, Chunk chunk, int head, Barrier& full) {
    SharedTile::fill(0, map, chunk.row, chunk.start, head * N, full);
  }

  DEVICE Operand by_tokens(int c, int t) {
    u32 bits[4];
    int lane = lane_index();
    ldmatrix<true>(bits, at(TILE * t + lane % 8 + lane / 16 * 8, TILE * c + lane / 8 % 2 * RUN));
    return {{{bits[0]}, {bits[1]}, {bits[2]}, {bits[3]}}};
  }

  DEVICE void probe(Tokens& totals, const State& state) const {
    RegTile<CHUNK> sums;
    Operands<N>(joined(state)).times_transposed(sums, *this, 0);
    finish(totals, sums);
  }

  DEVICE void write(State& state, const Tokens& values) const {
    RegTile<N> sums = joined(state);
    Operands<CHUNK>(joined(values)).add_times(sums, *this, 0);
    finish(state, sums);
  }

 private:
  template <int n>
  static DEVICE void finish(Tile (&to)[n], Values<8 * n>& sums) {
    wgmma_wait<0>();
    fence_operand(sums);
    split(to, sums);
  }
};

// An `Operand` in memory, one quarter after another. A warp writes whole lines of global memory,
// and reads them from shared memory, transposed or not, without bank conflicts.
#pragma once
#include "padded_tile.cuh"

struct alignas(16) SavedTile {
  Pair<real> quarters[4][32];

  DEVICE void set(Operand x) {
#pragma unroll
    for (int q = 0; q < 4; ++q) quarters[q][lane_index()] = x.quarters[q];
  }

  DEVICE Operand get() const {
    Operand x;
#pragma unroll
    for (int q = 0; q < 4; ++q) x.quarters[q] = quarters[q][lane_index()];
    return x;
  }

  // As `PaddedTile`'s, and only from shared memory.
  template <bool TRANSPOSE = false, bool RIGHT = false>
  DEVICE Operand left() const {
#if FAST
    u32 bits[4], m = lane_index() / 8, q = TRANSPOSE == RIGHT ? m : m % 2 * 2 + m / 2;
    ldmatrix<TRANSPOSE>(bits, quarters[q] + lane_index() % 8 * 4);
    return {{{bits[0]}, {bits[1 + RIGHT]}, {bits[2 - RIGHT]}, {bits[3]}}};
#else
    return TRANSPOSE ? Operand(get().t()) : get();
#endif
  }
  template <bool TRANSPOSE = false>
  DEVICE Transposed right() const {
    return {left<!TRANSPOSE, true>()};
  }
};

// Moves a head's rows between global memory and mma's layout, 16 bytes to a lane.
#pragma once
#include "tile.cuh"

// The most lanes of a warp, as a power of two, that share a token's `runs` evenly.
constexpr int lanes_for(int runs) { return runs % 32 ? runs & -runs : 32; }

// In mma's layout, a row's pairs alternate between four lanes. For 16-byte accesses each lane needs
// WIDE consecutive pairs instead. This shuffle converts either layout into the other.
constexpr int WIDE = FAST && N >= 32 ? 4 : 1;
using Wide = Packed<real, 2 * WIDE>;

DEVICE Wide exchanged(Wide x) {
#if FAST
#pragma unroll
  for (int distance = 1; distance < WIDE; distance *= 2) {
    bool upper = lane_index() & distance;
#pragma unroll
    for (int i = 0; i < WIDE; ++i) {
      if (i & distance) continue;
      u32 &first = x.pairs[i].bits, &second = x.pairs[i + distance].bits;
      u32 theirs = __shfl_xor_sync(ALL_LANES, upper ? first : second, distance);
      first = upper ? theirs : first, second = upper ? second : theirs;
    }
  }
#endif
  return x;
}

// Stores this lane's row r, 0 or 1, of COUNT Tiles side by side, if that row `exists`.
// tile(c) returns one of them, and `to` is the row's first channel. The whole warp calls it.
template <int COUNT, typename F>
DEVICE void write_row(real* to, bool exists, int r, F tile) {
#pragma unroll
  for (int run = 0; run < 2 * COUNT; run += WIDE) {
    Wide x;
#pragma unroll
    for (int i = run; i < run + WIDE; ++i)
      x.pairs[i - run] = rounded(tile(i / 2)).quarters[i % 2 * 2 + r];
    x = exchanged(x);
    if (exists) *reinterpret_cast<Wide*>(to + 8 * run + WIDE * column_of(0)) = x;
  }
}

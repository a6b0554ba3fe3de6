// The inverse of a triangular tile, which resolves a chunk of WKV or of the delta rule.
#pragma once
#include "tile.cuh"

// (I - lower)⁻¹ for a strictly lower triangle, by forward substitution: a lane for each column.
DEVICE Tile invert(Tile lower, float* scratch) {
  write_tile(scratch, TILE, lower);
  __syncwarp();
  float column[TILE];
#pragma unroll
  for (int t = 0; t < TILE; ++t) {
    column[t] = t == lane_index();
#pragma unroll
    for (int s = 0; s < t; ++s)
      column[t] += load<4>(scratch + t * TILE + s / 4 * 4)[s % 4] * column[s];
  }
  __syncwarp();
  if (lane_index() < TILE) {
#pragma unroll
    for (int t = 0; t < TILE; ++t) scratch[t * TILE + lane_index()] = column[t];
  }
  __syncwarp();
  return read_tile(scratch, TILE);
}

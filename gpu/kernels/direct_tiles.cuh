// Tensor-core operands that come straight from global memory, for data that is read only once.
//
// Each lane fetches a whole run of a row, where mma wants pairs from all over it. That permutes the
// columns. A sum over them does not mind if both factors are fetched alike.
#pragma once
#include "run.cuh"
#include "tile.cuh"

constexpr int STRIP = 2 * TILE;  // the columns that four lanes fetch together

DEVICE int own_run() { return lane_index() % 4 * RUN; }

// Two operands side by side. Lane 4g + t has run t of rows g and g + 8.
struct Strip {
  Packed<real, RUN> top, bottom;

  DEVICE Operand operator[](int i) const {
    return {top.pairs[2 * i], bottom.pairs[2 * i], top.pairs[2 * i + 1], bottom.pairs[2 * i + 1]};
  }
};

// sum += a bᵀ
DEVICE void mma(Tile& sum, Strip a, Strip b) {
  mma(sum, a[0], b[0].t()), mma(sum, a[1], b[1].t());
}

// This lane's run in its row r, 0 or 1, of two results whose columns are those of a strip.
DEVICE Values<RUN> run_of(const Tile (&tiles)[2], int r) {
  return Values<RUN>::each([&](int c) { return tiles[c / 4][c / 2 % 2 * 4 + 2 * r + c % 2]; });
}

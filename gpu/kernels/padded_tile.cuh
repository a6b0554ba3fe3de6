// A matrix in shared memory, from which warps load 16x16 operands.
#pragma once
#include "tile.cuh"

constexpr bool TRANS = true;  // as a template argument: transpose the 16x16 tile

template <int ROWS, int COLUMNS>
struct alignas(16) PaddedTile {
  static constexpr int STRIDE = COLUMNS + 8;  // padded against bank conflicts
  real data[ROWS * STRIDE];

  // The 16x16 tile at row 16r and column 16c, as mma's left or right operand.
  template <bool TRANSPOSE = false>
  DEVICE Operand left(int r, int c) const {
    return read_shared<TRANSPOSE>(data + TILE * (r * STRIDE + c), STRIDE);
  }
  template <bool TRANSPOSE = false>
  DEVICE Transposed right(int r, int c) const {
    return {read_shared<!TRANSPOSE, true>(data + TILE * (r * STRIDE + c), STRIDE)};
  }
  template <bool TRANSPOSE = false>
  DEVICE void set_tile(int r, int c, Operand x) {
    write_shared<TRANSPOSE>(data + TILE * (r * STRIDE + c), STRIDE, x);
  }
};

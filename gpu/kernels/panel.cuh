// 64 tokens of one head in shared memory, from which warps take their operands.
#pragma once
#include "tile.cuh"

constexpr int PANEL = 64;
constexpr int PANEL_TILES = PANEL / TILE;

struct alignas(16) Panel {
  static constexpr int STRIDE = N + 8;  // the padding spreads a column over the banks
  real data[PANEL * STRIDE];

  // The whole block starts copying. Tokens from `tokens` on become zero.
  DEVICE void fill(const real* from, i64 stride, int tokens) {
    constexpr int WIDE = 16 / sizeof(real), PER_TOKEN = N / WIDE;
    for (int i = threadIdx.x; i < PANEL * PER_TOKEN; i += blockDim.x) {
      int t = i / PER_TOKEN, c = i % PER_TOKEN * WIDE;
      copy_async(data + t * STRIDE + c, from + (t < tokens ? t * stride + c : 0), t < tokens);
    }
  }

  // Tokens 16t to 16t + 15 by channels 16c to 16c + 15.
  DEVICE Operand tile(int t, int c) const { return read<false>(t, c); }

  // The same tile as a right factor, transposed on its way out of shared memory.
  DEVICE Transposed factor(int t, int c) const { return {read<true>(t, c)}; }

 private:
  template <bool TRANSPOSE>
  DEVICE Operand read(int t, int c) const {
    return read_shared<TRANSPOSE>(data + TILE * (t * STRIDE + c), STRIDE);
  }
};

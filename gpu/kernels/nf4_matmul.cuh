// What the products with a 4-bit matrix share. It is decoded in registers, once for ROWS rows.
//
//   a (m,k) b, where b is stored as (n,k) if TRANSPOSED, and else as (k,n), in rows of whole blocks
//   packed, scales, values: as in nf4.cu
//
// In oracle/ops that is nf4.py's `dequantize`, and then linear.py.
//
// With few rows there are too few tiles to fill a card. So all tiles' steps, of BLOCK inner indices
// each, are counted through, and every block takes an equal `share` of them. What block i adds to
// tile j goes to partial[i + j] (ROWS,COLUMNS), and nf4_matmul_sum adds those up.
#pragma once
#include "nf4.cuh"
#include "tile.cuh"

// A block's steps.
template <int ROWS, int COLUMNS>
struct Steps {
  int k, across, left_to_do, tile, inner;

  DEVICE Steps(int m, int n, int k, int share) : k(k), across((n - 1) / COLUMNS + 1) {
    int per_tile = (k - 1) / BLOCK + 1, first = blockIdx.x * share;
    left_to_do = min(share, ((m - 1) / ROWS + 1) * across * per_tile - first);
    tile = first / per_tile, inner = first % per_tile * BLOCK;
  }

  DEVICE int top() const { return tile / across * ROWS; }
  DEVICE int left() const { return tile % across * COLUMNS; }
  DEVICE i64 part() const { return i64(blockIdx.x + tile) * ROWS * COLUMNS; }

  // -> whether the block has more to do in the same tile.
  DEVICE bool advance() {
    inner += BLOCK, --left_to_do;
    if (inner >= k) inner = 0, ++tile;
    return inner > 0 && left_to_do > 0;
  }
};

// One step of b in shared memory. Each warp decodes 32 columns of it.
//
// Transposed, 16 bits come as one. So column 4g + c of a warp is row 8c + g of its factors.
template <int COLUMNS>
struct Codes {
  static constexpr int WARPS = COLUMNS / 32;

  struct alignas(16) Words {
    u32 runs[4];
  } words[WARPS][BLOCK + 1];  // the padding spreads a stored row over the banks
  float scales[COLUMNS];

  // By 128 threads. Outside the matrix, its last row or block is repeated.
  DEVICE void start_copies(const u8* packed, const float* from, int n, int k, int left, int inner) {
    auto first_weight = [&](int row, int column) {
      if (TRANSPOSED) return i64(min(left + row, n - 1)) * k + inner + column;
      return i64(min(inner + row, k - 1)) * n + min(left + column, n - BLOCK + column % BLOCK);
    };
    auto place = [](int row) { return row / 32 * 32 + row % 4 * 8 + row % 32 / 4; };
    constexpr int BLOCKS = TRANSPOSED ? 1 : COLUMNS / BLOCK;  // in a stored row
#pragma unroll
    for (int first = 0; first < 2 * COLUMNS; first += 128) {
      int i = first + threadIdx.x % 128, row = i / (2 * BLOCKS), piece = i % (2 * BLOCKS);
      Words& to = TRANSPOSED ? words[row / 32][32 * piece + place(row % 32)] : words[piece][row];
      copy_async(&to, packed + first_weight(row, 32 * piece) / 2, true);
    }
#pragma unroll
    for (int first = 0; first < COLUMNS; first += 128) {
      int i = first + threadIdx.x % 128, row = i / BLOCKS, column = i % BLOCKS * BLOCK;
      float* to = scales + (TRANSPOSED ? place(row) : column + row);
      copy_word_async(to, from + first_weight(row, column) / BLOCK);
    }
  }

  // factors[t][j] = rows 16j on of the warp's bᵀ, by the inner indices from 32 half + 16t on.
  DEVICE void decode(Operand (&factors)[2][2], int warp, int half, const float* table) const {
    int g = lane_index() / 4, t = lane_index() % 4;
    auto put = [&](int c, int run, float first, float second) {
      factors[run / 2][c / 2].quarters[run % 2 * 2 + c % 2] = Pair<real>::of(first, second);
    };
    if constexpr (TRANSPOSED) {
#pragma unroll
      for (int c = 0; c < 4; ++c) {
        Words own = words[warp][32 * half + 8 * c + g];
        float scale = scales[32 * warp + 8 * c + g];
#pragma unroll
        for (int run = 0; run < 4; ++run) {
          u32 byte = own.runs[run] >> 8 * t;
          put(c, run, scale * unit(byte, 0, table), scale * unit(byte, 1, table));
        }
      }
    } else {
      u32 own[4];  // four columns of two rows in each
      ldmatrix<true>(own, &words[warp][32 * half + lane_index()]);
#pragma unroll
      for (int run = 0; run < 4; ++run) {
        Values<2> scale = load<2>(scales + warp / 2 * BLOCK + 32 * half + 8 * run + 2 * t);
#pragma unroll
        for (int c = 0; c < 4; ++c)
          put(c, run, scale[0] * unit(own[run], c, table), scale[1] * unit(own[run], 4 + c, table));
      }
    }
  }
};

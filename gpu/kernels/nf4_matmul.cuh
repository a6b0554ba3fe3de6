// What the two NF4 matmul kernels share. They dequantise b in registers, once per ROWS rows of a.
//
//   a (m,k) b, where b is stored as (n,k) if TRANSPOSED, and else as (k,n), in rows of whole blocks
//   packed, scales, values: as in nf4.cu
//
// In oracle/ops that is nf4.py's `dequantize`, and then linear.py.
//
// The schedule is Stream-K, since few rows give too few output tiles to fill a GPU. The steps of
// all tiles, each BLOCK long in k, are numbered, and every block takes `share` of them. Block i
// writes its part of tile j to partial[i + j] (ROWS,COLUMNS), and nf4_matmul_sum adds those up.
#pragma once
#include "nf4.cuh"
#include "tile.cuh"

// Iterates over a block's steps: output tile `tile`, from index `inner` of k.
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

  // Moves on one step, and returns whether the block has more to do in the same tile.
  DEVICE bool advance() {
    inner += BLOCK, --left_to_do;
    if (inner >= k) inner = 0, ++tile;
    return inner > 0 && left_to_do > 0;
  }
};

// One step of b in shared memory, still quantised. Each warp dequantises 32 columns of it.
//
// ldmatrix transposes 16 bits (four codes) as one. So a warp's column 4g + c is operand row 8c + g.
template <int COLUMNS>
struct Codes {
  static constexpr int WARPS = COLUMNS / 32;

  struct alignas(16) Words {
    u32 runs[4];
  } words[WARPS][BLOCK + 1];  // padded against bank conflicts
  float scales[COLUMNS];

  // Called by 128 threads. Out of bounds, the matrix's last row or block is repeated.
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

  // operands[t][j] = the 16x16 tile of the warp's bᵀ at row 16j and inner index 32 half + 16t.
  DEVICE void decode(Operand (&operands)[2][2], int warp, int half, const float* table) const {
    int g = lane_index() / 4, t = lane_index() % 4;
    auto put = [&](int c, int run, float first, float second) {
      operands[run / 2][c / 2].quarters[run % 2 * 2 + c % 2] = Pair<real>::of(first, second);
    };
    if constexpr (TRANSPOSED) {
#pragma unroll
      for (int c = 0; c < 4; ++c) {
        Words own = words[warp][32 * half + 8 * c + g];
        float scale = scales[32 * warp + 8 * c + g];
#pragma unroll
        for (int run = 0; run < 4; ++run) {
          u32 byte = own.runs[run] >> 8 * t;
          put(c, run, scale * lut(byte, 0, table), scale * lut(byte, 1, table));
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
          put(c, run, scale[0] * lut(own[run], c, table), scale[1] * lut(own[run], 4 + c, table));
      }
    }
  }
};

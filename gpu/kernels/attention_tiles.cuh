// Attention's tiles: tokens of one head in shared memory, and a warp's rows in registers.
#pragma once
#include "attention_rows.cuh"

// A warp's registers hold at most 128 channels. A wider head is cut into slices of that many, and
// SLICES neighbouring warps take the same rows. An SM's registers hold eight warps.
constexpr int SLICE = N < 128 ? N : 128, SLICES = N / SLICE, SLICE_TILES = SLICE / TILE;
constexpr int WARPS = SLICES > 1 ? 8 : 4, THREADS = 32 * WARPS, BLOCKS_PER_SM = 8 / WARPS;

// Tokens per pipeline stage, and the stages: as many as fit in 99 KB.
constexpr int TOKEN_BYTES = N * sizeof(real), STAGES = TOKEN_BYTES > 1024 ? 1 : 2;
constexpr int STAGE_TOKENS = TOKEN_BYTES > 512 ? 16 : TOKEN_BYTES > 256 ? 32 : 64;
constexpr int STAGE_TILES = STAGE_TOKENS / TILE;

// Where registers allow, a warp has two 16-row tiles, and each read of shared memory serves both.
constexpr int WARP_TILES = FAST && N <= 64 ? 2 : 1;
constexpr int WARP_ROWS = TILE * WARP_TILES, ROWS = WARPS / SLICES * WARP_ROWS;

// This warp's first row in the block, and its first channel.
DEVICE int warp_row() { return WARP_ROWS * (warp_index() / SLICES); }
DEVICE int slice_start() { return SLICE * (warp_index() % SLICES); }

// One head in global memory: a token's N channels start at `first + token * stride`.
template <typename Element>
struct Head {
  Element* first;
  int stride;

  DEVICE Element* operator[](int token) const {
    // In bytes and unsigned, an address takes one instruction.
    return (Element*)((const char*)first + u64(u32(token)) * u32(stride * sizeof(Element)));
  }
};

struct alignas(16) SharedTile {
  static constexpr int STRIDE = N + 8;  // padded against bank conflicts
  static constexpr int PER_WARP = STAGE_TOKENS / WARPS;  // the tokens that one warp copies
  real data[STAGE_TOKENS * STRIDE];

  // The row of the tile whose token this lane passes to `fill`.
  static DEVICE int lane_token() { return PER_WARP * warp_index() + lane_index() % PER_WARP; }

  // The 16x16 tile at token 16t and the slice's channel 16c as mma's right operand, or transposed.
  DEVICE Transposed tile(int t, int c) const {
    return {read_shared<true, true>(data + slice_start() + TILE * (t * STRIDE + c), STRIDE)};
  }
  DEVICE Transposed transposed_tile(int t, int c) const {
    return {read_shared<false, true>(data + slice_start() + TILE * (t * STRIDE + c), STRIDE)};
  }
};

// Starts copying the same tokens of two heads, gathered in any order. The whole block calls it.
DEVICE void fill(SharedTile& a, Head<const real> from_a, SharedTile& b, Head<const real> from_b,
                 int token) {
  constexpr int RUN = 16 / sizeof(real), LANES = lanes_for(N / RUN);  // which copy one token
  int t = lane_index() / LANES, c = lane_index() % LANES * RUN;
  int to = (SharedTile::PER_WARP * warp_index() + t) * SharedTile::STRIDE + c;
  from_a.first += c, from_b.first += c;
#pragma unroll
  for (int down = 0; down < SharedTile::PER_WARP; down += 32 / LANES) {
    int theirs = __shfl_sync(ALL_LANES, token, t + down);
#pragma unroll
    for (int across = 0; across < N; across += LANES * RUN) {
      copy_async(a.data + to + down * SharedTile::STRIDE + across, from_a[theirs] + across, true);
      copy_async(b.data + to + down * SharedTile::STRIDE + across, from_b[theirs] + across, true);
    }
  }
}

// ---- A warp's rows ----

// A register tile is WARP_ROWS x 16 floats. PerWarpRow is one float for each of a lane's rows.
using RegTile = Values<8 * WARP_TILES>;
using PerWarpRow = Values<2 * WARP_TILES>;

// Which of this lane's rows holds its element e, and the index of its row r in the block.
DEVICE int lane_row(int e) { return own_row<RegTile::SIZE, PerWarpRow::SIZE>(e); }
DEVICE int block_row(int r) { return warp_row() + 8 * r + row_of(0); }

DEVICE RegTile along_warp_columns(const float* from) {
  Values<2> left = load<2>(from + column_of(0)), right = load<2>(from + column_of(4));
  return RegTile::each([&](int e) { return e % 8 < 4 ? left[e % 2] : right[e % 2]; });
}

// sum += a b, for the 16x16 tile m of the sum.
template <bool MIRRORED = false>
DEVICE void mma(RegTile& sum, int m, Operand a, Transposed b) {
  Tile part = tile_of(sum, m);
  mma<MIRRORED>(part, a, b);
#pragma unroll
  for (int e = 0; e < 8; ++e) sum[8 * m + e] = part[e];
}

// The warp's slice of its rows, as mma's left operand. Its dot products cover only that slice.
struct RowOperands {
  Operand tiles[WARP_TILES][SLICE_TILES];

  // This lane's row r is `tokens[r]`.
  DEVICE RowOperands(Head<const real> from, const int (&tokens)[2 * WARP_TILES]) {
    from.first += slice_start();
#pragma unroll
    for (int r = 0; r < 2 * WARP_TILES; ++r) {
#pragma unroll
      for (int run = 0; run < SLICE / 8; run += WIDE) {
        Wide x = exchanged(fetch<2 * WIDE>(from[tokens[r]] + 8 * run + WIDE * column_of(0)));
#pragma unroll
        for (int i = run; i < run + WIDE; ++i)
          tiles[r / 2][i / 2].quarters[i % 2 * 2 + r % 2] = x.pairs[i - run];
      }
    }
  }

  // Each row's dot products with tokens 16t to 16t + 15 of a shared tile.
  template <bool MIRRORED = false>
  DEVICE RegTile dot(const SharedTile& shared, int t) const {
    RegTile products{};
#pragma unroll
    for (int c = 0; c < SLICE_TILES; ++c) {
      Transposed right = shared.transposed_tile(t, c);
#pragma unroll
      for (int m = 0; m < WARP_TILES; ++m) mma<MIRRORED>(products, m, tiles[m][c], right);
    }
    return products;
  }

  // Each row's dot product with the same row of `other`, in the same order of summation as above.
  DEVICE PerWarpRow dot(const RowOperands& other) const {
    PerWarpRow result;
#pragma unroll
    for (int m = 0; m < WARP_TILES; ++m) {
      Tile products{};
#pragma unroll
      for (int c = 0; c < SLICE_TILES; ++c) mma(products, tiles[m][c], other.tiles[m][c].t());
      PerRow own = diagonal(products);
      result[2 * m] = own[0], result[2 * m + 1] = own[1];
    }
    return result;
  }
};

// The float32 accumulator of the warp's slice of its rows.
struct Accumulator {
  RegTile channels[SLICE_TILES] = {};

  // Adds weights (WARP_ROWS x 16) times tokens 16t to 16t + 15 of a shared tile.
  DEVICE void add(const RegTile& weights, const SharedTile& shared, int t) {
    Operand left[WARP_TILES];
#pragma unroll
    for (int m = 0; m < WARP_TILES; ++m) left[m] = rounded(tile_of(weights, m));
#pragma unroll
    for (int c = 0; c < SLICE_TILES; ++c) {
      Transposed right = shared.tile(t, c);
#pragma unroll
      for (int m = 0; m < WARP_TILES; ++m) mma(channels[c], m, left[m], right);
    }
  }

  template <typename Factor>
  DEVICE void scale(Factor factor) {
#pragma unroll
    for (int c = 0; c < SLICE_TILES; ++c) channels[c] *= factor;
  }

  // Stores the block's rows from row `first` on, leaving out those from `end` on.
  DEVICE void write(Head<real> to, int first, int end) const {
#pragma unroll
    for (int r = 0; r < 2 * WARP_TILES; ++r) {
      int row = first + block_row(r);
      write_row<SLICE_TILES>(to[row] + slice_start(), row < end, r % 2,
                             [&](int c) { return tile_of(channels[c], r / 2); });
    }
  }
};

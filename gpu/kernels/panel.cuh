// Some tokens of one head in shared memory, and their products with the rows that a warp holds.
#pragma once
#include "tile.cuh"

constexpr int WARPS = 4, THREADS = 32 * WARPS;

// Half as long where four panels would not fit in 99 KB.
constexpr int PANEL = N * sizeof(real) > 256 ? 32 : 64;
constexpr int PANEL_TILES = PANEL / TILE;

// Where registers allow, a warp has two tiles of rows, and each read of a panel serves both.
constexpr int WARP_TILES = FAST && N <= 64 ? 2 : 1;
constexpr int WARP_ROWS = TILE * WARP_TILES, ROWS = WARPS * WARP_ROWS;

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

struct alignas(16) Panel {
  static constexpr int STRIDE = N + 8;  // the padding spreads a column over the banks
  static constexpr int SHARE = PANEL / WARPS;  // the tokens that one warp copies
  real data[PANEL * STRIDE];

  // The place in a panel whose token this lane names to `fill`.
  static DEVICE int named() { return SHARE * warp_index() + lane_index() % SHARE; }

  // Tokens 16t to 16t + 15 by channels 16c to 16c + 15 as a right factor, and its transpose.
  DEVICE Transposed tile(int t, int c) const {
    return {read_shared<true, true>(data + TILE * (t * STRIDE + c), STRIDE)};
  }
  DEVICE Transposed transposed_tile(int t, int c) const {
    return {read_shared<false, true>(data + TILE * (t * STRIDE + c), STRIDE)};
  }
};

// The whole block starts copying the same tokens, in any order, of two heads.
DEVICE void fill(Panel& a, Head<const real> from_a, Panel& b, Head<const real> from_b, int token) {
  constexpr int RUN = 16 / sizeof(real), PER_TOKEN = N / RUN;
  int t = lane_index() / PER_TOKEN, c = lane_index() % PER_TOKEN * RUN;
  int to = (Panel::SHARE * warp_index() + t) * Panel::STRIDE + c;
  from_a.first += c, from_b.first += c;
#pragma unroll
  for (int down = 0; down < Panel::SHARE; down += 32 / PER_TOKEN) {
    int theirs = __shfl_sync(ALL_LANES, token, t + down);
    copy_async(a.data + to + down * Panel::STRIDE, from_a[theirs], true);
    copy_async(b.data + to + down * Panel::STRIDE, from_b[theirs], true);
  }
}

// ---- A warp's rows ----

// WARP_TILES tiles, one above the other, and one number for each of this lane's rows of them.
using Stack = Values<8 * WARP_TILES>;
using PerStackRow = Values<2 * WARP_TILES>;

// Which of this lane's rows holds its element e, and where that row stands in the block.
DEVICE int stack_row(int e) { return own_row<Stack::SIZE, PerStackRow::SIZE>(e); }
DEVICE int block_row(int r) { return WARP_ROWS * warp_index() + 8 * r + row_of(0); }

DEVICE Stack along_stack_columns(const float* from) {
  Values<2> left = load<2>(from + column_of(0)), right = load<2>(from + column_of(4));
  return Stack::each([&](int e) { return e % 8 < 4 ? left[e % 2] : right[e % 2]; });
}

// sum += a b, for tile m of the sum.
template <bool MIRRORED = false>
DEVICE void mma(Stack& sum, int m, Operand a, Transposed b) {
  Tile part = tile_of(sum, m);
  mma<MIRRORED>(part, a, b);
#pragma unroll
  for (int e = 0; e < 8; ++e) sum[8 * m + e] = part[e];
}

// A row's pairs alternate between four lanes. In memory each lane moves WIDE neighbouring pairs
// instead, and this exchange leads from either order to the other.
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

// A vector of N channels for each of the warp's rows, as a left factor.
struct Vectors {
  Operand tiles[WARP_TILES][HEAD_TILES];

  // This lane's row r is `tokens[r]`.
  DEVICE Vectors(Head<const real> from, const int (&tokens)[2 * WARP_TILES]) {
#pragma unroll
    for (int r = 0; r < 2 * WARP_TILES; ++r) {
#pragma unroll
      for (int run = 0; run < N / 8; run += WIDE) {
        Wide x = exchanged(fetch<2 * WIDE>(from[tokens[r]] + 8 * run + WIDE * column_of(0)));
#pragma unroll
        for (int i = run; i < run + WIDE; ++i)
          tiles[r / 2][i / 2].quarters[i % 2 * 2 + r % 2] = x.pairs[i - run];
      }
    }
  }

  // Each row's products with tokens 16t to 16t + 15 of a panel.
  template <bool MIRRORED = false>
  DEVICE Stack dot(const Panel& panel, int t) const {
    Stack products{};
#pragma unroll
    for (int c = 0; c < HEAD_TILES; ++c) {
      Transposed right = panel.transposed_tile(t, c);
#pragma unroll
      for (int m = 0; m < WARP_TILES; ++m) mma<MIRRORED>(products, m, tiles[m][c], right);
    }
    return products;
  }

  // Each row's product with the same row of `other`, summed just as those with a panel are.
  DEVICE PerStackRow dot(const Vectors& other) const {
    PerStackRow result;
#pragma unroll
    for (int m = 0; m < WARP_TILES; ++m) {
      Tile products{};
#pragma unroll
      for (int c = 0; c < HEAD_TILES; ++c) mma(products, tiles[m][c], other.tiles[m][c].t());
      PerRow own = diagonal(products);
      result[2 * m] = own[0], result[2 * m + 1] = own[1];
    }
    return result;
  }
};

// A weighted sum of vectors for each of the warp's rows.
struct Sums {
  Stack channels[HEAD_TILES] = {};

  // Adds tokens 16t to 16t + 15 of a panel.
  DEVICE void add(const Stack& weights, const Panel& panel, int t) {
    Operand left[WARP_TILES];
#pragma unroll
    for (int m = 0; m < WARP_TILES; ++m) left[m] = rounded(tile_of(weights, m));
#pragma unroll
    for (int c = 0; c < HEAD_TILES; ++c) {
      Transposed right = panel.tile(t, c);
#pragma unroll
      for (int m = 0; m < WARP_TILES; ++m) mma(channels[c], m, left[m], right);
    }
  }

  template <typename Factor>
  DEVICE void scale(Factor factor) {
#pragma unroll
    for (int c = 0; c < HEAD_TILES; ++c) channels[c] *= factor;
  }

  // The block's rows are those from `first` on, as far as they lie before `end`.
  DEVICE void write(Head<real> to, int first, int end) const {
#pragma unroll
    for (int r = 0; r < 2 * WARP_TILES; ++r) {
      int row = first + block_row(r);
#pragma unroll
      for (int run = 0; run < N / 8; run += WIDE) {
        Wide x;
#pragma unroll
        for (int i = run; i < run + WIDE; ++i)
          x.pairs[i - run] = rounded(tile_of(channels[i / 2], r / 2)).quarters[i % 2 * 2 + r % 2];
        x = exchanged(x);
        if (row < end) *reinterpret_cast<Wide*>(to[row] + 8 * run + WIDE * column_of(0)) = x;
      }
    }
  }
};

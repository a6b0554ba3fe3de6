// 16x16 register tiles, held by one warp, and their matmul on tensor cores.
//
// A Tile holds float32 results. An Operand is a Tile rounded to `real`, ready to be multiplied.
// Both have one layout: four 8x8 quarters, left column first, and in each quarter lane 4g + t has
// row g, columns 2t and 2t + 1. So a result becomes the next operand without leaving its lane.
#pragma once
#include "reduce.cuh"

constexpr int TILE = 16;
constexpr int HEAD_TILES = N / TILE;

using Tile = Values<8>;

// Where this lane's element e of a Tile stands.
DEVICE int row_of(int e) { return lane_index() / 4 + 8 * (e / 2 % 2); }
DEVICE int column_of(int e) { return lane_index() % 4 * 2 + e % 2 + 8 * (e / 4); }

struct Transposed;

struct alignas(16) Operand {
  Pair<real> quarters[4];

  // The transpose. As the right operand of `mma` it is free; anywhere else it moves data.
  DEVICE Transposed t() const;
};

DEVICE Pair<bf16> transpose_quarter(Pair<bf16> pair) { return {movmatrix(pair.bits)}; }

DEVICE Pair<float> transpose_quarter(Pair<float> pair) {
  int g = lane_index() / 4;
  auto element = [&](int row) {
    float x = __shfl_sync(ALL_LANES, pair.x(), 4 * row + g / 2);
    float y = __shfl_sync(ALL_LANES, pair.y(), 4 * row + g / 2);
    return g % 2 ? y : x;
  };
  float first = element(column_of(0));
  return {first, element(column_of(1))};
}

struct Transposed {
  Operand of;

  DEVICE operator Operand() const {
    return {transpose_quarter(of.quarters[0]), transpose_quarter(of.quarters[2]),
            transpose_quarter(of.quarters[1]), transpose_quarter(of.quarters[3])};
  }
};

DEVICE Transposed Operand::t() const { return {*this}; }

DEVICE Operand rounded(Tile x) {
  Operand result;
#pragma unroll
  for (int q = 0; q < 4; ++q) result.quarters[q] = Pair<real>::of(x[2 * q], x[2 * q + 1]);
  return result;
}

DEVICE Tile widened(Operand x) {
  return Tile::each([&](int e) { return e % 2 ? x.quarters[e / 2].y() : x.quarters[e / 2].x(); });
}

// ---- Matmul: sum += a b. With MIRRORED, the result has the same bits as (bᵀ aᵀ)ᵀ. ----

#if FAST

template <bool MIRRORED = false>
DEVICE void mma(Tile& sum, Operand a, Transposed b) {
  const auto &p = a.quarters, &q = b.of.quarters;
  u32 left[4] = {p[0].bits, p[1].bits, p[2].bits, p[3].bits};
  mma_bf16(sum.v, left, q[0].bits, q[2].bits);
  mma_bf16(sum.v + 4, left, q[1].bits, q[3].bits);
}

#else

// 3xTF32: a float is a tf32 high part plus a remainder. Three matmuls of these match float32.
DEVICE u32 high(float x) { return (__float_as_uint(x) + 0x1000) & 0xffffe000; }
DEVICE u32 low(float x) { return __float_as_uint(x - __uint_as_float(high(x))); }

// The instruction gives a lane inner indices t and t + 4, not 2t and 2t + 1. Both operands are
// permuted alike, so the sum is the same.
template <bool MIRRORED = false>
DEVICE void mma(Tile& sum, Operand a, Transposed b) {
#pragma unroll
  for (int inner = 0; inner < 4; inner += 2) {
    Pair<float> top = a.quarters[inner], bottom = a.quarters[inner + 1];
    u32 a_high[4] = {high(top.x()), high(bottom.x()), high(top.y()), high(bottom.y())};
    u32 a_low[4] = {low(top.x()), low(bottom.x()), low(top.y()), low(bottom.y())};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Pair<float> right = b.of.quarters[inner + half];
      if (!MIRRORED) mma_tf32(sum.v + 4 * half, a_low, high(right.x()), high(right.y()));
      mma_tf32(sum.v + 4 * half, a_high, low(right.x()), low(right.y()));
      if (MIRRORED) mma_tf32(sum.v + 4 * half, a_low, high(right.x()), high(right.y()));
      mma_tf32(sum.v + 4 * half, a_high, high(right.x()), high(right.y()));
    }
  }
}

#endif

// ---- Memory. `stride` is the distance between rows. Rows from `rows` on read as zero. ----

template <typename Element>
DEVICE Pair<Element> read_quarter(const Element* from, i64 stride, int rows, int q) {
  if (row_of(2 * q) >= rows) return {};
  return *reinterpret_cast<const Pair<Element>*>(from + row_of(2 * q) * stride + column_of(2 * q));
}

DEVICE Operand read_operand(const real* from, i64 stride, int rows = TILE) {
  Operand result;
#pragma unroll
  for (int q = 0; q < 4; ++q) result.quarters[q] = read_quarter(from, stride, rows, q);
  return result;
}

template <typename Element>
DEVICE Tile read_tile(const Element* from, i64 stride, int rows = TILE) {
  return Tile::each([&](int e) {
    Pair<Element> pair = read_quarter(from, stride, rows, e / 2);
    return e % 2 ? pair.y() : pair.x();
  });
}

template <typename Element>
DEVICE void write_tile(Element* to, i64 stride, Tile x, int rows = TILE) {
#pragma unroll
  for (int e = 0; e < 8; e += 2)
    if (row_of(e) < rows) store(to + row_of(e) * stride + column_of(e), Values<2>{x[e], x[e + 1]});
}

// ---- Whole tiles in shared memory, or their transposes. Rows are 16-byte aligned. ----

// The offset of the row that this lane passes to ldmatrix or stmatrix, for either quarter order.
DEVICE int lane_offset(int stride, bool down_first) {
  int first = lane_index() / 8 % 2, second = lane_index() / 16;
  int down = down_first ? first : second, across = down_first ? second : first;
  return (lane_index() % 8 + 8 * down) * stride + 8 * across;
}

// `mma` wants the RIGHT operand's quarters in another order. Loading them so saves register moves.
template <bool TRANSPOSE, bool RIGHT = false>
DEVICE Operand read_shared(const real* corner, int stride) {
#if FAST
  u32 bits[4];
  ldmatrix<TRANSPOSE>(bits, corner + lane_offset(stride, TRANSPOSE == RIGHT));
  return {{{bits[0]}, {bits[1 + RIGHT]}, {bits[2 - RIGHT]}, {bits[3]}}};
#else
  if (!TRANSPOSE) return read_operand(corner, stride);
  return rounded(Tile::each([&](int e) { return corner[column_of(e) * stride + row_of(e)]; }));
#endif
}

template <bool TRANSPOSE>
DEVICE void write_shared(real* corner, int stride, Operand x) {
#if !FAST
  if (TRANSPOSE) {
#pragma unroll
    for (int e = 0; e < 8; ++e) corner[column_of(e) * stride + row_of(e)] = widened(x)[e];
  } else {
    write_tile(corner, stride, widened(x));
  }
#elif defined(HAS_STMATRIX)
  const auto& q = x.quarters;
  real* row = corner + lane_offset(stride, !TRANSPOSE);
  stmatrix<TRANSPOSE>(row, q[0].bits, q[1].bits, q[2].bits, q[3].bits);
#else
  if (TRANSPOSE) x = x.t();
#pragma unroll
  for (int q = 0; q < 4; ++q) {
    real* pair = corner + row_of(2 * q) * stride + column_of(2 * q);
    *reinterpret_cast<Pair<real>*>(pair) = x.quarters[q];
  }
#endif
}

// ---- Masks and reductions ----

// x where keep(row, column), and 0 elsewhere.
template <typename F>
DEVICE Tile where(F keep, Tile x) {
  return Tile::each([&](int e) { return keep(row_of(e), column_of(e)) ? x[e] : 0; });
}

// One number for each of this lane's two rows.
using PerRow = Values<2>;

// A lane holds n elements in `rows` rows, of Tiles that stand side by side or one above the other.
// Returns which of those rows holds its element e.
template <int n, int rows>
DEVICE int own_row(int e) {
  return e / (2 * n / rows) * 2 + e / 2 % 2;
}

template <int n>
DEVICE Tile tile_of(const Values<n>& x, int t) {
  return Tile::each([&](int e) { return x[8 * t + e]; });
}

template <typename Tiles = Tile, int rows>
DEVICE Tiles along_rows(Values<rows> x) {
  return Tiles::each([&](int e) { return x[own_row<Tiles::SIZE, rows>(e)]; });
}

// Broadcasts from[0..15] to every row.
DEVICE Tile along_columns(const float* from) {
  return Tile::each([&](int e) { return from[column_of(e)]; });
}

template <typename Op>
DEVICE PerRow reduce_rows(Tile x) {
  return PerRow::each([&](int r) {
    float own = Op::of(Op::of(x[2 * r], x[2 * r + 1]), Op::of(x[2 * r + 4], x[2 * r + 5]));
    return across_lanes<Op, 4>(own);
  });
}

// Reduces this lane's part of each row into `so_far`. `across_row` then reduces over the lanes.
template <typename Op, int rows, int n>
DEVICE Values<rows> fold_rows(Values<rows> so_far, const Values<n>& x) {
#pragma unroll
  for (int e = 0; e < n; ++e) {
    float& row = so_far[own_row<n, rows>(e)];
    row = Op::of(row, x[e]);
  }
  return so_far;
}

template <typename Op, int rows>
DEVICE Values<rows> across_row(Values<rows> x) {
  return map(x, [](float e) { return across_lanes<Op, 4>(e); });
}

// Lane 4g + g / 2 holds the diagonal's elements in rows g and g + 8.
DEVICE PerRow diagonal(Tile x) {
  int g = lane_index() / 4;
  return PerRow::each([&](int r) {
    return __shfl_sync(ALL_LANES, g % 2 ? x[6 * r + 1] : x[6 * r], 4 * g + g / 2);
  });
}

// Column t is the sum of columns t to 15.
DEVICE Tile suffix_sums(Tile x) {
  Values<4> total = Values<4>::each([&](int q) { return x[2 * q] + x[2 * q + 1]; }), after{};
#pragma unroll
  for (int distance = 1; distance < 4; distance *= 2) {
    auto theirs = map(total, [&](float e) { return __shfl_xor_sync(ALL_LANES, e, distance); });
    if (!(lane_index() & distance)) after += theirs;
    total += theirs;
  }
  after[0] += total[2], after[1] += total[3];  // the left quarters continue into the right ones
  return Tile::each([&](int e) { return (e % 2 ? x[e] : x[e] + x[e + 1]) + after[e / 2]; });
}

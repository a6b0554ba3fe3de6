// LayerNorm followed by SHIFTS token shifts, in one pass. With no shift it is a plain LayerNorm.
// In oracle/ops these are layer_norm.py and token_shift.py.
//
//   x (rows, C), C a multiple of CHANNELS; positions (rows), 0 where a document starts
//   vectors (2 + SHIFTS, C): the norm's weight and bias, then each shift's mix
//   y (OUTPUTS, rows, C); stats (rows, 2): mean and rstd, saved for the backward
//   partial (row blocks, 2 + SHIFTS, C): each block's gradients of the vectors
//
// With CARRY, the rows are segments of T tokens. `before` (B, C) is the normed token before each,
// and `after` its own last. `before` and `dbefore` may be null if every segment starts a document.
//
// Grid: the row blocks. Block: C / CHANNELS threads rounded up to a warp, at most MAX_THREADS.
// Both kernels fetch their next rows before they reduce, so memory stays busy during the barriers.
#include "row_block.cuh"

constexpr float EPS = 1e-5f;
constexpr int OUTPUTS = SHIFTS ? SHIFTS : 1;
constexpr int WEIGHT = 0, BIAS = 1, MIX = 2, VECTORS = MIX + SHIFTS;
constexpr int WARPS = MAX_THREADS / 32;
constexpr int GROUP = WARPS <= 8 ? 4 : 2;  // rows that share the forward's reductions
// With few shifts, the registers of a multiprocessor are enough for two blocks.
constexpr int BLOCKS = SHIFTS <= 1 && WARPS <= 8 ? 2 : 1;

constexpr int AHEAD = 3;  // the rows by which the backward prefetches

using Fetched = Packed<real, CHANNELS>;
using PerRow = Values<GROUP>;

extern "C" __global__ void __launch_bounds__(MAX_THREADS, BLOCKS) norm_shift_forward(
    const real* x, const int* positions, const float* vectors, const float* before, real* y,
    float* stats, float* after, i64 rows, int T, int C, int block_rows) {
  wait_for_earlier_kernels();
  RowBlock block(rows, C, block_rows);
  Fetched upcoming[GROUP];
  int upcoming_positions[GROUP];
  auto fetch_group = [&](i64 first) {
#pragma unroll
    for (int i = 0; i < GROUP; ++i) {
      i64 row = min(first + i, block.end - 1);
      upcoming[i] = fetch<CHANNELS>(x + block.offset(row));
      upcoming_positions[i] = positions[row];
    }
  };
  // A shift also needs the row before the block's first.
  i64 first = SHIFTS && block.begin ? block.begin - 1 : block.begin;
  fetch_group(first);

  Vec p[VECTORS], previous{};
#pragma unroll
  for (int i = 0; i < VECTORS; ++i) p[i] = load<CHANNELS>(vectors + block.offset(i));

  for (; first < block.end; first += GROUP) {
    Vec input[GROUP];
    bool starts_document[GROUP];
#pragma unroll
    for (int i = 0; i < GROUP; ++i)
      input[i] = unpack(upcoming[i]), starts_document[i] = upcoming_positions[i] == 0;
    if (first + GROUP < block.end) fetch_group(first + GROUP);

    auto row_sums = [&](PerRow own, int buffer) {
      return buffered_block_sum<WARPS>(block.live() ? own : PerRow{}, buffer);
    };
    PerRow sums = row_sums(PerRow::each([&](int i) { return sum(input[i]); }), 0);
    PerRow mean = map(sums, [&](float e) { return e / C; });
    auto centred = [&](int i) { return input[i] - mean[i]; };
    PerRow squares = PerRow::each([&](int i) { return sum(centred(i) * centred(i)); });
    PerRow variance = row_sums(squares, 1) * (1.0f / C);

#pragma unroll
    for (int i = 0; i < GROUP; ++i) {
      i64 row = first + i;
      float scale = rsqrtf(variance[i] + EPS);
      Vec normed = centred(i) * scale * p[WEIGHT] + p[BIAS];
      if (CARRY && before && row < rows && row % T == 0) previous = block.read(before, row / T);
      Vec change = (starts_document[i] ? Vec{} : previous) - normed;
      previous = normed;
      if (row < block.begin || row >= block.end) continue;
      if (threadIdx.x == 0) store(stats + 2 * row, Values<2>{mean[i], scale});
      if (CARRY && row % T == T - 1) block.write(after, row / T, normed);
      if constexpr (SHIFTS == 0) block.write(y, row, normed);
#pragma unroll
      for (int s = 0; s < SHIFTS; ++s) block.write(y, s * rows + row, normed + change * p[MIX + s]);
    }
  }
}

// A row of x with its statistics.
struct Input {
  Fetched x;
  float mean, scale;

  DEVICE Vec unit() const {  // x normalised, without an FMA, so equal rows differ by exactly 0
    return map(unpack(x), [&](float e) { return __fmul_rn(e - mean, scale); });
  }
};

// dx = dresidual (if not null) + the gradient that comes through the norm.
extern "C" __global__ void __launch_bounds__(MAX_THREADS, BLOCKS) norm_shift_backward(
    const real* dy, const real* dresidual, const real* x, const int* positions,
    const float* vectors, const float* stats, const float* before, const float* dafter, real* dx,
    float* dbefore, float* partial, i64 rows, int T, int C, int block_rows) {
  RowBlock block(rows, C, block_rows);
  auto vector = [&](int i) { return load<CHANNELS>(vectors + block.offset(i)); };
  auto fetch_input = [&](i64 row) {
    return Input{fetch<CHANNELS>(x + block.offset(row)), stats[2 * row], stats[2 * row + 1]};
  };

  // What a row needs from memory. Its own x was loaded with the row after it.
  Fetched own[OUTPUTS], bypass{};
  Input earlier;
  int position;
  auto fetch_row = [&](i64 row) {
    i64 at = block.offset(row);
#pragma unroll
    for (int s = 0; s < OUTPUTS; ++s) own[s] = fetch<CHANNELS>(dy + s * rows * C + at);
    if (dresidual) bypass = fetch<CHANNELS>(dresidual + at);
    earlier = fetch_input(row ? row - 1 : 0);
    position = positions[row];
  };
  auto prefetch_row = [&](i64 row) {
    if (row < block.begin) return;
    i64 at = block.offset(row);
#pragma unroll
    for (int s = 0; s < OUTPUTS; ++s) prefetch(dy + s * rows * C + at);
    if (dresidual) prefetch(dresidual + at);
    prefetch(x + (row ? at - C : at));
  };

  // Rows go last to first.
  Input last = fetch_input(block.end - 1);
  fetch_row(block.end - 1);
  for (int i = 1; i < AHEAD; ++i) prefetch_row(block.end - 1 - i);
  Vec p[VECTORS], dp[VECTORS] = {};
#pragma unroll
  for (int i = 0; i < VECTORS; ++i) p[i] = vector(i);

  Vec from_later{};  // what the next token's shifts pass back, if it is in the same document
  if (SHIFTS && block.end < rows) {
#pragma unroll
    for (int s = 0; s < SHIFTS; ++s)
      from_later += load<CHANNELS>(dy + block.offset(s * rows + block.end)) * p[MIX + s];
    if (positions[block.end] == 0) from_later = Vec{};
  }

  Vec unit = last.unit();
  float scale = last.scale;
  for (i64 row = block.end - 1; row >= block.begin; --row) {
    prefetch_row(row - AHEAD);
    Vec earlier_unit = earlier.unit(), dnormed = unpack(own[0]);
    if constexpr (SHIFTS > 0) {
      // What a shift blends in. The difference is taken before the sum over tokens, which would
      // otherwise cancel where neighbours are alike.
      Vec change = (earlier_unit - unit) * p[WEIGHT], to_earlier{};
      if (position == 0) change = -(unit * p[WEIGHT] + vector(BIAS));
      else if (CARRY && row % T == 0)
        change = block.read(before, row / T) - (unit * p[WEIGHT] + vector(BIAS));
      if (CARRY && row % T == T - 1) from_later = block.read(dafter, row / T);
#pragma unroll
      for (int s = 0; s < SHIFTS; ++s) {
        Vec d = unpack(own[s]);
        if (s > 0) dnormed += d;
        to_earlier += d * p[MIX + s];
        dp[MIX + s] += d * change;
      }
      dnormed = dnormed - to_earlier + from_later;
      from_later = position == 0 ? Vec{} : to_earlier;
      if (CARRY && dbefore && row % T == 0) block.write(dbefore, row / T, from_later);
    }
    Vec result = unpack(bypass);
    float earlier_scale = earlier.scale;
    if (row > block.begin) fetch_row(row - 1);

    dp[WEIGHT] += dnormed * unit;
    dp[BIAS] += dnormed;
    Vec dunit = dnormed * p[WEIGHT];
    Values<2> sums{sum(dunit), sum(dunit * unit)};
    auto means = buffered_block_sum<WARPS>(block.live() ? sums : Values<2>{}, row & 1) * (1.0f / C);
    block.write(dx, row, result + (dunit - means[0] - unit * means[1]) * scale);
    unit = earlier_unit, scale = earlier_scale;
  }
  block.write_partial(partial, dp);
}

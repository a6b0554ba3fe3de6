// LayerNorm followed by SHIFTS token shifts, in one pass. With no shift it is a plain LayerNorm.
//
//   x (rows, C); positions (rows), 0 where a document starts
//   vectors (2 + SHIFTS, C): the norm's weight and bias, then each shift's mix
//   y (OUTPUTS, rows, C); stats (rows, 2): mean and 1 / deviation, kept for the backward
//
// Grid: one block per strip. Block: C / 4 threads rounded up to a warp, at most MAX_THREADS.
#include "strip.cuh"

constexpr float EPS = 1e-5f;
constexpr int OUTPUTS = SHIFTS ? SHIFTS : 1;
constexpr int WEIGHT = 0, BIAS = 1, MIX = 2, VECTORS = MIX + SHIFTS;

extern "C" __global__ void __launch_bounds__(MAX_THREADS) norm_shift_forward(
    const real* x, const int* positions, const float* vectors, real* y, float* stats,
    i64 rows, int C, int strip_rows) {
  Strip strip(rows, C, strip_rows);
  Vec p[VECTORS];
#pragma unroll
  for (int i = 0; i < VECTORS; ++i) p[i] = strip.read(vectors, i);

  // A shift needs the row before the strip too.
  i64 first = SHIFTS && strip.begin ? strip.begin - 1 : strip.begin;
  Vec previous{}, upcoming = strip.read(x, first);
  for (i64 row = first; row < strip.end; ++row) {
    Vec input = upcoming;
    if (row + 1 < strip.end) upcoming = strip.read(x, row + 1);
    if (SHIFTS && positions[row] == 0) previous = Vec{};

    float mean = across_block<Sum>(sum(input)) / C;
    Vec centred = strip.live() ? input - mean : Vec{};
    float scale = rsqrtf(across_block<Sum>(sum(centred * centred)) / C + EPS);
    Vec normed = centred * scale * p[WEIGHT] + p[BIAS];

    if (row >= strip.begin) {
      if (threadIdx.x == 0) store(stats + 2 * row, Values<2>{mean, scale});
      if constexpr (SHIFTS > 0) {
#pragma unroll
        for (int s = 0; s < SHIFTS; ++s)
          strip.write(y, s * rows + row, normed + (previous - normed) * p[MIX + s]);
      } else {
        strip.write(y, row, normed);
      }
    }
    previous = normed;
  }
}

// dx = dresidual (if not null) + the gradient that comes through the norm.
extern "C" __global__ void __launch_bounds__(MAX_THREADS) norm_shift_backward(
    const real* dy, const real* dresidual, const real* x, const int* positions,
    const float* vectors, const float* stats, real* dx, float* partial,
    i64 rows, int C, int strip_rows) {
  Strip strip(rows, C, strip_rows);
  Vec p[VECTORS], dp[VECTORS] = {};
#pragma unroll
  for (int i = 0; i < VECTORS; ++i) p[i] = strip.read(vectors, i);

  auto unit_of = [&](i64 row) {  // rounded, so that equal rows differ by exactly 0
    float mean = stats[2 * row], scale = stats[2 * row + 1];
    return map(strip.read(x, row), [&](float e) { return __fmul_rn(e - mean, scale); });
  };

  // Rows go last to first. `later` is dy of the next token in the same document, or zero.
  Vec later[OUTPUTS] = {}, later_unit{};
  if (SHIFTS && strip.end < rows && positions[strip.end] > 0) {
    later_unit = unit_of(strip.end);
#pragma unroll
    for (int s = 0; s < OUTPUTS; ++s) later[s] = strip.read(dy, s * rows + strip.end);
  }

  for (i64 row = strip.end - 1; row >= strip.begin; --row) {
    float scale = stats[2 * row + 1];
    Vec unit = unit_of(row), bypass = dresidual ? strip.read(dresidual, row) : Vec{}, dnormed{};
    bool starts_document = positions[row] == 0;
    // What a shift blends in, for the next token and for a first one. The difference is taken
    // before the sum over tokens, which would otherwise cancel where neighbours are alike.
    Vec to_later = (unit - later_unit) * p[WEIGHT];
    Vec to_own = starts_document ? -(unit * p[WEIGHT] + p[BIAS]) : Vec{};
    later_unit = unit;
#pragma unroll
    for (int s = 0; s < OUTPUTS; ++s) {
      Vec own = strip.read(dy, s * rows + row);
      dnormed += own;
      if constexpr (SHIFTS > 0) {
        dnormed += (later[s] - own) * p[MIX + s];
        dp[MIX + s] += later[s] * to_later + own * to_own;
        later[s] = starts_document ? Vec{} : own;
      }
    }
    dp[WEIGHT] += dnormed * unit;
    dp[BIAS] += dnormed;
    Vec dunit = dnormed * p[WEIGHT];
    Values<2> means = across_block<Sum>(Values<2>{sum(dunit), sum(dunit * unit)}) * (1.0f / C);
    strip.write(dx, row, bypass + (dunit - means[0] - unit * means[1]) * scale);
  }
  strip.write_partial(partial, dp);
}

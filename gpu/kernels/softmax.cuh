// The softmax's scale. Scores stay unscaled, as q · k, and so does the log of their total.
#pragma once
#include "values.cuh"

constexpr float SCALE = N == 16 ? 0.25f : N == 32 ? 0.17677670f : N == 64 ? 0.125f
    : N == 96 ? 0.10206207f : N == 128 ? 0.08838835f : N == 256 ? 0.0625f : 0.044194174f;
static_assert(SCALE * SCALE * N > 0.999999f && SCALE * SCALE * N < 1.000001f);

constexpr float LOG2_E = 1.44269504f;
constexpr float LOWEST = -3.4028234e38f;  // of finite scores

// exp(SCALE (score - shift)). The difference comes first because it is exact where it matters:
// the best key then weighs exactly 1, however large its score.
template <int n>
DEVICE Values<n> weight(Values<n> score, Values<n> shift) {
  return map(score - shift, [](float e) { return exp2f(e * (SCALE * LOG2_E)); });
}

// The log-sum-exp (lse), divided by SCALE, of scores whose weights sum to `total` under `shift`.
template <int n>
DEVICE Values<n> log_sum_exp(Values<n> shift, Values<n> total) {
  return shift + map(total, [](float e) { return __logf(e) * (1 / SCALE); });
}

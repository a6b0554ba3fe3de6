// The time-mix's gates: from the raw projections to WKV's w, k, a and b.
// With BLEND, also v: the blend of this block's value with the first block's.
//
// Every tensor is (rows, C). vectors (4 + BLEND, C) are w0, a0, k_k, k_a and, with BLEND, v0.
// Grid: (strips, blocks across the channels). Block: a multiple of 32 threads.
#include "strip.cuh"

constexpr int W0 = 0, A0 = 1, K_K = 2, K_A = 3, V0 = 4, VECTORS = 4 + BLEND;
constexpr float SHORTEST = 1e-12f;

DEVICE Vec soft_clamp(Vec u) {
  return map(u, [](float e) { return fminf(e, 0) - __logf(1 + __expf(-fabsf(e))) - 0.5f; });
}

// 1 / length of each head's key, and whether that length counts at all.
struct Length {
  float inverse;
  bool clamped;

  DEVICE explicit Length(Vec key) {
    float length = sqrtf(head_sum(key * key));
    clamped = length <= SHORTEST;
    inverse = 1 / fmaxf(length, SHORTEST);
  }
};

extern "C" __global__ void gates_forward(
    const real* raw_k, const real* raw_w, const real* raw_a, const real* raw_v,
    const real* v_first, const real* v_gate, const float* vectors,
    real* w, real* k, real* a, real* b, real* v, i64 rows, int C, int strip_rows) {
  Strip strip(rows, C, strip_rows);
  Vec p[VECTORS];
#pragma unroll
  for (int i = 0; i < VECTORS; ++i) p[i] = strip.read(vectors, i);

  for (i64 row = strip.begin; row < strip.end; ++row) {
    auto in = [&](const real* tensor) { return strip.read(tensor, row); };
    Vec key = in(raw_k), u = p[W0] + in(raw_w), rate = sigmoid(p[A0] + in(raw_a));
#if BLEND
    Vec value = in(raw_v);
    strip.write(v, row, value + (in(v_first) - value) * sigmoid(p[V0] + in(v_gate)));
#endif
    Vec scaled_key = key * p[K_K], erase_key = scaled_key * Length(scaled_key).inverse;
    strip.write(w, row, soft_clamp(u));
    strip.write(k, row, key * (1 + (rate - 1) * p[K_A]));
    strip.write(a, row, -erase_key);
    strip.write(b, row, erase_key * rate);
  }
}

// `dv_later`, which may be null, is what later blocks have gathered for the first block's value.
// With BLEND, dv_first = dv_later + this block's part. Without, draw_v = dv_later + dv.
extern "C" __global__ void gates_backward(
    const real* dw, const real* dk, const real* da, const real* db, const real* dv,
    const real* dv_later, const real* raw_k, const real* raw_w, const real* raw_a,
    const real* raw_v, const real* v_first, const real* v_gate, const float* vectors,
    real* draw_k, real* draw_w, real* draw_a, real* draw_v, real* dv_first, real* dv_gate,
    float* partial, i64 rows, int C, int strip_rows) {
  Strip strip(rows, C, strip_rows);
  Vec p[VECTORS], dp[VECTORS] = {};
#pragma unroll
  for (int i = 0; i < VECTORS; ++i) p[i] = strip.read(vectors, i);

  for (i64 row = strip.begin; row < strip.end; ++row) {
    auto in = [&](const real* tensor) { return strip.read(tensor, row); };
    Vec key = in(raw_k), rate = sigmoid(p[A0] + in(raw_a));
    Vec du = in(dw) * sigmoid(-(p[W0] + in(raw_w)));
    Vec dkey = in(dk), dwrite = in(db), derase = dwrite * rate - in(da);
    Vec dvalue = in(dv), dlater = dv_later ? in(dv_later) : Vec{};
#if BLEND
    Vec share = sigmoid(p[V0] + in(v_gate));
    Vec dgate = dvalue * (in(v_first) - in(raw_v)) * share * (1 - share);
    strip.write(draw_v, row, dvalue * (1 - share));
    strip.write(dv_first, row, dlater + dvalue * share);
    strip.write(dv_gate, row, dgate);
    dp[V0] += dgate;
#else
    strip.write(draw_v, row, dlater + dvalue);
#endif

    Vec scaled_key = key * p[K_K];
    Length length(scaled_key);
    Vec erase_key = scaled_key * length.inverse;
    float along = head_sum(derase * erase_key);
    Vec dscaled_key = (derase - erase_key * (length.clamped ? 0 : along)) * length.inverse;
    Vec drate = (dwrite * erase_key + dkey * key * p[K_A]) * rate * (1 - rate);

    strip.write(draw_k, row, dkey * (1 + (rate - 1) * p[K_A]) + dscaled_key * p[K_K]);
    strip.write(draw_w, row, du);
    strip.write(draw_a, row, drate);
    dp[W0] += du;
    dp[A0] += drate;
    dp[K_K] += dscaled_key * key;
    dp[K_A] += dkey * key * (rate - 1);
  }
  strip.write_partial(partial, dp);
}

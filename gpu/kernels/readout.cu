// The time-mix's readout: out = (group_norm(y) + (r · k · r_k) v) g, head by head.
//
// Every tensor is (rows, C). vectors (3, C) are the norm's weight and bias, and r_k.
// Grid: (strips, blocks across the channels). Block: a multiple of 32 threads.
#include "strip.cuh"

constexpr float EPS = 64e-5f;
constexpr int WEIGHT = 0, BIAS = 1, R_K = 2, VECTORS = 3;

struct Ungated {
  Vec unit, value;
  float scale, bonus;

  DEVICE Ungated(Vec y, Vec r, Vec k, Vec v, const Vec (&p)[VECTORS]) {
    Vec centred = y - head_mean(y);
    scale = rsqrtf(head_mean(centred * centred) + EPS);
    unit = centred * scale;
    bonus = head_sum(r * k * p[R_K]);
    value = unit * p[WEIGHT] + p[BIAS] + bonus * v;
  }
};

extern "C" __global__ void readout_forward(
    const real* y, const real* r, const real* k, const real* v, const real* g,
    const float* vectors, real* out, i64 rows, int C, int strip_rows) {
  Strip strip(rows, C, strip_rows);
  Vec p[] = {strip.read(vectors, WEIGHT), strip.read(vectors, BIAS), strip.read(vectors, R_K)};
  for (i64 row = strip.begin; row < strip.end; ++row) {
    auto in = [&](const real* tensor) { return strip.read(tensor, row); };
    Vec gate = in(g);
    strip.write(out, row, Ungated(in(y), in(r), in(k), in(v), p).value * gate);
  }
}

extern "C" __global__ void readout_backward(
    const real* dout, const real* y, const real* r, const real* k, const real* v, const real* g,
    const float* vectors, real* dy, real* dr, real* dk, real* dv, real* dg, float* partial,
    i64 rows, int C, int strip_rows) {
  Strip strip(rows, C, strip_rows);
  Vec p[] = {strip.read(vectors, WEIGHT), strip.read(vectors, BIAS), strip.read(vectors, R_K)};
  Vec dp[VECTORS] = {};
  for (i64 row = strip.begin; row < strip.end; ++row) {
    auto in = [&](const real* tensor) { return strip.read(tensor, row); };
    Vec query = in(r), key = in(k), value = in(v), dresult = in(dout), dz = dresult * in(g);
    Ungated z(in(y), query, key, value, p);

    Vec dunit = dz * p[WEIGHT];
    float shift = head_mean(dunit), stretch = head_mean(dunit * z.unit);
    float dbonus = head_sum(dz * value);
    strip.write(dy, row, (dunit - shift - stretch * z.unit) * z.scale);
    strip.write(dr, row, dbonus * key * p[R_K]);
    strip.write(dk, row, dbonus * query * p[R_K]);
    strip.write(dv, row, dz * z.bonus);
    strip.write(dg, row, dresult * z.value);
    dp[WEIGHT] += dz * z.unit;
    dp[BIAS] += dz;
    dp[R_K] += dbonus * query * key;
  }
  strip.write_partial(partial, dp);
}

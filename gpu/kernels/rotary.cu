// All that lies between the q/k/v product and attention, in one pass: the BIAS, each query and key
// head's RMS NORM, and their rotation. Channel c of a head turns with channel c + N / 2.
// In oracle/ops the last two are rms_norm.py and rope.py.
//
//   raw, qkv (rows, C): H query heads, G of keys and G of values
//   table (rows, 2, N / 2): cos and sin; bias (C); q_norm, k_norm (N)
//
// Grid: strips by as many blocks as a row needs. Block: whole warps.
#include "strip.cuh"

static_assert(!(BIAS && NORM), "`partial` has room for one gradient");

// What a thread keeps through its strip. Value heads go through the motions too, since the whole
// warp must shuffle, and then drop the result.
struct Head {
  Vec offset, weight;
  int channel;
  bool turns;

  DEVICE Head(Strip strip, const float* bias, const float* q_norm, const float* k_norm,
              int H, int G)
      : channel(strip.channel % N), turns(strip.channel / N < H + G) {
    offset = BIAS ? strip.read(bias, 0) : Vec{};
    weight = NORM ? load<CHANNELS>((strip.channel / N < H ? q_norm : k_norm) + channel) : Vec{};
  }

  // `direction` is 1, or -1 to turn back.
  DEVICE Vec turn(Vec x, const float* table, i64 row, float direction) const {
    const float* cosines = table + row * N + channel % (N / 2);
    Vec partner = map(x, [](float e) { return __shfl_xor_sync(ALL_LANES, e, N / 2 / CHANNELS); });
    Vec sines = load<CHANNELS>(cosines + N / 2) * (channel < N / 2 ? -direction : direction);
    return x * load<CHANNELS>(cosines) + partner * sines;
  }
};

extern "C" __global__ void rotary_forward(
    const real* raw, const float* table, const float* bias, const float* q_norm,
    const float* k_norm, real* qkv, float eps, int H, int G, i64 rows, int C, int strip_rows) {
  Strip strip(rows, C, strip_rows);
  Head head(strip, bias, q_norm, k_norm, H, G);
  for (i64 row = strip.begin; row < strip.end; ++row) {
    Vec x = strip.read(raw, row) + head.offset;
    Vec normed = NORM ? x * rsqrtf(head_mean(x * x) + eps) * head.weight : x;
    Vec turned = head.turn(normed, table, row, 1);
    strip.write(qkv, row, head.turns ? turned : x);
  }
}

// Turns dqkv into draw. Only NORM reads `raw`. Unless it is null, partial (strips, C) gets the
// gradient of the bias, or of the norm's weight in each head.
extern "C" __global__ void rotary_backward(
    real* dqkv, const real* raw, const float* table, const float* bias, const float* q_norm,
    const float* k_norm, float* partial, float eps, int H, int G, i64 rows, int C, int strip_rows) {
  Strip strip(rows, C, strip_rows);
  Head head(strip, bias, q_norm, k_norm, H, G);
  Vec dvector{};
  for (i64 row = strip.begin; row < strip.end; ++row) {
    Vec dy = strip.read(dqkv, row), dx = head.turn(dy, table, row, -1);
    if constexpr (NORM) {
      Vec x = strip.read(raw, row);
      float scale = rsqrtf(head_mean(x * x) + eps);
      Vec unit = x * scale, dunit = dx * head.weight;
      dvector += dx * unit;
      dx = (dunit - unit * head_mean(dunit * unit)) * scale;
    }
    if (head.turns) strip.write(dqkv, row, dx);
    if (BIAS) dvector += head.turns ? dx : dy;
  }
  if (partial) strip.write(partial, blockIdx.x, dvector);
}

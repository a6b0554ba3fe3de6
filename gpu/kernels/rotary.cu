// The steps between the q/k/v matmul and attention, fused: the BIAS, each query and key head's RMS
// NORM, and RoPE. Channel c of a head rotates with channel c + N / 2.
// In oracle/ops the last two are rms_norm.py and rope.py.
//
//   raw, qkv (rows, C): H query heads, G of keys and G of values
//   table (rows, 2, N / 2): cos and sin; bias (C); q_norm, k_norm (N)
//
// Grid: the row blocks by as many blocks as a row needs. Block: whole warps.
#include "row_block.cuh"

static_assert(!(BIAS && NORM), "`partial` has room for one gradient");

// What a thread keeps in registers for all its rows. Value heads are rotated too, since the whole
// warp must shuffle, and then drop the result.
struct Head {
  Vec offset, weight;
  int channel;
  bool rotates;

  DEVICE Head(RowBlock block, const float* bias, const float* q_norm, const float* k_norm,
              int H, int G)
      : channel(block.channel % N), rotates(block.channel / N < H + G) {
    offset = BIAS ? block.read(bias, 0) : Vec{};
    weight = NORM ? load<CHANNELS>((block.channel / N < H ? q_norm : k_norm) + channel) : Vec{};
  }

  // `direction` is 1, or -1 for the inverse rotation.
  DEVICE Vec rotate(Vec x, const float* table, i64 row, float direction) const {
    const float* cosines = table + row * N + channel % (N / 2);
    Vec partner = map(x, [](float e) { return __shfl_xor_sync(ALL_LANES, e, N / 2 / CHANNELS); });
    Vec sines = load<CHANNELS>(cosines + N / 2) * (channel < N / 2 ? -direction : direction);
    return x * load<CHANNELS>(cosines) + partner * sines;
  }
};

extern "C" __global__ void rotary_forward(
    const real* raw, const float* table, const float* bias, const float* q_norm,
    const float* k_norm, real* qkv, float eps, int H, int G, i64 rows, int C, int block_rows) {
  RowBlock block(rows, C, block_rows);
  Head head(block, bias, q_norm, k_norm, H, G);
  for (i64 row = block.begin; row < block.end; ++row) {
    Vec x = block.read(raw, row) + head.offset;
    Vec normed = NORM ? x * rsqrtf(head_mean(x * x) + eps) * head.weight : x;
    Vec rotated = head.rotate(normed, table, row, 1);
    block.write(qkv, row, head.rotates ? rotated : x);
  }
}

// Turns dqkv into the gradient of `raw`, which only NORM reads. Unless it is null,
// partial (row blocks, C) gets the gradient of the bias, or of the norm's weight in each head.
extern "C" __global__ void rotary_backward(
    real* dqkv, const real* raw, const float* table, const float* bias, const float* q_norm,
    const float* k_norm, float* partial, float eps, int H, int G, i64 rows, int C, int block_rows) {
  RowBlock block(rows, C, block_rows);
  Head head(block, bias, q_norm, k_norm, H, G);
  Vec dvector{};
  for (i64 row = block.begin; row < block.end; ++row) {
    Vec dy = block.read(dqkv, row), dx = head.rotate(dy, table, row, -1);
    if constexpr (NORM) {
      Vec x = block.read(raw, row);
      float scale = rsqrtf(head_mean(x * x) + eps);
      Vec unit = x * scale, dunit = dx * head.weight;
      dvector += dx * unit;
      dx = (dunit - unit * head_mean(dunit * unit)) * scale;
    }
    if (head.rotates) block.write(dqkv, row, dx);
    if (BIAS) dvector += head.rotates ? dx : dy;
  }
  if (partial) block.write(partial, blockIdx.x, dvector);
}

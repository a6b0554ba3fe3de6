// Between the q/k/v matmul and attention, fused: the BIAS, each head's RMS NORM, and RoPE.
// In oracle/ops the last two are rms_norm.py and rope.py.
//
//   raw, qkv (rows, H + 2 G, N): H query heads, G of keys and G of values
//   table, q_table (rows, 2, pairs): cos and sin, for the keys and for the queries
//   bias (H + 2 G, N); q_norm, k_norm (N), to each of which `offset` is added
//
// The first `rotated` heads are rotated, the first `normed` normalised: values without a weight.
// Channel c < pairs turns with channel c + pairs, and those from 2 pairs on stay.
//
// A head takes HEAD_LANES threads, and C counts those of a row.
// Grid: the row blocks by as many blocks as a row needs. Block: 1 to 4 whole warps.
#define CHANNELS 1
#include "row_block.cuh"

static_assert(!(BIAS && NORM), "`partial` has room for one gradient");
static_assert(N / 2 <= HEAD_LANES * RUN && HEAD_LANES <= 32);

using Run = Values<RUN>;
using Runs = Values<2 * RUN>;  // a thread's two runs of channels, which turn with each other

DEVICE Runs joined(Run a, Run b) {
  return Runs::each([&](int i) { return (i < RUN ? a : b)[i % RUN]; });
}
DEVICE Run half(Runs x, int which) {
  return Run::each([&](int i) { return x[RUN * which + i]; });
}
DEVICE float mean(Runs x) { return across_lanes<Sum, HEAD_LANES>(sum(x)) * (1.0f / N); }

// A token's angles for one run of channels. By default it is the identity.
struct Rotation {
  Run cosines = Run{} + 1, sines{};

  // `direction` is 1, or -1 for the inverse rotation.
  DEVICE Runs of(Runs x, float direction) const {
    Run a = half(x, 0), b = half(x, 1), turned = direction * sines;
    return joined(a * cosines - b * turned, b * cosines + a * turned);
  }
};

// A thread's part of a head. Those that only pad a head or a warp read zeros and write nothing.
struct Head {
  int number, first, second, pairs, width;
  bool live, turns, is_normed;
  const float* angles;
  Runs weight;

  DEVICE Head(RowBlock block, const float* table, const float* q_table, const float* q_norm,
              const float* k_norm, float offset, int H, int rotated, int normed, int pairs)
      : number(block.channel / HEAD_LANES), pairs(pairs), width(block.C / HEAD_LANES * N) {
    int slot = block.channel % HEAD_LANES * RUN;
    first = slot < pairs ? slot : slot + pairs, second = slot + (slot < pairs ? pairs : N / 2);
    live = block.live() && slot < N / 2;
    turns = slot < pairs && number < rotated, is_normed = NORM && number < normed;
    angles = (number < H ? q_table : table) + slot;
    weight = Runs{} + 1;
    if (NORM && number < rotated) weight = offset + in_head(number < H ? q_norm : k_norm);
  }

  template <typename Element>
  DEVICE Runs in_head(const Element* head) const {
    return live ? joined(load<RUN>(head + first), load<RUN>(head + second)) : Runs{};
  }

  template <typename Element>
  DEVICE Runs read(const Element* tensor, i64 row) const {
    return in_head(tensor + row * width + number * N);
  }

  template <typename Element>
  DEVICE void write(Element* tensor, i64 row, Runs x) const {
    Element* head = tensor + row * width + number * N;
    if (live) store(head + first, half(x, 0)), store(head + second, half(x, 1));
  }

  // Of the row's angles, even heads prefetch the cosines and odd ones the sines.
  DEVICE void prefetch_row(i64 row, const real* tensor, const real* other = nullptr) const {
    i64 line = row * width + number * N + 2 * first % N;
    if (live) prefetch(tensor + line);
    if (live && other) prefetch(other + line);
    if (turns) prefetch(angles + 2 * row * pairs + number % 2 * pairs);
  }

  DEVICE Rotation rotation(i64 row) const {
    const float* own = angles + 2 * row * pairs;
    return turns ? Rotation{load<RUN>(own), load<RUN>(own + pairs)} : Rotation{};
  }
};

extern "C" __global__ void rotary_forward(
    const real* raw, const float* table, const float* q_table, const float* bias,
    const float* q_norm, const float* k_norm, real* qkv, float eps, float offset,
    int H, int rotated, int normed, int pairs, i64 rows, int C, int block_rows) {
  RowBlock block(rows, C, block_rows);
  Head head(block, table, q_table, q_norm, k_norm, offset, H, rotated, normed, pairs);
  Runs shift = BIAS ? head.read(bias, 0) : Runs{};
  wait_for_earlier_kernels();
  for (i64 row = block.begin; row < block.end; ++row) {
    if (row + 1 < block.end) head.prefetch_row(row + 1, raw);
    Rotation rotation = head.rotation(row);
    Runs x = head.read(raw, row) + shift;
    float scale = NORM ? rsqrtf(mean(x * x) + eps) : 1;
    head.write(qkv, row, rotation.of(head.is_normed ? x * scale * head.weight : x, 1));
  }
}

// Turns dqkv into the gradient of `raw`, which only NORM reads. Unless it is null,
// partial (row blocks, H + 2 G, N) gets the gradient of the bias, or of each head's norm.
extern "C" __global__ void __launch_bounds__(128, 4) rotary_backward(
    real* dqkv, const real* raw, const float* table, const float* q_table, const float* q_norm,
    const float* k_norm, float* partial, float eps, float offset,
    int H, int rotated, int normed, int pairs, i64 rows, int C, int block_rows) {
  RowBlock block(rows, C, block_rows);
  Head head(block, table, q_table, q_norm, k_norm, offset, H, rotated, normed, pairs);
  Runs dvector{};
  bool changes = head.turns || head.is_normed;  // the others' gradient stays as it is
  if (!__any_sync(ALL_LANES, BIAS || changes)) block.end = block.begin;  // the warp has no work
  for (i64 row = block.begin; row < block.end; ++row) {
    if (row + 1 < block.end) head.prefetch_row(row + 1, dqkv, NORM ? raw : nullptr);
    Rotation rotation = head.rotation(row);
    Runs x{}, dx{};
    if (head.live) {  // one branch, so that all loads are in flight together
      dx = head.read(dqkv, row);
      if (NORM) x = head.read(raw, row);
    }
    dx = rotation.of(dx, -1);
    if constexpr (NORM) {
      float scale = rsqrtf(mean(x * x) + eps);
      Runs unit = x * scale, dunit = dx * head.weight;
      float stretch = mean(dunit * unit);
      dvector += dx * unit;
      if (head.is_normed) dx = (dunit - unit * stretch) * scale;
    }
    if (changes) head.write(dqkv, row, dx);
    if (BIAS) dvector += dx;
  }
  if (partial) head.write(partial, blockIdx.x, dvector);
}

// norm_shift.cu's forward for a decoder's rows, which slots.cuh describes.
//
//   x (B T, C); positions, slots (B, T); vectors (2 + SHIFTS, C); y (SHIFTS, B T, C)
//   last (slots, C): each sequence's last normed token, which moves on to its row's end
//
// Grid: a block for each token. Block: C / CHANNELS threads rounded up to a warp.
#define CHANNELS (FAST ? 8 : 4)
#include "row_block.cuh"
#include "slots.cuh"

constexpr int THREADS = 4096 / CHANNELS;  // at most
constexpr float EPS = 1e-5f;
constexpr int WEIGHT = 0, BIAS = 1, MIX = 2, VECTORS = MIX + SHIFTS;

extern "C" __global__ void __launch_bounds__(THREADS) cached_shift(
    const real* x, const int* positions, const int* slots, const float* vectors, float* last,
    real* y, int T, int C) {
  RowBlock block(gridDim.x, C, 1);
  i64 row = block.begin;
  int slot = slots[row], position = positions[row], t = blockIdx.x % T;
  Vec p[VECTORS], previous{};
#pragma unroll
  for (int i = 0; i < VECTORS; ++i) p[i] = block.read(vectors, i);
  if (t == 0 && slot >= 0 && position > 0) previous = block.read(last, slot);
  wait_for_earlier_kernels();

  auto mean = [&](Vec z) { return across_block<Sum>(block.live() ? sum(z) : 0) / C; };
  auto normed_row = [&](i64 row) {
    Vec centred = block.read(x, row);
    centred -= mean(centred);
    return centred * rsqrtf(mean(centred * centred) + EPS) * p[WEIGHT] + p[BIAS];
  };
  Vec normed = normed_row(row);
  if (t > 0) previous = normed_row(row - 1);
#pragma unroll
  for (int s = 0; s < SHIFTS; ++s)
    block.write(y, s * i64(gridDim.x) + row, normed + (previous - normed) * p[MIX + s]);
  // Only the block that has read `last` may overwrite it.
  if (t > 0 || slot < 0) return;
  block.write(last, slot, T == 1 ? normed : normed_row(row + real_tokens(slots + row, T) - 1));
}

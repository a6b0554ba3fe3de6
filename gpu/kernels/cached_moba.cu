// MoBA's selection for decoding, on the cache that pages.cuh describes. Each head has its own keys.
//
//   qkv (rows, 3 H, N); selected (rows, H, top_k): the best earlier blocks first, then -1
//   means (pages, (PAGE - 1) / chunk + 1, H, N): the mean keys of the blocks that end in each page
//
// Grid: rows by H. Block: one warp.
#include "pages.cuh"
#include "reduce.cuh"

// Where the mean of the block that ends with this token lies.
DEVICE i64 mean_at(Pages pages, int last, int chunk) {
  i64 entry = pages.page(last) * ((PAGE - 1) / chunk + 1) + last % PAGE / chunk;
  return (entry * pages.G + blockIdx.y) * N;
}

// Writes the mean of each block that one of the tokens ends.
extern "C" __global__ void cached_moba_means(
    const int* positions, const int* slots, const int* table, const real* cache, float* means,
    int width, int H, int chunk) {
  int slot = slots[blockIdx.x], last = positions[blockIdx.x];
  if (slot < 0 || (last + 1) % chunk) return;
  Pages pages(table, width, slot, H);
  for (int c = 2 * lane_index(); c < N; c += 64) {
    Values<2> total{};
#pragma unroll 8
    for (int key = last + 1 - chunk; key <= last; ++key)
      total += load<2>(cache + pages.at(key, blockIdx.y) * N + c);
    store(means + mean_at(pages, last, chunk) + c, total * (1.0f / chunk));
  }
}

// Each choice is the best block among those that rank below the one before. Ties go to the earlier.
extern "C" __global__ void cached_moba_select(
    const real* qkv, const int* positions, const int* slots, const int* table, const float* means,
    int* selected, int width, int H, int chunk, int top_k) {
  i64 row = blockIdx.x;
  int blocks = slots[row] < 0 ? 0 : positions[row] / chunk, previous = -1;
  Pages pages(table, width, slots[row], H);
  const real* q = qkv + (row * 3 * H + blockIdx.y) * N;
  float ceiling = infinity();
  for (int choice = 0; choice < top_k; ++choice) {
    float best = -infinity();
    int chosen = blocks;
    for (int block = lane_index(); block < blocks; block += 32) {
      const float* mean = means + mean_at(pages, (block + 1) * chunk - 1, chunk);
      float score = 0;
      for (int c = 0; c < N; c += 4) score += sum(load<4>(q + c) * load<4>(mean + c));
      bool is_left = score < ceiling || (score == ceiling && block > previous);
      if (is_left && score > best) best = score, chosen = block;
    }
    ceiling = across_lanes<Max>(best);
    previous = -across_lanes<Max>(best == ceiling ? -chosen : -blocks);
    if (lane_index() == 0)
      selected[(row * H + blockIdx.y) * top_k + choice] = previous < blocks ? previous : -1;
  }
}

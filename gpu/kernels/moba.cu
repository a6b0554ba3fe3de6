// MoBA's selection, in float32: each query's TOP_K best earlier blocks of its document.
//
//   qkv (B,T,3,H,N); positions (B,T); means (B,H,slots,N) with slots = T / chunk
//   selected (B,T,H,TOP_K): block numbers, best first, padded with -1. Ties go to the earlier.
//
// Whole blocks never overlap, so the one that starts at token s can own slot s / chunk.
#include "values.cuh"

// Grid: B H slots. Block: N threads. A slot without a whole block gets a value that is never used.
extern "C" __global__ void moba_means(
    const real* qkv, const int* positions, float* means, int T, int H, int chunk) {
  int slots = T / chunk, head = blockIdx.x / slots % H;
  i64 row = i64(blockIdx.x / slots / H) * T;
  int covered = blockIdx.x % slots * chunk + chunk - 1;  // by any block that starts in this slot
  int begin = covered - positions[row + covered] % chunk, end = min(T, begin + chunk);
  const real* keys = qkv + ((row * 3 + 1) * H + head) * N + threadIdx.x;
  float total = 0;
#pragma unroll 8
  for (i64 t = begin; t < end; ++t) total += get(keys + t * 3 * H * N);
  means[i64(blockIdx.x) * N + threadIdx.x] = total / chunk;
}

// One thread for each of the B H T queries.
extern "C" __global__ void moba_select(
    const real* qkv, const int* positions, const float* means, int* selected,
    i64 queries, int T, int H, int chunk) {
  i64 query = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (query >= queries) return;
  int t = query % T, head = query / T % H;
  i64 token = query / T / H * T + t;
  int position = positions[token];
  const float* first_mean = means + (query / T * (T / chunk) + (t - position) / chunk) * N;
  Values<N> q = load<N>(qkv + (token * 3 * H + head) * N);

  float best[TOP_K] = {};
  int blocks[TOP_K];
  for (int i = 0; i < TOP_K; ++i) blocks[i] = -1;
  for (int block = 0; block < position / chunk; ++block) {
    float score = sum(q * load<N>(first_mean + i64(block) * N));
    // From the worst up: whatever the newcomer beats moves down a place.
    for (int i = TOP_K - 1; i >= 0; --i) {
      if (blocks[i] >= 0 && !(score > best[i])) continue;
      if (i + 1 < TOP_K) best[i + 1] = best[i], blocks[i + 1] = blocks[i];
      best[i] = score, blocks[i] = block;
    }
  }
  for (int i = 0; i < TOP_K; ++i) selected[(token * H + head) * TOP_K + i] = blocks[i];
}

// Attention for decoding: a few new tokens of one sequence, against the key/value cache.
//
//   qkv (rows, H + 2 G, N); positions (rows), below capacity; cache (capacity, 2 G, N)
//   y (rows, H, N)
//
// A query reads only the last `window` keys, its own included.
#include "attention_rows.cuh"
#include "documents.cuh"

constexpr int THREADS = 256, LANES = lanes_for(N / 8);
constexpr int RUN = N / LANES, SUBWARPS = THREADS / LANES;  // a subwarp takes one key at a time

using Run = Values<RUN>;

// Writes each token's keys and values at its position. One block per row, any block size.
extern "C" __global__ void cache_append(
    const real* qkv, const int* positions, real* cache, int H, int G) {
  const real* from = qkv + (i64(blockIdx.x) * (H + 2 * G) + H) * N;
  real* to = cache + i64(positions[blockIdx.x]) * 2 * G * N;
  for (int c = RUN * threadIdx.x; c < 2 * G * N; c += RUN * blockDim.x)
    store(to + c, load<RUN>(from + c));
}

// Grid: rows by H. Block: THREADS. Each subwarp runs an online softmax over its part of the keys.
extern "C" __global__ void __launch_bounds__(THREADS) cached_attention(
    const real* qkv, const int* positions, const real* cache, real* y, int H, int G, int window) {
  __shared__ float totals[SUBWARPS], outs[SUBWARPS][N];
  int head = blockIdx.y, subwarp = threadIdx.x / LANES, c = threadIdx.x % LANES * RUN;
  int last = positions[blockIdx.x];
  Run q = load<RUN>(qkv + (i64(blockIdx.x) * (H + 2 * G) + head) * N + c) * rsqrtf(N);

  Run out{};
  float largest = -infinity(), total = 0;
  for (int first = own_keys(last, last, window).begin; first <= last; first += SUBWARPS) {
    const real* key = cache + (i64(min(first + subwarp, last)) * 2 * G + head / (H / G)) * N + c;
    Run value = load<RUN>(key + G * N);
    float score = across_lanes<Sum, LANES>(sum(q * load<RUN>(key)));
    if (first + subwarp > last) continue;
    float peak = fmaxf(largest, score), rescale = __expf(largest - peak), p = __expf(score - peak);
    out = out * rescale + value * p, total = total * rescale + p, largest = peak;
  }

  float share = __expf(largest - across_block<Max>(largest));
  if (c == 0) totals[subwarp] = total * share;
#pragma unroll
  for (int i = 0; i < RUN; ++i) outs[subwarp][c + i] = out[i] * share;
  __syncthreads();
  for (int channel = threadIdx.x; channel < N; channel += THREADS) {
    float weighted = 0, weights = 0;
    for (int t = 0; t < SUBWARPS; ++t) weighted += outs[t][channel], weights += totals[t];
    put(y + (i64(blockIdx.x) * H + head) * N + channel, weighted / weights);
  }
}

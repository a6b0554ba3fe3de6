// delta_rule.cu's forward for one token of each sequence, on states that stay in their slots.
//
//   q, k (B, H / group, N); v, y (B, H, N); beta, g (B, H); states (slots, H, N, N)
//   positions, slots (B): a row whose slot is -1 starts from zero, and keeps nothing
//
// Grid: a thread for four key channels of every ROWS value channels, in blocks of whole warps.
#include "row_block.cuh"

constexpr int LANES = N / CHANNELS, ROWS = 8;

extern "C" __global__ void delta_step(
    const real* q, const real* k, const real* v, const float* beta, const float* g,
    const int* positions, const int* slots, float* states, real* y, int H, int group) {
  i64 thread = i64(blockIdx.x) * blockDim.x + threadIdx.x, top = thread / LANES * ROWS;
  int head = top / N, row = head / H, slot = slots[row], channel = thread % LANES * CHANNELS;
  states += (i64(slot - row) * H * N + top) * N + channel;
  bool goes_on = slot >= 0 && positions[row] > 0;
  Vec S[ROWS];
#pragma unroll
  for (int i = 0; i < ROWS; ++i) S[i] = goes_on ? load<CHANNELS>(states + i * N) : Vec{};
  wait_for_earlier_kernels();

  i64 shared = i64(head / group) * N + channel;
  Vec query = load<CHANNELS>(q + shared) * rsqrtf(N), key = load<CHANNELS>(k + shared);
  Values<ROWS> values = load<ROWS>(v + top), results;
  float decay = __expf(g[head]), share = beta[head];
#pragma unroll
  for (int i = 0; i < ROWS; ++i) {
    S[i] *= decay;
    S[i] += share * (values[i] - head_sum(S[i] * key)) * key;
    if (slot >= 0) store(states + i * N, S[i]);
    results[i] = head_sum(S[i] * query);
  }
  if (channel == 0) store(y + top, results);
}

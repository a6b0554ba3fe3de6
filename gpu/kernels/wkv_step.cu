// gated_wkv.cu's forward for one token of each sequence, on states that stay in their slots.
//
//   r ... g, out (B, H, N); vectors (7 or 8, H, N): as in gates.cuh
//   positions, slots (B): a row whose slot is -1 starts from zero, and keeps nothing
//   states (slots, H, N, N); initial (H, N, N), or null for zero: the state before position 0
//
// Grid: B H. Block: THREADS. A thread has four key channels of ROWS value channels.
#include "row_block.cuh"

constexpr int THREADS = 128, LANES = N / CHANNELS, ROWS = N * LANES / THREADS;
constexpr float MIN_LOG_DECAY = -0.60653066f, NORM_EPS = 1e-12f, EPS = 64e-5f;

enum Vector { WEIGHT, BIAS, R_K, W0, A0, K_K, K_A, V0 };

extern "C" __global__ void __launch_bounds__(THREADS, 6) wkv_step(
    const real* r, const real* raw_k, const real* raw_w, const real* raw_a, const real* raw_v,
    const real* v_first, const real* v_gate, const real* g, const float* vectors,
    const int* positions, const int* slots, const float* initial, float* states, real* out, int H) {
  __shared__ Packed<float, CHANNELS> y[LANES];
  int row = blockIdx.x / H, head = blockIdx.x % H, slot = slots[row];
  int channel = threadIdx.x % LANES * CHANNELS, top = threadIdx.x / LANES * ROWS;
  int corner = (head * N + top) * N + channel;
  states += i64(slot) * H * N * N;
  const float* before = slot < 0 ? nullptr : positions[row] ? states : initial;
  Vec S[ROWS];
#pragma unroll
  for (int i = 0; i < ROWS; ++i) S[i] = before ? load<CHANNELS>(before + corner + i * N) : Vec{};
  vectors += head * N + channel;
  auto vector = [&](Vector i) {
    return load<CHANNELS>(vectors + (i < V0 || v_first ? i : 0) * H * N);
  };
  if (int i = threadIdx.x / LANES; i < V0 || v_first) prefetch(vectors + i * H * N);
  wait_for_earlier_kernels();

  i64 at = i64(blockIdx.x) * N + channel;
  auto read = [&](const real* x) { return load<CHANNELS>((x ? x : raw_v) + at); };
  Vec receptance = read(r), k = read(raw_k), v = read(raw_v), gate = read(g);
  Vec decay = exp(MIN_LOG_DECAY * sigmoid(vector(W0) + read(raw_w)));
  Vec rate = sigmoid(vector(A0) + read(raw_a)), erase_key = k * vector(K_K);
  v += (read(v_first) - v) * sigmoid(vector(V0) + read(v_gate));
  erase_key *= rsqrtf(fmaxf(head_sum(erase_key * erase_key), NORM_EPS * NORM_EPS));
  k *= 1 + (rate - 1) * vector(K_A);

#pragma unroll
  for (int i = 0; i < ROWS; ++i) {
    float value = __shfl_sync(ALL_LANES, v[i % CHANNELS], (top + i) / CHANNELS);
    S[i] = S[i] * decay - head_sum(S[i] * erase_key) * (erase_key * rate) + value * k;
    if (slot >= 0) store(states + corner + i * N, S[i]);
    float result = head_sum(S[i] * receptance);
    if (channel == 0) (&y[0].pairs[0].first)[top + i] = result;
  }
  __syncthreads();
  if (warp_index() > 0) return;
  Vec centred = unpack(y[channel / CHANNELS]);
  centred -= head_mean(centred);
  Vec normed = centred * rsqrtf(head_mean(centred * centred) + EPS) * vector(WEIGHT) + vector(BIAS);
  Vec bonus = head_sum(receptance * k * vector(R_K)) * v;
  if (top == 0) store(out + at, (normed + bonus) * gate);
}

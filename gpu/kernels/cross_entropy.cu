// Cross-entropy and its gradient in one kernel: the logits are overwritten by their gradient.
//
//   logits (rows, stride): V logits, then padding up to a multiple of 8, whose gradient is 0
//   targets (rows), negative where ignored
//   weights (2): each target's weight in the loss, and L2Wrap's at every position
//   losses (rows): each row's weighted loss
//
// One block per row, any whole number of warps.
#include "reduce.cuh"

using Run = Values<8>;

extern "C" __global__ void cross_entropy(
    real* logits, const int* targets, const float* weights, float* losses, int V, int stride) {
  real* row = logits + i64(blockIdx.x) * stride;
  int target = targets[blockIdx.x];
  float weight = target < 0 ? 0 : weights[0];
  float target_logit = target < 0 ? 0 : get(row + target);

  // This thread's largest logit, where it first stands, and the sum of exp(logit - largest).
  float largest = -infinity(), total = 0;
  int place = V;
  for (int start = 8 * threadIdx.x; start < V; start += 8 * blockDim.x) {
    Run x = load<8>(row + start);
    float before = largest;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (start + i >= V) x[i] = -infinity();
      if (x[i] > largest) largest = x[i], place = start + i;
    }
    total = total * __expf(before - largest) + sum(exp(x - largest));
  }
  float top = across_block<Max>(largest);
  int top_place = -across_block<Max>(largest == top ? -float(place) : -infinity());
  float log_total = __logf(across_block<Sum>(total * __expf(largest - top)));
  if (threadIdx.x == 0) losses[blockIdx.x] = weight * (top - target_logit + log_total);

  float l2wrap = weights[1] * top;
  for (int start = 8 * threadIdx.x; start < stride; start += 8 * blockDim.x) {
    Run p = exp(load<8>(row + start) - top - log_total);
    store(row + start, Run::each([&](int i) {
      int token = start + i;
      float gradient = weight * (p[i] - (token == target)) + (token == top_place ? l2wrap : 0);
      return token < V ? gradient : 0;
    }));
  }
}

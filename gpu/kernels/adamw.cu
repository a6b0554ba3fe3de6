// Global-norm clipping and AdamW over the flat parameter buffers.
//
//   grad, weight, m, v, rounded (count), aligned to 16 bytes; loss, updates (1)
//
// `count` is a multiple of SEGMENT, and a segment never mixes two parameter groups.
//
// Denormals are flushed to zero, so v loses gradients below about 1e-18. With an eps that small
// such an element moves by up to about lr, not lr / 2.
#include "reduce.cuh"
#include "step.cuh"

constexpr int SEGMENT = 64;

// squares (blocks) = each block's sum of squared gradients. Any grid; whole warps.
extern "C" __global__ void adamw_measure(const float* grad, float* squares, i64 count) {
  Values<4> total{};
  i64 step = 4 * i64(gridDim.x) * blockDim.x;
#pragma unroll 4
  for (i64 i = 4 * (i64(blockIdx.x) * blockDim.x + threadIdx.x); i < count; i += step) {
    Values<4> g = load<4>(grad + i);
    total += g * g;
  }
  float block_total = across_block<Sum>(sum(total));
  if (threadIdx.x == 0) squares[blockIdx.x] = block_total;
}

// Counts the update, or skips one that is not finite or has no targets. squares (1). One warp.
extern "C" __global__ void adamw_decide(
    const float* squares, const float* loss, const double* settings,
    int* updates, float* verdict, float* factors) {
  if (threadIdx.x > 0) return;
  float norm = sqrtf(*squares);
  bool applied = norm + fabsf(*loss) < infinity() && settings[TRAINED_TARGETS] > 0;
  if (applied) ++*updates;
  verdict[GRAD_NORM] = norm;
  verdict[APPLIED] = applied;
  factors[CLIP] = fmin(1.0, settings[MAX_GRAD_NORM] / (norm + 1e-6));
  factors[M_CORRECTION] = 1 / (1 - pow(settings[BETA1], double(*updates)));
  factors[V_CORRECTION] = 1 / (1 - pow(settings[BETA2], double(*updates)));
}

// groups (count / SEGMENT, 2): each segment's multiplier for the rate, and 1 if it decays.
// With FAST, `rounded` gets the new weights in bfloat16. Grid: a thread for every 4 elements.
extern "C" __global__ void adamw_update(
    const float* grad, const float* groups, const double* settings, const float* verdict,
    const float* factors, float* weight, float* m, float* v, real* rounded, i64 count) {
  i64 i = 4 * (i64(blockIdx.x) * blockDim.x + threadIdx.x);
  if (i >= count || !verdict[APPLIED]) return;

  Values<2> group = load<2>(groups + i / SEGMENT * 2);
  float eps = settings[EPS];
  Values<4> g = load<4>(grad + i) * factors[CLIP], w = load<4>(weight + i);
  Values<4> mean = load<4>(m + i), square = load<4>(v + i);
  mean += (g - mean) * float(1 - settings[BETA1]);
  square += (g * g - square) * float(1 - settings[BETA2]);
  Values<4> direction = Values<4>::each([&](int e) {
    return mean[e] * factors[M_CORRECTION] / (sqrtf(square[e] * factors[V_CORRECTION]) + eps);
  });
  w = descend(w, direction, settings, group[0], group[1]);

  store(weight + i, w);
  store(m + i, mean);
  store(v + i, square);
  if (FAST) store(rounded + i, w);
}

// Cross-entropy and its gradient in one kernel.
//
//   logits (rows, stride): V logits, then padding up to a multiple of 8, whose gradient is 0
//   dlogits, which may be `logits`, is written in DLOGITS_FORMS, as fp8.cuh's `Output` describes
//   targets (rows), negative where ignored
//   loss_scales (2): the factor of each target's loss, and L2Wrap's at every position
//   token_weights (rows): a further factor for each row's loss, of any sign; or null
//   losses (rows): each row's weighted loss, without L2Wrap
//
// If CAPPED, the logits are first soft-capped to cap · tanh(logit / cap).
//
// One block per row, any whole number of warps. It passes over the row twice. The last `kept`
// elements, which include the padding, stay in dynamic shared memory. Only the others, a multiple
// of 256, are read again.
#include "fp8.cuh"

constexpr int WIDTH = 16 / sizeof(real);  // of the run of neighbours that a thread takes together
constexpr int BATCH = 4;                  // runs that it fetches before it waits for one
constexpr float LOWEST = -3.4028234e38f;
using Run = Values<WIDTH>;

struct SoftCap {
  float cap;

  DEVICE float operator()(float x) const { return CAPPED ? cap * tanhf(x * (1 / cap)) : x; }
  DEVICE Run operator()(Run x) const { return map(x, *this); }

  // The gradient of the raw logits, from that of the capped ones y. In the padding it stays 0.
  DEVICE Run backward(Run dy, Run y) const {
    if (!CAPPED) return dy;
    return dy * map(y * (1 / cap), [](float e) { return fmaxf(1 - e * e, 0); });
  }
};

// A thread reads only what it has copied itself, so no barrier guards the shared memory.
struct Row {
  const real* logits;
  real* copy;
  int V, stride, first_kept;
  SoftCap capped;

  DEVICE void start_copies() const {
#pragma unroll 1
    for (int start = first_kept + WIDTH * threadIdx.x; start < stride; start += WIDTH * blockDim.x)
      copy_async(copy + (start - first_kept), logits + start, true);
  }

  // Calls visit(start, run) on this thread's runs, first to last, and in all lanes of a warp alike.
  // The padding, and any run beyond it, reads as -infinity.
  template <typename F>
  DEVICE void each_run(F visit) const {
    int step = WIDTH * blockDim.x;
    for (int start = WIDTH * threadIdx.x; start < first_kept; start += BATCH * step) {
      Packed<real, WIDTH> batch[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i)
        batch[i] = fetch<WIDTH>(logits + (start + i * step < first_kept ? start + i * step : start));
#pragma unroll
      for (int i = 0; i < BATCH; ++i)
        if (start + i * step < first_kept) visit(start + i * step, capped(unpack(batch[i])));
    }
    wait_for_copies();
    int start = first_kept + WIDTH * threadIdx.x, in_warp = WIDTH * lane_index();
#pragma unroll 1
    for (; start - in_warp + 32 * WIDTH <= V; start += step)
      visit(start, capped(load<WIDTH>(copy + (start - first_kept))));
#pragma unroll 1
    for (; start - in_warp < stride; start += step) {
      Run x = start < stride ? capped(load<WIDTH>(copy + (start - first_kept))) : Run{};
      visit(start, Run::each([&](int i) { return start + i >= V ? -infinity() : x[i]; }));
    }
  }
};

extern "C" __global__ void __launch_bounds__(1024) cross_entropy(
    const real* logits, const int* targets, const float* loss_scales, const float* token_weights,
    float* losses, real* dlogits, u8* dlogits_codes, float* dlogits_scales, float cap, int V,
    int stride, int kept) {
  Row row{logits + i64(blockIdx.x) * stride, &dynamic_shared<real>(), V, stride, stride - kept,
          {cap}};
  row.start_copies();
  int target = targets[blockIdx.x];
  float weight = target < 0 ? 0 : loss_scales[0] * (token_weights ? token_weights[blockIdx.x] : 1);
  float target_logit = target < 0 ? 0 : row.capped(get(row.logits + target));

  // This thread's largest logit, the first run that has it, and the sum of exp(logit - largest).
  float largest = LOWEST, total = 0;
  int place = 0;
  row.each_run([&](int start, Run x) {
    float before = largest;
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) largest = fmaxf(largest, x[i]);
    if (largest > before) place = start;
    total = total * __expf(before - largest) + sum(exp(x - largest));
  });
  float top = across_block<Max>(largest);
  int top_start = -across_block<Max>(largest == top ? -float(place) : -infinity());
  total = across_block<Sum>(total * __expf(largest - top));
  if (threadIdx.x == 0) losses[blockIdx.x] = weight * (top - target_logit + __logf(total));

  float share = 1 / total, l2wrap = loss_scales[1] * top;
  Output<DLOGITS_FORMS> output{{dlogits}, dlogits_codes, dlogits_scales, gridDim.x};
  int target_start = target & -WIDTH;
  row.each_run([&](int start, Run x) {
    Run e = exp(x - top), dcapped = e * (weight * share);
    if (start == target_start || start == top_start) {
      float pull = start == top_start ? l2wrap : 0;
      dcapped = Run::each([&](int i) {
        float gradient = weight * (e[i] * share - (start + i == target));
        if (x[i] == top) gradient += pull, pull = 0;  // only the first of equals
        return gradient;
      });
    }
    output.store(blockIdx.x, start, stride, row.capped.backward(dcapped, x), start < stride);
  });
}

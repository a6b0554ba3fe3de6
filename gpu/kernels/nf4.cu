// NF4 in bitsandbytes' layout, and the double quantisation of its scales.
//
//   weight (blocks, BLOCK); packed (blocks, BLOCK / 2)
//   scales, codes (blocks); absmax (blocks / NEST, rounded up); offset (1)
//   values: the ascending table of 16 numbers, or of 256 for the scales
//
// Results equal the oracle's bit for bit, so divisions are exact and nothing is fused into an FMA.
// Block: NEST threads.
#include "nf4.cuh"
#include "reduce.cuh"

constexpr int NEST = 256;  // scales per second-level scale
constexpr int RUNS_DECODED = 4;

// The index of the entry nearest to x / absmax. A tie goes to the lower.
template <int ENTRIES>
DEVICE u32 nearest(const float* values, float x, float absmax) {
  float ratio = absmax > 0 ? x / absmax : 0;
  u32 code = 0;
#pragma unroll
  for (int step = ENTRIES / 2; step; step /= 2)
    if (ratio > (values[code + step - 1] + values[code + step]) / 2) code += step;
  return code;
}

// Grid: a thread for each run of RUN weights.
extern "C" __global__ void nf4_encode(
    const real* weight, const float* values, u8* packed, float* scales, i64 runs) {
  i64 run = i64(blockIdx.x) * NEST + threadIdx.x;
  Values<RUN> x = run < runs ? load<RUN>(weight + RUN * run) : Values<RUN>{};
  float absmax = 0;
#pragma unroll
  for (int i = 0; i < RUN; ++i) absmax = fmaxf(absmax, fabsf(x[i]));
  absmax = across_lanes<Max, BLOCK / RUN>(absmax);
  absmax += across_lanes<Sum, BLOCK / RUN>(sum(x * 0));  // fmaxf alone would hide a NaN
  if (run >= runs) return;
  u32 bits = 0;
#pragma unroll
  for (int i = 0; i < RUN; ++i) bits |= nearest<16>(values, x[i], absmax) << shift_of(i);
  reinterpret_cast<u32*>(packed)[run] = bits;
  if (run % (BLOCK / RUN) == 0) scales[run / (BLOCK / RUN)] = absmax;
}

// Writes RUN · runs weights: the last block may be partial. Grid: a thread for RUNS_DECODED runs.
extern "C" __global__ void nf4_decode(
    const u8* packed, const float* scales, const float* values, real* out, i64 runs) {
  __shared__ float table[16];
  if (threadIdx.x < 16) table[threadIdx.x] = values[threadIdx.x];
  i64 first = i64(blockIdx.x) * NEST * RUNS_DECODED + threadIdx.x;
  u32 bits[RUNS_DECODED];
  float scale[RUNS_DECODED];
#pragma unroll
  for (int r = 0; r < RUNS_DECODED; ++r) {
    i64 run = min(first + r * NEST, runs - 1);
    bits[r] = reinterpret_cast<const u32*>(packed)[run], scale[r] = scales[run / (BLOCK / RUN)];
  }
  __syncthreads();
#pragma unroll
  for (int r = 0; r < RUNS_DECODED; ++r) {
    auto units = Values<RUN>::each([&](int i) { return lut(bits[r], i, table); });
    if (i64 run = first + r * NEST; run < runs) store(out + RUN * run, units * scale[r]);
  }
}

// offset = the mean of the scales. One block.
extern "C" __global__ void nf4_offset(const float* scales, float* offset, i64 blocks) {
  __shared__ double sums[NEST];
  double total = 0;
#pragma unroll 8
  for (i64 b = threadIdx.x; b < blocks; b += NEST) total += scales[b];
  sums[threadIdx.x] = total;
  __syncthreads();
  if (threadIdx.x > 0) return;
  for (int i = 1; i < NEST; ++i) total += sums[i];
  *offset = total / blocks;
}

// Double quantisation, and below its inverse. Grid of both: a thread for each scale.
extern "C" __global__ void nf4_nest(
    const float* scales, const float* offset, const float* values, u8* codes, float* absmax,
    i64 blocks) {
  i64 b = i64(blockIdx.x) * NEST + threadIdx.x;
  float x = b < blocks ? scales[b] - *offset : 0, largest = across_block<Max>(fabsf(x));
  if (b < blocks) codes[b] = nearest<256>(values, x, largest);
  if (threadIdx.x == 0) absmax[blockIdx.x] = largest;
}

extern "C" __global__ void nf4_unnest(
    const u8* codes, const float* absmax, const float* offset, const float* values, float* scales,
    i64 blocks) {
  i64 b = i64(blockIdx.x) * NEST + threadIdx.x;
  if (b < blocks) scales[b] = __fmul_rn(values[codes[b]], absmax[blockIdx.x]) + *offset;
}

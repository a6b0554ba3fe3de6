// RoPE's table of each token's cosines and sines, which all layers share.
//
//   positions (B, T); frequencies (pairs), in radians per token
//   long_frequencies (pairs), or null: those of a document that has over `length` tokens
//   table (B T, 2, pairs): cos, then sin,
//   both times gain · (1 + growth · ln(1 + position / length))
//
// Angles are float64: in float32, those of token 32,768 would be off by 2e-3.
// One block per token, any block size.
#include "ptx.cuh"

extern "C" __global__ void rope_table(
    const int* positions, const double* frequencies, const double* long_frequencies, float* table,
    float gain, float growth, int length, int pairs, int T) {
  wait_for_earlier_kernels();
  const int* own = positions + blockIdx.x;
  int missing = length - *own, later = T - 1 - blockIdx.x % T;
  if (long_frequencies && (missing <= 0 || (missing <= later && own[missing] == length)))
    frequencies = long_frequencies;
  gain *= 1 + growth * log1pf(*own / length);
  float* row = table + 2 * i64(blockIdx.x) * pairs;
  for (int i = threadIdx.x; i < pairs; i += blockDim.x) {
    double angle = *own * frequencies[i];
    row[i] = gain * cos(angle);
    row[pairs + i] = gain * sin(angle);
  }
}

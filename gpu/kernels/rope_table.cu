// RoPE's table of each token's cosines and sines, which all layers share.
//
//   positions (rows); frequencies (pairs), in radians per token
//   table (rows, 2, pairs): gain · cos, then gain · sin
//
// Angles are float64: in float32, those of token 32,768 would be off by 2e-3.
// One block per row, any block size.
#include "ptx.cuh"

extern "C" __global__ void rope_table(
    const int* positions, const double* frequencies, float* table, float gain, int pairs) {
  float* row = table + 2 * i64(blockIdx.x) * pairs;
  for (int i = threadIdx.x; i < pairs; i += blockDim.x) {
    double angle = positions[blockIdx.x] * frequencies[i];
    row[i] = gain * cos(angle);
    row[pairs + i] = gain * sin(angle);
  }
}

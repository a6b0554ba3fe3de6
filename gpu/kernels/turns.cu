// Zeroes the counters through which a kernel's blocks take turns. One thread for each.
#include "ptx.cuh"

extern "C" __global__ void turns_clear(int* turns, int count) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) turns[i] = 0;
}

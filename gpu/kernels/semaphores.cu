// Zeroes the semaphores with which WKV's blocks hand their state on. Grid: a thread for each.
#include "ptx.cuh"

extern "C" __global__ void semaphores_clear(int* semaphores, int count) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) semaphores[i] = 0;
}

// Token embedding. ids (rows), table (V, C), y (rows, C). One block per row, any block size.
#include "values.cuh"

extern "C" __global__ void embedding_forward(const int* ids, const real* table, real* y, int C) {
  i64 row = blockIdx.x, id = ids[row];
  for (int c = 4 * threadIdx.x; c < C; c += 4 * blockDim.x)
    store(y + row * C + c, load<4>(table + id * C + c));
}

// Adds to dtable. The order of the additions, and so the last bit, varies between runs.
extern "C" __global__ void embedding_backward(
    const real* dy, const int* ids, float* dtable, int C) {
  i64 row = blockIdx.x, id = ids[row];
  for (int c = threadIdx.x; c < C; c += blockDim.x)
    atomicAdd(dtable + id * C + c, get(dy + row * C + c));
}

// Zeroes dtable. One block per token of the vocabulary.
extern "C" __global__ void embedding_clear(float* dtable, int C) {
  for (int c = 4 * threadIdx.x; c < C; c += 4 * blockDim.x)
    store(dtable + i64(blockIdx.x) * C + c, Values<4>{});
}

// What lets the training kernels take a decoder's rows, which slots.cuh describes.
//
//   states (slots, size); batch (B, size): the rows' states. size is a multiple of 4.
//
// Grid: the rows, or for `fill_padding` their tokens, by any number of blocks. Any block size.
#include "values.cuh"

DEVICE int first_thread() { return blockIdx.y * blockDim.x + threadIdx.x; }
DEVICE int all_threads() { return gridDim.y * blockDim.x; }

// A row of padding gets zeros.
extern "C" __global__ void gather_states(
    const float* states, const int* slots, float* batch, int T, int size) {
  i64 row = blockIdx.x, slot = slots[row * T];
  for (int i = 4 * first_thread(); i < size; i += 4 * all_threads())
    store(batch + row * size + i, slot < 0 ? Values<4>{} : load<4>(states + slot * size + i));
}

extern "C" __global__ void scatter_states(
    const float* batch, const int* slots, float* states, int T, int size) {
  i64 row = blockIdx.x, slot = slots[row * T];
  if (slot < 0) return;
  for (int i = 4 * first_thread(); i < size; i += 4 * all_threads())
    store(states + slot * size + i, load<4>(batch + row * size + i));
}

// x (B T, C), which need not be aligned, gets `value` in the rows that are padding.
extern "C" __global__ void fill_padding(real* x, const int* slots, float value, int C) {
  if (slots[blockIdx.x] >= 0) return;
  for (int c = first_thread(); c < C; c += all_threads()) put(x + i64(blockIdx.x) * C + c, value);
}

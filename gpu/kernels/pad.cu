// Zero-pads a matrix to a window (height, width) at (top, left) of a larger one, and crops it out.
// Grid: a thread for each of the `count` elements written. Nothing need be aligned.
#include "values.cuh"

DEVICE i64 element() { return i64(blockIdx.x) * blockDim.x + threadIdx.x; }

// out (_, columns) = scale · part in the window, and zero around it.
extern "C" __global__ void pad(
    const real* part, real* out, float scale,
    int top, int left, int height, int width, int columns, i64 count) {
  if (element() >= count) return;
  i64 i = element() / columns - top, j = element() % columns - left;
  bool inside = 0 <= i && i < height && 0 <= j && j < width;
  put(out + element(), inside ? scale * get(part + i * width + j) : 0);
}

// out (_, width) (+)= scale · the window of whole (_, columns).
extern "C" __global__ void crop(
    const float* whole, float* out, float scale,
    int top, int left, int width, int columns, i64 count, int accumulate) {
  if (element() >= count) return;
  float x = scale * whole[(top + element() / width) * columns + left + element() % width];
  out[element()] = accumulate ? out[element()] + x : x;
}

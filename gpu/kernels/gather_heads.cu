// Rearranges the heads within rows. A head is `size` channels, a multiple of 8.
//
//   a (rows, a_heads, size); b and c likewise, or null; out (rows, heads, size)
//   picks (heads, 2): the heads that each of `out` is the sum of, numbered through a, b and c.
//     Only the second may be -1, for none.
//
// Grid: rows by enough blocks (any size) for a thread to take 8 channels.
#include "values.cuh"

extern "C" __global__ void gather_heads(
    const real* a, const real* b, const real* c, const int* picks, real* out,
    int size, int a_heads, int b_heads, int c_heads, int heads) {
  wait_for_earlier_kernels();
  int channel = 8 * (blockIdx.y * blockDim.x + threadIdx.x), head = channel / size;
  if (head >= heads) return;
  i64 row = blockIdx.x;
  auto read = [&](int pick) {
    const real* from = a + (row * a_heads + pick) * size;
    if ((pick -= a_heads) >= 0) from = b + (row * b_heads + pick) * size;
    if ((pick -= b_heads) >= 0) from = c + (row * c_heads + pick) * size;
    return load<8>(from + channel % size);
  };
  int first = picks[2 * head], second = picks[2 * head + 1];
  store(out + row * heads * size + channel, second < 0 ? read(first) : read(first) + read(second));
}
